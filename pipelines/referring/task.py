"""The rules by which any grounding model is trained, validated and scored."""

import copy
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet
from roicache.cache_schema.detections import Detected, detections_of
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MEAN_SUFFIX, Recipe
from roicache.cache_schema.selection import limit_images
from roicache.cache_schema.store.storage import Location
from roicache.runtime.errors import InputError, unknown_name
from roicache.runtime.terminal import say

from ..results.metrics import Row, located
from ..results.predictions import Grounding
from ..results.provenance import provenance
from ..settings import CacheSettings, RefCOCOEvalSettings
from ..training.bank import FeatureBank
from ..training.cached_sets import limit_notes, load_sets, opened, suitable_sets
from ..training.record import Evaluation, Inputs, RunRecord, describe_inputs
from ..training.task import TaskData
from .answering import answer
from .batches import Loader, Pieces
from .questions import Questions
from .scoring import score_setting
from .splits import Split, evaluation_splits, training_and_validation, without_evaluated

Batch = TypeVar("Batch")
_Scored = tuple[list[Row], Iterator[Grounding]]


class Sentence(NamedTuple):
    number: int
    text: str
    image_id: str


class GroundingTask(TaskData[Batch]):
    """A subclass says how a model's batches are made. `ReferringData` describes the arguments."""

    task = "expressions"

    def __init__(
        self,
        cache: Cache | Location,
        dataset: str | None = None,
        split: str = TRAIN,
        *,
        taps: str | Sequence[str] = (),
        boxes: Literal["annotated", "detected"] = "annotated",
        min_score: float = RefCOCOEvalSettings.min_score,
        limit: int | None = None,
        extra: Sequence[tuple[Cache | Location, str | None]] = (),
        categories: Sequence[str] | None = None,
    ) -> None:
        if boxes not in ("annotated", "detected"):
            raise unknown_name("kind of boxes", boxes, ["annotated", "detected"])
        self.cache, self.split, self.boxes, self.min_score, self.limit = opened(cache), split, boxes, min_score, limit
        self.taps = [tap.strip() for tap in (taps.split(",") if isinstance(taps, str) else taps)]
        self._whole = _sets(self.cache, dataset, 1)
        self.sets = [limit_images(whole, limit) for whole in self._whole]
        self._others = [opened(other) for other, _ in extra]
        self._extra = [(n, s) for n, (_, names) in enumerate(extra, 1) for s in _sets(self._others[n - 1], names)]
        every = [*self.sets, *(dataset for _, dataset in self._extra)]
        self.categories = sorted({c for s in every for c in s.categories}) if categories is None else list(categories)
        self._validates = False
        for tap in self.taps:
            self.cache.row_shape(tap)  # refuses an unknown one
            for other in self._others:
                _require_same_tap(self.cache, other, tap.removesuffix(MEAN_SUFFIX))
        if split not in (known := sorted({TRAIN}.union(*(dataset.expressions.split for dataset in self._whole)))):
            raise unknown_name("split", split, known)

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, number: int) -> Sentence:
        questions = self.questions
        return Sentence(number, questions.text[number], questions.image_id[questions.scene[number]])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(dataset.name for dataset in self.sets)}: {self.split})"

    @cached_property
    def questions(self) -> Questions:
        """The split's sentences that have candidates."""
        if self._validates:
            return self._validation.questions
        return self._pose(self._training_splits if self.split == TRAIN else [(0, s) for s in self._scored_splits()])

    @property
    def region_count(self) -> int:  # type: ignore[override]
        used = (self.questions, self._validation.questions)
        return len(np.unique(np.concatenate([q.candidates.region[q.cache[q.candidates.scene] == 0] for q in used])))

    def validation(self) -> Self:
        """The sentences that choose a run's best step: the `val` split, or else some of the training images."""
        other = copy.copy(self)
        other._validates = True
        for name in ("questions", "_loader"):
            vars(other).pop(name, None)
        return other

    @abstractmethod
    def loader(self, questions: Questions) -> Loader[Batch]: ...

    def batch(self, numbers: np.ndarray, bank: FeatureBank, random: np.random.Generator | None = None) -> Batch:
        return self._loader.batch(Pieces.whole(self.questions, numbers), bank)

    def inputs(self) -> Inputs:
        images = self.questions.image_id if self.split != TRAIN or self._can_train else ()
        return describe_inputs(self.cache, [*self.sets, *(dataset for _, dataset in self._extra)], self.taps, images)

    def validate(self, fn: Callable[[Batch], object], bank: FeatureBank) -> float:
        chosen = answer(fn, self._validation, bank).chosen
        return 100 * float(np.mean(chosen == self._validation.questions.target)) if len(chosen) else 0.0

    def score(self, fn: Callable[[Batch], object], bank: FeatureBank, trained: RunRecord | None) -> Evaluation:
        seen = set(trained.training_images if trained else ())
        scored: list[_Scored] = []
        for split in self._scored_splits():
            notes = limit_notes(split.dataset)
            if unread := int((split.dataset.images.key[split.targets.image] == "").sum()):
                notes.insert(0, f"{split}: {unread:,} sentences on unreadable images count as misses.")
            if trained and (shared := len(seen & split.image_ids)):
                leak = f"The run was trained on {shared:,} images of {split}"
                if self.skips_leaks(split.dataset, trained):
                    say(f"{leak}, so it is skipped. Train on both datasets together, or name it with --dataset.")
                    continue
                notes.append(f"{leak}.")
            scored += self._score_split(fn, bank, split, notes)
        if not scored:
            raise InputError("There is no val or test split to evaluate on.")
        is_partial = any(part is not whole for part, whole in zip(self.sets, self._whole))
        lines = itertools.chain(*(lines for _, lines in scored))
        return Evaluation([row for rows, _ in scored for row in rows], lines, is_partial=is_partial)

    def skips_leaks(self, dataset: AnnotationSet, trained: RunRecord) -> bool:
        """Whether a split that holds training images is left out. If not, its rows say so."""
        return False

    def baselines(self, questions: Questions, bank: FeatureBank) -> dict[str, np.ndarray]:
        """Choices to show beside those of the largest box and chance."""
        return {}

    def taps_read_by(self, baseline: str | None) -> list[str]:
        """They decide a row's leak label."""
        return self.taps

    def _score_split(
        self, fn: Callable[[Batch], object], bank: FeatureBank, split: Split, notes: list[str]
    ) -> Iterator[_Scored]:
        """Every sentence counts. One without its image or without candidates is a miss."""

        def scored(
            part: Split, found: Detected | None, questions: Questions, ceilings: dict[str, Questions]
        ) -> _Scored:
            setting, source = ("detected", found.annotations) if found else ("annotated", part.dataset)
            given, others = answer(fn, self.loader(questions), bank, explain=True), self.baselines(questions, bank)
            rows, lines = score_setting(
                part, setting, source.objects, questions, given.chosen, given.explanations, others, ceilings
            )
            name, detections = part.dataset.name, found.annotations if found else None
            for number, row in enumerate(rows):
                origin = provenance(self.cache, self.taps_read_by(row.get("baseline")), name, detections)
                (rows[number],) = located([row], name, part.name, origin, notes)
            return rows, lines

        yield scored(split, None, split.annotated(self.categories), {})
        found, image = detections_of(self.cache, split.dataset), split.targets.image
        if not found or not found.detected_on[image].any():
            return
        part = split.where(found.detected_on[image] | (split.dataset.images.key[image] == ""))
        if len(part) < len(split):
            notes = [
                *notes,
                f"{split}: {len(split.image_ids - part.image_ids):,} of {len(split.image_ids):,} images were not "
                f"detected on, so the detected figures cover {len(part):,} of {len(split):,} sentences.",
            ]
        ceilings = {"ceiling": part.detected(found, self.min_score, self.categories)}
        if self.min_score:
            ceilings["ceiling, no box filtered"] = part.detected(found, 0, self.categories)
        yield scored(part, found, ceilings["ceiling"], ceilings)

    def _scored_splits(self) -> list[Split]:
        if self._validates:
            return [training_and_validation(dataset)[1] for dataset in self.sets]
        return [s for dataset in self.sets for s in evaluation_splits(dataset) if self.split in (TRAIN, s.name)]

    @property
    def _can_train(self) -> bool:
        """Sets that only evaluate can still be scored."""
        try:
            return bool(self._training_splits)
        except InputError:
            return False

    @cached_property
    def _training_splits(self) -> list[tuple[int, Split]]:
        """Each with the number of its cache."""
        own, validation = zip(*map(training_and_validation, self.sets))
        extra = [Split.named(limit_images(dataset, self.limit), TRAIN) for _, dataset in self._extra]
        if len(own) + len(extra) == 1:
            return [(0, own[0])]
        named = [*self._whole, *(dataset for _, dataset in self._extra)]
        # Another cache may hold any image that this one evaluates on, in whichever of its sets.
        guarded = [*named, *_sets(self.cache, None)] if extra else named
        kept = [*without_evaluated(own, named, validation), *without_evaluated(extra, guarded, validation)]
        if left := sum(len(before.image_ids - after.image_ids) for before, after in zip([*own, *extra], kept)):
            say(f"Leaving out {left:,} training images that one of the datasets evaluates on.")
        return list(zip([0] * len(own) + [number for number, _ in self._extra], kept))

    def _pose(self, splits: Iterable[tuple[int, Split]]) -> Questions:
        parts = []
        for number, split in splits:
            if self.boxes == "annotated" or number:
                parts.append(split.annotated(self.categories))
            elif found := detections_of(self.cache, split.dataset):
                parts.append(split.detected(found, self.min_score, self.categories))
            else:
                raise InputError(f"{split.dataset.name} has no detections. Add some with `roicache extract --detect`.")
            parts[-1].cache[:] = number
        if not parts:
            raise InputError(f"No sentence of the split {self.split} is left.")
        return Questions.concatenate(parts)

    @cached_property
    def _loader(self) -> Loader[Batch]:
        return self.loader(self.questions)

    @cached_property
    def _validation(self) -> Loader[Batch]:
        return self.loader(self._pose((0, training_and_validation(dataset)[1]) for dataset in self.sets))


def _sets(cache: Cache, names: str | None, most: int | None = None) -> list[AnnotationSet]:
    """The named sets, else the first `most` that have sentences."""
    return load_sets(cache, CacheSettings(dataset=names), "expressions", suitable_sets(cache, "expressions")[:most])


def _require_same_tap(cache: Cache, other: Cache, tap: str) -> None:
    if tap in other.taps:
        ours, theirs = (Recipe(taps=c.recipes[tap].taps, model=c.recipes[tap].model) for c in (cache, other))
        ours.require_same(theirs, f"The tap {tap} of {cache.url}", f"It cannot be mixed with that of {other.url}.")
