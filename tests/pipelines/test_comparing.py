"""`compare`."""

import csv
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
from plain_recall import random_set
from scored_runs import grounding_run

from roicache.pipelines.relations.scoring.recall import ordered_pairs, pairs_of
from roicache.pipelines.relations.scoring.scorer import Benchmark, SplitScorer
from roicache.pipelines.results import intervals
from roicache.pipelines.results.comparing import compare
from roicache.pipelines.results.scored import Key, ScoredRun
from roicache.pipelines.results.tallies import Annotated, recall_tally
from roicache.pipelines.training.record import Evaluation
from roicache.pipelines.training.run import Run


def test_a_difference_and_its_examples_by_hand():
    first = grounding_run("a", [1, 1, 1, 0, 0, 0, 0, 0])
    comparison = compare(first, grounding_run("b", [0, 1, 1, 1, 1, 1, 0, 0], order=slice(None, None, -1)))
    base, other = comparison.results
    assert (base["value"], other["value"], other["difference"]) == (37.5, 62.5, 25) and "difference" not in base
    assert (other["only_this"], other["only_first"]) == (3, 1) and other["low"] < 0 < 25 < other["high"]
    assert [(example["right"], example["text"]) for example in comparison.examples] == [
        *(("b", f"thing {number}") for number in (3, 4, 5)),
        ("a", "thing 0"),
    ]
    same = compare(first, first).results[1]
    assert (same["difference"], same["low"], same["high"]) == (0, 0, 0)


def test_an_interval_holds_only_possible_differences():
    result = compare(grounding_run("a", [1, 1, 1, 0]), grounding_run("b", [0, 0, 0, 0])).results[1]
    assert result["difference"] == -75 and result["low"] == -100 < result["high"] <= 100


def test_pairing_finds_a_difference_that_the_two_intervals_hide():
    correct = np.arange(400) % 4 < 2
    runs = grounding_run("a", correct), grounding_run("b", correct | (np.arange(400) % 40 == 2))
    low, high = (ScoredRun(run).rows[0] for run in runs)
    assert high["low"] < low["high"] and compare(*runs).results[1]["low"] > 0


def simulated_difference(random, images, setting, metric, apart):
    """Two models whose difference varies from image to image, on a long tail of predicates."""
    image = np.arange(images).repeat(random.integers(1, 9, images))
    predicate = random.choice(5, len(image), p=[0.5, 0.2, 0.15, 0.1, 0.05])
    ease = random.normal(size=images)[image] + random.normal(size=len(image))
    lead = apart * (0.3 + random.normal(size=images)[image])
    truth = Annotated(image=image, predicate=predicate)
    return [recall_tally(setting, metric, truth, (skill > 0).astype(int)) for skill in (ease + lead, ease)]


@pytest.mark.parametrize(
    ("images", "setting", "metric", "apart", "at_most"),
    [
        (15, "annotated", "R@50", 1, 0.975),
        (100, "predcls", "R@50", 1, 0.975),
        (100, "predcls", "mR@50", 1, 0.975),
        (100, "annotated", "R@50", 0.02, 1),  # they disagree on about two items
    ],
)
def test_the_interval_covers_the_true_difference_95_times_in_100(monkeypatch, images, setting, metric, apart, at_most):
    monkeypatch.setattr(intervals, "_DRAWS", (1000, 1000))
    random, bootstrap, groups = np.random.default_rng(0), intervals.Bootstrap(), 5 if "m" in metric else 1
    true = 50 * math.erf(0.3 * apart / math.sqrt(4 + 2 * apart**2))  # P(ease + lead > 0) - 1/2
    covered = []
    for _ in range(600):
        ours, theirs = simulated_difference(random, images, setting, metric, apart)
        below, above = bootstrap.interval(ours, theirs, groups)
        covered.append(-below <= true - 100 * (ours.sum_of_shares() - theirs.sum_of_shares()) / groups <= above)
    assert 0.925 < np.mean(covered) <= at_most


def test_the_margin_for_seeds_covers_too():
    first, second = np.random.default_rng(0).normal(size=(2, 1500, 3))
    covered = [abs(a.mean() - b.mean()) <= intervals.seed_margin(a.tolist(), b.tolist()) for a, b in zip(first, second)]
    assert 0.935 < np.mean(covered) < 0.98


def test_seeds_of_one_setting_become_mean_and_spread():
    for width, rights in ((8, (2, 4, 6)), (16, (5, 6, 7))):
        for seed, right in enumerate(rights):
            grounding_run(f"runs/w{width}/seed-{seed}", np.arange(10) < right, seed, width=width)
    narrow, wide = compare("runs/w8", "runs/w16").results
    assert [narrow[name] for name in ("run", "seeds", "value", "spread")] == ["runs/w8", 3, 40, 20]
    assert wide["difference"] == 20 and wide["high"] - 20 > intervals.seed_margin([20, 40, 60], [50, 60, 70])
    assert "40.0 ± 20.0" in str(compare("runs/w8")) and len(compare("runs", each=True).results) == 6
    assert len(compare("runs/w8/seed-0", grounding_run("other-code", [1] * 10, 1, width=8)).results) == 2
    (scored,) = compare(*(grounding_run(f"outside/seed{seed}", [1, seed]) for seed in (0, 1))).results
    assert (scored["run"], scored["value"]) == ("outside", 75)


def test_runs_on_other_data_are_refused(cli):
    grounding_run("a", [1, 0, 1, 0])
    for other in (grounding_run("short", [1, 0]), grounding_run("other", [1, 0, 1, 0], sentence="else {}")):
        result = cli("compare", "a", other)
        assert result.code == 1 and "scored on different data" in result.err
    mixed = compare("a", grounding_run("b", [1, 1, 1, 0]), "short")
    assert ["difference" in result for result in mixed.results] == [False, True, False] and "different data" in str(
        mixed
    )
    assert "two runs" in cli("compare", "a").err and "no run" in cli("compare", "a", "nowhere").err
    Path("b/predictions.jsonl").unlink()
    assert "low" not in (bare := compare("a", "b")).results[1] and "no interval" in str(bare)


def relation_run(folder, seed, task="predcls"):
    dataset = random_set(np.random.default_rng(0), images=12, boxes=7)
    scorer, rows = SplitScorer(Benchmark(dataset), "test", baselines=False), np.flatnonzero(dataset.objects.image)
    pairs = pairs_of(dataset.objects, ordered_pairs(rows, dataset.objects.image[rows]))
    scorer.add(task, pairs, np.random.default_rng(seed).random((len(pairs), 3)))
    Run(folder).save_results(Evaluation(scorer.rows(), scorer.predictions()))
    return folder


def test_every_relationship_metric_follows_from_the_predictions(cli):
    for task in ("predcls", "detected"):
        for key, row in (run := ScoredRun(relation_run(task, 0, task))).results.items():
            groups = row["total"] if key.metric.startswith("mR") else 1
            assert 100 * run.tally(key)[0].sum_of_shares() / groups == pytest.approx(row["value"])
    results = json.loads(cli("compare", "predcls", relation_run("b", 1), "--metric", "all", "--json").out)["results"]
    assert len(results) == 2 * 18 and all(row["low"] <= row["difference"] <= row["high"] for row in results[1::2])
    assert "no result that can be compared" in cli("compare", "predcls", "detected").err


def test_masks_are_compared_by_their_pixels():
    run = ScoredRun(grounding_run("a", [1, 0], line={"mask_overlap": [6, 10]}))
    tallies = [run.tally(Key("refcoco", "val", "masks", metric))[0] for metric in ("Pr@0.6", "Pr@0.7", "oIoU")]
    assert [tally.sum_of_shares() for tally in tallies] == [1, 0, 0.6]


def test_users_text_stays_text_in_every_format(cli):
    name, sentence = "=1+1,a_b&c|d%", "<b>*x*</b> [y](z) \x1b[2J\n{}"
    runs = grounding_run("a", [0, 0, 1, 1], sentence=sentence), grounding_run(name, [1, 0, 0, 0], sentence=sentence)
    text, markdown, latex, table = (
        cli("compare", *runs, "--format", f).out for f in ("text", "markdown", "latex", "csv")
    )
    assert "\x1b" not in text + markdown and name in text
    assert r"=1+1,a\_b&amp;c\|d%" in markdown and r"&lt;b&gt;\*x\*&lt;/b&gt; \[y\](z)" in markdown
    assert r"=1+1,a\_b\&c\textbar{}d\% & 25.0 & $-$25.0" in latex
    row = list(csv.DictReader(io.StringIO(table)))[1]
    assert (row["run"], row["difference"]) == ("'" + name, "-25.0")
