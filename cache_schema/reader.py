"""Reading a cache."""

import contextlib
import functools
import html
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from roicache.runtime.errors import DamagedCacheError, InputError, RoicacheError, unknown_name
from roicache.runtime.threads import in_shares, prefetch

from .annotations import AnnotationSet
from .ids import FIRST_ID, NO_REGION
from .recipe import MAP_TAP, Recipe, merged, tap_of
from .store.catalog import read_root
from .store.decoding import decoder_for
from .store.encoding import FeatureMap
from .store.records import PARTS
from .store.snapshot import Snapshot
from .store.storage import Location, open_storage

if TYPE_CHECKING:
    import dask.array

_BYTES_PER_THREAD = 1 << 20  # below this, handing work to a thread costs more than it saves
_BYTES_PER_READ = 4 << 20  # few enough compressed chunks to wait in the CPU's cache, however large the request
_DASK_CHUNK_BYTES = 128 << 20
_SHOWN_SETS = 12


class Cache:
    """The taps, regions and sets that were committed when it was opened. Safe to share with threads and processes.

    A region is asked for by its id, `objects.region_id`, or by its number in this cache, `objects.region`.
    """

    def __init__(self, location: Location | Snapshot) -> None:
        self.snapshot = location if isinstance(location, Snapshot) else Snapshot(open_storage(location))
        self.storage = self.snapshot.storage
        if self.snapshot.root is None and self.snapshot is not location:
            raise InputError(f"There is no cache at {self.storage.url}. Make one with `roicache extract`.")
        self.url, self.sets, self.recipes = self.storage.url, self.snapshot.sets, self.snapshot.recipes
        self.taps = {tap: recipe.taps[tap] for tap, recipe in self.recipes.items()}
        self.region_taps = [tap for tap in self.taps if tap != MAP_TAP]
        self._rows = {array: shape for tap in self.region_taps for array, shape in self.recipes[tap].arrays.items()}

    def __len__(self) -> int:
        """How many numbers were given to regions. Those that `gc` has removed still count."""
        return self.snapshot.count

    def __repr__(self) -> str:
        taps = ", ".join(f"{tap} {'x'.join(map(str, shape))}" for tap, shape in self.taps.items())
        sets = [f"\n  set {name}: {repr(stored).strip('<>')}" for name, stored in self.sets.items()]
        sets[_SHOWN_SETS:] = [f"\n  and {len(sets) - _SHOWN_SETS} more sets"] * (len(sets) > _SHOWN_SETS)
        return f"<Cache {self.url}: {len(self):,} regions\n  taps: {taps or 'none'}{''.join(sets)}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self)[1:-1])}</pre>"

    @property
    def recipe(self) -> Recipe:
        """That of the first tap, with the others that were made in the same way."""
        return next(iter(merged(self.recipes.values())), Recipe(taps={}))

    def annotations(self, name: str) -> AnnotationSet:
        with self._reading():
            return self.snapshot.annotations(self._set_name(name))

    def taps_of(self, name: str) -> list[str]:
        """The taps that every region of a set has."""
        with self._reading():
            return self.snapshot.taps_of(self._set_name(name))

    def _set_name(self, name: str) -> str:
        if name not in self.sets:
            raise unknown_name(f"set in {self.url}", name, self.sets)
        return name

    def row_shape(self, tap: str) -> tuple[int, ...]:
        if tap not in self._rows:
            raise unknown_name("tap", tap, self._rows)
        return self._rows[tap]

    def dtype(self, tap: str) -> np.dtype:
        if tap_of(tap) not in self.recipes:
            raise unknown_name("tap", tap, self.recipes)
        return np.dtype(self.recipes[tap_of(tap)].dtype)

    def numbers(self, regions: ArrayLike) -> np.ndarray:
        """[N] the numbers of regions that are given by id or by number."""
        given = _as_integers(regions)
        numbers = self._numbers(given)
        if len(bad := given[numbers == NO_REGION]):
            if bad[0] >= FIRST_ID:
                raise InputError(f"{self.url} has no region with the id {bad[0]}.")
            raise InputError(f"There is no region {bad[0]}: the cache has {len(self)}, and -1 marks an unread image.")
        return numbers

    def _numbers(self, given: np.ndarray) -> np.ndarray:
        numbers = np.where((given < 0) | (given >= len(self)), NO_REGION, given)
        if (is_id := given >= FIRST_ID).any():
            with self._reading():
                numbers[is_id] = self.snapshot.find(given[is_id])
        return numbers

    def ids(self, regions: ArrayLike) -> np.ndarray:
        """[N] the ids of regions; -1 for a number whose region was removed."""
        numbers = self.numbers(regions)
        with self._reading():
            ids: np.ndarray = self.snapshot.ids[numbers]
        return ids

    def has(self, tap: str, regions: ArrayLike) -> np.ndarray:
        """[N] whether each region is in the cache and has this tap."""
        self.row_shape(tap)
        with self._reading():
            return self.snapshot.has(tap_of(tap), self._numbers(_as_integers(regions)))

    def regions(self, tap: str | None = None) -> np.ndarray:
        """The numbers of all regions, or of those that have `tap`."""
        everything = np.arange(len(self))
        return everything[self.has(tap, everything) if tap else self.snapshot.has(None, everything)]

    def read(self, tap: str, regions: ArrayLike, out: np.ndarray | None = None) -> np.ndarray:
        """[N, H, W, C] features of N regions, in any order; for `<tap>_mean`, [N, C]. `out` may be a pinned buffer."""
        numbers = self.numbers(regions)
        shape, dtype = (len(numbers), *self.row_shape(tap)), self.dtype(tap)
        if out is None:
            out = np.empty(shape, dtype)
        elif out.shape != shape or out.dtype != dtype or not out.flags.c_contiguous:
            raise InputError(f"`out` must be a contiguous {dtype} array of shape {shape}.")
        if not len(numbers):
            return out
        with self._reading(), decoder_for(out) as decode:
            parts, rows = self.snapshot.holders(tap_of(tap))[numbers].T
            if parts.min() < 0:
                raise self._lacking(tap_of(tap), numbers[parts < 0])
            order = np.lexsort((rows, parts))
            parts, rows, step = parts[order], rows[order], max(_BYTES_PER_READ // out[0].nbytes, 1)

            def gather(start: int, end: int) -> None:
                while start < end:
                    stop = min(end, start + step, int(parts.searchsorted(parts[start], side="right")))
                    self.snapshot.parts[parts[start]].read_into(tap, rows[start:stop], out, order[start:stop], decode)
                    start = stop

            worthwhile = len(numbers) if self.storage.is_remote else out.nbytes // _BYTES_PER_THREAD
            in_shares(gather, len(numbers), min(self.storage.read_threads, worthwhile))
        return out

    def _lacking(self, tap: str, numbers: np.ndarray) -> RoicacheError:
        if damage := self._lost_part(tap):
            return damage
        if not self.snapshot.has(None, numbers[:1])[0]:
            return InputError(f"Region {numbers[0]} was removed from {self.url}, since no set used it.")
        is_ours = {"detector", "backbone"} & self.recipes[tap].source.keys()
        remedy = f"`roicache extract --cache {self.url} --taps {tap}`" if is_ours else "`write_features`"
        return InputError(
            f"Region {numbers[0]} has no {tap} yet ({len(numbers):,} of these lack it). {remedy} adds it."
        )

    def _lost_part(self, tap: str) -> DamagedCacheError | None:
        lost = [part.name for part in self.snapshot.missing if tap in (part.taps or ())]
        return DamagedCacheError(f"{PARTS}/{lost[0]}", "is missing") if lost else None

    def batches(self, taps: Sequence[str], regions: Iterable[ArrayLike]) -> Iterator[dict[str, np.ndarray]]:
        """`read` for each list of regions, done in the background a little ahead of the consumer."""
        return prefetch(lambda batch: {tap: self.read(tap, batch) for tap in taps}, regions)

    def read_map(self, image_key: str) -> FeatureMap:
        """The whole feature map of the image with this `images.key`."""
        with self._reading():
            if image_key not in self.snapshot.maps:
                absent = InputError(f"The cache has no `{MAP_TAP}` of the image with key {image_key!r}.")
                raise self._lost_part(MAP_TAP) or absent
            part, image = self.snapshot.maps[image_key]
            span, (height, width) = part.images.span("map_blocks", image), part.images.map_size[image]
            blocks = np.empty((span.stop - span.start, *self.recipes[MAP_TAP].arrays[MAP_TAP]), self.dtype(MAP_TAP))
            with decoder_for(blocks) as decode:
                part.read_into(MAP_TAP, np.arange(span.start, span.stop), blocks, np.arange(len(blocks)), decode)
        cells = blocks.reshape(-1, blocks.shape[-1])[: height * width]
        return FeatureMap(cells.reshape(height, width, -1), tuple(part.images.map_scale[image].tolist()))

    def to_dask(self, tap: str, regions: ArrayLike | None = None) -> "dask.array.Array":
        """A tap as one lazy array. Checksums still apply.

        Without `regions`, its row numbers are region numbers, and a region that is gone or lacks the tap is NaN.
        """
        import dask.array

        shape, dtype = self.row_shape(tap), self.dtype(tap)
        rows = max(1, _DASK_CHUNK_BYTES // (int(np.prod(shape)) * dtype.itemsize))
        numbers = dask.array.from_array(np.arange(len(self)) if regions is None else self.numbers(regions), rows)
        lazy: dask.array.Array = numbers.map_blocks(
            functools.partial(self._read_or_nan if regions is None else self.read, tap),
            chunks=(numbers.chunks[0], *shape),
            new_axis=list(range(1, len(shape) + 1)),
            meta=np.empty((0, *shape), dtype),
        )
        return lazy

    def _read_or_nan(self, tap: str, numbers: np.ndarray) -> np.ndarray:
        present = self.has(tap, numbers)
        if present.all() or self._lost_part(tap_of(tap)):
            return self.read(tap, numbers)
        values = np.full((len(numbers), *self.row_shape(tap)), np.nan, self.dtype(tap))
        values[present] = self.read(tap, numbers[present])
        return values

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Files that `remove`, `gc` or a repair have deleted since the cache was opened are not damage."""
        try:
            yield
        except DamagedCacheError as error:
            if self._was_given_up(error.path):
                raise RoicacheError(f"{error.path} was removed after {self.url} was opened. Open it again.") from None
            raise

    def _was_given_up(self, path: str) -> bool:
        try:
            now = Snapshot(self.storage)
        except DamagedCacheError:
            return False
        needed = {f"{each.folder}/{file}" for each in now.folders.values() for file in each.files}
        return path not in needed and not any(path.startswith(f"{PARTS}/{part.name}") for part in now.missing)


def _as_integers(regions: ArrayLike) -> np.ndarray:
    given = np.asarray(regions).reshape(-1)
    if given.dtype.kind == "f" and (given >= FIRST_ID).any():
        raise InputError("These region ids became floats, which cannot hold all their digits. Keep them as int64.")
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if given.dtype.kind != "b" and (given.dtype.kind != "f" or (given == np.floor(given)).all()):
            return given.astype(np.int64)
    raise InputError(f"Regions are whole numbers, from `objects.region_id` or `objects.region`, not {given[:3]}.")


def cache_exists(location: Location) -> bool:
    return read_root(open_storage(location)) is not None
