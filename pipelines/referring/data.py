"""Referring expressions as a PyTorch dataset."""

import itertools
from functools import cached_property

from ..text.words import WordTokenizer, learn_vocabulary
from .batches import MAX_TOKENS, ReferringBatch, ReferringLoader, ReferringPadding, SentenceTable, referring_loss
from .questions import Questions
from .task import GroundingTask

__all__ = ["ReferringBatch", "ReferringData", "referring_loss"]
_MIN_COUNT = 2  # so that the unknown word is trained too


class ReferringData(GroundingTask[ReferringBatch]):
    """One item is a sentence; `collate` gives it its image's candidates.

    `dataset` names sets of the cache, with commas. `extra` lists other caches, each with its sets' names, whose
    training sentences are added. With several sets, no image that any of them evaluates on is trained on.
    `categories` are those of a trained model; by default they are the sets' own.
    """

    padding = ReferringPadding()

    @cached_property
    def sentences(self) -> list[str]:
        """The distinct sentences of all splits, so that a model can embed them once."""
        own = [dataset.expressions.text for dataset in self.sets]
        extra = [split.sentences.text for number, split in self._training_splits if number] if self._extra else []
        return list(dict.fromkeys(itertools.chain(*own, *extra)))

    @cached_property
    def vocabulary(self) -> list[str]:
        """Padding, the unknown word, and the words of the training sentences: the same for every split."""
        texts = [split.sentences.text for _, split in self._training_splits] if self._can_train else []
        return learn_vocabulary(itertools.chain(*texts), self.categories, _MIN_COUNT)

    def loader(self, questions: Questions) -> ReferringLoader:
        return ReferringLoader(questions, self._table, self.taps, self._others)

    @cached_property
    def _table(self) -> SentenceTable:
        return SentenceTable(self.sentences, WordTokenizer(self.vocabulary, MAX_TOKENS))
