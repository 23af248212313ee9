"""A cache follows its datasets, and keeps what it has: trials, detections, repairs and its own defaults."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import committed_parts, edited_json, flags, run_extract, set_features, snapshot

from roicache.cache_schema import Cache, verify
from roicache.cache_schema.detections import detections_of
from roicache.extract.datasets.scenes import generate_scenes
from roicache.extract.extraction import extract
from roicache.extract.repair import repair
from roicache.extract.settings import ExtractSettings
from roicache.extract.upkeep import staleness
from roicache.extract.workers.cluster import Cluster


def again(**settings):
    return extract(ExtractSettings(cache="c", **settings))


def annotations_only(data, dataset="refcoco", **settings):
    return run_extract(data, "c", {}, dataset, taps="none", **settings)


def write_detections(data, skip=()):
    """The annotated boxes."""
    boxes = json.loads((data / "refcoco/instances.json").read_text())["annotations"]
    rows = [{key: row[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.9} for row in boxes]
    Path("found.json").write_text(json.dumps([row for row in rows if row["image_id"] not in skip]))
    return "found.json"


def detected():
    return detections_of(cache := Cache("c"), cache.annotations("refcoco"))


def test_a_trial_never_replaces_a_fuller_set(data):
    annotations_only(data, detections=write_detections(data))
    before = snapshot("c/sets")
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["annotations"][0]["bbox"][0] += 1
    summary = annotations_only(data, detections="found.json", limit=10)
    assert snapshot("c/sets") == before and sum("keeps its 40 images" in line for line in summary.remarks) == 2


def test_a_trial_follows_a_dataset_that_is_smaller_than_its_limit(data):
    annotations_only(data, limit=12)
    generate_scenes(Path("new"), 10, seed=1)
    annotations_only("new", limit=12)
    assert len(Cache("c").annotations("refcoco").images) == 10 and staleness(Cache("c"), "refcoco", "new") is None


def test_a_file_of_detections_is_not_carried_on_to_another_folders_photos(data):
    annotations_only(data, detections=write_detections(data))
    annotations_only(moved := data.rename("moved"))
    assert detected().detected_on.all()
    generate_scenes(Path("new"), 10, seed=1)
    shutil.copy(moved / "images/1.jpg", "new/images/1.jpg")
    for _ in range(2):
        annotations_only("new")
        assert detected().detected_on.tolist() == [True] + [False] * 9
    annotations_only("new", detections=write_detections(Path("new")))
    assert detected().detected_on.all()


def test_not_detected_on_differs_from_nothing_found(data):
    annotations_only(data, detections=write_detections(data, skip=[2]), limit=4)
    Path("found.json").rename("away.json")
    annotations_only(data)
    found = detected()
    assert found.detected_on.sum() == 4 and (found.trained_on, found.origin) == ("unknown", "found.json")
    Path("away.json").rename("found.json")
    again()  # the file is the cache's default
    found = detected()
    assert found.detected_on.all() and [len(rows) for rows in found.rows[:3]] == [4, 0, 4]
    Path("found.json").unlink()
    shutil.copy(data / "images/3.jpg", data / "images/1.jpg")
    again()
    assert detected().detected_on.tolist() == [False] + [True] * 39


def test_the_cache_gives_the_defaults(data, tiny):
    run_extract(data, "c", tiny, "vg", short_side=64, max_objects=4, max_predicates=3, limit=3, compact=True)
    recipes = Cache("c").recipes
    rows = [{"image_id": 1, "category_name": "circle", "score": 0.9, "bbox": [5, 5, 50, 50]}]
    Path("found.json").write_text(json.dumps(rows))
    assert again(detections="found.json", limit=3).computed_regions == 1
    assert run_extract(data, "c", tiny, "vg", limit=6).computed_images
    assert again(dataset="vg", weights=shutil.copy(tiny["weights"], "moved.pth"), limit=9).computed_images
    cache = Cache("c")
    assert cache.recipes == recipes and (len(cache.sets["vg"].categories), len(cache.sets["vg"].predicates)) == (4, 3)


def test_what_makes_a_set_stale(data, scenes):
    def reason(**options):
        return staleness(Cache("c"), "refcoco", **options)

    annotations_only(data, limit=5)
    assert (reason(), reason(data=str(data), limit=5), reason(limit=6)) == (None, None, "holds only 5 images")
    assert reason(data=str(scenes)) == f"was read from {data}"
    (data / "images/1.jpg").touch()
    assert reason() is None
    shutil.copy(data / "images/3.jpg", data / "images/1.jpg")
    assert reason() == "has a photo that has changed"
    again()
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["annotations"][0]["bbox"][0] += 1
    assert "annotation files" in reason()
    again()
    assert reason() is None
    shutil.rmtree(data)
    assert reason() is None


@pytest.mark.parametrize("file", ["c4/c.0.0.0.0", "proposals/c.0.0", "zarr.json"])
def test_a_repair_keeps_numbers_proposals_and_sets(scenes, tiny, file):
    run_extract(scenes, "c", tiny, detect=True, limit=4, part_images=2)
    before, sets, values = Cache("c"), snapshot("c/sets"), set_features("c", "refcoco.detections")
    proposals, regions = (
        before.annotations("refcoco").proposals,
        before.annotations("refcoco.detections").objects.region,
    )
    detected_before = {key: part.images.proposals[row] for key, (part, row) in _detected(before).items()}
    Path("c/parts", min(committed_parts("c")), file).write_bytes(b"?")
    assert repair("c", verify("c")) == len(before) // 2 and not verify("c").damaged
    assert again(limit=4).computed_images == 0 and snapshot("c/sets") == sets
    cache = Cache("c")
    assert {key: part.images.proposals[row] for key, (part, row) in _detected(cache).items()} == detected_before
    assert len(cache) == len(before) and len(cache.annotations("refcoco").proposals) == len(proposals)
    np.testing.assert_allclose(cache.read("c4", regions), values, rtol=0.13, atol=1e-3)


def _detected(cache):
    return cache.snapshot.detected(*cache.snapshot.detectors)


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_repair_that_is_stopped_leaves_the_cache_as_it_was(scenes, tiny, monkeypatch, stop):
    run_extract(scenes, "c", tiny, limit=4, part_images=2)
    c3 = set_features("c", tap="c3")
    Path("c/parts", min(committed_parts("c")), "c4/c.0.0.0.0").write_bytes(b"?")
    before = snapshot("c")

    def fail(*arguments):
        np.testing.assert_array_equal(set_features("c", tap="c3"), c3)  # as a kill would leave it
        raise stop

    monkeypatch.setattr("roicache.extract.computing.stop_if_most_failed", fail)
    with pytest.raises(type(stop)):
        repair("c", verify("c"))
    assert snapshot("c") == before


def test_a_damaged_catalog_is_repaired_from_the_one_before(scenes, cli):
    annotations_only(scenes, limit=4)
    annotations_only(scenes, limit=8)
    regions = Cache("c").annotations("refcoco").objects.region
    max(Path("c").glob("catalog/*/zarr.json")).write_text("{}")
    assert "catalog" in cli("info", "--cache", "c").err and cli("verify", "--cache", "c", "--repair").code == 0
    np.testing.assert_array_equal(Cache("c").annotations("refcoco").objects.region, regions)


def test_a_lost_catalog_is_damage_and_the_features_outlive_it(scenes, tiny, cli):
    run_extract(scenes, "c", tiny, limit=2)
    shutil.rmtree("c/catalog")
    assert "catalog is missing" in cli("gc", "--cache", "c", "--yes").err
    assert cli("verify", "--cache", "c", "--repair").code == 0
    assert run_extract(scenes, "c", tiny, limit=2).computed_images == 0 and list(Cache("c").taps) == ["c3", "c4"]


@pytest.mark.parametrize(("device", "expected"), [("auto", [None, "6"]), ("cuda:1", [None]), ("cpu", [None])])
def test_each_worker_sees_only_its_own_gpu(monkeypatch, device, expected):
    """The first worker is this process, which takes the first visible GPU."""
    started = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("roicache.runtime.device._usable_gpu", lambda index: torch.device("cuda", index))
    monkeypatch.setattr(
        "distributed.SpecCluster", lambda workers, **_: contextlib.nullcontext(started.extend(workers.values()))
    )
    with Cluster(device) as cluster:
        cluster.scale(1000)
        cluster._local_cluster()
    assert [worker["options"].get("env", {}).get("CUDA_VISIBLE_DEVICES") for worker in started] == expected


def test_a_read_only_cache_is_refused_before_any_work(scenes, cli, monkeypatch):
    annotations_only(scenes, limit=4)
    opened = Path.open

    def read_only(path, mode="r", *arguments, **options):
        if "r" not in mode:
            raise OSError(30, "Read-only file system")
        return opened(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", read_only)
    monkeypatch.setattr("roicache.extract.inputs.read_dataset", None)
    assert "is read-only" in cli("extract", "--cache", "c").err and cli("info", "--cache", "c").code == 0


def test_the_summary_accounts_for_every_image(data, tiny, cli):
    run_extract(data, "c", tiny, "vg", limit=2)
    with edited_json(data / "relationships.json") as images:
        images[5]["relationships"] = []
    result = cli("extract", *flags(dataset="vg", cache="c", device="cpu"))
    assert "of 37 images (roi512)" in result.out and "1 have no boxes and 2 were cached already" in result.out
    assert "on the CPU" in result.err and "in fp32" in result.err
