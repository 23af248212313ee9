"""`score-relations`: predictions made elsewhere, held to a protocol whatever their file lists."""

import itertools
from collections.abc import Sequence

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet, Objects
from roicache.pipelines.results.metrics import Provenance
from roicache.pipelines.training.record import Evaluation
from roicache.runtime.errors import InputError

from .ranking import UNLISTED, overlaps
from .recall import MIN_IOU, ordered_pairs, pairs_of, spans
from .scorer import Benchmark, SplitScorer, Task

_TASKS: dict[str, Task] = {
    **{"annotated": "annotated", "predcls": "predcls", "sgcls": "sgcls"},
    **dict.fromkeys(("detected", "phrase", "sgdet"), "detected"),
}
_SAME_BOX_IOU, _SAME_BOX_PIXELS = 0.9, 1.5
_NEARLY_ALL = 0.95
_OBJECTS_PER_CHUNK = 20_000


def _nearest(objects: Objects, annotated: Objects) -> np.ndarray:
    """For each object, the annotated one that it overlaps most, rather of its class; -1 under an IoU of 0.5."""
    order, nearest = np.argsort(annotated.image, kind="stable"), np.full(len(objects), -1)
    starts, ends = (annotated.image[order].searchsorted(objects.image, side) for side in ("left", "right"))
    for first in range(0, len(objects), _OBJECTS_PER_CHUNK):
        rows = np.arange(first, min(first + _OBJECTS_PER_CHUNK, len(objects)))
        counts = ends[rows] - starts[rows]
        ours, theirs = rows.repeat(counts), order[spans(starts[rows], counts)]
        overlap = overlaps(objects.box[ours], annotated.box[theirs])
        ours, theirs, overlap = (column[overlap >= MIN_IOU] for column in (ours, theirs, overlap))
        ranked = np.lexsort((-overlap - 0.1 * (objects.category[ours] == annotated.category[theirs]), ours))
        found, best = np.unique(ours[ranked], return_index=True)
        nearest[found] = theirs[ranked[best]]
    return nearest


class _Listing:
    """A file's triplets, and how its boxes stand to the annotated ones. Objects and rows ascend by image."""

    def __init__(self, dataset: AnnotationSet, predicted: AnnotationSet, scores: np.ndarray) -> None:
        self.dataset, self.objects, self.scores, self.name = dataset, predicted.objects, scores, predicted.name
        rows, annotated = predicted.relationships, dataset.objects
        self.ends, self.predicate = np.column_stack([rows.subject, rows.object]).astype(np.int64), rows.predicate
        self.image = self.objects.image[rows.subject]
        nearest = _nearest(self.objects, annotated)
        box, true_box = self.objects.box, annotated.box[nearest]
        is_close = (overlaps(box, true_box) >= _SAME_BOX_IOU) | (abs(box - true_box).max(axis=1) <= _SAME_BOX_PIXELS)
        self.has_box = (nearest >= 0) & is_close
        self.has_class = (nearest >= 0) & (self.objects.category == annotated.category[nearest])
        # Pairs of annotated objects as single numbers. Objects that repeat each other count as the first of them.
        twins, true_rows = _nearest(annotated, annotated), dataset.relationships
        self.true_pair = twins[true_rows.subject] * len(annotated) + twins[true_rows.object]
        pair = nearest[rows.subject] * len(annotated) + nearest[rows.object]
        self.pair = np.where(self.has_class[self.ends].all(axis=1), pair, -1)

    def rows_on(self, images: np.ndarray, of: np.ndarray | None = None) -> np.ndarray:
        image = self.image if of is None else of
        starts = image.searchsorted(images := images.astype(image.dtype))
        return spans(starts, image.searchsorted(images, side="right") - starts)

    def table(self, rows: np.ndarray, pair: np.ndarray, count: int) -> np.ndarray:
        """[count, K] scores, from `rows` and the `pair` of each. A triplet that is listed twice counts once."""
        scores = np.full((count, len(self.dataset.predicates)), UNLISTED)
        np.maximum.at(scores, (pair, self.predicate[rows]), self.scores[rows])
        return scores

    def survey(self, scorer: SplitScorer) -> tuple[float, float, float, float]:
        """Shares of its boxes that are annotated, with their class too; of its pairs that are; of those that it has."""
        rows = self.rows_on(scorer.images)
        ends, true = self.ends[rows], self.true_pair[scorer.rows_scored[np.isin(scorer.truth.image, self.image)]]
        given = self.has_box[ends], (self.has_box & self.has_class)[ends]
        shares = (*given, np.isin(self.pair[rows], true), np.isin(true, self.pair[rows]))
        return tuple(float(each.mean()) if each.size else 1.0 for each in shares)  # type: ignore[return-value]

    def add(self, scorer: SplitScorer, task: Task) -> None:
        dataset, count = self.dataset, len(self.dataset.images)
        # Baselines rank all pairs of the boxes that the protocol gives, or else of those that the file has.
        candidates = dataset.objects if task == "predcls" else self.objects
        order = np.argsort(candidates.image, kind="stable")
        owner, sizes = candidates.image[order], np.bincount(candidates.image, minlength=count) ** 2
        truth_order = np.argsort(scorer.truth.image, kind="stable")
        truth_image = scorer.truth.image[truth_order]
        if task == "annotated":
            sizes = np.bincount(truth_image, minlength=count)
        for images in scorer.chunks(f"Scoring {dataset.name} {scorer.split}, {task}", sizes):
            rows = self.rows_on(images)
            if task == "annotated":
                asked = truth_order[self.rows_on(images, truth_image)]
                pairs = ranked = scorer.truth.take(asked)
                known, place = np.unique(self.true_pair[scorer.rows_scored[asked]], return_inverse=True)
                rows = rows[np.isin(self.pair[rows], known)]
                scores = self.table(rows, known.searchsorted(self.pair[rows]), len(known))[place]
            else:
                codes = self.ends[rows] @ (len(self.objects), 1)
                _, first, place = np.unique(codes, return_index=True, return_inverse=True)
                in_order = np.argsort(first)  # so that ties go to the pair that the file lists first
                pairs = pairs_of(self.objects, self.ends[rows[first[in_order]]])
                scores = self.table(rows, np.argsort(in_order)[place], len(first))
                own = self.rows_on(images, owner)
                ranked = pairs_of(candidates, ordered_pairs(order[own], owner[own]))
            scorer.add_ours(task, pairs, scores, np.ones(len(pairs)))
            scorer.add_baselines(task, ranked)

    def protocols(self, scorer: SplitScorer) -> list[str]:
        """Those that fit what the file lists."""
        boxes, classes, pairs, covered = (share >= _NEARLY_ALL for share in self.survey(scorer))
        if not classes:
            return ["sgcls"] if boxes else ["detected", "phrase", "sgdet"]
        return ["annotated"] if pairs else ["annotated"] * covered + ["predcls"]

    def notes(self, scorer: SplitScorer, protocols: Sequence[str]) -> list[str]:
        where, notes, tasks = f"{self.dataset.name} {scorer.split}", [], {_TASKS[name] for name in protocols}
        boxes, classes, pairs, covered = self.survey(scorer)
        if lacking := len(np.setdiff1d(scorer.images, self.image)):
            images = f"{lacking:,} of {len(scorer.images):,} images"
            notes.append(f"{where}: {images} have no prediction in {self.name}; their rows count as misses.")
        if "annotated" in tasks and covered < 1:
            notes.append(f"{where}: {1 - covered:.1%} of the annotated pairs on its images are not in {self.name}.")
        if tasks - {"annotated"} and pairs >= _NEARLY_ALL:
            notes.append(
                f"{self.name} lists only annotated pairs. If its model was told them, it did not rank all pairs as "
                "this protocol asks, and its figures are too high."
            )
        if (tasks & {"annotated", "predcls"} and classes < _NEARLY_ALL) or ("sgcls" in tasks and boxes < _NEARLY_ALL):
            notes.append(f"This protocol gives a model the annotated objects, but many in {self.name} are other ones.")
        if "detected" in tasks and boxes >= _NEARLY_ALL:
            notes.append(f"The boxes of {self.name} are the annotated ones, not a detector's as this protocol asks.")
        if tasks & {"sgcls", "detected"}:
            notes.append(f"Baselines rank all pairs of the boxes in {self.name}, with its classes.")
        rows = self.rows_on(scorer.images)
        codes = self.ends[rows] @ (len(self.objects), 1)
        if len(np.unique(codes)) == len(np.unique(codes * len(self.dataset.predicates) + self.predicate[rows])):
            notes.append(f"{self.name} has one predicate a pair, so it gains nothing where more may count.")
        return notes


def score_predictions(
    dataset: AnnotationSet, predicted: AnnotationSet, scores: np.ndarray, protocols: Sequence[str] = ()
) -> Evaluation:
    """Every evaluation split of which the file names an image. Without `protocols`, those that fit what it lists."""
    benchmark, listing = Benchmark(dataset), _Listing(dataset, predicted, scores)
    named = set(dataset.images.split[predicted.notes["mentioned"]])
    if not (splits := [split for split in benchmark.splits if split in named]):
        raise InputError(f"{predicted.name} names no image of {dataset.name} {' or '.join(benchmark.splits)}.")
    shared = [*predicted.notes["remarks"]]
    shared += [
        f"{predicted.name} has no image of {s}, which is not scored." for s in benchmark.splits if s not in named
    ]
    if not protocols:
        protocols = listing.protocols(SplitScorer(benchmark, splits[0]))
        shared.append(f"Going by what {predicted.name} lists, it is scored as {', '.join(protocols)} (--protocol).")
    scorers, rows = [SplitScorer(benchmark, split, settings=protocols) for split in splits], []
    for scorer in scorers:
        for task in dict.fromkeys(_TASKS[name] for name in protocols):
            listing.add(scorer, task)
        origin = Provenance(trained_on="unknown")
        rows += scorer.rows(origin, origin | {"boxes": predicted.name}, shared + listing.notes(scorer, protocols))
    return Evaluation(rows, itertools.chain.from_iterable(scorer.predictions() for scorer in scorers))
