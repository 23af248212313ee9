"""`RelationData`: images with their objects and pairs, for a `DataLoader`, for `fit` and for `evaluate`."""

import copy
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet
from roicache.cache_schema.detections import Detected, detections_of
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MAP_TAP, MEAN_SUFFIX
from roicache.cache_schema.selection import VALIDATION, limit_images, split_images
from roicache.cache_schema.store.storage import Location
from roicache.runtime.errors import InputError, unknown_name

from ..results.provenance import provenance
from ..settings import CacheSettings, STAEvalSettings
from ..training.bank import FeatureBank
from ..training.cached_sets import load_sets, opened, suitable_sets
from ..training.record import Evaluation, Inputs, RunRecord, describe_inputs
from ..training.task import TaskData
from .analysis import Analysis, analyse
from .answers import Asker, Model
from .batches import RelationBatch, Scenes, ends_of
from .detected import detected_set, moved_set
from .padding import RelationPadding
from .protocols import score_annotated, score_detected
from .scoring.recall import spans
from .scoring.scorer import Benchmark, SplitScorer

UNRELATED = 32


class RelationItem(NamedTuple):
    number: int
    image_id: str
    objects: np.ndarray  # rows of `data.scenes.dataset.objects`
    relationships: np.ndarray  # rows of its relationships


class RelationData(TaskData[RelationBatch]):
    """One item is an image: its objects, its annotated pairs, and up to `unrelated` pairs that have no relation.

    The split `train` leaves out the images that validate. `categories` and `predicates` are the names by which a
    model numbers its labels, if it was trained on another set. `limit` cuts what is trained on and what is scored.
    """

    task = "relationships"
    padding = RelationPadding()

    def __init__(
        self,
        cache: Cache | Location,
        dataset: str | None = None,
        split: str = TRAIN,
        *,
        taps: str | Sequence[str] = (),
        boxes: Literal["annotated", "detected"] = "annotated",
        unrelated: int = UNRELATED,
        max_detections: int = STAEvalSettings.max_detections,
        limit: int | None = None,
        categories: Sequence[str] | None = None,
        predicates: Sequence[str] | None = None,
    ) -> None:
        self.cache = opened(cache)
        self.whole = load_set(self.cache, dataset)
        self.split, self.unrelated, self.max_detections = split, unrelated, max_detections
        self.categories = list(self.whole.categories if categories is None else categories)
        self.predicates = list(self.whole.predicates if predicates is None else predicates)
        self.taps = self.recorded = [tap.strip() for tap in taps.split(",")] if isinstance(taps, str) else list(taps)
        for tap in self.taps:
            if tap.removesuffix(MEAN_SUFFIX) not in self.cache.taps:
                raise unknown_name("tap", tap, self.cache.taps)
        self.dataset = shown = limit_images(self.whole, limit)
        if boxes not in ("annotated", "detected"):
            raise unknown_name("kind of boxes", boxes, ("annotated", "detected"))
        if boxes == "detected":
            if not (detected := detections_of(self.cache, self.dataset)):
                raise InputError(f"{self.cache.url} has no detections of {shown.name}. Extract them with --detect.")
            shown = detected_set(self.dataset, detected, max_detections, with_targets=True)
        self.scenes = self._scenes(shown)
        if not self.scenes.predicate_numbers.any():
            raise InputError(f"{shown.name} has none of the predicates that the model was trained on.")
        self.region_count = len(shown.objects)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {tap: self.cache.row_shape(tap) for tap in self.taps if tap != MAP_TAP}

    @property
    def channels(self) -> dict[str, int]:
        return {tap: shape[-1] for tap, shape in self.shapes.items()}

    @cached_property
    def images(self) -> np.ndarray:
        """The items, as rows of `dataset.images`."""
        return self._images_of(self.split)

    def _images_of(self, split: str) -> np.ndarray:
        images, has_pairs = self.dataset.images, self.scenes.relationships.counts > 0
        if split in (TRAIN, VALIDATION) and (split == TRAIN or VALIDATION not in images.split):
            chosen = split_images(self.dataset, self.task)[split == VALIDATION]
        elif split in images.split:
            chosen = np.flatnonzero((images.split == split) & (images.key != ""))
        else:
            raise unknown_name(f"split of {self.dataset.name}", split, sorted({*images.split, VALIDATION}))
        return chosen[has_pairs[chosen]]

    @cached_property
    def validation_images(self) -> np.ndarray:
        chosen = split_images(self.dataset, self.task)[1]
        return chosen[self.scenes.relationships.counts[chosen] > 0]

    def validation(self) -> Self:
        """The same data on the images that choose the checkpoint."""
        other = copy.copy(self)
        other.split, other.images = VALIDATION, self.validation_images
        return other

    def reading(self, taps: Sequence[str]) -> Self:
        """The same data with other taps."""
        other, scenes = copy.copy(self), copy.copy(self.scenes)
        other.scenes = scenes
        other.taps = other.recorded = scenes.taps = list(taps)
        return other

    def _scenes(self, dataset: AnnotationSet) -> Scenes:
        return Scenes(dataset, self.taps, self.categories, self.predicates)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, number: int) -> RelationItem:
        image, scenes = self.images[[number]], self.scenes
        image_id = self.dataset.images.id[image[0]]
        return RelationItem(number % len(self), image_id, scenes.objects.rows(image), scenes.relationships.rows(image))

    def batch(self, numbers: np.ndarray, bank: FeatureBank, random: np.random.Generator | None = None) -> RelationBatch:
        scenes, images = self.scenes, distinct_in_order(self.images[numbers])
        rows = scenes.relationships.rows(images)
        ends, target, geometry = ends_of(scenes.dataset, rows), scenes.targets(rows), scenes.annotated_geometry[rows]
        if self.unrelated:
            others = self._unrelated_pairs(images, ends, random or np.random.default_rng(images))
            ends, geometry = np.concatenate([ends, others]), np.concatenate([geometry, scenes.geometry(others)])
            target = np.pad(target, (0, len(others)))
        return scenes.batch(bank, scenes.objects.rows(images), ends, target, geometry)

    def _unrelated_pairs(self, images: np.ndarray, related: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Evenly spaced among each image's ordered pairs, from a random start, so that they are never all listed."""
        groups = self.scenes.objects
        pairs = groups.counts[images] * (groups.counts[images] - 1)
        drawn = np.minimum(pairs, self.unrelated)
        image, place = images.repeat(drawn), spans(np.zeros_like(drawn), drawn) + random.random(drawn.sum())
        code = (place * (pairs / drawn.clip(min=1)).repeat(drawn)).astype(np.int64)
        subject, target = np.divmod(code, groups.counts[image] - 1)
        ends = groups.order[groups.starts[image, None] + np.column_stack([subject, target + (target >= subject)])]
        key = np.array([len(groups.order), 1])
        return ends[~np.isin(ends @ key, related @ key)]

    def inputs(self) -> Inputs:
        try:
            trained_on = self.dataset.images.id[self.images].tolist()
        except InputError:  # a set with too little to train on can still be scored
            trained_on = []
        return describe_inputs(self.cache, [self.dataset], self.recorded, trained_on)

    def asker(self, fn: Model, scenes: Scenes, bank: FeatureBank) -> Asker:
        return Asker(fn, scenes, bank, sum(map(math.prod, self.shapes.values())))

    def validate(self, fn: Model, bank: FeatureBank) -> float:
        """The percentage of annotated pairs whose best predicate is the annotated one."""
        scenes, hits, total = self.scenes, 0, 0
        for answer in self.asker(fn, scenes, bank).annotated(self.validation_images):
            truth = scenes.dataset.relationships.predicate[scenes.relationships.rows(answer.images)]
            hits, total = hits + int((answer.relations.chances.argmax(axis=1) == truth).sum()), total + len(truth)
        return 100 * (hits / max(total, 1))

    def score(self, fn: Model, bank: FeatureBank, trained: RunRecord | None) -> Evaluation:
        """Zero-shot rows and baselines come from all training rows, whatever the limit."""
        whole, benchmark = self.whole, Benchmark(self.whole)
        kept = np.array([whole.image_rows[image_id] for image_id in self.dataset.images.id])
        detected = detections_of(self.cache, whole)
        asker = self.asker(fn, self._scenes(whole), bank)
        on_detections = [self.asker(fn, self._scenes(each), bank) for each in self._detected_sets(detected)]
        origin = provenance(self.cache, self.taps, whole.name)
        detected_origin = provenance(self.cache, self.taps, whole.name, detected.annotations) if detected else None
        weak = bool(trained and trained.settings.get("weak"))
        rows, scorers = [], []
        for split, images in self._scored_splits(benchmark, kept):
            detected_on = np.flatnonzero(detected.detected_on) if detected else None
            scorer = SplitScorer(benchmark, split, images, detected_on, weak)
            scorer.split = split or VALIDATION
            if not len(scorer.images):
                continue
            readable = scorer.images[whole.images.key[scorer.images] != ""]
            notes = self.notes(scorer, trained) + score_annotated(scorer, asker, readable)
            if detected and len(looked_at := readable[detected.detected_on[readable]]):
                score_detected(scorer, on_detections[0], on_detections[1], looked_at)
            rows += scorer.rows(origin, detected_origin, notes)
            scorers.append(scorer)
        if not scorers:
            raise InputError(f"No image with relationships is left to score in {whole.name}. Raise the limit.")
        predictions = itertools.chain.from_iterable(scorer.predictions() for scorer in scorers)
        return Evaluation(rows, predictions, [*map(self.analyse, scorers)], len(kept) < len(whole.images))

    def _scored_splits(self, benchmark: Benchmark, kept: np.ndarray) -> list[tuple[str | None, np.ndarray]]:
        if self.split == TRAIN:
            return [(split, kept) for split in benchmark.splits]
        images = self.images  # refuses an unknown split
        return [(self.split, kept) if self.split in self.whole.images.split else (None, kept[images])]

    def _detected_sets(self, detected: Detected | None) -> list[AnnotationSet]:
        whole = self.whole
        return [moved_set(whole, detected), detected_set(whole, detected, self.max_detections)] if detected else []

    def analyse(self, scorer: SplitScorer) -> Analysis:
        return analyse(scorer)

    def notes(self, scorer: SplitScorer, trained: RunRecord | None) -> list[str]:
        images, name, notes = self.whole.images, self.whole.name, []
        if unread := int((images.key[scorer.truth.image] == "").sum()):
            notes.append(f"{name}: {unread:,} rows on unreadable images count as misses.")
        if trained and (seen := len(set(trained.training_images).intersection(images.id[scorer.images]))):
            notes.append(f"The run was trained on {seen:,} of these images of {name}.")
        if unknown := int((self.scenes.predicate_numbers[scorer.truth.labels[:, 1]] == 0).sum()):
            notes.append(f"{name}: {unknown:,} rows have a predicate that the model lacks, and count as misses.")
        return notes


def load_set(cache: Cache, name: str | None) -> AnnotationSet:
    """The named set, else the cache's first with relationships."""
    default = suitable_sets(cache, "relationships")[:1]
    dataset, *others = load_sets(cache, CacheSettings(dataset=name), "relationships", default)
    if others:
        raise InputError("A relationship model trains on one dataset at a time: each has its own predicates.")
    return dataset


def distinct_in_order(values: np.ndarray) -> np.ndarray:
    """An image that a batch draws twice, at the turn of a pass, counts once."""
    return values[np.sort(np.unique(values, return_index=True)[1])]
