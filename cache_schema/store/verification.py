"""Checking every byte of a cache against its records."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from roicache.runtime.errors import DamagedCacheError, InputError
from roicache.runtime.threads import prefetch

from .catalog import catalog_versions, read_root, root_recipe
from .parts import Part
from .records import CATALOG, PARTS, SETS, Catalog, read_record
from .sets import StoredSet, open_set, set_names
from .snapshot import Changes, Snapshot, open_part, part_folders
from .storage import Location, Storage, open_storage
from .sweeping import unfinished_folders


@dataclass
class Verification:
    whole: dict[str, Part | StoredSet] = field(default_factory=dict)  # by folder, such as parts/NAME or sets/NAME
    damaged: dict[str, list[DamagedCacheError]] = field(default_factory=dict)
    damaged_taps: dict[str, frozenset[str]] = field(default_factory=dict)  # of parts whose other files are whole
    unfinished: list[str] = field(default_factory=list)  # never committed and needed by nothing

    @property
    def checked_bytes(self) -> int:
        return sum(folder.stored_bytes for folder in self.whole.values())


def verify(location: Location) -> Verification:
    storage, result = open_storage(location), Verification()
    if read_root(storage) is None:
        raise InputError(f"There is no cache at {storage.url}.")
    _check_records(storage, result)
    snapshot = Snapshot(storage, Changes(removed_folders=frozenset(result.damaged)))
    # A part that the catalog has given up is not damage, whatever is left of it.
    for part in snapshot.published.parts:
        if part.taps is None:
            result.damaged.pop(f"{PARTS}/{part.name}", None)
    result.unfinished = [folder for folder in unfinished_folders(snapshot) if folder not in result.damaged]
    for part in snapshot.missing:
        result.damaged[f"{PARTS}/{part.name}"] = [DamagedCacheError(f"{PARTS}/{part.name}", "is missing")]
    folders = snapshot.folders
    found = prefetch(lambda folder: folder.find_damage(), folders.values(), storage.read_threads, storage.read_threads)
    for (name, folder), damage in zip(folders.items(), found):
        if not damage:
            result.whole[name] = folder
            continue
        result.damaged[name] = damage
        if isinstance(folder, Part):
            taps = [folder.tap_at(error.path.removeprefix(f"{name}/")) for error in damage]
            if all(taps):
                result.damaged_taps[folder.name] = frozenset(filter(None, taps))
    return result


def _check_records(storage: Storage, result: Verification) -> None:
    """What would keep the cache from opening."""

    def check(folder: str, read: Callable[[], object]) -> object:
        try:
            return read()
        except DamagedCacheError as error:
            result.damaged[folder] = [error]
            return None

    def pointers(name: str) -> None:
        if stored := open_set(storage, name):
            stored.pointers()

    legacy = root_recipe(read_root(storage))
    catalogs = [check(folder, partial(read_record, storage, folder, Catalog)) for folder in catalog_versions(storage)]
    if not legacy and not any(catalogs) and not result.damaged and part_folders(storage):
        result.damaged[CATALOG] = [DamagedCacheError(CATALOG, "is missing")]
    reads: dict[str, Callable[[], object]] = {f"{SETS}/{name}": partial(pointers, name) for name in set_names(storage)}
    reads |= {f"{PARTS}/{name}": partial(open_part, storage, name, legacy) for name in part_folders(storage)}
    threads = storage.read_threads
    list(prefetch(lambda folder: check(folder, reads[folder]), reads, threads, threads))
