"""How an annotation set is stored. Replacing one is atomic: its record names the version that counts."""

import hashlib
import json
import re
import uuid

import numpy as np

from roicache.runtime.errors import DamagedCacheError, InputError

from ..annotations import (
    DETECTIONS_SUFFIX,
    TABLES,
    AnnotationSet,
    Expressions,
    Images,
    Objects,
    Proposals,
    Relationships,
)
from ..recipe import Config, Recipe, fingerprint
from ..selection import validation_mask
from ..tables import TEXT
from . import zarr_format
from .commits import CommittedFolder, FolderWriter
from .records import SETS, SetRecord, read_record
from .storage import Storage

VERSION_NAME = re.compile(r"v-[0-9a-f]{8}")
_SET_NAME = re.compile(r"(?!zarr\.json)\w[\w.+-]*")
_FROM_POINTERS = ("region", "region_id")
_PLACEMENT = ("file", "error", "stamp")


class StoredSet(CommittedFolder[SetRecord]):
    """A set as its record describes it. Its tables are read on demand."""

    def __init__(self, storage: Storage, record: SetRecord) -> None:
        super().__init__(storage, record)
        self.digest, self.counts, self.failed_images = record.digest, record.counts, record.failed_images
        self.categories, self.predicates = record.categories, record.predicates
        self.root, self.notes = record.root, record.notes

    def __repr__(self) -> str:
        return f"<{self.counts['images']:,} images, {self.counts['objects']:,} objects>"

    def images(self) -> Images:
        return self.read_table("images", Images)

    def pointers(self) -> np.ndarray:
        """[objects, 2] an index into the record's `parts` and a place among the regions that it numbers."""
        return self.read_column("objects_pointer", np.zeros((0, 2), np.int32))

    def keys_with_objects(self) -> set[str]:
        images = np.unique(self.read_column("objects_image", np.zeros(0, np.int32)))
        return set(self.read_column("images_key", np.zeros(0, TEXT))[images]) - {""}

    def full_notes(self, legacy: Recipe | None) -> Config:
        """In formats 1 to 3, detections that name no file are those of the cache's one detector."""
        is_unnamed = self.name.endswith(DETECTIONS_SUFFIX) and not {"detections_file", "detector"} & self.notes.keys()
        if is_unnamed and legacy and "detector" in legacy.source:
            return self.notes | detector_notes(legacy, self.name.removesuffix(DETECTIONS_SUFFIX))
        return self.notes

    def read(self, legacy: Recipe | None) -> AnnotationSet:
        """Without region numbers."""
        annotations = AnnotationSet(
            name=self.name,
            images=self.images(),
            objects=self.read_table("objects", Objects),
            expressions=self.read_table("expressions", Expressions),
            relationships=self.read_table("relationships", Relationships),
            proposals=self.read_table("proposals", Proposals),
            categories=list(self.categories),
            predicates=list(self.predicates),
            root=self.root,
            notes=dict(self.full_notes(legacy)),
        )
        if "images_validates" not in self.record.columns:
            annotations.images.validates = validation_mask(annotations)
        return annotations


def detector_notes(detector: Recipe, dataset: str) -> Config:
    """The notes of an R-CNN's detections."""
    name, trained_on = detector.source["detector"], detector.trained_on_for(dataset)
    return {"detector": name, "trained_on": trained_on, "rcnn": fingerprint(detector.model)}


def check_set_name(name: str) -> None:
    if not _SET_NAME.fullmatch(name):
        raise InputError(f"A set's name is made of letters, digits and . _ + -, not {name!r}.")


def set_names(storage: Storage) -> list[str]:
    """Committed or not."""
    return [name for name in storage.children(SETS) if _SET_NAME.fullmatch(name)]


def set_versions(storage: Storage, name: str) -> list[str]:
    return [f"{SETS}/{name}/{child}" for child in storage.children(f"{SETS}/{name}") if VERSION_NAME.fullmatch(child)]


def open_set(storage: Storage, name: str) -> StoredSet | None:
    try:
        record = read_record(storage, f"{SETS}/{name}", SetRecord)
    except DamagedCacheError as error:
        if error.problem.startswith("belongs to") or not set_versions(storage, name):
            return None  # a copy or a Zarr group that the user put here
        raise
    return StoredSet(storage, record) if record else None


def digest(annotations: AnnotationSet, *, with_proposals: bool = False) -> str:
    """Changes when an annotation or an image's content does; not when regions or files only move."""
    state = hashlib.sha256(json.dumps([annotations.categories, annotations.predicates]).encode())
    for table in (table for table in TABLES if with_proposals or table != "proposals"):
        for name, values in getattr(annotations, table).columns():
            if name not in ("validates", *_FROM_POINTERS, *_PLACEMENT):
                state.update(json.dumps(values.tolist()).encode() if values.dtype == TEXT else values.tobytes())
    return state.hexdigest()[:16]


def write_set(
    storage: Storage, annotations: AnnotationSet, parts: list[str], pointers: np.ndarray, old: StoredSet | None
) -> bool:
    """Returns whether it differs from `old`. That version stays until `gc`, for readers that have it open."""
    images, proposals = annotations.images, annotations.proposals
    annotations = annotations.replace(images=images.replace(validates=images.validates | validation_mask(annotations)))
    placement = json.dumps([getattr(images, name).tolist() for name in _PLACEMENT]).encode() + pointers.tobytes()
    # Formats 1 to 3 count the proposals in, and their runs hold that digest.
    keeps_digest = old and len(proposals) and old.digest == digest(annotations, with_proposals=True)
    folder = FolderWriter(storage, f"{SETS}/{annotations.name}/v-{uuid.uuid4().hex[:8]}")
    record = SetRecord(
        folder=folder.folder,
        files=folder.files,
        columns=folder.columns,
        parts=parts,
        categories=list(annotations.categories),
        predicates=list(annotations.predicates),
        root=str(annotations.root),
        notes=json.loads(json.dumps(annotations.notes)),
        counts={table: len(getattr(annotations, table)) for table in TABLES},
        failed_images=int((images.error != "").sum()),
        digest=old.digest if old and keeps_digest else digest(annotations),
        placement=hashlib.sha256(placement + proposals.box.tobytes()).hexdigest()[:16],
    )
    compared = ("parts", "root", "notes", "digest", "placement")
    if old and all(getattr(old.record, name) == getattr(record, name) for name in compared) and not old.find_damage():
        return False
    with folder.removed_on_failure():
        folder.write(zarr_format.METADATA, zarr_format.group_metadata())
        for table in TABLES:
            folder.write_table(table, getattr(annotations, table), skip=_FROM_POINTERS)
        folder.write_column("objects_pointer", pointers)
    folder.commit(f"{SETS}/{annotations.name}", record)
    return True
