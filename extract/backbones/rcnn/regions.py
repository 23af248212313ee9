"""From a batch's maps to its regions' features: RoIAlign as a config describes it, and the C4 models' shared head.

Regions are planned on the host, a chunk at a time, so that the plans can travel with a batch's other arrays.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roicache.runtime.pooling import Rois, plan_rois, pool_rois

from .tuning import FusedBlock, FusedConv

# Regions a chunk, on a CPU and on a device. It bounds memory, and on a CPU keeps a convolution's input in the cache.
_ONE_MAP_CHUNK, _PYRAMID_BOX_CHUNK, _PYRAMID_MASK_CHUNK = (64, 1024), (512, 12_288), (25, 1024)
_USUAL_SIZE = 14  # of a crop in cells; a chunk holds fewer larger ones
_DEVICE_MULTIPLE = 32  # cuDNN makes new plans for each batch size that it meets


@dataclass(frozen=True)
class Regions:
    """A batch's boxes, photo after photo."""

    boxes: np.ndarray  # [R, 4] in network pixels
    photo: np.ndarray  # [R]

    @classmethod
    def of(cls, boxes: Sequence[np.ndarray]) -> "Regions":
        return cls(np.concatenate(boxes, dtype=np.float32), np.arange(len(boxes)).repeat([len(b) for b in boxes]))


@dataclass(frozen=True)
class Chunk:
    rois: Rois
    count: int  # the first ones; the rest only fill it up


Pooled = Iterator[tuple[Tensor, int]]  # each chunk's [r, C, P, P] features, channels last, and its `count`


def plan_chunks(
    cells: np.ndarray,
    maps: np.ndarray,
    size: int,
    device: torch.device,
    layer: Any = None,
    map_sizes: np.ndarray | None = None,
) -> list[Chunk]:
    """For [R, 4] boxes in cells of the [R] `maps`. `layer` is the RoIAlign of a head that the regions go on to."""
    on_device = device.type != "cpu"
    steps = _ONE_MAP_CHUNK if map_sizes is None else _PYRAMID_BOX_CHUNK if size < _USUAL_SIZE else _PYRAMID_MASK_CHUNK
    step = max(steps[on_device] // math.ceil(size / _USUAL_SIZE) ** 2, 1)
    multiple = _DEVICE_MULTIPLE if layer and on_device else 1
    options = {"sampling_ratio": layer.sampling_ratio, "aligned": layer.aligned} if layer else {}
    chunks = []
    for start in range(0, len(cells), step):
        count = min(step, len(cells) - start)
        rows = start + np.arange(count + -count % multiple).clip(max=count - 1)
        chunks.append(Chunk(plan_rois(cells[rows], maps[rows], size, map_sizes=map_sizes, **options), count))
    return chunks


def pooling_maps(level: Tensor) -> Tensor:
    """[B, C, H, W] -> [B, H, W, C]. In float32, so that the interpolation weights are not rounded."""
    return level.permute(0, 2, 3, 1).float().contiguous()


def _crops(maps: Tensor, chunk: Chunk, dtype: torch.dtype, every: int = 1) -> Tensor:
    return pool_rois(maps, chunk.rois, dtype, every).permute(0, 3, 1, 2)


class SharedHead:
    """Layer4 on crops of the trunk's last map."""

    def __init__(self, head: Any, dtype: torch.dtype) -> None:
        ((first, *self._rest),) = head.children()
        self._first, self._dtype = first, dtype
        entries = [first.convs[0], *first.shortcut] if isinstance(first, FusedBlock) and first.shortcut else []
        linear = [
            (entry, entry.linear_part()) for entry in entries if isinstance(entry, FusedConv) and entry.is_pointwise
        ]
        self._entries = linear if len(linear) == len(entries) == 2 else []

    def __call__(self, level: Tensor, chunks: Sequence[Chunk]) -> Pooled:
        if not chunks:
            return
        maps = pooling_maps(level)
        entries = [self._on_crops(*pair, level, maps, chunks) for pair in self._entries]
        for chunk in chunks:
            if entries:
                x = self._first.finish(*(entry(chunk) for entry in entries))
            else:
                x = self._first(_crops(maps, chunk, self._dtype))
            for block in self._rest:
                x = block(x)
            yield x, chunk.count

    def _on_crops(
        self, layer: FusedConv, linear: FusedConv, level: Tensor, maps: Tensor, chunks: Sequence[Chunk]
    ) -> Callable[[Chunk], Tensor]:
        """Pooling is linear, so a 1x1 convolution can run before it: once on the maps, if they have fewer cells."""
        every, bias = layer.conv.stride[0], layer.conv.bias[:, None, None]
        on_maps = sum(len(chunk.rois) * (chunk.rois.size // every) ** 2 for chunk in chunks) > maps.shape[:3].numel()
        source = pooling_maps(linear(level)) if on_maps else maps

        def apply(chunk: Chunk) -> Tensor:
            crops = _crops(source, chunk, self._dtype, every)
            return layer.conv.finish(crops if on_maps else linear(crops), bias)

        return apply


class HeadInputs:
    """What a box or mask head takes, for any boxes of one batch."""

    def __init__(self, levels: Sequence[Tensor], shared_head: SharedHead | None, dtype: torch.dtype) -> None:
        self._levels, self._shared_head, self._dtype = levels, shared_head, dtype
        self._sizes = np.array([level.shape[2:] for level in levels]).repeat(len(levels[0]), axis=0)
        if shared_head is None:  # all levels' cells in a row, so that regions are pooled in their own order
            counts = [level[:, 0].numel() for level in levels]
            self._cells = levels[0].new_empty((sum(counts), levels[0].shape[1]), dtype=torch.float32)
            for cells, level in zip(self._cells.split(counts), levels):
                cells.copy_(level.permute(0, 2, 3, 1).flatten(0, 2))

    def plan(self, extractor: Any, regions: Regions) -> list[Chunk]:
        layers, device = extractor.roi_layers, self._levels[0].device
        rois = torch.from_numpy(np.pad(regions.boxes, ((0, 0), (1, 0))))
        level = extractor.map_roi_levels(rois, len(layers)).numpy()
        cells = regions.boxes * np.array([layer.spatial_scale for layer in layers], np.float32)[level, None]
        maps, sizes = level * len(self._levels[0]) + regions.photo, None if self._shared_head else self._sizes
        return plan_chunks(cells, maps, layers[0].output_size[0], device, layers[0], sizes)

    def pool(self, chunks: Sequence[Chunk]) -> Pooled:
        if self._shared_head:
            return self._shared_head(self._levels[0], chunks)
        return ((_crops(self._cells, chunk, self._dtype), chunk.count) for chunk in chunks)
