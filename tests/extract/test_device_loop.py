import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hub_models import tiny_siglip
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from networks import exact_network
from PIL import Image
from simulated import SIM, counting, memory_limit
from support import run_extract, set_features

from benchmarks.seeded import write_seeded_weights
from roicache.cache_schema import InputError, Recipe
from roicache.cache_schema.masks import decode_mask, encode_mask
from roicache.cache_schema.pixels import load_pixels
from roicache.cache_schema.store.encoding import to_stored
from roicache.extract.backbones.hub.spec import resolve_backbones
from roicache.extract.backbones.rcnn.pasting import pasted
from roicache.extract.backbones.rcnn.spec import resolve
from roicache.extract.settings import DetectorSettings
from roicache.extract.workers import device_loop
from roicache.extract.workers.device_loop import DeviceLoop
from roicache.extract.workers.finishing import regridded, rounded
from roicache.extract.workers.jobs import ImageJob, Network, worth_tuning
from roicache.runtime.device import choose_device
from roicache.runtime.errors import RoicacheError

CPU = torch.device("cpu")
TAPS = ("c3", "c4", "map")
BOXES = np.float32([[10, 20, 120, 150], [0, 0, 256, 180], [200.5, 7.25, 203, 170]])
FEW = ("model.test_cfg.rpn.max_per_img=10", "model.test_cfg.rcnn.max_per_img=3")
TINY_C4 = """
_base_ = "mmdet::mask_rcnn/mask-rcnn_r50-caffe-c4_1x_coco.py"
model = dict(
    backbone=dict(base_channels=16, stem_channels=16),
    rpn_head=dict(in_channels=256, feat_channels=8),
    roi_head=dict(
        shared_head=dict(stage=1),
        bbox_roi_extractor=dict(out_channels=256),
        bbox_head=dict(in_channels=512, num_classes=4),
        mask_head=dict(in_channels=512, conv_out_channels=8, num_classes=4),
    ),
)
"""


@pytest.fixture(scope="module")
def specs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c4")
    (folder / "c4.py").write_text(TINY_C4)
    write_seeded_weights(str(folder / "c4.py"), folder / "c4.pth")
    c4 = {"detector": str(folder / "c4.py"), "weights": str(folder / "c4.pth"), "short_side": 64}
    return {name: resolve(DetectorSettings(**each, override=FEW)) for name, each in (("fpn", tiny), ("c4", c4))}


@pytest.fixture(scope="module")
def loop_of():
    """A loop keeps only the backbones that it last used, so each model gets one."""
    loops = {}
    yield lambda name, device="cpu": loops.setdefault((name, device), DeviceLoop(choose_device(device), 1))
    for loop in loops.values():
        loop.close()


def jobs_of(folder, count, taps=TAPS, detect=False):
    paths = [folder / f"images/{number + 1}.jpg" for number in range(count)]
    sizes = [load_pixels(path).shape[1::-1] for path in paths]
    return [
        ImageJob("", str(path), size, BOXES[: (row + 2) % 4], taps, detect)
        for row, (path, size) in enumerate(zip(paths, sizes))
    ]


def features_of(loop, networks, jobs):
    return list(loop.process(networks, jobs, {}, lambda features: features))


def assert_same(ours, theirs):
    assert ours.taps.keys() == theirs.taps.keys()
    np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.01)
    np.testing.assert_allclose(ours.proposals, theirs.proposals, atol=0.01)
    for tap, values in theirs.taps.items():
        np.testing.assert_allclose(ours.taps[tap], values, atol=1e-3 * np.abs(values).max())
    if theirs.map:
        np.testing.assert_allclose(ours.map.values, theirs.map.values, atol=1e-3)
    if theirs.detections is not None:
        assert ours.detections.category.tolist() == theirs.detections.category.tolist()
        np.testing.assert_allclose(ours.detections.score, theirs.detections.score, atol=1e-4)
        for pair in zip(ours.detections.mask, theirs.detections.mask):
            first, second = (decode_mask(mask, json.loads(mask)["size"][::-1]) for mask in pair)
            assert (first != second).sum() <= 2  # a pixel can sit on the threshold


@pytest.mark.parametrize("detect", [False, True])
@pytest.mark.parametrize("name", ["fpn", "c4"])
def test_a_simulated_batch_gives_what_the_cpu_gives_for_each_photo_alone(name, detect, specs, loop_of, data):
    if name == "fpn":  # a smaller photo with the same padded size
        Image.open(data / "images/2.jpg").resize((256, 180)).save(data / "images/2.jpg")
    jobs, network = jobs_of(data, 3, detect=detect), exact_network(loop_of(name), specs[name], TAPS)
    for job, ours in zip(jobs, features_of(loop_of(name, SIM), [network], jobs), strict=True):
        assert_same(ours, loop_of(name).photo([network], load_pixels(Path(job.path)), job.boxes, detect))
        assert not detect or len(ours.detections) == 3


@pytest.mark.parametrize(("detect", "waits"), [(False, 1), (True, 4)])
@pytest.mark.parametrize("name", ["fpn", "c4"])
def test_an_extra_photo_in_a_simulated_batch_costs_no_download_or_wait(name, detect, waits, specs, loop_of, scenes):
    loop = loop_of(name, SIM)
    network, counted = exact_network(loop, specs[name], TAPS, dtype="float16", mantissa_bits=3), []
    for photos in (1, 2, 5):
        jobs = [dataclasses.replace(job, boxes=BOXES) for job in jobs_of(scenes, photos, detect=detect)]
        with counting() as counts:
            assert len(features_of(loop, [network], jobs)) == photos
        counted.append(counts)
    _, few, many = counted  # the first starts the loop
    assert many.operations - few.operations <= 3 * 3
    assert (many.uploads, many.downloads, many.waits) == (few.uploads, few.downloads, few.waits)
    assert many.waits == waits and (detect or many.uploads == many.downloads == 1), many


def test_a_simulated_batch_that_does_not_fit_is_halved(specs, loop_of, scenes):
    network, jobs = exact_network(loop_of("fpn"), specs["fpn"], TAPS), jobs_of(scenes, 6)
    with DeviceLoop(choose_device(SIM), 1) as loop:
        whole = features_of(loop, [network], jobs)
        with counting() as counts:
            features_of(loop, [network], jobs[:2])
        with memory_limit(0), pytest.raises(RoicacheError, match="One image does not fit"):
            features_of(loop, [network], jobs[:1])
        with counting() as idle, memory_limit(counts.peak_bytes - idle.peak_bytes), counting() as tight:
            halved = features_of(loop, [network], jobs)
    assert tight.downloads > 1
    for pair in zip(halved, whole, strict=True):
        assert_same(*pair)


def test_a_whole_extraction_on_the_simulator_stores_what_the_cpu_stores(tiny, scenes, tmp_path):
    for device in ("cpu", SIM):
        run_extract(scenes, tmp_path / device, tiny, limit=6, detect=True, device=device, precision="fp32")
    for name in ("refcoco", "refcoco.detections"):
        ours, theirs = (set_features(tmp_path / device, name) for device in (SIM, "cpu"))
        assert (ours != theirs).mean() < 0.001  # a value can sit between two roundings
        np.testing.assert_allclose(ours, theirs, rtol=0.13, atol=1e-3)


def test_backbones_share_one_decode_and_all_get_the_detections(specs, scenes, monkeypatch):
    decoded = []
    monkeypatch.setattr(device_loop, "load_pixels", lambda path, key: decoded.append(path) or load_pixels(path))
    (crops,) = resolve_backbones([f"clip={tiny_siglip()}"], pool=None, crop_size=None, short_side=None)
    jobs = [
        dataclasses.replace(job, taps=taps, detect=detect)
        for job, taps, detect in zip(jobs_of(scenes, 4), [("c4", "clip"), ("clip",), ("clip",), ("c4",)], [0, 0, 1, 0])
    ]
    with DeviceLoop(CPU, 1) as loop:
        networks = [exact_network(loop, specs["fpn"], ["c4"]), exact_network(loop, crops, ["clip"])]
        found = features_of(loop, networks, jobs)
        alone = loop.photo(networks[1:], load_pixels(Path(jobs[2].path)), found[2].boxes)
    assert len(decoded) == 4
    assert [sorted(each.taps) for each in found] == [["c4", "c4_mean", "clip"], ["clip"], ["clip"], ["c4", "c4_mean"]]
    assert len(found[2].boxes) == 3
    np.testing.assert_allclose(found[2].taps["clip"], alone.taps["clip"], atol=1e-5)


@pytest.mark.parametrize("grid", [1, 3, 10])
def test_a_grid_keeps_a_regions_mean(grid, specs, loop_of, scenes):
    loop, pixels = loop_of("c4"), load_pixels(scenes / "images/1.jpg")
    usual, ours = (
        loop.photo([exact_network(loop, specs["c4"], ["c3", "c4"], grid=side)], pixels, BOXES).taps
        for side in (None, grid)
    )
    assert ours["c3"].shape == (3, grid, grid, 256) and ours["c4"].shape == (3, grid, grid, 512)
    assert ("c3_mean" in ours) == (grid > 1)
    means = ours["c3"].mean(axis=(1, 2)), usual["c3_mean"]
    np.testing.assert_allclose(*means, atol=1e-5 if grid < 7 else 0.05 * means[1].max())  # a finer grid samples anew


def test_regridding_by_hand():
    ramp = torch.arange(9.0).view(1, 3, 3, 1)
    torch.testing.assert_close(regridded(ramp, 2, 2).flatten(), torch.tensor([4, 8, 16, 20]) / 3)


ROUNDINGS = [
    {"mantissa_bits": 3},
    {"mantissa_bits": 10},
    {},
    {"cell_step": 0.09},
    {"dtype": "float32", "mantissa_bits": 5},
]
edges = st.sampled_from([0.0, -0.0, 1.0625, 1.1875, 6e-8, 61440.0, 63480.0, 63488.0, -65519.0, 65520.0, np.inf, np.nan])


@pytest.mark.parametrize("rounding", ROUNDINGS)
@given(arrays(np.float32, (2, 5), elements=st.floats(-100, 100, width=32)), edges)
def test_rounding_on_the_device_is_the_stores_bit_for_bit(rounding, values, edge):
    values[0, 0], recipe = edge, Recipe(taps={"x": (1, 1, 5)}, **rounding)
    ours, is_finite = rounded(torch.tensor(values), recipe.dtype, recipe.mantissa_bits, recipe.cell_step)
    if is_finite:
        assert ours.numpy().tobytes() == to_stored(values, recipe, "x").tobytes()
    else:
        with pytest.raises(InputError, match="NaN, infinite or too large"):
            to_stored(values, recipe, "x")


def test_features_that_overflow_are_refused(tiny, scenes):
    spec = resolve(DetectorSettings(**tiny, override=("model.data_preprocessor.std=[1e-6, 1e-6, 1e-6]",)))
    with DeviceLoop(CPU, 1) as loop, pytest.raises(InputError, match="c3 are NaN, infinite or too large for float16"):
        features_of(loop, [exact_network(loop, spec, ["c3"], dtype="float16")], jobs_of(scenes, 1, ("c3",)))


@pytest.mark.parametrize("layer", ["rpn_head.rpn_cls", "rpn_head.rpn_reg", "roi_head.bbox_head.fc_cls"])
def test_heads_that_give_nan_are_not_taken_to_find_nothing(layer, tiny, scenes):
    checkpoint = torch.load(tiny["weights"])
    checkpoint["state_dict"][f"{layer}.bias"].fill_(torch.nan)
    torch.save(checkpoint, "diverged.pth")
    network = Network(resolve(DetectorSettings(detector=tiny["detector"], weights="diverged.pth")), "fp32", {})
    with pytest.raises(InputError, match="heads give NaN"):
        DeviceLoop(CPU).photo([network], load_pixels(scenes / "images/1.jpg"), BOXES, detect=True)


@given(st.lists(st.integers(0, 160), min_size=4, max_size=4), st.integers(0, 9), st.sampled_from([0.3, 0.5]))
def test_a_mask_is_pasted_as_mmdetection_pastes_it(tiny, corners, seed, threshold):
    from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

    box = np.sort(np.reshape(corners, (2, 2)) / 4, axis=0).clip(0, (40, 30)).ravel().astype(np.float32)
    chances = np.random.default_rng(seed).uniform(0.1 * seed, 1, (6, 6)).astype(np.float32)
    window, place = _do_paste_mask(torch.tensor(chances)[None, None], torch.tensor(box)[None], 30, 40)
    expected = torch.zeros(30, 40)
    expected[place] = window[0]
    mask = pasted(chances, box, (40, 30), threshold)
    pixels, is_clear = decode_mask(mask, np.array([40, 30])), ((expected - threshold).abs() > 1e-5).numpy()
    assert (pixels == (expected >= threshold).numpy())[is_clear].all()
    assert mask == encode_mask(pixels)


def test_a_job_leaves_pytorchs_switches_as_they_were(specs, scenes):
    def switches():
        with ThreadPoolExecutor(1) as new_thread:
            threads = torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()
        return threads, torch.backends.cudnn.benchmark, torch.get_rng_state().tolist()

    before, during = switches(), []
    with DeviceLoop(CPU, 4 * (torch.get_num_threads() + 1)) as loop:
        network, note = exact_network(loop, specs["fpn"], TAPS), lambda _: torch.backends.cudnn.benchmark
        during += loop.process([network], jobs_of(scenes, 1), {}, note, tune=True)
        assert switches() == before and during == [True]


def test_only_a_size_that_a_worker_meets_thousands_of_times_is_tuned():
    common, rare = (ImageJob("", "", size, BOXES, TAPS) for size in ((640, 480), (640, 481)))
    jobs = [common] * 15_000 + [rare] * 100
    assert [worth_tuning(jobs, 1)(part) for part in ([common], [common, rare])] == [True, False]
    assert not worth_tuning(jobs, 2)([common])
