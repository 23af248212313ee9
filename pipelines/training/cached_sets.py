"""Choosing the cache and its sets, and splitting them."""

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.reader import Cache, cache_exists
from roicache.cache_schema.selection import limit_images
from roicache.cache_schema.store.storage import Location
from roicache.runtime.errors import InputError
from roicache.runtime.families import FAMILIES, default_cache

from ..settings import CacheSettings
from .record import Task

DEFAULT_DATASETS: dict[Task, tuple[str, ...]] = {
    "expressions": ("refcoco", "custom"),
    "relationships": ("vg", "vrd", "custom"),
}


def opened(cache: Cache | Location) -> Cache:
    return cache if isinstance(cache, Cache) else Cache(cache)


def named_sets(settings: CacheSettings) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in (settings.dataset or "").split(",") if name.strip()))


def cache_location(settings: CacheSettings, task: Task) -> str:
    """The cache that was named, else the dataset's default, else the first default that exists."""
    if settings.cache:
        return settings.cache
    known = [name.lower() for name in named_sets(settings) if name.lower() in FAMILIES]
    places = [default_cache(name) for name in known[:1] or DEFAULT_DATASETS[task]]
    return next((place for place in places if cache_exists(place)), places[0])


def suitable_sets(cache: Cache, task: Task) -> list[str]:
    return [name for name, stored in cache.sets.items() if stored.counts[task]]


def load_sets(cache: Cache, settings: CacheSettings, task: Task, default: list[str]) -> list[AnnotationSet]:
    names = [name if name in cache.sets else name.lower() for name in named_sets(settings)] or default
    if not names:
        raise InputError(f"No set in {cache.url} has {task}.")
    sets = [limit_images(cache.annotations(name), settings.limit) for name in names]
    for dataset in sets:
        if not len(getattr(dataset, task)):
            raise InputError(
                f"{dataset.name} has no {task}. These do: {', '.join(suitable_sets(cache, task)) or 'none'}."
            )
    return sets


def label_numbers(names: list[str], known: list[str]) -> np.ndarray:
    """For each of a set's names, its place in a model's list counted from 1, or 0 if the model does not know it."""
    numbers = {name: number for number, name in reversed(list(enumerate(known, 1)))}
    return np.array([numbers.get(name, 0) for name in names], np.int64)


def limit_notes(dataset: AnnotationSet) -> list[str]:
    total = dataset.notes.get("limited_from")
    return [f"{dataset.name} is limited to {len(dataset.images):,} of {total:,} images."] if total else []
