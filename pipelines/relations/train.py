"""`train-sta`: pre-train the OA layer, train the predicate classifier, and train the heads for ranking all pairs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from roicache.cache_schema.reader import Cache
from roicache.models.scene_graph import LabelVectors
from roicache.models.sta import PairContext
from roicache.runtime.device import choose_device
from roicache.runtime.transfers import upload

from ..settings import STASettings
from ..settings.common import Precision
from ..text.aligned import TextTower
from ..text.encoder import name_vectors
from ..training.bank import FeatureBank
from ..training.cached_sets import cache_location
from ..training.devices import process_group, world_size
from ..training.fitting import Schedule, fit, main_phase
from ..training.phases import Logs, Phase
from ..training.run import Run
from .batches import RelationBatch, compute_relatedness_loss, known_cross_entropy, relation_loss, take_features
from .data import UNRELATED, RelationData
from .presets import MIN_STEPS, aligned_among, choose_taps, make_config
from .pretraining import pretraining
from .relater import MODEL, Relater, narrow_precision
from .supervision import TripletData, WeakData

_VALIDATIONS = 12
_PAIRS_PER_IMAGE = 8  # only sets how many images stand for a batch of triplets in weak training
_WARM_UP = 0.05  # of `best`
_DECAY_PER_RUN, _MAX_WEIGHT_DECAY = 2.5, 3.0
_HEADS_RATE, _HEADS_IMAGES, _HEADS_EPOCHS = 3e-3, 32, 12
_SAMPLE_IMAGES, _SAMPLE_GRIDS, _SAMPLE_VECTORS = 64, 256, 4096


def train_sta(settings: STASettings) -> Run:
    device = choose_device(settings.device)
    with process_group(device):  # the schedule depends on the number of processes
        relater, data = prepare_training(settings, device)
        settings = dataclasses.replace(settings, dataset=data.dataset.name)

        def phases(main: Phase[RelationBatch], bank: FeatureBank) -> list[Phase]:
            initialise(relater, data, bank, settings)
            before: list[Phase] = [pretraining(relater, data, bank, settings)] if relater.model.assembler else []
            heads = [heads_phase(relater, data, bank, settings)] if relater.model.heads else []
            # `best` reads the object classifier's guesses. For the paper's classifier, the heads change nothing.
            return [*before, *heads, main] if relater.config.scene else [*before, main, *heads]

        return fit(
            relater.model,
            WeakData.loss if settings.weak else relation_loss,
            data,
            dataclasses.replace(settings, precision=cast(Precision, relater.precision)),
            schedule=fine_tuning(relater, data, settings),
            model=MODEL,
            details=relater.config,
            forward=relater.classify,
            phases=phases,
        )


def prepare_training(settings: STASettings, device: torch.device) -> tuple[Relater, RelationData]:
    """The untrained model, and the batches of its classifier."""
    cache = Cache(cache_location(settings, "relationships"))
    kind = WeakData if settings.weak else RelationData if settings.preset == "best" else TripletData
    data = kind(cache, settings.dataset, unrelated=0, limit=settings.limit)
    config = make_config(settings, data, choose_taps(settings, cache, data.dataset.name))
    relater = Relater(config, device, settings.precision, settings.seed)
    data = data.reading(relater.classifier_reads)
    data.recorded = relater.taps
    return relater, data


def fine_tuning(relater: Relater, data: RelationData, settings: STASettings) -> Schedule:
    model, config = relater.model, relater.config
    steps, warm_up = config.steps, max(_WARM_UP * config.steps, 1) if config.scene else 1
    pairs_per_item = _PAIRS_PER_IMAGE if settings.weak else sum(config.predicate_counts) / len(data)
    return Schedule(
        name="fine-tuning",
        steps=steps,
        batch_size=max(round(settings.batch_size / pairs_per_item), 1),
        rate=lambda step: config.learning_rate * min((step + 1) / warm_up, 1 - settings.decay * step / steps),
        optimizer=_adamw(config.learning_rate, steps)
        if config.scene
        else functools.partial(torch.optim.Adam, fused=True),
        trained=[model.classifier, *([model.oa] if model.oa and settings.variant != "no-ft" else [])],
        # A rate that falls to zero ends on its best weights, and a small validation set would only add noise.
        validate_every=steps if config.scene and settings.decay else max(steps // _VALIDATIONS, 1),
    )


def _adamw(rate: float, steps: int) -> Callable[[list[nn.Parameter]], torch.optim.Optimizer]:
    """Weights shrink by as much over a short run as over a long one, so a small dataset is held back the most."""
    decay = min(_DECAY_PER_RUN / (rate * steps), _MAX_WEIGHT_DECAY)
    return functools.partial(torch.optim.AdamW, weight_decay=decay, fused=True)


def heads_phase(relater: Relater, data: RelationData, bank: FeatureBank, settings: STASettings) -> Phase[RelationBatch]:
    """On whole images. The heads read the cached features, never the OA layer's."""
    heads = relater.model.heads
    assert heads
    unrelated = UNRELATED if heads.pairs else 0
    images = RelationData(
        data.cache, data.dataset.name, taps=relater.config.vectors, unrelated=unrelated, limit=settings.limit
    )
    passes = max(_HEADS_EPOCHS * len(images) // (_HEADS_IMAGES * world_size()), MIN_STEPS)
    steps = min(passes, relater.config.steps)

    def loss(answer: tuple[Tensor | None, Tensor | None], batch: RelationBatch) -> Logs:
        (related, objects), logs = answer, {}
        if related is not None:
            logs["related"] = compute_relatedness_loss(related, batch.target > 0, batch.pair_mask)
        if objects is not None:
            logs["objects"] = known_cross_entropy(objects[:, 1:], batch.categories - 1)
        return {"loss": torch.stack([*logs.values()]).sum(), **logs}

    schedule = Schedule(
        name="heads",
        steps=steps,
        batch_size=_HEADS_IMAGES,
        rate=lambda step: _HEADS_RATE * (1 - step / steps),
        optimizer=_adamw(_HEADS_RATE, steps),
    )
    phase = main_phase(heads, loss, images, bank, settings, schedule, relater.ask_heads)
    precision = narrow_precision(bank.device, settings.precision)
    return dataclasses.replace(phase, update=lambda batch, _: phase.update(batch, precision), validate=None)


@torch.no_grad()
def initialise(relater: Relater, data: RelationData, bank: FeatureBank, settings: STASettings) -> None:
    """What the model takes from the data before it learns: the features' scale, and its labels' names and counts."""
    model, config, objects = relater.model, relater.config, data.dataset.objects
    regions = objects.region[data.scenes.objects.rows(data.images[:_SAMPLE_IMAGES])][:_SAMPLE_GRIDS]
    if scales := [_unit_scale(values) for values in take_features(bank, relater.embedded, regions).values()]:
        model.input_scale.copy_(torch.cat(scales) if config.network.joined else scales[0][0])
    if config.network.name_channels:
        names = upload(name_vectors(config.text_encoder, config.categories), bank.device)
        for module in model.modules():
            if isinstance(module, LabelVectors | PairContext):
                module.set_names(names)
    if model.heads and (classifier := model.heads.objects):
        rows = data.scenes.objects.rows(data.images)
        regions = objects.region[rows[:: -(-len(rows) // _SAMPLE_VECTORS)]]
        vectors = take_features(bank, config.vectors, regions).values()
        model.heads.centre.copy_(torch.cat([values.mean(dim=0) for values in vectors]))
        model.heads.scale.copy_(torch.cat([_unit_scale(values - values.mean(dim=0)) for values in vectors]))
        counts = np.bincount(objects.category[rows] + 1, minlength=len(classifier.prior))
        classifier.prior.copy_(upload(torch.from_numpy(np.log1p(counts)).float(), bank.device))
        if classifier.texts.numel() and (tap := aligned_among(data.cache, relater.taps)):
            tower = TextTower.of(data.cache.recipes[tap], bank.device, settings.precision)
            classifier.texts[1:] = tower.embed(config.categories)


def _unit_scale(values: Tensor) -> Tensor:
    """[C], all alike: the factor that brings [..., C] values to a root mean square of 1."""
    return values.square().mean().clamp_min(1e-12).rsqrt().expand(values.shape[-1])
