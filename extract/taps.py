"""Which taps an extraction gives to its sets, and the recipes of those that are new.

A setting describes the new taps. Where there are none, it must fit a tap that the cache has.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.recipe import MAP_TAP, Recipe, fingerprint, is_vector
from roicache.cache_schema.store.snapshot import Snapshot
from roicache.runtime.errors import InputError, unknown_name

from .backbones.hub import spec as hub
from .backbones.protocol import BackboneSpec
from .computing import Prober
from .networks import is_computable, is_rcnn, recipe_of
from .settings import COMPACT_STEP, MANTISSA_BITS, DetectorSettings, ExtractSettings

if TYPE_CHECKING:
    from .backbones.rcnn.spec import DetectorSpec

RCNN_TAPS = ("c3", "c4", "roi512", MAP_TAP)
NO_TAPS = "none"
_ADVICE = "Leave the setting out, or use another --cache."


@dataclass(frozen=True)
class TapChoice:
    wanted: list[str]  # by every set that is extracted
    named: list[str]  # in the settings; the cache's other sets get these too
    new: list[tuple[BackboneSpec, list[str]]]
    specs: list[BackboneSpec]  # all that the settings describe
    rcnn: "DetectorSpec | None"  # if they describe one, or a new tap needs it


def choose_taps(settings: ExtractSettings, snapshot: Snapshot, datasets: Sequence[AnnotationSet]) -> TapChoice:
    stored, url = snapshot.recipes, snapshot.storage.url
    backbones, flagged = _hub_backbones(settings, snapshot)
    listed = _listed(settings.taps, [*dict.fromkeys([*RCNN_TAPS, *stored, *flagged])])
    own_rcnn = [tap for tap, recipe in stored.items() if is_rcnn(recipe)]
    names_rcnn = bool(settings.detector or settings.weights or settings.override)
    is_new = not stored and not snapshot.sets
    takes_defaults = listed is None and not own_rcnn and (is_new or (names_rcnn and not settings.detect))
    new_rcnn = [tap for tap in listed or () if tap not in stored and tap not in flagged]
    checked = [tap for tap in own_rcnn if tap in (stored if listed is None else listed)]
    rcnn = None
    if takes_defaults or new_rcnn or names_rcnn or (checked and settings.short_side and not flagged):
        rcnn = _rcnn_spec(settings, next(iter(rcnn_recipes(snapshot, checked)), None), datasets)
        _require_one(stored, checked, url, lambda recipe: dataclasses.replace(recipe, model=rcnn.identity))
        new_rcnn = _default_taps(rcnn, datasets) if takes_defaults else new_rcnn
    new = [(spec, [spec.tap]) for spec in backbones if spec.tap not in stored]
    groups: list[tuple[BackboneSpec, list[str]]] = [*([(rcnn, new_rcnn)] if rcnn and new_rcnn else ()), *new]
    named = list(dict.fromkeys([*(listed or ()), *new_rcnn, *flagged]))
    computable = [tap for tap, recipe in stored.items() if is_computable(recipe)]
    if foreign := [tap for tap in named if tap in stored and tap not in computable]:
        raise InputError(f"The tap {foreign[0]} was imported or written by `write_features`; no backbone computes it.")
    if stored and not computable and not groups and listed is None:
        raise InputError(
            f"The taps of {url} were imported or written by `write_features`, so there is no backbone to run. "
            "Name one with --taps or --backbone."
        )
    if not groups:
        _require_one(stored, named or computable, url, lambda recipe: _as_set(recipe, settings))
    wanted = list(dict.fromkeys([*(computable if listed is None else ()), *named]))
    return TapChoice(wanted, named, groups, [*backbones, *([rcnn] if rcnn else ())], rcnn)


def rcnn_recipes(snapshot: Snapshot, first: Sequence[str] = ()) -> list[Recipe]:
    """Those of the cache's R-CNNs, beginning with the taps `first`."""
    recipes = (*(snapshot.recipes[tap] for tap in first), *snapshot.recipes.values(), *snapshot.detectors.values())
    return [recipe for recipe in recipes if is_rcnn(recipe)]


def new_recipes(choice: TapChoice, settings: ExtractSettings, snapshot: Snapshot, probe: Prober) -> list[Recipe]:
    """The backbones are tried for their shapes. A new tap is computed and rounded like the cache's others."""
    grids = (
        recipe for tap, recipe in snapshot.recipes.items() if is_computable(recipe) and not is_vector(recipe.taps[tap])
    )
    like = next(grids, Recipe(taps={}, mantissa_bits=MANTISSA_BITS))
    recipes = []
    for spec, taps in choice.new:
        found = probe(spec, taps, _usual_precision(spec, settings.precision, snapshot))
        for tap in taps:
            shape = found.shapes[tap]
            recipe = dataclasses.replace(
                recipe_of(spec, found.precision), taps={tap: shape}, dtype=like.dtype, codec=like.codec
            )
            if not is_vector(shape):  # rounding would save little on a vector, which is also its own mean
                recipe = dataclasses.replace(recipe, mantissa_bits=like.mantissa_bits, cell_step=like.cell_step)
            recipes.append(_rounded(recipe, settings))
    return recipes


def detector_recipes(spec: BackboneSpec | None, precision: str, snapshot: Snapshot, probe: Prober) -> list[Recipe]:
    """That of the R-CNN that is to detect, unless the cache has it."""
    if spec is None or fingerprint(spec.identity) in snapshot.detectors:
        return []
    precision = _usual_precision(spec, precision, snapshot)
    return [recipe_of(spec, probe(spec, ["roi512"], precision).precision if precision == "auto" else precision)]


def _usual_precision(spec: BackboneSpec, precision: str, snapshot: Snapshot) -> str:
    """For `auto`, that in which the cache has run this backbone before."""
    model = recipe_of(spec).model
    before = (
        each.precision for each in (*snapshot.recipes.values(), *snapshot.detectors.values()) if each.model == model
    )
    return next(before, precision) if precision == "auto" else precision


def default_detector(datasets: Sequence[AnnotationSet]) -> str:
    from .backbones.rcnn import catalog

    relations_only = all(dataset.predicates and not len(dataset.expressions) for dataset in datasets)
    return catalog.DEFAULT_VGG if relations_only else catalog.DEFAULT_RESNET


def _default_taps(spec: "DetectorSpec", datasets: Sequence[AnnotationSet]) -> list[str]:
    if spec.is_vgg:
        return [MAP_TAP, "roi512"]
    for_sentences = any(len(dataset.expressions) or not dataset.predicates for dataset in datasets)
    return ["c3", "c4"] * for_sentences + ["roi512"] * any(dataset.predicates for dataset in datasets)


def _listed(text: str | None, known: list[str]) -> list[str] | None:
    if text is None:
        return None
    names = [name if name in known else name.lower() for name in map(str.strip, text.split(",")) if name]
    if names == [NO_TAPS]:
        return []
    for name in names or [""]:
        if name not in known:
            raise InputError(f"{unknown_name('tap', name, known)} --backbone NAME=SOURCE adds others.")
    return list(dict.fromkeys(names))


def _hub_backbones(settings: ExtractSettings, snapshot: Snapshot) -> tuple[list[hub.HubSpec], list[str]]:
    """The specs that had to be looked up, and the names of all."""
    names = [flag.partition("=")[0].strip().lower() for flag in settings.backbone]
    fresh = [flag for flag, name in zip(settings.backbone, names) if name not in snapshot.recipes]
    if not names and (settings.pool != "auto" or settings.crop_size):
        raise InputError("--pool and --crop-size go with --backbone.")
    specs = hub.resolve_backbones(
        fresh, pool=settings.pool, crop_size=settings.crop_size, short_side=settings.short_side
    )
    for flag, name in zip(settings.backbone, names):
        if recipe := snapshot.recipes.get(name):
            options = ExtractSettings() if fresh else settings
            specs += _stored_backbone(recipe, flag.partition("=")[2].strip(), options, snapshot.storage.url)
    return specs, names


def _stored_backbone(recipe: Recipe, source: str, settings: ExtractSettings, url: str) -> list[hub.HubSpec]:
    """Check a --backbone against the tap of its name. One that repeats what is recorded is not looked up."""
    (name,), model = recipe.taps, recipe.model
    if not hub.is_hub(recipe):
        raise InputError(f"{url} has another tap called {name}. Give this backbone a new name.")
    side = model["size"][0] if model["pool"] == "crop" and model["size"][0] == model["size"][1] else None
    pool = model["pool"] if settings.pool == "auto" else settings.pool
    crop_size = (settings.crop_size or side) if pool == "crop" else None
    short_side = model["short_side"] and (settings.short_side or model["short_side"])
    is_same = (pool, crop_size, short_side) == (model["pool"], side, model["short_side"])
    if is_same and source == recipe.source["backbone"] and "://" in source:  # a folder's files may have changed
        return []
    spec = hub.resolve_backbone(name, source, pool, crop_size, short_side)
    recipe.require_same(
        dataclasses.replace(recipe, model=spec.identity), f"The tap {name} of {url}", "Give this one a new name."
    )
    return [spec]


def _rcnn_spec(settings: DetectorSettings, base: Recipe | None, datasets: Sequence[AnnotationSet]) -> "DetectorSpec":
    """The cache's R-CNN, with whatever the settings change in it."""
    from .backbones.rcnn.spec import recorded, resolve

    if base is None:
        return resolve(settings, default_detector(datasets))
    source = base.source
    is_resized = settings.short_side not in (None, min(base.model["resize"]["scale"]))
    if not settings.detector and not is_resized and list(settings.override) in ([], source["override"]):
        return recorded(base, None, settings.weights)
    if not settings.detector and Path(source["detector"]).is_absolute():  # a file that a cache names is never run
        size = min(base.model["resize"]["scale"])
        raise InputError(
            f"The cache was made with --short-side {size} and {source['override'] or 'no'} overrides. "
            "Leave these settings out, or also give --detector."
        )
    detector = settings.detector or source["detector"]
    is_same = source["detector"] in (detector, str(Path(detector).absolute()))
    if not is_same and settings.weights in (None, "zoo"):
        return resolve(settings)
    weights = settings.weights or source["weights"]
    override = settings.override or tuple(source["override"])
    short_side = settings.short_side or source["short_side"]
    return resolve(DetectorSettings(detector=detector, weights=weights, short_side=short_side, override=override))


def _rounded(recipe: Recipe, settings: ExtractSettings) -> Recipe:
    if settings.compact:
        return dataclasses.replace(recipe, dtype="float16", mantissa_bits=None, cell_step=COMPACT_STEP, codec="zstd")
    if (bits := settings.mantissa_bits) is not None:
        recipe = dataclasses.replace(
            recipe, dtype="float16" if bits else "float32", mantissa_bits=bits or None, cell_step=None
        )
    return recipe if settings.codec == "auto" else dataclasses.replace(recipe, codec=settings.codec)


def _as_set(recipe: Recipe, settings: ExtractSettings) -> Recipe:
    """A stored tap as the settings would have it."""
    ((tap, shape),) = recipe.taps.items()
    has_grid = settings.grid and tap != MAP_TAP and recipe.model.get("pool") != "crop"
    shape = (settings.grid, settings.grid, shape[-1]) if settings.grid and has_grid else shape
    precision = recipe.precision if settings.precision == "auto" else settings.precision
    resized = {"short_side": settings.short_side} if settings.short_side and recipe.model.get("short_side") else {}
    changed = dataclasses.replace(recipe, taps={tap: shape}, precision=precision, model=recipe.model | resized)
    return _rounded(changed, settings)


def _require_one(
    stored: Mapping[str, Recipe], taps: Sequence[str], url: str, changed: Callable[[Recipe], Recipe]
) -> None:
    """Raise unless the change leaves one of these taps as it is."""
    taps = [tap for tap in taps if tap != MAP_TAP] or taps
    if taps and all(changed(stored[tap]).fingerprint != stored[tap].fingerprint for tap in taps):
        stored[taps[0]].require_same(changed(stored[taps[0]]), f"The tap {taps[0]} of {url}", _ADVICE)
