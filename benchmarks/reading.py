"""Random batches of c3 + c4, against other ways to read the same values."""

import contextlib
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import blosc2
import h5py
import lmdb
import numpy as np
import tensorstore
import zarr
from numcodecs import LZ4, Blosc, Zstd

from roicache.cache_schema import Cache
from roicache.cache_schema.store.commits import FolderWriter
from roicache.cache_schema.store.storage import open_storage
from roicache.runtime.threads import usable_cores

from .timing import compare, median_seconds, seconds

TAPS = ("c3", "c4")
BATCH = 128


class _Blosc2(Blosc):
    """The same frames, through the newer library's faster decoder."""

    def decode(self, frame, out):
        blosc2.decompress2(frame, out, nthreads=1)


_OURS = ("lz4", 5, Blosc.BITSHUFFLE)
_LMDB_CODECS = {"zstd": Zstd(1), "LZ4": LZ4(), "Blosc": Blosc(*_OURS), "Blosc2": _Blosc2(*_OURS)}


def _by_part(cache, arrays, take):
    def read(tap, regions):
        parts, rows = cache.snapshot.holders(tap)[regions].T
        return take([(arrays[tap][part], rows[parts == part]) for part in np.unique(parts)])

    return read


def _lmdb(values, codec, folder, pool):
    database = lmdb.open(str(folder), map_size=1 << 34)
    with database.begin(write=True) as transaction:
        for tap, rows in values.items():
            for region, row in enumerate(rows):
                transaction.put(f"{tap}{region}".encode(), codec.encode(row))

    def read(tap, regions):
        out = np.empty((len(regions), *values[tap].shape[1:]), values[tap].dtype)

        def fill(places):
            with database.begin(buffers=True) as transaction:
                for place in places:
                    codec.decode(transaction.get(f"{tap}{regions[place]}".encode()), out[place])

        list(pool.map(fill, np.array_split(np.arange(len(regions)), usable_cores())))
        return out

    return read


def _peers(cache, count, folder, pool):
    """Each reads (tap, sorted regions) into one array, on all cores where its library can."""
    paths = {tap: [f"{cache.url}/{part.folder}/{tap}" for part in cache.snapshot.parts] for tap in TAPS}
    stock = {tap: [zarr.open_array(path, mode="r") for path in paths[tap]] for tap in TAPS}
    specs = {
        tap: [{"driver": "zarr3", "kvstore": {"driver": "file", "path": path}} for path in paths[tap]] for tap in TAPS
    }
    stores = {tap: [tensorstore.open(spec).result() for spec in specs[tap]] for tap in TAPS}
    hdf5, raw = h5py.File(folder / "peer.h5", "w"), {}
    for tap in TAPS:
        values = cache.read(tap, range(count))
        hdf5.create_dataset(tap, data=values, chunks=(1, *values.shape[1:]), compression="lzf")
        np.save(folder / f"{tap}.npy", values)
        raw[tap] = np.load(folder / f"{tap}.npy", mmap_mode="r")

    def gather(pieces):
        return np.concatenate([future.result() for future in [array[rows].read() for array, rows in pieces]])

    return {
        "zarr-python": _by_part(
            cache, stock, lambda pieces: np.concatenate([array.oindex[rows] for array, rows in pieces])
        ),
        "tensorstore": _by_part(cache, stores, gather),
        "HDF5, lzf": lambda tap, regions: np.stack([hdf5[tap][region] for region in regions]),
        **{f"LMDB, {name}": _lmdb(raw, codec, folder / name, pool) for name, codec in _LMDB_CODECS.items()},
        "raw memory map": lambda tap, regions: raw[tap][regions],
    }


def _evict(cache):
    for path in Path(cache.url).glob("parts/*/c[34]/c.*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bench_reading(location, folder, regions=2000):
    """On the first `regions` of a cache that one extraction gave c3 and c4."""
    cache, random = Cache(location), np.random.default_rng(0)
    count = min(len(cache), regions)
    batches = [np.sort(random.choice(count, min(BATCH, count), replace=False)) for _ in range(8)]

    def reading(read, chosen=batches):
        return lambda: sum(len(read(tap, batch)) for batch in chosen for tap in TAPS)

    with ThreadPoolExecutor(usable_cores()) as pool, contextlib.ExitStack() as undo:
        undo.callback(blosc2.set_releasegil, blosc2.set_releasegil(True))  # or the peer's threads would take turns
        readers = {"ours": cache.read, **_peers(cache, count, folder, pool)}
        for read in readers.values():  # also the warm-up
            np.testing.assert_array_equal(read("c4", batches[0]), cache.read("c4", batches[0]))
        times = dict(zip(readers, median_seconds(*map(reading, readers.values()))))
        # A round of the fast ones is short enough for one stall to decide it, so they get many more.
        fast = [name for name, time in times.items() if time < 3 * times["ours"]]
        times |= zip(fast, median_seconds(*(reading(readers[name]) for name in fast), rounds=15))
    rates = {name: sum(map(len, batches)) / time for name, time in times.items()}
    _evict(cache)
    cold, ours = len(batches[0]) / seconds(reading(cache.read, batches[:1])), rates.pop("ours")
    stock, ceiling, best = rates.pop("zarr-python"), rates.pop("raw memory map"), max(rates, key=rates.get)
    peers = {name: round(rate) for name, rate in rates.items()}
    return [
        compare("read-vs-zarr", "zarr-python", ours, stock, "regions/s", cold_regions_per_second=cold),
        compare("read-vs-tensorstore", "tensorstore", ours, rates["tensorstore"], "regions/s"),
        compare("read-vs-best", best, ours, rates[best], "regions/s", peers=peers),
        compare("read-ceiling", "raw memory map", ours, ceiling, "regions/s"),
    ]


def bench_columns(location, folder):
    """A set's columns, read and written by our own few lines and by zarr-python. Writing is timed without syncs."""
    cache = Cache(location)
    stored = max(cache.sets.values(), key=lambda each: each.counts["objects"])
    names, group = list(stored.record.columns), f"{cache.url}/{stored.folder}"
    columns, numbers = {name: zarr.open_array(f"{group}/{name}", mode="r")[...] for name in names}, itertools.count()

    def read_with_zarr():
        for name in names:
            values = zarr.open_array(f"{group}/{name}", mode="r")[...]
            if stored.record.columns[name].dtype == "text":
                np.array(json.loads(values.tobytes()), object)

    def write_with_zarr():
        place, codecs = folder / f"columns{next(numbers)}", [zarr.codecs.ZstdCodec(level=1), zarr.codecs.Crc32cCodec()]
        for name, values in columns.items():
            zarr.create_array(place / name, data=values, chunks=values.shape, compressors=codecs)

    def write():
        writer = FolderWriter(open_storage(folder), f"columns{next(numbers)}")
        with mock.patch("os.fsync"):
            for name, values in columns.items():
                writer.write_column(name, values)

    times = median_seconds(
        lambda: list(map(stored.read_column, names)), read_with_zarr, write, write_with_zarr, rounds=7
    )
    rates = [len(names) / time for time in times]
    return [
        compare("read-columns-vs-zarr", "zarr-python", *rates[:2], "columns/s"),
        compare("write-columns-vs-zarr", "zarr-python", *rates[2:], "columns/s"),
    ]
