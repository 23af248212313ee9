"""Fixed shapes for the relationship models' training batches.

R objects of I images, at most N an image; P pairs; V cells of all maps; S samples and K cells along a pooled bin.
"""

from collections.abc import Mapping
from typing import ClassVar, cast

import torch
from torch import Tensor

from roicache.runtime.pooling import pad_rois

from ..training.padding import Padding, Sizes, pad_tensor
from .batches import NO_TARGET, MapRegions, RelationBatch

Samples = list[dict[str, Tensor] | MapRegions]  # STA's pre-training batch: subjects, and objects


class RelationPadding(Padding[RelationBatch]):
    """Added objects have category 0 and are in no pair. Added pairs have the target -100."""

    dimensions: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("features", "boxes", "categories", "confidence", "image"), "R"),
        **dict.fromkeys(("members", "mask"), "IN"),
        **dict.fromkeys(("pairs", "geometry", "target", "pair_mask"), "P"),
    }

    def get_fill_values(self, sizes: Sizes) -> Mapping[str, float]:
        return {"target": NO_TARGET}

    def measure(self, batch: RelationBatch) -> dict[str, int]:
        return super().measure(batch) | (_measure_maps(batch.maps) if batch.maps else {})

    def pad(self, batch: RelationBatch, sizes: Sizes) -> RelationBatch:
        pair_mask = torch.ones(len(batch.pairs), dtype=torch.bool, device=batch.pairs.device)
        maps = _pad_maps(batch.maps, sizes["R"], sizes) if batch.maps else None
        return super().pad(batch._replace(pair_mask=pair_mask, maps=maps), sizes)


class WeakPadding(RelationPadding):
    """`target` is [I, predicates]."""

    dimensions: ClassVar[Mapping[str, str]] = {**RelationPadding.dimensions, "target": "I"}

    def get_fill_values(self, sizes: Sizes) -> Mapping[str, float]:
        return {}


class SampledRegionsPadding(Padding[Samples]):
    """For pre-training with `--oa-on map`. The number of regions is constant; their maps vary."""

    def measure(self, batch: Samples) -> dict[str, int]:
        subjects, objects = (_measure_maps(regions) for regions in cast(list[MapRegions], batch))
        return {letter: max(size, objects[letter]) for letter, size in subjects.items()}

    def pad(self, batch: Samples, sizes: Sizes) -> Samples:
        return [_pad_maps(regions, len(regions.rois), sizes) for regions in cast(list[MapRegions], batch)]


def _measure_maps(regions: MapRegions) -> dict[str, int]:
    return {"V": len(regions.cells), "S": regions.rois.most_samples, "K": regions.rois.widest_block}


def _pad_maps(regions: MapRegions, region_count: int, sizes: Sizes) -> MapRegions:
    cells, map_index = (pad_tensor(tensor, [sizes["V"]]) for tensor in (regions.cells, regions.map_index))
    return MapRegions(cells, map_index, pad_rois(regions.rois, region_count, sizes["S"], sizes["K"]))
