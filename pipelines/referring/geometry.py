"""Where a candidate is: in its image, among its own kind, and beside its neighbours.

R candidates are described together, each with the N boxes of its scene, padded.
"""

from typing import NamedTuple

import numpy as np

from roicache.cache_schema import boxes
from roicache.models.mattnet import BOX_FEATURES, NEIGHBOURS, ORDINAL_FEATURES, OVERLAP_FEATURES

from .questions import Questions

_RANKS = 4  # first, second, third, or later
_BLOCK_PAIRS = 1 << 18


class Surroundings(NamedTuple):
    place: np.ndarray  # [R, 5]: the corners as shares of the image's sides, and the share of its area
    ordinals: np.ndarray  # [R, 26]
    alike_offsets: np.ndarray  # [R, 5, 5] to the nearest of the same category; zeros where there are fewer
    nearby: np.ndarray  # [R, 5] rows of the nearest candidates, other categories first; -1 where there are fewer
    nearby_offsets: np.ndarray  # [R, 5, 5]
    nearby_overlaps: np.ndarray  # [R, 5, 3]


class Geometry:
    """Each candidate's surroundings, plain and mirrored, computed at their first use and kept."""

    def __init__(self, questions: Questions) -> None:
        self.questions, rows = questions, 2 * len(questions.candidates)
        self._is_known = np.zeros(rows, bool)
        self._known = Surroundings(
            place=np.empty((rows, BOX_FEATURES), np.float32),
            ordinals=np.empty((rows, ORDINAL_FEATURES), np.float32),
            alike_offsets=np.empty((rows, NEIGHBOURS, BOX_FEATURES), np.float32),
            nearby=np.empty((rows, NEIGHBOURS), np.int64),
            nearby_offsets=np.empty((rows, NEIGHBOURS, BOX_FEATURES), np.float32),
            nearby_overlaps=np.empty((rows, NEIGHBOURS, OVERLAP_FEATURES), np.float32),
        )

    def take(self, candidate: np.ndarray, mirror: np.ndarray) -> Surroundings:
        keys = candidate + mirror * len(self.questions.candidates)
        if not self._is_known[keys].all():
            self._compute(np.unique(keys[~self._is_known[keys]]))
        return Surroundings(*(values[keys] for values in self._known))

    def _compute(self, keys: np.ndarray) -> None:
        """Scenes of like size together, so that a crowd does not pad all the others."""
        mirror, candidate = np.divmod(keys, len(self.questions.candidates))
        scene, start = self.questions.candidates.scene[candidate], self.questions.start
        group = np.log2((start[scene + 1] - start[scene]).clip(min=16)).astype(int)
        for size in np.unique(group).tolist():
            alike = np.flatnonzero(group == size)
            for block in np.array_split(alike, 1 + (len(alike) << size) // _BLOCK_PAIRS):
                for known, values in zip(self._known, describe(self.questions, candidate[block], mirror[block] > 0)):
                    known[keys[block]] = values
        self._is_known[keys] = True


def describe(questions: Questions, candidate: np.ndarray, mirror: np.ndarray) -> Surroundings:
    table, scene = questions.candidates, questions.candidates.scene[candidate]
    first, end, size = questions.start[scene, None], questions.start[scene + 1, None], questions.size[scene]
    members = first + np.arange(max((end - first).max(), NEIGHBOURS))
    is_real, members = members < end, np.minimum(members, end - 1)
    box, each = table.box[members], np.arange(len(candidate))[:, None]
    box[mirror, :, ::2] = size[mirror, :1, None] - box[mirror, :, 2::-2]
    own = box[each, candidate[:, None] - first]  # [R, 1, 4]
    same = is_real & (table.kind[members] == table.kind[candidate, None])
    distance = np.linalg.norm(boxes.centres(own) - boxes.centres(box), axis=2).astype(np.float64)
    distance[~is_real | (members == candidate[:, None])] = np.inf

    def nearest(cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(cost, axis=1, kind="stable")[:, :NEIGHBOURS]
        return order, np.isfinite(cost[each, order])

    alike, has_alike = nearest(np.where(same, distance, np.inf))
    nearby, has_nearby = nearest(distance + same * size.sum(axis=1, keepdims=True))
    corners = (own[:, 0] - [0, 0, 1, 1]) / np.tile(size, 2)
    return Surroundings(
        place=np.column_stack([corners, boxes.areas(own[:, 0]) / size.prod(axis=1)]),
        ordinals=ordinals(own, box, same),
        alike_offsets=offsets(own, box[each, alike]) * has_alike[..., None],
        nearby=np.where(has_nearby, first + nearby, -1),
        nearby_offsets=offsets(own, box[each, nearby]),
        nearby_overlaps=overlaps(own, box[each, nearby]),
    )


def offsets(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """[..., 5]: the other's corners from the candidate's centre, in its widths and heights; then the area ratio."""
    corners = (other - np.tile(boxes.centres(own), 2)) / np.tile(boxes.sizes(own), 2)
    return np.concatenate([corners, (boxes.areas(other) / boxes.areas(own))[..., None]], axis=-1)


def overlaps(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """[..., 3]: IoU, and the share of each box that the other covers."""
    shared = boxes.intersection(own, other)
    return np.stack([boxes.iou(own, other), shared / boxes.areas(own), shared / boxes.areas(other)], axis=-1)


def ordinals(own: np.ndarray, box: np.ndarray, same: np.ndarray) -> np.ndarray:
    """[R, 26]: the rank from the left, right, top and bottom and by size, and the place in that order.

    `own` [R, 1, 4] is ranked among those of `box` [R, N, 4] where `same` [R, N] holds, itself included.
    """
    own_keys, keys = (np.concatenate([boxes.centres(b), -boxes.areas(b)[..., None]], axis=2) for b in (own, box))
    before, after = (((sign * (own_keys - keys) > 0) & same[..., None]).sum(axis=1) for sign in (1, -1))
    ranks = np.column_stack([before, after[:, :2]]).clip(max=_RANKS - 1)
    count = same.sum(axis=1, keepdims=True)
    place = (before - after) / np.maximum(count - 1, 1)
    is_middle = (np.abs(before - after)[:, :1] <= 1) & (before[:, :1] > 0) & (after[:, :1] > 0)
    relative_area = own_keys[..., 2] / np.where(same, keys[..., 2], 0).min(axis=1, keepdims=True)
    return np.column_stack([np.eye(_RANKS)[ranks].reshape(len(own), -1), place, is_middle, 1 / count, relative_area])
