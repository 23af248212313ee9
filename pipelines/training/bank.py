"""Features on the device: kept there from their first use while there is room, and streamed otherwise."""

import math
import os
import threading
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.store.encoding import FeatureMap
from roicache.runtime.device import free_memory
from roicache.runtime.transfers import upload

# A float16 that is not negative and has 3 mantissa bits lies wholly in bits 7 to 14.
_BYTE_SHIFT, _OUTSIDE_BYTE = 7, 0x807F
_PADDING, _ABSENT = 0, -1  # slots
_HOST_SHARE, _DEVICE_SHARE, _DEVICE_RESERVE = 0.25, 0.85, 6e9
_TABLE_SHARE = 0.95  # of the room that is left, so that small taps still fit after a large one


class Features(Protocol):
    """Where features come from: a cache, or one new photo."""

    def read(self, tap: str, regions: ArrayLike) -> np.ndarray: ...

    def read_map(self, image_key: str) -> FeatureMap: ...


def room_for_features(device: torch.device) -> float:
    """Bytes. The model, its gradients and its batches need the rest."""
    free = free_memory(device)
    if device.type == "cpu":
        return _HOST_SHARE * free / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(min(_DEVICE_SHARE * free, free - _DEVICE_RESERVE), 0)


class FeatureBank:
    """Keeps up to `regions` rows of each tap. Kept or streamed, the values are the same, and nothing waits."""

    def __init__(self, source: Features, device: torch.device, regions: int = 0) -> None:
        self.source, self.device, self._regions = source, device, regions
        self._room = room_for_features(device) if regions else 0.0
        self._tables: dict[tuple[str, int | None], _Table] = {}
        self._maps: dict[str, tuple[Tensor, tuple[float, float]]] = {}
        self._lock = threading.Lock()
        self._takes: set[threading.Event] = set()  # under way

    @property
    def kept_bytes(self) -> int:
        kept = [*(table.rows for table in self._tables.values()), *(values for values, _ in self._maps.values())]
        return sum(values.nbytes for values in kept)

    def release(self) -> None:
        """Give the memory back, and stream from now on."""
        with self._lock:
            self._tables, self._maps, self._room = {}, {}, 0.0
        # A loader that is still gathering holds on to its table.
        for take in self._takes.copy():
            take.wait()

    def take(self, tap: str, regions: ArrayLike, grid: int | None = None) -> Tensor:
        """[*regions.shape, H, W, C], averaged down to `grid` cells a side at most. Region -1 is padding: zeros."""
        self._takes.add(done := threading.Event())
        try:
            return self._take(tap, regions, grid)
        finally:
            self._takes.remove(done)
            done.set()

    def _take(self, tap: str, regions: ArrayLike, grid: int | None) -> Tensor:
        shape, wanted = np.shape(regions), np.asarray(regions, np.int64).reshape(-1)
        table = self._tables.get((tap, grid))
        if table is None and not self._room and (wanted >= 0).all():
            return _unflattened(upload(self._read(tap, wanted, grid), self.device), shape)
        if table is not None and (slots := table.find(wanted)).min(initial=_PADDING) != _ABSENT:
            return _unflattened(table.gather(slots), shape)
        lacking = np.unique(wanted[wanted >= 0 if table is None else slots == _ABSENT])
        values = self._read(tap, lacking, grid)
        with self._lock:
            table = table or self._tables.get((tap, grid)) or self._new_table(tap, grid, values)
            table.keep(lacking, values)
        slots = table.find(wanted)
        taken = table.gather(slots.clip(min=_PADDING))
        if len(streamed := np.flatnonzero(slots == _ABSENT)):
            arrays = streamed, values[lacking.searchsorted(wanted[streamed])]
            places, rows = upload([torch.from_numpy(array) for array in arrays], self.device)
            taken.index_copy_(0, places, rows)
        return _unflattened(taken, shape)

    def take_map(self, image_key: str) -> tuple[Tensor, tuple[float, float]]:
        """An image's [H, W, C] map, and its cells per pixel along x and y."""
        if found := self._maps.get(image_key):
            return found
        stored = self.source.read_map(image_key)
        found = upload(torch.as_tensor(stored.values), self.device), stored.scale
        with self._lock:
            if found[0].nbytes <= self._room and image_key not in self._maps:
                self._maps[image_key], self._room = found, self._room - found[0].nbytes
        return found

    def _read(self, tap: str, regions: np.ndarray, grid: int | None) -> np.ndarray:
        values = self.source.read(tap, regions)
        if grid is None or values.ndim != 4 or max(values.shape[1:3]) <= grid:
            return values
        size = (min(values.shape[1], grid), min(values.shape[2], grid))
        pooled = functional.adaptive_avg_pool2d(torch.from_numpy(values).permute(0, 3, 1, 2), size)
        return pooled.permute(0, 2, 3, 1).contiguous().numpy()

    def _new_table(self, tap: str, grid: int | None, sample: np.ndarray) -> "_Table":
        in_bytes = bool(len(sample) and _fits_a_byte(sample).all())
        row_bytes = math.prod(sample.shape[1:]) * (1 if in_bytes else sample.itemsize)
        capacity = min(self._regions, int(_TABLE_SHARE * self._room / row_bytes)) if len(sample) else 0
        table = _Table(sample, capacity, in_bytes, self.device)
        if capacity:
            self._tables[tap, grid], self._room = table, self._room - capacity * row_bytes
        return table


class _Table:
    """Rows of one tap. A row never changes once it has a slot, so reading needs no lock."""

    def __init__(self, sample: np.ndarray, capacity: int, in_bytes: bool, device: torch.device) -> None:
        dtype = torch.uint8 if in_bytes else torch.from_numpy(sample).dtype
        self.rows = torch.empty((1 + capacity, *sample.shape[1:]), dtype=dtype, device=device)
        self.rows[_PADDING].zero_()
        self._in_bytes, self._used = in_bytes, 1
        self._slots = np.array([_PADDING, _ABSENT])  # by region + 1; the last entry stands for all higher regions

    def find(self, regions: np.ndarray) -> np.ndarray:
        return self._slots.take(regions + 1, mode="clip")

    def keep(self, regions: np.ndarray, values: np.ndarray) -> None:
        """As many as there is room for, and only those that it can hold exactly."""
        if not (room := len(self.rows) - self._used):
            return
        is_wanted = (self.find(regions) == _ABSENT) & (_fits_a_byte(values) if self._in_bytes else True)
        if not len(chosen := np.flatnonzero(is_wanted)[:room]):
            return
        if len(chosen) < len(regions):
            regions, values = regions[chosen], values[chosen]
        stored = (values.view(np.uint16) >> _BYTE_SHIFT).astype(np.uint8) if self._in_bytes else values
        start, self._used = self._used, self._used + len(regions)
        self.rows[start : self._used] = upload(torch.from_numpy(stored), self.rows.device)
        if (needed := int(regions.max()) + 3) > len(self._slots):
            self._slots = np.pad(self._slots, (0, 2 * needed - len(self._slots)), constant_values=_ABSENT)
        self._slots[regions + 1] = np.arange(start, self._used)

    def gather(self, slots: np.ndarray) -> Tensor:
        rows = self.rows.index_select(0, upload(torch.from_numpy(slots), self.rows.device))
        return rows.to(torch.int16).mul_(1 << _BYTE_SHIFT).view(torch.float16) if self._in_bytes else rows


def _fits_a_byte(values: np.ndarray) -> np.ndarray:
    """[N], for [N, ...] values."""
    if values.dtype != np.float16:
        return np.zeros(len(values), bool)
    return np.bitwise_or.reduce(values.view(np.uint16).reshape(len(values), -1), axis=1) & _OUTSIDE_BYTE == 0


def _unflattened(rows: np.ndarray | Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.as_tensor(rows).reshape(*shape, *rows.shape[1:])
