"""`verify --repair`: compute what was damaged again, then give the damaged files up in one step."""

import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX
from roicache.cache_schema.store.records import CATALOG, PARTS, SETS
from roicache.cache_schema.store.snapshot import Changes, Snapshot, part_folders
from roicache.cache_schema.store.verification import Verification
from roicache.cache_schema.writer import Writer, holding
from roicache.runtime.errors import InputError
from roicache.runtime.terminal import say

from .computing import compute
from .networks import Backbones, is_computable
from .workers.cluster import Cluster
from .workers.plan import WantedSet, plan_images


def repair(
    location: str,
    found: Verification,
    data: str | None = None,
    detector: str | None = None,
    weights: str | None = None,
    device: str = "auto",
) -> int:
    """Returns how many regions were computed. `data`, `detector` and `weights` are for files that have moved.

    Regions keep their numbers and sets are not rewritten. A damaged set cannot be rebuilt from the cache: it is
    removed, and `extract` restores it without computing.
    """
    folders = frozenset(found.damaged.keys() - {f"{PARTS}/{name}" for name in found.damaged_taps})
    changes = Changes(removed_folders=folders, removed_from_parts=found.damaged_taps)
    with holding(location, changes) as writer, Cluster(device) as cluster:
        storage, lost = writer.storage, _lost_taps(writer.snapshot, found)
        try:
            groups = plan_images(_wanted(writer.snapshot, found, lost, data), writer.snapshot)
            if failures := compute(groups, writer, Backbones(detector, weights), cluster):
                raise InputError(
                    f"{len(failures):,} images cannot be used. The first: {next(iter(failures.values()))}."
                )
        except BaseException as error:
            cluster.close()  # so that no task writes after this
            for name in filter(writer.wrote, part_folders(storage)):
                storage.remove(f"{PARTS}/{name}")
            if isinstance(error, InputError):
                raise InputError(
                    f"The cache cannot be repaired: {error} If the images have moved, give --data."
                ) from None
            raise
        computed = sum(part.rows for part in writer.snapshot.parts if writer.wrote(part.name))
        _commit(writer, folders)
        for tap in (tap for tap in lost if not is_computable(writer.snapshot.recipes[tap])):
            if any(tap not in writer.snapshot.taps_of(name) for name in writer.snapshot.sets):
                say(f"No backbone computes {tap}. Call `write_features` or `import` again, for what was lost.")
    return computed


def _lost_taps(snapshot: Snapshot, found: Verification) -> list[str]:
    listed = {part.name: part.taps or () for part in snapshot.published.parts}
    names = [folder.removeprefix(f"{PARTS}/") for folder in found.damaged if folder.startswith(PARTS)]
    lost = {tap for name in names for tap in found.damaged_taps.get(name, listed.get(name, snapshot.recipes))}
    return [tap for tap in snapshot.recipes if tap in lost]


def _wanted(snapshot: Snapshot, found: Verification, lost: list[str], data: str | None) -> list[WantedSet]:
    """Also the detections of a lost part, whose proposals the sets are made from."""
    taps = [tap for tap in lost if is_computable(snapshot.recipes[tap])]
    # Which images a part had is known as long as only its taps are damaged.
    is_known = sum(folder.startswith(PARTS) for folder in found.damaged) == len(found.damaged_taps)
    keys, wanted = {key for part in snapshot.parts if part.name in found.damaged_taps for key in part.keys}, []
    for name in snapshot.sets:
        annotations = snapshot.annotations(name)
        if is_known:
            annotations = annotations.keep_images(np.array([key in keys for key in annotations.images.key], bool))
        detector = annotations.notes.get("rcnn", "") if name.endswith(DETECTIONS_SUFFIX) else ""
        wanted.append(WantedSet(annotations.replace(root=data or annotations.root), taps, detector))
    return wanted


def _commit(writer: Writer, folders: frozenset[str]) -> None:
    """A damaged record is removed first, because the cache does not open with it."""
    for folder in sorted(folders):
        if folder.startswith(SETS):
            say(f"Removed the damaged {folder}. Run `roicache extract` for it again: that computes nothing.")
            writer.storage.remove(folder)
        elif folder.startswith(CATALOG):
            say(f"Removed the damaged {folder}. If a tap is gone with it, name that again: this computes nothing.")
            writer.storage.remove(folder)
    writer.commit()
