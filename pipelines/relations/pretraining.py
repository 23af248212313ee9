"""STA's first stage: the OA layer learns to make subjects and objects interchangeable."""

import functools

import numpy as np
import torch
from torch import Tensor

from roicache.cache_schema.recipe import MAP_TAP
from roicache.models.sta import CYCLE_WEIGHT
from roicache.runtime.device import autocast
from roicache.runtime.transfers import upload

from ..settings import STASettings
from ..training.bank import FeatureBank
from ..training.phases import DivergedError, HistoryEntry, Logs, Objective, Phase
from .data import RelationData
from .padding import SampledRegionsPadding, Samples
from .relater import Relater
from .supervision import shuffled_domains

_RATE, _DISCRIMINATOR_STEPS = 1e-4, 3
_COLLAPSE = 1e-3  # of the OA features' first variance


def pretraining(relater: Relater, data: RelationData, bank: FeatureBank, settings: STASettings) -> Phase[Samples]:
    oa, assembler, domains = relater.model.oa, relater.model.assembler, shuffled_domains(data, settings.weak)
    assert oa and assembler

    def load(number: int, random: np.random.Generator) -> Samples:
        if relater.config.sampled_from != MAP_TAP:
            return [domain.cached(bank, relater.embedded, settings.batch_size, random) for domain in domains]
        drawn = upload([domain.sampled(bank, settings.batch_size, random) for domain in domains], bank.device)
        # Pooled once here where that is possible, because a step embeds its samples twice.
        return [regions if relater.on_map else {relater.embedded[0]: regions.pool()} for regions in drawn]

    def transfer_loss(batch: Samples) -> Logs:
        subjects, objects = map(relater.embed, batch)
        adversarial, cycle = assembler.transfer_losses(subjects, objects)
        variance = subjects.detach().flatten(1).float().var(dim=0).mean()
        return {
            "loss": adversarial + CYCLE_WEIGHT * cycle,
            "adversarial": adversarial,
            "cycle": cycle,
            "oa_variance": variance,
        }

    judges: Objective[list[tuple[Tensor, Tensor]]] = Objective(
        [assembler.discriminators],
        lambda samples: {"loss": assembler.discriminator_loss(samples)},
        lambda weights: torch.optim.SGD(weights, fused=True),
        lambda step: _RATE,
    )
    transfers = Objective(
        [oa, assembler.to_object, assembler.to_subject],
        transfer_loss,
        functools.partial(torch.optim.Adam, betas=(0.5, 0.9), fused=True),
        lambda step: _RATE,
    )

    def update(batch: Samples, precision: str) -> Logs:
        with torch.no_grad(), autocast(bank.device, precision):
            samples = assembler.real_and_fake(*map(relater.embed, batch))
        for _ in range(_DISCRIMINATOR_STEPS):
            judged = judges.update(samples, precision)
        return {**transfers.update(batch, precision), "discriminator": judged["loss"]}

    return Phase(
        name="pre-training",
        steps=relater.config.pretrain_steps,
        load=load,
        objectives=[judges, transfers],
        update=update,
        padding=SampledRegionsPadding() if relater.on_map else None,
        check=stop_on_collapse,
    )


def stop_on_collapse(history: list[HistoryEntry]) -> None:
    """Nothing in the losses keeps the OA layer from lowering the cycle loss by shrinking its output to nothing."""
    first, last = float(history[0]["oa_variance"]), float(history[-1]["oa_variance"])
    if last <= _COLLAPSE * first:
        raise DivergedError(
            f"The OA features collapsed at step {history[-1]['step']}: their variance fell from {first:.3g} to "
            f"{last:.3g}. Use fewer --pretrain-steps, or --variant base-oa."
        )
