"""Scores a relationship predictor and the baselines under every protocol, a chunk of images at a time."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet
from roicache.pipelines.results.metrics import Provenance, Row, located, rate
from roicache.pipelines.results.predictions import Relation
from roicache.pipelines.results.protocols import MOVED_PAIRS, SCENE_GRAPH
from roicache.pipelines.results.tallies import UNSCORED, Annotated, ranking_of, recall_row, recall_tally
from roicache.pipelines.training.cached_sets import limit_notes
from roicache.runtime.errors import InputError
from roicache.runtime.terminal import progress

from .baselines import FREQUENCY, Predictor, baselines
from .lists import RANKINGS, Ranking, Task
from .ranking import Matcher, Matches, claim_all, claim_one, rank_triplets, shortlist
from .recall import Triplets, annotated_triplets, unseen_in_training

_SCORES_PER_CHUNK, _MAX_PAIRS_PER_CHUNK = 1 << 21, 1 << 15
_ON_DETECTIONS = ("detected", "phrase", "sgdet")
_RAW_VG = "Raw Visual Genome has no official split or vocabulary, so it is no benchmark; vg150 and vg-vtranse are."


def pairs_per_chunk(predicates: int) -> int:
    return max(min(_SCORES_PER_CHUNK // max(predicates, 1), _MAX_PAIRS_PER_CHUNK), 1)


class Benchmark:
    """A whole set: the truth of all its splits, and what its training rows teach the baselines."""

    def __init__(self, dataset: AnnotationSet) -> None:
        self.dataset, self.triplets = dataset, annotated_triplets(dataset)

    @cached_property
    def splits(self) -> list[str]:
        splits = sorted(set(self.dataset.images.split[np.unique(self.triplets.image)]) - {TRAIN})
        if not splits:
            name = self.dataset.name
            raise InputError(f"{name} has no relationships outside its train split, so there is nothing to score.")
        return splits

    @cached_property
    def unseen(self) -> np.ndarray:
        return unseen_in_training(self.dataset, self.triplets)

    @cached_property
    def baselines(self) -> dict[str, Predictor]:
        return baselines(self.dataset, self.triplets)

    @property
    def settings(self) -> list[str]:
        """In the order of the table: the protocol that the dataset's papers use comes first."""
        lu = ["annotated", "weak", "zero-shot", "detected", "phrase"]
        return [*SCENE_GRAPH, *lu] if self.dataset.name == "vg150" else [*lu, *SCENE_GRAPH]

    @property
    def notes(self) -> list[str]:
        dataset, notes = self.dataset, [_RAW_VG] * (self.dataset.name == "vg")
        if dropped := dataset.notes.get("rows_outside_vocabulary"):
            kept = f"{dataset.name} keeps {len(dataset.categories)} objects and {len(dataset.predicates)} predicates"
            notes.append(f"{kept}; {dropped:,} rows of all splits have other labels and are left out.")
        return notes + limit_notes(dataset)


class SplitScorer:
    """Keeps one small rank for each annotated row, ranking and predictor, and nothing of the scores.

    `images` and `detected` are rows of the set's images: those to score, and those that a detector has looked at.
    `settings` narrows the protocols down.
    """

    def __init__(
        self,
        benchmark: Benchmark,
        split: str | None,
        images: np.ndarray | None = None,
        detected: np.ndarray | None = None,
        weak: bool = False,
        baselines: bool = True,
        settings: Collection[str] | None = None,
    ) -> None:
        self.benchmark, self.dataset, self.split, self.weak = benchmark, benchmark.dataset, split or "", weak
        self._with_baselines, self._settings = baselines, settings
        image = benchmark.triplets.image
        in_split = (self.dataset.images.split == split)[image] if split else np.ones(len(image), bool)
        self.rows_scored = np.flatnonzero(in_split if images is None else in_split & np.isin(image, images))
        self.truth = benchmark.triplets.take(self.rows_scored)
        self.images = np.unique(self.truth.image)
        self._split_images = len(np.unique(image[in_split])) if split else len(self.images)
        self._detected_on = np.isin(self.truth.image, self.images if detected is None else detected)
        self._matcher = Matcher(self.truth, len(self.dataset.categories))
        self._ranks: dict[str, dict[str | None, np.ndarray]] = {}
        self._pairs_added: dict[Task, np.ndarray] = {}  # for each image
        self._predicted, self._score = np.full(len(self.truth), -1), np.zeros(len(self.truth))

    @property
    def is_partial(self) -> bool:
        return len(self.images) < self._split_images

    def chunks(self, label: str, pairs_per_image: np.ndarray) -> Iterator[np.ndarray]:
        """The images in runs whose scores fit a few megabytes, with progress shown."""
        before = np.cumsum(sizes := pairs_per_image[self.images]) - sizes
        edges = np.flatnonzero(np.diff(before // pairs_per_chunk(len(self.dataset.predicates)))) + 1
        with progress(label, len(self.images), "images") as advance:
            for images in np.split(self.images, edges):
                yield images
                advance(len(images))

    def add(self, task: Task, pairs: Triplets, chances: np.ndarray, related: np.ndarray | None = None) -> None:
        """All candidate pairs of some images, with [P, K] chances of each predicate if related, and [P] of that."""
        if (np.diff(pairs.image) < 0).any():
            order = np.argsort(pairs.image, kind="stable")
            pairs, chances, related = pairs.take(order), chances[order], None if related is None else related[order]
        if chances.shape != (len(pairs), len(self.dataset.predicates)):
            raise InputError(
                f"{len(pairs)} pairs need {len(self.dataset.predicates)} scores each, not {chances.shape}."
            )
        # Where the pairs are given, it is known that they are related.
        weight = pairs.score if related is None or task in ("annotated", "moved") else pairs.score * related
        if np.isnan(chances.max(initial=0)) or np.isnan(weight).any():
            raise InputError("The model gives scores that are not numbers (NaN).")
        self.add_ours(task, pairs, chances, weight)
        self.add_baselines(task, pairs)

    def add_ours(self, task: Task, pairs: Triplets, scores: np.ndarray, weight: np.ndarray) -> None:
        """Half of `add`, for a predictor that does not list every candidate. The pairs' images ascend."""
        added = self._pairs_added.setdefault(task, np.zeros(len(self.dataset.images), np.int64))
        if added[pairs.image].any():
            raise ValueError(f"The {task} pairs of one image were added in two parts.")
        np.add.at(added, pairs.image, 1)
        matches = self._matches(task, pairs)
        self._rank(task, None, pairs, matches, scores, weight)
        self._note_predicates(task, next(iter(matches.values())), scores)

    def add_baselines(self, task: Task, pairs: Triplets) -> None:
        step = pairs_per_chunk(len(self.dataset.predicates))
        for name, predictor in self.benchmark.baselines.items() if self._with_baselines else ():
            if name != FREQUENCY or task not in ("annotated", "moved"):  # there it would repeat the counts
                kept = pairs if len(pairs) <= 2 * step else shortlist(pairs, predictor, step)
                self._rank(task, name, kept, self._matches(task, kept), predictor(kept), kept.score)

    def _rankings(self, task: Task) -> list[Ranking]:
        return [ranking for ranking in RANKINGS[task] if self._settings is None or ranking.setting in self._settings]

    def _matches(self, task: Task, pairs: Triplets) -> dict[bool, Matches]:
        """By both boxes (False) and by their union (True), as far as the task needs them."""
        unions = sorted({ranking.setting == "phrase" for ranking in self._rankings(task)}) or [False]
        return {by_union: self._matcher.match(pairs, by_union) for by_union in unions}

    def _rank(
        self,
        task: Task,
        predictor: str | None,
        pairs: Triplets,
        matches: dict[bool, Matches],
        scores: np.ndarray,
        weight: np.ndarray,
    ) -> None:
        rankings, every = self._rankings(task), Matches.concatenate(list(matches.values()))
        predicate = self.truth.labels[every.row, 1]
        ranks = rank_triplets(pairs.image, scores, weight, {r.k for r in rankings}, every.pair, predicate)
        for ranking in rankings:
            if predictor not in (everyone := self._ranks.setdefault(ranking.name, {})):
                everyone[predictor] = np.zeros(len(self.truth), np.int8)
            own = matches[by_union := ranking.setting == "phrase"]
            part = slice(len(every) - len(own), None) if by_union else slice(len(own))
            if ranking.setting in SCENE_GRAPH:
                claim_all(everyone[predictor], own, ranks[ranking.k][part])
            else:
                claim_one(everyone[predictor], own, ranks[ranking.k][part], predicate[part])

    def _note_predicates(self, task: Task, matches: Matches, scores: np.ndarray) -> None:
        """Each row's best predicate: its own pair's, or else that of the pair that first fitted it best."""
        order = np.argsort(-matches.overlap, kind="stable")
        rows, first = np.unique(matches.row[order], return_index=True)
        own = scores[matches.pair[order[first]]]
        best = own.max(axis=1)
        fresh = ((self._predicted[rows] < 0) | (task == "annotated")) & np.isfinite(best)
        self._predicted[rows[fresh]], self._score[rows[fresh]] = own.argmax(axis=1)[fresh], best[fresh]

    def _counted(self, ranking: str, predictor: str | None = None) -> np.ndarray:
        ranks = self._ranks[ranking][predictor]
        return np.where(self._detected_on, ranks, UNSCORED) if ranking.startswith(_ON_DETECTIONS) else ranks

    @cached_property
    def _annotated(self) -> Annotated:
        zero_shot = self.benchmark.unseen[self.rows_scored]
        return Annotated(image=self.truth.image, predicate=self.truth.labels[:, 1], zero_shot=zero_shot)

    def ranks(self, ranking: str) -> np.ndarray:
        """For each row of `truth`, the rank from 1 of the prediction that found it; inf if none did."""
        return np.where((ranks := self._counted(ranking)) > 0, ranks, np.inf)

    def recall(self, setting: str, metric: str) -> float:
        return row["value"] if (row := self._row(setting, metric, None)) else 0.0

    def _row(self, setting: str, metric: str, predictor: str | None) -> Row | None:
        tally = recall_tally(setting, metric, self._annotated, self._counted(ranking_of(setting, metric), predictor))
        shown = "weak" if self.weak and setting == "annotated" else setting
        return recall_row(shown, metric, tally, len(self.dataset.predicates), predictor) if len(tally) else None

    def _ceiling(self) -> Row:
        """The share of rows whose two boxes were both detected."""
        image = np.sort(self.truth.image[self._detected_on])
        is_moved = np.arange(len(image)) - image.searchsorted(image) < self._pairs_added["moved"][image]
        row = rate("ceiling", is_moved, image, setting="detected")
        row["protocol"] = MOVED_PAIRS
        return row

    def rows(
        self, origin: Provenance | None = None, detected_origin: Provenance | None = None, notes: Iterable[str] = ()
    ) -> list[Row]:
        rows = [
            row
            for ranking in (ranking for rankings in RANKINGS.values() for ranking in rankings)
            for predictor in self._ranks.get(ranking.name, ())
            for setting, metric in ranking.metrics()
            if (row := self._row(setting, metric, predictor))
        ]
        if "moved" in self._pairs_added and self._detected_on.any():
            rows.append(self._ceiling())
        name, notes, detected_notes = f"{self.dataset.name} {self.split}", [*notes, *self.benchmark.notes], []
        if self.is_partial:
            notes.append(f"{name}: only {len(self.images):,} of its {self._split_images:,} images are scored.")
        if (count := len(np.unique(self.truth.image[self._detected_on]))) < len(self.images):
            detected_notes = [
                f"{name}: detected figures cover the {count:,} of {len(self.images):,} images detected on."
            ]
        stamped = []
        for setting in self.benchmark.settings:
            on_detections = setting in _ON_DETECTIONS
            stamped += located(
                [row for row in rows if row["setting"] == setting],
                self.dataset.name,
                self.split,
                (detected_origin if on_detections else None) or origin,
                notes + detected_notes * on_detections,
            )
        return stamped

    def predictions(self) -> Iterator[Relation]:
        dataset, truth, ranks = self.dataset, self.truth, {name: self._counted(name) for name in self._ranks}
        for row, (subject, predicate, target) in enumerate(truth.labels.tolist()):
            guess = int(self._predicted[row])
            yield Relation(
                dataset=dataset.name,
                split=self.split,
                image_id=dataset.images.id[truth.image[row]],
                subject=dataset.categories[subject],
                object=dataset.categories[target],
                subject_box=truth.subject_box[row].tolist(),
                object_box=truth.object_box[row].tolist(),
                annotated=dataset.predicates[predicate],
                predicted=dataset.predicates[guess] if guess >= 0 else None,
                score=round(float(self._score[row]), 4) if guess >= 0 else None,
                correct=guess == predicate,
                zero_shot=bool(self._annotated.zero_shot[row]),
                ranks={name: rank for name, found in ranks.items() if (rank := found.item(row)) != UNSCORED},
            )
