"""RoIAlign on channels-last maps, for a whole batch at once, on any device and with gradients.

It gives torchvision's values. Each output cell is a weighted sum of a small block of map cells, and `embedding_bag`
does the sums over whole channel vectors. The host only counts the blocks' cells, so that the device is never asked.

R regions, P bins along an axis, S samples in a bin, K cells in a block's side. Pairs are x, y.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .transfers import upload


@dataclass(frozen=True, kw_only=True)
class Rois:
    """Boxes, ready to be pooled. The arrays are on the host until `upload` moves them with the rest of a batch."""

    bins: Tensor  # [R, 3, 2] float32: where the first bin starts, a bin's size and its number of samples
    blocks: Tensor  # [R, 5] int32: a block's sides; the map's number, or its first cell; the map's sides
    size: int
    ragged: bool  # whether the maps differ in size
    most_samples: int
    widest_block: int
    cells_in_blocks: int  # of one bin of each region

    def __len__(self) -> int:
        return len(self.bins)


def plan_rois(
    boxes: np.ndarray,
    maps: np.ndarray,
    size: int = 7,
    *,
    map_sizes: np.ndarray | None = None,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Rois:
    """For [R, 4] `boxes`, given in cells of the [R] `maps`. Maps that differ need `map_sizes`: [M, 2] height, width."""
    corners = boxes.astype(np.float32).reshape(-1, 2, 2) - np.float32(0.5 * aligned)
    step = np.maximum(corners[:, 1] - corners[:, 0], 0 if aligned else 1) / np.float32(size)
    samples = np.full_like(step, sampling_ratio) if sampling_ratio else np.ceil(step)
    blocks = np.zeros((len(boxes), 5), np.int32)
    blocks[:, :2] = np.ceil(step * (samples - 1) / np.maximum(samples, 1)) + 2
    if map_sizes is None:
        blocks[:, 2] = maps
    else:
        cells = np.prod(map_sizes, axis=1)
        blocks[:, 2], blocks[:, 3:] = (np.cumsum(cells) - cells)[maps], np.asarray(map_sizes)[maps, ::-1]
    return Rois(
        bins=torch.from_numpy(np.stack([corners[:, 0], step, samples], axis=1)),
        blocks=torch.from_numpy(blocks),
        size=size,
        ragged=map_sizes is not None,
        most_samples=int(samples.max(initial=1)),
        widest_block=int(blocks[:, :2].max(initial=1)),
        cells_in_blocks=int(blocks[:, :2].prod(axis=1).sum()),
    )


def pad_rois(rois: Rois, count: int, most_samples: int, widest_block: int) -> Rois:
    """Return `count` ragged regions, whose pooling has shapes that depend only on the arguments.

    Every block is enlarged to `widest_block` with cells of weight 0. The added regions pool to zeros.
    """
    bins = rois.bins.new_zeros(count, 3, 2)
    blocks = rois.blocks.new_zeros(count, 5)
    blocks[:, 3:].fill_(1)
    bins[: len(rois)] = rois.bins
    blocks[: len(rois)] = rois.blocks
    blocks[:, :2].fill_(widest_block)
    return replace(
        rois,
        bins=bins,
        blocks=blocks,
        most_samples=most_samples,
        widest_block=widest_block,
        cells_in_blocks=count * widest_block**2,
    )


def pool_rois(features: Tensor, rois: Rois, dtype: torch.dtype | None = None, every: int = 1) -> Tensor:
    """[R, P, P, C] from [B, H, W, C] maps; or, if they differ in size, from all of their cells in a row: [cells, C].

    `every=2` computes only the even rows and columns, which is all that a strided 1x1 convolution reads.
    """
    side, channels = len(range(0, rois.size, every)), features.shape[-1]
    if not len(rois):
        return features.new_zeros(0, side, side, channels, dtype=dtype)
    block, origin, limit = rois.blocks[:, :2], rois.blocks[:, 2], rois.blocks[:, 3:]
    if not rois.ragged:
        height, width = features.shape[1:3]
        origin, limit = origin * (height * width), torch.empty_like(limit)
        limit[:, 0].fill_(width)
        limit[:, 1].fill_(height)
    cell_R2PK, weight_R2PK = _along_axes(rois, limit, every)
    cell_R2PK[:, 1].mul_(limit[:, 0, None, None]).add_(origin[:, None, None])
    # One entry for each cell of each region's block, repeated for every bin: [P, P, entries].
    counts = block[:, 0] * block[:, 1]
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    region = torch.repeat_interleave(counts, output_size=rois.cells_in_blocks)
    place, columns = _count(len(region), features) - starts[region], block[:, 0][region]
    row = place.div(columns, rounding_mode="floor")
    at_x, at_y = region * rois.widest_block + place - row * columns, region * rois.widest_block + row

    def entries(table_R2PK: Tensor) -> tuple[Tensor, Tensor]:
        x, y = table_R2PK.permute(1, 2, 0, 3).flatten(2)
        return y.index_select(1, at_y)[:, None], x.index_select(1, at_x)

    pooled = functional.embedding_bag(
        torch.add(*entries(cell_R2PK)).flatten(),
        features.reshape(-1, channels),
        (_count(side * side, features)[:, None] * len(region) + starts).flatten(),
        mode="sum",
        per_sample_weights=torch.mul(*entries(weight_R2PK)).flatten().to(features.dtype),
    )
    pooled = pooled.view(side, side, len(rois), channels).permute(2, 0, 1, 3)
    return pooled.to(dtype or pooled.dtype, memory_format=torch.contiguous_format, copy=True)


def _along_axes(rois: Rois, limit_R2: Tensor, every: int) -> tuple[Tensor, Tensor]:
    """The cells that each bin touches along x and y, and their weights: both [R, 2, P, K]."""
    start, step, samples = rois.bins[..., None, None].unbind(1)
    limit, divisor = limit_R2[..., None, None], samples.clamp(min=1)
    bins = torch.arange(0, rois.size, every, device=step.device)[:, None]
    sample = _count(rois.most_samples, step)
    position_R2PS = start + bins * step + (sample + 0.5) * step / divisor
    share = ((sample < samples) & (position_R2PS >= -1) & (position_R2PS <= limit)) / divisor
    position_R2PS = position_R2PS.clamp_(min=0).minimum(limit - 1)
    below = position_R2PS.int()
    cell = below[..., :1] + _count(rois.widest_block, step)
    slot, upper_share = (below - below[..., :1]).long(), position_R2PS.sub_(below).mul_(share)
    slots = torch.cat([slot, slot + 1], dim=-1).clamp_(max=rois.widest_block - 1)
    weight = step.new_zeros(cell.shape).scatter_add_(-1, slots, torch.cat([share - upper_share, upper_share], dim=-1))
    return cell.minimum(limit - 1), weight


def _count(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def roi_align(
    features: Tensor, boxes: np.ndarray, size: int, *, sampling_ratio: int = 0, aligned: bool = True, every: int = 1
) -> Tensor:
    """Pool one [H, W, C] map at [R, 4] `boxes`, given in cells, into [R, size, size, C]."""
    maps = np.zeros(len(boxes), np.int64)
    rois = plan_rois(boxes, maps, size, sampling_ratio=sampling_ratio, aligned=aligned)
    return pool_rois(features[None], upload(rois, features.device), every=every)
