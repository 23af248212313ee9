"""Cropping and resizing boxes on a device, with Pillow's filters.

As in Pillow, a crop is resized along one axis, rounded to bytes, and resized along the other. Here each pass is one
batched matrix product for a group of crops that are padded to one size, with weights of zero on the padding.

N boxes; S pixels along a resized side; H and W of a group's largest crop; V pixels of all images.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from roicache.runtime.transfers import upload

_GROUP_PIXELS = 20_000_000  # of a group's padded crops, which take about 20 bytes each


def _compute_triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_(min=0)


def _compute_cubic(distance: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5."""
    inner = (1.5 * distance - 2.5).mul_(distance).mul_(distance).add_(1)
    distance = distance.clamp_(max=2)
    outer = (distance - 2).square_().mul_(0.5 - 0.5 * distance)
    return torch.where(distance < 1, inner, outer)


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {"bilinear": _compute_triangle, "bicubic": _compute_cubic}


def resize_crops(
    images: Sequence[np.ndarray],
    corners: np.ndarray,
    image_index: np.ndarray,
    size: tuple[int, int],
    resample: str,
    device: torch.device,
) -> Tensor:
    """Return [N, size[1], size[0], 3] bytes on `device`, with one upload.

    `images` are [h, w, 3] bytes. `corners` are [N, 4] integer x1, y1, x2, y2 inside the images that `image_index` [N]
    names. `resample` is a key of `FILTERS`.
    """
    heights, widths = np.array([image.shape[:2] for image in images]).T
    row_stride = widths[image_index]
    origin = (np.cumsum(heights * widths) - heights * widths)[image_index] + corners[:, 1] * row_stride + corners[:, 0]
    extents = corners[:, 2:] - corners[:, :2]
    order = np.argsort(-extents.max(axis=1), kind="stable")  # so that a group's crops need little padding
    layout = np.column_stack([np.arange(len(order)), origin, row_stride, extents])[order]
    pixels = np.concatenate([image.reshape(-1, 3) for image in images])
    pixels_V3, layout_N5 = upload((torch.from_numpy(pixels), torch.from_numpy(layout)), device)
    crops, start = pixels_V3.new_empty(len(order), size[1], size[0], 3), 0
    while start < len(order):
        longest_side = max(int(extents[order[start]].max()), *size)
        group = slice(start, start + max(_GROUP_PIXELS // longest_side**2, 1))
        padded_size = extents[order[group]].max(axis=0).tolist()
        resized = _resize_group(pixels_V3, layout_N5[group, 1:], padded_size, size, resample)
        crops.index_copy_(0, layout_N5[group, 0], resized)
        start = group.stop
    return crops


def _resize_group(
    pixels_V3: Tensor, layout_N4: Tensor, padded_size: Sequence[int], size: tuple[int, int], resample: str
) -> Tensor:
    """`layout_N4` has each crop's first pixel, its image's row stride, and its width and height."""
    origin_N1, row_stride_N1, width_N1, height_N1 = layout_N4.split(1, dim=1)
    x_W, y_H = (torch.arange(side, device=pixels_V3.device) for side in padded_size)
    row_start_NH = origin_N1 + y_H.minimum(height_N1 - 1) * row_stride_N1
    index_NWH = x_W.minimum(width_N1 - 1)[:, :, None] + row_start_NH[:, None]
    values = pixels_V3[index_NWH].flatten(2).float()  # [N, W, H * 3]
    values = _round_to_byte_range(_compute_weights(width_N1, x_W, size[0], resample).bmm(values))
    values = values.unflatten(2, (-1, 3)).transpose(1, 2).flatten(2)  # [N, H, S * 3]
    values = _round_to_byte_range(_compute_weights(height_N1, y_H, size[1], resample).bmm(values))
    return values.unflatten(2, (-1, 3)).to(torch.uint8)


def _compute_weights(length_N1: Tensor, positions: Tensor, output_size: int, resample: str) -> Tensor:
    """Return [N, output_size, len(positions)] weights. Where it shrinks a crop, the filter is widened to antialias."""
    length = length_N1[:, None].float()
    odd_outputs = torch.arange(1, 2 * output_size, 2, device=length.device)[:, None]
    # Between pixel centers, as a quotient of integers that float32 holds exactly.
    distance = ((2 * positions + 1) * output_size - odd_outputs * length).abs_().div_(2 * length.clamp(min=output_size))
    weights = FILTERS[resample](distance).mul_(positions < length)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def _round_to_byte_range(values: Tensor) -> Tensor:
    return values.add_(0.5).floor_().clamp_(0, 255)
