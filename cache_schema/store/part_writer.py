"""Writing one part, as a stream: it is never whole in memory."""

import contextlib
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from ..ids import NO_REGION, IdTable, region_ids
from ..recipe import Recipe, tap_of
from . import zarr_format
from .commits import FolderWriter
from .encoding import Chunks, Detections, EncodedImage
from .parts import PartImages
from .records import PARTS, PartRecord, StoredTap
from .storage import Storage

PART_IMAGES = 256
PART_REGIONS = 16_384
_WRITE_BYTES = 2 << 20  # in one call, which releases the GIL once


@dataclass(frozen=True)
class KnownRegions:
    """Regions that have a number already. A part that stores more taps of one points at where it got that."""

    table: IdTable = field(default_factory=lambda: IdTable(np.zeros(0, np.int64)))
    parts: list[str] = field(default_factory=list)
    pointers: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int32))  # a row for each id

    def point_at(self, ids: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Some parts, and [N, 2] an index into them and a place there; -1 twice for an unknown id."""
        rows = self.table.find(ids)
        known = self.pointers[rows[rows != NO_REGION]]
        used, index = np.unique(known[:, 0], return_inverse=True)
        pointers = np.full((len(ids), 2), -1, np.int32)
        pointers[rows != NO_REGION] = np.stack([index, known[:, 1]], axis=1)
        return [self.parts[part] for part in used], pointers

    def only(self, ids: np.ndarray) -> "KnownRegions":
        """Small enough to send to a worker."""
        ids = ids[self.table.find(ids) != NO_REGION]
        return KnownRegions(IdTable(ids), *self.point_at(ids))


@dataclass(frozen=True, kw_only=True)
class PartPlan:
    name: str  # each attempt adds an ending, so that two never share a file.
    recipes: Mapping[str, Recipe]  # by tap
    known: KnownRegions
    detector: str = ""  # the fingerprint of the model whose detections the images carry


def write_part(storage: Storage, plan: PartPlan, images: Iterable[EncodedImage]) -> PartRecord | None:
    """Write and commit one part; none if there are no images. A failure leaves nothing."""
    folder = FolderWriter(storage, f"{PARTS}/{plan.name}-{uuid.uuid4().hex[:8]}")
    with folder.removed_on_failure():
        described, arrays = _write_shards(folder, plan.recipes, images)
        if not described:
            return None
        table, boxes = _write_columns(folder, described)
        parts, pointers = plan.known.point_at(region_ids(table.key, boxes, np.arange(len(table)).repeat(table.regions)))
        if parts:
            folder.write_column("pointer", pointers)
    record = PartRecord(
        folder=folder.folder,
        files=folder.files,
        columns=folder.columns,
        images=len(table),
        regions=int((pointers[:, 0] < 0).sum()),
        taps={
            tap: StoredTap(recipe.fingerprint, recipe.codec) for tap, recipe in plan.recipes.items() if tap in arrays
        },
        parts=parts,
        detector=plan.detector if (table.detections >= 0).any() else "",
    )
    folder.commit(folder.folder, record)
    return record


@dataclass
class _Shard:
    path: str
    file: BinaryIO
    lengths: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    pending_frames: list[bytes] = field(default_factory=list)
    pending_bytes: int = 0

    def append(self, chunks: Chunks) -> None:
        lengths = [len(frame) + zarr_format.CHECKSUM_BYTES for frame in chunks.frames]
        self.lengths += lengths
        self.checksums += chunks.checksums
        self.pending_frames += chunks.frames
        self.pending_bytes += sum(lengths)
        if self.pending_bytes >= _WRITE_BYTES:
            self.flush()

    def flush(self) -> None:
        checksums = self.checksums[len(self.checksums) - len(self.pending_frames) :]
        self.file.write(zarr_format.join_chunks(self.pending_frames, checksums))
        self.pending_frames, self.pending_bytes = [], 0


def _write_shards(
    folder: FolderWriter, recipes: Mapping[str, Recipe], images: Iterable[EncodedImage]
) -> tuple[list[EncodedImage], set[str]]:
    """The images without their chunks, and the arrays that they had."""
    shards: dict[str, _Shard] = {}
    described = []
    with contextlib.ExitStack() as files:
        for image in images:
            for array, chunks in image.chunks.items():
                if array not in shards:
                    path = f"{array}/{zarr_format.chunk_key(1 + len(recipes[tap_of(array)].arrays[array]))}"
                    shards[array] = _Shard(path, files.enter_context(folder.storage.create(f"{folder.folder}/{path}")))
                shards[array].append(chunks)
            described.append(image.without_chunks())
        for shard in shards.values():
            shard.flush()
            shard.file.write(index := zarr_format.encode_shard_index(shard.lengths))
            folder.files[shard.path] = sum(shard.lengths) + len(index), None
    for array, shard in shards.items():
        recipe = recipes[tap_of(array)]
        shape = (len(shard.lengths), *recipe.arrays[array])
        metadata = zarr_format.array_metadata(shape, np.dtype(recipe.dtype), recipe.codec, sharded=True)
        folder.write(f"{array}/{zarr_format.METADATA}", metadata)
        folder.write_column(f"checksums_{array}", np.array(shard.checksums, np.uint32))
    return described, set(shards)


def _write_columns(folder: FolderWriter, images: list[EncodedImage]) -> tuple[PartImages, np.ndarray]:
    table = PartImages(
        key=[image.key for image in images],
        regions=[len(image.boxes) for image in images],
        map_blocks=[image.map_blocks for image in images],
        map_size=[image.map_size for image in images],
        map_scale=[image.map_scale for image in images],
        detections=[-1 if image.detections is None else len(image.detections) for image in images],
        proposals=[len(image.proposals) for image in images],
    )
    # A column that holds only its default is left out: every file costs a sync.
    idle = () if table.map_blocks.any() else ("map_blocks", "map_size", "map_scale")
    folder.write_table(
        "images", table, skip=idle + (() if table.detections.max() >= 0 else ("detections", "proposals"))
    )
    starts = np.cumsum(table.regions) - table.regions
    found = [(image.detections, start) for image, start in zip(images, starts) if image.detections is not None]
    folder.write_table("detections", Detections.concatenate([d.replace(region=d.region + at) for d, at in found]))
    folder.write_column("proposals", np.concatenate([image.proposals for image in images]).astype(np.float32))
    folder.write_column("boxes", boxes := np.concatenate([image.boxes for image in images]).astype(np.float32))
    return table, boxes
