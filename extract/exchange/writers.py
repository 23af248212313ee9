"""The layouts that other tools read. Each writer adds a block of images to a draft, and can go on after a kill."""

import json
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import msgspec
import numpy as np
import pybase64

from roicache.runtime.errors import RoicacheError
from roicache.runtime.files import sync

from .records import ImageRecord

BOTTOM_UP_COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
LXMERT_COLUMNS = ("img_id", "img_h", "img_w", "objects_id", "objects_conf", "attrs_id", "attrs_conf")
LXMERT_COLUMNS += BOTTOM_UP_COLUMNS[3:]  # type: ignore[assignment]
LMDB_KEYS = ("keys", "__keys__")  # where MMF and UNITER list the images
SCORE_THRESHOLD = 0.2
_UNITER_ANNOTATED_BOXES = 100  # its configs for annotated boxes read `feat_numbb100`
_LMDB_MAP_BYTES = 1 << 42  # address space, not disk
_PICKLE_PROTOCOL = 2  # the oldest readers run on Python 2


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What an export will hold."""

    names: list[str]
    counts: np.ndarray  # [images] of boxes
    sizes: np.ndarray  # [images, 2]
    channels: int
    box_range: tuple[int, int] | None


def index_file(hdf5: Path) -> Path:
    return hdf5.with_name(f"{hdf5.stem}_imgid2idx.pkl")


class LayoutWriter:
    """`path` lies in a draft folder, under its final name."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, self.contents = path, contents

    def files(self) -> list[Path]:
        """All that it will write."""
        return [self.path]

    def start(self) -> None:
        """Once, before the first image."""

    def write(self, records: Sequence[ImageRecord], first: int, position: int) -> int:
        """Durably add the images from number `first` on. Takes and returns how far the finished bytes reach."""
        raise NotImplementedError


class BottomUpTsv(LayoutWriter):
    def cells(self, record: ImageRecord, width: int, height: int) -> list[int | np.ndarray]:
        return [width, height, len(record.boxes), record.boxes, record.features.astype("<f4", copy=False)]

    def write(self, records: Sequence[ImageRecord], first: int, position: int) -> int:
        with self.path.open("ab") as file:
            file.truncate(position)
            for record, size in zip(records, self.contents.sizes[first:]):
                name = '"{}"'.format(record.name.replace('"', '""')) if '"' in record.name else record.name
                file.write(name.encode())
                for cell in self.cells(record, *size.tolist()):
                    file.write(b"\t")
                    file.write(b"%d" % cell if isinstance(cell, int) else pybase64.b64encode(cell.tobytes()))
                file.write(b"\n")
        sync(self.path)
        return self.path.stat().st_size


class LxmertTsv(BottomUpTsv):
    def cells(self, record: ImageRecord, width: int, height: int) -> list[int | np.ndarray]:
        labels = [np.asarray(record.classes, "<i8"), np.asarray(record.scores, "<f4")]
        attributes = [np.zeros_like(values) for values in labels]  # with no confidence, so they teach nothing
        return [height, width, *labels, *attributes, *super().cells(record, width, height)[2:]]


def _uniter_arrays(record: ImageRecord) -> dict[str, np.ndarray]:
    """UNITER cuts every array to its count of boxes, so the image's size is given for each box."""
    width, height = (np.full(len(record.boxes), side, np.int32) for side in record.size or (1, 1))
    theirs = {"features": record.features, "norm_bb": record.relative_boxes, "conf": np.asarray(record.scores)}
    return theirs | {
        "bbox": record.boxes,
        "objects_id": np.asarray(record.classes),
        "image_w": width,
        "image_h": height,
    }


class UniterNpz(LayoutWriter):
    def _file(self, name: str) -> Path:
        escaped = quote(name, safe=" +,=@()")  # an id may hold slashes
        return self.path / f"{'%2E' + escaped[1:] if escaped.startswith('.') else escaped}.npz"

    def files(self) -> list[Path]:
        return [self._file(name) for name in self.contents.names]

    def start(self) -> None:
        self.path.mkdir()

    def write(self, records: Sequence[ImageRecord], first: int, position: int) -> int:
        for record in records:
            np.savez(self._file(record.name), **_uniter_arrays(record))  # type: ignore[arg-type]
        for path in (*(self._file(record.name) for record in records), self.path):
            sync(path)
        return 0


class BottomUpHdf5(LayoutWriter):
    """Every array has its place from the start, so a kill cannot damage the file's structure."""

    @property
    def _is_fixed(self) -> bool:
        return len(set(self.contents.counts.tolist())) == 1

    def files(self) -> list[Path]:
        return [index_file(self.path), self.path]

    def start(self) -> None:
        import h5py

        names, counts = self.contents.names, self.contents.counts
        ids = [int(name) for name in names] if all(_is_plain_number(name) for name in names) else names
        index_file(self.path).write_bytes(pickle.dumps({n: row for row, n in enumerate(ids)}, _PICKLE_PROTOCOL))
        rows = (len(names), counts[0]) if self._is_fixed else (counts.sum(),)
        shapes = {"image_features": (self.contents.channels,), "image_bb": (4,), "spatial_features": (6,)}
        with h5py.File(self.path, "w", locking=False) as file:
            file["image_id"], file["image_w"], file["image_h"] = ids, *self.contents.sizes.T
            if not self._is_fixed:
                file["pos_boxes"] = np.stack([counts.cumsum() - counts, counts.cumsum()], axis=1)
            for name, shape in (shapes | {"objects_id": (), "objects_conf": ()}).items():
                array = file.create_dataset(name, (*rows, *shape), "i8" if name == "objects_id" else "f4")
                array[-1] = 0  # HDF5 gives an array its place at the first write

    def write(self, records: Sequence[ImageRecord], first: int, position: int) -> int:
        import h5py

        fields = {"image_features": "features", "image_bb": "boxes", "spatial_features": "relative_boxes"}
        fields |= {"objects_id": "classes", "objects_conf": "scores"}
        join, start = (np.stack, first) if self._is_fixed else (np.concatenate, self.contents.counts[:first].sum())
        with h5py.File(self.path, "r+", locking=False) as file:
            for name, field in fields.items():
                values = join([getattr(record, field) for record in records], dtype=file[name].dtype)
                file[name][start : start + len(values)] = values
        sync(self.path)
        return 0


def _is_plain_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 19 and str(int(name)) == name


class MmfLmdb(LayoutWriter):
    @property
    def database(self) -> Path:
        return self.path

    def files(self) -> list[Path]:
        return [self.database / "data.mdb", self.database / "lock.mdb"]

    def start(self) -> None:
        self.database.mkdir(parents=True)
        self._put([(LMDB_KEYS[0], pickle.dumps([name.encode() for name in self.contents.names], _PICKLE_PROTOCOL))])

    def entry(self, record: ImageRecord) -> tuple[str, bytes]:
        width, height = record.size or (1, 1)
        item = {
            "feature_path": record.name,
            "image_width": width,
            "image_height": height,
            "num_boxes": len(record.boxes),
        }
        arrays = {"features": record.features.astype("f4"), "bbox": record.boxes}
        arrays |= {"objects": np.asarray(record.classes), "objects_conf": np.asarray(record.scores)}
        return record.name, pickle.dumps(
            item | {key: _Portable(a) for key, a in arrays.items()} | {"cls_prob": None}, 3
        )

    def write(self, records: Sequence[ImageRecord], first: int, position: int) -> int:
        self._put([self.entry(record) for record in records])
        return 0

    def _put(self, entries: list[tuple[str, bytes]]) -> None:
        import lmdb

        try:
            with (
                lmdb.open(os.fspath(self.database), map_size=_LMDB_MAP_BYTES, lock=False) as database,
                database.begin(write=True) as transaction,
            ):
                for key, value in entries:
                    transaction.put(key.encode(), value)
        except lmdb.Error as error:
            raise RoicacheError(f"{self.database} cannot be written: {error}.") from None


@dataclass(frozen=True)
class _Portable:
    """Pickles as an array that every NumPy loads. NumPy 2's own pickles name modules that NumPy 1 lacks."""

    values: np.ndarray

    def __reduce__(self) -> tuple[object, ...]:
        return np.ndarray, ((0,),), (1, self.values.shape, self.values.dtype, False, self.values.tobytes())


class UniterLmdb(MmfLmdb):
    """UNITER finds a database by the name that its box settings give."""

    @property
    def _settings(self) -> str:
        least, most = self.contents.box_range or (_UNITER_ANNOTATED_BOXES,) * 2
        return f"numbb{most}" if least == most else f"th{SCORE_THRESHOLD}_max{most}_min{least}"

    @property
    def database(self) -> Path:
        return self.path / f"feat_{self._settings}"

    def files(self) -> list[Path]:
        return [*super().files(), self.path / f"nbb_{self._settings}.json"]

    def start(self) -> None:
        self.database.mkdir(parents=True)
        counts = {f"{name}.npz": count for name, count in zip(self.contents.names, self.contents.counts.tolist())}
        self.files()[-1].write_text(json.dumps(counts))
        self._put([(LMDB_KEYS[1], json.dumps(list(counts)).encode())])

    def entry(self, record: ImageRecord) -> tuple[str, bytes]:
        packed = {
            name: {b"nd": True, b"type": a.dtype.str, b"kind": b"", b"shape": a.shape, b"data": a.tobytes()}
            for name, a in _uniter_arrays(record).items()
        }
        return f"{record.name}.npz", msgspec.msgpack.encode(packed)


# A format's first layout is its default.
WRITERS: dict[str, dict[str, Callable[[Path, Contents], LayoutWriter]]] = {
    "tsv": {"bottom-up": BottomUpTsv, "lxmert": LxmertTsv},
    "npz": {"uniter": UniterNpz},
    "hdf5": {"bottom-up": BottomUpHdf5},
    "lmdb": {"mmf": MmfLmdb, "uniter": UniterLmdb},
}
