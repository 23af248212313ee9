import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import (
    assert_same_features,
    committed_parts,
    edited_json,
    features_of,
    flags,
    run_extract,
    set_features,
    snapshot,
)

from roicache.cache_schema import Cache, InputError, RecipeError, boxes
from roicache.cache_schema.store.storage import LocalStorage
from roicache.extract.workers import tasks
from roicache.extract.workers.cluster import choose_worker_count
from roicache.runtime.pooling import roi_align


def test_only_changed_images_and_boxes_are_computed(data, tiny, tmp_path):
    cache = tmp_path / "c"
    assert run_extract(data, cache, tiny, taps="c3,c4,roi512").computed_regions == 160
    before = snapshot(cache)
    assert run_extract(data, cache, tiny).computed_images == 0
    assert snapshot(cache) == before
    assert run_extract(data, cache, tiny, "vg").computed_images == 0  # the same boxes under another dataset
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["annotations"][0]["category_id"] = coco["annotations"][0]["category_id"] % 4 + 1
    assert run_extract(data, cache, tiny).computed_images == 0
    assert Cache(cache).annotations("refcoco").objects.category[0] == coco["annotations"][0]["category_id"] - 1
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["annotations"][0]["bbox"][0] += 1
    assert run_extract(data, cache, tiny).computed_regions == 1
    old = features_of(cache, 2)
    shutil.copy(data / "images/3.jpg", data / "images/2.jpg")
    assert run_extract(data, cache, tiny).computed_regions == 4
    assert not np.array_equal(features_of(cache, 2), old)


def test_bad_input_is_one_message_and_leaves_the_cache_as_it_was(cli, data, tiny, tmp_path, monkeypatch):
    run_extract(data, tmp_path / "c", tiny, limit=5)
    before = snapshot(tmp_path / "c")
    (data / "relationships.json").write_text('[{"image_id": 1, "relationships": [{"predicate": "on"}]}]')
    (tmp_path / "broken.json").write_text("[{")
    shutil.copytree(data / "refcoco", tmp_path / "no-images/refcoco")

    def refused(message, **settings):
        result = cli("extract", *flags(**{**tiny, "data": data, "cache": "c", **settings}))
        assert result.code and message in result.err and len(result.err.splitlines()) == 1, result.err
        assert snapshot(tmp_path / "c") == before

    refused("is not a folder", data="nowhere")
    refused("make fetch DATASET=refcocog", dataset="refcocog")
    refused("Did you mean 'refcoco'", dataset="refcocco")
    refused("missing required field `subject`", dataset="vg")
    refused("not valid JSON", detections="broken.json")
    refused("40 of 40 images", data="no-images")
    refused("model.resize.scale is [128, 96] there and [85, 64] here", short_side=64)
    refused("precision is fp32 there and bf16 here", precision="bf16")
    refused("taps.c3 is [7, 7, 16] there and [2, 2, 16] here", grid=2)
    refused("Did you mean 'roi512'", taps="roi51")
    monkeypatch.setattr(LocalStorage, "free_bytes", lambda self: 1000)
    refused("1.0 kB free")


def test_a_dry_run_counts_and_writes_nothing(scenes, tiny, tmp_path):
    summary = run_extract(scenes, tmp_path / "c", tiny, dry_run=True)
    assert (summary.computed_images, summary.computed_regions) == (40, 160) and not (tmp_path / "c").exists()
    run_extract(scenes, tmp_path / "c", tiny)
    assert 0.5 < summary.expected_bytes / sum(part.stored_bytes for part in Cache(tmp_path / "c").snapshot.parts) < 2


def test_unreadable_images_are_recorded_and_tried_again(data, scenes, tiny, tmp_path):
    (data / "images/1.jpg").write_bytes(b"")
    (data / "images/2.jpg").write_text("<html>")
    (data / "images/3.jpg").write_bytes((scenes / "images/3.jpg").read_bytes()[:3000])
    (data / "images/4.jpg").unlink()
    summary = run_extract(data, tmp_path / "c", tiny)
    assert sorted(summary.failed) == [f"refcoco/{n}" for n in range(1, 5)] and summary.computed_images == 36
    assert Cache(tmp_path / "c").annotations("refcoco").objects_of(3).region.tolist() == [-1] * 4
    shutil.copytree(scenes / "images", data / "images", dirs_exist_ok=True)
    summary = run_extract(data, tmp_path / "c", tiny)
    assert (summary.failed, summary.computed_images) == ({}, 4)


def test_extraction_stops_when_most_images_cannot_be_decoded(data, tiny, tmp_path):
    for path in list((data / "images").iterdir())[:30]:
        path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="truncated"):
        run_extract(data, tmp_path / "c", tiny)


def test_detect_stores_sets_masks_and_maps(scene_cache, scenes, tiny):
    cache = Cache(scene_cache)
    dataset, found = cache.annotations("vg"), cache.annotations("vg.detections")
    assert len(found.objects) == 40 * 12 and all(found.objects.mask) and found.categories[0] == "circle"
    objects, whole = found.objects_of(1), cache.read_map(dataset.images.key[0])
    pooled = roi_align(torch.from_numpy(whole.values).float(), objects.box * np.tile(whole.scale, 2), 7)
    step = 2.0**-cache.recipe.mantissa_bits  # the map and the regions are each rounded by up to half of it
    np.testing.assert_allclose(cache.read("roi512", objects.region), pooled, rtol=step, atol=1e-3)
    assert run_extract(scenes, scene_cache, tiny, "refcoco,vg", detect=True).computed_images == 0


def test_annotated_boxes_get_the_proposals_that_overlap_them(data, tiny):
    run_extract(data, "c", tiny, detect=True, limit=1)
    part = Cache("c").snapshot.parts[0]
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["annotations"][1]["bbox"] = boxes.to_xywh(
            part.proposals[boxes.areas(part.proposals).argmax()] * 0.98
        ).tolist()
    assert run_extract(data, "c", tiny, limit=1).computed_regions == 1
    dataset = Cache("c").annotations("refcoco")
    overlapping = part.proposals[boxes.iou(part.proposals, dataset.objects.box[1]) > 0.7]
    assert 0 < len(overlapping) < len(part.proposals)
    np.testing.assert_array_equal(dataset.proposals.box[dataset.proposals.object == 1], overlapping)


def test_a_plain_folder_is_detected(scenes, scene_cache, tiny, tmp_path):
    run_extract(scenes / "images", tmp_path / "c", tiny, "images", detect=True, limit=2)
    ours = Cache(tmp_path / "c").annotations("images.detections").objects_of("1.jpg")
    np.testing.assert_allclose(ours.box, Cache(scene_cache).annotations("vg.detections").objects_of(1).box, atol=0.01)


def test_imported_detections_add_only_their_new_regions(scenes, tiny, tmp_path):
    run_extract(scenes, tmp_path / "c", tiny)
    parts, annotated = committed_parts(tmp_path / "c"), set_features(tmp_path / "c")
    known = json.loads((scenes / "refcoco/instances.json").read_text())["annotations"][0]["bbox"]
    rows = [{"image_id": 1, "category_id": 1, "score": 0.9, "bbox": box} for box in (known, [5, 5, 50, 50])]
    (tmp_path / "found.json").write_text(json.dumps(rows))
    assert run_extract(scenes, tmp_path / "c", tiny, detections="found.json").computed_regions == 1
    assert parts < committed_parts(tmp_path / "c")
    np.testing.assert_array_equal(set_features(tmp_path / "c"), annotated)
    np.testing.assert_array_equal(set_features(tmp_path / "c", "refcoco.detections")[0], annotated[0])


@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_repair_recomputes_only_the_damaged_part(cli, data, tiny, tmp_path, damage):
    run_extract(data, tmp_path / "c", tiny, part_images=10, taps="c4,map")
    whole, parts = set_features(tmp_path / "c"), committed_parts(tmp_path / "c")
    shard = tmp_path / "c/parts" / min(parts) / "c4/c.0.0.0.0"
    shard.write_bytes(b"?" + shard.read_bytes()[1:]) if damage == "flip" else shutil.rmtree(shard.parents[1])
    result = cli("verify", "--cache", "c")
    assert result.code == 1 and min(parts) in result.out
    shutil.move(data, "moved")
    before = snapshot(tmp_path / "c")
    assert "give --data" in cli("verify", "--cache", "c", "--repair").err and snapshot(tmp_path / "c") == before
    result = cli("verify", "--cache", "c", "--repair", "--data", "moved", "--json")
    assert result.code == 0 and json.loads(result.out)["recomputed_regions"] == 40
    assert len(committed_parts("c") - parts) == 1 and len(Cache(tmp_path / "c").snapshot.maps) == 40
    np.testing.assert_allclose(set_features(tmp_path / "c"), whole, rtol=0.07, atol=1e-3)


def test_a_program_can_extract_twice_and_keeps_its_settings():
    """In a process of its own, because this one has already imported Dask's `distributed`."""
    program = """
import logging, os, numcodecs.blosc
def state():
    return dict(os.environ), logging.getLogger("asyncio").level, numcodecs.blosc.use_threads
before = state()
from roicache.extract.extraction import Cluster
for workers in (None, 1):
    with Cluster("cpu", workers) as cluster:
        print(cluster.workers > 0)
import dask
print(state() == before)
print(dask.config.get("distributed.scheduler.allowed-failures"), logging.getLogger("distributed").level)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert printed.split() == ["True", "True", "True", "3", "20"]


def test_a_compact_cache_is_smaller_as_exact_and_stays_compact(scenes, tiny, tmp_path):
    for name, options in (("exact", {"mantissa_bits": 0}), ("usual", {}), ("compact", {"compact": True})):
        run_extract(scenes, tmp_path / name, tiny, limit=4, **options)
    exact, compact = set_features(tmp_path / "exact"), set_features(tmp_path / "compact")
    assert np.linalg.norm(compact - exact) < 0.03 * np.linalg.norm(exact)
    usual_bytes, compact_bytes = (
        Cache(tmp_path / name).snapshot.parts[0].tap_bytes("c4") for name in ("usual", "compact")
    )
    assert compact_bytes < 0.85 * usual_bytes
    assert run_extract(scenes, tmp_path / "compact", tiny, limit=6).computed_images == 2
    with pytest.raises(RecipeError, match="cell_step is absent there"):
        run_extract(scenes, tmp_path / "usual", tiny, compact=True)
    with pytest.raises(InputError, match="not both"):
        run_extract(scenes, tmp_path / "both", tiny, compact=True, mantissa_bits=4)


@pytest.mark.parametrize(
    ("image_count", "gpu_count", "core_count", "expected"),
    [
        (100_000, 0, 64, 1),
        (12, 8, 64, 1),
        (600, 8, 64, 2),
        (4000, 1, 16, 1),
        (100_000, 1, 16, 4),
        (100_000, 1, 2, 1),
        (100_000, 2, 16, 4),
    ],
)
def test_the_worker_count_follows_gpus_cores_and_job_size(image_count, gpu_count, core_count, expected):
    assert choose_worker_count(image_count, gpu_count, core_count, max_per_gpu=4) == expected


def test_one_worker_needs_no_dask_and_several_include_this_process(scenes, tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "distributed", None)
        run_extract(scenes, "one", tiny)
    monkeypatch.setattr("roicache.extract.workers.cluster.choose_worker_count", lambda *arguments: 2)
    local_parts, write_part = [], tasks.write_part
    monkeypatch.setattr(tasks, "write_part", lambda *arguments: local_parts.append(write_part(*arguments)))
    run_extract(scenes, "two", tiny, part_images=4)
    assert 0 < len(local_parts) < len(committed_parts("two")) == 10
    assert_same_features("two", "one")
