"""The paper's finer results: recall by predicate and type, predicate bias, and where the feature maps look."""

from typing import TypedDict

import numpy as np
import torch

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import TRAIN, AnnotationSet
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MAP_TAP
from roicache.runtime.terminal import printable
from roicache.runtime.transfers import download

from ..training.bank import FeatureBank
from .batches import take_features
from .relater import Relater
from .scoring.recall import Triplets
from .scoring.scorer import SplitScorer

_OVERLAP_IMAGES = 500
_TRANSFER_REGIONS = 256
# VTransE's four types. Any other predicate is a verb.
_TYPES = {
    "spatial": "above, adjacent to, behind, below, beneath, beside, between, in, in front of, in middle of, "
    "in the front of, inside, near, next to, on, on back of, on bottom of, on side of, on the left of, "
    "on the right of, on the top of, on top of, outside, outside of, over, under, underneath, "
    "to the left of, to the right of",
    "preposition": "across, against, along, around, at, by, for, from, has, have, of, part of, to, with",
}
_VG_EXCEPTIONS = {"behind": "verb", "beside": "preposition"}


class TypeRecall(TypedDict):
    type: str
    hits: int
    total: int


class PredicateRecall(TypeRecall):
    predicate: str
    bias: float  # training rows for each pair of classes that the predicate was seen with


class Analysis(TypedDict):
    """One split's entry in analysis.json."""

    dataset: str
    split: str
    predicates: list[PredicateRecall]
    types: list[TypeRecall]
    overlap_ratio: dict[str, float]


def predicate_type(predicate: str, dataset: str) -> str:
    if dataset.startswith("vg") and predicate in _VG_EXCEPTIONS:
        return _VG_EXCEPTIONS[predicate]
    listed = (kind for kind, names in _TYPES.items() if predicate in names.split(", "))
    return "comparative" if predicate.endswith(" than") else next(listed, "verb")


def analyse(scorer: SplitScorer) -> Analysis:
    """R@100 on the annotated pairs."""
    dataset, triplets, truth = scorer.dataset, scorer.benchmark.triplets, scorer.truth.labels[:, 1]
    training, count = triplets.labels[(dataset.images.split == TRAIN)[triplets.image]], len(dataset.predicates)
    samples, class_pairs = (np.bincount(t[:, 1], minlength=count) for t in (training, np.unique(training, axis=0)))
    totals, hits = (np.bincount(found, minlength=count) for found in (truth, truth[scorer.ranks("annotated") <= 100]))
    predicates = [
        PredicateRecall(
            predicate=dataset.predicates[index],
            type=predicate_type(dataset.predicates[index], dataset.name),
            hits=int(hits[index]),
            total=int(totals[index]),
            bias=float(samples[index] / max(class_pairs[index], 1)),
        )
        for index in np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]
    ]
    types = []
    for kind in sorted({row["type"] for row in predicates}):
        own = [row for row in predicates if row["type"] == kind]
        types.append(TypeRecall(type=kind, hits=sum(r["hits"] for r in own), total=sum(r["total"] for r in own)))
    return Analysis(dataset=dataset.name, split=scorer.split, predicates=predicates, types=types, overlap_ratio={})


@torch.no_grad()
def activation_maps(relater: Relater, cache: Cache, image_key: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The base and OA maps' [H, W] mean absolute values over channels, and [4] cells per pixel."""
    values, scale = FeatureBank(cache, relater.device).take_map(image_key)
    maps = {"base": values.float(), **({"OA": relater.model.embed(values)} if relater.model.oa else {})}
    return dict(zip(maps, download(*(found.abs().mean(dim=2) for found in maps.values())))), np.tile(scale, 2)


def has_maps(relater: Relater, cache: Cache) -> bool:
    return relater.embedded == ["roi512"] and MAP_TAP in cache.taps


def overlap_ratio(activation: np.ndarray, subject: np.ndarray, target: np.ndarray) -> np.ndarray:
    """[P] activation inside both of a pair's boxes over activation inside either. Boxes are [P, 4], in cells."""

    def total(box: np.ndarray) -> np.ndarray:
        y, x = (np.arange(size) for size in activation.shape)
        across = (np.minimum(box[:, 2:3], x + 1) - np.maximum(box[:, 0:1], x)).clip(min=0)
        down = (np.minimum(box[:, 3:4], y + 1) - np.maximum(box[:, 1:2], y)).clip(min=0)
        return ((down @ activation) * across).sum(axis=1)

    shared = total(np.hstack([np.maximum(subject, target)[:, :2], np.minimum(subject, target)[:, 2:]]))
    return shared / np.maximum(total(subject) + total(target) - shared, 1e-12)


def overlap_ratios(relater: Relater, cache: Cache, dataset: AnnotationSet, truth: Triplets) -> dict[str, float]:
    """Table 3, in percent: the mean over the pairs that overlap, on the split's first 500 such images."""
    pairs = truth.take(
        (boxes.intersection(truth.subject_box, truth.object_box) > 0) & (dataset.images.key[truth.image] != "")
    )
    ratios: dict[str, list[np.ndarray]] = {}
    for image in np.unique(pairs.image)[: _OVERLAP_IMAGES * has_maps(relater, cache)]:
        maps, scale = activation_maps(relater, cache, str(dataset.images.key[image]))
        own = pairs.take(pairs.image == image)
        for name, activation in maps.items():
            ratios.setdefault(name, []).append(
                overlap_ratio(activation, own.subject_box * scale, own.object_box * scale)
            )
    return {name: 100 * float(np.concatenate(values).mean()) for name, values in ratios.items()}


@torch.no_grad()
def nearest_transfers(relater: Relater, cache: Cache, dataset: AnnotationSet, ends: np.ndarray) -> np.ndarray:
    """Fig. 3b: [N, 2] rows of objects: a subject, and the object on another image that is nearest to F(subject)."""
    assembler, bank = relater.model.assembler, FeatureBank(cache, relater.device)
    assert assembler
    subjects, objects = (np.unique(end)[:_TRANSFER_REGIONS] for end in ends.T)
    sources, targets = (
        relater.embed(take_features(bank, relater.embedded, dataset.objects.region[rows]))
        for rows in (subjects, objects)
    )
    # By the cosine around each side's mean: by plain distance, the faintest region is nearest to everything.
    ours, theirs = (
        torch.nn.functional.normalize((x - x.mean(dim=0)).flatten(1)) for x in (assembler.to_object(sources), targets)
    )
    distance = -download(ours @ theirs.T)[0]
    distance[dataset.objects.image[subjects, None] == dataset.objects.image[objects]] = np.inf
    return np.column_stack([subjects, objects[distance.argmin(axis=1)]])


def format_analysis(analyses: list[Analysis]) -> str:
    lines = []
    for analysis in analyses:
        name = f"{analysis['dataset']} {analysis['split']}"
        by_type = [(row["type"], row) for row in analysis["types"]]
        by_predicate = [(row["predicate"], row) for row in analysis["predicates"][:5]]
        for kind, rows in (("type", by_type), ("predicate", by_predicate)):
            recalls = (f"{label} {100 * r['hits'] / r['total']:.1f} ({r['hits']}/{r['total']})" for label, r in rows)
            lines.append(printable(f"{name}, R@100 by {kind}: {', '.join(recalls)}"))
        if ratios := analysis["overlap_ratio"]:
            lines.append(f"{name}, overlap ratio: " + ", ".join(f"{key} {value:.1f}" for key, value in ratios.items()))
    return "\n".join([*lines, "All predicates and their bias are in analysis.json and in `roicache report`."])
