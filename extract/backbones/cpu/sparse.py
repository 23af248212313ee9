"""Convolution that skips the zeros of its input, which after a ReLU are half of it or more.

For fp32 on CPUs with AVX2. It runs at four fifths of oneDNN's rate on dense input, and gains from there.
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from roicache.runtime.threads import in_shares

from .compiling import compiled
from .vectors import aligned_empty, as_pixels, at_least, load, nonzero_bits, store, zeros

_WIDTH = 64  # 64 sums fill half of the registers, and 64x64 weights half of the first-level cache
_BLOCK_PIXELS = 120


def pack_kernel(weight: Tensor) -> np.ndarray:
    """[K, C, S, S] -> [K / 64, S, S, C, 64]."""
    return weight.unflatten(0, (-1, _WIDTH)).permute(0, 3, 4, 2, 1).contiguous().numpy()


def convolve(
    images: Tensor, kernel: np.ndarray, bias: Tensor, stride: int, relu: bool, residual: Tensor | None = None
) -> Tensor:
    """[N, C, H, W] -> [N, K, H / stride, W / stride], channels last; padding S // 2. May overwrite `residual`."""
    count, _, height, width = images.shape
    shape = (count, -(-height // stride), -(-width // stride), len(bias))
    result = aligned_empty(*shape) if residual is None else as_pixels(residual).reshape(shape)
    rows, options = result.reshape(-1, len(bias)), (stride, residual is not None, np.float32(0 if relu else -np.inf))
    in_shares(_convolve, len(rows), torch.get_num_threads(), as_pixels(images), kernel, bias.numpy(), options, rows)
    return torch.from_numpy(result).permute(0, 3, 1, 2)


@compiled
def _convolve(
    start: int, end: int, pixels: np.ndarray, kernel: np.ndarray, bias: np.ndarray, options: tuple, rows: np.ndarray
) -> None:
    """Some of the [output pixels, K] `rows`."""
    stride, adds, floor = options
    weights = kernel.reshape(len(kernel), -1, _WIDTH, _WIDTH)  # [output group, input group, input, output]
    inputs = np.empty((weights.shape[1], _BLOCK_PIXELS, _WIDTH), np.float32)
    present = np.empty((weights.shape[1], _BLOCK_PIXELS), np.uint64)
    sums = np.empty((_BLOCK_PIXELS, _WIDTH), np.float32)
    for first in range(start, end, _BLOCK_PIXELS):
        count = min(_BLOCK_PIXELS, end - first)
        for pixel in range(count):
            _gather(pixels, first + pixel, kernel.shape[1], stride, inputs, present, pixel)
        for outputs in range(len(weights)):
            column = outputs * _WIDTH
            for group in range(len(inputs)):
                for pixel in range(count):
                    total = load(sums, (pixel, 0), _WIDTH) if group else load(bias, (column,), _WIDTH)
                    left = present[group, pixel]
                    while left:
                        channel = trailing_zeros(left)
                        left &= left - np.uint64(1)
                        total += load(weights, (outputs, group, channel, 0), _WIDTH) * inputs[group, pixel, channel]
                    if group < len(inputs) - 1:
                        store(sums, (pixel, 0), total)
                        continue
                    if adds:
                        total += load(rows, (first + pixel, column), _WIDTH)
                    store(rows, (first + pixel, column), at_least(total, floor))


@compiled
def _gather(
    pixels: np.ndarray, output: int, size: int, stride: int, inputs: np.ndarray, present: np.ndarray, place: int
) -> None:
    """Put the inputs of one output pixel in `inputs[:, place]`, and mark in `present` those that are not zero."""
    _, height, width, channels = pixels.shape
    row, column = divmod(output, -(-width // stride))
    image, row = divmod(row, -(-height // stride))
    top, left, group = row * stride - size // 2, column * stride - size // 2, 0
    for y in range(top, top + size):
        for x in range(left, left + size):
            is_inside = 0 <= y < height and 0 <= x < width
            for c in range(0, channels, _WIDTH):
                values = load(pixels, (image, y, x, c), _WIDTH) if is_inside else zeros(_WIDTH)
                store(inputs, (group, place, 0), values)
                present[group, place] = nonzero_bits(values)
                group += 1
