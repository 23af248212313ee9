"""The two ways from a hub model to region features: RoIAlign on its patch grid, or one pass for each box's crop."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from roicache.cache_schema.boxes import clip
from roicache.runtime.device import DTYPES
from roicache.runtime.pooling import Rois, plan_rois, pool_rois
from roicache.runtime.transfers import upload

from ..inputs import normalised
from ..protocol import BatchOutput, Resized
from .crops import FILTERS, resize_crops
from .libraries import Encoder, library_of
from .spec import HubSpec

# One photo may have thousands of boxes, so its crops pass in pieces of about this many pixels.
_CPU_PIXELS, _DEVICE_PIXELS = 400_000, 20_000_000
_MAX_PLAIN_SCORES = 50_000_000


class _PlainAttention(TorchFunctionMode):
    """For this thread, attention is two matrix products. A CPU's fused kernel gains nothing from bf16."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: tuple[Tensor, ...] = (),
        options: Mapping[str, object] | None = None,
    ) -> object:
        options = options or {}
        if function is functional.scaled_dot_product_attention and len(arguments) == 3:
            query, key, value = arguments
            is_plain = options.get("attn_mask") is None and not options.get("is_causal") and query.shape == key.shape
            if is_plain and query.shape[:-1].numel() * key.shape[-2] <= _MAX_PLAIN_SCORES:
                # What all keys share cancels in the softmax, and would only use up the scores' few bits.
                key = key - key.mean(dim=-2, keepdim=True)
                scale = cast(float | None, options.get("scale")) or query.shape[-1] ** -0.5
                return (query * scale @ key.mT).softmax(dim=-1) @ value
        return function(*arguments, **options)


class _HubBackbone:
    def __init__(self, spec: HubSpec, precision: str, device: torch.device) -> None:
        pretrained = spec.pretrained()
        self.spec, self.device, self.dtype = spec, device, DTYPES[precision]
        self.encoder: Encoder = library_of(pretrained)(pretrained, self.dtype, device)
        self.mean, self.std = upload((torch.tensor(spec.mean), torch.tensor(spec.std)), device)
        self.resample = Image.Resampling[spec.resample.upper()]

    def encoded(self, encode: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        is_bf16_on_cpu = self.device.type == "cpu" and self.dtype == torch.bfloat16
        with _PlainAttention() if is_bf16_on_cpu else contextlib.nullcontext():
            return encode(normalised(pixels, self.mean, self.std, self.dtype))


class MapBackbone(_HubBackbone):
    def resize(self, pixels: np.ndarray, boxes: np.ndarray) -> Resized:
        image = Image.fromarray(pixels)
        return Resized(np.asarray(image.resize(self.spec.input_size(*image.size), self.resample)), image.size, boxes)

    def run(self, batch: Sequence[Resized], grids: Mapping[str, int]) -> BatchOutput:
        photos = np.stack([photo.pixels for photo in batch])
        shares = np.concatenate([photo.boxes / np.tile(photo.size, 2) for photo in batch])
        owners = np.repeat(np.arange(len(batch)), [len(photo.boxes) for photo in batch])

        def plan(height: int, width: int) -> Rois:
            return plan_rois((shares * [width, height, width, height]).astype(np.float32), owners, grids[self.spec.tap])

        expected = (photos.shape[1] // self.encoder.stride, photos.shape[2] // self.encoder.stride)
        pixels, rois = upload((torch.from_numpy(photos), plan(*expected)), self.device)
        cells = self.encoded(self.encoder.grid, pixels)
        if cells.shape[1:3] != expected:  # convolutions without padding lose cells at the edges
            rois = upload(plan(*cells.shape[1:3]), self.device)
        return BatchOutput([(self.spec.tap, pool_rois(cells.float().contiguous(), rois))])


class CropBackbone(_HubBackbone):
    """Each box is rounded outward and squashed: a centre crop would cut off the ends of a long object."""

    @property
    def _crops_on_device(self) -> bool:
        return self.device.type != "cpu" and self.spec.resample in FILTERS

    def resize(self, pixels: np.ndarray, boxes: np.ndarray) -> Resized:
        image_size = (pixels.shape[1], pixels.shape[0])
        size = self.spec.input_size(*image_size)
        if self._crops_on_device:
            return Resized(pixels, image_size, boxes, len(boxes) * size[0] * size[1])
        image, crops = Image.fromarray(pixels), np.empty((len(boxes), size[1], size[0], 3), np.uint8)
        for crop, corners in zip(crops, _round_outward(boxes, image_size).tolist()):
            crop[:] = np.asarray(image.crop(corners).resize(size, self.resample))
        return Resized(crops, image_size, boxes)

    def run(self, batch: Sequence[Resized], grids: Mapping[str, int]) -> BatchOutput:
        if not self._crops_on_device:
            crops = upload(torch.from_numpy(np.concatenate([photo.pixels for photo in batch])), self.device)
            return BatchOutput(self._vectors(crops))
        image_index = np.arange(len(batch)).repeat([len(photo.boxes) for photo in batch])
        image_sizes = np.array([photo.size for photo in batch])[image_index]
        corners = _round_outward(np.concatenate([photo.boxes for photo in batch]), image_sizes)
        images, size = [photo.pixels for photo in batch], self.spec.input_size(*batch[0].size)
        return BatchOutput(
            self._vectors(resize_crops(images, corners, image_index, size, self.spec.resample, self.device))
        )

    def _vectors(self, crops: Tensor) -> Iterator[tuple[str, Tensor]]:
        """[N, h, w, 3] bytes -> pieces of [n, 1, 1, C]."""
        limit = _CPU_PIXELS if self.device.type == "cpu" else _DEVICE_PIXELS
        pieces = min(-(-crops.shape[:3].numel() // limit), len(crops))
        for piece in crops.tensor_split(pieces) if pieces else ():
            yield self.spec.tap, self.encoded(self.encoder.vector, piece)[:, None, None]


def _round_outward(boxes: np.ndarray, image_size: np.ndarray | tuple[int, int]) -> np.ndarray:
    """Return [N, 4] integer corners inside images of this [2] or [N, 2] width and height."""
    inside = clip(boxes, image_size)
    return np.hstack([np.floor(inside[:, :2]), np.ceil(inside[:, 2:])]).astype(np.int64)
