"""Asking a model about many pairs, in batches that fit the device, and turning its logits into chances."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.recipe import MAP_TAP
from roicache.runtime.transfers import download, upload

from ..training.bank import FeatureBank
from ..training.batching import in_batches
from .batches import RelationBatch, RelationScores, Scenes, checked_scores, ends_of
from .scoring.scorer import pairs_per_chunk

Model = Callable[[RelationBatch], object]
_VALUES_PER_PAIR = 128  # so many of a region's values weigh as much as a pair
_MAP_WEIGHT, _DEVICE_FACTOR = 4096, 8


class Relations(NamedTuple):
    ends: np.ndarray  # [P, 2] subject and object, as rows of the set's objects
    chances: np.ndarray  # [P, K] of each predicate, if the two are related
    related: np.ndarray  # [P] the chance that they are; 1 from a model that has not learned it


class Classified(NamedTuple):
    """A model's answer when it has to name the objects too."""

    rows: np.ndarray  # [R] of the set's objects
    category: np.ndarray  # [R] index into the set's categories
    score: np.ndarray  # [R]
    relations: Relations


class Answer(NamedTuple):
    images: np.ndarray
    relations: Relations
    classified: Classified | None


@dataclass
class Asker:
    """Chances come in the order of the set's predicates, which are matched to the model's by name."""

    fn: Model
    scenes: Scenes
    bank: FeatureBank
    region_values: int  # the size of a region's features

    def __post_init__(self) -> None:
        numbers = self.scenes.predicate_numbers, self.scenes.category_numbers
        self._predicate_columns, self._category_columns = upload(
            tuple(map(torch.from_numpy, numbers)), self.bank.device
        )
        self._is_reordered = not np.array_equal(numbers[0], np.arange(1, self.scenes.predicate_count + 1))
        factor = 1 if self.bank.device.type == "cpu" else _DEVICE_FACTOR
        self._limit = factor * pairs_per_chunk(self.scenes.predicate_count)
        self.knows_unrelated = False

    def annotated(self, images: np.ndarray) -> Iterator[Answer]:
        """One pair for each relationship of these images."""
        groups, dataset = self.scenes.relationships, self.scenes.dataset
        return self.ask(images, groups.counts[images], lambda some: ends_of(dataset, groups.rows(some)))

    def all_pairs(self, images: np.ndarray, classify: bool = False) -> Iterator[Answer]:
        counts = self.scenes.objects.counts[images]
        return self.ask(images, counts * (counts - 1), self.scenes.all_pairs, classify)

    def ask(
        self, images: np.ndarray, pairs: np.ndarray, choose: Callable[[np.ndarray], np.ndarray], classify: bool = False
    ) -> Iterator[Answer]:
        """`choose` gives some images' [P, 2] pairs, and `pairs` how many that is for each. Whole images at a time."""
        scenes, images, pairs = self.scenes, images[pairs > 0], pairs[pairs > 0]

        def load(span: slice) -> tuple[np.ndarray, np.ndarray, RelationBatch]:
            rows, ends = scenes.objects.rows(images[span]), choose(images[span])
            return rows, ends, scenes.batch(self.bank, rows, ends)

        region_weight = 1 + (self.region_values + scenes.category_count) // _VALUES_PER_PAIR
        weights = pairs + scenes.objects.counts[images] * region_weight + _MAP_WEIGHT * (MAP_TAP in scenes.taps)
        for span, found in in_batches(load, lambda loaded: self._answer(*loaded, classify), weights, self._limit):
            yield Answer(images[span], *found)

    def _answer(
        self, rows: np.ndarray, ends: np.ndarray, batch: RelationBatch, classify: bool
    ) -> tuple[Relations, Classified | None]:
        scores = self._scores(batch)
        if not classify or scores.objects is None or not self.scenes.category_numbers.any():
            return Relations(ends, *download(*self._chances(scores))), None
        # First the objects, with their labels hidden; then the pairs, given the labels that the model chose.
        objects = self._scores(
            batch.some_pairs(slice(1))._replace(categories=torch.zeros_like(batch.categories))
        ).objects
        assert objects is not None
        score, category = _chances_of(objects[:, 1:], self._category_columns).max(dim=1)
        guessed = self._scores(batch._replace(categories=self._category_columns.index_select(0, category)))
        found = download(*self._chances(scores), category, score, *self._chances(guessed))
        return Relations(ends, *found[:2]), Classified(rows, found[2], found[3], Relations(ends, *found[4:]))

    def _scores(self, batch: RelationBatch) -> RelationScores:
        """An image with very many pairs is asked about in several calls."""
        calls = (batch.some_pairs(slice(at, at + self._limit)) for at in range(0, len(batch.pairs), self._limit))
        first, *others = (checked_scores(self.fn(part), part) for part in calls)
        self.knows_unrelated = first.related is not None
        if not others:
            return first
        logits, related, _ = zip(first, *others)
        return RelationScores(torch.cat(logits), torch.cat(related) if self.knows_unrelated else None, first.objects)

    def _chances(self, scores: RelationScores) -> tuple[Tensor, Tensor]:
        logits, related, _ = scores
        chances = _chances_of(logits, self._predicate_columns) if self._is_reordered else logits.softmax(dim=1)
        return chances, logits.new_ones(len(logits)) if related is None else related.float().sigmoid()


def _chances_of(logits: Tensor, columns: Tensor) -> Tensor:
    """The softmax over `columns`, which count from 1. Column 0 is a label that the model lacks: its chance is 0."""
    return functional.pad(logits.float(), (1, 0), value=-torch.inf).index_select(1, columns).softmax(dim=1)
