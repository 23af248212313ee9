"""`score-relations`."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support import SAMPLES, needs_samples, snapshot

from roicache.extract.datasets import read_dataset
from roicache.pipelines.relations.scoring import baselines


@pytest.fixture(autouse=True)
def _short_geometry_fit(monkeypatch):
    monkeypatch.setattr(baselines, "_GEOMETRY_STEPS", 1)


@pytest.fixture(scope="module")
def truth(scenes):
    """The test split's own rows, as a perfect model would give them."""
    dataset = read_dataset("vg", scenes)
    objects, rows, listed = dataset.objects, dataset.relationships, defaultdict(list)

    def end(row):
        return {"category": dataset.categories[objects.category[row]], "box": objects.box[row].tolist()}

    for subject, predicate, target in zip(rows.subject, rows.predicate, rows.object):
        if dataset.images.split[image := objects.image[subject]] == "test":
            row = {"subject": end(subject), "predicate": dataset.predicates[predicate], "object": end(target)}
            listed[dataset.images.id[image]].append(row | {"score": 1})
    return dataset, dict(listed)


@pytest.fixture
def score(cli, scenes):
    def run(listed, *flags, name="mine.json", source=("--dataset", "vg", "--data", scenes)):
        Path(name).write_text(listed if isinstance(listed, str) else json.dumps(listed))
        result = cli("score-relations", name, *source, *flags)
        rows = json.loads(Path("runs/scored/metrics.json").read_text()) if result.code == 0 else []
        result.values = {(r["setting"], r["metric"]): r["value"] for r in rows if "baseline" not in r}
        return result

    return run


def changed(listed, change):
    return {
        image: [row | {end: change(row[end]) for end in ("subject", "object")} for row in rows]
        for image, rows in listed.items()
    }


def test_every_layout_gives_the_same_result(score, truth, scene_cache):
    dataset, listed = truth
    expected = score(listed).values
    assert expected["annotated", "R@50 (all predicates)"] == 100 and {key[0] for key in expected} <= {
        "annotated",
        "zero-shot",
    }

    def vrd(end):
        x1, y1, x2, y2 = end["box"]
        return {"category": dataset.categories.index(end["category"]), "bbox": [y1, y2 - 1, x1, x2 - 1]}

    def xywh(end):
        x1, y1, x2, y2 = end["box"]
        return {"category": end["category"].upper(), "bbox": [x1, y1, x2 - x1, y2 - y1]}

    lines = [row | {"image_id": int(image)} for image, rows in listed.items() for row in rows]
    for layout in (
        changed(listed, vrd),
        changed(listed, xywh),
        changed(listed, lambda end: {"category": end["category"], "bbox": end["box"]}),
        lines,
        "\n".join(map(json.dumps, lines)),
    ):
        assert score(layout).values == expected
    assert score(listed, source=("--cache", scene_cache)).values == expected
    scored = [json.loads(line) for line in Path("runs/scored/predictions.jsonl").read_text().splitlines()]
    assert len(scored) == len(lines) and all(line["ranks"]["annotated (all predicates)"] for line in scored)


def test_the_protocol_follows_what_the_file_lists(score, truth):
    dataset, listed = truth
    shifted = changed(listed, lambda end: end | {"box": [value + 2 for value in end["box"]]})
    assert {key[0] for key in score(shifted).values} == {"detected", "phrase", "sgdet"}
    assert {key[0] for key in score(shifted, "--protocol", "phrase").values} == {"phrase"}
    renamed = score(changed(listed, lambda end: end | {"category": dataset.categories[0]}))
    assert {key[0] for key in renamed.values} == {"sgcls"}
    told = score(listed, "--protocol", "predcls")
    assert told.values["predcls", "R@100 (no graph constraint)"] == 100 and "only annotated pairs" in told.out


def test_images_without_predictions_are_counted_aloud(score, truth):
    first, *others = listed = truth[1]
    result = score({first: listed[first]})
    assert f"{len(others)} of {len(listed)} images have no prediction" in result.out
    share = len(listed[first]) / sum(map(len, listed.values()))
    assert result.values["annotated", "R@50 (all predicates)"] == pytest.approx(100 * share)


def test_bad_files_are_refused_with_their_cause(score, truth):
    dataset, listed = truth
    first = next(iter(listed))
    for bad, cause in (
        ({"nowhere.jpg": listed[first]}, "'nowhere.jpg', which is not an image"),
        ({first: [listed[first][0] | {"predicate": "juggles"}]}, "'juggles'"),
        ({first: [listed[first][0] | {"predicate": 999}]}, "999"),
        ({first: [listed[first][0] | {"score": "nan"}]}, "not a finite number"),
        (changed(listed, lambda end: end | {"box": [0.1, 0.1, 0.5, 0.5]}), "normalised"),
        (changed(listed, lambda end: end | {"category": dataset.categories.index(end["category"]) + 1}), "from 1"),
        (listed[first], "names no image"),
        ({}, "no predictions"),
        ("{", "not valid JSON"),
    ):
        result = score(bad)
        assert result.code == 1 and cause in result.err


def test_nobody_elses_files_are_replaced(score, truth, sta_run):
    Path("theirs").mkdir()
    Path("theirs/metrics.json").write_text('{"mine": 1}')
    for folder in ("theirs", sta_run):
        before = snapshot(folder)
        assert score(truth[1], "--run", folder).code == 1 and snapshot(folder) == before
    assert score(truth[1]).code == 0
    lines = "\n".join(json.dumps(row | {"image_id": image}) for image, rows in truth[1].items() for row in rows)
    assert score(lines, name="runs/scored/predictions.jsonl").code == 2
    assert Path("runs/scored/predictions.jsonl").read_text() == lines


@needs_samples
@pytest.mark.parametrize(
    ("by_class", "k", "expected"), [(False, 1, [1385, 87]), (True, 1, [3991, 53]), (True, 3, [3991, 53])]
)
def test_the_right_values_on_vrd(score, by_class, k, expected):
    """However many predicates the file lists for a pair, R@50 takes one."""
    train, test = (
        json.loads((SAMPLES / f"vrd/json_dataset/annotations_{s}.json").read_text()) for s in ("train", "test")
    )
    counts = defaultdict(Counter)
    for row in (row for found in train.values() for row in found):
        for key in (None, (row["subject"]["category"], row["object"]["category"])):
            counts[key][row["predicate"]] += 1

    def guesses(row):
        seen = (by_class and counts[row["subject"]["category"], row["object"]["category"]]) or counts[None]
        return [row | {"predicate": p, "score": seen[p]} for p in sorted(seen, key=lambda p: (-seen[p], p))[:k]]

    listed = {image: [guess for row in rows for guess in guesses(row)] for image, rows in test.items()}
    assert score(listed, source=("--data", SAMPLES / "vrd")).code == 0
    found = [row for row in json.loads(Path("runs/scored/metrics.json").read_text()) if row["metric"] == "R@50"]
    for name in (None, "class-pair counts" if by_class else "majority"):
        ours = [(row["setting"], row["hits"], row["total"]) for row in found if row.get("baseline") == name]
        assert ours == [("annotated", expected[0], 7638), ("zero-shot", expected[1], 1169)]
