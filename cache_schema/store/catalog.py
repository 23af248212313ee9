"""The top of a cache: its root, and the versions of its catalog. A version is written once, and the last counts."""

import dataclasses

import msgspec

from roicache.runtime.errors import DamagedCacheError, InputError
from roicache.runtime.files import DRAFT_SUFFIX, LOCK_FILE

from ..recipe import Recipe
from . import zarr_format
from .records import CATALOG, PARTS, SETS, Catalog, RootRecord, publish_record, read_record
from .storage import Storage
from .zarr_format import METADATA

FORMAT_VERSION = 4


def read_root(storage: Storage) -> RootRecord | None:
    """None if there is no cache here yet. Raises if the place holds something else."""
    try:
        data = storage.read(METADATA)
    except NotADirectoryError:
        raise InputError(f"{storage.url} is a file, not a cache.") from None
    except FileNotFoundError:
        if all(name == LOCK_FILE or name.endswith(DRAFT_SUFFIX) for name in storage.children("")):
            return None
        raise InputError(f"{storage.url} holds other files and is not a cache: it has no {METADATA}.") from None
    content = zarr_format.parse_record(data)
    if content is None:
        if b"roicache" in data or storage.children(PARTS):
            raise DamagedCacheError(METADATA, "fails its checksum")
        raise InputError(f"{storage.url} is a Zarr store, but not a cache.")
    root = msgspec.convert(content, RootRecord)
    if root.format > FORMAT_VERSION:
        raise InputError(f"{storage.url} has format {root.format}; upgrade roicache to read it.")
    return root


def root_recipe(root: RootRecord | None) -> Recipe | None:
    """The one recipe of a cache that began in formats 1 to 3. Format 1 names no codec."""
    return msgspec.convert({"codec": "zstd", **root.recipe}, Recipe) if root and root.recipe else None


def start_cache(storage: Storage) -> None:
    if read_root(storage) is None:
        publish_record(storage, "", RootRecord(FORMAT_VERSION))
    for group in (PARTS, SETS):
        _start_group(storage, group)


def catalog_versions(storage: Storage) -> list[str]:
    """Their folders, the oldest first."""
    return [f"{CATALOG}/{name}" for name in storage.children(CATALOG) if len(name) == 6 and name.isdigit()]


def read_catalog(storage: Storage, skip: frozenset[str] = frozenset()) -> Catalog | None:
    """The last version whose folder is not in `skip`."""
    versions = (
        read_record(storage, folder, Catalog) for folder in reversed(catalog_versions(storage)) if folder not in skip
    )
    return next((catalog for catalog in versions if catalog is not None), None)


def first_catalog(legacy: Recipe | None) -> Catalog:
    """What holds until one is written: in formats 1 to 3, the root's recipe gives the taps."""
    if legacy is None:
        return Catalog()
    detectors = (dataclasses.replace(legacy, taps={}),) if "detector" in legacy.source else ()
    return Catalog(recipes=tuple(legacy.by_tap().values()), detectors=detectors)


def publish_catalog(storage: Storage, catalog: Catalog) -> None:
    _start_group(storage, CATALOG)
    last = int((catalog_versions(storage) or ["000000"])[-1][-6:])
    publish_record(storage, f"{CATALOG}/{last + 1:06}", catalog)


def _start_group(storage: Storage, group: str) -> None:
    if METADATA not in storage.children(group):
        storage.publish(f"{group}/{METADATA}", zarr_format.group_metadata())
