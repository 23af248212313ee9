"""From `train-sta`'s settings and its data to the model's sizes, inputs and schedule."""

import itertools

import numpy as np

from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MAP_TAP
from roicache.models.scene_graph import HeadsConfig, SceneConfig
from roicache.models.sta import STAConfig
from roicache.runtime.errors import InputError, unknown_name
from roicache.runtime.pretrained import TEXT_TOWER

from ..settings import TEXT_ENCODER, STASettings
from ..text.encoder import encoder_width
from ..training.devices import world_size
from .data import RelationData
from .relater import RelaterConfig, vector_name

MIN_STEPS = 100
_PRETRAIN_EPOCHS = 5
# The paper fine-tunes at 1e-5, for 200,000 steps on VRD. A shorter schedule gets a higher rate, by the square root.
_PAPER_RATE, _PAPER_STEPS = 1e-5, 200_000
_MIN_EPOCHS, _MAX_EPOCHS, _ROWS_PER_EPOCH = 12, 30, 1000
_MAX_RATE = 5e-3  # far above this, a few steps switch off every unit of the classifier
_BEST_RATE, _BEST_EPOCHS = 3e-3, 16


def aligned_among(cache: Cache, taps: list[str]) -> str | None:
    return next((tap for tap in taps if cache.recipes[tap].source.get(TEXT_TOWER)), None)


def choose_taps(settings: STASettings, cache: Cache, dataset: str) -> list[str]:
    if settings.tap and settings.taps and settings.tap != settings.taps:
        raise InputError("--tap and --taps are the same setting. Give only one.")
    if named := settings.taps or settings.tap:
        taps = [] if named == "none" else list(dict.fromkeys(tap.strip() for tap in named.split(",")))
        for tap in taps:
            if tap not in cache.region_taps:
                raise unknown_name("tap", tap, [*cache.region_taps, "none"])
        return taps
    whole = [tap for tap in cache.taps_of(dataset) if tap != MAP_TAP]
    if settings.preset == "best" and (aligned := aligned_among(cache, whole)):
        return [aligned]
    return sorted(whole, key=lambda tap: (tap != "roi512", cache.taps[tap][-1]))[:1]


def make_config(settings: STASettings, data: RelationData, taps: list[str]) -> RelaterConfig:
    cache, is_best = data.cache, settings.preset == "best"
    if not (taps or settings.geometry or settings.class_prior):
        raise InputError("Without features, this model would read nothing. Use --preset plus or --preset best.")
    if settings.context and not is_best:
        raise InputError("--context is a part of --preset best.")
    vectors = [vector_name(tap, cache.taps[tap]) for tap in taps]
    embedded = vectors if is_best and settings.pooled else taps
    has_map = embedded == ["roi512"] and MAP_TAP in cache.taps_of(data.dataset.name)  # what roi512 is pooled from
    if settings.oa_on == "map" and not has_map:
        raise InputError("--oa-on map needs a cache with the taps roi512 and map, and trains on roi512's grid alone.")
    channels = [cache.taps[tap][-1] for tap in taps]
    grid = np.max([(1, 1), *(cache.taps[tap][:2] for tap in taps if embedded == taps)], axis=0).tolist()
    labels = len(data.categories) + 1
    reads_names = settings.text_encoder != "none" and (settings.class_prior or (is_best and bool(taps)))
    name_channels = encoder_width(settings.text_encoder) if reads_names else 0
    network = STAConfig(
        shape=(*grid, sum(channels)) if taps else (),
        joined=len(taps) > 1,
        predicates=len(data.predicates),
        oa_channels=STAConfig.oa_channels if taps and settings.variant != "base" else 0,
        transfers=bool(taps) and settings.variant not in ("base", "base-oa"),
        residual=settings.variant != "no-res",
        categories=labels * settings.class_prior,
        **{name: getattr(settings, name) for name in ("dense", "hidden", "pooled", "geometry", "channel_dropout")},
        name_channels=name_channels,
    )
    aligned = aligned_among(cache, taps) if is_best else None
    heads = HeadsConfig(
        channels=sum(channels),
        labels=labels,
        reads_labels=settings.class_prior,
        finds_pairs=not settings.weak,
        name_channels=name_channels,
        aligned=dict(zip(taps, itertools.pairwise(itertools.accumulate([0, *channels]))))[aligned]
        if aligned
        else (0, 0),
    )
    scene = SceneConfig(
        predicates=len(data.predicates),
        labels=labels,
        channels=network.embedded_shape[2] if taps else 0,
        reads_labels=settings.class_prior,
        geometry=settings.geometry,
        context=settings.context,
        name_channels=name_channels,
        width=settings.hidden,
    )
    predicates = data.dataset.relationships.predicate[data.scenes.relationships.rows(data.images)]
    steps, pretrain_steps, rate = _schedule(settings, len(predicates))
    return RelaterConfig(
        network=network,
        categories=data.categories,
        predicates=data.predicates,
        taps=[*taps, *[MAP_TAP] * (settings.oa_on == "map")],
        oa_on=settings.oa_on,
        sampled_from=MAP_TAP if has_map else ",".join(embedded),
        steps=steps,
        pretrain_steps=pretrain_steps,
        learning_rate=rate,
        embedded=embedded,
        vectors=vectors,
        heads=heads if taps or heads.finds_pairs else None,
        scene=scene if is_best else None,
        predicate_counts=np.bincount(predicates, minlength=len(data.predicates)).tolist(),
        text_encoder=settings.text_encoder if reads_names else TEXT_ENCODER,
    )


def _schedule(settings: STASettings, rows: int) -> tuple[int, int, float]:
    """Steps of fine-tuning and of pre-training, and the rate of the first."""
    is_best, steps_per_epoch = settings.preset == "best", rows / (settings.batch_size * world_size())
    epochs = _BEST_EPOCHS if is_best else min(max(rows / _ROWS_PER_EPOCH, _MIN_EPOCHS), _MAX_EPOCHS)
    steps = settings.steps or max(round(epochs * steps_per_epoch), MIN_STEPS)
    narrowing = 2048 / settings.hidden  # a narrower layer needs a larger step to move its output as far
    rate = _BEST_RATE if is_best else min(_PAPER_RATE * max(_PAPER_STEPS / steps, 1) ** 0.5 * narrowing, _MAX_RATE)
    pretrain_steps = settings.pretrain_steps or max(round(_PRETRAIN_EPOCHS * steps_per_epoch), MIN_STEPS)
    return steps, pretrain_steps, settings.learning_rate or rate
