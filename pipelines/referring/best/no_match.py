"""The chance that nothing matches, from true sentences and from the same ones put to photos without their category."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from roicache.models.reasoner import Reasoning
from roicache.runtime.transfers import download

from ...training.bank import FeatureBank
from ...training.batching import in_batches
from .batches import BestBatch, BestLoader

BASE_RATE = 0.2  # the chance is calibrated for questions of which this share has no answer
_SENTENCES, _TRIES, _BATCH_CANDIDATES, _SHRINKAGE = 4000, 32, 2048, 1e-3


def true_and_false_evidence(
    fn: Callable[[BestBatch], Reasoning], loader: BestLoader, bank: FeatureBank
) -> tuple[np.ndarray, np.ndarray]:
    """Two [sentences, 3] arrays. Where all scenes have a category, as in a set with one, any other scene is false."""
    questions, table, random = loader.questions, loader.questions.candidates, np.random.default_rng(0)
    asked = np.sort(random.permutation(len(questions))[:_SENTENCES])
    own = questions.scene[asked]
    kind = table.category[questions.start[own] + questions.target[asked]]
    tried, kinds = random.integers(len(questions.size), size=(len(asked), _TRIES)), table.category.max() + 1
    is_other = (questions.image_id[tried] != questions.image_id[own, None]) & (
        loader.has_looks[tried] == loader.has_looks[own, None]
    )
    lacks = is_other & ~np.isin(tried * kinds + kind[:, None], table.scene * kinds + table.category)
    lacks = lacks if lacks.any() else is_other
    has_false = lacks.any(axis=1)
    sentence = np.r_[asked, asked[has_false]]
    scene = np.r_[own, tried[np.arange(len(asked)), lacks.argmax(axis=1)][has_false]]
    first, count = questions.start[scene], np.diff(questions.start)[scene]
    order = np.argsort(count, kind="stable")

    def load(span: slice) -> BestBatch:
        chosen = order[span]
        columns = np.arange(count[chosen].max())
        rows = np.where(columns < count[chosen, None], first[chosen, None] + columns, -1)
        return loader.assemble(sentence[chosen], rows, np.zeros(len(chosen), bool), bank)

    evidence = np.zeros((len(scene), 3), np.float32)
    for span, (found,) in in_batches(
        load, lambda batch: download(fn(batch).evidence_S3), count[order], _BATCH_CANDIDATES
    ):
        evidence[order[span]] = found
    return evidence[: len(asked)], evidence[len(asked) :]


def calibrate(true: np.ndarray, false: np.ndarray) -> torch.Tensor:
    """[4] weights and bias of a logistic regression for "no match"."""
    evidence = torch.from_numpy(np.concatenate([true, false]))
    is_false = (torch.arange(len(evidence)) >= len(true)).float()
    share = torch.where(is_false > 0, BASE_RATE / len(false), (1 - BASE_RATE) / len(true))
    weights = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = evidence @ weights[:3] + weights[3]
        total = functional.binary_cross_entropy_with_logits(logits, is_false, share, reduction="sum")
        (total := total + _SHRINKAGE * weights[:3].square().sum()).backward()
        return total

    optimizer.step(loss)
    return weights.detach()


def auroc(of_true: np.ndarray, of_false: np.ndarray) -> float:
    """The chance that a false sentence gets the higher value; ties count half."""
    ranked = np.sort(of_true)
    return float(
        (ranked.searchsorted(of_false, "left") + ranked.searchsorted(of_false, "right")).mean() / 2 / len(ranked)
    )
