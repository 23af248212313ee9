"""A part: some taps of the regions of a few hundred images, written by one task and never changed."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..ids import region_ids
from ..recipe import MEAN_SUFFIX, tap_of
from ..tables import TEXT, Column, Table, column
from . import zarr_format
from .commits import CommittedFolder
from .decoding import Decoder
from .encoding import Detections
from .records import PartRecord
from .storage import Storage

PART_NAME = re.compile(r"(part|[0-9a-f]{16})-[0-9a-f]{8}")  # other folders are not ours
_CHECKSUMS = "checksums_"
_BLOCK_ROWS = 64
_NO_BOXES = np.zeros((0, 4), np.float32)


@dataclass(kw_only=True, eq=False)
class PartImages(Table):
    """Regions, map blocks, detections and proposals are stored image after image; these are the counts."""

    key: Column = column(TEXT)
    regions: Column = column(np.int32)
    map_blocks: Column = column(np.int32, 0)
    map_size: Column = column(np.int32, 0, width=2)  # height, width in cells
    map_scale: Column = column(np.float32, 0, width=2)
    detections: Column = column(np.int32, -1)  # -1 where the detector was not asked
    proposals: Column = column(np.int32, 0)

    def span(self, counts: str, image: int) -> slice:
        """The rows that belong to one image, in the array that the column `counts` counts."""
        sizes = getattr(self, counts)[: image + 1].clip(min=0)
        end = int(sizes.sum())
        return slice(end - int(sizes[-1]), end)


class Part(CommittedFolder[PartRecord]):
    """Reads one committed part. Of the taps in its record, it has only `taps`: the others were removed."""

    def __init__(self, storage: Storage, record: PartRecord, taps: Iterable[str]) -> None:
        super().__init__(storage, record)
        self.taps = tuple(taps)
        self.rows = record.columns["boxes"].shape[0] if "boxes" in record.columns else 0
        self.files = {path: file for path, file in record.files.items() if self.tap_at(path) in (None, *self.taps)}
        self._shard_paths = {
            path.partition("/")[0]: path
            for path in self.files
            if "/c." in path and _CHECKSUMS + path.partition("/")[0] in record.columns
        }
        self._indexes: dict[str, np.ndarray] = {}

    def tap_at(self, path: str) -> str | None:
        """The tap that one of the part's files belongs to; None for the columns that describe its rows."""
        array = path.partition("/")[0]
        tap = tap_of(array if array in self.record.taps else array.removeprefix(_CHECKSUMS))
        return tap if tap in self.record.taps else None

    @cached_property
    def images(self) -> PartImages:
        return self.read_table("images", PartImages)

    @cached_property
    def keys(self) -> np.ndarray:
        return self.read_column("images_key")

    @cached_property
    def boxes(self) -> np.ndarray:
        return self.read_column("boxes", _NO_BOXES)

    @cached_property
    def ids(self) -> np.ndarray:
        return region_ids(self.keys, self.boxes, np.arange(len(self.keys)).repeat(self.read_column("images_regions")))

    @cached_property
    def pointers(self) -> np.ndarray:
        """[rows, 2] an index into the record's `parts` and a place there, or -1 twice for a region that is new here."""
        return self.read_column("pointer")

    @cached_property
    def proposals(self) -> np.ndarray:
        return self.read_column("proposals", _NO_BOXES)

    @cached_property
    def detections(self) -> Detections:
        return self.read_table("detections", Detections)

    def tap_bytes(self, tap: str) -> int:
        return sum(self.files[self._shard_paths[a]][0] for a in (tap, tap + MEAN_SUFFIX) if a in self._shard_paths)

    def arrays_of(self, tap: str) -> list[str]:
        return [array for array in self._shard_paths if tap_of(array) == tap]

    def read_into(self, array: str, rows: np.ndarray, out: np.ndarray, places: np.ndarray, decode: Decoder) -> None:
        """Decode `rows` of a sharded array straight into `out[place]`."""
        tap = tap_of(array)
        codec = self.record.taps[tap].codec
        for chunk, place in zip(self.chunks(array if array in self._shard_paths else tap, rows), places.tolist()):
            decode(chunk, out[place], codec)

    def chunks(self, array: str, rows: np.ndarray) -> list[bytes]:
        """A chunk's own checksum shows that it is whole, the recorded one that it is the right chunk."""
        path = self._shard_paths[array]
        starts, lengths, checksums = self._index(array)[rows].T.tolist()
        with self.expecting(path) as full_path:
            chunks = self.storage.read_ranges(full_path, starts, lengths)
        for chunk, expected in zip(chunks, checksums):
            if not zarr_format.is_intact(chunk) or zarr_format.stored_checksum(chunk) != expected:
                raise self.damaged(path, "holds a chunk that fails its checksum")
        return chunks

    def row_bytes(self, array: str) -> np.ndarray:
        return self._index(array)[:, 1]

    def check_file(self, path: str) -> None:
        if self.files[path][1] is not None:
            super().check_file(path)
            return
        array = path.partition("/")[0]
        self._indexes.pop(array, None)
        for rows in _blocks(len(self._index(array))):
            self.chunks(array, rows)

    def _index(self, array: str) -> np.ndarray:
        """[rows, 3] offsets, lengths and checksums of a shard's chunks."""
        if array not in self._indexes:
            path, checksums = self._shard_paths[array], self.read_column(_CHECKSUMS + array)
            size, length = self.check_size(path), zarr_format.shard_index_bytes(len(checksums))
            with self.expecting(path) as full_path:
                (data,) = self.storage.read_ranges(full_path, [size - length], [length])
            if not zarr_format.is_intact(data):
                raise self.damaged(path, "has an index that fails its checksum")
            self._indexes[array] = np.column_stack([zarr_format.decode_shard_index(data), checksums]).astype(np.int64)
        return self._indexes[array]


def _blocks(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + _BLOCK_ROWS, count)) for start in range(0, count, _BLOCK_ROWS))
