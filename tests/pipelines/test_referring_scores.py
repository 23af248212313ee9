"""How referring expressions are scored."""

import json
from pathlib import Path

import numpy as np
import pytest

from roicache.cache_schema import Cache, Objects
from roicache.pipelines.referring.questions import select_detections
from roicache.pipelines.referring.scoring import mask_rows


def test_mask_metrics_by_hand():
    found = {
        row["metric"]: row["value"]
        for row in mask_rows(np.array([[50, 100], [9, 10], [0, 40], [35, 50]]), np.arange(4))
    }
    assert found == {"Pr@0.5": 75, "Pr@0.6": 50, "Pr@0.7": 50, "Pr@0.8": 25, "Pr@0.9": 25, "oIoU": 47}


def test_the_papers_choice_of_detections():
    box = [[0, 0, 10, 10], [1, 0, 11, 10], [1, 0, 11, 10], [50, 50, 60, 60]]
    found = Objects(image=[0] * 4, box=box, category=[0, 0, 1, 0], score=[0.7, 0.9, 0.65, 0.3])
    assert select_detections(found, np.arange(4), 0.65).tolist() == [1, 2]
    assert select_detections(found, np.array([3]), 0.65).tolist() == [3]
    assert select_detections(found, np.arange(4), 0).tolist() == [0, 1, 2, 3]


@pytest.fixture
def answers(scene_cache):
    """The 24 sentences of val with their true boxes and masks."""
    dataset = Cache(scene_cache).annotations("refcoco")
    val = dataset.expressions.take(dataset.expressions.split == "val")
    targets = dataset.objects.take(val.object)
    return [
        {"sentence_id": number, "box": box, "mask": json.loads(mask)}
        for number, box, mask in zip(val.id.tolist(), targets.box.tolist(), targets.mask)
    ]


def score(cli, rows, *arguments):
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return cli("score-refcoco", "mine.jsonl", "--json", *arguments)


def counts(done):
    assert done.code == 0, done.err
    return {row["metric"]: (row["hits"], row["total"]) for row in json.loads(done.out)}


def test_answers_from_elsewhere_score_alike_from_a_cache_and_from_files(cli, answers, scene_cache, scenes):
    rows = [*answers[:15], *({**row, "box": [0, 0, 9, 9], "mask": [[0, 0, 9, 0, 9, 9]]} for row in answers[15:20])]
    done = score(cli, rows, "--cache", scene_cache)
    assert counts(done)["accuracy"] == counts(done)["Pr@0.9"] == (15, 24)
    assert "4 of 24 sentences have no prediction" in done.out and "testA" not in done.out
    lines = [json.loads(line) for line in Path("runs/scored/predictions.jsonl").read_text().splitlines()]
    assert [(line["correct"], line["box"] is None) for line in lines[14:]] == [(1, 0)] + [(0, 0)] * 5 + [(0, 1)] * 4
    assert counts(score(cli, rows, "--data", scenes)) == counts(done)


def test_masks_alone_tables_and_coco_boxes_are_read(cli, answers, scene_cache):
    def hits(rows, *arguments):
        return counts(score(cli, rows, "--cache", scene_cache, *arguments))["accuracy"][0]

    sized = [(row["sentence_id"], [x, y, a - x, b - y]) for row in answers for x, y, a, b in [row["box"]]]
    assert hits([{"sent_id": row["sentence_id"], "segmentation": row["mask"]} for row in answers]) == 24
    assert hits([{"sentence_id": number, "bbox": box} for number, box in sized]) == 24
    assert hits([{"sentence_id": number, "box": box} for number, box in sized], "--box-format", "xywh") == 24
    assert hits([{**answers[0], "box": [0, 0, 9, 9], "score": 0.1}, {**answers[0], "score": 0.2}]) == 1
    table = ["Sentence ID;x1;y1;x2;y2", *(";".join(map(str, [row["sentence_id"], *row["box"]])) for row in answers)]
    Path("mine.csv").write_text("\r\n".join(table), "utf-8-sig")
    assert counts(cli("score-refcoco", "mine.csv", "--cache", scene_cache, "--json")) == {"accuracy": (24, 24)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda row: {**row, "sentence_id": 10**6}, "line 1: no sentences of refcoco have the id 1000000"),
        (lambda row: {**row, "sentence_id": None}, "line 1 has no `sentence_id`"),
        (lambda row: {"sentence_id": row["sentence_id"], "pred": row["box"]}, "needs a `box`"),
        (lambda row: {**row, "box": [value / 256 for value in row["box"]]}, "normalised"),
        (lambda row: {**row, "box": [*row["box"][:2], 30, 30]}, "look like x, y, width, height"),
        (lambda row: {"sentence_id": row["sentence_id"], "bbox": row["box"]}, "look like x1, y1, x2, y2"),
        (lambda row: {**row, "mask": {"size": [192, 256], "counts": [5, 500000]}}, "line 1: A mask's RLE counts"),
    ],
)
def test_answers_that_would_be_misread_are_refused(cli, answers, scene_cache, change, cause):
    done = score(cli, map(change, answers), "--cache", scene_cache)
    assert done.code == 1 and cause in done.err and not Path("runs/scored/metrics.json").exists()


def test_evaluating_a_folder_that_holds_only_scores_trains_nothing(cli, answers, scene_cache):
    counts(score(cli, answers, "--cache", scene_cache))
    before = {path: path.read_bytes() for path in Path("runs/scored").iterdir()}
    done = cli("eval-refcoco", "--run", "runs/scored", "--cache", scene_cache)
    assert done.code != 0 and "holds scores but no model" in done.err
    assert {path: path.read_bytes() for path in Path("runs/scored").iterdir()} == before
