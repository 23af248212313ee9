"""Finding what a killed writer left, and what the catalog has given up."""

from .records import PARTS, SETS
from .sets import set_names, set_versions
from .snapshot import Snapshot, part_folders
from .zarr_format import METADATA


def unfinished_folders(snapshot: Snapshot) -> list[str]:
    """Parts and sets that were never committed. Without a lock, they may be another writer's."""
    storage, listed = snapshot.storage, {part.name for part in snapshot.catalog.parts}
    parts = [f"{PARTS}/{name}" for name in part_folders(storage) if name not in listed]
    names = [name for name in set_names(storage) if name not in snapshot.sets and set_versions(storage, name)]
    folders = [*parts, *(f"{SETS}/{name}" for name in names)]
    return [folder for folder in folders if METADATA not in storage.children(folder) and storage.own_files(folder)]


def given_up(snapshot: Snapshot) -> list[str]:
    """Folders of parts, and of their taps, that the catalog no longer counts."""
    storage, present = snapshot.storage, set(part_folders(snapshot.storage))
    listed = {part.name: part.taps for part in snapshot.catalog.parts}
    folders = [f"{PARTS}/{name}" for name, taps in listed.items() if taps is None and name in present]
    for part in snapshot.parts:
        if dropped := part.record.taps.keys() - set(listed[part.name] or ()):
            arrays = [array for array in storage.children(part.folder) if part.tap_at(array) in dropped]
            folders += [f"{part.folder}/{array}" for array in arrays]
    return folders
