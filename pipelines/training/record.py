"""What a run's config.json says of any model: what it is, its settings, and what it was trained on."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MEAN_SUFFIX
from roicache.cache_schema.store.sets import digest

from ..results.metrics import Row

RUN_FORMAT = 2
CUSTOM = "custom"  # the `model` of a user's own
Task = Literal["expressions", "relationships"]
Json = dict[str, object]
HistoryEntry = dict[str, str | int | float]  # `phase`, `step`, and the means of what was logged


class Inputs(msgspec.Struct, kw_only=True):
    cache: str
    taps: list[str]
    recipes: dict[str, Json]  # by tap
    datasets: dict[str, str]  # each set's digest
    training_images: list[str]
    partial: dict[str, tuple[int, int]] = {}  # the images that were used of a set, and those of the whole dataset


class RunRecord(Inputs, kw_only=True):
    format: int = RUN_FORMAT
    model: str
    task: Task
    settings: Json
    cache_from_run: str = ""  # so that the two can be copied together


@dataclass
class Evaluation:
    rows: list[Row]
    predictions: Iterable[Mapping[str, object]]
    analysis: object = None
    is_partial: bool = False


def describe_inputs(
    cache: Cache | None, sets: Sequence[AnnotationSet], taps: Sequence[str], training_images: Iterable[str] = ()
) -> Inputs:
    """`sets` are as they were used: after any limit, and from this cache or others."""
    names = list(dict.fromkeys(tap.removesuffix(MEAN_SUFFIX) for tap in taps))
    stored = set_digests(cache) if cache is not None else {}
    # The cache's own sets come first, so they keep their names if another cache has the same ones.
    named = {dataset.name: dataset for dataset in reversed(sets)}
    named = {dataset.name: named[dataset.name] for dataset in sets}
    return Inputs(
        cache=cache.url if cache is not None else "",
        taps=names,
        recipes={tap: cache.recipes[tap].to_json() for tap in names} if cache is not None else {},
        datasets={name: stored.get(name) or digest(dataset) for name, dataset in named.items()},
        training_images=sorted(set(training_images)),
        partial={
            name: (len(dataset.images), msgspec.convert(total, int))
            for name, dataset in named.items()
            if (total := dataset.notes.get("limited_from"))
        },
    )


def set_digests(cache: Cache) -> dict[str, str]:
    return {name: stored.digest for name, stored in cache.sets.items()}


def unfitted(task: Task, inputs: Inputs, model: str, settings: Mapping[str, object] | None = None) -> RunRecord:
    """The record of answers that no run of ours was trained to give."""
    fields = msgspec.structs.asdict(msgspec.structs.replace(inputs, training_images=[], partial={}))
    return RunRecord(**fields, model=model, task=task, settings=dict(settings or {}))


class _Format1(msgspec.Struct):
    model: Literal["mattnet", "sta"]
    cache: str
    recipe: Json
    taps: list[str]
    datasets: dict[str, str]
    training_images: list[str]
    settings: Json


def decode_record(data: bytes) -> RunRecord:
    """Of any format up to ours. Raises `msgspec.DecodeError` for anything else."""
    version = msgspec.json.decode(data, type=msgspec.defstruct("Version", [("format", int)])).format  # type: ignore[attr-defined]
    if version > RUN_FORMAT:
        raise msgspec.DecodeError(f"it has format {version}; upgrade roicache to read it")
    if version == RUN_FORMAT:
        return msgspec.json.decode(data, type=RunRecord)
    old = msgspec.json.decode(data, type=_Format1)
    shapes = msgspec.convert(old.recipe.get("taps"), dict[str, list[int]])
    run, cache = str(old.settings.get("run")), str(old.settings.get("cache") or Path(*Path(old.cache).parts[-2:]))
    cache = old.cache if Path(run).is_absolute() else cache
    return RunRecord(
        format=version,
        model=old.model,
        task="expressions" if old.model == "mattnet" else "relationships",
        settings=old.settings,
        cache=old.cache,
        cache_from_run=os.path.relpath(cache, run) if Path(run).is_absolute() == Path(cache).is_absolute() else "",
        taps=old.taps,
        recipes={tap: {"codec": "zstd", **old.recipe, "taps": {tap: shapes.get(tap, [])}} for tap in old.taps},
        datasets=old.datasets,
        training_images=old.training_images,
    )
