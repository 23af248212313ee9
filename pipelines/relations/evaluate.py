"""`eval-sta`: a run under every protocol that the cache allows, beside the baselines."""

import itertools
from collections.abc import Sequence

from roicache.cache_schema.reader import Cache

from ..results.metrics import Row
from ..settings import STAEvalSettings
from ..training.bank import FeatureBank
from ..training.cached_sets import named_sets
from ..training.fitting import evaluate
from ..training.record import Evaluation, RunRecord
from ..training.run import Run
from .analysis import Analysis, overlap_ratios
from .answers import Model
from .data import RelationData
from .relater import MODEL, Relater
from .scoring.scorer import SplitScorer


def evaluate_sta(settings: STAEvalSettings) -> list[Row]:
    """Writes the run's metrics.json, predictions.jsonl and analysis.json, and returns the rows of the first."""
    return evaluate_with_analysis(settings)[0]


def evaluate_with_analysis(settings: STAEvalSettings) -> tuple[list[Row], list[Analysis]]:
    run = Run(settings.run)
    relater = Relater.load(run, settings.device, settings.precision, settings.logit_adjustment)
    data = _RunData(relater, run.open_cache(settings.cache), named_sets(settings) or [*run.record.datasets], settings)
    return evaluate(relater, data, run, device=relater.device, precision=relater.precision, model=MODEL), data.analyses


class _RunData(RelationData):
    """One or more sets, as a run of ours reads them."""

    def __init__(self, relater: Relater, cache: Cache, names: Sequence[str], settings: STAEvalSettings) -> None:
        super().__init__(
            cache,
            names[0],
            taps=relater.reads,
            max_detections=settings.max_detections,
            limit=settings.limit,
            categories=relater.categories,
            predicates=relater.predicates,
        )
        self.relater, self._others = relater, [_RunData(relater, cache, [name], settings) for name in names[1:]]
        self.analyses: list[Analysis] = []

    def score(self, fn: Model, bank: FeatureBank, trained: RunRecord | None) -> Evaluation:
        sets = [self, *self._others]
        parts = [RelationData.score(data, fn, bank, trained) for data in sets]
        self.analyses = [analysis for data in sets for analysis in data.analyses]
        return Evaluation(
            rows=[row for part in parts for row in part.rows],
            predictions=itertools.chain.from_iterable(part.predictions for part in parts),
            analysis=self.analyses,
            is_partial=any(part.is_partial for part in parts),
        )

    def analyse(self, scorer: SplitScorer) -> Analysis:
        analysis = super().analyse(scorer)
        analysis["overlap_ratio"] = overlap_ratios(self.relater, self.cache, self.whole, scorer.truth)
        self.analyses.append(analysis)
        return analysis

    def notes(self, scorer: SplitScorer, trained: RunRecord | None) -> list[str]:
        notes = super().notes(scorer, trained)
        notes.append(f"The model {'reads' if self.relater.reads_labels else 'does not read'} the boxes' classes.")
        if strength := self.relater.logit_adjustment:
            notes.append(f"Predicates' logits are adjusted by {strength:g} times their log frequency in training.")
        return notes
