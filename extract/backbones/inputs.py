"""From resized photos to a network's input. They travel as bytes, and become floats on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .protocol import Resized


def stacked(batch: Sequence[Resized], size: tuple[int, int], count: int) -> np.ndarray:
    """[count, H, W, 3] bytes, with zeros to the right of and below a smaller photo, and after the last photo."""
    if count == 1 and batch[0].pixels.shape[1::-1] == size:  # a CPU's usual batch needs no copy
        return np.require(batch[0].pixels[None], requirements=["C", "W"])
    pixels = np.empty((count, size[1], size[0], 3), np.uint8)
    pixels[len(batch) :] = 0
    for slot, photo in zip(pixels, batch):
        height, width = photo.pixels.shape[:2]
        slot[:height, :width] = photo.pixels
        slot[height:] = slot[:height, width:] = 0
    return pixels


def normalised(pixels: Tensor, mean: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, H, W, 3] bytes -> [B, 3, H, W], channels last. The [3] statistics are on the scale of bytes."""
    values, width = pixels.to(torch.float32, memory_format=torch.contiguous_format), pixels.shape[2]
    # Whole rows at a time: broadcasting over three channels does not vectorise.
    values.flatten(2).sub_(mean.repeat(width)).div_(std.repeat(width))
    return values.to(dtype).permute(0, 3, 1, 2)
