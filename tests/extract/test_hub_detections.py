"""`--detections hf://REPO`: a hub detector against the library's own pipeline, and what it keeps in a cache."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import zarr
from hub_models import tiny_detr, tiny_dinov2
from PIL import Image
from simulated import SIM, counting, memory_in_use, memory_limit
from support import SAMPLES, edited_json, needs_samples

from roicache.cache_schema import Cache
from roicache.cache_schema.boxes import clip, iou
from roicache.extract import hub_detections
from roicache.extract.backbones.hub.detector import MIN_SCORE, HubDetector, HubDetectorSpec
from roicache.extract.extraction import extract
from roicache.extract.settings import ExtractSettings
from roicache.runtime.device import choose_device
from roicache.runtime.errors import InputError
from roicache.runtime.pretrained import Pretrained


def assert_as_the_pipeline(source, image, boxes, scores, names):
    pipeline = transformers.pipeline("object-detection", source, device="cpu")
    theirs = sorted(pipeline(image, threshold=MIN_SCORE), key=lambda found: -found["score"])
    assert len(theirs) >= 2 and names == [found["label"] for found in theirs]
    np.testing.assert_allclose(scores, [found["score"] for found in theirs], atol=1e-3)
    corners = clip(np.array([list(found["box"].values()) for found in theirs], np.float32), image.size)
    np.testing.assert_allclose(boxes, corners, atol=1.01)  # the pipeline cuts the fractions off


@pytest.fixture
def photos(scenes):
    Path("photos").mkdir()
    for number in range(1, 7):
        shutil.copy(scenes / f"images/{number}.jpg", "photos")
    Image.open("photos/6.jpg").rotate(90, expand=True).save("photos/6.jpg")
    return Path("photos")


@pytest.fixture
def detected(monkeypatch):
    """The size of each batch that the detector has run."""
    batches, run = [], HubDetector.run
    monkeypatch.setattr(HubDetector, "run", lambda self, batch: batches.append(len(batch)) or run(self, batch))
    return batches


def detect(source=None, cache="cache", device="cpu"):
    backbone = {"taps": "x", "backbone": (f"x={tiny_dinov2()}",), "precision": "fp32", "device": device}
    settings = ExtractSettings(
        dataset="images", data="photos", cache=cache, detections=source or tiny_detr(), **backbone
    )
    return extract(settings), Cache(cache).annotations("images.detections")


def test_batched_boxes_are_the_pipeline_s(photos, detected):
    _, found = detect()
    assert max(detected) > 1 and found.notes["detector"] == tiny_detr() and found.notes["trained_on"] == "unknown"
    for name in ("2.jpg", "6.jpg"):
        objects = found.objects_of(name)
        names = [found.categories[category] for category in objects.category]
        assert_as_the_pipeline(tiny_detr(), Image.open(photos / name), objects.box, objects.score, names)
    assert Cache("cache").read("x", found.objects.region).any(axis=(1, 2, 3)).all()


@needs_samples
def test_the_real_detr():
    """At a smaller size than its own, to be quick."""
    folder = shutil.copytree(Pretrained.locate(hub_detections.DEFAULT_DETECTOR).folder, Path("detr"))
    with edited_json(folder / "preprocessor_config.json") as settings:
        settings["size"]["shortest_edge"] = 240
    spec = HubDetectorSpec.resolve("detr")
    image = Image.open(min((SAMPLES / "refcoco-masks").rglob("*.jpg"))).convert("RGB")
    found = HubDetector(spec, torch.device("cpu"), "fp32").detect(np.asarray(image))
    assert_as_the_pipeline("detr", image, found.boxes, found.scores, [spec.classes[row] for row in found.categories])
    mixed = HubDetector(spec, torch.device("cpu"), "bf16").detect(np.asarray(image))
    assert iou(found.boxes[:2, None], mixed.boxes).max(axis=1).min() > 0.97 and spec.trained_on == "COCO"


def test_a_content_is_detected_once_even_across_a_stop(photos, detected, monkeypatch):
    shutil.copy(photos / "1.jpg", photos / "copy.jpg")
    keep = hub_detections._keep

    def keep_and_stop(*arguments):
        keep(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hub_detections, "_keep", keep_and_stop)
        detect()
    assert 0 < sum(detected) < 6
    _, found = detect()
    assert sum(detected) == 6 and np.array_equal(found.objects_of("1.jpg").region, found.objects_of("copy.jpg").region)
    assert dict(zarr.open_group("cache", mode="r").members(max_depth=None))
    shutil.rmtree("cache/found")
    Image.open(photos / "1.jpg").rotate(180).save(photos / "new.jpg")
    assert detect()[0].computed_images == 1 and sum(detected) == 7
    other = shutil.copytree(tiny_detr(), Path("other"))
    with edited_json(other / "preprocessor_config.json") as settings:
        settings["size"]["shortest_edge"] = 48
    assert not np.array_equal(detect("other")[1].objects.box[:5], found.objects.box[:5]) and sum(detected) == 14


def test_a_torn_photo_and_a_strip_stop_nothing(photos):
    (photos / "torn.jpg").write_bytes((photos / "1.jpg").read_bytes()[:2000])
    Image.new("RGB", (3000, 1)).save(photos / "strip.png")
    summary, found = detect()
    assert [name.rpartition("/")[2] for name in summary.failed] == ["torn.jpg"]
    assert not len(found.objects_of("strip.png")) and len(found.objects_of("3.jpg"))
    with pytest.raises(InputError, match="not an object detector"):
        detect(tiny_dinov2(), "other")


def test_on_an_accelerator(photos):
    ours, theirs = detect(cache="device", device=SIM)[1].objects, detect()[1].objects
    np.testing.assert_allclose(ours.box, theirs.box, atol=0.05)
    detector = HubDetector(HubDetectorSpec.resolve(tiny_detr()), choose_device(SIM))
    photo, costs = detector.resize(np.asarray(Image.open(photos / "1.jpg"))), []
    for size in (2, 8):
        with counting() as counts:
            detector.run([photo] * size)
        costs.append(counts)
    assert costs[1].operations <= costs[0].operations + 3 * 6
    assert costs[1].uploads == 1 and costs[1].waits <= 4 and costs[1].downloads == costs[0].downloads
    with memory_limit(memory_in_use() + 1_000_000), pytest.raises(torch.OutOfMemoryError):
        detector.run([photo] * 16)
    with memory_limit(memory_in_use() + 1_000_000):
        assert len(hub_detections._in_halves_if_need_be(detector, [photo] * 16)) == 16
