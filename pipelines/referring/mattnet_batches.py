"""MAttNet's tensors. However many pairs name them, each candidate is read once and each sentence encoded once."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.recipe import MEAN_SUFFIX
from roicache.models.mattnet import Candidates, Masks, MAttNetConfig, Pairs, Sentences
from roicache.runtime.transfers import upload

from ..text.encoder import WordVectors
from ..training.bank import FeatureBank
from ..training.padding import Padding, Sizes
from .batches import Pieces, SentenceTable
from .geometry import Geometry
from .questions import NO_TARGET, Questions, expand

MIRRORED, UNNAMED = 1, 2  # bits of a candidate's `view`: its scene is mirrored; its scene's categories are hidden
_VIEWS = 4


class MAttNetBatch(NamedTuple):
    candidates: Candidates
    sentences: Sentences
    pairs: Pairs
    choices_SK: Tensor  # each sentence's pairs, padded with -1; for the hinges, the positive and its two negatives
    target_S: Tensor  # the right one's column, for the softmax
    attributes_RA: Tensor  # in training
    text: Sequence[str] = ()  # in scoring
    masks: Masks = Masks()


class MAttNetPadding(Padding[MAttNetBatch]):
    dimensions: ClassVar = {
        **dict.fromkeys(("grids_RGC", "category_R", "box_R5", "offsets_RN5", "ordinals_R", "edges_RN"), "R"),
        **dict.fromkeys(("attributes_RA", "region_R"), "R"),
        **dict.fromkeys(("context_XC", "context_category_X"), "X"),
        **dict.fromkeys(("edge_ends_E2", "edge_offsets_E5", "edge_overlap_E3", "edge_E"), "E"),
        **dict.fromkeys(("words_BL", "is_separator_BL"), "BL"),
        **dict.fromkeys(("row_S1", "end_columns_S2", "sentence_S"), "S"),
        **dict.fromkeys(("columns_ST", "is_padding_ST"), "SL"),
        **dict.fromkeys(("region_P", "sentence_P", "slot_P", "pair_P"), "P"),
        "pairs_RJ": "RJ",
        "choices_SK": "QK",
        "target_S": "Q",
    }

    def get_fill_values(self, sizes: Sizes) -> Mapping[str, float]:
        return {"edges_RN": -1, "is_separator_BL": True, "is_padding_ST": True, "choices_SK": -1, "target_S": NO_TARGET}

    def pad(self, batch: MAttNetBatch, sizes: Sizes) -> MAttNetBatch:
        candidates = batch.candidates
        row_tensors = candidates.box_R5, batch.sentences.row_S1, batch.pairs.region_P, candidates.edge_ends_E2
        masks = Masks(*(torch.ones(len(tensor), device=tensor.device) for tensor in row_tensors))
        return super().pad(batch._replace(masks=masks), sizes)


class Asked(NamedTuple):
    """P pairs of a candidate and a sentence."""

    candidate: np.ndarray  # row of the questions' candidates
    view: np.ndarray
    sentence: np.ndarray  # number in the table


def choices(count: np.ndarray) -> np.ndarray:
    """[S, K] pair numbers, where each sentence's `count` pairs follow those of the sentence before."""
    column = np.arange(count.max())
    return np.where(column < count[:, None], (np.cumsum(count) - count)[:, None] + column, -1)


class MAttNetLoader:
    max_candidates: int | None = 256

    def __init__(
        self,
        questions: Questions,
        table: SentenceTable,
        vectors: WordVectors | None,
        network: MAttNetConfig,
        taps: Sequence[str],
        grid: tuple[int, int],
    ) -> None:
        self.questions, self.table, self.vectors = questions, table, vectors
        self.network, self.taps, self.grid = network, taps, grid
        self.sentence, self._geometry = table.numbers(questions.text), Geometry(questions)

    def values(self, bank: FeatureBank) -> tuple[int, int]:
        cells, channels, width = self.grid[0] * self.grid[1], self.network.channels, self.network.width
        return cells * (sum(channels) + 3 * width) + 16 * width, (cells + 16) * width + channels[-1]

    def batch(self, pieces: Pieces, bank: FeatureBank) -> MAttNetBatch:
        owner, candidate = expand(pieces.first, pieces.length)
        asked = Asked(candidate, np.zeros_like(candidate), self.sentence[pieces.question][owner])
        batch = upload(self.assemble(asked, bank, choices(pieces.length)), bank.device)
        return batch._replace(text=self.questions.text[pieces.question].tolist())

    def assemble(
        self,
        asked: Asked,
        bank: FeatureBank,
        choices_SK: np.ndarray,
        target_S: np.ndarray | None = None,
        attributes_PA: np.ndarray | None = None,
    ) -> MAttNetBatch:
        """Features are on the bank's device. The caller uploads the other tensors, in one copy."""
        keys, first, region_P = np.unique(asked.candidate * _VIEWS + asked.view, True, True)
        sentences, sentence_P = self._sentences(asked.sentence)
        order = np.argsort(region_P, kind="stable")
        slot_P = np.empty_like(region_P)
        slot_P[order] = np.arange(len(order)) - region_P[order].searchsorted(region_P[order])
        pairs_RJ = np.zeros((len(keys), slot_P.max() + 1), np.int64)
        pairs_RJ[region_P, slot_P] = np.arange(len(order))
        pairs = Pairs(*map(torch.from_numpy, (region_P, sentence_P, slot_P, pairs_RJ)))
        labels = None if attributes_PA is None else attributes_PA[first].astype(np.float32)
        targets = _tensor(choices_SK), _tensor(target_S), _tensor(labels)
        return MAttNetBatch(self._candidates(keys, bank), sentences, pairs, *targets)

    def _sentences(self, numbers: np.ndarray) -> tuple[Sentences, np.ndarray]:
        distinct, sentence_P = np.unique(numbers, return_inverse=True)
        token_indices_ST = self.table.tokens.places(distinct)
        is_token_ST = token_indices_ST >= 0
        lengths_S, width = is_token_ST.sum(axis=1), is_token_ST.shape[1]
        row_S, first_column_S = pack_sequences(lengths_S)
        columns_ST = first_column_S[:, None] + np.arange(width) * is_token_ST
        packed_BL = np.full((row_S.max() + 1, width), -1)
        packed_BL[row_S.repeat(lengths_S), columns_ST[is_token_ST]] = token_indices_ST[is_token_ST]
        is_separator_BL = packed_BL < 0
        packed_BL[is_separator_BL] = token_indices_ST[0, 0]  # any token of this batch: it has no effect
        if self.vectors:
            words_BL = self.vectors.take(packed_BL.ravel()).unflatten(0, packed_BL.shape)
        else:
            words_BL = torch.from_numpy(self.table.tokens.number[packed_BL])
        end_columns_S2 = np.column_stack([first_column_S + lengths_S - 1, first_column_S])
        arrays = is_separator_BL, row_S.reshape(-1, 1), columns_ST, ~is_token_ST, end_columns_S2
        return Sentences(words_BL, *map(torch.from_numpy, arrays)), sentence_P

    def _candidates(self, keys: np.ndarray, bank: FeatureBank) -> Candidates:
        table, (candidate, view) = self.questions.candidates, np.divmod(keys, _VIEWS)
        around = self._geometry.take(candidate, view & MIRRORED)
        has_edge = around.nearby >= 0
        owner = np.nonzero(has_edge)[0]
        ends = np.column_stack([keys[owner], around.nearby[has_edge] * _VIEWS + view[owner]])
        context_keys, context_ends = np.unique(ends, return_inverse=True)
        context, context_view = np.divmod(context_keys, _VIEWS)
        arrays = {
            "category_R": table.category[candidate] * (view & UNNAMED == 0),
            "box_R5": around.place,
            "offsets_RN5": around.alike_offsets,
            "ordinals_R": around.ordinals,
            "context_category_X": table.category[context] * (context_view & UNNAMED == 0),
            "edge_ends_E2": context_ends.reshape(-1, 2),
            "edge_offsets_E5": around.nearby_offsets[has_edge],
            "edge_overlap_E3": around.nearby_overlaps[has_edge],
            "edges_RN": np.where(has_edge, np.cumsum(has_edge).reshape(has_edge.shape) - 1, -1),
        }
        if self.taps:
            grids = [self._grid(tap, table.region[candidate], bank) for tap in self.taps]
            context_XC = bank.take(self.taps[-1] + MEAN_SUFFIX, table.region[context])
        else:  # without pixels, a one-hot category stands for what a region looks like
            own, context_XC = (
                _one_hot(table.category[rows], self.network.channels[0]) for rows in (candidate, context)
            )
            grids = [own[:, None]]
        return Candidates(grids, context_XC=context_XC, **{k: torch.from_numpy(v) for k, v in arrays.items()})

    def _grid(self, tap: str, regions: np.ndarray, bank: FeatureBank) -> Tensor:
        """[R, cells, C]. A coarser grid is stretched to the model's; a vector stays one cell."""
        if self.grid == (1, 1):
            return bank.take(tap + MEAN_SUFFIX, regions)[:, None]
        values = bank.take(tap, regions, max(self.grid))
        if values.shape[1:3] not in (self.grid, (1, 1)):
            values = functional.adaptive_avg_pool2d(values.permute(0, 3, 1, 2).float(), self.grid).permute(0, 2, 3, 1)
        return values.flatten(1, 2)


def pack_sequences(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each sequence's row and first column, in rows of the longest length, with a separator between sequences.

    A row starts with the longest remaining sequence, and is filled with the shortest ones.
    """
    remaining, length_list = deque(np.argsort(lengths, kind="stable").tolist()), lengths.tolist()
    rows, columns, width, row = [0] * len(lengths), [0] * len(lengths), max(length_list), 0
    while remaining:
        index = remaining.pop()
        rows[index], column = row, length_list[index] + 1
        while remaining and column + length_list[remaining[0]] <= width:
            index = remaining.popleft()
            rows[index], columns[index] = row, column
            column += length_list[index] + 1
        row += 1
    return np.array(rows), np.array(columns)


def _tensor(values: np.ndarray | None) -> Tensor:
    return torch.zeros(0) if values is None else torch.from_numpy(values)


def _one_hot(category: np.ndarray, width: int) -> Tensor:
    return torch.from_numpy((category[:, None] == np.arange(width)).astype(np.float16))
