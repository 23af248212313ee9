"""Choosing some of a set's images: for a trial, and for validation."""

import zlib
from typing import Literal, get_args

import numpy as np

from roicache.runtime.errors import InputError

from .annotations import TRAIN, AnnotationSet

Task = Literal["expressions", "relationships"]
VALIDATION = "val"
_VALIDATION_SHARE = 0.1
_MAX_VALIDATION_IMAGES = 2000


def split_images(dataset: AnnotationSet, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the readable images that train for `task`, and of those that validate."""
    training, validation = _split(dataset, task)
    if not len(training) or not len(validation):
        raise InputError(f"{dataset.name} has {len(training)} usable training images; training and validation need 2.")
    return training, validation


def validation_mask(dataset: AnnotationSet) -> np.ndarray:
    """[images] whether a model that is trained on the set validates on the image."""
    mask: np.ndarray = dataset.images.split == VALIDATION
    for task in get_args(Task):
        mask[_split(dataset, task)[1]] = True
    return mask


def _split(dataset: AnnotationSet, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Without a `val` split, a tenth of the training images validate, chosen by id and so the same for every seed."""
    if task == "expressions":
        image, split = dataset.objects.image[dataset.expressions.object], dataset.expressions.split
    else:
        image = dataset.objects.image[dataset.relationships.subject]
        split = dataset.images.split[image]
    readable = (dataset.images.key != "")[image]
    training, validation = (np.unique(image[readable & (split == name)]).astype(int) for name in (TRAIN, VALIDATION))
    if len(validation) or len(training) < 2:
        return training, validation
    order = np.argsort([zlib.crc32(f"val {name}".encode()) for name in dataset.images.id[training]], kind="stable")
    count = min(max(round(_VALIDATION_SHARE * len(training)), 1), _MAX_VALIDATION_IMAGES)
    return np.sort(training[order[count:]]), np.sort(training[order[:count]])


def limit_images(dataset: AnnotationSet, limit: int | None) -> AnnotationSet:
    """The first `limit` images, taken from each split in proportion, so that training and evaluation still work."""
    if limit is None or limit >= len(dataset.images):
        return dataset
    progress = np.zeros(len(dataset.images))
    for split in set(dataset.images.split):
        rows = dataset.images.split == split
        progress[rows] = np.arange(rows.sum()) / rows.sum()
    keep = np.zeros(len(progress), bool)
    keep[np.argsort(progress, kind="stable")[:limit]] = True
    return _part_of(dataset, keep)


def same_images(detections: AnnotationSet, dataset: AnnotationSet) -> AnnotationSet:
    """`detections` on the images that `dataset` has."""
    keep = np.array([image_id in dataset.image_rows for image_id in detections.images.id], bool)
    return detections if keep.all() else _part_of(detections, keep)


def _part_of(dataset: AnnotationSet, keep: np.ndarray) -> AnnotationSet:
    return dataset.keep_images(keep).replace(notes={"limited_from": len(keep), **dataset.notes})
