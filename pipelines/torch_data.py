"""A cache as a PyTorch dataset, for one's own models."""

from collections.abc import Sequence

import numpy as np
import torch

from roicache.cache_schema.annotations import NO_REGION
from roicache.cache_schema.reader import Cache
from roicache.runtime.errors import unknown_name

Item = dict[str, torch.Tensor]


class RegionDataset(torch.utils.data.Dataset[Item]):
    """One item for each object of a set: its taps, `box`, `category`, `region_id` and `object` (its row in the set).

    With `validates`, only the objects of the images that the trainers validate on (True), or only the others (False).
    Objects on unreadable images are left out. It holds no open file, so a DataLoader's workers may fork or spawn.
    """

    def __init__(
        self, cache: Cache, name: str, taps: Sequence[str], split: str | None = None, validates: bool | None = None
    ) -> None:
        annotations = cache.annotations(name)
        splits = annotations.images.split[annotations.objects.image]
        if split is not None and split not in splits:
            raise unknown_name("split", split, sorted(set(splits)))
        self.cache, self.taps = cache, [taps] if isinstance(taps, str) else list(taps)
        objects = annotations.objects
        chosen = (objects.region != NO_REGION) & ((splits == split) | (split is None))
        chosen &= (annotations.images.validates[objects.image] == validates) | (validates is None)
        self.rows = np.flatnonzero(chosen)
        for tap in self.taps:  # so that a mistake shows here, and not in a worker
            cache.read(tap, objects.region[self.rows][~cache.has(tap, objects.region[self.rows])])
        # Plain arrays only: a worker that touches Python objects gets its own copy of their pages.
        self.region, self.region_id, self.box, self.category = (
            objects.region,
            objects.region_id,
            objects.box,
            objects.category,
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        rows = self.rows[list(indices)]
        columns = {tap: self.cache.read(tap, self.region[rows]) for tap in self.taps}
        columns |= {"box": self.box[rows], "category": self.category[rows].astype(np.int64), "object": rows}
        columns["region_id"] = self.region_id[rows]
        return [
            {name: torch.as_tensor(values[place]) for name, values in columns.items()} for place in range(len(rows))
        ]
