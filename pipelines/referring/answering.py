"""Putting questions to a model, in batches that fit the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from roicache.runtime.errors import InputError
from roicache.runtime.transfers import download

from ..results.predictions import Explanation
from ..training.bank import FeatureBank
from ..training.batching import in_batches
from .batches import Loader, Pieces
from .questions import Questions, expand

Batch = TypeVar("Batch")
_CPU_VALUES, _DEVICE_VALUES = 1 << 25, 1 << 28


class Explained(NamedTuple):
    """Scores that can say why. `explain` gets each sentence's chosen column, and is not called in validation."""

    scores: Tensor  # [S, N]
    explain: Callable[[np.ndarray], list[Explanation]]


@dataclass(frozen=True)
class Answers:
    scores: np.ndarray  # for each of the questions' pairs
    chosen: np.ndarray  # [S] counted within the scene
    explanations: list[Explanation]  # empty unless asked for


def answer(fn: Callable[[Batch], object], loader: Loader[Batch], bank: FeatureBank, explain: bool = False) -> Answers:
    """`fn` gives a batch's [S, N] scores, perhaps as `Explained`."""
    questions = loader.questions
    if not len(questions):
        return Answers(np.zeros(0, np.float32), np.zeros(0, int), [])
    pieces = _pieces(questions, loader.max_candidates)
    per_candidate, per_pair = loader.values(bank)
    weights = pieces.length * (per_pair + per_candidate * (np.diff(pieces.first, prepend=-1) != 0))
    place = questions.first_pair[pieces.question] + pieces.first - questions.start[questions.scene[pieces.question]]

    def score(loaded: tuple[np.ndarray, Batch]) -> tuple[np.ndarray, list[Explanation]]:
        count, output = loaded[0], fn(loaded[1])
        mask = np.arange(count.max()) < count[:, None]
        found = _checked(output.scores if isinstance(output, Explained) else output, mask)
        if not explain or not isinstance(output, Explained):
            return found[mask], [Explanation()] * len(count)
        return found[mask], output.explain(np.where(mask, found, -np.inf).argmax(axis=1))

    def load(span: slice) -> tuple[np.ndarray, Batch]:
        return pieces.length[span], loader.batch(pieces.take(span), bank)

    scores, reasons = np.empty(questions.count.sum(), np.float32), []
    limit = _CPU_VALUES if bank.device.type == "cpu" else _DEVICE_VALUES
    for span, (found, why) in in_batches(load, score, weights, limit):
        scores[expand(place[span], pieces.length[span])[1]] = found
        reasons += why
    chosen = questions.best(scores)
    if not explain:
        return Answers(scores, chosen, [])
    winner, order = questions.first_pair + chosen, np.argsort(place)
    holder = order[place[order].searchsorted(winner, side="right") - 1]
    best = np.nan_to_num(scores[winner]).astype(float).round(4).tolist()
    return Answers(scores, chosen, [{"score": value, **reasons[piece]} for value, piece in zip(best, holder)])


def _pieces(questions: Questions, most: int | None) -> Pieces:
    """Scenes of like size side by side, so that little is padded; a scene's sentences stay together."""
    whole, most = Pieces.whole(questions, np.arange(len(questions))), most or int(questions.count.max())
    question, part = expand(np.zeros(len(questions), int), -(-whole.length // most))
    pieces = Pieces(
        question, whole.first[question] + part * most, (whole.length[question] - part * most).clip(max=most)
    )
    return pieces.take(np.lexsort((pieces.first, pieces.length)))


def _checked(scores: object, mask: np.ndarray) -> np.ndarray:
    shape = getattr(scores, "shape", None)
    if shape is None or tuple(shape) != mask.shape:
        given = type(scores).__name__ if shape is None else list(shape)
        raise InputError(
            f"A grounding model returns scores of [sentences, candidates] {list(mask.shape)}, not {given}."
        )
    (found,) = download(torch.as_tensor(scores).float())
    if np.isnan(found[mask]).any():
        raise InputError("The model gave a candidate the score NaN.")
    return found
