"""Files to a committed cache, and detection, against MMDetection as it comes and as a competent user would tune it."""

import dataclasses
import functools
import shutil
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from roicache.cache_schema import Cache, Recipe
from roicache.cache_schema.boxes import iou
from roicache.cache_schema.pixels import stored_size
from roicache.cache_schema.store.encoding import encode
from roicache.cache_schema.summary import summarise
from roicache.extract.backbones.rcnn import catalog
from roicache.extract.backbones.rcnn.network import build_model
from roicache.extract.backbones.rcnn.spec import resolve
from roicache.extract.extraction import extract
from roicache.extract.settings import MANTISSA_BITS, DetectorSettings
from roicache.extract.workers.device_loop import DeviceLoop
from roicache.extract.workers.jobs import ImageJob, Network, batch_order
from roicache.runtime.device import DTYPES, choose_device, fastest_precision

from .seeded import write_seeded_weights
from .stock import stock_detections, stock_features
from .stock_loop import annotated_images, default_taps, stock_loop
from .timing import compare, median_seconds
from .tuned_loop import tuned_loop

TAPS = ("c3", "c4")
# No threshold, so that seeded weights give the config's full 100 detections.
_ALL_DETECTIONS = ("model.test_cfg.rcnn.score_thr=0.0",)


def matrix_rate(device, precision):
    """FLOP/s of a large matrix product: the hardware's limit, as far as a network can meet it."""
    side = 2048 if device.type == "cpu" else 8192
    square = torch.randn(side, side, device=device).to(DTYPES[precision])
    return 2 * side**3 / median_seconds(lambda: square @ square, rounds=5)[0]


def from_nothing(settings):
    shutil.rmtree(settings.cache, ignore_errors=True)
    extract(settings)


def bench_extract(name, settings, rounds=3):
    """Both sides read the annotations, build the model and sync what they write. Imports are paid before either."""
    spec = resolve(settings)
    taps = default_taps(spec)
    build_model(spec)
    peer_file = Path(f"{settings.cache}.h5")
    ours, theirs = median_seconds(
        lambda: from_nothing(settings), lambda: stock_loop(settings, peer_file), rounds=rounds
    )
    cache, work = Cache(settings.cache), list(annotated_images(settings))
    peer_file.unlink()
    device, precision = choose_device(settings.device), cache.recipes[taps[0]].precision
    model, sample = build_model(spec).to(device), work[:: max(len(work) // 4, 1)]
    with FlopCounterMode(display=False) as counter:
        for _, path, boxes in sample:
            stock_features(model, spec, path, boxes, taps)
    flop_rate = counter.get_total_flops() / len(sample) * len(work) / ours
    stored = sum(size for tap, size in summarise(cache)["tap_bytes"].items() if tap != "map")
    return compare(
        name,
        "stock MMDetection loop writing HDF5",
        len(work) / ours,
        len(work) / theirs,
        "images/s",
        images=len(work),
        precision=precision,
        share_of_matrix_rate=flop_rate / matrix_rate(device, precision),
        bytes_per_region=stored // len(cache),
    )


def bench_tuned(name, settings, rounds=3):
    """For a ResNet C4 detector. As in `bench_extract`, each side does the whole job."""
    peer_file, precision = Path(f"{settings.cache}.h5"), fastest_precision(choose_device(settings.device))
    build_model(resolve(settings))
    ours, theirs = median_seconds(
        lambda: from_nothing(settings), lambda: tuned_loop(settings, precision, peer_file), rounds=rounds
    )
    peer_file.unlink()
    images = len(list(annotated_images(settings)))
    precisions = {"precision": Cache(settings.cache).recipes["c4"].precision, "peer_precision": precision}
    peer = "tuned PyTorch loop writing HDF5"
    return compare(name, peer, images / ours, images / theirs, "images/s", images=images, **precisions)


def loop_inputs(loop, spec, precision, settings, detect=False, **rounding):
    """The network and the jobs with which the device loop computes `c3` and `c4`."""
    shapes = loop.probe(spec, TAPS, precision, []).shapes
    network = Network(spec, precision, {tap: Recipe(taps={tap: shapes[tap]}, **rounding) for tap in TAPS})
    jobs = [
        ImageJob("", str(path), stored_size(path), boxes[:0] if detect else boxes, TAPS, detect)
        for _, path, boxes in annotated_images(settings)
    ]
    return network, sorted(jobs, key=batch_order([network]))


def _seeded_detector(detector, folder):
    write_seeded_weights(detector, folder / "seeded.pth")
    return resolve(DetectorSettings(detector=detector, weights=str(folder / "seeded.pth"), override=_ALL_DETECTIONS))


def bench_detect(name, detector, settings, folder, rounds=3):
    """Seeded weights, one precision, and built models. Ours also pools and compresses each detection's features."""
    spec, device = _seeded_detector(detector, folder), choose_device(settings.device)
    model, precision = build_model(spec).to(device), fastest_precision(device)
    model.cfg = catalog.load_config(detector, _ALL_DETECTIONS)

    def detect_with_peer():
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            return sum(len(stock_detections(model, job.path)) for job in jobs)

    with DeviceLoop(device) as loop:
        network, jobs = loop_inputs(loop, spec, precision, settings, detect=True, mantissa_bits=MANTISSA_BITS)
        compress = functools.partial(encode, recipes=network.recipes, ready=True)
        ours, theirs = median_seconds(
            lambda: sum(1 for _ in loop.process([network], jobs, {}, compress)),
            detect_with_peer,
            rounds=rounds,
        )
    rates = len(jobs) / ours, len(jobs) / theirs
    return compare(
        name, "inference_detector", *rates, "images/s", images=len(jobs), detector=detector, precision=precision
    )


def check_against_cpu(settings, folder, detector="mask-rcnn-r50-fpn", images=4):
    """The device's features and detections beside the CPU's in fp32. `theirs` is the least that passes."""
    device, few = choose_device(settings.device), dataclasses.replace(settings, limit=images)

    def computed(spec, where, precision, detect=False):
        with DeviceLoop(where) as loop:
            network, jobs = loop_inputs(loop, spec, precision, few, detect, dtype="float32")
            return list(loop.process([network], jobs, {}, lambda features: features))

    def row(name, value, least, unit):
        return compare(name, "the CPU in fp32", value, least, unit) | {
            "ours": value,
            "theirs": least,
            "passed": value >= least,
        }

    spec, cpu, rows = resolve(settings), torch.device("cpu"), []
    expected = computed(spec, cpu, "fp32")
    for precision in dict.fromkeys(("fp32", fastest_precision(device))):
        pairs = zip(computed(spec, device, precision), expected, strict=True)
        flat = [[torch.tensor(each.taps[tap]).flatten(1).double() for each in pair] for pair in pairs for tap in TAPS]
        worst = torch.cat([torch.cosine_similarity(*pair) for pair in flat]).min().item()
        rows.append(
            row(f"check-features-{precision}", worst, 0.99999 if precision == "fp32" else 0.999, "least cosine")
        )
    spec, is_found = _seeded_detector(detector, folder), []
    for ours, theirs in zip(*(computed(spec, where, "fp32", detect=True) for where in (device, cpu)), strict=True):
        overlap = iou(theirs.boxes[theirs.detections.region, None], ours.boxes[ours.detections.region])
        is_found.append(
            ((overlap > 0.99) & (theirs.detections.category[:, None] == ours.detections.category)).any(axis=1)
        )
    # Not all: a flat background gives nearly equal scores, and rounding then decides which of them NMS keeps.
    return [*rows, row("check-detections", float(np.concatenate(is_found).mean()), 0.9, "share found")]
