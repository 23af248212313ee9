"""A result cut by what its items are like: category, box size, sentence length, wording and predicate."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import numpy as np

from roicache.cache_schema import boxes

from ..referring.text import wording
from ..results.metrics import rate
from ..results.predictions import Grounding, Relation
from ..results.protocols import SCENE_GRAPH
from ..results.scored import Key, ScoredRun, true_boxes
from ..results.tallies import numbered
from ..text.words import words
from .album import Album

Lines = Sequence[Grounding | Relation]
_MOST_NAMES, _REST = 25, "(all others)"
_LENGTHS = ("1-2 words", "3-4 words", "5-7 words", "8 or more")
_WORDINGS = {"plain": "plain", "spatial": "a place in the photo", "relational": "by another object"}


@dataclass
class Share:
    value: float
    low: float
    high: float
    count: int


@dataclass
class Cut:
    """One way to slice. Each line has a name, and a share for each run that has such items."""

    title: str
    lines: list[tuple[str, list[Share | None]]]


@dataclass
class Sliced:
    title: str
    runs: list[str]
    cuts: list[Cut]


def _sides(lines: Lines) -> np.ndarray:
    """The side of a square as large as the target, or as a pair's smaller box."""
    corners = np.array([true_boxes(line) for line in lines]).reshape(len(lines), -1, 4)
    return np.sqrt(boxes.areas(corners).min(axis=1))


def _by_size(reference: Lines) -> tuple[list[str], Callable[[Lines], list[str]]]:
    """Quartiles. COCO's fixed sizes would call nearly every RefCOCO target large."""
    edges = np.unique(np.quantile(_sides(reference), (0.25, 0.5, 0.75)).round().astype(int))
    names = [f"under {edges[0]} px", *(f"{a} to {b} px" for a, b in pairwise(edges)), f"{edges[-1]} px or more"]
    return names, lambda lines: [names[place] for place in edges.searchsorted(_sides(lines), side="right")]


def _grounding_labels(album: Album, lines: Sequence[Grounding]) -> dict[str, list[str]]:
    known = {}
    if "category" not in lines[0] and (dataset := album.annotations(lines[0]["dataset"])):
        targets = dataset.objects.take(dataset.expressions.object)
        asked = zip(dataset.images.id[targets.image], dataset.expressions.text)
        known = dict(zip(asked, (dataset.categories[number] for number in targets.category)))
    lengths = np.searchsorted((3, 5, 8), [len(words(line["sentence"])) for line in lines], side="right")
    return {
        "Category": [line.get("category") or known.get((line["image_id"], line["sentence"]), "") for line in lines],
        "Sentence length": [_LENGTHS[place] for place in lengths],
        "Wording": [_WORDINGS[wording(line["sentence"])] for line in lines],
    }


def _relation_labels(lines: Sequence[Relation]) -> dict[str, list[str]]:
    return {
        "Predicate": [line["annotated"] for line in lines],
        "Subject's category": [line["subject"] for line in lines],
        "Object's category": [line["object"] for line in lines],
    }


def _outcomes(run: ScoredRun, key: Key) -> tuple[np.ndarray, Lines]:
    tally, lines = run.tally(key)
    if not len(tally) and key.setting == "annotated":  # lines without ranks still say whether the predicate is right
        lines = run.relations(key)[0]
        return np.array([line["correct"] for line in lines], bool), lines
    return tally.hits > 0, lines


def _sliced(album: Album, key: Key, runs: Mapping[str, ScoredRun]) -> Sliced | None:
    found = {name: _outcomes(run, key) for name, run in runs.items() if key in run.results}
    if not (found := {name: each for name, each in found.items() if len(each[1])}):
        return None
    reference, is_grounding = next(iter(found.values()))[1], key.metric == "accuracy"
    (sizes, size_of), labelled = _by_size(reference), []
    for hits, lines in found.values():
        labels = (
            _grounding_labels(album, cast(Sequence[Grounding], lines))
            if is_grounding
            else _relation_labels(cast(Sequence[Relation], lines))
        )
        labels["Box size" if is_grounding else "Smaller box's size"] = size_of(lines)
        labelled.append((hits, numbered([line["image_id"] for line in lines]), labels))
    cuts = []
    for title, first in labelled[0][2].items():
        counts = Counter(first)
        fixed = [name for name in (*sizes, *_LENGTHS, *_WORDINGS.values()) if name in counts]
        names = fixed if len(fixed) == len(counts) else [name for name, _ in counts.most_common(_MOST_NAMES)]
        place = {name: number for number, name in enumerate(names)}
        columns = []
        for hits, image, labels in labelled:
            part = np.array([place.get(label, len(names)) for label in labels[title]])
            columns.append([_share(hits[part == number], image[part == number]) for number in range(len(names) + 1)])
        if names != [""]:
            cuts.append(Cut(title, [(n, list(shares)) for n, *shares in zip([*names, _REST], *columns) if any(shares)]))
    pooled = ", rows pooled over images" * (key.setting in SCENE_GRAPH)
    return Sliced(f"{key}{pooled}", list(found), sorted(cuts, key=lambda cut: len(cut.lines) > len(_LENGTHS)))


def _share(hits: np.ndarray, image: np.ndarray) -> Share | None:
    row = rate("accuracy", hits, image)
    return Share(row["value"], row["low"], row["high"], len(hits)) if len(hits) else None


def slice_results(album: Album, runs: Mapping[str, ScoredRun]) -> list[Sliced]:
    """Accuracy in each setting; for relationships, R@50 in each split's first one."""
    keys: dict[tuple[str, ...], Key] = {}
    for key in (key for run in runs.values() for key in run.results):
        if key.metric == "accuracy" or key.metric.startswith("R@50"):
            keys.setdefault((key.dataset, key.split, key.setting * (key.metric == "accuracy")), key)
    return [sliced for key in keys.values() if (sliced := _sliced(album, key, runs))]
