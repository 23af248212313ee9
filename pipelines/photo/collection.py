"""From what a user names, a folder of photos or a cache, to a cache with the features that a question needs."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path

import torch

from roicache.cache_schema.reader import Cache, cache_exists
from roicache.cache_schema.recipe import Recipe
from roicache.cache_schema.store.zarr_format import METADATA
from roicache.extract.settings import ExtractSettings
from roicache.runtime.errors import InputError
from roicache.runtime.pretrained import WEIGHTS_HASH, Pretrained
from roicache.runtime.terminal import say

from ..settings.common import ALIGNED_BACKBONE, ALIGNED_CROP_SIZE, ALIGNED_TAP
from ..text.aligned import aligned_tap
from .extractor import PhotoExtractor, aligned_recipe
from .records import PathLike


def is_cache(source: PathLike) -> bool:
    return str(source).startswith("s3://") or (Path(source).expanduser() / METADATA).is_file()


def aligned_cache(
    data: PathLike | None,
    cache: PathLike | None,
    backbone: str | None,
    detections: str | None,
    device: torch.device,
    precision: str,
) -> tuple[Cache, str]:
    """With its text-aligned tap: of the photos in the folder `data`, or else the given cache."""
    if data is not None and is_cache(data):
        data, cache = None, data
    if data is None and cache is None:
        raise InputError("Say where to look: --data FOLDER for photos, or --cache for a cache.")
    if data is not None and not Path(data).expanduser().is_dir():
        raise InputError(f"{data} is not a folder of photos.")
    recipes = Cache(cache).recipes if cache and (data is None or cache_exists(cache)) else {}
    tap = _tap_of(backbone, recipes)
    if data is not None:
        recipe = recipes.get(tap) or aligned_recipe(tap, backbone, device, precision)
        return PhotoExtractor({tap: recipe}, device, precision, detections).cache_of(data, cache), tap
    stored = Cache(str(cache))
    if all(tap in stored.taps_of(name) for name in stored.sets) and tap in recipes:
        return stored, tap
    from roicache.extract.extraction import add_taps

    say(f"The regions of {cache} need the text-aligned tap {tap}, so it is extracted first.")
    settings = ExtractSettings(cache=str(cache), taps=tap, device=str(device))
    if tap not in recipes:
        flag, size = f"{tap}={backbone or ALIGNED_BACKBONE}", None if backbone else ALIGNED_CROP_SIZE
        settings = dataclasses.replace(settings, backbone=(flag,), pool="crop", crop_size=size)
    add_taps(settings)
    return Cache(str(cache)), tap


def _tap_of(backbone: str | None, recipes: Mapping[str, Recipe]) -> str:
    """The text-aligned tap with these weights, or with any if none are named; or else a name that is free."""
    weights = backbone and Pretrained.locate(backbone).weights_hash
    fitting = {tap: recipe for tap, recipe in recipes.items() if weights in (None, recipe.model.get(WEIGHTS_HASH))}
    names = (f"{ALIGNED_TAP}{number or ''}" for number in itertools.count())
    return aligned_tap(fitting) or next(name for name in names if name not in recipes)
