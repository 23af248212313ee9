"""The built R-CNN: a batch of photos and boxes in, taps and detections out."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from mmcv import imresize
from torch import Tensor

from roicache.cache_schema import boxes as geometry
from roicache.cache_schema.recipe import MAP_TAP
from roicache.cache_schema.store.encoding import Detections
from roicache.runtime.device import DTYPES
from roicache.runtime.errors import InputError
from roicache.runtime.pooling import pool_rois
from roicache.runtime.transfers import upload

from ..inputs import normalised, stacked
from ..protocol import GRID, BatchOutput, Detected, Resized
from .detection import Detector, Instances, is_standard
from .network import build_model
from .pasting import pasted
from .regions import Chunk, Regions, SharedHead, plan_chunks, pooling_maps
from .spec import DetectorSpec
from .tuning import FusedConv, Tuning, tune

# Where each tap is read, among the backbone's stages: ResNet's layer2, layer3 and layer4.
_STAGES = {"roi512": 1, MAP_TAP: 1, "c3": 2, "c4": 3}
_BLANK_SIDE = 64


class Rcnn:
    """Safe to call from several threads."""

    def __init__(self, spec: DetectorSpec, precision: str, device: torch.device, plain: bool = False) -> None:
        model, how = build_model(spec).requires_grad_(False).to(device), Tuning(DTYPES[precision], plain)
        self._spec, self._device = spec, device
        trunk, head = model.backbone, model.roi_head
        self._head_stages: Sequence[int] | None = None
        if hasattr(trunk, "res_layers"):  # a ResNet gives every stage, whichever ones the heads use
            self._head_stages, trunk.out_indices = trunk.out_indices, range(len(trunk.res_layers))
        self._trunk = tune(trunk, how)
        stem = getattr(self._trunk, "conv1", None)
        self._input_dtype = stem.conv.weight.dtype if isinstance(stem, FusedConv) else how.dtype
        settings = model.data_preprocessor
        self._takes_rgb, self._padding = settings._channel_conversion, float(settings.pad_value)
        statistics = (settings.mean, settings.std) if settings._enable_normalize else (torch.zeros(1), torch.ones(1))
        self._mean, self._std = (values.float().flatten().expand(3).to(device) for values in statistics)
        self._shared_head = None
        if head.with_shared_head:
            if not is_standard(head):
                raise InputError("A shared head is supported only in a StandardRoIHead that pools with RoIAlign.")
            self._shared_head = SharedHead(tune(head.shared_head, how), how.dtype)
            self._shared_pooling = head.bbox_roi_extractor.roi_layers[0]
        self._detector = Detector(model, self._shared_head, how, device) if spec.has_heads else None

    def resize(self, pixels: np.ndarray, boxes: np.ndarray) -> Resized:
        """As MMDetection's pipeline would."""
        size, resize = (pixels.shape[1], pixels.shape[0]), self._spec.resize
        pixels = imresize(pixels, self._spec.resized(*size), False, resize["interpolation"], backend=resize["backend"])
        return Resized(pixels, size, boxes)

    def blank(self) -> Resized:
        side = _BLANK_SIDE
        return Resized(np.zeros((side, side, 3), np.uint8), (side, side), np.array([[0, 0, side, side]], np.float32))

    def reference(self) -> "Rcnn":
        """Every new cache pays for it, so it sees photos at half size and sets up no fast convolution."""
        resize = {**self._spec.resize, "scale": [side // 2 for side in self._spec.resize["scale"]]}
        return Rcnn(replace(self._spec, resize=resize), "fp32", self._device, plain=True)

    def run(self, batch: Sequence[Resized], grids: Mapping[str, int]) -> BatchOutput:
        plans = self._plan(Regions.of([photo.boxes * photo.scale for photo in batch]), grids)
        # cuDNN builds execution plans for each new shape, so a device's batches are padded to a power of two.
        count = len(batch) if self._device.type == "cpu" else 1 << (len(batch) - 1).bit_length()
        pixels, sizes, plans = upload((*self._packed(batch, count), plans), self._device)
        return self._output(self._stages(pixels, sizes), plans, grids)

    def detect(self, batch: Sequence[Resized], grids: Mapping[str, int]) -> BatchOutput:
        self._spec.require_heads()
        assert self._detector is not None
        pixels, sizes = upload(self._packed(batch), self._device)
        stages = self._stages(pixels, sizes)
        levels = stages if self._head_stages is None else [stages[index] for index in self._head_stages]
        found, masks = self._detector(levels, batch, (pixels.shape[2], pixels.shape[1]), sizes)
        detected = [self._detected(*pair, masks is not None) for pair in zip(batch, found)]
        plans = self._plan(Regions.of([each.boxes * photo.scale for each, photo in zip(detected, batch)]), grids)
        return replace(self._output(stages, upload(plans, self._device), grids), detected=detected, masks=masks)

    def _packed(self, batch: Sequence[Resized], count: int | None = None) -> tuple[Tensor, Tensor]:
        """[B, H, W, 3] bytes, and each photo's [B, 2] width and height within them. B is `count`, if given."""
        sizes = np.zeros((count or len(batch), 2), np.float32)
        sizes[: len(batch)] = [photo.pixels.shape[1::-1] for photo in batch]
        pixels = stacked(batch, self._spec.with_padding(*batch[0].pixels.shape[1::-1]), len(sizes))
        return torch.from_numpy(pixels), torch.from_numpy(sizes)

    def _stages(self, pixels: Tensor, sizes: Tensor) -> Sequence[Tensor]:
        """The trunk's [B, C, h, w] maps, for an input as the config's data preprocessor would give it."""
        x = normalised(pixels if self._takes_rgb else pixels.flip(3), self._mean, self._std, self._input_dtype)
        if self._spec.with_padding(1, 1) != (1, 1):
            rows = x.permute(0, 2, 3, 1).flatten(2)
            ys, xs = (torch.arange(count, device=x.device) for count in rows.shape[1:])
            is_padding = (ys[:, None] >= sizes[:, 1, None, None]) | (xs >= 3 * sizes[:, 0, None, None])
            rows.masked_fill_(is_padding, self._padding)
        return self._trunk(x)

    @functools.cached_property
    def _strides(self) -> list[int]:
        """Of each stage. Known beforehand, they let a batch's regions be planned before its one upload."""
        stages = self._stages(*upload(self._packed([self.blank()]), self._device))
        side = self._spec.with_padding(_BLANK_SIDE, _BLANK_SIDE)[0]
        return [2 ** round(math.log2(side / stage.shape[3])) for stage in stages]

    def _stage(self, tap: str) -> int:
        stage = 0 if self._spec.is_vgg else _STAGES[tap]
        if stage >= len(self._strides):
            raise InputError(f"This backbone has {len(self._strides)} stages, too few for the tap {tap}.")
        return stage

    def _plan(self, regions: Regions, grids: Mapping[str, int]) -> dict[str, list[Chunk]]:
        plans = {}
        for tap, side in grids.items():
            if tap == "c4" and self._shared_head:
                layer = self._shared_pooling
                cells, size = regions.boxes * np.float32(layer.spatial_scale), layer.output_size[0] * side // GRID
                plans[tap] = plan_chunks(cells, regions.photo, size, self._device, layer)
            elif tap != MAP_TAP:
                cells = regions.boxes / np.float32(self._strides[self._stage(tap)])
                plans[tap] = plan_chunks(cells, regions.photo, side, self._device)
        return plans

    def _output(self, stages: Sequence[Tensor], plans: dict[str, list[Chunk]], grids: Mapping[str, int]) -> BatchOutput:
        def regions() -> Iterator[tuple[str, Tensor]]:
            for tap, chunks in plans.items():
                if tap == "c4" and self._shared_head:
                    for values, count in self._shared_head(stages[-1], chunks):
                        yield tap, values[:count].permute(0, 2, 3, 1)
                elif chunks:
                    maps = pooling_maps(stages[self._stage(tap)])
                    yield from ((tap, pool_rois(maps, chunk.rois)) for chunk in chunks)

        if MAP_TAP not in grids:
            return BatchOutput(regions())
        stage = self._stage(MAP_TAP)
        return BatchOutput(regions(), stages[stage].permute(0, 2, 3, 1), self._strides[stage])

    def _detected(self, photo: Resized, found: Instances, will_paste: bool) -> Detected:
        """In the original's pixels. A detection's box becomes a region, unless that very box already is one."""
        unclipped = found.boxes / photo.scale
        boxes = np.concatenate([photo.boxes, geometry.clip(unclipped, photo.size)], dtype=np.float32)
        _, first, same = np.unique(boxes.view("V16").ravel(), return_index=True, return_inverse=True)
        is_kept = np.arange(len(boxes)) < len(photo.boxes)
        is_kept[first] = True
        region = (is_kept.cumsum() - 1)[first[same[len(photo.boxes) :]]]

        def paste_masks(chances: np.ndarray) -> list[str]:
            assert self._detector is not None
            return [pasted(*pair, photo.size, self._detector.mask_threshold) for pair in zip(chances, unclipped)]

        return Detected(
            boxes[is_kept],
            Detections(region=region, category=found.labels, score=found.scores, mask=found.masks),
            geometry.clip(found.proposals / photo.scale, photo.size),
            paste_masks if will_paste else None,
        )
