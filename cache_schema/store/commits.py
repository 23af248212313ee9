"""A folder of files that exists once its record, written last, lists their checksums. Parts and sets are such.

A file's checksum is CRC-32, not the chunks' CRC-32C: bytes that end in their own CRC-32C all have the same one, so
it would not notice two files being swapped.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from roicache.runtime.errors import DamagedCacheError

from ..tables import TEXT, Table
from . import zarr_format
from .records import ColumnRecord, Contents, publish_record
from .storage import Storage
from .zarr_format import METADATA

AnyTable = TypeVar("AnyTable", bound=Table)
Record = TypeVar("Record", bound=Contents)
_VERIFY_BLOCK_BYTES = 16 << 20


class FolderWriter:
    """Writes files under `folder`, which no other writer uses."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.storage, self.folder = storage, folder
        self.files: dict[str, tuple[int, int | None]] = {}
        self.columns: dict[str, ColumnRecord] = {}

    @contextlib.contextmanager
    def removed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.storage.remove(self.folder)
            raise

    def write(self, path: str, data: bytes) -> None:
        with self.storage.create(f"{self.folder}/{path}") as file:
            file.write(data)
        self.files[path] = len(data), zlib.crc32(data)

    def write_column(self, name: str, values: np.ndarray) -> None:
        if not len(values):
            return
        is_text = values.dtype == TEXT
        if is_text:  # Zarr v3 has no string type that all readers know
            values = np.frombuffer(json.dumps(values.tolist()).encode(), np.uint8)
        self.write(f"{name}/{METADATA}", zarr_format.array_metadata(values.shape, values.dtype, sharded=False))
        self.write(f"{name}/{zarr_format.chunk_key(values.ndim)}", zarr_format.encode_chunk(values))
        self.columns[name] = ColumnRecord(list(values.shape), "text" if is_text else values.dtype.name)

    def write_table(self, name: str, table: Table, skip: tuple[str, ...] = ()) -> None:
        for column, values in table.columns():
            if column not in skip:
                self.write_column(f"{name}_{column}", values)

    def commit(self, record_folder: str, record: Contents) -> None:
        paths = [f"{self.folder}/{path}" for path in self.files]
        # A worker that outlived its extraction may have had its files cleared away by the next one.
        for path in paths:
            self.storage.size(path)
        self.storage.sync_folders(paths)
        publish_record(self.storage, record_folder, record)


class CommittedFolder(Generic[Record]):
    def __init__(self, storage: Storage, record: Record) -> None:
        self.storage, self.record = storage, record
        self.folder, self.files = record.folder, record.files
        self.name = record.folder.split("/")[1]

    @property
    def stored_bytes(self) -> int:
        return sum(size for size, _ in self.files.values())

    def damaged(self, path: str, problem: str) -> DamagedCacheError:
        return DamagedCacheError(f"{self.folder}/{path}", problem)

    @contextlib.contextmanager
    def expecting(self, path: str) -> Iterator[str]:
        try:
            yield f"{self.folder}/{path}"
        except FileNotFoundError:
            raise self.damaged(path, "is missing") from None

    def check_size(self, path: str) -> int:
        with self.expecting(path) as full_path:
            size, expected = self.storage.size(full_path), self.files[path][0]
        if size != expected:
            raise self.damaged(path, f"has {size} bytes instead of {expected}")
        return size

    def find_damage(self) -> list[DamagedCacheError]:
        """Read every byte."""
        found = {}
        for path in self.files:
            try:
                self.check_file(path)
            except DamagedCacheError as error:
                found[error.path] = error
        return list(found.values())

    def check_file(self, path: str) -> None:
        size, crc = self.check_size(path), 0
        with self.expecting(path) as full_path:
            for start in range(0, size, _VERIFY_BLOCK_BYTES):
                length = min(_VERIFY_BLOCK_BYTES, size - start)
                crc = zlib.crc32(self.storage.read_ranges(full_path, [start], [length])[0], crc)
        self._require_checksum(path, crc)

    def read_column(self, name: str, absent: np.ndarray | None = None) -> np.ndarray:
        """`absent` is what an empty column, which is not stored, reads as."""
        if absent is not None and name not in self.record.columns:
            return absent
        column = self.record.columns[name]
        path = f"{name}/{zarr_format.chunk_key(len(column.shape))}"
        with self.expecting(path) as full_path:
            chunk = self.storage.read(full_path)
        self._require_checksum(path, zlib.crc32(chunk))
        values = np.empty(column.shape, np.uint8 if column.dtype == "text" else column.dtype)
        zarr_format.decode_chunk(chunk, values)
        return np.array(json.loads(values.tobytes()), TEXT) if column.dtype == "text" else values

    def read_table(self, name: str, kind: type[AnyTable]) -> AnyTable:
        stored = [column for column, _ in kind().columns() if f"{name}_{column}" in self.record.columns]
        return kind(**{column: self.read_column(f"{name}_{column}") for column in stored})

    def _require_checksum(self, path: str, crc: int) -> None:
        if crc != self.files[path][1]:
            raise self.damaged(path, "fails its checksum")
