"""What a cache holds, from its records alone."""

from typing import TypedDict

from .reader import Cache
from .recipe import MAP_TAP, Config, merged

_UNSHOWN_NOTES = ("category_ids", "category_names", "annotation_files", "read_with")


class SetSummary(TypedDict):
    images: int
    objects: int
    expressions: int
    relationships: int
    proposals: int
    failed_images: int
    missing_parts: list[str]
    notes: Config


class CacheSummary(TypedDict):
    cache: str
    recipe: Config  # the first of `recipes`
    recipes: list[Config]  # one for each group of taps that were made in the same way
    parts: int
    regions: int
    bytes: int
    tap_bytes: dict[str, int]
    tap_regions: dict[str, int]  # how many have each tap; `map` is not listed
    missing_parts: list[str]
    sets: dict[str, SetSummary]


def summarise(cache: Cache) -> CacheSummary:
    parts, missing = cache.snapshot.parts, [part.name for part in cache.snapshot.missing]
    return CacheSummary(
        cache=cache.url,
        recipe=cache.recipe.to_json(),
        recipes=[recipe.to_json() for recipe in merged(cache.recipes.values())],
        parts=len(parts),
        regions=len(cache)
        if all(part.taps is not None for part in cache.snapshot.catalog.parts)
        else len(cache.regions()),
        bytes=sum(folder.stored_bytes for folder in cache.snapshot.folders.values()),
        tap_bytes={tap: sum(part.tap_bytes(tap) for part in parts) for tap in cache.taps},
        tap_regions={tap: sum(part.rows for part in parts if tap in part.taps) for tap in cache.taps if tap != MAP_TAP},
        missing_parts=missing,
        sets={
            name: SetSummary(
                images=stored.counts["images"],
                objects=stored.counts["objects"],
                expressions=stored.counts["expressions"],
                relationships=stored.counts["relationships"],
                proposals=stored.counts["proposals"],
                failed_images=stored.failed_images,
                missing_parts=sorted(set(stored.record.parts) & set(missing)),
                notes={k: v for k, v in stored.full_notes(cache.snapshot.legacy).items() if k not in _UNSHOWN_NOTES},
            )
            for name, stored in cache.sets.items()
        },
    )
