"""3x3 convolution by Winograd's F(7x7, 3x3), in 81 multiplications a tile instead of 441 (Lavin and Gray, 2016).

For fp32 on CPUs, where oneDNN has only the direct method. It is too inexact for 16-bit types. A tile of 7 fits a
region's crop exactly. The loops are compiled, because in PyTorch the transforms take as long as the products.
"""

import math

import numpy as np
import torch
from torch import Tensor

from roicache.runtime.threads import in_shares

from .compiling import compiled
from .vectors import Vector, aligned_empty, as_pixels, at_least, load, store, zeros

_WIDTH = 8
_TILE, _PATCH = 7, 9
_POINTS = np.array([0.25, -0.25, 0.7, -0.7, 1.2, -1.2, 2.4, -2.4])  # with infinity; these keep the error near 1e-5
_ROWS, _PANEL = 6, 16  # this many tiles by this many outputs fill AVX2's registers with sums


def _evaluation(terms: int) -> np.ndarray:
    """[9, terms]: a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(_PATCH)).T.astype(np.float32, order="C")
_OUTPUT = _evaluation(_TILE).T.astype(np.float32, order="C")
_KERNEL = torch.from_numpy(np.kron(_evaluation(3), _evaluation(3))).float()


def pack_kernel(weight: Tensor) -> np.ndarray:
    """[K, C, 3, 3] -> [81, K / 16, C, 16]."""
    panels = weight.unflatten(0, (-1, _PANEL)).permute(3, 4, 0, 2, 1)
    kernel = aligned_empty(_PATCH**2, *panels.shape[2:])
    torch.mm(_KERNEL, panels.reshape(9, -1), out=torch.from_numpy(kernel).flatten(1))
    return kernel


def convolve(images: Tensor, kernel: np.ndarray, bias: Tensor, relu: bool) -> Tensor:
    """[N, C, H, W] -> [N, K, H, W], both channels last; stride 1, padding 1. C and K are multiples of 16."""
    count, channels, height, width = images.shape
    pixels, result = as_pixels(images), aligned_empty(count, height, width, len(bias))
    threads, floor = torch.get_num_threads(), np.float32(0 if relu else -np.inf)
    corners = np.ascontiguousarray(np.mgrid[:count, :height:_TILE, :width:_TILE].reshape(3, -1).T)
    # Enough tiles at once to pay for reading the kernel, few enough to stay in the CPU's cache.
    blocks = math.ceil(len(corners) / (min(channels, 128) * threads))
    step = math.ceil(len(corners) / (blocks * _ROWS)) * _ROWS
    points, products = aligned_empty(step, _PATCH**2, channels), aligned_empty(step, _PATCH**2, len(bias))
    for first in range(0, len(corners), step):
        block = corners[first : first + step]
        points[len(block) : len(block) + _ROWS - 1] = 0  # multiplied too, and stale bytes can be slow numbers
        in_shares(_to_points, len(block), threads, pixels, block, points)
        in_shares(_multiply, _PATCH**2, threads, len(block), points, kernel, products)
        in_shares(_to_pixels, len(block), threads, products, block, bias.numpy(), floor, result)
    return torch.from_numpy(result).permute(0, 3, 1, 2)


@compiled
def _multiply(start: int, end: int, tiles: int, points: np.ndarray, kernel: np.ndarray, products: np.ndarray) -> None:
    """products[:, p] = points[:, p] @ kernel[p], for some points p. `torch.bmm` would repack the kernel each time."""
    for p in range(start, end):
        for panel in range(kernel.shape[1]):
            for tile in range(0, tiles, _ROWS):
                x = points[tile : tile + _ROWS]
                s0 = s1 = s2 = s3 = s4 = s5 = zeros(_PANEL)
                for c in range(kernel.shape[2]):
                    w = load(kernel, (p, panel, c, 0), _PANEL)
                    s0, s1, s2 = s0 + w * x[0, p, c], s1 + w * x[1, p, c], s2 + w * x[2, p, c]
                    s3, s4, s5 = s3 + w * x[3, p, c], s4 + w * x[4, p, c], s5 + w * x[5, p, c]
                for row, total in enumerate((s0, s1, s2, s3, s4, s5)):
                    store(products, (tile + row, p, panel * _PANEL), total)


@compiled
def _to_points(start: int, end: int, pixels: np.ndarray, corners: np.ndarray, points: np.ndarray) -> None:
    """[N, H, W, C] -> [T, 81, C], for the T tiles that start at `corners`: image, row, column."""
    _, height, width, channels = pixels.shape
    row, half = np.empty((_PATCH, channels), np.float32), np.empty((_PATCH, _PATCH, channels), np.float32)
    for tile in range(start, end):
        image, top, left = corners[tile, 0], corners[tile, 1] - 1, corners[tile, 2] - 1
        for i in range(_PATCH):
            for j in range(_PATCH):
                y, x = top + i, left + j
                is_inside = 0 <= y < height and 0 <= x < width
                for c in range(0, channels, _WIDTH):
                    store(row, (j, c), load(pixels, (image, y, x, c), _WIDTH) if is_inside else zeros(_WIDTH))
            _apply_input(row, half[i])
        _apply_input(half.reshape(_PATCH, -1), points[tile].reshape(_PATCH, -1))


@compiled
def _to_pixels(
    start: int, end: int, points: np.ndarray, corners: np.ndarray, bias: np.ndarray, floor: float, pixels: np.ndarray
) -> None:
    """The way back: [T, 81, K] -> the tiles of [N, H, W, K], with the bias added and nothing under `floor`."""
    _, height, width, channels = pixels.shape
    row, half = np.empty((_TILE, channels), np.float32), np.empty((_TILE, _PATCH, channels), np.float32)
    for tile in range(start, end):
        image, top, left = corners[tile, 0], corners[tile, 1], corners[tile, 2]
        _apply_output(points[tile].reshape(_PATCH, -1), half.reshape(_TILE, -1))
        for i in range(min(_TILE, height - top)):
            _apply_output(half[i], row)
            for j in range(min(_TILE, width - left)):
                for c in range(0, channels, _WIDTH):
                    value = load(row, (j, c), _WIDTH) + load(bias, (c,), _WIDTH)
                    store(pixels, (image, top + i, left + j, c), at_least(value, floor))


@compiled
def _apply_input(source: np.ndarray, target: np.ndarray) -> None:
    """target = _INPUT @ source. The rows of opposite points differ only in the sign of their odd terms."""
    for c in range(0, source.shape[1], _WIDTH):
        x0, x1, x2 = load(source, (0, c), _WIDTH), load(source, (1, c), _WIDTH), load(source, (2, c), _WIDTH)
        x3, x4, x5 = load(source, (3, c), _WIDTH), load(source, (4, c), _WIDTH), load(source, (5, c), _WIDTH)
        x6, x7, x8 = load(source, (6, c), _WIDTH), load(source, (7, c), _WIDTH), load(source, (8, c), _WIDTH)
        for i in range(0, 8, 2):
            even = x0 * _INPUT[i, 0] + x2 * _INPUT[i, 2] + x4 * _INPUT[i, 4] + x6 * _INPUT[i, 6]
            odd = x1 * _INPUT[i, 1] + x3 * _INPUT[i, 3] + x5 * _INPUT[i, 5] + x7 * _INPUT[i, 7]
            store(target, (i, c), even + odd)
            store(target, (i + 1, c), even - odd)
        store(target, (8, c), x8 + x0 * _INPUT[8, 0] + x2 * _INPUT[8, 2] + x4 * _INPUT[8, 4] + x6 * _INPUT[8, 6])


@compiled
def _apply_output(source: np.ndarray, target: np.ndarray) -> None:
    """target = _OUTPUT @ source. Even rows need only the sums of opposite points, odd rows their differences."""
    for c in range(0, source.shape[1], _WIDTH):
        pairs = (_pair(source, 0, c), _pair(source, 2, c), _pair(source, 4, c), _pair(source, 6, c))
        for i in range(_TILE):
            total = load(source, (8, c), _WIDTH) if i == _TILE - 1 else zeros(_WIDTH)
            for pair in range(4):
                total += pairs[pair][i % 2] * _OUTPUT[i, 2 * pair]
            store(target, (i, c), total)


@compiled
def _pair(source: np.ndarray, row: int, column: int) -> tuple[Vector, Vector]:
    first, second = load(source, (row, column), _WIDTH), load(source, (row + 1, column), _WIDTH)
    return first + second, first - second
