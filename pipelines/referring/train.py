"""`train-mattnet`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import cast

import numpy as np
import torch

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.reader import Cache
from roicache.models.layers import rows
from roicache.models.mattnet import MAttNetConfig, Scores, attribute_loss, hinge_loss, softmax_loss
from roicache.runtime.device import choose_device
from roicache.runtime.errors import InputError, unknown_name
from roicache.runtime.terminal import say
from roicache.runtime.transfers import upload

from ..settings import MAttNetSettings
from ..text import encoder
from ..text.words import is_unspaced, learn_vocabulary, words
from ..training.bank import FeatureBank
from ..training.cached_sets import cache_location
from ..training.devices import world_size
from ..training.fitting import Schedule, fit
from ..training.phases import Logs, epoch_order, seeded
from ..training.run import Run
from . import text
from .answering import Explained
from .mattnet import MAttNetDetails, MAttNetGrounder
from .mattnet_batches import MAttNetBatch, MAttNetLoader, MAttNetPadding
from .questions import Questions
from .sampling import Described, Sampler
from .task import GroundingTask

# The paper trains for 30,000 steps of 15 images on RefCOCO's 120,624 sentences.
_PAPER_STEPS, _PAPER_BATCH, _PAPER_SENTENCES = 30_000, 15, 120_624
_MIN_STEPS = 300
_DECAY_SHARE = 8 / 30  # the rate holds for this share of the steps, then falls tenfold over each further one
_VALIDATIONS, _MIN_STEPS_BETWEEN = 15, 150
_TOKENS_PER_WORD = 3  # in scripts without spaces
_SWITCHES = "width modular location relative_location relation attention ordinals pairwise_relation".split()


def train_mattnet(settings: MAttNetSettings) -> Run:
    if settings.preset == "best":
        from .best import train_best

        return train_best(settings)
    data = MAttNetData(Cache(cache_location(settings, "expressions")), settings)
    grounder, settings = data.grounder, dataclasses.replace(settings, dataset=",".join(s.name for s in data.sets))
    return fit(
        grounder.model,
        data.loss,
        data,
        settings,
        schedule=data.schedule(),
        model="mattnet",
        details=grounder.details,
        forward=grounder.forward,
    )


class MAttNetData(GroundingTask[MAttNetBatch]):
    """With an untrained MAttNet for it. An item is an image, as in the paper, and a batch shares its regions."""

    padding = MAttNetPadding()

    def __init__(self, cache: Cache, settings: MAttNetSettings) -> None:
        super().__init__(cache, settings.dataset, limit=settings.limit)
        self.settings, self.taps = settings, _choose_taps(cache, settings, self.sets)
        self._described = Described(self.questions)
        if len(self._described.candidate) < 2:
            raise InputError("Training needs sentences about at least two objects of the train split.")
        self._mined = self._described.attribute_words(self.questions, set(words(" ".join(self.categories))))
        shapes, device = {tap: cache.taps[tap] for tap in self.taps}, choose_device(settings.device)
        with seeded(settings.seed):
            self.grounder = MAttNetGrounder(self._details(), shapes, device, settings.precision)
        model = self.grounder.model
        if model.config.text_encoder:
            encoder.load_pretrained(model.language.embedding, settings.text_encoder)
        if model.name_match:
            names = encoder.name_vectors(settings.text_encoder, self.categories, model.language.embedding)
            model.name_match.names_KC[1:] = names
        self._attribute_weights = upload(torch.tensor(self.grounder.details.attribute_weights), device)
        self.sampler = self._sampler()

    def __len__(self) -> int:
        return len(self.questions.size)

    def loader(self, questions: Questions) -> MAttNetLoader:
        return self.grounder.reader(list(dict.fromkeys(questions.text)))(questions)

    def batch(self, numbers: np.ndarray, bank: FeatureBank, random: np.random.Generator | None = None) -> MAttNetBatch:
        return self.sampler.draw(numbers, bank, random or np.random.default_rng(0))

    def validate(self, fn: Callable[[MAttNetBatch], object], bank: FeatureBank) -> float:
        def scores(batch: MAttNetBatch) -> Explained:
            return self.grounder.explained(cast(Scores, fn(batch)), batch)

        return super().validate(scores, bank)

    def loss(self, scores: Scores, batch: MAttNetBatch) -> Logs:
        if self.settings.softmax:
            logs = {"ranking": softmax_loss(scores.total_P, batch.choices_SK, batch.target_S)}
        else:
            triples_3S = batch.choices_SK[:, :3].T
            logs = {"ranking": hinge_loss(rows(scores.total_P, triples_3S.clamp_min(0)), triples_3S[0] >= 0)}
        if scores.attribute_logits_RA is None:
            return {"loss": logs["ranking"], **logs}
        logs["attributes"] = attribute_loss(scores.attribute_logits_RA, batch.attributes_RA, self._attribute_weights)
        return {"loss": logs["ranking"] + logs["attributes"], **logs}

    def schedule(self) -> Schedule:
        steps, rate = self.grounder.details.steps, self.settings.learning_rate
        return Schedule(
            steps=steps,
            batch_size=self.settings.batch_images,
            rate=lambda step: rate * 0.1 ** max(step / (_DECAY_SHARE * steps) - 1, 0),
            optimizer=functools.partial(torch.optim.Adam, betas=(0.8, 0.999), fused=True),
            clip=0.1,
            validate_every=max(steps // _VALIDATIONS, _MIN_STEPS_BETWEEN),
        )

    def _sampler(self) -> Sampler:
        # In the order of the first pass, so that a short job encodes only the sentences that it uses.
        turn = np.argsort(epoch_order(len(self), 0, len(self), [self.settings.seed]))
        texts = self.questions.text[np.argsort(turn[self.questions.scene], kind="stable")].tolist()
        seen = itertools.chain(*zip(texts, map(text.mirrored, texts))) if self.settings.mirror else texts
        loader = self.grounder.reader(list(dict.fromkeys(seen)))(self.questions)
        columns = {name: column for column, name in enumerate(self.grounder.details.attributes)}
        labels = np.zeros((len(self._mined), len(columns)), bool)
        for row, found in zip(labels, self._mined):
            row[[columns[word] for word in found if word in columns]] = True
        return Sampler(loader, self._described, labels, self.settings)

    def _details(self) -> MAttNetDetails:
        """Everything that is learned from text here comes from the training sentences alone."""
        settings, sentences = self.settings, self.questions.text.tolist()
        if settings.text_encoder == "none":
            is_short = {dataset.name for dataset in self.sets} <= {"refcoco", "refcoco+", "refcoco-google"}
            seen = [*sentences, *map(text.mirrored, sentences)] if settings.mirror else sentences
            vocabulary = learn_vocabulary(seen, self.categories, settings.min_count * len(seen) // len(sentences))
            max_tokens, bert = 10 if is_short else 20, None
        else:
            bert, max_tokens = encoder.encoder_config(settings.text_encoder), encoder.ENCODER_MAX_TOKENS
            vocabulary = encoder.encoder_vocabulary(settings.text_encoder)
        attributes, attribute_weights = text.choose_attributes(self._mined if settings.attributes else ())
        network = MAttNetConfig(
            channels=tuple(self.cache.taps[tap][-1] for tap in self.taps) or (len(self.categories) + 1,),
            words=len(vocabulary),
            attributes=len(attributes),
            categories=(len(self.categories) + 1) * settings.category_input,
            text_encoder=bert,
            **{name: getattr(settings, name) for name in _SWITCHES},
        )
        passes = _PAPER_STEPS * _PAPER_BATCH / _PAPER_SENTENCES
        scaled = passes * len(sentences) / (settings.batch_images * world_size())
        return MAttNetDetails(
            steps=settings.steps or max(round(scaled), _MIN_STEPS),
            network=network,
            grid=settings.grid if settings.attention or settings.attributes else 1,
            categories=self.categories,
            attributes=attributes,
            attribute_weights=attribute_weights,
            max_tokens=max_tokens * (_TOKENS_PER_WORD if any(map(is_unspaced, sentences)) else 1),
            vocabulary=vocabulary,
        )


def _choose_taps(cache: Cache, settings: MAttNetSettings, sets: list[AnnotationSet]) -> list[str]:
    """The last is the one that attention pools and that describes the neighbours."""
    if settings.taps:
        taps = [] if settings.taps == "none" else list(dict.fromkeys(t.strip() for t in settings.taps.split(",")))
        for tap in set(taps) - set(cache.region_taps):
            raise unknown_name(f"region tap of {cache.url}", tap, [*cache.region_taps, "none"])
    else:
        regions = np.concatenate([dataset.objects.region for dataset in sets])
        whole = [tap for tap in cache.region_taps if cache.has(tap, regions[regions >= 0]).all()]
        # If no tap has all regions, reading one says what is missing.
        taps = [tap for tap in ("c3", "c4") if tap in whole] or whole or cache.region_taps
    if not taps:
        say("Without a tap, a candidate's category stands for its looks.")
    return taps
