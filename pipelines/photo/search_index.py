"""All of a cache's text-aligned vectors in one matrix that can be mapped into memory.

The index is derived, and lies beside the cache, where Zarr readers do not meet it. Its files are named after what
they were made from, so a stale one is never opened.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX
from roicache.cache_schema.reader import Cache
from roicache.runtime.errors import InputError
from roicache.runtime.files import replacing
from roicache.runtime.terminal import progress

_LAYOUT = 2  # goes up when the files, or the baseline, change
_TILE = 256  # regions whose values of one channel are adjacent
_BLOCK = 64 * _TILE
_REGION = np.dtype([("number", "i8"), ("id", "i8"), ("box", "f4", 4), ("photo", "i4"), ("set", "i4")])
Embed = Callable[[list[str]], Tensor]


@dataclass(frozen=True)
class SearchIndex:
    """R regions of P photos, with L distinct class names."""

    vectors: np.ndarray  # [tiles, C, _TILE] float16, of unit length; zeros after the last region
    baselines: np.ndarray  # [R] how well a region fits anything at all
    confidences: np.ndarray  # [R] the detector's in its class; 0 for an annotated box
    labels: np.ndarray  # [R] into `names`
    regions: np.ndarray  # [R] of _REGION
    photos: np.ndarray  # [P] JSON: the path and the key
    names: np.ndarray  # [L]
    name_vectors: np.ndarray  # [L, C]; zeros for a name that no detector gave

    @classmethod
    def open(cls, cache: Cache, tap: str, embed: Embed, baseline: Callable[[Tensor], Tensor]) -> "SearchIndex":
        """Made if there is none for the cache as it is now. `baseline` maps [N, C] unit vectors to [N]."""
        sets = [(name, stored.digest, stored.root, stored.notes) for name, stored in cache.sets.items()]
        state = (_LAYOUT, tap, cache.recipes[tap].fingerprint, sets, len(cache.regions(tap)))
        folder, stamp = index_folder(cache), hashlib.sha256(repr(state).encode()).hexdigest()[:16]
        paths = {name: folder / f"{tap}-{stamp}-{name}.npy" for name in cls.__annotations__}
        try:
            return cls._mapped(paths)
        except (OSError, ValueError, EOFError):  # absent, or cut short
            for stale in folder.glob(f"{tap}-*"):
                if stamp not in stale.name:
                    stale.unlink(missing_ok=True)
        _write(cache, tap, embed, baseline, paths)
        return cls._mapped(paths)

    @classmethod
    def _mapped(cls, paths: dict[str, Path]) -> "SearchIndex":
        # Copy-on-write, because PyTorch takes no read-only array.
        return cls(**{name: np.load(path, mmap_mode="c") for name, path in paths.items()})

    def compute_similarities(self, query: Tensor) -> Tensor:
        """Return the [R] dot products with a [C] query.

        As a weighted sum of each tile's rows: `embedding_bag` reads float16 faster than `mv` does on a CPU.
        """
        tile_count, width, _ = self.vectors.shape
        rows = torch.arange(tile_count * width).view(tile_count, width)
        table, weights = torch.from_numpy(self.vectors).flatten(0, 1), query.half().repeat(tile_count, 1)
        products = functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
        return products.flatten()[: len(self.regions)].float()

    def photo(self, row: int) -> tuple[str, str]:
        path, key = json.loads(self.photos[self.regions["photo"][row]])
        return path, key


def index_folder(cache: Cache) -> Path:
    if "://" not in cache.url and os.access(Path(cache.url).parent, os.W_OK):
        return Path(f"{cache.url}.search")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "roicache" / "search" / hashlib.sha256(cache.url.encode()).hexdigest()[:16]


def _write(cache: Cache, tap: str, embed: Embed, baseline: Callable[[Tensor], Tensor], paths: dict[str, Path]) -> None:
    arrays = _tables(cache, tap)
    numbers, width = arrays["regions"]["number"], cache.taps[tap][-1]
    detected = np.unique(arrays["labels"][arrays["confidences"] > 0])
    arrays["name_vectors"] = np.zeros((len(arrays["names"]), width), np.float32)
    arrays["name_vectors"][detected] = embed(arrays["names"][detected].tolist()).numpy()
    arrays["baselines"] = np.empty(len(numbers), np.float32)
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(numbers), _BLOCK)]
    with replacing(paths["vectors"]) as draft, progress("Indexing", len(numbers), "regions") as advance:
        with draft.open("wb") as file:
            header = {"descr": "<f2", "fortran_order": False, "shape": (-(-len(numbers) // _TILE), width, _TILE)}
            np.lib.format.write_array_header_1_0(file, header)
            for block, values in zip(blocks, cache.batches([tap], (numbers[block] for block in blocks))):
                unit = functional.normalize(torch.from_numpy(values[tap]).flatten(1).float(), dim=1)
                arrays["baselines"][block] = baseline(unit).numpy()
                padded = functional.pad(unit.half(), (0, 0, 0, -len(unit) % _TILE))
                file.write(padded.unflatten(0, (-1, _TILE)).mT.contiguous().numpy().data)
                advance(len(unit))
        for name, array in arrays.items():
            with replacing(paths[name]) as small, small.open("wb") as file:
                np.save(file, array)


def _tables(cache: Cache, tap: str) -> dict[str, np.ndarray]:
    """Each region once, as the first set that has it describes it, in the order of the cache."""
    names: dict[str, int] = {}
    photos: dict[str, tuple[int, str]] = {}
    regions, labels, confidences = [np.empty(0, _REGION)], [], []
    for number, name in enumerate(cache.sets):
        found = cache.annotations(name)
        objects = found.objects.take(found.objects.region >= 0)
        objects = objects.take(cache.has(tap, objects.region))
        files = zip(found.images.id, found.images.file, found.images.key)
        entries = ((key, json.dumps([f"{found.root}/{file}" if file else id_, key])) for id_, file, key in files)
        photo_rows = np.array([photos.setdefault(key, (len(photos), entry))[0] for key, entry in entries], np.int32)
        regions.append(rows := np.empty(len(objects), _REGION))
        rows["number"], rows["id"], rows["box"] = objects.region, objects.region_id, objects.box
        rows["photo"], rows["set"] = photo_rows[objects.image], number
        labels.append(np.array([names.setdefault(text, len(names)) for text in found.categories])[objects.category])
        confidences.append(objects.score.clip(0, 1) * name.endswith(DETECTIONS_SUFFIX))
    joined = np.concatenate(regions)
    first = np.unique(joined["number"], return_index=True)[1]
    if not len(first):
        raise InputError(f"There is nothing to search: {cache.url} has no boxes. Did the detector find none?")
    return {
        "regions": joined[first],
        "labels": np.concatenate(labels)[first].astype(np.int32),
        "confidences": np.concatenate(confidences)[first].astype(np.float32),
        "photos": np.array([entry.encode() for _, entry in photos.values()]),
        "names": np.array(list(names)),
    }
