"""The batch that any grounding model reads: each sentence with its image's candidates, padded."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MEAN_SUFFIX
from roicache.runtime.transfers import upload

from ..text.words import WordTokenizer
from ..training.bank import FeatureBank
from ..training.padding import Padding, Sizes
from .questions import NO_TARGET, Questions

Batch = TypeVar("Batch", covariant=True)
MAX_TOKENS = 64
_MODEL_VALUES = 4096  # a guess at what a model keeps for each candidate


class ReferringBatch(NamedTuple):
    """S sentences, each with the N candidates of its image. All tensors are zero at padding."""

    text: list[str]
    sentence: Tensor  # [S] index into the data's `sentences`
    tokens: Tensor  # [S, T] index into the data's `vocabulary`
    features: dict[str, Tensor]  # float32 [S, N, C] for a vector or a mean, else [S, N, H, W, C]
    has_features: dict[str, Tensor]  # [S]: False for a sentence from an extra cache that lacks the tap
    boxes: Tensor  # [S, N, 4] x1, y1, x2, y2 as shares of the image's width and height
    image_size: Tensor  # [S, 2] width, height in pixels
    categories: Tensor  # [S, N] counted from 1 in the data's `categories`; 0 if unknown
    confidence: Tensor  # [S, N] the detector's score; 1 for annotated boxes
    mask: Tensor  # [S, N]: False at padding
    candidate: Tensor  # [S, N] row of the questions' `candidates`
    target: Tensor  # [S] the right column; -100 if there is none


class ReferringPadding(Padding[ReferringBatch]):
    """A training batch always has `batch_size` sentences, so only tokens and candidates are padded."""

    dimensions: ClassVar = {
        **dict.fromkeys(("features", "boxes", "categories", "confidence", "mask", "candidate"), "SN"),
        "tokens": "ST",
    }

    def pad(self, batch: ReferringBatch, sizes: Sizes) -> ReferringBatch:
        return super().pad(batch, {**sizes, "S": len(batch.text)})


def referring_loss(scores: Tensor, batch: ReferringBatch) -> Tensor:
    """Cross-entropy of [S, N] scores over the real candidates, for the sentences that have a right one."""
    total = functional.cross_entropy(scores.float().masked_fill(~batch.mask, -torch.inf), batch.target, reduction="sum")
    return total / (batch.target != NO_TARGET).sum().clamp_min(1)


class Pieces(NamedTuple):
    """Sentences, each with a run of its candidates."""

    question: np.ndarray  # [S]
    first: np.ndarray  # [S] row of the questions' candidates
    length: np.ndarray  # [S]

    @classmethod
    def whole(cls, questions: Questions, numbers: np.ndarray) -> "Pieces":
        return cls(numbers, questions.start[questions.scene[numbers]], questions.count[numbers])

    def take(self, rows: slice | np.ndarray) -> "Pieces":
        return Pieces(self.question[rows], self.first[rows], self.length[rows])


class Loader(Protocol[Batch]):
    """Makes one model's batches of some questions."""

    questions: Questions
    max_candidates: int | None  # for a model that can score a crowd in parts

    def values(self, bank: FeatureBank) -> tuple[int, int]:
        """About how many numbers a batch holds for each distinct candidate, and for each sentence's candidate."""

    def batch(self, pieces: Pieces, bank: FeatureBank) -> Batch: ...


class SentenceTable:
    """Distinct sentences with their tokens."""

    def __init__(self, texts: Sequence[str], tokenizer: WordTokenizer) -> None:
        self.texts, self.tokens = texts, tokenizer.encode(texts)
        self._numbers = {text: number for number, text in enumerate(texts)}

    def numbers(self, texts: Sequence[str] | np.ndarray) -> np.ndarray:
        return np.array([self._numbers[text] for text in texts], np.int64)


class ReferringLoader:
    """Makes `ReferringBatch`es. `others` are the caches that `questions.cache` counts from 1."""

    max_candidates: int | None = None

    def __init__(
        self, questions: Questions, table: SentenceTable, taps: Sequence[str], others: Sequence[Cache] = ()
    ) -> None:
        self.questions, self.taps, self.others = questions, taps, others
        self._tokens, self._sentence = table.tokens, table.numbers(questions.text)

    def values(self, bank: FeatureBank) -> tuple[int, int]:
        return 0, _MODEL_VALUES + 2 * sum(bank.take(tap, [-1]).numel() for tap in self.taps)

    def batch(self, pieces: Pieces, bank: FeatureBank) -> ReferringBatch:
        questions, table = self.questions, self.questions.candidates
        mask = np.arange(pieces.length.max()) < pieces.length[:, None]
        rows = (pieces.first[:, None] + np.arange(mask.shape[1])) * mask
        scene, sentence = questions.scene[pieces.question], self._sentence[pieces.question]
        size, owner = questions.size[scene].astype(np.float32), questions.cache[scene]
        regions = np.where(mask, table.region[rows], -1)
        found = {tap: self._features(tap, regions, owner, bank) for tap in self.taps}
        arrays = ReferringBatch(
            text=[],
            sentence=torch.from_numpy(sentence),
            tokens=torch.from_numpy(self._tokens.padded(sentence)),
            features={tap: values for tap, (values, _) in found.items()},
            has_features={tap: torch.from_numpy(has) for tap, (_, has) in found.items()},
            boxes=torch.from_numpy(table.box[rows] / np.tile(size, 2)[:, None] * mask[..., None]),
            image_size=torch.from_numpy(size),
            categories=torch.from_numpy(table.category[rows] * mask),
            confidence=torch.from_numpy(table.confidence[rows] * mask),
            mask=torch.from_numpy(mask),
            candidate=torch.from_numpy(rows),
            target=torch.from_numpy(questions.target[pieces.question]),
        )
        return upload(arrays, bank.device)._replace(text=questions.text[pieces.question].tolist())

    def _features(
        self, tap: str, regions: np.ndarray, owner: np.ndarray, bank: FeatureBank
    ) -> tuple[Tensor, np.ndarray]:
        has = owner == 0
        values = bank.take(tap, np.where(has[:, None], regions, -1)).float()
        for number, cache in enumerate(self.others, 1):
            if tap.removesuffix(MEAN_SUFFIX) in cache.taps and (theirs := owner == number).any():
                theirs[theirs] = cache.has(tap, regions[theirs, 0])
                values = values + FeatureBank(cache, bank.device).take(tap, np.where(theirs[:, None], regions, -1))
                has = has | theirs
        return values[:, :, 0, 0] if values.shape[2:-1] == (1, 1) else values, has
