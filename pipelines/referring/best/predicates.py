"""A relations run's predicate scores, as an input."""

import threading

import numpy as np

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import AnnotationSet, Images, Objects

from ...relations.relater import Relater
from ...training.bank import FeatureBank
from ..questions import Questions

_PARTNERS = 8  # each candidate is paired with this many of its scene's largest


class PredicateScores:
    """Computed for all pairs at the first batch. Scenes that lack the run's taps get zeros."""

    def __init__(self, relater: Relater, questions: Questions, categories: list[str], has_looks: np.ndarray) -> None:
        self._relater, self._questions, self._categories = relater, questions, categories
        self._is_readable = has_looks | (not relater.taps)
        self._scores: np.ndarray | None = None
        self._lock = threading.Lock()

    def take(self, rows: np.ndarray, bank: FeatureBank) -> np.ndarray:
        """[S, N, partners, predicates] for [S, N] rows of the candidates."""
        with self._lock:
            if self._scores is None:
                self._scores = self._compute(bank)
        return self._scores[rows]

    def _compute(self, bank: FeatureBank) -> np.ndarray:
        questions, table = self._questions, self._questions.candidates
        by_size = np.lexsort((-boxes.areas(table.box), table.scene))
        places = questions.start[table.scene, None] + np.arange(_PARTNERS)
        partner = by_size.take(places, mode="clip")
        is_pair = (places < questions.start[table.scene + 1, None]) & (partner != np.arange(len(table))[:, None])
        is_pair &= self._is_readable[table.scene, None]
        annotations = AnnotationSet(
            name="candidates",
            images=Images(id=range(len(questions.size)), size=questions.size),
            objects=Objects(image=table.scene, box=table.box, category=table.category, region=table.region),
            categories=["", *self._categories],
        )
        ends = np.column_stack([np.nonzero(is_pair)[0], partner[is_pair]])
        scores = np.zeros((*is_pair.shape, len(self._relater.predicates)), np.float16)
        scores[is_pair] = self._relater.predict(bank.source, self._relater.with_own_labels(annotations), ends)
        return scores
