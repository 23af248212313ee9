"""What the commands that score another program's predictions share."""

from collections.abc import Callable, Mapping
from pathlib import Path

import click

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.reader import Cache
from roicache.extract.datasets import annotations_changed, dataset_names, read_dataset
from roicache.runtime.errors import InputError
from roicache.runtime.families import default_data

from ..results.metrics import Row
from ..settings import CacheSettings
from ..training.cached_sets import limit_notes, load_sets, suitable_sets
from ..training.record import Evaluation, Task, describe_inputs, unfitted
from ..training.run import METRICS, PREDICTIONS, Run

_MODEL = "predictions"  # of a run that was only scored here
_DEFAULT_DATASET = {"expressions": "refcoco", "relationships": "vrd"}


def score_file(
    file: Path,
    task: Task,
    score: Callable[[AnnotationSet], Evaluation],
    where: CacheSettings,
    run: str,
    settings: Mapping[str, object],
    **limits: int,
) -> list[Row]:
    """`score` gets the one set that `where` names, from a cache or a dataset's folder. Its results go into `run`."""
    if where.cache and where.data:
        raise click.UsageError("Give --cache or --data, not both.")
    (folder := Run(run)).require_writable(_MODEL)
    if file.resolve().parent == folder.folder.resolve() and file.name in (PREDICTIONS, METRICS):
        raise click.BadParameter(f"the results would replace {file}.", param_hint="--run")
    cache = Cache(where.cache) if where.cache else None
    if cache is not None:
        sets = load_sets(cache, where, task, suitable_sets(cache, task))
    else:
        names = dataset_names(where.dataset or _DEFAULT_DATASET[task])
        sets = [read_dataset(name, where.data or default_data(name), **limits) for name in names]
    if len(sets) > 1:
        names = [each.name for each in sets]
        raise click.BadParameter(f"one file is scored against one of {', '.join(names)}.", param_hint="--dataset")
    if cache is not None and annotations_changed(sets[0].notes):
        raise InputError(
            f"The annotation files of {sets[0].name} have changed since {where.cache} read them. "
            f"Give --data, or first run `roicache extract --cache {where.cache}`."
        )
    try:
        evaluation, inputs = score(sets[0]), describe_inputs(cache, sets, [])
    except InputError as error:
        advice = [f"In the cache, {note} --data scores all of it." for note in limit_notes(sets[0])]
        raise InputError(" ".join([str(error), *advice])) from None
    folder.save_results(evaluation, unfitted(task, inputs, _MODEL, {"file": file.name, **settings}))
    return evaluation.rows
