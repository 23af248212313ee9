"""What the device loop asks of a backbone. Grids, means, checks and rounding are the loop's work, not a backbone's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from roicache.cache_schema.recipe import TrainedOn
    from roicache.cache_schema.store.encoding import Detections

GRID = 7  # a region's side in cells, unless --grid says otherwise


@dataclass(frozen=True)
class Resized:
    """One photo as a network takes it."""

    pixels: np.ndarray  # RGB bytes: [h, w, 3], or [N, h, w, 3] for the boxes' crops
    size: tuple[int, int]  # the original's width and height
    boxes: np.ndarray  # [N, 4] in the original's pixels
    device_crop_pixels: int = 0  # of all crops that the device is to cut from `pixels`

    @property
    def pixel_count(self) -> int:
        """What it takes of a batch's budget."""
        return self.pixels.size // 3 + self.device_crop_pixels

    @property
    def scale(self) -> np.ndarray:
        """[4] network pixels per original pixel, for x, y, x, y."""
        height, width = self.pixels.shape[-3:-1]
        return np.array([width / self.size[0], height / self.size[1]] * 2, np.float32)


@dataclass(frozen=True)
class Detected:
    """What a detector found in one photo. Boxes are in the original's pixels."""

    boxes: np.ndarray  # [N, 4] all that were pooled: the given ones, then the new ones
    detections: Detections  # without their masks
    proposals: np.ndarray  # [P, 4]
    paste_masks: Callable[[np.ndarray], list[str]] | None = None  # its rows of `BatchOutput.masks` -> RLE


@dataclass(frozen=True)
class BatchOutput:
    regions: Iterable[tuple[str, Tensor]]
    """Each tap with its [R, h, w, C] values, photo after photo. A tap may come in several pieces."""
    maps: Tensor | None = None  # [B, H, W, C]
    map_stride: int = 1  # network pixels a cell
    detected: Sequence[Detected] = ()
    masks: Tensor | None = None  # [D, m, m] chances within each detection's box


class Backbone(Protocol):
    """Safe to call from several threads."""

    def resize(self, pixels: np.ndarray, boxes: np.ndarray) -> Resized:
        """The host's step, for one [H, W, 3] photo."""

    def run(self, batch: Sequence[Resized], grids: Mapping[str, int]) -> BatchOutput:
        """The device's step: one upload and no wait. `grids` has each wanted tap, with the side to pool it at."""


@runtime_checkable
class DetectingBackbone(Backbone, Protocol):
    def detect(self, batch: Sequence[Resized], grids: Mapping[str, int]) -> BatchOutput:
        """As `run`, with the detections' boxes after each photo's own."""


@runtime_checkable
class QuickToProbe(Backbone, Protocol):
    """A backbone whose usual input is too large to try it out on."""

    def blank(self) -> Resized:
        """A small input with one box."""

    def reference(self) -> Backbone:
        """Itself in fp32. Whatever the reference resizes, this backbone can run too."""


class BackboneSpec(Protocol):
    """A backbone, pinned down. Cheap to make and to send to a worker: nothing is built."""

    @property
    def identity(self) -> Mapping[str, object]:
        """Whatever decides the values: the recipe's `model`."""

    @property
    def source(self) -> Mapping[str, object]:
        """Where to find it again."""

    @property
    def trained_on(self) -> TrainedOn: ...

    @property
    def label(self) -> str:
        """Its name in messages."""

    @property
    def taps(self) -> tuple[str, ...]:
        """Those that it can give."""

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """Photos share a batch only where this is equal: more padding would change their features."""

    def build(self, precision: str, device: torch.device) -> Backbone: ...
