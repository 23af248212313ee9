"""A photo with its candidate boxes, and the answers about it."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NotRequired, TypedDict

import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet
from roicache.cache_schema.recipe import Recipe
from roicache.runtime.errors import InputError

from ..results.predictions import Explanation
from ..text.words import words
from ..training.bank import Features

PathLike = str | os.PathLike[str]
Box = Sequence[float | str | None]  # x1, y1, x2, y2, and optionally a category's name
NO_RELATION_RUN = (
    "Relating needs a trained run. `roicache train-sta --dataset vrd --preset best --taps none` makes one from "
    "VRD's annotations alone, without its photos."
)


class PhotoError(InputError):
    """One photo cannot be answered. Others still can."""


class Located(TypedDict):
    box: list[float]  # x1, y1, x2, y2 in the upright photo's pixels
    category: str | None


class Candidate(Located):
    score: float


class Grounding(Explanation):
    """`box` is None where the model answers that nothing matches."""

    sentence: str
    box: list[float] | None
    category: str | None
    mask: str | None  # COCO polygons or RLE, as JSON
    candidates: list[Candidate]
    answer: NotRequired[Literal["no match"]]


class Triplet(TypedDict):
    subject: Located
    predicate: str
    object: Located
    score: float


class Origin(TypedDict, total=False):
    """Of a photo's boxes. Empty where they were given or annotated."""

    detector: str
    detector_trained_on: str


class Hit(Candidate, Origin):
    image: str
    image_key: str
    region_id: int


@dataclass(frozen=True)
class Photo:
    """One image of a set, which may be a cache's or have only this image."""

    path: str
    annotations: AnnotationSet
    rows: np.ndarray  # of the set's objects: the candidates
    features: Features
    recipes: Mapping[str, Recipe]
    origin: Origin
    load: Callable[[], np.ndarray]

    @cached_property
    def pixels(self) -> np.ndarray:
        return self.load()

    def describe(self, row: int) -> Located:
        objects = self.annotations.objects
        return {
            "box": rounded(objects.box[row]),
            "category": self.annotations.categories[objects.category[row]] or None,
        }


def rounded(box: np.ndarray) -> list[float]:
    return [round(value, 2) for value in box.tolist()]


def phrase(triplet: Triplet) -> str:
    subject, target = triplet["subject"]["category"] or "subject", triplet["object"]["category"] or "object"
    return f"{subject} - {triplet['predicate']} - {target}"


def as_line(answer: Grounding) -> dict[str, object]:
    """For printing, with the mask as a value and not as text."""
    return {**answer, "mask": json.loads(answer["mask"] or "null")}


def origin_of(set_name: str, notes: Mapping[str, object]) -> Origin:
    if not set_name.endswith(DETECTIONS_SUFFIX):
        return Origin()
    detector = str(notes.get("detector") or notes.get("detections_file"))
    return Origin(detector=detector, detector_trained_on=str(notes.get("trained_on", "unknown")))


def require_words(sentence: str) -> None:
    if not words(sentence):
        raise InputError("The sentence has no words.")
