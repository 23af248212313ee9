"""What only a device does with its inputs: cropping, and copies on side streams."""

import threading

import numpy as np
import pytest
import torch
from hub_models import tiny_dinov2, tiny_siglip
from hypothesis import given
from hypothesis import strategies as st
from networks import exact_network
from PIL import Image
from simulated import SIM, StreamRaceError, counting
from support import run_extract, set_features

from roicache.extract.backbones.hub import crops
from roicache.extract.backbones.hub.spec import resolve_backbone
from roicache.extract.workers.device_loop import DeviceLoop
from roicache.extract.workers.jobs import ImageJob
from roicache.runtime import transfers
from roicache.runtime.device import choose_device

CPU = torch.device("cpu")


def write_jobs(directory, sizes, taps):
    """Noise images. Some boxes touch the edges."""
    rng, jobs = np.random.default_rng(0), []
    for index, (width, height) in enumerate(sizes):
        path = directory / f"{index}.png"
        Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(path)
        boxes = np.float32([[0, 0, 1, 1], [0.8, 0.7, 1, 1], [0.1, 0.2, 0.5, 0.6]]) * np.float32([width, height] * 2)
        jobs.append(ImageJob("", str(path), (width, height), boxes, taps))
    return jobs


def compute_features(device, spec, jobs):
    with DeviceLoop(choose_device(device), 1) as loop:
        network = exact_network(loop, spec, jobs[0].taps)
        with counting() as counts:
            return list(loop.process([network], jobs, {}, lambda features: features)), counts


@st.composite
def corners_in(draw, width, height):
    x1, y1 = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    return [x1, y1, draw(st.integers(x1 + 1, width)), draw(st.integers(y1 + 1, height))]


@pytest.mark.parametrize("resample", crops.FILTERS)
@given(st.lists(corners_in(150, 40), max_size=3), st.lists(corners_in(31, 200), min_size=1, max_size=3), st.booleans())
def test_crops_equal_pillows_except_for_rounding_ties(resample, first_corners, second_corners, one_box_per_group):
    rng, size = np.random.default_rng(0), (24, 16)
    images = [rng.integers(0, 256, shape, np.uint8) for shape in ((40, 150, 3), (200, 31, 3))]
    corners, image_index = first_corners + second_corners, np.repeat([0, 1], [len(first_corners), len(second_corners)])
    with pytest.MonkeyPatch.context() as patch:
        if one_box_per_group:
            patch.setattr(crops, "_GROUP_PIXELS", 1)
        actual = crops.resize_crops(images, np.array(corners), image_index, size, resample, CPU)
    for actual_crop, index, box in zip(actual.numpy().astype(int), image_index, corners, strict=True):
        # One axis at a time, because the order of Pillow's passes depends on its version.
        expected = Image.fromarray(images[index]).crop(box)
        for target_size in ((size[0], expected.height), size):
            expected = expected.resize(target_size, Image.Resampling[resample.upper()])
        assert np.abs(actual_crop - np.asarray(expected)).max() <= 2  # a tie in each of the two passes


def test_a_device_gets_each_image_once_and_gives_the_cpus_crop_features(tmp_path, monkeypatch):
    spec = resolve_backbone("crops", tiny_siglip())
    jobs = write_jobs(tmp_path, [(90, 60), (41, 77), (200, 150)], spec.taps)
    expected, _ = compute_features(CPU, spec, jobs)
    monkeypatch.delattr(Image.Image, "crop")
    actual, counts = compute_features(SIM, spec, jobs)
    assert counts.uploads == counts.downloads == counts.waits == 1
    vectors = (torch.tensor(np.concatenate([image.taps["crops"] for image in each])) for each in (actual, expected))
    assert torch.cosine_similarity(*vectors, dim=-1).min() > 0.999


def test_the_simulator_catches_a_position_embedding_that_is_shared_between_streams():
    device = choose_device(SIM)
    backbone = resolve_backbone("dino", tiny_dinov2()).build("fp32", device)
    batch = [backbone.resize(np.zeros((60, 90, 3), np.uint8), np.float32([[0, 0, 9, 9]]))]
    torch.sim.synchronize()
    with torch.sim.stream(torch.sim.Stream()):
        backbone.run(batch, {"dino": 7})
    with torch.sim.stream(torch.sim.Stream()), pytest.raises(StreamRaceError):
        backbone.run(batch, {"dino": 7})


def test_threads_that_meet_a_new_size_together_do_not_race(scenes, tiny, monkeypatch):
    """Both threads launch a batch before either waits, and every copy goes through a side stream."""
    monkeypatch.setattr(transfers, "_MIN_OVERLAPPED_BYTES", 0)
    monkeypatch.setattr("roicache.extract.workers.batching._DEVICE_BATCH_PIXELS", 1)
    both_launched, copy_to_host = threading.Barrier(2, timeout=60), transfers._copy_to_host

    def copy_when_both_launched(packed):
        both_launched.wait()
        return copy_to_host(packed)

    settings = {"limit": 2, "taps": "c4,dino", "backbone": (f"dino={tiny_dinov2()}",)}
    run_extract(scenes, "cpu", tiny, **settings)
    monkeypatch.setattr(transfers, "_copy_to_host", copy_when_both_launched)
    run_extract(scenes, SIM, tiny, **settings, device=SIM)
    for tap in ("c4", "dino"):
        np.testing.assert_allclose(set_features(SIM, tap=tap), set_features("cpu", tap=tap), rtol=0.13, atol=1e-3)
