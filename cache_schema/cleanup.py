"""Giving the disk back: removing sets and taps, and the regions that no set uses.

Each step switches the catalog first and deletes files afterwards, so a kill leaves a whole cache, and the next
writer finishes the deleting.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from roicache.runtime.errors import InputError, RoicacheError, unknown_name
from roicache.runtime.terminal import format_bytes, progress

from .annotations import DETECTIONS_SUFFIX
from .ids import NO_REGION
from .recipe import MAP_TAP, Recipe
from .store.catalog import catalog_versions
from .store.encoding import Chunks, EncodedImage
from .store.parts import Part
from .store.records import PARTS, SETS
from .store.sets import set_versions
from .store.snapshot import Changes, Snapshot
from .store.storage import Location
from .store.sweeping import given_up, unfinished_folders
from .store.zarr_format import METADATA
from .writer import Writer, holding

FOUND = "found"  # a hub detector's results, until they are a set
_WORTH_REWRITING = 0.02  # the share of a part's bytes that is unused
_BYTES_PER_STEP = 2 << 30  # what is on the disk twice, at most
_KEPT_CATALOGS = 2  # a repair falls back on the one before the last


@dataclass
class Cleanup:
    """What goes, or would."""

    cache: str
    items: dict[str, int] = field(default_factory=dict)  # in words, with their bytes
    freed_bytes: int = 0
    is_done: bool = False


Confirm = Callable[[Cleanup], bool]


def remove(
    location: Location, sets: Sequence[str] = (), taps: Sequence[str] = (), confirm: Confirm | None = None
) -> Cleanup:
    """Remove sets, with their detections, and taps; then `gc`. `confirm` sees what would go, and may say no."""
    with holding(location) as writer:
        before = writer.snapshot
        if before.root is None:
            raise InputError(f"There is no cache at {before.storage.url}.")
        for kind, names, known in (("set", sets, before.sets), ("tap", taps, before.recipes)):
            for name in (name for name in names if name not in known):
                raise unknown_name(f"{kind} in {before.storage.url}", name, known)
        sets = [name for name in before.sets if name in sets or name.removesuffix(DETECTIONS_SUFFIX) in sets]
        changes = Changes(removed_taps=frozenset(taps), removed_folders=frozenset(f"{SETS}/{name}" for name in sets))
        snapshot = writer.change(changes)
        plan, leftovers = _plan(snapshot), _leftovers(before, sets)
        items = {f"the set {name}": sum(before.storage.own_files(f"{SETS}/{name}").values()) for name in sets}
        items |= {f"the tap {tap}": sum(part.tap_bytes(tap) for part in before.parts) for tap in taps}
        regions = int(snapshot.has(None, np.arange(snapshot.count)).sum()) - plan.kept_regions
        unused = {
            f"{regions:,} regions that no set uses" if regions else "features that nothing uses": plan.unused_bytes
        }
        items |= unused if plan.unused_bytes else {}
        items |= {"earlier versions of sets, and unfinished work": sum(leftovers.values())} if leftovers else {}
        cleanup = Cleanup(before.storage.url, items, sum(items.values()))
        if items and (confirm is None or confirm(cleanup)):
            _carry_out(writer, changes, plan, list(leftovers))
            cleanup.is_done = True
    return cleanup


def gc(location: Location, confirm: Confirm | None = None) -> Cleanup:
    """Remove what no set uses. The other regions keep their numbers, and the removed ones' are not given out again."""
    return remove(location, confirm=confirm)


@dataclass(frozen=True)
class _Kept:
    """What stays of a part that is to be rewritten."""

    part: Part
    rows: np.ndarray  # boolean, and so are the next two, by image
    maps: np.ndarray
    detections: np.ndarray
    size: int  # in bytes


@dataclass(frozen=True)
class _Plan:
    kept: list[_Kept]
    kept_regions: int
    unused_bytes: int
    abandoned: dict[str, frozenset[str]]  # by part, the taps whose adding was broken off


def _plan(snapshot: Snapshot) -> _Plan:
    if snapshot.missing:  # what is lost may be what tells which of the rest is used
        raise RoicacheError(f"{PARTS}/{snapshot.missing[0].name} is missing. Run `roicache verify --repair` first.")
    used, keys, detected = np.zeros(snapshot.count + 1, bool), set[str](), set[tuple[str, str]]()
    for name, stored in snapshot.sets.items():
        used[snapshot.numbers_of(name)] = True
        keys.update(own := stored.images().key)
        detector = stored.full_notes(snapshot.legacy).get("rcnn")
        detected.update((detector, key) for key in own if detector)
    used[NO_REGION] = False
    detectors = {detector: snapshot.detected(detector) for detector in snapshot.detectors}
    kept, remains, unused_bytes = [], np.zeros(snapshot.count, bool), 0
    for index, part in enumerate(snapshot.parts):
        numbers, images = snapshot.numbers_in(part), list(enumerate(part.keys))
        # A row that was copied by a `gc` that was then killed is there twice. The copy is the one that is read.
        holders = np.array([snapshot.holders(tap)[numbers, 0] for tap in snapshot.recipes if tap != MAP_TAP], np.int32)
        holders = holders.reshape(len(holders), len(numbers))
        is_only_box = (holders < 0).all(axis=0) & (snapshot.holders(None)[numbers, 0] == index)
        rows = used[numbers] & ((holders == index).any(axis=0) | is_only_box)
        maps = np.array([key in keys and snapshot.maps.get(key) == (part, row) for row, key in images], bool)
        found, detector = detectors.get(part.record.detector, {}), part.record.detector
        detections = np.array(
            [(detector, key) in detected and found.get(key) == (part, row) for row, key in images], bool
        )
        if detections.any():
            rows[part.detections.region[detections.repeat(part.images.detections.clip(min=0))]] = True
        size = _kept_bytes(part, rows, maps) if rows.any() or maps.any() or detections.any() else 0
        if size > (1 - _WORTH_REWRITING) * part.stored_bytes:
            rows[:] = True
        else:
            kept.append(_Kept(part, rows, maps, detections, size))
            unused_bytes += part.stored_bytes - size
        remains[numbers[rows]] = True
    listed = {part.name: frozenset(part.taps or ()) for part in snapshot.catalog.parts}
    abandoned = {part.name: taps for part in snapshot.parts if (taps := listed[part.name] - set(part.taps))}
    for part in (part for part in snapshot.parts if part.name in abandoned):
        unused_bytes += sum(
            size for path, (size, _) in part.record.files.items() if part.tap_at(path) in abandoned[part.name]
        )
    return _Plan(kept, int(remains.sum()), unused_bytes, abandoned)


def _kept_bytes(part: Part, rows: np.ndarray, maps: np.ndarray) -> int:
    size = part.stored_bytes
    for array in (array for tap in part.taps for array in part.arrays_of(tap)):
        keep = maps.repeat(part.images.map_blocks) if array == MAP_TAP else rows
        size -= 0 if keep.all() else int(part.row_bytes(array)[~keep].sum())
    return size


def _leftovers(snapshot: Snapshot, removed_sets: Sequence[str]) -> dict[str, int]:
    """Bytes by folder."""
    storage, current = snapshot.storage, {stored.folder for stored in snapshot.sets.values()}
    versions = [v for name in snapshot.sets if name not in removed_sets for v in set_versions(storage, name)]
    folders = [*unfinished_folders(snapshot), *given_up(snapshot), *(v for v in versions if v not in current), FOUND]
    sizes = {folder: sum(storage.own_files(folder).values()) for folder in folders}
    return {folder: size for folder, size in sizes.items() if size}


def _carry_out(writer: Writer, changes: Changes, plan: _Plan, leftovers: Sequence[str]) -> None:
    storage = writer.storage
    writer.start()
    for folder in sorted(changes.removed_folders, reverse=True):  # detections before their dataset
        storage.remove(f"{folder}/{METADATA}")
    for folder in (*changes.removed_folders, *leftovers):
        storage.remove(folder)
    unused = frozenset(kept.part.folder for kept in plan.kept if not kept.size)
    writer.change(Changes(removed_taps=changes.removed_taps, removed_folders=unused, removed_from_parts=plan.abandoned))
    writer.commit()
    rewritten, step, size = [kept for kept in plan.kept if kept.size], set[str](), 0
    with progress("Rewriting", len(rewritten), "parts") as advance:
        for number, kept in enumerate(rewritten, 1):
            if kept.size > storage.free_bytes():
                raise RoicacheError(
                    f"Rewriting a part needs {format_bytes(kept.size)} more on the disk of {storage.url}."
                )
            writer.write_part(_copied(kept), _recipes_of(kept.part, writer.snapshot), kept.part.record.detector)
            step, size = step | {kept.part.folder}, size + kept.size
            if number == len(rewritten) or size > min(_BYTES_PER_STEP, storage.free_bytes() / 2):
                writer.change(Changes(removed_folders=frozenset(step)))
                writer.commit()
                step, size = set(), 0
            advance(1)
    for folder in catalog_versions(storage)[:-_KEPT_CATALOGS]:
        storage.remove(folder)


def _recipes_of(part: Part, snapshot: Snapshot) -> dict[str, Recipe]:
    return {tap: dataclasses.replace(snapshot.recipes[tap], codec=part.record.taps[tap].codec) for tap in part.taps}


def _copied(kept: _Kept) -> Iterator[EncodedImage]:
    """The chunks are checked, but not decoded."""
    part, images = kept.part, kept.part.images
    arrays = [array for tap in part.taps if tap != MAP_TAP for array in part.arrays_of(tap)]
    for image, key in enumerate(images.key):
        span = images.span("regions", image)
        rows = span.start + np.flatnonzero(kept.rows[span])
        chunks = {array: Chunks.from_stored(part.chunks(array, rows)) for array in arrays if len(rows)}
        copy = EncodedImage(key=key, boxes=part.boxes[rows], chunks=chunks)
        if kept.maps[image]:
            blocks = images.span("map_blocks", image)
            copy.chunks[MAP_TAP] = Chunks.from_stored(part.chunks(MAP_TAP, np.arange(blocks.start, blocks.stop)))
            copy = dataclasses.replace(
                copy, map_size=tuple(images.map_size[image]), map_scale=tuple(images.map_scale[image])
            )
        if kept.detections[image]:
            found = part.detections.take(images.span("detections", image))
            found, proposals = found.replace(region=rows.searchsorted(found.region)), images.span("proposals", image)
            copy = dataclasses.replace(copy, detections=found, proposals=part.proposals[proposals])
        if len(rows) or kept.maps[image] or kept.detections[image]:
            yield copy
