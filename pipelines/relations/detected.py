"""A dataset with a detector's boxes in place of its own. Images, categories and predicates stay the dataset's."""

import numpy as np

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import AnnotationSet, Objects, Proposals
from roicache.cache_schema.detections import Detected

from ..training.cached_sets import label_numbers
from .batches import Groups, ends_of
from .scoring.recall import MIN_IOU


def moved_set(dataset: AnnotationSet, detected: Detected) -> AnnotationSet:
    """Each annotated box gives way to the detection that overlaps it most; the classes stay the annotated ones."""
    found = _found(detected)
    match = _best_overlaps(dataset, found)
    kept = match >= 0
    objects = found.take(match[kept]).replace(category=dataset.objects.category[kept], score=np.ones(kept.sum()))
    return _with_objects(dataset, objects, np.where(kept, np.cumsum(kept) - 1, -1))


def detected_set(dataset: AnnotationSet, detected: Detected, most: int, with_targets: bool = False) -> AnnotationSet:
    """Each image's `most` best detections whose class the dataset has, by name."""
    found = _found(detected)
    category = (label_numbers(detected.annotations.categories, dataset.categories) - 1)[found.category]
    order = np.lexsort((-found.score, found.image))
    order = order[category[order] >= 0]
    order = order[np.arange(len(order)) - found.image[order].searchsorted(found.image[order]) < most]
    objects = found.take(order).replace(category=category[order])
    match = _best_overlaps(dataset, objects) if with_targets else np.full(len(dataset.objects), -1)
    return _with_objects(dataset, objects, match)


def _found(detected: Detected) -> Objects:
    image = np.arange(len(detected.rows)).repeat([len(rows) for rows in detected.rows])
    return detected.annotations.objects.take(np.concatenate(detected.rows).astype(np.int64)).replace(image=image)


def _best_overlaps(dataset: AnnotationSet, found: Objects) -> np.ndarray:
    """For each annotated object, the row of `found` that overlaps it most, by at least a half; else -1."""
    match, groups = np.full(len(dataset.objects), -1), Groups(found.image, len(dataset.images))
    for image in np.flatnonzero(groups.counts):
        own, pool = dataset.objects_by_image[image], groups.rows(np.array([image]))
        overlap = boxes.iou(dataset.objects.box[own, None], found.box[pool])
        match[own] = np.where(overlap.max(axis=1) >= MIN_IOU, pool[overlap.argmax(axis=1)], -1)
    return match


def _with_objects(dataset: AnnotationSet, objects: Objects, match: np.ndarray) -> AnnotationSet:
    """`match` gives each annotated object's row among `objects`. Relationships that lose an end are left out."""
    ends = match[ends_of(dataset, slice(None))]
    kept = (ends >= 0).all(axis=1)
    relationships = dataset.relationships.take(kept).replace(subject=ends[kept, 0], object=ends[kept, 1])
    empty = {"expressions": dataset.expressions.take(slice(0)), "proposals": Proposals()}
    return dataset.replace(objects=objects, relationships=relationships, **empty)
