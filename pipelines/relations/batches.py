"""What a relationship model is given, and what it answers.

R objects of I images, at most N an image; P pairs; K predicates; L categories.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.recipe import MAP_TAP
from roicache.runtime.errors import InputError
from roicache.runtime.pooling import Rois, plan_rois, pool_rois
from roicache.runtime.transfers import upload

from ..training.bank import FeatureBank
from ..training.cached_sets import label_numbers
from .geometry import pair_features
from .scoring.recall import ordered_pairs, spans

NO_TARGET = -100  # which `cross_entropy` ignores


class MapRegions(NamedTuple):
    """Boxes that are still to be pooled from their images' maps."""

    cells: Tensor  # [V, C] of all maps, row by row
    map_index: Tensor  # [V]
    rois: Rois

    def pool(self, cells: Tensor | None = None) -> Tensor:
        """[R, 7, 7, C] from the maps, or from `cells` that were computed from theirs."""
        return pool_rois((self.cells if cells is None else cells).float(), self.rois)


class RelationBatch(NamedTuple):
    features: dict[str, Tensor]  # by tap, float32: [R, C] for TAP_mean and for vectors, else [R, H, W, C]
    boxes: Tensor  # [R, 4] x1, y1, x2, y2 as shares of the image's width and height
    categories: Tensor  # [R] counted from 1; 0 is unknown
    confidence: Tensor  # [R] the detector's score; 1 for an annotated box
    image: Tensor  # [R] ascending, from 0
    members: Tensor  # [I, N] each image's objects, padded
    mask: Tensor  # [I, N] false at padding
    pairs: Tensor  # [P, 2] subject and object, among the R
    geometry: Tensor  # [P, 24] of the two boxes
    target: Tensor  # [P] the predicate, counted from 1; 0 is "no relation". -100 while a model is being scored.
    category_count: int  # L
    predicate_count: int  # K
    maps: MapRegions | None = None  # with the tap `map`
    pair_mask: Tensor | None = None  # [P] false for the pairs that pad a training batch; None without padding

    def some_pairs(self, span: slice) -> "RelationBatch":
        return self._replace(pairs=self.pairs[span], geometry=self.geometry[span], target=self.target[span])


class RelationScores(NamedTuple):
    """Logits. A model may also answer with `predicates` alone."""

    predicates: Tensor  # [P, K]; or [P, 1 + K], with "no relation" first
    related: Tensor | None = None  # [P] that there is any relation
    objects: Tensor | None = None  # [R, 1 + L], numbered like `batch.categories`


def checked_scores(output: object, batch: RelationBatch) -> RelationScores:
    """Any answer that a model may give, with "no relation" taken out of its predicates."""
    parts = output if isinstance(output, tuple) and 0 < len(output) <= 3 else (output,)
    if not all(isinstance(part, Tensor | np.ndarray | None) for part in parts) or parts[0] is None:
        raise InputError(f"A model answers with a tensor or RelationScores, not with {type(output).__name__}.")
    logits, related, objects = RelationScores(*upload(parts, batch.pairs.device))
    count, known = len(batch.pairs), batch.predicate_count
    for name, tensor, shapes in (
        ("predicates", logits, [(count, known + 1), (count, known)]),
        ("related", related, [(count,)]),
        ("objects", objects, [(len(batch.boxes), batch.category_count + 1)]),
    ):
        if tensor is not None and tensor.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise InputError(f"The model's `{name}` have the shape {list(tensor.shape)}, not {wanted}.")
    logits = logits.float()
    if logits.shape[1] > known:
        logits, related = logits[:, 1:], logits[:, 1:].logsumexp(dim=1) - logits[:, 0]
    return RelationScores(logits, related, objects)


def relation_loss(output: Tensor | RelationScores, batch: RelationBatch) -> Tensor:
    """The sum of the mean cross-entropies of all that the model answers."""
    predicates, related, objects = checked_scores(output, batch)
    loss = known_cross_entropy(predicates, batch.target - 1)
    if related is not None:
        loss = loss + compute_relatedness_loss(related, batch.target != 0, batch.pair_mask)
    return loss if objects is None else loss + known_cross_entropy(objects[:, 1:], batch.categories - 1)


def compute_relatedness_loss(logits: Tensor, is_related: Tensor, pair_mask: Tensor | None) -> Tensor:
    """The mean binary cross-entropy over [P] pairs, without those where `pair_mask` is false."""
    losses = functional.binary_cross_entropy_with_logits(logits.float(), is_related.float(), reduction="none")
    return losses.mean() if pair_mask is None else (losses * pair_mask).sum() / pair_mask.sum()


def known_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """The mean over the targets that are not negative; 0 if there is none."""
    total = functional.cross_entropy(logits.float(), target.clamp(min=-1), ignore_index=-1, reduction="sum")
    return total / (target >= 0).sum().clamp(min=1)


def ends_of(dataset: AnnotationSet, rows: np.ndarray | slice) -> np.ndarray:
    """[P, 2] subjects and objects of these relationships."""
    return np.column_stack([dataset.relationships.subject[rows], dataset.relationships.object[rows]]).astype(np.int64)


class Groups:
    """The rows of a table by their owner, to be taken for many owners at once."""

    def __init__(self, owner: np.ndarray, owners: int) -> None:
        self.order, self.counts = np.argsort(owner, kind="stable"), np.bincount(owner, minlength=owners)
        self.starts = np.cumsum(self.counts) - self.counts

    def rows(self, owners: np.ndarray) -> np.ndarray:
        return self.order[spans(self.starts[owners], self.counts[owners])]

    def sample(self, owners: np.ndarray, most: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Up to `most` random rows of each owner, and each row's place in `owners`."""
        rows, place = self.rows(owners), np.arange(len(owners)).repeat(self.counts[owners])
        kept = np.arange(len(rows)) - place.searchsorted(place) < most
        return rows[np.lexsort((random.random(len(rows)), place))][kept], place[kept]


def take_features(bank: FeatureBank, taps: Sequence[str], regions: np.ndarray) -> dict[str, Tensor]:
    taken = {tap: bank.take(tap, regions).float() for tap in taps if tap != MAP_TAP}
    return {tap: values.flatten(1) if values.shape[1:-1] == (1, 1) else values for tap, values in taken.items()}


def map_regions(bank: FeatureBank, dataset: AnnotationSet, image: np.ndarray, box: np.ndarray) -> MapRegions:
    """Any [R, 4] boxes on [R] images."""
    images, owner = np.unique(image, return_inverse=True)
    maps, scales = zip(*(bank.take_map(key) for key in dataset.images.key[images]))
    sizes = np.array([values.shape[:2] for values in maps])
    cells = torch.cat([values.flatten(0, 1) for values in maps])
    map_index = torch.from_numpy(np.arange(len(maps), dtype=np.int32).repeat(sizes.prod(axis=1)))
    return MapRegions(cells, map_index, plan_rois(box * np.tile(scales, 2)[owner], owner, map_sizes=sizes))


class Scenes:
    """A set's objects as a model sees them: with these taps, and with labels numbered by the model's lists."""

    def __init__(
        self, dataset: AnnotationSet, taps: Sequence[str], categories: list[str], predicates: list[str]
    ) -> None:
        self.dataset, self.taps = dataset, list(taps)
        self.category_count, self.predicate_count = len(categories), len(predicates)
        self.category_numbers = _numbers(dataset.categories, categories)
        self.predicate_numbers = _numbers(dataset.predicates, predicates)
        self.objects = Groups(dataset.objects.image, len(dataset.images))
        self.relationships = Groups(dataset.objects.image[dataset.relationships.subject], len(dataset.images))
        self._sizes = dataset.images.size.clip(min=1).astype(np.float32)

    @cached_property
    def annotated_geometry(self) -> np.ndarray:
        """Of every relationship, for training to look up."""
        return self.geometry(ends_of(self.dataset, slice(None)))

    def geometry(self, ends: np.ndarray) -> np.ndarray:
        objects = self.dataset.objects
        subject, target = (objects.box.take(end, axis=0) for end in ends.T)
        return pair_features(subject, target, self.dataset.images.size[objects.image[ends[:, 0]]])

    def targets(self, relationships: np.ndarray) -> np.ndarray:
        numbers = self.predicate_numbers[self.dataset.relationships.predicate[relationships]]
        return np.where(numbers > 0, numbers, NO_TARGET)

    def all_pairs(self, images: np.ndarray) -> np.ndarray:
        rows = self.objects.rows(images)
        return ordered_pairs(rows, np.arange(len(images)).repeat(self.objects.counts[images]))

    def batch(
        self,
        bank: FeatureBank,
        rows: np.ndarray,
        ends: np.ndarray,
        target: np.ndarray | None = None,
        geometry: np.ndarray | None = None,
    ) -> RelationBatch:
        """Of the objects in `rows`, where those of one image lie side by side, and [P, 2] `ends` among them."""
        objects = self.dataset.objects
        owner, regions, box = objects.image[rows], objects.region[rows], objects.box[rows]
        if self.taps and (regions < 0).any():
            image_id = self.dataset.images.id[owner[regions.argmin()]]
            raise InputError(f"Image {image_id} of {self.dataset.name} could not be read, so it has no features.")
        starts = np.flatnonzero(np.diff(owner, prepend=-1))
        counts, order = np.diff(starts, append=len(rows)), np.argsort(rows)
        mask = np.arange(counts.max()) < counts[:, None]
        arrays = RelationBatch(
            features=take_features(bank, self.taps, regions),
            boxes=torch.from_numpy(box / np.tile(self._sizes[owner], 2)),
            categories=torch.from_numpy(self.category_numbers[objects.category[rows]]),
            confidence=torch.from_numpy(objects.score[rows]),
            image=torch.from_numpy(np.arange(len(starts)).repeat(counts)),
            members=torch.from_numpy(starts[:, None] + np.arange(mask.shape[1]) * mask),
            mask=torch.from_numpy(mask),
            pairs=torch.from_numpy(order[rows[order].searchsorted(ends)]),
            geometry=torch.from_numpy(self.geometry(ends) if geometry is None else geometry),
            target=torch.from_numpy(np.full(len(ends), NO_TARGET) if target is None else target),
            category_count=self.category_count,
            predicate_count=self.predicate_count,
            maps=map_regions(bank, self.dataset, owner, box) if MAP_TAP in self.taps else None,
        )
        return upload(arrays, bank.device)

    def by_image(self, rows: np.ndarray) -> np.ndarray:
        """The distinct `rows` of objects, in an order that `batch` takes."""
        distinct = np.unique(rows)
        return distinct[np.argsort(self.dataset.objects.image[distinct], kind="stable")]


def _numbers(names: list[str], known: list[str]) -> np.ndarray:
    # Two labels of a set may be spelled alike, and the set's own model tells them apart.
    return np.arange(1, len(names) + 1) if names == known else label_numbers(names, known)
