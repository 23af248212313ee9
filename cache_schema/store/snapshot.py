"""What a cache holds at one moment: its taps, its sets, and its parts with the numbers that they give to regions."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import msgspec
import numpy as np

from roicache.runtime.errors import DamagedCacheError
from roicache.runtime.threads import prefetch

from ..annotations import AnnotationSet
from ..ids import NO_REGION, IdTable
from ..recipe import MAP_TAP, Recipe, fingerprint
from .catalog import first_catalog, read_catalog, read_root, root_recipe
from .part_writer import KnownRegions
from .parts import PART_NAME, Part
from .records import CATALOG, PARTS, SETS, Catalog, ListedPart, PartRecord, StoredTap, read_record
from .sets import StoredSet, open_set, set_names
from .storage import Storage
from .zarr_format import METADATA

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What a writer is about to commit. A snapshot shows the cache as it will then be."""

    recipes: Sequence[Recipe] = ()  # new taps
    detectors: Sequence[Recipe] = ()
    removed_taps: frozenset[str] = frozenset()
    removed_folders: frozenset[str] = frozenset()  # of parts, sets and versions of the catalog
    removed_from_parts: Mapping[str, frozenset[str]] = field(default_factory=dict)  # taps, by the part's name


class Snapshot:
    """Reads records only. What takes more is read on first use."""

    def __init__(self, storage: Storage, changes: Changes | None = None, earlier: "Snapshot | None" = None) -> None:
        """Parts never change, so those that `earlier` has read are not read again."""
        changes = changes or Changes()
        self.storage, self.root = storage, read_root(storage)
        self.legacy = root_recipe(self.root)
        # Sets, then the catalog, then parts: each is committed after the next, so all that it needs is then there.
        names = [name for name in set_names(storage) if f"{SETS}/{name}" not in changes.removed_folders]
        self.sets = {found.name: found for found in self._each(functools.partial(open_set, storage), names) if found}
        catalog = read_catalog(storage, changes.removed_folders)
        self.published, self.has_catalog = catalog or first_catalog(self.legacy), catalog is not None
        recipes = {next(iter(recipe.taps)): recipe for recipe in (*self.published.recipes, *changes.recipes)}
        self.recipes = {tap: recipe for tap, recipe in recipes.items() if tap not in changes.removed_taps}
        self.detectors = {fingerprint(each.model): each for each in (*self.published.detectors, *changes.detectors)}
        self.parts: list[Part] = []
        self.missing: list[ListedPart] = []  # the catalog or a set needs them, and they are not there
        listed = self._open_parts(changes, {part.name: part for part in earlier.parts} if earlier else {})
        is_excused = self.legacy or any(folder.startswith(CATALOG) for folder in changes.removed_folders)
        # Looked for again: a new cache may have got both it and a part just now.
        if self.parts and not self.has_catalog and not is_excused and read_catalog(storage) is None:
            raise DamagedCacheError(CATALOG, "is missing")
        self.catalog = Catalog(tuple(self.recipes.values()), tuple(self.detectors.values()), tuple(listed))
        self._starts = np.cumsum([0, *(part.regions for part in listed)])
        self._start_of = {part.name: start for part, start in zip(listed, self._starts.tolist())}
        self.count = int(self._starts[-1])
        self._holders: dict[str | None, np.ndarray] = {}

    def _each(self, read: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        threads = self.storage.read_threads
        return list(prefetch(read, items, threads, threads) if self.storage.is_remote else map(read, items))

    def _open_parts(self, changes: Changes, known: Mapping[str, Part]) -> list[ListedPart]:
        """Parts that the catalog does not list yet follow the others by name, those of formats 1 to 3 first."""
        listed = {part.name: part for part in self.published.parts}
        removed = {name for name, part in listed.items() if part.taps is None}
        removed |= {folder.removeprefix(f"{PARTS}/") for folder in changes.removed_folders}
        present = [name for name in part_folders(self.storage) if name not in removed]
        read = self._each(lambda n: known[n].record if n in known else open_part(self.storage, n, self.legacy), present)
        records = {name: record for name, record in zip(present, read) if record}
        needed = {name for stored in self.sets.values() for name in stored.record.parts}
        later = {name for name, record in records.items() if not record.recipe}
        for name in sorted((records.keys() | needed) - listed.keys(), key=lambda name: (name in later, name)):
            record = records.get(name)
            listed[name] = ListedPart(name, record.regions, tuple(record.taps)) if record else self._guess(name)
        fingerprints = {tap: recipe.fingerprint for tap, recipe in self.recipes.items()}
        for name, entry in listed.items():
            dropped = changes.removed_taps | changes.removed_from_parts.get(name, frozenset())
            kept = tuple(tap for tap in entry.taps or () if tap not in dropped)
            listed[name] = ListedPart(name, entry.regions, None if name in removed else kept)
            if record := records.get(name):
                # A tap whose adding was broken off has parts, but no recipe until it is taken up again.
                taps = tuple(tap for tap in kept if record.taps[tap].recipe == fingerprints.get(tap))
                is_known = name in known and known[name].taps == taps
                self.parts.append(known[name] if is_known else Part(self.storage, record, taps))
            elif name not in removed:
                self.missing.append(listed[name])
        return list(listed.values())

    def _guess(self, name: str) -> ListedPart:
        """A part that was lost before any catalog listed it. Only the sets tell how many regions it had."""
        regions = 0
        for stored in self.sets.values():
            if name in stored.record.parts:
                pointers = stored.pointers()
                regions = max(
                    regions, 1 + pointers[pointers[:, 0] == stored.record.parts.index(name), 1].max(initial=-1)
                )
        return ListedPart(name, int(regions), tuple(self.legacy.taps if self.legacy else self.recipes))

    @property
    def folders(self) -> dict[str, Part | StoredSet]:
        """Sets and parts, by the folder that holds their record."""
        sets = {f"{SETS}/{name}": stored for name, stored in self.sets.items()}
        return {**sets, **{part.folder: part for part in self.parts}}

    def numbers_at(self, parts: Sequence[str], pointers: np.ndarray) -> np.ndarray:
        """The region numbers of [N, 2] pointers into `parts`."""
        if lost := [name for name in parts if name not in self._start_of]:
            raise DamagedCacheError(f"{PARTS}/{lost[0]}", "is missing")
        starts = np.array([*(self._start_of[name] for name in parts), 0])
        return np.where(pointers[:, 0] < 0, NO_REGION, starts[pointers[:, 0]] + pointers[:, 1])

    def numbers_in(self, part: Part) -> np.ndarray:
        """The number of each of the part's rows."""
        own = self._start_of[part.name] + np.arange(part.record.regions)
        if not part.record.parts:
            return own
        numbers = self.numbers_at(part.record.parts, part.pointers)
        numbers[numbers == NO_REGION] = own
        return numbers

    def numbers_of(self, name: str) -> np.ndarray:
        """The number of each object of a set."""
        return self.numbers_at(self.sets[name].record.parts, self.sets[name].pointers())

    def annotations(self, name: str) -> AnnotationSet:
        annotations = self.sets[name].read(self.legacy)
        annotations.objects.region = self.numbers_of(name)
        annotations.objects.region_id = annotations.region_ids()
        return annotations

    def holders(self, tap: str | None) -> np.ndarray:
        """[count + 1, 2] for each number, an index into `parts` and the row there that holds `tap`; else -1 twice.

        Without a tap: the row that holds the region's box. The last entry serves NO_REGION.
        """
        if tap not in self._holders:
            holders = np.full((self.count + 1, 2), -1, np.int32)
            holding = [index for index, part in enumerate(self.parts) if tap is None or tap in part.taps]
            for index, numbers in zip(holding, self._each(lambda at: self.numbers_in(self.parts[at]), holding)):
                holders[numbers, 0], holders[numbers, 1] = index, np.arange(len(numbers))
            self._holders[tap] = holders
        return self._holders[tap]

    def has(self, tap: str | None, numbers: np.ndarray) -> np.ndarray:
        found: np.ndarray = self.holders(tap)[numbers, 0] >= 0
        return found

    def taps_of(self, name: str) -> list[str]:
        """The taps that every region of a set has."""
        numbers = self.numbers_of(name)
        numbers = numbers[numbers != NO_REGION]
        taps = [tap for tap in self.recipes if tap != MAP_TAP and self.has(tap, numbers).all()]
        if MAP_TAP in self.recipes and self.maps.keys() >= self.sets[name].keys_with_objects():
            taps.append(MAP_TAP)
        return [tap for tap in self.recipes if tap in taps]

    @cached_property
    def ids(self) -> np.ndarray:
        """[count + 1] each number's id; NO_REGION for a region that is gone."""
        ids = np.full(self.count + 1, NO_REGION)
        for part, found in zip(self.parts, self._each(lambda part: part.ids, self.parts)):
            ids[self.numbers_in(part)] = found
        # The regions of a lost part get their old numbers back.
        for name in self.sets if len(self.parts) < len(self.catalog.parts) else ():
            if not self.has(None, (numbers := self.numbers_of(name))[numbers != NO_REGION]).all():
                ids[numbers] = self.annotations(name).objects.region_id
        return ids

    @cached_property
    def known(self) -> KnownRegions:
        numbers = np.arange(self.count)
        parts = np.searchsorted(self._starts, numbers, side="right") - 1
        pointers = np.stack([parts, numbers - self._starts[parts]], axis=1).astype(np.int32)
        return KnownRegions(IdTable(self.ids), [part.name for part in self.catalog.parts], pointers)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The numbers of ids; NO_REGION for those that the cache lacks."""
        return self.known.table.find(ids)

    @cached_property
    def maps(self) -> dict[str, tuple[Part, int]]:
        """By an image's key, the part that holds its map, and its row among that part's images."""
        return _by_key((part, part.images.map_blocks > 0) for part in self.parts if MAP_TAP in part.taps)

    def detected(self, detector: str) -> dict[str, tuple[Part, int]]:
        """Likewise for the images that the R-CNN with this fingerprint has detected on."""
        return _by_key((part, part.images.detections >= 0) for part in self.parts if part.record.detector == detector)


def _by_key(chosen: Iterable[tuple[Part, np.ndarray]]) -> dict[str, tuple[Part, int]]:
    return {part.keys[row]: (part, row) for part, mask in chosen for row in np.flatnonzero(mask).tolist()}


def part_folders(storage: Storage) -> list[str]:
    """The names of parts, committed or not."""
    return [name for name in storage.children(PARTS) if PART_NAME.fullmatch(name)]


def open_part(storage: Storage, name: str, legacy: Recipe | None) -> PartRecord | None:
    """A part's record. One of formats 1 to 3 holds all the taps of the root's recipe, and is made to say so."""
    record = read_record(storage, f"{PARTS}/{name}", PartRecord)
    if record is None or not record.recipe:
        return record
    whole, fingerprints, detector = _fingerprints(legacy) if legacy else ("", {}, "")
    if record.recipe != whole:
        raise DamagedCacheError(f"{record.folder}/{METADATA}", "comes from a cache with another recipe")
    taps = {
        tap: StoredTap(each, record.codec) for tap, each in fingerprints.items() if f"{tap}/{METADATA}" in record.files
    }
    has_detected = "proposals" in record.columns or "detections_region" in record.columns
    return msgspec.structs.replace(record, taps=taps, detector=detector if has_detected else "")


def _fingerprints(recipe: Recipe) -> tuple[str, dict[str, str], str]:
    return _fingerprints_of(msgspec.json.encode(recipe))


@functools.lru_cache(maxsize=4)
def _fingerprints_of(encoded: bytes) -> tuple[str, dict[str, str], str]:
    """Of a recipe, of each of its taps, and of its model. Hundreds of parts ask for the same."""
    recipe = msgspec.json.decode(encoded, type=Recipe)
    return (
        recipe.fingerprint,
        {tap: each.fingerprint for tap, each in recipe.by_tap().items()},
        fingerprint(recipe.model),
    )
