"""From pairs' scores to ranks within their image, and from those to the annotated rows that they find."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from roicache.cache_schema import boxes
from roicache.cache_schema.tables import Column, Table, column

from .recall import MIN_IOU, Triplets, spans

DEPTH = 100  # no metric looks further down an image's list
UNLISTED = -np.inf  # the score of a triplet that is not predicted at all
_RANKS = np.arange(1, DEPTH + 1, dtype=np.uint8)
_LARGEST = np.finfo(np.float64).max


@dataclass(kw_only=True, eq=False)
class Matches(Table):
    """Pairs whose classes and boxes fit an annotated row. Only the predicate is still open."""

    pair: Column = column(np.int64)
    row: Column = column(np.int64)
    overlap: Column = column(np.float32)


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """IoU, under which even a box without area fits itself."""
    return np.where((a == b).all(axis=-1), np.float32(1), boxes.iou(a, b))


class Matcher:
    """Looks annotated rows up by image and classes, so that few IoUs are ever computed."""

    def __init__(self, truth: Triplets, classes: int) -> None:
        self.truth, self.classes = truth, classes
        self.order = np.argsort(keys := self._keys(truth), kind="stable")
        self.keys, self.starts, self.counts = np.unique(keys[self.order], return_index=True, return_counts=True)

    def _keys(self, triplets: Triplets) -> np.ndarray:
        # Class -1, which the dataset lacks, gets keys of its own.
        base = self.classes + 1
        return (triplets.image * base + triplets.labels[:, 0] + 1) * base + triplets.labels[:, 2] + 1

    def match(self, pairs: Triplets, by_union: bool = False) -> Matches:
        if not len(self.keys):
            return Matches()
        keys = self._keys(pairs)
        place = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        pair = np.flatnonzero(self.keys[place] == keys)
        counts = self.counts[place[pair]]
        pair, row = pair.repeat(counts), self.order[spans(self.starts[place[pair]], counts)]
        ours = pairs.subject_box[pair], pairs.object_box[pair]
        true = self.truth.subject_box[row], self.truth.object_box[row]
        if by_union:
            overlap = overlaps(boxes.enclosing(*ours), boxes.enclosing(*true))
        else:
            overlap = np.minimum(overlaps(ours[0], true[0]), overlaps(ours[1], true[1]))
        return Matches(pair=pair, row=row, overlap=overlap).take(overlap >= MIN_IOU)


def _lowest(costs: np.ndarray) -> np.ndarray:
    """The places of the DEPTH lowest finite costs, in order. Ties go to the first."""
    bound = np.partition(costs, DEPTH - 1)[DEPTH - 1] if len(costs) > DEPTH else _LARGEST
    places = (costs <= (bound if bound < _LARGEST else _LARGEST)).nonzero()[0]
    return places[costs[places].argsort(kind="stable")[:DEPTH]]


def _cut(costs: np.ndarray, k: int) -> np.ndarray:
    """[P, K] with all but each pair's `k` lowest made infinite. Ties go to the lowest predicate."""
    if k == costs.shape[1]:
        return costs
    bound = np.partition(costs, k - 1, axis=1)[:, k - 1 : k]
    below, level = costs < bound, costs == bound
    return np.where(below | level & (level.cumsum(axis=1) <= k - below.sum(axis=1, keepdims=True)), costs, np.inf)


def rank_triplets(
    image: np.ndarray,
    scores: np.ndarray,
    weight: np.ndarray,
    ks: Collection[int],
    pair: np.ndarray,
    predicate: np.ndarray,
) -> dict[int, np.ndarray]:
    """For each k predicates a pair, the ranks from 1 that the triplets (`pair`, `predicate`) have in their image.

    A rank past DEPTH is 0. `image` [P] ascends; a triplet's score is `scores` [P, K] times `weight` [P].
    Ties go to the first pair, then to the lowest predicate.
    """
    count, best = scores.shape[1], scores.argmax(axis=1)
    several = {k: np.zeros(scores.size, np.uint8) for k in {min(k, count) for k in ks if k > 1}}
    first, asked = np.zeros(len(image), np.uint8), np.unique(image[pair])
    with np.errstate(invalid="ignore"):  # an unlisted triplet stays so at weight 0
        factor = -weight.astype(np.float64)
        costs = scores[np.arange(len(best)), best] * factor
        for start, end in zip(image.searchsorted(asked).tolist(), image.searchsorted(asked, side="right").tolist()):
            top = start + _lowest(costs[start:end])
            first[top] = _RANKS[: len(top)]
            if several:
                # Every triplet of any other pair has the best triplets of these ahead of it.
                top.sort()
                block = scores[top] * factor[top, None]
                for k, ranks in several.items():
                    row, label = np.divmod(_lowest(_cut(block, k).ravel()), count)
                    ranks[top[row] * count + label] = _RANKS[: len(row)]
    return {
        k: several[min(k, count)][pair * count + predicate] if k > 1 else first[pair] * (best[pair] == predicate)
        for k in ks
    }


def shortlist(pairs: Triplets, predict: Callable[[Triplets], np.ndarray], step: int) -> Triplets:
    """The pairs that can have a triplet within DEPTH in their image, found from the scores of `step` at a time."""
    blocks = (pairs.take(slice(start, start + step)) for start in range(0, len(pairs), step))
    with np.errstate(invalid="ignore"):
        costs = -np.concatenate([predict(block).max(axis=1) for block in blocks]) * pairs.score
    place = np.arange(len(pairs)) - pairs.image.searchsorted(pairs.image)
    return pairs.take(np.sort(np.lexsort((costs, pairs.image))[place < DEPTH]))


def claim_one(found: np.ndarray, matches: Matches, ranks: np.ndarray, predicate: np.ndarray) -> None:
    """Lu's rule: in order of rank, a triplet claims only its best-overlapping free row. Fills `found`."""
    live = np.flatnonzero(ranks)
    live = live[np.lexsort((matches.row[live], -matches.overlap[live], ranks[live]))]
    used: set[tuple[int, int]] = set()
    claimed: dict[int, int] = {}
    for pair, label, row, rank in zip(*(c[live].tolist() for c in (matches.pair, predicate, matches.row, ranks))):
        if row not in claimed and (pair, label) not in used:
            used.add((pair, label))
            claimed[row] = rank
    found[list(claimed)] = list(claimed.values())


def claim_all(found: np.ndarray, matches: Matches, ranks: np.ndarray) -> None:
    """Scene-Graph-Benchmark's rule: a triplet finds every row that it fits. Fills `found`."""
    live = np.flatnonzero(ranks)
    live = live[ranks[live].argsort(kind="stable")]
    rows, first = np.unique(matches.row[live], return_index=True)
    found[rows] = ranks[live[first]]
