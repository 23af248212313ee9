"""`score-refcoco`: answers that were predicted elsewhere, under the protocol of detected boxes."""

import itertools

import numpy as np

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import AnnotationSet, Objects
from roicache.runtime.errors import InputError

from ..results.metrics import located
from ..training.cached_sets import limit_notes
from ..training.record import Evaluation
from .scoring import MISS, Choices, mask_rows
from .splits import evaluation_splits


def score_groundings(dataset: AnnotationSet, predicted: Objects, row: np.ndarray) -> Evaluation:
    """`row` has each expression's answer among `predicted`, or -1. A split without any answer is left out."""
    # As a cache stores them, so that a dataset's folder gives the same figures.
    size, box = dataset.images.size[dataset.objects.image], dataset.objects.box.copy()
    box[size.all(axis=1)] = boxes.clip(box, size.clip(min=1))[size.all(axis=1)]
    dataset = dataset.replace(objects=dataset.objects.replace(box=box))
    results, lines = [], []
    for split in evaluation_splits(dataset):
        choices = Choices(split, "detected", predicted, row[split.rows])
        if (unanswered := int((choices.row == MISS).sum())) == len(split):
            continue
        notes = limit_notes(dataset)
        if unanswered:
            notes.append(f"{split}: {unanswered:,} of {len(split):,} sentences have no prediction and count as misses.")
        rows, overlaps = [choices.accuracy()], choices.mask_overlaps()
        if overlaps is not None:
            rows += mask_rows(overlaps, split.targets.image)
        elif (predicted.mask != "").any():
            notes.append(f"{split} has no masks, so only the boxes are scored.")
        results += located(rows, dataset.name, split.name, notes=notes)
        lines.append(choices.lines({}, overlaps))
    if not results:
        raise InputError(f"No prediction is for a sentence of a val or test split of {dataset.name}.")
    return Evaluation(results, itertools.chain(*lines))
