"""One worker's loop: photos are decoded once, batched for each backbone, and handed on for compression.

The stages overlap, joined by bounded queues. The device's threads only launch work; the host's do the rest.
"""

import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch

from roicache.cache_schema.pixels import UnreadableImageError, load_pixels
from roicache.cache_schema.store.encoding import ImageFeatures
from roicache.runtime.compute_threads import ComputeThreads
from roicache.runtime.device import computing_on
from roicache.runtime.threads import bounded_map, usable_cores

from ..backbones.protocol import Backbone, BackboneSpec
from . import probing
from .batching import DeviceMemory, Photo, Stage
from .jobs import ImageJob, Network, Probe

Item = TypeVar("Item")
Done = TypeVar("Done")
Result = TypeVar("Result")


class DeviceLoop:
    """Builds each backbone once, and keeps it until it is asked for others. Safe to call from several threads."""

    def __init__(self, device: torch.device, cores: int | None = None) -> None:
        self.device, self._cores = device, cores or usable_cores()
        self._backbones: dict[tuple[str, str], Backbone] = {}  # by identity and precision
        self._memory = DeviceMemory(device)
        self._pools: tuple[ComputeThreads, ThreadPoolExecutor] | None = None
        self._lock = threading.RLock()
        self._calls, self._switches = 0, contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for pool in self._pools or ():
            pool.shutdown(cancel_futures=True)
        self._pools, self._backbones = None, {}

    def probe(
        self,
        spec: BackboneSpec,
        taps: Sequence[str],
        precision: str,
        samples: Sequence[ImageJob],
        grid: int | None = None,
    ) -> Probe:
        """For new taps: their shapes, and the precision to use where `precision` is auto or fails."""
        with self._computing(), torch.inference_mode():
            built = functools.partial(self._backbone, spec)
            return probing.probe(spec, built, taps, precision, samples, grid, self.device)

    def process(
        self,
        networks: Sequence[Network],
        jobs: Sequence[ImageJob],
        failures: dict[str, str],
        finish: Callable[[ImageFeatures], Result],
        tune: bool = False,
    ) -> Generator[Result, None, None]:
        """`finish` of each readable image, in order. The others go into `failures`, by key.

        With `tune`, cuDNN times its algorithms on each shape that is new to it. See `worth_tuning`.
        """
        detects = any(job.detect for job in jobs)

        def decode(job: ImageJob) -> Photo | None:
            try:
                photo = Photo(job, job.boxes, load_pixels(Path(job.path), job.key))
            except UnreadableImageError as error:
                failures[job.key] = str(error)
                return None
            for stage in stages[:1] if detects else stages:
                stage.resize(photo)
            photo.pixels = photo.pixels if detects and len(stages) > 1 else None
            return photo

        with self._computing(tune), contextlib.ExitStack() as queues:

            def queue(
                work: Callable[[Item], Done], items: Iterable[Item], pool: Executor, depth: int
            ) -> Iterator[Done]:
                return queues.enter_context(contextlib.closing(bounded_map(work, items, pool, depth)))

            stages, (computing, host), depth = self._stages(networks), self._threads(), self._cores
            photos: Iterator[Photo] = filter(None, queue(decode, jobs, host, 2 * depth))
            for stage in stages:
                if detects and stage is not stages[0]:
                    photos = queue(stage.resize, photos, host, depth)
                # Deeper than the threads, so that one slow batch does not leave the others idle.
                batches = queue(stage.compute, stage.batches(photos), computing, 2 * computing.count)
                photos = itertools.chain.from_iterable(batches)
            yield from queue(lambda photo: finish(photo.features()), photos, host, depth)

    def photo(
        self, networks: Sequence[Network], pixels: np.ndarray, boxes: np.ndarray, detect: bool = False
    ) -> ImageFeatures:
        """All of the networks' taps for one decoded [H, W, 3] photo."""
        taps = tuple(tap for network in networks for tap in network.recipes)
        photo = Photo(ImageJob("", "", (pixels.shape[1], pixels.shape[0]), boxes, taps, detect), boxes, pixels)
        with self._computing():
            for stage in self._stages(networks):
                stage.compute([stage.resize(photo)])
        return photo.features()

    def _stages(self, networks: Sequence[Network]) -> list[Stage]:
        keys = [_key(network.spec, network.precision) for network in networks]
        with self._lock:
            self._backbones = {key: backbone for key, backbone in self._backbones.items() if key in keys}
            return [
                Stage(network, self._backbone(network.spec, network.precision), not place, self._memory)
                for place, network in enumerate(networks)
            ]

    def _backbone(self, spec: BackboneSpec, precision: str) -> Backbone:
        with self._lock, torch.inference_mode(False):
            if (key := _key(spec, precision)) not in self._backbones:
                self._backbones[key] = spec.build(precision, self.device)
            return self._backbones[key]

    def _threads(self) -> tuple[ComputeThreads, ThreadPoolExecutor]:
        with self._lock:
            if self._pools is None:
                self._pools = ComputeThreads(self.device, self._cores), ThreadPoolExecutor(self._cores, "roicache-host")
            return self._pools

    @contextlib.contextmanager
    def _computing(self, tune: bool = False) -> Iterator[None]:
        """PyTorch's switches are the whole process's: the first of overlapping calls sets them, the last undoes it."""
        with self._lock:
            if not self._calls:
                self._switches.enter_context(computing_on(self.device))
                self._switches.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            self._calls += 1
            torch.backends.cudnn.benchmark = tune
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._switches.close()


def _key(spec: BackboneSpec, precision: str) -> tuple[str, str]:
    return json.dumps([spec.identity, spec.taps], sort_keys=True), precision
