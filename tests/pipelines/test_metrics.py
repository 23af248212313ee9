"""Rows of metrics.json: their intervals, their protocols and their provenance."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roicache.cache_schema import Recipe
from roicache.pipelines.results.metrics import format_results, located, rate, read_rows
from roicache.pipelines.results.provenance import provenance
from roicache.runtime.errors import InputError


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=60))
def test_an_interval_holds_its_value_and_repeats_do_not_narrow_it(items):
    hits, image = np.array(items).T
    row = rate("accuracy", hits, image)
    assert 0 <= row["low"] <= row["value"] + 1e-9 and row["value"] - 1e-9 <= row["high"] <= 100
    assert (row["hits"], row["total"]) == (hits.sum(), len(hits))
    alone = np.arange(len(hits))
    assert rate("accuracy", hits.repeat(9), alone.repeat(9)) == pytest.approx(
        {**rate("accuracy", hits, alone), "hits": 9 * hits.sum(), "total": 9 * len(hits)}
    )


def test_wilsons_interval_by_hand():
    row = rate("accuracy", np.arange(100) < 50, np.arange(100))
    assert (row["low"], row["high"]) == pytest.approx((40.38, 59.62), abs=0.01)


def test_stored_rows_get_their_protocol_and_malformed_ones_are_refused(tmp_path):
    row = {"dataset": "vrd", "split": "test", "setting": "detected", "value": 50.0, "hits": 1, "total": 2}
    row["trained_on"] = "leak-free"
    (path := tmp_path / "metrics.json").write_text(
        json.dumps([row | {"metric": metric} for metric in ("R@50", "ceiling", "R@50 (all pairs)")])
    )
    assert [row["protocol"] for row in read_rows(path)] == ["moved pairs"] * 2 + ["VRD relationship detection, k=1"]
    assert read_rows(path)[0]["trained_on"] == "unknown"  # such a row does not say where its boxes are from
    path.write_text(json.dumps([row | {"metric": "R@50", "value": "high"}]))
    with pytest.raises(InputError, match=r"metrics\.json.*value"):
        read_rows(path)


@pytest.mark.parametrize(
    ("taps", "boxes", "expected", "said"),
    [
        (["c4_mean"], None, "leak-free", "leak-free"),
        (["c4"], {"detections_file": "theirs.json"}, "unknown", "theirs.json"),
        (["c4"], {"detector": "detr", "trained_on": "COCO"}, "COCO", "detr"),
        (["c4"], {}, "unknown", "elsewhere"),
        (["c4", "web"], None, "unknown", "Web images."),
        ([], None, "leak-free", "no features of the pixels"),
        ([], {"detections_file": "theirs.json"}, "unknown", "theirs.json"),
    ],
)
def test_provenance_covers_the_taps_in_use_and_the_boxes(taps, boxes, expected, said):
    recipes = {
        "c4": Recipe(taps={"c4": (1, 1, 1)}, trained_on="leak-free"),
        "web": Recipe(taps={"web": (1, 1, 1)}, source={"trained_on_note": "Web images."}),
    }
    detections = None if boxes is None else SimpleNamespace(notes=boxes)
    origin = provenance(SimpleNamespace(recipes=recipes), taps, "refcoco", detections)
    rows = located([rate("accuracy", np.ones(2), np.arange(2))], "refcoco", "val", origin)
    assert rows[0]["trained_on"] == expected and said in format_results(rows)
