"""The report's cards: one sentence or relationship, and what each run made of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX

from ..results.predictions import Explanation, Grounding, Relation
from ..results.scored import identity, true_boxes
from ..text.words import words
from .album import Album, Marked, Picture, add_mask, heat

Line = TypeVar("Line", Grounding, Relation)
_CARDS_PER_OUTCOME = 24
_MARKERS = ("[CLS]", "[SEP]", "[PAD]")


@dataclass
class Answer:
    run: str
    style: str
    correct: bool
    text: str
    why: Explanation


@dataclass
class Card:
    title: str
    where: str
    picture: Picture
    answers: list[Answer]

    @property
    def outcome(self) -> str:
        return _outcome([answer.correct for answer in self.answers])


def _outcome(correct: Sequence[bool]) -> str:
    return "right" if all(correct) else "mixed" if any(correct) else "wrong"


def _item(line: Line) -> tuple[object, ...]:
    return line["dataset"], line["split"], line.get("setting", ""), *identity(line)


def _sample(runs: Mapping[str, Sequence[Line]]) -> list[dict[str, Line]]:
    """The runs' lines on one item together. As many of each outcome, spread evenly over the images."""
    items: dict[tuple[object, ...], dict[str, Line]] = {}
    for name, lines in runs.items():
        repeats: Counter[tuple[object, ...]] = Counter()
        for line in sorted(lines, key=lambda line: (_item(line), true_boxes(line))):
            key: tuple[object, ...] = _item(line)
            repeats[key] += 1
            items.setdefault((*key, repeats[key]), {})[name] = line
    most = max(map(len, items.values()), default=0)
    shared = [item for item in items.values() if len(item) == most]
    outcomes, chosen = np.array([_outcome([line["correct"] for line in item.values()]) for item in shared]), []
    for outcome in set(outcomes):
        numbers = np.flatnonzero(outcomes == outcome)
        chosen += numbers[np.unique(np.linspace(0, len(numbers) - 1, _CARDS_PER_OUTCOME).astype(int))].tolist()
    return [shared[number] for number in sorted(chosen)]


def whole_words(line: Grounding) -> Explanation:
    """Stored runs may hold a text encoder's pieces and markers. A word gets the attention of all its pieces."""
    if "[CLS]" not in (pieces := line.get("words", [])):
        return line
    joined: list[str] = []
    owner = []
    for piece in pieces:
        if piece.startswith("##") and joined:
            joined[-1] += piece[2:]
        elif piece not in _MARKERS:
            joined.append(piece)
        owner.append(0 if piece in _MARKERS else len(joined))
    whole = line.copy()
    # The sentence's own spelling, where the encoder dropped accents or did not know a word.
    whole["words"] = written if len(written := words(line["sentence"])) == len(joined) else joined
    whole["word_attention"] = {
        name: np.bincount(owner[: len(weights)], weights[: len(owner)], len(joined) + 1)[1:].tolist()
        for name, weights in line.get("word_attention", {}).items()
    }
    return whole


def _styles(runs: Sequence[str]) -> dict[str, str]:
    return {name: f"run-{number % 6}" for number, name in enumerate(runs)}


def grounding_cards(album: Album, runs: Mapping[str, Sequence[Grounding]]) -> list[Card]:
    cards, styles = [], _styles(list(runs))
    for item in _sample(runs):
        line = next(iter(item.values()))
        marked: list[Marked] = [("truth", line["target_box"])]
        marked += [(styles[name], each["box"]) for name, each in item.items()]
        if len(runs) == 1:
            marked += [("other rival", line.get("runner_up")), *(("context", box) for box in line.get("context", ()))]
        picture = album.picture(line["dataset"], line["image_id"], marked, zoom=1 + len(item))
        if len(runs) == 1 and (box := line["box"]):
            source = album.annotations(line["dataset"] + DETECTIONS_SUFFIX * (line["setting"] == "detected"))
            if source and "object" in line and source.objects.box[line["object"] :][:1].tolist() == [box]:
                add_mask(picture, source.objects.mask[line["object"]])
            if np.size(line.get("cell_attention", ())) > 1:
                picture.overlays.append((heat(line["cell_attention"]), box))
        answers = [
            Answer(name, styles[name], each["correct"], "" if each["box"] else "no answer", whole_words(each))
            for name, each in item.items()
        ]
        where = f"{line['dataset']} {line['split']} {line['setting']} · image {line['image_id']}"
        cards.append(Card(line["sentence"], where, picture, answers))
    return cards


def relation_cards(album: Album, runs: Mapping[str, Sequence[Relation]]) -> list[Card]:
    def said(line: Relation) -> str:
        return "no prediction" if line["predicted"] is None else f"“{line['predicted']}”, score {line['score']}"

    cards = []
    for item in _sample(runs):
        line = next(iter(item.values()))
        marked = [("run-0", line["subject_box"]), ("other", line["object_box"])]
        cards.append(
            Card(
                f"{line['subject']} - {line['annotated']} - {line['object']}",
                f"{line['dataset']} {line['split']} · image {line['image_id']}",
                album.picture(line["dataset"], line["image_id"], marked, zoom=2),
                [Answer(name, "", each["correct"], said(each), {}) for name, each in item.items()],
            )
        )
    return cards
