"""One backbone's share of the device loop: which photos make a batch, and what happens when one does not fit."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch

from roicache.cache_schema.recipe import MAP_TAP
from roicache.cache_schema.store.encoding import ImageFeatures
from roicache.runtime.errors import RoicacheError

from ..backbones.protocol import GRID, Backbone, DetectingBackbone, Resized
from .finishing import Computed, finished
from .jobs import ImageJob, Network

_CPU_BATCH_PIXELS, _DEVICE_BATCH_PIXELS = 400_000, 10_000_000
_BATCH_REGIONS = 1024
_EXPECTED_DETECTIONS = 100


@dataclass(eq=False)
class Photo:
    """A job on its way through the loop."""

    job: ImageJob
    boxes: np.ndarray  # the job's, and later the detections' too
    pixels: np.ndarray | None  # kept only while a backbone waits for the detections
    inputs: dict["Stage", Resized] = field(default_factory=dict)
    results: list[Computed] = field(default_factory=list)

    def features(self) -> ImageFeatures:
        """What all backbones gave. Masks are pasted here, which is the host's work."""
        features = ImageFeatures(key=self.job.key, boxes=self.boxes, taps={})
        for result in self.results:
            features.taps, features.map = {**features.taps, **result.taps}, result.map or features.map
            if found := result.detected:
                features.detections, features.proposals = found.detections, found.proposals
                if found.paste_masks and result.mask_chances is not None:
                    features.detections = found.detections.replace(mask=found.paste_masks(result.mask_chances))
        return features


class DeviceMemory:
    """What the compute threads have learnt of the device's memory, and their turns at it."""

    def __init__(self, device: torch.device) -> None:
        self.batch_pixels = _CPU_BATCH_PIXELS if device.type == "cpu" else _DEVICE_BATCH_PIXELS
        self._users, self._changed = 0, threading.Condition()

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users)
            yield


class Stage:
    """One backbone's share of the work."""

    def __init__(self, network: Network, backbone: Backbone, is_first: bool, memory: DeviceMemory) -> None:
        self._network, self._backbone, self._is_first = network, backbone, is_first
        self._memory = memory

    def _wanted(self, photo: Photo) -> tuple[tuple[str, ...], bool]:
        """Its taps, and whether it detects."""
        detects = self._is_first and photo.job.detect
        taps = (tap for tap in photo.job.taps if tap in self._network.recipes)
        return tuple(tap for tap in taps if detects or len(photo.boxes) or tap == MAP_TAP), detects

    def resize(self, photo: Photo) -> Photo:
        if photo.pixels is not None and any(self._wanted(photo)):
            photo.inputs[self] = self._backbone.resize(photo.pixels, photo.boxes)
        return photo

    def batches(self, photos: Iterable[Photo]) -> Iterator[list[Photo]]:
        def kind(photo: Photo) -> object:
            return self in photo.inputs and (self._wanted(photo), self._network.spec.input_size(*photo.job.size))

        for is_wanted, alike in itertools.groupby(photos, kind):
            batch, pixels, regions = [], 0, 0
            for photo in alike:
                batch.append(photo)
                pixels += photo.inputs[self].pixel_count if is_wanted else self._memory.batch_pixels
                regions += len(photo.boxes) + _EXPECTED_DETECTIONS * photo.job.detect
                room = len(batch) / (len(batch) + 1)  # for one more like these
                # A power of two of photos, if it cannot double: a backbone may pad a batch to that.
                pixel_limit = self._memory.batch_pixels * (0.5 if len(batch).bit_count() == 1 else room)
                if pixels > pixel_limit or regions > room * _BATCH_REGIONS:
                    yield batch
                    batch, pixels, regions = [], 0, 0
            if batch:
                yield batch

    def compute(self, batch: list[Photo]) -> list[Photo]:
        if self in batch[0].inputs:
            results = self._in_pieces([photo.inputs.pop(self) for photo in batch], *self._wanted(batch[0]))
            for photo, result in zip(batch, results):
                photo.results.append(result)
                photo.boxes = (result.detected or photo).boxes
        return batch

    @torch.inference_mode()
    def _in_pieces(self, batch: list[Resized], taps: tuple[str, ...], detects: bool) -> list[Computed]:
        """A batch that does not fit the device is halved, and later ones start smaller. One photo may have it all."""
        recipes = self._network.recipes
        grids = {tap: max([GRID, *recipes[tap].taps[tap][:-1]]) for tap in taps}
        step = cast(DetectingBackbone, self._backbone).detect if detects else self._backbone.run
        for turn in [self._memory.shared, self._memory.alone] if len(batch) == 1 else [self._memory.shared]:
            with turn(), contextlib.suppress(torch.OutOfMemoryError):  # its traceback holds memory, so it ends first
                return finished(step(batch, grids), batch, recipes)
        if len(batch) == 1:
            raise RoicacheError("One image does not fit in the GPU's memory. Try a smaller --short-side.")
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        self._memory.batch_pixels = min(self._memory.batch_pixels, sum(photo.pixel_count for photo in halves[0]))
        return [result for half in halves for result in self._in_pieces(half, taps, detects)]
