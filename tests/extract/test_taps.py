"""Taps that are added later, other backbones, and caches without pixels."""

import io
import json
import shutil
import sys

import numpy as np
import pytest
from hub_models import WIDTH, tiny_detr, tiny_dinov2, tiny_siglip
from simulated import SIM
from support import committed_parts, edited_json, run_extract, set_features, snapshot

from roicache.cache_schema import Cache, InputError, RecipeError, gc, remove, verify
from roicache.cache_schema.detections import detections_of
from roicache.extract import computing, detected
from roicache.extract.extraction import add_taps, extract
from roicache.extract.settings import ExtractSettings
from roicache.extract.workers import device_loop


def again(**settings):
    """With nothing but what the cache has recorded."""
    return extract(ExtractSettings(cache="c", **settings))


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=2.0**-3, atol=1e-3)


@pytest.fixture
def decodes(monkeypatch):
    """The files that the device loop decodes."""
    paths, load = [], device_loop.load_pixels
    monkeypatch.setattr(device_loop, "load_pixels", lambda path, key: paths.append(path) or load(path, key))
    return paths


def test_a_new_tap_rewrites_nothing_and_reaches_every_set(scenes, scene_cache, tiny):
    run_extract(scenes, "c", tiny, "refcoco,vg", taps="c3,c4", detect=True)
    before, old = snapshot("c"), Cache("c")
    summary = run_extract(scenes, "c", {}, taps="c3,c4,roi512,map")
    assert (summary.computed_taps, summary.computed_regions, summary.changed_sets) == (["roi512", "map"], len(old), [])
    after, cache = snapshot("c"), Cache("c")
    assert after.items() > before.items() and not any("/c3" in str(path) for path in after.keys() - before.keys())
    assert len(cache) == len(old) and list(old.taps) == ["c3", "c4"] and not verify("c").damaged
    for name in cache.sets:
        assert cache.taps_of(name) == ["c3", "c4", "roi512", "map"]
        assert_close(set_features("c", name, "roi512"), set_features(scene_cache, name, "roi512"))
    key = cache.annotations("vg").images.key[3]
    assert_close(cache.read_map(key).values, Cache(scene_cache).read_map(key).values)


def test_a_tap_appears_only_when_it_is_complete(scenes, scene_cache, tiny, monkeypatch):
    run_extract(scenes, "c", tiny)
    parts = committed_parts("c")

    def interrupt(reasons, tried):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(computing, "stop_if_most_failed", interrupt)
        again(taps="roi512", part_images=8)
    assert list(Cache("c").taps) == ["c3", "c4"] and not verify("c").damaged
    shutil.copytree("c", "abandoned")
    left = 40 - 8 * len(committed_parts("c") - parts)
    assert again(taps="roi512").computed_images == left <= 8
    assert_close(set_features("c", tap="roi512"), set_features(scene_cache, tap="roi512"))
    # Its parts are no use to another recipe, and `gc` takes them.
    assert run_extract(scenes, "abandoned", {}, taps="roi512", grid=2).computed_images == 40
    assert gc("abandoned").freed_bytes > 50_000 and not verify("abandoned").damaged
    assert set_features("abandoned", tap="roi512").shape[1:3] == (2, 2)


def test_backbones_share_one_decode_and_a_later_set_gets_them_all(data, tiny, decodes):
    backbones = (f"dino={tiny_dinov2()}", f"siglip={tiny_siglip()}")
    summary = run_extract(data, "c", tiny, backbone=backbones, limit=6)
    cache = Cache("c")
    assert list(cache.taps) == ["c3", "c4", "dino", "siglip"] and len(decodes) == summary.computed_images == 6
    assert (cache.taps["dino"], cache.taps["siglip"]) == ((7, 7, WIDTH), (1, 1, WIDTH))
    assert cache.recipes["siglip"].mantissa_bits is None and "text_tower" in cache.recipes["siglip"].source
    assert again(dataset="vg", data=str(data), limit=8).computed_images == 2
    assert Cache("c").taps_of("vg") == list(cache.taps)
    assert again(backbone=backbones, limit=6).computed_images == 0
    with pytest.raises(RecipeError, match=r"The tap dino .* model\.pool is map there and crop here"):
        again(backbone=backbones[:1], pool="crop")
    with pytest.raises(InputError, match="go with --backbone"):
        again(pool="crop")


def test_a_hub_backbone_and_detector_alone_need_no_mmdetection(scenes, monkeypatch, capsys):
    for name in [name for name in sys.modules if "backbones.rcnn" in name] + ["mmdet", "mmcv", "mmengine"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(detected, "DEFAULT_DETECTOR", tiny_detr())
    settings = {"taps": "siglip", "backbone": (f"siglip={tiny_siglip()}",)}
    assert run_extract(scenes / "images", "c", {}, "images", limit=3, dry_run=True, **settings).computed_images == 3
    run_extract(scenes / "images", "c", {}, "images", limit=3, **settings)
    assert "Boxes come from" in capsys.readouterr().err and list(Cache("c").taps) == ["siglip"]
    assert again(limit=5).computed_images == 2
    found = detections_of(cache := Cache("c"), cache.annotations("images"))
    assert found.detected_on.tolist() == [True] * 5 and found.origin == tiny_detr()
    assert cache.read("siglip_mean", found.annotations.objects.region_id).shape == (len(cache), WIDTH)


def test_an_accelerator_gives_the_same_cache(scenes, scene_cache, tiny, capsys):
    run_extract(scenes, "c", tiny, limit=4, part_images=2, device=SIM)
    ids = Cache("c").annotations("refcoco").objects.region_id
    assert_close(Cache("c").read("c4", ids), Cache(scene_cache).read("c4", ids))
    assert "on sim:0, with tiny.py in fp32" in capsys.readouterr().err


def test_a_grid_of_one_is_the_mean_stored_once(scenes, scene_cache, tiny):
    run_extract(scenes, "c", tiny, taps="c4", grid=1, limit=5)
    run_extract(scenes, "c", tiny, taps="c4,c3", grid=2, limit=5)
    assert run_extract(scenes, "c", tiny, taps="c4,c3", grid=2, limit=5).computed_images == 0
    cache, whole = Cache("c"), Cache(scene_cache)
    ids = cache.annotations("refcoco").objects.region_id
    assert (cache.taps["c4"][:2], cache.taps["c3"][:2]) == ((1, 1), (2, 2))
    assert not any("c4_mean" in str(path) for path in snapshot("c"))
    np.testing.assert_allclose(cache.read("c4_mean", ids), whole.read("c4_mean", ids), rtol=2e-3, atol=1e-4)
    np.testing.assert_array_equal(cache.read("c4", ids)[:, 0, 0], cache.read("c4_mean", ids))
    assert_close(cache.read("c3", ids).mean(axis=(1, 2), dtype=float), whole.read("c3_mean", ids))


def test_annotations_alone_need_no_photos_and_get_taps_later(data, scene_cache, tiny):
    shutil.move(data / "images", "away")
    summary = extract(ExtractSettings(data=str(data), cache="c", taps="none"))
    cache = Cache("c")
    assert (cache.taps, summary.failed, len(cache)) == ({}, {}, 160)
    assert cache.annotations("refcoco").objects.region.min() == 0 and again().changed_sets == []
    shutil.move("away", data / "images")
    run_extract(data, "c", tiny, taps="c4")
    assert_close(set_features("c"), set_features(scene_cache))


def test_a_tap_is_added_without_the_annotation_files(data, scene_cache, tiny):
    rows = [{"image_id": 1, "category_id": 1, "score": 0.9, "bbox": [5, 5, 50, 50]}]
    (data / "found.json").write_text(json.dumps(rows))
    run_extract(data, "c", tiny, detections=str(data / "found.json"))
    shutil.copytree(data / "images", "moved/images")
    shutil.rmtree(data)
    sets = snapshot("c/sets")
    with pytest.raises(InputError, match="cannot be used"):
        add_taps(ExtractSettings(cache="c", taps="roi512"))
    assert add_taps(ExtractSettings(cache="c", taps="roi512", data="moved")).computed_regions == 161
    assert snapshot("c/sets") == sets and "roi512" in Cache("c").taps_of("refcoco.detections")
    assert_close(set_features("c", tap="roi512"), set_features(scene_cache, tap="roi512"))


def test_a_set_that_grows_keeps_the_taps_that_are_not_named(data, tiny):
    run_extract(data, "c", tiny, limit=4)
    with edited_json(data / "refcoco/instances.json") as coco:
        coco["annotations"][0]["bbox"][0] += 1
    again(taps="roi512", limit=4)
    cache = Cache("c")
    assert cache.taps_of("refcoco") == ["c3", "c4", "roi512"] and len(cache) == 17
    (stale,) = np.setdiff1d(cache.regions(), cache.regions("roi512"))
    with pytest.raises(InputError, match="has no roi512 yet"):
        cache.read("roi512", [stale])
    assert np.isnan(cache.to_dask("roi512").compute(scheduler="sync")).any(axis=(1, 2, 3)).nonzero()[0] == [stale]


def test_removing_detections_and_a_tap_gives_the_disk_back(scene_cache, scenes, tiny, cli, monkeypatch):
    def size(folder):
        return sum(path.stat().st_size for path in snapshot(folder))

    before, whole = Cache(shutil.copytree(scene_cache, "c")), snapshot("c")
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdin", io.StringIO("n\n"))
        declined, unanswered = (cli("remove", "--cache", "c", "--tap", "c3") for _ in range(2))
    assert "the tap c3" in declined.err and "--yes" in unanswered.err and snapshot("c") == whole
    assert cli("remove", "--cache", "c", "--set", "vg", "--tap", "c3", "--yes").code == 0
    assert list(Cache("c").sets) == ["refcoco", "refcoco.detections"] and not gc("c").items
    assert again().computed_images == 0 and not verify("c").damaged
    remove("c", ["refcoco.detections"])
    run_extract(scenes, "fresh", tiny, taps="c4,roi512,map")
    assert size("c") < 1.03 * size("fresh") and not committed_parts("c") & committed_parts(scene_cache)
    cache, regions = Cache("c"), before.annotations("refcoco").objects.region
    np.testing.assert_array_equal(cache.read("c4", regions), set_features(scene_cache))
    key = cache.annotations("refcoco").images.key[7]
    np.testing.assert_array_equal(cache.read_map(key).values, Cache(scene_cache).read_map(key).values)
    assert again(taps="c3").computed_regions == 160
    assert_close(set_features("c", tap="c3"), set_features(scene_cache, tap="c3"))
