"""Which sentences train, which validate, and what each may choose among."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import TRAIN, AnnotationSet, Expressions, Objects
from roicache.cache_schema.detections import Detected
from roicache.cache_schema.selection import VALIDATION, split_images

from .questions import MIN_IOU, NO_TARGET, Questions, pose, select_detections


@dataclass(frozen=True, eq=False)
class Split:
    """Some of a set's sentences."""

    dataset: AnnotationSet
    name: str
    rows: np.ndarray  # of its expressions

    @classmethod
    def named(cls, dataset: AnnotationSet, name: str) -> "Split":
        return cls(dataset, name, np.flatnonzero(dataset.expressions.split == name))

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return f"{self.dataset.name} {self.name}"

    @cached_property
    def sentences(self) -> Expressions:
        return self.dataset.expressions.take(self.rows)

    @cached_property
    def targets(self) -> Objects:
        return self.dataset.objects.take(self.dataset.expressions.object[self.rows])

    @property
    def image_ids(self) -> set[str]:
        return set(self.dataset.images.id[self.targets.image])

    def where(self, keep: np.ndarray) -> "Split":
        """`keep` has an entry for each sentence."""
        return replace(self, rows=self.rows[keep])

    def annotated(self, categories: list[str]) -> Questions:
        """Among all objects of the image, if it could be read."""
        dataset = self.dataset
        pools = [rows if key else rows[:0] for rows, key in zip(dataset.objects_by_image, dataset.images.key)]
        questions = pose(dataset, pools, self.targets.image, self.sentences.text, categories)
        place = np.zeros(len(dataset.objects), int)
        place[questions.candidates.object] = np.arange(len(questions.candidates))
        questions.target = place[self.sentences.object[questions.asked]] - questions.start[questions.scene]
        return questions

    def detected(self, found: Detected, min_score: float, categories: list[str]) -> Questions:
        """Among the image's detections. The target is the one that fits best, if any fits."""
        used, pool = np.unique(self.targets.image, return_inverse=True)
        pools = [select_detections(found.annotations.objects, found.rows[image], min_score) for image in used]
        questions = pose(found.annotations, pools, pool, self.sentences.text, categories)
        fit = self.overlaps(questions)
        best = questions.best(fit)
        questions.target = np.where(fit[questions.first_pair + best] >= MIN_IOU, best, NO_TARGET)
        return questions

    def overlaps(self, questions: Questions) -> np.ndarray:
        """For each of the questions' pairs, the candidate's IoU with the sentence's target."""
        sentence, candidate = questions.pairs()
        return boxes.iou(questions.candidates.box[candidate], self.targets.box[questions.asked[sentence]])


def evaluation_splits(dataset: AnnotationSet) -> list[Split]:
    names = sorted(set(dataset.expressions.split) - {TRAIN}, key=lambda name: (name != VALIDATION, name))
    return [Split.named(dataset, name) for name in names]


def training_and_validation(dataset: AnnotationSet) -> tuple[Split, Split]:
    """Without a `val` split, validation takes some of the training images."""
    training, validation = split_images(dataset, "expressions")
    train, val = Split.named(dataset, TRAIN), Split.named(dataset, VALIDATION)
    val = val if np.isin(val.targets.image, validation).any() else train
    return train.where(np.isin(train.targets.image, training)), val.where(np.isin(val.targets.image, validation))


def without_evaluated(
    splits: Sequence[Split], sets: Sequence[AnnotationSet], validation: Sequence[Split]
) -> list[Split]:
    """`splits` without the images that any of `sets` evaluates on, under the same id or with the same content."""
    ids: set[str] = set()
    keys: set[str] = set()
    held_out = [(dataset, dataset.evaluation_images()) for dataset in sets]
    for dataset, names in [*held_out, *((split.dataset, split.image_ids) for split in validation)]:
        ids |= names
        keys |= {dataset.images.key[dataset.image_rows[name]] for name in names}

    def is_free(dataset: AnnotationSet) -> np.ndarray:
        return np.array([i not in ids and key not in keys for i, key in zip(dataset.images.id, dataset.images.key)])

    return [split.where(is_free(split.dataset)[split.targets.image]) for split in splits]
