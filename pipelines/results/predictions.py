"""Lines of predictions.jsonl. Boxes are x1, y1, x2, y2 in the image's pixels."""

from pathlib import Path
from typing import Annotated, NamedTuple, NotRequired, TypedDict

import msgspec

from roicache.runtime.errors import InputError

Box = Annotated[list[float], msgspec.Meta(min_length=4, max_length=4)]


class Explanation(TypedDict, total=False):
    """Why an answer won, as far as its model can say."""

    score: float | None
    words: list[str]
    module_weights: dict[str, float]
    module_scores: dict[str, float]
    word_attention: dict[str, list[float]]
    cell_attention: list[list[float]]
    attributes: dict[str, float]
    reasons: dict[str, float]  # the terms of the winner's lead over the runner-up
    runner_up: Box | None
    context: list[Box]  # what the winner attended to
    no_match: float  # the chance that no box fits


class Grounding(Explanation):
    """The answer to one sentence in one setting."""

    dataset: str
    split: str
    setting: str
    image_id: str
    sentence_id: int
    sentence: str
    target_box: Box
    correct: bool
    box: Box | None
    category: NotRequired[str]  # the target's
    object: NotRequired[int]  # the answer's row in its set
    mask_overlap: NotRequired[Annotated[list[float], msgspec.Meta(min_length=2, max_length=2)]]  # intersection, union


class Relation(TypedDict):
    """How one annotated relationship fared."""

    dataset: str
    split: str
    image_id: str
    subject: str
    object: str
    subject_box: Box
    object_box: Box
    annotated: str
    predicted: str | None  # the best predicate for this pair
    score: float | None
    correct: bool
    zero_shot: NotRequired[bool]
    # For each ranking that the row counts in, the rank of the prediction that found it: 1 to 100, or 0 for none.
    ranks: NotRequired[dict[str, int]]


class Predictions(NamedTuple):
    """A run's lines. One of the two lists is empty."""

    groundings: list[Grounding]
    relations: list[Relation]


def read_predictions(path: Path) -> Predictions:
    try:
        data = path.read_bytes() if path.exists() else b""
        if data and "sentence" in msgspec.json.decode(data[: data.find(b"\n") + 1 or None], type=dict):
            return Predictions(msgspec.json.Decoder(Grounding).decode_lines(data), [])
        return Predictions([], msgspec.json.Decoder(Relation).decode_lines(data))
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} cannot be read: {error}. Evaluate the run again.") from None
