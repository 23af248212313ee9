"""Answers with nothing trained: how much each crop looks like the sentence, and where its words say to look."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.recipe import Recipe
from roicache.runtime.transfers import download, upload

from ..results.predictions import Explanation
from ..text.remembered import SentenceVectors
from ..text.words import words
from ..training.bank import Features
from .answering import Explained
from .batches import ReferringBatch
from .grounder import Answer, Grounder

# Fitted with SigLIP by a softmax over the candidates of training sentences; docs/photos.md has the method.
SIMILARITY = 43.5
_SIDE, _HEIGHT, _DEPTH, _MIDDLE, _SIZE = 8.6, 8.5, 3.85, 15.25, 4.05
_NAMED = 1.5  # fitted last, with the others fixed
_USUAL_LOG_AREA = -1.7  # a fifth of the photo. The preference is a bump, so no box is too small to win by its looks.
_DIRECTIONS = [
    ("right rightmost", "left leftmost"),
    ("bottom lower lowest bottommost", "top upper topmost highest"),
    ("front closest nearest foreground", "back background farthest furthest"),
    ("middle center centre", ""),
]
_SIGNS = {
    word: (axis, sign)
    for axis, ends in enumerate(_DIRECTIONS)
    for sign, end in zip((1, -1), ends)
    for word in end.split()
}


def directions(texts: Sequence[str]) -> np.ndarray:
    """[S, 4]: whether a sentence says right, down, near or middle (1), or the opposite (-1). Its first word counts."""
    found = np.zeros((len(texts), len(_DIRECTIONS)), np.float32)
    for row, text in zip(found, texts):
        for word in reversed(words(text)):
            if word in _SIGNS:
                row[_SIGNS[word][0]] = _SIGNS[word][1]
    return found


def named_categories(texts: Sequence[str], categories: Sequence[str]) -> np.ndarray:
    """[S]: the category that a sentence mentions first, counted from 1; -1 if it mentions none."""
    numbers = {tuple(words(name)): number for number, name in enumerate(categories, 1) if words(name)}
    lengths = sorted({len(name) for name in numbers}, reverse=True)  # "hot dog" before "dog"

    def first(text: list[str]) -> int:
        phrases = (tuple(text[start : start + length]) for start in range(len(text)) for length in lengths)
        return next((numbers[phrase] for phrase in phrases if phrase in numbers), -1)

    return np.array([first(words(text)) for text in texts], np.int64)


def place_terms(boxes_SN4: Tensor, directions_S4: Tensor) -> list[Tensor]:
    """[S, N] each: how far a box lies to the side, down, front and middle as asked; how usual its size is."""
    left, top, right, bottom = boxes_SN4.unbind(dim=2)
    across, size = (left + right) / 2 - 0.5, ((right - left) * (bottom - top)).clamp_min(1e-6).log()
    usual = (-(size - _USUAL_LOG_AREA).square() / 2).exp()
    along = (across, (top + bottom) / 2, bottom, -across.abs())
    return [*(term * directions_S4[:, axis, None] for axis, term in enumerate(along)), usual]


def place_and_size(boxes_SN4: Tensor, directions_S4: Tensor) -> tuple[Tensor, Tensor]:
    side, height, depth, middle, size = place_terms(boxes_SN4, directions_S4)
    return _SIDE * side + _HEIGHT * height + _DEPTH * depth + _MIDDLE * middle, _SIZE * size


def similarity(regions_SNC: Tensor, sentences_SC: Tensor) -> Tensor:
    """[S, N] cosines; 0 for a region of zeros."""
    return (functional.normalize(regions_SNC.float(), dim=2) * sentences_SC[:, None]).sum(dim=2)


def leads(terms: dict[str, np.ndarray], mask: np.ndarray, boxes: np.ndarray, chosen: np.ndarray) -> list[Explanation]:
    """Each [S, N] term's share of the winner's lead over the runner-up. `boxes` are [S, N, 4], in pixels."""
    others = np.where(mask, sum(terms.values()), -np.inf)
    others[np.arange(len(chosen)), chosen] = -np.inf
    return [
        Explanation(
            reasons={name: round(float(term[row, won] - term[row, lost]), 3) for name, term in terms.items()},
            runner_up=boxes[row, lost].astype(float).round(2).tolist(),
        )
        if mask[row].sum() > 1
        else Explanation()
        for row, (won, lost) in enumerate(zip(chosen, others.argmax(axis=1)))
    ]


class ZeroShot(Grounder[ReferringBatch]):
    """`categories` are those that a batch counts in. `ask` takes them from its photo."""

    def __init__(
        self, recipe: Recipe, tap: str, device: torch.device, precision: str = "auto", categories: Sequence[str] = ()
    ) -> None:
        self.taps, self.categories, self.device, self.precision = [tap], list(categories), device, precision
        self._vectors = SentenceVectors(recipe, device, precision)

    def prepare(self, sentences: list[str]) -> None:
        arrays = self._vectors(sentences), directions(sentences), named_categories(sentences, self.categories)
        self._sentences, self._directions, self._named = upload(list(map(torch.from_numpy, arrays)), self.device)

    def ask(
        self, features: Features, annotations: AnnotationSet, rows: np.ndarray, sentences: Sequence[str]
    ) -> list[Answer]:
        self.categories = annotations.categories
        return super().ask(features, annotations, rows, sentences)

    def scores(self, batch: ReferringBatch) -> Explained:
        looks = SIMILARITY * similarity(batch.features[self.taps[0]], self._sentences[batch.sentence])
        place, size = place_and_size(batch.boxes, self._directions[batch.sentence])
        named = _NAMED * batch.confidence * (batch.categories == self._named[batch.sentence][:, None])

        def explain(chosen: np.ndarray) -> list[Explanation]:
            pixels = batch.boxes * batch.image_size.repeat(1, 2)[:, None]
            mask, boxes, *terms = download(batch.mask, pixels, looks, place, size, named)
            names = ("looks like the sentence", "place", "size", "its class is named")
            return leads(dict(zip(names, terms)), mask, boxes, chosen)

        return Explained(looks + place + size + named, explain)
