"""From a backbone's output to the values that a cache stores: grids, means, rounding and checks, on the device."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from roicache.cache_schema.recipe import MAP_TAP, MEAN_SUFFIX, Recipe
from roicache.cache_schema.store.encoding import FeatureMap
from roicache.runtime.errors import InputError
from roicache.runtime.transfers import download

from ..backbones.protocol import BatchOutput, Detected, Resized

_SAME_BITS = {torch.float16: torch.int16, torch.float32: torch.int32}
_INFINITY_BITS = {torch.float16: 0x7C00, torch.float32: 0x7F800000}


@dataclass(frozen=True)
class Computed:
    """What one backbone gave for one photo."""

    taps: dict[str, np.ndarray]  # with their means
    map: FeatureMap | None
    detected: Detected | None
    mask_chances: np.ndarray | None


def finished(output: BatchOutput, batch: Sequence[Resized], recipes: Mapping[str, Recipe]) -> list[Computed]:
    """With the batch's one download."""
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    flags: list[tuple[str, Tensor]] = []
    maps = [] if output.maps is None else [(MAP_TAP, output.maps)]
    for tap, values in itertools.chain(output.regions, maps):
        for name, (stored, is_finite) in _stored_arrays(tap, values, recipes[tap]):
            pieces[name].append(stored)
            flags.append((tap, is_finite))
    tensors = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in pieces.values()]
    masks = [] if output.masks is None else [output.masks]
    arrays = download(*tensors, *(flag for _, flag in flags), *masks)
    for (tap, _), has_passed in zip(flags, arrays[len(tensors) :]):
        if not has_passed:
            raise InputError(f"Features of {tap} are NaN, infinite or too large for {recipes[tap].dtype}.")
    return list(_by_photo(dict(zip(pieces, arrays)), arrays[-1] if masks else None, output, batch))


def _by_photo(
    arrays: dict[str, np.ndarray], masks: np.ndarray | None, output: BatchOutput, batch: Sequence[Resized]
) -> Iterator[Computed]:
    maps, region, mask = arrays.pop(MAP_TAP, None), 0, 0
    for row, photo in enumerate(batch):
        detected = output.detected[row] if output.detected else None
        regions, detections = len((detected or photo).boxes), len(detected.detections) if detected else 0
        x, y = (photo.scale[:2] / output.map_stride).tolist()
        yield Computed(
            {name: values[region : region + regions] for name, values in arrays.items() if regions},
            None if maps is None else FeatureMap(maps[row], (x, y)),
            detected,
            None if masks is None else masks[mask : mask + detections],
        )
        region, mask = region + regions, mask + detections


def _stored_arrays(tap: str, values: Tensor, recipe: Recipe) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    if tap != MAP_TAP:
        height, width, _ = recipe.taps[tap]
        if (height, width) != (1, 1):
            yield tap + MEAN_SUFFIX, rounded(values.mean(dim=(1, 2), dtype=torch.float32), recipe.dtype)
        values = regridded(values, height, width)
    yield tap, rounded(values, recipe.dtype, recipe.mantissa_bits, recipe.cell_step)


def regridded(values: Tensor, height: int, width: int) -> Tensor:
    """[R, h, w, C] -> [R, height, width, C]. Each cell is the mean over its area, so a region's mean stays."""
    if values.shape[1:3] == (height, width):
        return values
    shares = []
    for new, old in zip((height, width), values.shape[1:3]):
        edges = torch.arange(new + 1, device=values.device)[:, None] * (old / new)
        shares.append((edges - torch.arange(old, device=values.device)).clamp_(0, 1).diff(dim=0) * (new / old))
    return (torch.kron(*shares) @ values.float().flatten(1, 2)).unflatten(1, (height, width))


def rounded(
    values: Tensor, dtype: str, mantissa_bits: int | None = None, cell_step: float | None = None
) -> tuple[Tensor, Tensor]:
    """What the store's `to_stored` gives, bit for bit, and whether all of that is finite."""
    kind = getattr(torch, dtype)
    values = _in_steps(values.float(), cell_step) if cell_step else values
    stored = values.to(kind, memory_format=torch.contiguous_format, copy=True)
    bits = stored.view(_SAME_BITS[kind])
    dropped = max(-round(math.log2(torch.finfo(kind).eps)) - (mantissa_bits or 99), 0)
    half = (1 << dropped) // 2
    # Beforehand, because rounding carries a NaN's bits into the sign.
    is_finite = (bits & torch.iinfo(bits.dtype).max).amax() < _INFINITY_BITS[kind] - half
    if dropped:
        bits.add_((bits >> dropped).bitwise_and_(1).add_(half - 1)).bitwise_and_(-(1 << dropped))  # ties to even
    return stored, is_finite


def _in_steps(values: Tensor, share: float) -> Tensor:
    size = (values.square().sum(dim=-1) / values.count_nonzero(dim=-1).clamp_(min=1)).sqrt_()
    step = (share * size).clamp_(min=torch.finfo(torch.float32).tiny).log2_().round_().exp2_()[..., None]
    return (values / step).round_().mul_(step)
