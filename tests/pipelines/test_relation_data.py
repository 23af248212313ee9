"""`RelationData` with models of one's own."""

import runpy
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from relation_sets import PREDICATES, farm, write
from support import REPOSITORY, SAMPLES, needs_samples
from torch.nn import functional
from torch.utils.data import DataLoader

from roicache import Cache, Recipe, RelationData, RelationScores, RoicacheError, evaluate, relation_loss, write_features
from roicache.extract.datasets import read_dataset
from roicache.pipelines.relations import answers, protocols
from roicache.pipelines.training.run import Run


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write(tmp_path_factory.mktemp("farm"), farm())


def oracle(batch):
    """Reads the farm's features: no relation, rides, wears, feeds."""
    subject, target = batch.features["vector"][batch.pairs].unbind(1)
    on_horse, feeds = subject[:, 0] * target[:, 1], subject[:, 4]
    chances = [torch.full_like(feeds, 0.5), on_horse * (1 - feeds), subject[:, 0] * target[:, 2], on_horse * feeds]
    return 20 * torch.stack(chances, dim=1)


def values(rows, baseline=None):
    return {(row["setting"], row["metric"]): round(row["value"], 6) for row in rows if row.get("baseline") == baseline}


def test_a_stock_loader_gives_images_with_their_objects_and_pairs(cache):
    data = RelationData(cache, taps=["grid", "grid_mean", "vector"])
    assert (len(data), len(data.validation())) == (32, 4) and data.channels == {"grid": 6, "grid_mean": 6, "vector": 5}
    assert not {item.image_id for item in data} & {item.image_id for item in data.validation()}
    batch = next(iter(DataLoader(data, batch_size=3, shuffle=True, collate_fn=data.collate)))
    assert [tuple(found.shape) for found in batch.features.values()] == [(12, 3, 3, 6), (12, 6), (12, 5)]
    assert torch.equal(batch.features["vector"][:, :4].argmax(dim=1) + 1, batch.categories)
    assert torch.equal(batch.image[batch.members], torch.arange(3)[:, None].expand(3, 4)) and batch.mask.all()
    # Each of an image's twelve ordered pairs once, with the right target.
    assert len(batch.pairs.unique(dim=0)) == len(batch.pairs) == 36 and batch.geometry.shape == (36, 24)
    assert torch.equal(*batch.image[batch.pairs].T) and torch.equal(oracle(batch).argmax(dim=1), batch.target)
    few = RelationData(cache, unrelated=3)
    assert (batch := few.collate([few[0]])).features == {} and 1 <= (batch.target == 0).sum() <= 3


def test_a_function_is_scored_under_every_protocol_and_never_sees_the_answers(cache):
    seen = []

    def names_all_but_hats(batch):
        seen.append(batch)
        look = batch.features["vector"]
        return RelationScores(
            oracle(batch), objects=9 * functional.pad(look[:, :4] * torch.tensor([1, 1, -1, 1]), (1, 0))
        )

    found = values(evaluate(names_all_but_hats, RelationData(cache, taps=["vector"]), "run"))
    assert found["annotated", "R@50"] == found["predcls", "R@20"] == 100 and found["sgcls", "R@20"] == 50
    assert all((batch.target == -100).all() for batch in seen)
    hidden, guessed = (batch.categories[:4].tolist() for batch in seen[-2:])
    assert hidden == [0] * 4 and guessed == [1, 2, 1, 4] and len(Run("run").read_lines("predictions.jsonl")) == 24


def test_no_relation_decides_which_pairs_are_ranked_first(tmp_path):
    dataset = farm(images=12)
    image = np.where(dataset.objects.image % 4, dataset.objects.image, 0)  # one test image with 132 pairs
    box = dataset.objects.box + (dataset.objects.image * [[0], [99], [0], [99]]).T
    images = dataset.images.replace(size=[(200, 1300)] * 12)
    cache = write(tmp_path / "c", dataset.replace(images=images, objects=dataset.objects.replace(image=image, box=box)))

    def sure_of_wrong_pairs(batch):
        logits = oracle(batch)
        is_related = logits.argmax(dim=1) > 0
        return torch.where(is_related[:, None], logits / 20 - torch.eye(4)[0] * 9, torch.tensor([50.0, 30, 0, 0]))

    data = RelationData(cache, taps="vector")
    assert values(evaluate(sure_of_wrong_pairs, data))["predcls", "R@20"] == 100
    rows = evaluate(lambda batch: sure_of_wrong_pairs(batch)[:, 1:], data)
    assert values(rows)["predcls", "R@20"] == 0 and any("no relation" in note for note in rows[0]["notes"])


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda batch: torch.zeros(len(batch.pairs), 7), r"not \[24, 4\] or \[24, 3\]"),
        (lambda batch: {"logits": 1}, "not with dict"),
        (lambda batch: torch.full((len(batch.pairs), 3), torch.nan), "NaN"),
    ],
)
def test_a_wrong_answer_is_named(cache, answer, message):
    with pytest.raises(RoicacheError, match=message):
        evaluate(answer, RelationData(cache))


def test_the_loss_takes_logits_with_and_without_no_relation(cache):
    data = RelationData(cache)
    batch = data.collate([data[0]])  # 2 related pairs of 12, and 3 predicates
    assert relation_loss(torch.zeros(12, 3), batch) == pytest.approx(np.log(3))
    expected = np.log(3) - (2 * np.log(3 / 4) + 10 * np.log(1 / 4)) / 12
    for output in (torch.zeros(12, 4), RelationScores(torch.zeros(12, 3), torch.full((12,), np.log(3)))):
        assert relation_loss(output, batch) == pytest.approx(expected)


def test_an_image_with_too_many_pairs_for_one_call(cache, monkeypatch):
    data, sizes = RelationData(cache, taps=["vector"], limit=4), []
    expected = evaluate(oracle, data)
    monkeypatch.setattr(answers, "pairs_per_chunk", lambda predicates: 5)
    assert evaluate(lambda batch: sizes.append(len(batch.pairs)) or oracle(batch), data, device="cpu") == expected
    assert sizes == [2, 5, 5, 2]
    monkeypatch.setattr(protocols, "_MAX_SCORES", 40)
    rows = evaluate(oracle, data)
    assert {row["setting"] for row in rows} == {"annotated"} and any("has 4 boxes" in n for n in rows[0]["notes"])


def test_a_limit_cuts_only_what_is_scored(cache):
    def scored(limit):
        rows = evaluate(oracle, RelationData(cache, taps=["vector"], limit=limit), "run")
        return next(row for row in rows if row.get("baseline") == "class-pair counts"), rows

    full, _ = scored(None)
    # The one training image left would teach the count table nothing of feeding, or make it zero-shot.
    limited, rows = scored(2)
    assert (full["total"], limited["total"]) == (24, 2) and all(row["setting"] != "zero-shot" for row in rows)
    assert Run("run").read_rows()[0]["total"] == 24 and any("only 1 of its 12" in note for note in limited["notes"])


def test_the_carved_validation_images_can_be_scored(cache):
    rows = evaluate(oracle, RelationData(cache, taps=["vector"]).validation(), "run")
    assert (rows[0]["split"], rows[0]["hits"], rows[0]["total"]) == ("val", 8, 8)
    assert {line["split"] for line in Run("run").read_lines("predictions.jsonl")} == {"val"}


def test_labels_are_matched_by_name(tmp_path):
    dataset = farm(predicates=["feeds", "wears", "rides"])
    rows = dataset.relationships
    cache = write(tmp_path / "c", dataset.replace(relationships=rows.replace(predicate=2 - rows.predicate)))
    data = RelationData(cache, taps=["vector"], predicates=PREDICATES)
    assert values(evaluate(oracle, data))["annotated", "R@50"] == 100
    rows = evaluate(oracle, RelationData(cache, taps=["vector"], predicates=["rides", "holds", "feeds"]))
    assert values(rows)["annotated", "R@50"] == 50 and any("12 rows have a predicate" in n for n in rows[0]["notes"])


def test_images_that_were_not_detected_on_are_no_misses(tmp_path):
    write(tmp_path / "c", dataset := farm())
    found = dataset.keep_images(np.arange(48) < 16).replace(name="farm.detections")
    on_8 = found.objects.image == 8  # detected on, with nothing found
    cache = write(
        tmp_path / "c",
        type(found)(
            name=found.name, images=found.images, objects=found.objects.take(~on_8), categories=found.categories
        ),
    )
    rows = [row for row in evaluate(oracle, RelationData(cache, taps=["vector"])) if "baseline" not in row]
    counts = {(row["setting"], row["metric"]): (row["hits"], row["total"]) for row in rows}
    assert counts["detected", "ceiling"] == counts["detected", "R@50 (all pairs)"] == counts["phrase", "R@50"] == (6, 8)
    assert values(rows)["sgdet", "R@20"] == 75 and counts["annotated", "R@50"] == (24, 24)
    assert {row["trained_on"] for row in rows if row["setting"] == "sgdet"} == {"unknown"}
    data = RelationData(cache, split="test", taps=["vector"], boxes="detected")
    batch = data.collate([*data])
    assert [item.image_id for item in data] == ["0", "4", "12"] and torch.equal(oracle(batch).argmax(1), batch.target)


def test_memory_does_not_grow_with_rows_times_predicates(tmp_path):
    dataset = farm(images=500, predicates=[f"p{number}" for number in range(5000)])
    dataset.images.split[:] = "test"  # no training rows, so no baselines
    data = RelationData(write(tmp_path / "c", dataset))
    largest = []
    tracemalloc.start()
    rows = evaluate(lambda batch: largest.append(len(batch.pairs)) or torch.zeros(len(batch.pairs), 5000), data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    all_scores = 500 * 12 * 5000 * 4
    assert rows[0]["total"] == 1000 and max(largest) < 500 and peak < all_scores / 2


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["scene_graph.py", *map(str, arguments)])
    runpy.run_path(str(REPOSITORY / "examples/scene_graph.py"), run_name="__main__")
    return Run("runs/scene-graph").read_rows()


def test_the_example_learns_and_is_short(cache, monkeypatch):
    found = values(run_example(monkeypatch, cache.url, "vector"))
    assert found["sgcls", "R@20"] == found["annotated", "R@50"] > 70
    assert len((REPOSITORY / "examples/scene_graph.py").read_text().splitlines()) <= 40


@needs_samples
def test_the_example_beats_the_count_table_on_real_annotations(monkeypatch):
    def blank(path, objects):
        return {"blank": np.zeros((len(objects), 1, 1, 2))}

    write_features("c", read_dataset("vg", SAMPLES / "vg-photos"), blank, Recipe(taps={"blank": (1, 1, 2)}))
    rows = run_example(monkeypatch, Cache("c").url, "blank")
    for figure in (("annotated", "R@50"), ("predcls", "R@50")):
        assert values(rows)[figure] > values(rows, "class-pair counts")[figure] + 3
