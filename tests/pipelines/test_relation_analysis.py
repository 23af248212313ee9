"""STA's finer results."""

import numpy as np
import pytest

from roicache.pipelines.relations.analysis import overlap_ratio, predicate_type


def test_overlap_ratio_and_predicate_types():
    activation = np.array([[1.0, 6, 2, 100]])
    assert overlap_ratio(activation, np.array([[0, 0, 2, 1]]), np.array([[1, 0, 2.5, 1]])) == pytest.approx(6 / 8)
    assert [predicate_type(p, "vrd") for p in ("behind", "has", "taller than", "wear")] == [
        "spatial",
        "preposition",
        "comparative",
        "verb",
    ]
