"""`eval-refcoco`: annotated boxes, detected boxes and masks, beside their baselines."""

import itertools
from functools import cached_property

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.reader import Cache
from roicache.runtime.errors import InputError
from roicache.runtime.terminal import say

from ..results.metrics import Row
from ..settings import RefCOCOEvalSettings
from ..text.aligned import aligned_tap
from ..training.bank import FeatureBank
from ..training.cached_sets import suitable_sets
from ..training.fitting import evaluate
from ..training.record import RunRecord
from ..training.run import Run
from .batches import Loader
from .grounder import Grounder, Reader, load_grounder
from .questions import Questions
from .task import Batch, GroundingTask
from .zero_shot import ZeroShot

_ZERO_SHOT = "zero-shot"


def evaluate_refcoco(settings: RefCOCOEvalSettings) -> list[Row]:
    """Writes the run's metrics.json and predictions.jsonl, and returns the rows of the first."""
    grounder, run = load_grounder(settings.run, settings.device, settings.precision), Run(settings.run)
    data = _RunData(run.open_cache(settings.cache), grounder, run.record, settings)
    return evaluate(
        grounder.scores, data, run, device=grounder.device, precision=settings.precision, model=run.record.model
    )


def _readable_sets(cache: Cache, trained: RunRecord) -> list[str]:
    names = suitable_sets(cache, "expressions")
    for name in [name for name in names if name not in trained.datasets]:
        if lacking := set(trained.taps) - set(cache.taps_of(name)):
            say(f"{name} lacks the tap {min(lacking)}, so it is skipped.")
            names.remove(name)
    return names


class _RunData(GroundingTask[Batch]):
    """The cache's sets as one trained grounder reads them."""

    def __init__(
        self, cache: Cache, grounder: Grounder[Batch], trained: RunRecord, settings: RefCOCOEvalSettings
    ) -> None:
        super().__init__(
            cache,
            settings.dataset or ",".join(_readable_sets(cache, trained)),
            taps=grounder.taps,
            min_score=settings.min_score,
            limit=settings.limit,
            categories=grounder.categories,
        )
        self.grounder, self.settings, self._aligned = grounder, settings, aligned_tap(cache)

    @cached_property
    def sentences(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*(split.sentences.text for split in self._scored_splits()))))

    def loader(self, questions: Questions) -> Loader[Batch]:
        return self._reader(questions)

    def skips_leaks(self, dataset: AnnotationSet, trained: RunRecord) -> bool:
        return not self.settings.dataset and dataset.name not in trained.datasets

    def baselines(self, questions: Questions, bank: FeatureBank) -> dict[str, np.ndarray]:
        if not (self._aligned and self.cache.has(self._aligned, questions.candidates.region).all() and self._zero_shot):
            return {}
        scorer, reader = self._zero_shot
        return {_ZERO_SHOT: scorer.answer_all(reader(questions), self.cache).chosen}

    def taps_read_by(self, baseline: str | None) -> list[str]:
        return [self._aligned] if self._aligned and baseline == _ZERO_SHOT else self.taps

    @cached_property
    def _reader(self) -> Reader[Batch]:
        return self.grounder.reader(self.sentences)

    @cached_property
    def _zero_shot(self) -> tuple[Grounder, Reader] | None:
        tap = str(self._aligned)
        try:
            scorer = ZeroShot(
                self.cache.recipes[tap], tap, self.grounder.device, self.settings.precision, self.categories
            )
            return scorer, scorer.reader(self.sentences)
        except InputError as error:  # a run's own figures need no hub
            say(f"The baseline zero-shot is left out. {error}")
            return None
