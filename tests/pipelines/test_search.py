"""`search`: its ranking against a plain one, and its index against a cache that changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from hub_models import tiny_detr, tiny_siglip
from PIL import Image
from simulated import SIM

from roicache import Cache
from roicache.cache_schema.boxes import iou
from roicache.extract.backbones.hub.backbone import CropBackbone
from roicache.extract.backbones.hub.detector import HubDetector
from roicache.pipelines.photo import RegionSearch, search, search_index


@pytest.fixture
def photos(scenes):
    Path("photos").mkdir()
    for number in range(1, 5):
        shutil.copy(scenes / f"images/{number}.jpg", "photos")
    return Path("photos")


def searching(**options):
    return RegionSearch("photos", backbone=tiny_siglip(), detections=tiny_detr(), precision="fp32", **options)


def test_the_ranking_is_that_of_a_plain_loop(photos):
    regions = searching()
    found = regions.cache.annotations("images.detections")
    objects, names = found.objects, regions._embed(found.categories).numpy()
    query, everyday = regions._embed(["red star"]).numpy()[0], regions._everyday.numpy()
    scores = []
    for region, category, confidence in zip(objects.region, objects.category, objects.score):
        vector = regions.cache.read("siglip", [region]).ravel().astype(float)
        vector /= np.linalg.norm(vector)
        baseline = search._TEMPERATURE * np.log(np.exp(everyday @ vector / search._TEMPERATURE).sum())
        likeness = np.exp((names[category] @ query - 1) / search._CLASS_FADE)
        scores.append(vector @ query - baseline + search._CLASS_WEIGHT * confidence * likeness)
    kept = []
    for row in np.argsort(scores)[::-1]:
        rivals = [other for other in kept if objects.image[other] == objects.image[row]]
        if not (iou(objects.box[row], objects.box[rivals]) > 0.7).any():
            kept.append(row)
    assert 5 < len(kept) < len(objects)
    for top in (3, 1000):
        hits = regions.find("red star", top)
        assert [hit["region_id"] for hit in hits] == objects.region_id[kept[:top]].tolist()
        assert [hit["score"] for hit in hits] == pytest.approx([scores[row] for row in kept[:top]], abs=2e-4)
    (same,) = regions.like(hits[4]["image"], hits[4]["box"], 1)
    assert same["region_id"] == hits[4]["region_id"] and same["score"] == pytest.approx(1, abs=1e-3)


def test_the_index_follows_the_photos(photos, monkeypatch):
    def names(regions):
        return {Path(hit["image"]).name for hit in regions.find("star", 1000)}

    first = searching()
    hits, index = first.find("star"), Path(first.cache.url + ".search")
    files = {path: path.stat().st_mtime_ns for path in index.iterdir()}
    with monkeypatch.context() as patch:
        patch.delattr(HubDetector, "run")
        patch.delattr(CropBackbone, "run")
        assert searching().find("star") == hits and files == {path: path.stat().st_mtime_ns for path in index.iterdir()}
        next(index.glob("*vectors.npy")).write_bytes(b"")
        assert searching().find("star") == hits
        (photos / "1.jpg").rename(photos / "renamed.jpg")
        (photos / "2.jpg").unlink()
        assert names(searching()) == {"renamed.jpg", "3.jpg", "4.jpg"}
    before = {hit["region_id"] for hit in hits if hit["image"].endswith("3.jpg")}
    Image.open(photos / "3.jpg").rotate(180).save(photos / "3.jpg")
    assert not before & {hit["region_id"] for hit in searching().find("star", 1000)}
    assert len(list(index.iterdir())) == len(files)
    assert dict(zarr.open_group(first.cache.url, mode="r").members(max_depth=None))
    moved = photos.rename("moved")
    RegionSearch(moved, first.cache.url, detections=tiny_detr(), precision="fp32")
    assert Path(RegionSearch(cache=first.cache.url).find("star")[0]["image"]).is_file()


def test_the_command_writes_lines_and_a_page(cli, photos):
    (photos / "1.jpg").rename(photos / "<img src=x>.jpg")
    models = ("--backbone", tiny_siglip(), "--detections", tiny_detr())
    found = json.loads(cli("search", "<script>a star", "--data", photos, "--cache=cache", "--json", *models).out)
    page = Path(found["page"]).read_text()
    assert [json.loads(line) for line in Path(found["out"]).read_text().splitlines()] == found["hits"]
    assert page.count("<img") == page.count("data:image/jpeg") == len(found["hits"]) and "<script" not in page
    assert Cache("cache").read("siglip", [found["hits"][0]["region_id"]]).any()
    assert found["hits"][0]["detector"] == tiny_detr()
    example = shutil.copy(photos / "2.jpg", "example.jpg")
    shutil.rmtree(photos)
    assert cli("search", "--like", example, "--box=9,9,90,90", "--cache=cache", "--out=like.jsonl").code == 0
    assert "Photo not at hand" in Path("like.html").read_text()
    Path("empty").mkdir()
    for arguments, message in (
        (["star"], "where to look"),
        (["--cache=cache"], "Give a sentence"),
        (["?", "--cache=cache"], "no words"),
        (["star", "--data=example.jpg"], "not a folder"),
        (["star", "--data=empty", *models], "empty"),
        (["star", "--cache=nowhere"], "no cache"),
        (["--like=none.jpg", "--cache=cache"], "missing"),
    ):
        result = cli("search", *arguments)
        assert result.code and message in result.err.splitlines()[-1]


def test_on_an_accelerator(photos):
    ours, theirs = searching(cache="device", device=SIM).find("star", 5), searching().find("star", 5)
    assert [hit["score"] for hit in ours] == pytest.approx([hit["score"] for hit in theirs], abs=2e-3)


def test_an_index_of_several_tiles_and_blocks_gives_each_regions_similarity(photos, monkeypatch):
    monkeypatch.setattr(search_index, "_TILE", 5)
    monkeypatch.setattr(search_index, "_BLOCK", 10)
    regions = searching()
    (query,) = regions._embed(["red star"])
    vectors = search._unit(regions.cache.read("siglip", regions.index.regions["number"]))
    assert len(vectors) > 10 and len(vectors) % 5
    np.testing.assert_allclose(regions.index.compute_similarities(query), vectors @ query, atol=2e-3)
