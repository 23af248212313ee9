"""A MAttNet with its vocabulary: scores candidates for sentences, and says why."""

import msgspec
import numpy as np
import torch
from torch import Tensor

from roicache.models.layers import rows
from roicache.models.mattnet import MAttNet, MAttNetConfig, Scores
from roicache.runtime.transfers import download, upload

from ..results.predictions import Explanation
from ..text.encoder import PieceTokenizer, WordVectors
from ..text.words import WordRule, WordTokenizer, words, words_without_marks
from ..training.phases import seeded
from ..training.run import Run
from .answering import Explained
from .batches import SentenceTable
from .grounder import Grounder
from .mattnet_batches import MAttNetBatch, MAttNetLoader
from .questions import Questions

_SHOWN_ATTRIBUTES = 5


class MAttNetDetails(msgspec.Struct, kw_only=True):
    """MAttNet's part of a run's config."""

    steps: int
    network: MAttNetConfig
    grid: int
    categories: list[str]
    attributes: list[str]
    attribute_weights: list[float]
    max_tokens: int
    vocabulary: list[str]


class MAttNetGrounder(Grounder[MAttNetBatch]):
    def __init__(
        self,
        details: MAttNetDetails,
        shapes: dict[str, tuple[int, ...]],
        device: torch.device,
        precision: str,
        rule: WordRule = words,
    ) -> None:
        """Untrained, and not yet on `device`. `shapes` are those of its taps."""
        self.details, self.device, self.precision = details, device, precision
        self.taps, self.categories, self.model = list(shapes), details.categories, MAttNet(details.network)
        kind = PieceTokenizer if details.network.text_encoder else WordTokenizer
        self.tokenizer = kind(details.vocabulary, details.max_tokens, rule)
        height, width = (max((shape[axis] for shape in shapes.values()), default=1) for axis in (0, 1))
        self.grid = (min(height, details.grid), min(width, details.grid))

    @classmethod
    def load(cls, run: Run, device: torch.device, precision: str) -> "MAttNetGrounder":
        shapes = {tap: tuple(run.recipes[tap].taps[tap]) for tap in run.record.taps}
        rule = words_without_marks if run.record.format == 1 else words
        with seeded(0):  # leaves the caller's random numbers alone
            loaded = cls(run.details(MAttNetDetails), shapes, device, precision, rule)
        run.load_weights(loaded.model)
        loaded.model.to(device).eval()
        return loaded

    def reader(self, sentences: list[str]) -> "_Reader":
        return _Reader(self, sentences)

    def forward(self, batch: MAttNetBatch) -> Scores:
        scores: Scores = self.model(batch.candidates, batch.sentences, batch.pairs, batch.masks)
        return scores

    def scores(self, batch: MAttNetBatch) -> Explained:
        return self.explained(self.forward(batch), batch)

    def explained(self, scores: Scores, batch: MAttNetBatch) -> Explained:
        def explain(chosen: np.ndarray) -> list[Explanation]:
            column = upload(torch.from_numpy(chosen), self.device)
            return self._reasons(scores, batch, batch.choices_SK.gather(1, column[:, None])[:, 0])

        return Explained(rows(scores.total_P, batch.choices_SK.clamp_min(0)), explain)

    def _reasons(self, scores: Scores, batch: MAttNetBatch, pair_S: Tensor) -> list[Explanation]:
        sentence_S, region_S = batch.pairs.sentence_P[pair_S], batch.pairs.region_P[pair_S]
        cells, logits = self.grid[0] * self.grid[1], scores.attribute_logits_RA
        even = scores.total_P.new_full((len(pair_S), cells), 1 / cells)
        found = download(
            scores.module_weights_SM[sentence_S],
            scores.by_module_PM[pair_S],
            scores.word_attention_SMT[sentence_S],
            even if scores.cell_attention_PG is None else scores.cell_attention_PG[pair_S],
            even[:, :0] if logits is None else logits[region_S].sigmoid(),
        )
        modules, names, reasons = self.details.network.modules, self.details.attributes, []
        for text, weights, by_module, on_tokens, on_cells, chances in zip(batch.text, *found):
            read, on_words = self.tokenizer.by_word(text, on_tokens)
            likeliest = np.argsort(-chances)[:_SHOWN_ATTRIBUTES]
            reasons.append(
                Explanation(
                    module_weights=dict(zip(modules, _rounded(weights).tolist())),
                    module_scores=dict(zip(modules, _rounded(by_module).tolist())),
                    words=read,
                    word_attention=dict(zip(modules, _rounded(on_words).tolist())),
                    cell_attention=_rounded(on_cells).reshape(self.grid).tolist(),
                    attributes=dict(zip((names[i] for i in likeliest), _rounded(chances[likeliest]).tolist())),
                )
            )
        return reasons


class _Reader:
    """Tokens and word vectors, shared by all questions that have only these sentences."""

    def __init__(self, grounder: MAttNetGrounder, sentences: list[str]) -> None:
        self.grounder, self.table, self.vectors = grounder, SentenceTable(sentences, grounder.tokenizer), None
        if isinstance(grounder.tokenizer, PieceTokenizer):
            bert, width = grounder.model.language.embedding, grounder.details.network.word_channels
            self.vectors = WordVectors(
                bert, grounder.tokenizer, sentences, self.table.tokens, width, grounder.device, grounder.precision
            )

    def __call__(self, questions: Questions) -> MAttNetLoader:
        grounder = self.grounder
        return MAttNetLoader(
            questions, self.table, self.vectors, grounder.details.network, grounder.taps, grounder.grid
        )


def _rounded(values: np.ndarray) -> np.ndarray:
    return values.astype(float).round(3)
