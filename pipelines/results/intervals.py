"""A 95% interval for the difference between two models that were scored on the same images."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from .tallies import Tally

_Z = 1.96
_DRAWS, _MAX_WEIGHTS = (1000, 10_000), 20_000_000


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t."""
    return {1: 12.706, 2: 4.303, 3: 3.182}.get(freedom) or _Z + 2.373 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3


class Bootstrap:
    """Draws images with replacement, the same ones for both models. The draws are seeded, so a table repeats."""

    def __init__(self) -> None:
        self._weights = np.zeros((0, 0), np.float32)

    def _drawn(self, images: int) -> np.ndarray:
        """[draws, images] how often each image is in each draw. The last size is kept: metrics share theirs."""
        if self._weights.shape[1] != images:
            random = np.random.default_rng(0)
            self._weights = np.zeros((np.clip(_MAX_WEIGHTS // images, *_DRAWS), images), np.float32)
            for row in self._weights:
                row[:] = np.bincount(random.integers(images, size=images), minlength=images)
        return self._weights

    def interval(self, ours: Tally, theirs: Tally, groups: int = 1) -> tuple[float, float] | None:
        """How far below and above `ours` less `theirs` the interval reaches, in points; None for a single image.

        Both hold the same items. Their metric is the sum of the groups' shares over `groups`.
        """
        images, image = np.unique(ours.image, return_inverse=True)
        if (count := len(images)) < 2:
            return None
        if groups == 1:
            columns = [np.bincount(image, values) for each in (ours, theirs) for values in (each.hits, each.totals)]
            sums = self._drawn(count) @ np.column_stack(columns).astype(np.float32)
            shares = sums[:, ::2] / np.maximum(sums[:, 1::2], 1e-12)
            shifts = shares[:, 0] - shares[:, 1] - (ours.sum_of_shares() - theirs.sum_of_shares())
        else:
            influence = _influence(ours.replace(hits=ours.hits - theirs.hits), image)
            shifts = self._drawn(count) @ (influence / groups).astype(np.float32)
        low, high = np.quantile(shifts, (0.025, 0.975)).round(6)
        # Plain percentiles are too narrow for few images, as an interval from z is against one from t.
        widening = 100 * _student(count - 1) / _Z * math.sqrt(count / (count - 1))
        # Draws cannot show a disagreement that did not occur. So, as Agresti and Min do, one more item disagrees.
        unseen = 100 * _Z / len(ours)
        return math.hypot(widening * min(low, 0), unseen), math.hypot(widening * max(high, 0), unseen)


def _influence(difference: Tally, image: np.ndarray) -> np.ndarray:
    """How much each image moves the sum of the groups' shares, centred.

    A draw can lose a rare predicate altogether, and mean recall would then be another metric. So draws add these up.
    """
    width = difference.group.max() + 1
    cells, cell = np.unique(image * width + difference.group, return_inverse=True)
    hits, totals, group = np.bincount(cell, difference.hits), np.bincount(cell, difference.totals), cells % width
    all_totals = np.bincount(group, totals)[group]
    share, is_alone = np.bincount(group, hits)[group] / all_totals, np.bincount(group)[group] == 1
    moves = np.where(is_alone, share, (hits - share * totals) / np.where(is_alone, 1, all_totals - totals))
    influence = np.bincount(cells // width, moves)
    return influence - influence.mean()


def seed_margin(*groups: Sequence[float]) -> float:
    """Half of Welch's interval for a difference of means over seeds. A group of one seed adds nothing."""
    parts = [(statistics.variance(values) / len(values), len(values) - 1) for values in groups if len(values) > 1]
    if (variance := sum(part for part, _ in parts)) < 1e-18:
        return 0.0
    freedom = variance**2 / sum(part**2 / count for part, count in parts)
    return _student(max(round(freedom), 1)) * math.sqrt(variance)
