"""Writing a cache: holding it, adding taps and parts, and committing sets."""

import contextlib
import dataclasses
import itertools
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from roicache.runtime.errors import InputError
from roicache.runtime.files import LOCK_FILE

from .annotations import AnnotationSet
from .ids import NO_REGION, region_ids
from .reader import Cache
from .recipe import Recipe
from .store.catalog import publish_catalog, read_root, start_cache
from .store.encoding import EncodedImage, ImageFeatures, encode
from .store.part_writer import PART_IMAGES, PART_REGIONS, PartPlan, write_part
from .store.records import CATALOG, PARTS, SETS
from .store.sets import check_set_name, write_set
from .store.snapshot import Changes, Snapshot, part_folders
from .store.storage import Location, Storage, open_storage
from .store.sweeping import given_up, unfinished_folders
from .store.zarr_format import METADATA

MAX_TAPS = 60
# A part keeps its taps' arrays beside these columns.
_COLUMN_NAMES, _COLUMN_PREFIXES = ("boxes", "pointer", "proposals"), ("images_", "detections_", "checksums_")


class Writer:
    """Holds a cache. Parts count as soon as they are written; new taps and removals, with `commit`."""

    def __init__(self, storage: Storage, is_exclusive: bool, changes: Changes) -> None:
        self.storage, self._is_exclusive, self._changes = storage, is_exclusive, changes
        self.snapshot = Snapshot(storage, changes)
        self._name, self._is_started = uuid.uuid4().hex[:8], False
        self.part_names = (f"{self._name}{number:08x}" for number in itertools.count())

    def wrote(self, part: str) -> bool:
        return part.startswith(self._name)

    def refresh(self) -> Snapshot:
        """Take in the parts that were written since."""
        self.snapshot = Snapshot(self.storage, self._changes, self.snapshot)
        return self.snapshot

    def change(self, changes: Changes) -> Snapshot:
        """Replace what the next commit will change. Nothing is written."""
        self._changes = changes
        return self.refresh()

    def add(self, recipes: Iterable[Recipe], detectors: Sequence[Recipe] = ()) -> Snapshot:
        """Plan to add these taps. One that the cache has must have been made in the same way."""
        new = []
        for tap, recipe in (item for each in recipes for item in each.by_tap().items()):
            if stored := self.snapshot.recipes.get(tap):
                advice = "Use the same settings, another name for the tap, or another cache."
                stored.require_same(recipe, f"The tap {tap} of {self.storage.url}", advice)
            elif tap in _COLUMN_NAMES or tap.startswith(_COLUMN_PREFIXES):
                raise InputError(f"A tap cannot be called {tap}: the cache has a column of that name.")
            else:
                new.append(recipe)
        if len(self.snapshot.recipes) + len(new) > MAX_TAPS:
            raise InputError(f"A cache has at most {MAX_TAPS} taps.")
        if not new and not detectors:
            return self.snapshot
        new, detectors = [*self._changes.recipes, *new], [*self._changes.detectors, *detectors]
        return self.change(dataclasses.replace(self._changes, recipes=new, detectors=detectors))

    def start(self) -> None:
        """Before the first part: make the cache, clear what a killed writer left, and fix the numbers so far."""
        if self._is_started:
            return
        self._is_started = True
        start_cache(self.storage)
        for folder in unfinished_folders(self.snapshot) if self._is_exclusive else ():
            self.storage.remove(folder)
        # A new cache shows its taps at once. Otherwise a tap appears only when it is complete.
        is_empty = not self.snapshot.catalog.parts and not self.snapshot.sets
        self._publish(self.snapshot if is_empty else Snapshot(self.storage, None, self.snapshot))

    def lacking(self, tap: str, key: str, boxes: np.ndarray) -> np.ndarray:
        """[N] whether each of an image's [N, 4] boxes still has no `tap`."""
        return ~self.snapshot.has(tap, self.snapshot.find(region_ids(key, boxes)))

    def read(self, tap: str, key: str, boxes: np.ndarray) -> np.ndarray:
        """What is stored for an image's boxes, also of a tap that is not committed yet."""
        return Cache(self.snapshot).read(tap, region_ids(key, boxes))

    def write(self, images: Iterable[ImageFeatures], recipe: Recipe) -> None:
        """Stream images into parts, leaving out the regions that have all of the recipe's taps."""
        recipes = {tap: self.snapshot.recipes[tap] for tap in recipe.taps}

        def encoded() -> Iterator[EncodedImage]:
            for image in images:
                numbers = self.snapshot.find(region_ids(image.key, image.boxes))
                lacks = np.any([~self.snapshot.has(tap, numbers) for tap in (None, *recipe.region_taps)], axis=0)
                if lacks.any() or (image.map is not None and image.key not in self.snapshot.maps):
                    taps = image.taps if lacks.all() else {name: rows[lacks] for name, rows in image.taps.items()}
                    yield encode(dataclasses.replace(image, boxes=image.boxes[lacks], taps=taps), recipes)

        self.write_encoded(encoded(), recipe.taps)

    def write_encoded(self, images: Iterable[EncodedImage], taps: Iterable[str]) -> None:
        stream, recipes = iter(images), {tap: self.snapshot.recipes[tap] for tap in taps}
        while self.write_part(_fill(stream), recipes):
            pass

    def write_part(self, images: Iterable[EncodedImage], recipes: Mapping[str, Recipe], detector: str = "") -> bool:
        """Returns whether there were any images."""
        plan = PartPlan(name=next(self.part_names), recipes=recipes, known=self.snapshot.known, detector=detector)
        return write_part(self.storage, plan, images) is not None

    def commit(self, sets: Sequence[AnnotationSet] = ()) -> list[str]:
        """Publish the changes, then store each set in place of any of its name. Returns the sets that changed."""
        snapshot = self.refresh()
        pointed = [(annotations, *self._point(annotations)) for annotations in sets]
        self._publish(snapshot)
        changed = [each[0].name for each in pointed if write_set(self.storage, *each, snapshot.sets.get(each[0].name))]
        snapshot = self.change(Changes())
        # A part that was lost is given up once the sets have all that it held from elsewhere.
        lost = {tap for part in snapshot.missing for tap in part.taps or ()} & snapshot.recipes.keys()
        if snapshot.missing and all(lost <= set(snapshot.taps_of(name)) for name in snapshot.sets):
            folders = frozenset(f"{PARTS}/{part.name}" for part in snapshot.missing)
            self._publish(self.change(Changes(removed_folders=folders)))
            self.change(Changes())
        return changed

    def _point(self, annotations: AnnotationSet) -> tuple[list[str], np.ndarray]:
        check_set_name(annotations.name)
        ids = annotations.region_ids()
        parts, pointers = self.snapshot.known.point_at(ids)
        if (lacking := (pointers[:, 0] < 0) & (ids != NO_REGION)).any():
            raise InputError(
                f"{annotations.name}: {lacking.sum()} regions are not in the cache. Run the command again."
            )
        return parts, pointers

    def _publish(self, snapshot: Snapshot) -> None:
        """Files are deleted only after the catalog that gives them up is safe."""
        if snapshot.catalog != snapshot.published or not snapshot.has_catalog:
            publish_catalog(self.storage, snapshot.catalog)
        for folder in given_up(snapshot):
            self.storage.remove(folder)


def _fill(images: Iterator[EncodedImage]) -> Iterator[EncodedImage]:
    """As many as make one part."""
    regions = 0
    for count, image in enumerate(images, 1):
        yield image
        regions += len(image.boxes)
        if count >= PART_IMAGES or regions >= PART_REGIONS:
            return


@contextlib.contextmanager
def holding(location: Location, changes: Changes | None = None) -> Iterator[Writer]:
    """Lock a cache, or the place for one. If a new cache ends up with nothing in it, the place is left as it was."""
    storage = open_storage(location)
    is_new = read_root(storage) is None  # before the lock file can appear in a folder that is not ours
    with storage.lock() as is_exclusive:
        try:
            yield Writer(storage, is_exclusive, changes or Changes())
        except BaseException:
            # An empty cache would hold on to the very recipes that just failed.
            if is_new and is_exclusive and not part_folders(storage) and set(storage.children(SETS)) <= {METADATA}:
                for path in (CATALOG, PARTS, SETS):
                    storage.remove(path)
                if set(storage.children("")) <= {METADATA, LOCK_FILE}:
                    storage.remove(METADATA)
            raise


@contextlib.contextmanager
def writing(location: Location, recipes: Iterable[Recipe]) -> Iterator[Writer]:
    """Hold a cache in order to write these taps. It is made, or given the taps, if need be."""
    with holding(location) as writer:
        writer.add(recipes)
        writer.start()
        yield writer
