"""Sentences with the candidates of their images, as flat tables. A scene is one image's candidates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import AnnotationSet, Objects
from roicache.cache_schema.tables import Column, Table, column

from ..training.cached_sets import label_numbers

MIN_IOU = 0.5
NO_TARGET = -100  # what `cross_entropy` ignores
_NMS_IOU = 0.3


@dataclass(kw_only=True, eq=False)
class Candidates(Table):
    scene: Column = column(np.int64)
    box: Column = column(np.float32, width=4)  # in pixels
    category: Column = column(np.int64)  # the model's number for it; 0 if unknown
    kind: Column = column(np.int64)  # equal within a scene for the same category, known or not
    confidence: Column = column(np.float32)
    region: Column = column(np.int64)
    object: Column = column(np.int64)  # row in the set that it came from


@dataclass(kw_only=True, eq=False)
class Questions:
    """S sentences about I scenes, in the scenes' order. Every scene has a sentence and a candidate."""

    candidates: Candidates
    size: np.ndarray  # [I, 2] width, height
    image_id: np.ndarray  # [I]
    cache: np.ndarray  # [I]: which of the data's caches holds its regions
    scene: np.ndarray  # [S]
    text: np.ndarray  # [S]
    target: np.ndarray  # [S] counted within the scene, or NO_TARGET
    asked: np.ndarray  # [S] its place among the sentences that `pose` was given

    def __len__(self) -> int:
        return len(self.scene)

    @cached_property
    def start(self) -> np.ndarray:
        """[I + 1] where each scene's candidates begin."""
        return self.candidates.scene.searchsorted(np.arange(len(self.size) + 1))

    @cached_property
    def count(self) -> np.ndarray:
        """[S] candidates."""
        return np.diff(self.start)[self.scene]

    @cached_property
    def first_pair(self) -> np.ndarray:
        """[S] where each sentence's `pairs` begin."""
        return np.cumsum(self.count) - self.count

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sentence with each of its candidates: the sentence, and the row of `candidates`."""
        return expand(self.start[self.scene], self.count)

    def best(self, values: np.ndarray) -> np.ndarray:
        """[S]: each sentence's first candidate with the highest of these values, one for each of `pairs`."""
        return np.lexsort((-values, np.arange(len(self)).repeat(self.count)))[self.first_pair] - self.first_pair

    @classmethod
    def concatenate(cls, parts: Sequence["Questions"]) -> "Questions":
        first = np.cumsum([0, *(len(part.size) for part in parts)])
        shifted = [part.candidates.replace(scene=part.candidates.scene + at) for part, at in zip(parts, first)]
        names = ("size", "image_id", "cache", "text", "target", "asked")
        return cls(
            candidates=Candidates.concatenate(shifted),
            scene=np.concatenate([part.scene + at for part, at in zip(parts, first)]),
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in names},
        )


def expand(first: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ranges, one after another: which range each entry belongs to, and its value."""
    owner = np.arange(len(count)).repeat(count)
    return owner, np.arange(len(owner)) + (first + count - np.cumsum(count))[owner]


def pose(
    source: AnnotationSet, pools: Sequence[np.ndarray], pool: np.ndarray, text: np.ndarray, categories: list[str]
) -> Questions:
    """Sentence i chooses among the objects `pools[pool[i]]` of `source`. One with an empty pool is left out."""
    asked = np.flatnonzero(np.array([len(rows) for rows in pools], int)[pool])
    asked = asked[np.argsort(pool[asked], kind="stable")]
    used, scene = np.unique(pool[asked], return_inverse=True)
    chosen = [pools[number] for number in used.tolist()]
    rows, objects = np.concatenate([np.zeros(0, int), *chosen]), source.objects
    image = objects.image[[each[0] for each in chosen]]
    candidates = Candidates(
        scene=np.arange(len(chosen)).repeat([len(each) for each in chosen]),
        box=objects.box[rows],
        category=label_numbers(source.categories, categories)[objects.category[rows]],
        kind=objects.category[rows],
        confidence=objects.score[rows],
        region=objects.region[rows],
        object=rows,
    )
    return Questions(
        candidates=candidates,
        size=source.images.size[image],
        image_id=source.images.id[image],
        cache=np.zeros(len(image), int),
        scene=scene,
        text=text[asked],
        target=np.full(len(asked), NO_TARGET),
        asked=asked,
    )


def select_detections(objects: Objects, rows: np.ndarray, min_score: float) -> np.ndarray:
    """The paper's candidates: per-class NMS, then those above `min_score`, which drops by 0.1 until one is left."""
    if not min_score or not len(rows):
        return rows
    while min_score > 0 and objects.score[rows].max() < np.float32(min_score):
        min_score = round(min_score - 0.1, 6)
    rows = rows[objects.score[rows] >= min(np.float32(min_score), objects.score[rows].max())]
    rows = rows[np.argsort(-objects.score[rows], kind="stable")]
    box, category = objects.box[rows], objects.category[rows]
    clash = (boxes.iou(box[:, None], box) > _NMS_IOU) & (category[:, None] == category)
    kept: list[int] = []
    for row in range(len(rows)):
        if not clash[row, kept].any():
            kept.append(row)
    return rows[kept]
