"""What each of STA's training stages is allowed to see, and how it draws a batch."""

from functools import cached_property

import numpy as np
from torch import Tensor

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.recipe import MAP_TAP
from roicache.models.sta import weak_loss
from roicache.runtime.transfers import download

from ..training.bank import FeatureBank
from .answers import Model
from .batches import Groups, MapRegions, RelationBatch, RelationScores, ends_of, map_regions, take_features
from .data import RelationData, distinct_in_order
from .geometry import ROIS_PER_BOX, sample_rois
from .padding import WeakPadding
from .scoring.recall import ordered_pairs

_MAX_WEAK_OBJECTS, _WEAK_VALIDATION_IMAGES = 24, 16
_MAX_MAPS, _BOXES_PER_MAP = 16, 4


class TripletData(RelationData):
    """The paper's batches: one item is an annotated pair, from any image."""

    @cached_property
    def rows(self) -> np.ndarray:
        return self.scenes.relationships.rows(self.images)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, numbers: np.ndarray, bank: FeatureBank, random: np.random.Generator | None = None) -> RelationBatch:
        scenes, rows = self.scenes, self.rows[numbers]
        if MAP_TAP in self.taps and random:  # whole images, so that few maps are read
            rows = scenes.relationships.rows(random.choice(self.images, len(numbers)))[: len(numbers)]
        ends = ends_of(self.dataset, rows)
        return scenes.batch(bank, scenes.by_image(ends), ends, scenes.targets(rows), scenes.annotated_geometry[rows])


class WeakData(RelationData):
    """All pairs of some of each image's boxes. The batch's `target` is [I, K]: which predicates each image has."""

    padding = WeakPadding()

    def batch(self, numbers: np.ndarray, bank: FeatureBank, random: np.random.Generator | None = None) -> RelationBatch:
        return self._batch(distinct_in_order(self.images[numbers]), bank, random or np.random.default_rng(0))

    def _batch(self, images: np.ndarray, bank: FeatureBank, random: np.random.Generator) -> RelationBatch:
        scenes = self.scenes
        rows, owner = scenes.objects.sample(images, _MAX_WEAK_OBJECTS, random)
        alone = rows[scenes.objects.counts[images][owner] == 1]
        ends = np.concatenate([ordered_pairs(rows, owner), np.column_stack([alone, alone])])
        labels = np.zeros((len(images), len(self.predicates)), np.float32)
        image = np.arange(len(images)).repeat(scenes.relationships.counts[images])
        labels[image, scenes.targets(scenes.relationships.rows(images)) - 1] = 1
        return scenes.batch(bank, rows, ends, labels)

    @staticmethod
    def loss(scores: RelationScores, batch: RelationBatch) -> Tensor:
        image = batch.image.index_select(0, batch.pairs[:, 0])
        return weak_loss(scores.predicates, image, batch.target, batch.pair_mask)

    def validate(self, fn: Model, bank: FeatureBank) -> float:
        """Minus the weak loss: choosing by accuracy would look at pairs' labels."""
        images, losses = self.validation_images, []
        for group in np.array_split(images, -(-len(images) // _WEAK_VALIDATION_IMAGES)):
            scores = fn(batch := self._batch(group, bank, np.random.default_rng(0)))
            assert isinstance(scores, RelationScores)
            losses.append(self.loss(scores, batch))
        return -float(np.mean(download(*losses)))


class Domain:
    """The shuffle: a bag of boxes. It is built from a sorted set of objects, so no trace of the pairing is left."""

    def __init__(self, dataset: AnnotationSet, objects: np.ndarray) -> None:
        self.dataset, self.objects = dataset, np.unique(objects)
        self._by_image = Groups(dataset.objects.image[self.objects], len(dataset.images))
        self._images = np.flatnonzero(self._by_image.counts)
        self._proposals = Groups(dataset.proposals.object, len(dataset.objects))

    def cached(self, bank: FeatureBank, taps: list[str], count: int, random: np.random.Generator) -> dict[str, Tensor]:
        return take_features(bank, taps, self.dataset.objects.region[random.choice(self.objects, count)])

    def sampled(self, bank: FeatureBank, count: int, random: np.random.Generator) -> MapRegions:
        """Ten RoIs around each box. The boxes come from few images, so that few maps are read."""
        dataset, boxes = self.dataset, -(-count // ROIS_PER_BOX)
        rows, _ = self._by_image.sample(random.choice(self._images, min(boxes, _MAX_MAPS)), _BOXES_PER_MAP, random)
        objects = np.resize(self.objects[rows], boxes)
        image, owner = dataset.objects.image[objects], np.arange(boxes).repeat(self._proposals.counts[objects])
        proposals = dataset.proposals.box[self._proposals.rows(objects)]
        rois = sample_rois(dataset.objects.box[objects], proposals, owner, dataset.images.size[image], random)
        return map_regions(bank, dataset, image.repeat(ROIS_PER_BOX)[:count], rois.reshape(-1, 4)[:count])


def shuffled_domains(data: RelationData, weak: bool) -> tuple[Domain, Domain]:
    """Subjects and objects. Which role a box plays is a pair's label too, so weak training has all boxes in both."""
    dataset, scenes = data.dataset, data.scenes
    if weak:
        everything = Domain(dataset, scenes.objects.rows(data.images))
        return everything, everything
    subjects, objects = ends_of(dataset, scenes.relationships.rows(data.images)).T
    return Domain(dataset, subjects), Domain(dataset, objects)
