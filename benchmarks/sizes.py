"""What each rounding and codec costs and saves, on exact `c3` + `c4` features."""

import dataclasses

import torch

from roicache.cache_schema import AnnotationSet, Cache, Images, Objects, Recipe, write_features
from roicache.cache_schema.store.encoding import to_stored
from roicache.extract.extraction import extract
from roicache.extract.settings import COMPACT_STEP

from .reading import TAPS
from .timing import median_seconds


def _measure(exact, recipe, folder):
    stored = [to_stored(values, recipe, "tap") for values in exact]
    count = len(exact[0])
    boxes = Objects(image=[0] * count, box=[(0, 0, 1 + row, 1) for row in range(count)], id=range(count))
    annotations = AnnotationSet(name="sizes", images=Images(id=["all"], size=[(count, 1)]), objects=boxes)
    cache = write_features(
        folder, annotations, lambda _, objects: {tap: rows[objects.id] for tap, rows in zip(TAPS, exact)}, recipe
    )
    (reading,) = median_seconds(lambda: [cache.read(tap, range(count)) for tap in TAPS], rounds=10)
    flat = ([torch.from_numpy(values).flatten(1).double() for values in each] for each in (exact, stored))
    return {
        "rounding": "compact" if recipe.cell_step else f"{recipe.mantissa_bits} bits",
        "codec": recipe.codec,
        "kilobytes": round(sum(part.tap_bytes(tap) for part in cache.snapshot.parts for tap in TAPS) / count / 1e3),
        "regions_per_second": round(count / reading, -2),
        "cosine": round(min(torch.cosine_similarity(*pair).mean().item() for pair in zip(*flat)), 6),
    }


def bench_sizes(settings, folder, images=12):
    exact = {"precision": "fp32", "mantissa_bits": 0, "limit": images, "cache": str(folder / "exact")}
    cache = Cache(extract(dataclasses.replace(settings, **exact)).cache)
    features = [cache.read(tap, range(len(cache))) for tap in TAPS]
    choices = [{"mantissa_bits": bits, "codec": codec} for bits in (7, 4, 3, 2) for codec in ("blosc", "zstd")]
    choices.append({"cell_step": COMPACT_STEP, "codec": "zstd"})
    recipes = [Recipe(taps=cache.taps, **choice) for choice in choices]
    return [_measure(features, recipe, folder / f"size{number}") for number, recipe in enumerate(recipes)]
