"""What every trained grounder can do: score candidates for sentences, from a cache or from one photo."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from roicache.cache_schema.annotations import AnnotationSet
from roicache.runtime.device import choose_device, computing_on

from ..results.predictions import Explanation
from ..text.words import UNKNOWN, WordTokenizer
from ..training.bank import FeatureBank, Features
from ..training.fitting import inference
from ..training.run import Run
from .answering import Answers, Explained, answer
from .batches import MAX_TOKENS, Loader, ReferringLoader, SentenceTable
from .questions import Questions, pose

Batch = TypeVar("Batch")
Reader = Callable[[Questions], Loader[Batch]]


@dataclass(frozen=True)
class Answer:
    """The best candidate for one sentence."""

    candidate: int
    scores: np.ndarray  # of all candidates
    reasons: Explanation

    def explanation(self) -> Explanation:
        return self.reasons


class Grounder(ABC, Generic[Batch]):
    taps: list[str]
    categories: list[str]
    device: torch.device
    precision: str = "auto"
    vocabulary: Sequence[str] = ("[PAD]", UNKNOWN)  # of a batch's `tokens`

    @abstractmethod
    def scores(self, batch: Batch) -> Tensor | Explained:
        """[S, N]."""

    def prepare(self, sentences: list[str]) -> None:
        """Called before any batch whose `sentence` counts in this list: the place to embed them."""

    def reader(self, sentences: list[str]) -> Reader[Batch]:
        """What makes batches of any questions that have only these sentences."""
        self.prepare(sentences)
        table = SentenceTable(sentences, WordTokenizer(self.vocabulary, MAX_TOKENS))
        return lambda questions: ReferringLoader(questions, table, self.taps)  # type: ignore[return-value]

    def answer_all(self, loader: Loader[Batch], features: Features, explain: bool = False) -> Answers:
        fn = inference(self.scores, self.device, self.precision)
        return answer(fn, loader, FeatureBank(features, self.device), explain)

    def ask(
        self, features: Features, annotations: AnnotationSet, rows: np.ndarray, sentences: Sequence[str]
    ) -> list[Answer]:
        """For each sentence, the best of these objects of one image. `features` holds their regions."""
        text = np.array(sentences, object)
        questions = pose(annotations, [np.asarray(rows)], np.zeros(len(text), int), text, self.categories)
        if not len(questions):
            return []
        with computing_on(self.device):
            found = self.answer_all(self.reader(list(dict.fromkeys(sentences)))(questions), features, explain=True)
        each = zip(found.chosen.tolist(), found.scores.reshape(len(text), -1), found.explanations)
        return [Answer(*parts) for parts in each]


def load_grounder(
    folder: str | os.PathLike[str], device: str | torch.device = "auto", precision: str = "auto"
) -> Grounder:
    """The model of a finished run of `train-mattnet`, whatever its preset."""
    (run := Run(folder)).require_finished("expressions")
    if run.record.settings.get("preset") == "best":
        from .best import load_best

        return load_best(run, choose_device(device), precision)
    from .mattnet import MAttNetGrounder

    return MAttNetGrounder.load(run, choose_device(device), precision)
