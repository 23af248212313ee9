"""A reasoner with its vocabulary: scores candidates for sentences, and says why."""

from collections.abc import Callable, Mapping

import msgspec
import numpy as np
import torch

from roicache.cache_schema.recipe import Recipe
from roicache.models.reasoner import Reasoner, ReasonerConfig, Reasoning
from roicache.runtime.errors import InputError
from roicache.runtime.transfers import download

from ...relations.relater import Relater
from ...results.predictions import Explanation
from ...text.encoder import ENCODER_MAX_TOKENS, PieceTokenizer, WordVectors
from ...text.remembered import SentenceVectors
from ...training.phases import seeded
from ...training.run import Run
from .. import zero_shot
from ..answering import Explained
from ..batches import SentenceTable
from ..grounder import Grounder
from ..questions import Questions
from .batches import BestBatch, BestLoader, Reading, count_links
from .predicates import PredicateScores

_TERMS = ("looks like the sentence", "spatial words and size", "kind and looks", "place among its peers", "relation")
_MIN_ANCHOR_SHARE, _MIN_RELATION_LEAD = 0.3, 0.5


class BestDetails(msgspec.Struct, kw_only=True):
    """The reasoner's part of a run's config."""

    network: ReasonerConfig
    looks: list[str]  # the taps that it reads itself; a text-aligned one comes first
    is_aligned: bool
    reads_labels: bool
    categories: list[str]
    vocabulary: list[str]
    relations: str = ""  # a run whose predicate scores are an input, and its weights' hash
    relations_sha256: str = ""


class BestGrounder(Grounder[BestBatch]):
    def __init__(
        self, details: BestDetails, recipes: Mapping[str, Recipe], device: torch.device, precision: str
    ) -> None:
        """Untrained."""
        self.details, self.device, self.precision, self.categories = details, device, precision, details.categories
        self.model, self.tokenizer = Reasoner(details.network), PieceTokenizer(details.vocabulary, ENCODER_MAX_TOKENS)
        self.embed = SentenceVectors(recipes[details.looks[0]], device, precision) if details.is_aligned else None
        self.relater = Relater.load(details.relations, device, precision) if details.relations else None
        if self.relater and Run(details.relations).weights_hash() != details.relations_sha256:
            raise InputError(f"This model reads the scores of {details.relations}, which has since been trained anew.")
        self.taps = list(dict.fromkeys([*details.looks, *(self.relater.taps if self.relater else ())]))

    def reader(self, sentences: list[str]) -> Callable[..., BestLoader]:
        table, channels = SentenceTable(sentences, self.tokenizer), self.details.network.word_channels
        words = WordVectors(
            self.model.encoder, self.tokenizer, sentences, table.tokens, channels, self.device, self.precision
        )
        reading = Reading(
            table, words, zero_shot.directions(sentences), count_links(table.tokens, self.tokenizer.numbers)
        )

        def loader(questions: Questions, has_taps: np.ndarray | None = None) -> BestLoader:
            """`has_taps` is by scene; by default all have them."""
            details = self.details
            has_taps = np.ones(len(questions.size), bool) if has_taps is None else has_taps
            has_looks = has_taps & bool(details.looks)
            seen = questions.text[has_looks[questions.scene]].tolist()
            vectors = self.embed(seen) if self.embed and seen else None
            predicates = PredicateScores(self.relater, questions, self.categories, has_taps) if self.relater else None
            return BestLoader(questions, reading, details.looks, has_looks, vectors, details.reads_labels, predicates)

        return loader

    def forward(self, batch: BestBatch) -> Reasoning:
        found: Reasoning = self.model(batch.scenes)
        return found

    def scores(self, batch: BestBatch) -> Explained:
        found = self.forward(batch)
        return Explained(found.scores_SN, lambda chosen: self._reasons(found, batch, chosen))

    def _reasons(self, found: Reasoning, batch: BestBatch, chosen: np.ndarray) -> list[Explanation]:
        scenes = batch.scenes
        terms, on_tokens, anchors, no_match, mask, context, boxes = download(
            found.terms_SN5, found.words_SQT, found.anchors_SNM.exp(), found.no_match_S,
            scenes.mask_SN, scenes.context_SM, batch.pixel_boxes_SN4,
        )  # fmt: skip
        reasons = zero_shot.leads(dict(zip(_TERMS, np.moveaxis(terms, 2, 0))), mask, boxes, chosen)
        for row, (why, text, won) in enumerate(zip(reasons, batch.text, chosen)):
            why["words"], on_words = self.tokenizer.by_word(text, on_tokens[row])
            why["word_attention"] = {f"round {n}": w.astype(float).round(3).tolist() for n, w in enumerate(on_words, 1)}
            why["no_match"] = round(float(no_match[row]), 4)
            if why.get("reasons", {}).get("relation", 0) >= _MIN_RELATION_LEAD:
                related = context[row, (anchors[row, won] >= _MIN_ANCHOR_SHARE) & (context[row] != won)]
                why["context"] = boxes[row, related].astype(float).round(2).tolist()
        return reasons


def load_best(run: Run, device: torch.device, precision: str) -> BestGrounder:
    with seeded(0):  # leaves the caller's random numbers alone
        loaded = BestGrounder(run.details(BestDetails), run.recipes, device, precision)
    run.load_weights(loaded.model)
    loaded.model.to(device).eval()
    return loaded
