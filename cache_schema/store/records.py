"""The records that a cache stores in its groups' attributes. docs/format.md is the specification."""

from typing import TypeVar

import msgspec
from msgspec import Struct

from roicache.runtime.errors import DamagedCacheError

from ..recipe import Codec, Config, Recipe
from . import zarr_format
from .storage import Storage
from .zarr_format import METADATA

PARTS, SETS, CATALOG = "parts", "sets", "catalog"
AnyRecord = TypeVar("AnyRecord", bound=Struct)


class RootRecord(Struct, omit_defaults=True):
    format: int
    recipe: Config | None = None  # formats 1 to 3: that of all their taps


class ColumnRecord(Struct):
    shape: list[int]
    dtype: str


class Contents(Struct, kw_only=True, omit_defaults=True):
    """What the records of parts and sets share."""

    folder: str
    files: dict[str, tuple[int, int | None]]  # size and CRC-32; a shard may leave that to its chunks' checksums
    columns: dict[str, ColumnRecord]


class StoredTap(Struct):
    recipe: str  # its fingerprint
    codec: Codec


class PartRecord(Contents, kw_only=True):
    images: int
    regions: int  # those that it was the first to store, and so gives numbers to
    taps: dict[str, StoredTap] = {}
    parts: list[str] = []  # those that numbered its other rows
    detector: str = ""  # the fingerprint of the model that made its detections
    recipe: str = ""  # formats 1 to 3, in place of `taps`
    codec: Codec = "zstd"


class SetRecord(Contents, kw_only=True):
    parts: list[str]
    categories: list[str]
    predicates: list[str]
    root: str
    notes: Config
    counts: dict[str, int]
    failed_images: int
    digest: str
    placement: str


class ListedPart(Struct, frozen=True):
    name: str
    regions: int
    taps: tuple[str, ...] | None  # those whose files must exist. None: the part is gone, and only its numbers remain.


class Catalog(Struct, frozen=True):
    """The taps that a cache has, and its parts in the order in which they number regions."""

    recipes: tuple[Recipe, ...] = ()  # one for each tap
    detectors: tuple[Recipe, ...] = ()  # the R-CNNs that have detected; they have no taps
    parts: tuple[ListedPart, ...] = ()


def read_record(storage: Storage, folder: str, kind: type[AnyRecord]) -> AnyRecord | None:
    """The record that is committed in `folder`, or None if there is none."""
    path = f"{folder}/{METADATA}"
    try:
        content = zarr_format.parse_record(storage.read(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    if content is None:
        raise DamagedCacheError(path, "fails its checksum")
    try:
        record = msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise DamagedCacheError(path, f"is not a valid record ({error})") from None
    if isinstance(record, Contents) and not f"{record.folder}/".startswith(f"{folder}/"):
        raise DamagedCacheError(path, f"belongs to {record.folder}")
    return record


def publish_record(storage: Storage, folder: str, record: Struct) -> None:
    storage.publish(f"{folder}/{METADATA}".lstrip("/"), zarr_format.group_metadata(msgspec.to_builtins(record)))
