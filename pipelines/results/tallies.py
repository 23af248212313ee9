"""A metric as sums over its items, so that it can be sliced, or resampled by image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roicache.cache_schema.tables import Column, Table, column

from .metrics import Row, rate, share_row
from .predictions import Grounding, Relation
from .protocols import SCENE_GRAPH

UNSCORED = -1


@dataclass(kw_only=True, eq=False)
class Tally(Table):
    """The metric is the mean over groups of sum(hits) / sum(totals). Only mean recall has more than one group."""

    item: Column = column(np.int64)  # the sentence or relationship
    image: Column = column(np.int64)
    group: Column = column(np.int64, 0)
    hits: Column = column(np.float64)
    totals: Column = column(np.float64, 1)

    def sum_of_shares(self) -> float:
        totals = np.bincount(self.group, self.totals)
        return float((np.bincount(self.group, self.hits)[totals > 0] / totals[totals > 0]).sum())


@dataclass(kw_only=True, eq=False)
class Annotated(Table):
    """What recall needs to know of the annotated relationships."""

    image: Column = column(np.int64)
    predicate: Column = column(np.int64)
    zero_shot: Column = column(np.bool_, False)


def ranking_of(setting: str, metric: str) -> str:
    """The key in a prediction's `ranks`: `predcls`, `annotated (k=10)`."""
    return ("annotated" if setting in ("weak", "zero-shot") else setting) + metric[len(metric.split()[0]) :]


def recall_tally(setting: str, metric: str, truth: Annotated, ranks: np.ndarray) -> Tally:
    """For R@K, mR@K or zR@K. `ranks` holds each row's from 1, 0 for a miss, or UNSCORED."""
    kind, cutoff = metric.split()[0].split("@")
    item = np.flatnonzero((ranks != UNSCORED) & (truth.zero_shot | (kind != "zR" and setting != "zero-shot")))
    image, found = truth.image[item], ranks[item]
    group = truth.predicate[item] if kind == "mR" else np.zeros(len(item), np.int64)
    weight = np.ones(len(item))
    if setting in SCENE_GRAPH:  # every image weighs the same, within each group
        _, cell, sizes = np.unique(image * (group.max(initial=0) + 1) + group, return_inverse=True, return_counts=True)
        weight /= sizes[cell]
    return Tally(
        item=item, image=image, group=group, hits=weight * ((found > 0) & (found <= int(cutoff))), totals=weight
    )


def recall_row(setting: str, metric: str, tally: Tally, predicates: int, baseline: str | None = None) -> Row:
    if not metric.startswith("mR"):
        return rate(metric, tally.hits, tally.image, tally.totals, setting=setting, baseline=baseline)
    # Scene-Graph-Benchmark counts a predicate that never occurs as a recall of 0.
    groups = predicates if setting in SCENE_GRAPH else len(np.unique(tally.group))
    return share_row(metric, tally.sum_of_shares(), groups, setting=setting, baseline=baseline)


def numbered(names: Sequence[object]) -> np.ndarray:
    """Equal names get equal numbers, from 0 in the order of their first appearance."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def annotated_of(lines: Sequence[Relation]) -> Annotated:
    return Annotated(
        image=numbered([line["image_id"] for line in lines]),
        predicate=numbered([line["annotated"] for line in lines]),
        zero_shot=[line.get("zero_shot", False) for line in lines],
    )


def ranks_of(lines: Sequence[Relation], ranking: str) -> np.ndarray:
    return np.array([line.get("ranks", {}).get(ranking, UNSCORED) for line in lines], np.int64)


def grounding_tally(metric: str, lines: Sequence[Grounding]) -> Tally:
    """For accuracy, Pr@X and oIoU. Other metrics leave no trace in the lines, and their tally is empty."""
    image = numbered([line["image_id"] for line in lines])
    if metric == "accuracy":
        return Tally(item=range(len(lines)), image=image, hits=[line["correct"] for line in lines])
    item = [number for number, line in enumerate(lines) if "mask_overlap" in line]
    shared, union = np.reshape([lines[number]["mask_overlap"] for number in item], (-1, 2)).T
    if metric == "oIoU":
        return Tally(item=item, image=image[item], hits=shared, totals=union)
    if re.fullmatch(r"Pr@0\.\d+", metric):
        return Tally(item=item, image=image[item], hits=shared / np.maximum(union, 1) >= float(metric[3:]))
    return Tally()
