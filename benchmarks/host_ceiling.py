"""How fast the host could feed a network that took no time, beside a loop that does only what cannot be left out."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import threading
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from roicache.cache_schema.recipe import MEAN_SUFFIX
from roicache.cache_schema.store.zarr_format import encode_chunk
from roicache.extract.backbones.protocol import BatchOutput
from roicache.extract.backbones.rcnn.spec import DetectorSpec, resolve
from roicache.extract.settings import MANTISSA_BITS
from roicache.extract.workers import batching, finishing
from roicache.extract.workers.device_loop import DeviceLoop
from roicache.runtime.device import choose_device, fastest_precision
from roicache.runtime.threads import prefetch, usable_cores

from .extraction import from_nothing, loop_inputs
from .stock_loop import annotated_images
from .timing import compare, median_seconds

_COMPUTED_PHOTOS = 12
_SAMPLES_PER_SECOND = 100


def _real_features(settings, spec, device, rows):
    """At least `rows` stored rows of each array, from the first photos' regions."""
    with DeviceLoop(device) as loop:
        few = dataclasses.replace(settings, limit=_COMPUTED_PHOTOS)
        network, jobs = loop_inputs(loop, spec, fastest_precision(device), few, mantissa_bits=MANTISSA_BITS)
        found = list(loop.process([network], jobs, {}, lambda features: features.taps))
    arrays = {name: np.concatenate([taps[name] for taps in found]) for name in found[0]}
    return {name: values[np.arange(max(rows, len(values))) % len(values)] for name, values in arrays.items()}


def _rows_for(values, boxes):
    start = zlib.crc32(boxes[:1].tobytes()) % (len(values) - len(boxes) + 1)
    return values[start : start + len(boxes)]


@contextlib.contextmanager
def _replaying(spec, device, features):
    """Only the device's arithmetic is left out. Resizing, planning, packing and both transfers still happen.

    Batches have a GPU's size, also on a CPU.
    """
    backbone = spec.build("fp32", device)
    backbone.run([backbone.blank()], {"c3": 7})  # it learns its strides
    backbone._stages = backbone._output = lambda *_: None
    stored = {name: torch.from_numpy(values).to(device) for name, values in features.items()}
    send, is_finite, current = backbone.run, torch.tensor(True).to(device), threading.local()

    def rows(name):
        return _rows_for(stored[name], np.concatenate([photo.boxes for photo in current.batch]))

    def run(batch, grids):
        send(batch, grids)
        current.batch = batch
        return BatchOutput([(tap, rows(tap)) for tap in grids])

    def stored_arrays(tap, values, recipe):
        return [(tap + MEAN_SUFFIX, (rows(tap + MEAN_SUFFIX), is_finite)), (tap, (values, is_finite))]

    backbone.run = run
    with (
        mock.patch.object(DetectorSpec, "build", lambda *_: backbone),
        mock.patch.object(batching, "_CPU_BATCH_PIXELS", batching._DEVICE_BATCH_PIXELS),
        mock.patch.object(finishing, "_stored_arrays", stored_arrays),
    ):
        yield


def _bare_loop(photos, spec, features, out):
    """On all cores: decode, resize, compress; then write and sync."""
    import cv2

    def chunks(photo):
        _, path, boxes = photo
        with Image.open(path) as image:
            cv2.resize(np.asarray(image if image.mode == "RGB" else image.convert("RGB")), spec.resized(*image.size))
        return [encode_chunk(row, "blosc") for values in features.values() for row in _rows_for(values, boxes)]

    out.unlink(missing_ok=True)
    with out.open("wb") as file:
        for encoded in prefetch(chunks, photos, 2 * usable_cores(), usable_cores()):
            file.writelines(encoded)
        file.flush()
        os.fsync(file.fileno())


def measure_gil_seconds(work, profile_path):
    """How long some thread holds the GIL during `work()`, by py-spy. None if that is absent or may not attach."""
    if not (program := shutil.which("py-spy", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")):
        return None
    options = ["--gil", "--nonblocking", "--format=raw", f"--rate={_SAMPLES_PER_SECOND}", f"--output={profile_path}"]
    with subprocess.Popen([program, "record", f"--pid={os.getpid()}", *options], stdout=subprocess.PIPE) as sampler:
        sampler.stdout.readline()  # it has attached
        try:
            work()
        finally:
            sampler.send_signal(signal.SIGINT)
            sampler.communicate()
    if not profile_path.exists():
        return None
    return sum(int(line.rpartition(" ")[2]) for line in profile_path.read_text().splitlines()) / _SAMPLES_PER_SECOND


def bench_host_ceiling(settings, rounds=3):
    """For a ResNet. Ours is all of `extract`, from the annotation files to a synced cache."""
    settings = dataclasses.replace(settings, precision="fp32", taps="c3,c4", cache=f"{settings.cache}-ceiling")
    spec, device, photos = resolve(settings), choose_device(settings.device), list(annotated_images(settings))
    features = _real_features(
        settings, spec, device, batching._BATCH_REGIONS + max(len(boxes) for _, _, boxes in photos)
    )
    out = Path(f"{settings.cache}.bin")
    with _replaying(spec, device, features):
        ours, theirs = median_seconds(
            lambda: from_nothing(settings), lambda: _bare_loop(photos, spec, features, out), rounds=rounds
        )
        in_gil = measure_gil_seconds(lambda: from_nothing(settings), Path(f"{settings.cache}.txt"))
    out.unlink()
    shutil.rmtree(settings.cache)
    gil = {} if in_gil is None else {"gil_ms": 1000 * in_gil / len(photos)}
    rates, peer = (len(photos) / ours, len(photos) / theirs), "bare decoding, compressing and writing"
    return compare("host-ceiling", peer, *rates, "images/s", images=len(photos), **gil)
