"""The relationship protocols: on cases worked out by hand, and against a plain reading of their evaluators."""

import functools
import re
import tracemalloc

import numpy as np
import pytest
from plain_recall import at, plain_hits, plain_recall, random_set, relation_set

from roicache.pipelines.relations.scoring import baselines
from roicache.pipelines.relations.scoring import scorer as scorer_module
from roicache.pipelines.relations.scoring.recall import Triplets, ordered_pairs, pairs_of
from roicache.pipelines.relations.scoring.scorer import Benchmark, SplitScorer
from roicache.pipelines.results.metrics import format_results
from roicache.runtime.errors import InputError


@pytest.fixture(autouse=True)
def _short_geometry_fit(monkeypatch):
    monkeypatch.setattr(baselines, "_GEOMETRY_STEPS", 1)


def all_pairs(dataset, first_image=0, **given):
    rows = np.flatnonzero(dataset.objects.image >= first_image)
    return pairs_of(dataset.objects, ordered_pairs(rows, dataset.objects.image[rows]), **given)


def values(scorer, baseline=None):
    return {(r["setting"], r["metric"]): r["value"] for r in scorer.rows() if r.get("baseline") == baseline}


def scorer_of(dataset, **options):
    return SplitScorer(Benchmark(dataset), "test", **{"baselines": False, **options})


@pytest.mark.parametrize(("seed", "boxes", "predicates"), [(0, 3, 1), (1, 5, 3), (2, 12, 4), (3, 4, 12), (4, 3, 75)])
def test_every_row_equals_a_plain_reading_of_its_protocol(seed, boxes, predicates):
    random = np.random.default_rng(seed)
    dataset = random_set(random, boxes=boxes, predicates=predicates)
    scorer, count = scorer_of(dataset), len(dataset.objects)
    guessed = {"category": random.integers(2, size=count), "score": random.integers(1, 4, count) / 4}
    moved = dataset.replace(
        objects=dataset.objects.replace(box=dataset.objects.box + random.integers(3, size=(count, 4)))
    )
    asked = {
        "annotated": scorer.truth,
        "predcls": all_pairs(dataset, 1),
        "sgcls": all_pairs(dataset, 1, **guessed),
        "detected": all_pairs(moved, 1, **guessed),
    }
    scores = {}
    for task, pairs in asked.items():
        chances, related = random.integers(9, size=(len(pairs), predicates)) / 8, random.integers(1, 4, len(pairs)) / 4
        scores[task] = chances * (pairs.score * (1 if task == "annotated" else related))[:, None]
        for part in (pairs.image > 2, pairs.image <= 2):
            scorer.add(task, pairs.take(part), chances[part], related[part])

    truth, seen = scorer.truth, Benchmark(dataset).triplets
    unseen = [labels not in seen.labels[seen.image == 0].tolist() for labels in truth.labels.tolist()]
    hits_of = functools.cache(lambda task, *rule: plain_hits(truth, asked[task], scores[task], *rule))
    found = values(scorer)
    assert {"annotated", "predcls", "sgcls", "sgdet", "detected", "phrase"} <= {setting for setting, _ in found}
    for (setting, metric), value in found.items():
        kind, cutoff, rest = re.fullmatch(r"(\w+)@(\d+)(.*)", metric).groups()
        task = {"zero-shot": "annotated", "phrase": "detected", "sgdet": "detected"}.get(setting, setting)
        k = int(m[1]) if (m := re.search(r"k=(\d+)", rest)) else 99 if re.search("no graph|predicates", rest) else 1
        by_image = setting in ("predcls", "sgcls", "sgdet")
        hits = hits_of(task, k, int(cutoff), not by_image, setting == "phrase")
        if kind == "mR":
            each = [plain_recall(hits, truth.image, truth.labels[:, 1] == p, by_image) for p in range(predicates)]
            expected = np.mean([recall or 0 for recall in each if by_image or recall is not None])
        else:
            counted = unseen if kind == "zR" or setting == "zero-shot" else [True] * len(truth)
            expected = plain_recall(hits, truth.image, counted, by_image)
        assert value == pytest.approx(expected), (setting, metric)


def test_where_the_two_evaluators_disagree_by_hand():
    """Image 0 has one row twice and another predicate on the same pair; image 1 has one row."""
    objects = [(image, kind, at(50 * kind)) for image in (0, 1) for kind in (0, 1)]
    dataset = relation_set(objects, [(0, 0, 1), (0, 0, 1), (0, 1, 1), (2, 1, 3)])
    scorer, pairs = scorer_of(dataset), all_pairs(dataset)
    scorer.add("detected", pairs, np.tile([0.6, 0.3, 0.1], (len(pairs), 1)))
    found = values(scorer)
    assert found["detected", "R@50 (all pairs)"] == 25  # one triplet claims one row, of four in all
    assert found["sgdet", "R@50"] == pytest.approx(100 * (2 / 3 + 0) / 2)  # both rows; the mean of two images
    assert found["sgdet", "mR@50"] == pytest.approx(100 / 3)  # predicate 2 never occurs, and counts as 0
    assert found["detected", "R@50 (all pairs, k=10)"] == 75
    assert found["sgdet", "R@50 (no graph constraint)"] == 100


def test_phrase_detection_matches_only_the_union_box():
    dataset = relation_set([(0, 0, at(0)), (0, 1, at(20))], [(0, 0, 1)])
    swapped = Triplets(image=[0], labels=[[0, 0, 1]], subject_box=[at(20)], object_box=[at(0)])
    (scorer := scorer_of(dataset)).add("detected", swapped, np.array([[1.0, 0, 0]]))
    assert (values(scorer)["phrase", "R@50"], values(scorer)["detected", "R@50 (all pairs)"]) == (100, 0)


def test_the_chance_of_any_relation_decides_which_pairs_make_the_cut():
    dataset = relation_set([(0, 0, at(20 * x)) for x in range(8)], [(7, 0, 6)])  # the last of 56 pairs
    pairs, chances = all_pairs(dataset), np.tile([0.8, 0.1, 0.1], (56, 1))
    for related, rank in ((None, 56), (np.arange(56) / 56, 1)):
        (scorer := scorer_of(dataset)).add("predcls", pairs, chances, related)
        assert scorer.ranks("predcls").tolist() == [rank]
        assert [values(scorer)["predcls", f"R@{k}"] for k in (50, 100)] == [100 * (rank == 1), 100]


def test_the_frequency_baseline_by_hand():
    """Training has three boxes of class 0 and one of class 1: three pairs from 0 to 1, two of them related."""
    objects = [(0, 0, at(0)), (0, 0, at(20)), (0, 0, at(40)), (0, 1, at(60)), (1, 0, at(0)), (1, 1, at(20))]
    benchmark = Benchmark(dataset := relation_set(objects, [(0, 2, 3), (1, 2, 3), (1, 0, 3), (4, 2, 5)], train=[0]))
    scores = benchmark.baselines["frequency"](all_pairs(dataset, 1))
    assert scores.tolist() == [[1 / 7, -np.inf, 2 / 7], [-np.inf] * 3]  # 3 rows + 3 pairs + 1
    assert benchmark.baselines["class-pair counts"](all_pairs(dataset, 1)).tolist() == [[1 / 3, 0, 2 / 3]] * 2


def test_a_limit_and_undetected_images_change_only_what_is_scored():
    dataset = random_set(np.random.default_rng(0))
    whole, part = (
        scorer_of(dataset, baselines=True, **options)
        for options in ({}, {"images": np.array([1, 2, 3]), "detected": np.array([2])})
    )
    for scorer in (whole, part):
        scorer.add("annotated", scorer.truth, np.ones((len(scorer.truth), 3)))
        on = scorer.truth.take(scorer.truth.image == 2)
        scorer.add("moved", on, np.ones((len(on), 3)))
    assert [line["zero_shot"] for line in part.predictions()] == [
        line["zero_shot"] for line in whole.predictions() if line["image_id"] in ("1.jpg", "2.jpg", "3.jpg")
    ]
    assert values(part)["detected", "ceiling"] == 100 > values(whole)["detected", "ceiling"]
    text = format_results(part.rows())
    assert "only 3 of its 5 images" in text and "the 1 of 3 images detected on" in text and not whole.is_partial


@pytest.mark.parametrize(("name", "first"), [("vg150", "predcls"), ("vrd", "annotated"), ("vg", "annotated")])
def test_the_table_is_short_and_starts_with_the_usual_protocol(name, first):
    scorer = scorer_of(dataset := random_set(np.random.default_rng(0), name=name), baselines=True)
    for task in ("annotated", "predcls", "sgcls", "moved", "detected"):
        pairs = scorer.truth if task in ("annotated", "moved") else all_pairs(dataset, 1)
        scorer.add(task, pairs, np.ones((len(pairs), 3)))
    rows = scorer.rows()
    text = format_results(rows)
    assert rows[0]["setting"] == first and sum(line.startswith(f"{name} ") for line in text.splitlines()) <= 16
    assert ("no benchmark; vg150 and vg-vtranse are" in text) == (name == "vg")
    ours = {(row["setting"], row["metric"]): row["protocol"] for row in rows if "baseline" not in row}
    assert all(row["protocol"] == ours[row["setting"], row["metric"]] for row in rows)
    assert ours["phrase", "R@50 (k=70)"] == "VRD phrase detection, k=70"


def test_memory_does_not_grow_with_rows_times_predicates():
    scorer = scorer_of(dataset := random_set(np.random.default_rng(0), 500, predicates=5000), baselines=True)
    assert scorer.benchmark.baselines  # fitted before the measurement
    tracemalloc.start()
    for images in scorer.chunks("Scoring", np.bincount(scorer.truth.image, minlength=len(dataset.images))):
        pairs = scorer.truth.take(np.isin(scorer.truth.image, images))
        scorer.add("annotated", pairs, np.ones((len(pairs), 5000), np.float32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(scorer.truth) * 5000 * 4  # less than one float32 table; baselines' tables are twice that


def test_baselines_score_the_same_when_an_images_pairs_are_too_many_for_one_table(monkeypatch):
    dataset, found = random_set(np.random.default_rng(0), boxes=14), []
    for most in (10_000, 50):
        monkeypatch.setattr(scorer_module, "_MAX_PAIRS_PER_CHUNK", most)
        pairs = all_pairs(dataset, 1)
        (scorer := scorer_of(dataset, baselines=True)).add("detected", pairs, np.ones((len(pairs), 3)))
        found.append([values(scorer, name) for name in ("majority", "class-pair counts", "frequency")])
    assert found[0] == found[1] and all(0 < each["sgdet", "R@100"] < 100 for each in found[0])


def test_scores_that_are_no_numbers_are_refused():
    scorer = scorer_of(random_set(np.random.default_rng(0)))
    with pytest.raises(InputError, match="NaN"):
        scorer.add("annotated", scorer.truth, np.full((len(scorer.truth), 3), np.nan))
