"""Triplets, annotated or candidate, as recall counts them."""

from dataclasses import dataclass

import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet, Objects
from roicache.cache_schema.tables import Column, Table, column

MIN_IOU = 0.5


@dataclass(kw_only=True, eq=False)
class Triplets(Table):
    image: Column = column(np.int64)
    labels: Column = column(np.int64, width=3)  # subject's class, predicate, object's class
    subject_box: Column = column(np.float32, width=4)
    object_box: Column = column(np.float32, width=4)
    score: Column = column(np.float64, 1)


def pairs_of(
    objects: Objects,
    ends: np.ndarray,
    category: np.ndarray | None = None,
    score: np.ndarray | None = None,
    image: np.ndarray | None = None,
) -> Triplets:
    """The pairs of [P, 2] rows of `objects`. `category`, `score` and `image` stand in for the objects' own."""
    subject, target = ends.T
    category, score = objects.category if category is None else category, objects.score if score is None else score
    labels = np.zeros((len(ends), 3), np.int64)
    labels[:, 0], labels[:, 2] = category[subject], category[target]
    return Triplets(
        image=(objects.image if image is None else image)[subject],
        labels=labels,
        subject_box=objects.box.take(subject, axis=0),
        object_box=objects.box.take(target, axis=0),
        score=score[subject].astype(np.float64) * score[target],
    )


def spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of `counts` numbers from each of `starts`, one after the other."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def ordered_pairs(rows: np.ndarray, image: np.ndarray) -> np.ndarray:
    """[P, 2] all ordered pairs of two different `rows` on one image. Their [N] `image` ascends."""
    starts = image.searchsorted(image)
    counts = image.searchsorted(image, side="right") - starts
    subject, target = np.arange(len(rows)).repeat(counts), spans(starts, counts)
    differ = subject != target
    return np.column_stack([rows[subject[differ]], rows[target[differ]]])


def annotated_triplets(dataset: AnnotationSet) -> Triplets:
    rows = dataset.relationships
    triplets = pairs_of(
        dataset.objects, np.column_stack([rows.subject, rows.object]), score=np.ones(len(dataset.objects))
    )
    triplets.labels[:, 1] = rows.predicate
    return triplets


def unseen_in_training(dataset: AnnotationSet, triplets: Triplets) -> np.ndarray:
    """For each of the dataset's `triplets`, whether no training row has its three labels."""
    subject, predicate, target = triplets.labels.T
    kind = (subject * len(dataset.categories) + target) * len(dataset.predicates) + predicate
    return ~np.isin(kind, kind[(dataset.images.split == TRAIN)[triplets.image]])
