"""Puts the questions of every protocol to a model, and hands its answers to the scorer."""

from collections.abc import Iterator

import numpy as np

from roicache.cache_schema.annotations import Objects
from roicache.runtime.terminal import progress

from .answers import Answer, Asker, Relations
from .scoring.recall import pairs_of
from .scoring.scorer import SplitScorer, Task

_MAX_SCORES = 1 << 27  # of one image, which are ranked together
_NO_UNRELATED = 'The model has no score for "no relation", so all pairs are ranked by their predicates alone.'


def score_annotated(scorer: SplitScorer, asker: Asker, images: np.ndarray) -> list[str]:
    """Annotated pairs, PredCls and, if the model names objects, SGCls. Returns notes for the results."""
    objects = asker.scenes.dataset.objects
    objects = objects.replace(score=np.ones(len(objects)))
    _add_all(scorer, "annotated", objects, _shown("Annotated pairs", images, asker.annotated(images)))
    most = int(asker.scenes.objects.counts[images].max(initial=0))
    if most**2 * len(scorer.dataset.predicates) > _MAX_SCORES:
        return [f"PredCls and SGCls are left out: an image has {most:,} boxes, too many to rank all of their pairs."]
    guessed = objects.replace(category=objects.category.copy(), score=objects.score.copy())
    _add_all(scorer, "predcls", objects, iter(()))
    for answer in _shown("All pairs", images, asker.all_pairs(images, classify=True)):
        _add(scorer, "predcls", objects, answer.relations)
        if named := answer.classified:
            guessed.category[named.rows], guessed.score[named.rows] = named.category, named.score
            _add(scorer, "sgcls", guessed, named.relations)
    return [] if asker.knows_unrelated else [_NO_UNRELATED]


def score_detected(scorer: SplitScorer, moved: Asker, detected: Asker, images: np.ndarray) -> None:
    """Annotated pairs moved onto detections, and all pairs of detections."""
    _add_all(scorer, "moved", moved.scenes.dataset.objects, _shown("Moved pairs", images, moved.annotated(images)))
    answers = _shown("Detected pairs", images, detected.all_pairs(images))
    _add_all(scorer, "detected", detected.scenes.dataset.objects, answers)


def _add(scorer: SplitScorer, task: Task, objects: Objects, relations: Relations) -> None:
    scorer.add(task, pairs_of(objects, relations.ends), relations.chances, relations.related)


def _add_all(scorer: SplitScorer, task: Task, objects: Objects, answers: Iterator[Answer]) -> None:
    # A task without a single pair still gets its rows: all misses.
    nothing = Relations(np.zeros((0, 2), np.int64), np.zeros((0, len(scorer.dataset.predicates))), np.zeros(0))
    _add(scorer, task, objects, nothing)
    for answer in answers:
        _add(scorer, task, objects, answer.relations)


def _shown(label: str, images: np.ndarray, answers: Iterator[Answer]) -> Iterator[Answer]:
    """Images without a pair are passed over, so progress goes by an answer's last image."""
    done = 0
    with progress(label, len(images), "images") as advance:
        for answer in answers:
            yield answer
            reached = int(images.searchsorted(answer.images[-1], side="right"))
            advance(reached - done)
            done = reached
        advance(len(images) - done)
