"""The reasoner's tensors. Words, sentence vectors and each scene's order by size are worked out once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema import boxes
from roicache.cache_schema.recipe import MEAN_SUFFIX
from roicache.models.reasoner import Scenes
from roicache.runtime.transfers import upload

from ...text.encoder import WordVectors
from ...text.words import Tokens
from ...training.bank import FeatureBank
from ...training.padding import Padding, Sizes
from .. import zero_shot
from ..batches import Pieces, SentenceTable
from ..questions import NO_TARGET, Questions
from ..text import LINKS, mirrored
from .predicates import PredicateScores

CONTEXT = 16  # of a crowd, only this many of the largest are related to and counted among
_SIDES, _ARTICLES = ("left", "right", "top", "bottom", "front", "back", "side"), ("a", "an", "the")
_WRONG_LABELS, _HIDDEN_LABELS, _JITTER = 0.05, 0.2, 0.04


class BestBatch(NamedTuple):
    scenes: Scenes
    target_S: Tensor
    categories_SN: Tensor
    pixel_boxes_SN4: Tensor
    text: Sequence[str] = ()


class ReasonerPadding(Padding[BestBatch]):
    """For training batches, where all N candidates are context."""

    dimensions: ClassVar = {
        **dict.fromkeys(("lengths_S", "has_looks_S", "target_S"), "S"),
        **dict.fromkeys(("word_ST", "segment_ST"), "ST"),
        **dict.fromkeys(("boxes_SN4", "mask_SN", "context_SM", "labels_SN", "similarity_SN", "prior_SN2"), "SN"),
        **dict.fromkeys(("categories_SN", "pixel_boxes_SN4"), "SN"),
        "words_WC": "W",
        "looks_LNC": "LN",
        "seen_L": "L",
        "predicates_SNMK": "SNM",
    }

    def measure(self, batch: BestBatch) -> dict[str, int]:
        """The padding of `seen_L` needs a padding sentence to point at."""
        return super().measure(batch) | {"S": len(batch.target_S) + 1}

    def get_fill_values(self, sizes: Sizes) -> Mapping[str, float]:
        return {"target_S": NO_TARGET, "seen_L": sizes["S"] - 1, "context_SM": sizes["N"] - 1}


@dataclass(frozen=True)
class Reading:
    """What is known of some sentences before any batch."""

    table: SentenceTable
    words: WordVectors
    directions: np.ndarray  # [sentences, 4]
    links: np.ndarray  # for each token, how many links all sentences have had up to it


def count_links(tokens: Tokens, numbers: Mapping[str, int]) -> np.ndarray:
    """A link is a run of English words such as "that is to the left of". In other languages a sentence has none."""

    def is_one_of(names: Iterable[str]) -> np.ndarray:
        return np.isin(tokens.number, [numbers[name] for name in names if name in numbers])

    is_link = is_one_of(LINKS) | (is_one_of(_SIDES) & np.roll(is_one_of(["of"]), -1))
    counted, begins = np.flatnonzero(~is_one_of(_ARTICLES)), np.zeros(len(is_link), int)
    begins[counted[1:]] = is_link[counted[1:]] & ~(is_link | is_one_of(["[CLS]"]))[counted[:-1]]
    return np.cumsum(begins)


class BestLoader:
    max_candidates: int | None = None

    def __init__(
        self,
        questions: Questions,
        reading: Reading,
        taps: Sequence[str],
        has_looks: np.ndarray,
        sentence_vectors: np.ndarray | None,
        reads_labels: bool,
        predicates: PredicateScores | None,
    ) -> None:
        """`has_looks` is by scene. `sentence_vectors` are those of the sentences on such scenes, like the first tap."""
        self.questions, self.reading, self.taps, self.has_looks = questions, reading, taps, has_looks
        self.reads_labels, self.predicates, self._vectors = reads_labels, predicates, sentence_vectors
        self._vector_row = (np.cumsum(has_looks[questions.scene]) - 1).clip(min=0)
        self._sentence = reading.table.numbers(questions.text)
        self._mirrored: np.ndarray | None = None
        self._by_size = np.lexsort((-boxes.areas(questions.candidates.box), questions.candidates.scene))
        self._size_rank = np.argsort(self._by_size)
        self._noise = questions.candidates.category

    def values(self, bank: FeatureBank) -> tuple[int, int]:
        return 0, 256 * CONTEXT + 4 * sum(bank.take(tap + MEAN_SUFFIX, [-1]).numel() for tap in self.taps)

    def batch(self, pieces: Pieces, bank: FeatureBank) -> BestBatch:
        columns = np.arange(pieces.length.max())
        rows = np.where(columns < pieces.length[:, None], pieces.first[:, None] + columns, -1)
        batch = self.assemble(pieces.question, rows, np.zeros(len(rows), bool), bank)
        return batch._replace(text=self.questions.text[pieces.question].tolist())

    def draw(self, asked: np.ndarray, bank: FeatureBank, mirror: bool, random: np.random.Generator) -> BestBatch:
        """For training: each scene's largest candidates and the target, half of the scenes mirrored."""
        questions = self.questions
        first, count = questions.start[questions.scene[asked]], questions.count[asked]
        columns = np.arange(min(count.max(), CONTEXT))
        rows = np.where(columns < count[:, None], self._by_size.take(first[:, None] + columns, mode="clip"), -1)
        target = first + questions.target[asked]
        rows[:, -1] = np.where((rows == target[:, None]).any(axis=1), rows[:, -1], target)
        if mirror and self._mirrored is None:
            self._mirrored = self.reading.table.numbers([mirrored(text) for text in questions.text])
        return self.assemble(asked, rows, mirror & (random.random(len(asked)) < 0.5), bank, random)

    def assemble(
        self,
        asked: np.ndarray,
        rows: np.ndarray,
        mirror: np.ndarray,
        bank: FeatureBank,
        random: np.random.Generator | None = None,
    ) -> BestBatch:
        """Sentences `asked`, each with [S, N] `rows` of the candidates of any one scene; -1 is padding."""
        questions, table, mask = self.questions, self.questions.candidates, rows >= 0
        scene = table.scene[rows[:, 0]]
        has_looks, pixels = self.has_looks[scene], table.box[rows] * mask[..., None]
        box = pixels / np.tile(questions.size[scene], 2)[:, None].astype(np.float32)
        if random is not None:  # or the model learns the training scenes by their exact boxes
            box += _JITTER * random.standard_normal(box.shape, np.float32) * np.tile(boxes.sizes(box), 2)
        box[mirror, :, ::2] = 1 - box[mirror, :, 2::-2]
        sentence = (
            self._sentence[asked]
            if self._mirrored is None
            else np.where(mirror, self._mirrored[asked], self._sentence[asked])
        )
        places = self.reading.table.tokens.places(sentence)
        target = questions.start[questions.scene[asked]] + questions.target[asked]
        categories = table.category[rows] * mask
        context = np.argsort(np.where(mask, self._size_rank[rows], len(table)), axis=1)[:, :CONTEXT]
        predicates = np.zeros((*rows.shape, 0, 0), np.float16)
        if self.predicates:
            predicates = self.predicates.take(rows, bank) * ~mirror[:, None, None, None]
        seen, is_word = np.flatnonzero(has_looks), places >= 0
        arrays = {
            "word": (np.cumsum(is_word) - 1).reshape(is_word.shape),
            "segment": (self.reading.links[places] - self.reading.links[places[:, :1]]) * is_word,
            "lengths": is_word.sum(axis=1),
            "box": box,
            "mask": mask,
            "context": context,
            "seen": seen,
            "has_looks": has_looks.astype(np.float32),
            "labels": self._labels(categories, has_looks, random),
            "directions": self.reading.directions[sentence],
            "vectors": np.zeros(0) if self._vectors is None else self._vectors[self._vector_row[asked[seen]]],
            "predicates": predicates[:, :, : context.shape[1]],
            "target": (rows == target[:, None]).argmax(axis=1),
            "categories": categories,
            "pixels": pixels,
        }
        sent = upload({name: torch.from_numpy(array) for name, array in arrays.items()}, bank.device)
        regions = np.where(mask, table.region[rows], -1)[seen]
        looks = [functional.normalize(bank.take(tap + MEAN_SUFFIX, regions).float(), dim=2) for tap in self.taps]
        similarity = sent["box"].new_zeros(mask.shape)
        if self._vectors is not None:
            similarity.index_copy_(0, sent["seen"], zero_shot.similarity(looks[0], sent["vectors"]))
        scenes = Scenes(
            words_WC=self.reading.words.take(places[is_word]),
            word_ST=sent["word"],
            segment_ST=sent["segment"],
            lengths_S=sent["lengths"],
            boxes_SN4=sent["box"],
            mask_SN=sent["mask"],
            context_SM=sent["context"],
            looks_LNC=torch.cat(looks or [sent["box"][:0]], dim=2),
            seen_L=sent["seen"],
            has_looks_S=sent["has_looks"],
            labels_SN=sent["labels"],
            similarity_SN=zero_shot.SIMILARITY * similarity,
            prior_SN2=torch.stack(zero_shot.place_and_size(sent["box"], sent["directions"]), dim=2),
            predicates_SNMK=sent["predicates"],
        )
        return BestBatch(scenes, sent["target"], sent["categories"], sent["pixels"])

    def _labels(self, categories: np.ndarray, has_looks: np.ndarray, random: np.random.Generator | None) -> np.ndarray:
        """Those that the model is shown. Without pixels it has nothing else to go by."""
        is_shown = ~has_looks | self.reads_labels
        if random is not None and self.taps:
            # Guessed labels are sometimes wrong, and a user's boxes may have none.
            is_shown &= ~has_looks | (random.random(len(categories)) >= _HIDDEN_LABELS)
            is_wrong = random.random(categories.shape) < _WRONG_LABELS
            categories = np.where(is_wrong, random.choice(self._noise, categories.shape), categories)
        return categories * is_shown[:, None]
