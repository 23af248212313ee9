"""A command builds what it lacks, and says so first: evaluation trains, and training extracts."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from roicache.cache_schema.pixels import NO_FILE
from roicache.cache_schema.reader import Cache, cache_exists
from roicache.cache_schema.recipe import MAP_TAP
from roicache.extract.datasets import dataset_names, read_dataset
from roicache.extract.datasets.files import MissingDataError
from roicache.extract.settings import ExtractSettings
from roicache.extract.upkeep import staleness
from roicache.runtime.device import choose_device, computing_on
from roicache.runtime.errors import InputError
from roicache.runtime.families import FAMILIES, default_data
from roicache.runtime.terminal import say

from ..settings import CacheSettings, MAttNetSettings, RefCOCOEvalSettings, STAEvalSettings, STASettings, converted
from ..settings.common import ALIGNED_BACKBONE, ALIGNED_CROP_SIZE, ALIGNED_TAP, TrainSettings
from ..training.cached_sets import DEFAULT_DATASETS, cache_location, named_sets, suitable_sets
from ..training.devices import leader_only, process_group, rank
from ..training.record import Task
from ..training.run import CONFIG, METRICS, Run

Training = MAttNetSettings | STASettings
_TASKS: dict[type, Task] = {MAttNetSettings: "expressions", STASettings: "relationships"}
_MAKEABLE_TAPS = {"c3", "c4", "roi512", MAP_TAP, ALIGNED_TAP}


def train(settings: Training) -> Run | None:
    """Under `torchrun`, only the first process gets the run back, to evaluate it."""
    from ..referring.train import train_mattnet
    from ..relations.train import train_sta

    @contextlib.contextmanager
    def cache_ready() -> Iterator[None]:
        Run(settings.run).require_only_own_files()  # before hours of extraction
        ensure_cache(settings, _TASKS[type(settings)])
        yield

    device = choose_device(settings.device)
    with computing_on(device), process_group(device), leader_only(cache_ready()):
        run = train_mattnet(settings) if isinstance(settings, MAttNetSettings) else train_sta(settings)
        return run if rank() == 0 else None


def ensure_run(settings: RefCOCOEvalSettings | STAEvalSettings, training: type[Training]) -> None:
    """Make what an evaluation with these settings needs. An unfinished run goes on with its own settings."""
    run, task = Run(settings.run), _TASKS[training]
    run.require_only_own_files()
    if not run.is_finished:
        if run.has(METRICS):
            raise InputError(f"{run.folder} holds scores but no model. `report` and `compare` read it.")
        say(f"{run.folder} holds no finished run, so it is trained first.")
        if not (run.has(CONFIG) and run.record.task == task and run.record.training_images):
            train(converted(settings, training))
            return
        where = {"run": settings.run, "cache": run.open_cache(settings.cache).url, "data": settings.data}
        resumed = run.record.settings | where | {"device": settings.device, "overwrite": False}
        train(msgspec.convert(resumed, training))
    run.require_finished(task)
    cache = run.open_cache(settings.cache)
    scored = suitable_sets(cache, task) if task == "expressions" else list(run.record.datasets)
    ensure_cache(dataclasses.replace(settings, cache=cache.url), task, scored)


def ensure_cache(settings: CacheSettings, task: Task, default: Sequence[str] = ()) -> None:
    """Extract the sets and taps that the cache lacks, and bring up to date the sets whose files have changed."""
    location = cache_location(settings, task)
    cache = Cache(location) if cache_exists(location) else None
    stored = {} if cache is None else cache.sets
    names = [name if name in stored else name.lower() for name in named_sets(settings)] or list(default)
    names = names or (suitable_sets(cache, task) if cache is not None else [])[:1] or [DEFAULT_DATASETS[task][0]]
    job = ExtractSettings(cache=location, data=settings.data, limit=settings.limit, device=settings.device)
    for name in names:
        if cache is not None and name in stored and (reason := staleness(cache, name, settings.data, settings.limit)):
            _require_extractable(cache, [name], f"{name} in {location} {reason}")
            say(f"{name} in {location} {reason}, so it is brought up to date first.")
            size = stored[name].counts["images"]  # a trial stays one, and a whole set whole
            limit = max(size, settings.limit or 0) if "limited_from" in stored[name].notes else None
            _extract(dataclasses.replace(job, dataset=name, limit=limit))
    if lacking := [name for name in names if name not in stored]:
        if cache is not None:
            _require_extractable(cache, lacking, f"{location} has no set {lacking[0]}, only {', '.join(stored)}")
        job = dataclasses.replace(job, dataset=",".join(dataset_names(",".join(lacking))))
        say(f"{location} does not hold {job.dataset} yet, so it is extracted first.")
        _extract(job if stored else _with_taps(job, _first_taps(settings, lacking[0])))
    if isinstance(settings, TrainSettings) and (taps := _lacking_taps(settings, Cache(location), names)):
        from roicache.extract.extraction import add_taps

        from .extracting import describe_extraction

        say(f"{location} does not have {', '.join(taps)} yet, so that is extracted first.")
        say(describe_extraction(add_taps(_with_taps(dataclasses.replace(job, dataset=",".join(names)), taps))))


def _extract(job: ExtractSettings) -> None:
    from .extracting import describe_extraction, extract_or_offer_fetch

    say(describe_extraction(extract_or_offer_fetch(job)))


def _require_extractable(cache: Cache, names: Sequence[str], situation: str) -> None:
    from roicache.extract.networks import is_computable

    is_foreign = bool(cache.recipes) and not any(map(is_computable, cache.recipes.values()))
    if is_foreign or (cache.sets.keys() & names) - FAMILIES.keys():
        raise InputError(f"{situation}. Its features were imported or written by `write_features`: do that again.")


def _named_taps(settings: CacheSettings) -> list[str]:
    named = getattr(settings, "taps", None) or getattr(settings, "tap", None) or ""
    return [tap.strip() for tap in named.split(",") if tap.strip()]


def _first_taps(settings: CacheSettings, dataset: str) -> list[str]:
    """For a new cache; none leaves the choice to `extract`."""
    if (named := _named_taps(settings)) or getattr(settings, "preset", "") != "best":
        return named
    with contextlib.suppress(MissingDataError):  # then `extract` offers to fetch it
        if (read_dataset(dataset, settings.data or default_data(dataset)).images.error != "").all():
            say(f"{dataset} has no photos here, so the model reads only labels and geometry.")
            return ["none"]
    return [ALIGNED_TAP]


def _lacking_taps(settings: TrainSettings, cache: Cache, names: Sequence[str]) -> list[str]:
    from ..text.aligned import aligned_tap

    wanted = [tap for tap in _named_taps(settings) if tap in _MAKEABLE_TAPS]
    if settings.preset == "best" and not _named_taps(settings) and _has_photos(cache, names[0], settings.data):
        wanted = [aligned_tap(cache) or ALIGNED_TAP]
    return [tap for tap in wanted if not all(tap in cache.taps_of(name) for name in names)]


def _has_photos(cache: Cache, name: str, data: str | None) -> bool:
    images, root = cache.sets[name].images(), data or cache.sets[name].root
    files = (file for file, key in zip(images.file, images.key) if key and not key.endswith(NO_FILE))
    return any(Path(root, file).is_file() for file in files)


def _with_taps(job: ExtractSettings, taps: Sequence[str]) -> ExtractSettings:
    job = dataclasses.replace(job, taps=",".join(taps) or None)
    if ALIGNED_TAP not in taps or (cache_exists(str(job.cache)) and ALIGNED_TAP in Cache(str(job.cache)).taps):
        return job
    return dataclasses.replace(job, backbone=(f"{ALIGNED_TAP}={ALIGNED_BACKBONE}",), crop_size=ALIGNED_CROP_SIZE)
