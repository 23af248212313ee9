"""Training the reasoner, on sets with and without pixels together."""

import dataclasses
import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import nn

from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MEAN_SUFFIX
from roicache.models.reasoner import ReasonerConfig, Reasoning, reasoner_losses
from roicache.runtime.device import choose_device
from roicache.runtime.errors import InputError, unknown_name
from roicache.runtime.terminal import say

from ...settings import MAttNetSettings
from ...text import encoder
from ...text.aligned import aligned_tap
from ...training.bank import FeatureBank
from ...training.cached_sets import cache_location
from ...training.devices import world_size
from ...training.fitting import Schedule, fit, inference
from ...training.phases import Logs, epoch_order, seeded
from ...training.run import Run
from ..questions import Questions
from ..task import GroundingTask
from ..text import mirrored
from . import no_match
from .batches import BestBatch, BestLoader, ReasonerPadding
from .grounder import BestDetails, BestGrounder

_SENTENCES_PER_IMAGE = 2.5  # --batch-images stands for this many sentences each
_PASSES, _MIN_STEPS, _WARM_UP, _WEIGHT_DECAY = 5, 300, 0.05, 0.05
_MIN_SHARE_WITH_PIXELS = 0.15
_SAMPLE_REGIONS = 16_384


def train_best(settings: MAttNetSettings) -> Run:
    data = BestData(Cache(cache_location(settings, "expressions")), settings)
    return fit(
        data.grounder.model,
        data.loss,
        data,
        dataclasses.replace(settings, dataset=",".join(dataset.name for dataset in data.sets)),
        schedule=data.schedule(),
        model="reasoner",
        details=data.grounder.details,
        forward=data.grounder.forward,
        phases=lambda main, bank: [dataclasses.replace(main, validates_first=True)],
        finish=data.calibrate,
    )


class BestData(GroundingTask[BestBatch]):
    """With an untrained reasoner for it. Sentences with pixels are repeated, so that the others do not drown them."""

    padding = ReasonerPadding()

    def __init__(self, cache: Cache, settings: MAttNetSettings) -> None:
        extra = [(settings.extra_cache, None)] if settings.extra_cache else []
        super().__init__(cache, settings.dataset, limit=settings.limit, extra=extra)
        if settings.text_encoder == "none":
            raise InputError("--preset best needs a --text-encoder.")
        self.settings = settings
        with seeded(settings.seed):
            self.grounder = BestGrounder(
                self._details(), cache.recipes, choose_device(settings.device), settings.precision
            )
        self.taps = self.grounder.taps
        self._start_model()
        has_pixels = self._has_taps(self.questions)[self.questions.scene] & bool(self.taps)
        wanted = _MIN_SHARE_WITH_PIXELS / (1 - _MIN_SHARE_WITH_PIXELS) * (~has_pixels).sum()
        repeats = max(round(wanted / max(has_pixels.sum(), 1)), 1)
        self._items = np.arange(len(has_pixels)).repeat(np.where(has_pixels, repeats, 1))
        self._training = self._training_loader()

    def __len__(self) -> int:
        return len(self._items)

    def loader(self, questions: Questions) -> BestLoader:
        return self.grounder.reader(list(dict.fromkeys(questions.text)))(questions, self._has_taps(questions))

    def batch(self, numbers: np.ndarray, bank: FeatureBank, random: np.random.Generator | None = None) -> BestBatch:
        return self._training.draw(self._items[numbers], bank, self.settings.mirror, random or np.random.default_rng(0))

    def loss(self, found: Reasoning, batch: BestBatch) -> Logs:
        return reasoner_losses(found, batch.scenes, batch.target_S, batch.categories_SN)

    def validate(self, fn: Callable[[BestBatch], object], bank: FeatureBank) -> float:
        return super().validate(lambda batch: cast(Reasoning, fn(batch)).scores_SN, bank)

    def schedule(self) -> Schedule:
        size, rate = math.ceil(_SENTENCES_PER_IMAGE * self.settings.batch_images), self.settings.learning_rate
        steps = self.settings.steps or max(_PASSES * len(self) // (size * world_size()), _MIN_STEPS)

        def optimizer(weights: list[nn.Parameter]) -> torch.optim.Optimizer:
            return torch.optim.AdamW(weights, betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY, fused=True)

        return Schedule(
            steps=steps,
            batch_size=size,
            rate=lambda step: rate * min((step + 1) / (_WARM_UP * steps), 1) * (1 - step / steps),
            optimizer=optimizer,
            validate_every=max(steps // 5, 1),
        )

    def calibrate(self, bank: FeatureBank) -> None:
        fn: Callable[[BestBatch], Reasoning] = inference(self.grounder.forward, bank.device, self.settings.precision)
        true, false = no_match.true_and_false_evidence(fn, self._validation, bank)  # type: ignore[arg-type]
        if len(true) and len(false):
            self.grounder.model.calibration_4.copy_(weights := no_match.calibrate(true, false))
            score = no_match.auroc(*(evidence @ weights[:3].numpy() for evidence in (true, false)))
            say(f'"No match" is calibrated on {len(true):,} validation sentences, where its AUROC is {score:.3f}.')

    def _training_loader(self) -> BestLoader:
        # In the order of the first pass, so that a short job encodes only the sentences that it uses.
        order = self._items[epoch_order(len(self), 0, len(self), [self.settings.seed])]
        texts = [
            each for text in self.questions.text[order] for each in (text, mirrored(text))[: 1 + self.settings.mirror]
        ]
        return self.grounder.reader(list(dict.fromkeys(texts)))(self.questions, self._has_taps(self.questions))

    def _has_taps(self, questions: Questions) -> np.ndarray:
        """By scene. The extra cache gives sentences, boxes and labels only."""
        has_all = questions.cache == 0
        for tap in self.taps:
            own = np.flatnonzero(has_all[questions.candidates.scene])
            has_all[questions.candidates.scene[own[~self.cache.has(tap, questions.candidates.region[own])]]] = False
        return has_all

    def _details(self) -> BestDetails:
        settings, cache, aligned = self.settings, self.cache, aligned_tap(self.cache)
        if settings.taps:
            taps = [] if settings.taps == "none" else list(dict.fromkeys(t.strip() for t in settings.taps.split(",")))
            for tap in set(taps) - set(cache.region_taps):
                raise unknown_name(f"region tap of {cache.url}", tap, [*cache.region_taps, "none"])
        else:
            taps = [aligned] if aligned else cache.region_taps
        is_aligned = [bool(cache.recipes[tap].source.get("text_tower")) for tap in taps]
        taps = [tap for _, tap in sorted(zip(is_aligned, taps), key=lambda pair: not pair[0])]
        relations = Run(settings.relations) if settings.relations else None
        if relations:
            relations.require_finished("relationships")
            relations.require_features(cache.recipes, f"the cache {cache.url}")
        network = ReasonerConfig(
            text_encoder=encoder.encoder_config(settings.text_encoder),
            word_channels=encoder.encoder_width(settings.text_encoder),
            channels=sum(cache.taps[tap][-1] for tap in taps),
            categories=len(self.categories),
            predicates=len(relations.details(_Predicates).predicates) if relations else 0,
            width=settings.width,
            rounds=settings.rounds,
        )
        return BestDetails(
            network=network,
            looks=taps,
            is_aligned=any(is_aligned),
            reads_labels=settings.category_input or not taps,
            categories=self.categories,
            vocabulary=encoder.encoder_vocabulary(settings.text_encoder),
            relations=str(relations.folder) if relations else "",
            relations_sha256=relations.weights_hash() if relations else "",
        )

    @torch.no_grad()
    def _start_model(self) -> None:
        """What is known before training: the words, and what each category looks like."""
        model, details, table = self.grounder.model, self.grounder.details, self.questions.candidates
        encoder.load_pretrained(model.encoder, self.settings.text_encoder)
        model.names_KC[:] = encoder.name_vectors(self.settings.text_encoder, self.categories, model.encoder)
        if not model.classify:
            return
        seen = np.flatnonzero(self._has_taps(self.questions)[table.scene])
        if not len(seen):
            raise InputError(f"No training image has {', '.join(self.taps)}. --taps none trains without pixels.")
        sample = table.take(seen[:: -(-len(seen) // _SAMPLE_REGIONS)])
        looks = [torch.from_numpy(self.cache.read(tap + MEAN_SUFFIX, sample.region)).float() for tap in details.looks]
        model.learn_looks(
            torch.cat(list(map(nn.functional.normalize, looks)), dim=1), torch.from_numpy(sample.category)
        )


@dataclasses.dataclass
class _Predicates:
    predicates: list[str]
