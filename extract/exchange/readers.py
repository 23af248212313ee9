"""Feature dumps, read one image at a time."""

import codecs
import csv
import io
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import msgspec
import numpy as np
import pybase64

from roicache.runtime.errors import InputError

from .records import ImageRecord, record_of
from .unpickling import load_npy, load_pickle
from .writers import BOTTOM_UP_COLUMNS, LMDB_KEYS, LXMERT_COLUMNS, index_file

MAX_ROW_BYTES = 256 << 20
_BUFFER_BYTES = 4 << 20
_HDF5_SIGNATURE = b"\x89HDF"
_HDF5_IDS = ("image_id", "image_ids", "ids")
_HDF5_ROWS = ("image_features", "image_bb", "spatial_features", "objects_id", "objects_conf")
Fields = dict[str, object]


@dataclass(frozen=True)
class Entry:
    """An image that is not decoded yet."""

    name: str
    where: str
    fields: Callable[[], Fields]
    share: float  # of the whole dump
    may_be_torn: bool = False  # the last row of a file that was still being written

    def load(self) -> ImageRecord:
        try:
            return record_of(self.name, self.fields())
        except Exception as error:  # zip, zlib, HDF5 and NumPy each have their own for damaged bytes
            raise InputError(f"{self.where} cannot be read: {error}.") from None


def read_dump(path: Path) -> Iterator[Entry]:
    """The kind of dump is told from what is there, not from its name."""
    if path.is_dir():
        databases = sorted(path.glob("data.mdb")) or sorted(path.glob("*/data.mdb"))
        if len(databases) > 1:
            raise InputError(f"{path} holds several databases. Name one, such as {databases[0].parent}.")
        return _lmdb(databases[0].parent) if databases else _arrays(path)
    if not path.is_file():
        raise InputError(f"{path} is missing.")
    with path.open("rb") as file:
        start = file.read(20)
    if start.startswith(_HDF5_SIGNATURE):
        return _hdf5(path)
    if start[16:] == b"\xde\xc0\xef\xbe":
        return _lmdb(path)
    return _arrays(path) if path.suffix in (".npz", ".npy") else _tsv(path)


def _tsv(path: Path) -> Iterator[Entry]:
    size = path.stat().st_size
    with path.open("rb", _BUFFER_BYTES) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES), b""), 1):
            if len(line) == MAX_ROW_BYTES:
                raise InputError(f"{path}, line {number}, is longer than the limit of {MAX_ROW_BYTES >> 20} MiB.")
            first = line[: max(line.find(b"\t"), 0)][:4096].removeprefix(codecs.BOM_UTF8).decode(errors="replace")
            name = next(csv.reader([first], delimiter="\t"))[0] if first.startswith('"') else first.strip()
            if not line.isspace() and name not in (BOTTOM_UP_COLUMNS[0], LXMERT_COLUMNS[0]):
                is_last = size - file.tell() <= len(b"\r\n")
                yield Entry(name, f"{path}, line {number},", partial(_tsv_fields, line), len(line) / size, is_last)


def _tsv_fields(line: bytes) -> Fields:
    cells: list[bytes] = []
    start = 0
    while len(cells) <= len(LXMERT_COLUMNS) and (end := line.find(b"\t", start)) >= 0:  # `split` is far slower
        cells.append(line[start:end])
        start = end + 1
    cells.append(line[start:].rstrip())
    if not len(BOTTOM_UP_COLUMNS) <= len(cells) <= len(LXMERT_COLUMNS):
        raise ValueError(f"it has {len(cells)} columns, where bottom-up-attention has 6 and LXMERT 10")
    row = dict(zip(LXMERT_COLUMNS if len(cells) == len(LXMERT_COLUMNS) else BOTTOM_UP_COLUMNS, cells))
    fields: Fields = {name: float(cell) for name, cell in row.items() if name.endswith(("_w", "_h", "num_boxes"))}
    count = int(float(row["num_boxes"]))
    for name, kind, width in (
        ("boxes", "f", 4),
        ("objects_id", "i", 1),
        ("objects_conf", "f", 1),
        ("features", "f", 0),
    ):
        if name in row:
            text = row[name][2:-1] if row[name].startswith(b"b'") else row[name]  # Python 3's csv writes bytes so
            data = pybase64.b64decode(text, validate=True)
            fields[name] = np.frombuffer(data, f"<{kind}{8 if len(data) == 8 * width * count else 4}")
    return fields


def _arrays(path: Path) -> Iterator[Entry]:
    """An .npz for each image, or MMF's NAME.npy beside NAME_info.npy."""
    found = path.rglob("*.np[yz]") if path.is_dir() else [path]
    files = sorted(file for file in found if not file.name.endswith("_info.npy") and not file.name.startswith("."))
    for file in files:
        name = file.relative_to(path if path.is_dir() else path.parent).with_suffix("").as_posix()
        yield Entry(unquote(name), str(file), partial(_file_fields, file), 1 / len(files))


def _file_fields(file: Path) -> Fields:
    if file.suffix == ".npz":
        return _npz_fields(file.read_bytes())
    with file.open("rb") as features, file.with_name(f"{file.stem}_info.npy").open("rb") as info:
        return _as_fields(load_npy(info)) | {"features": load_npy(features)}


def _npz_fields(data: bytes) -> Fields:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_ROW_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_ROW_BYTES >> 20} MiB")
        fields = {name.removesuffix(".npy"): load_npy(archive.open(name)) for name in archive.namelist()}
    return _as_fields(fields.pop("info", {})) | fields


def _as_fields(value: object) -> Fields:
    if not isinstance(value, dict):
        raise TypeError(f"it holds a {type(value).__name__} where a dict belongs")
    return {key.decode() if isinstance(key, bytes) else str(key): item for key, item in value.items()}


def _lmdb(path: Path) -> Iterator[Entry]:
    import lmdb

    try:
        with lmdb.open(str(path), subdir=path.is_dir(), readonly=True, lock=False) as database:
            # LMDB maps its file, and would crash on a page that is not there.
            needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            if (path / "data.mdb" if path.is_dir() else path).stat().st_size < needed:
                raise InputError(f"{path} is cut short. Copy it again.")
            with database.begin() as transaction:
                share = 1 / max(database.stat()["entries"] - 1, 1)
                for key, value in transaction.cursor():
                    if (name := key.decode(errors="replace")) not in LMDB_KEYS:
                        yield Entry(
                            name.removesuffix(".npz"), f"{path}, key {name},", partial(_value_fields, value), share
                        )
    except lmdb.Error as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _value_fields(value: bytes) -> Fields:
    """MMF pickles an image. UNITER packs it as an .npz, or as msgpack-numpy does."""
    if value.startswith(b"PK"):
        return _npz_fields(value)
    if not 0x80 < value[0] < 0x90:
        return _as_fields(load_pickle(value))
    arrays = {name: _as_fields(packed) for name, packed in _as_fields(msgspec.msgpack.decode(value)).items()}
    return {name: np.frombuffer(a["data"], a["type"]).reshape(a["shape"]) for name, a in arrays.items()}  # type: ignore[call-overload]


def _hdf5(path: Path) -> Iterator[Entry]:
    """[images, N, ...] arrays, or [regions, ...] ones with each image's range in `pos_boxes`."""
    import h5py

    def fields(image: int) -> Fields:
        rows = slice(*ranges[image]) if ranges is not None else image
        return {name: array[rows] for name, array in arrays.items()} | {
            name: sides[image] for name, sides in sizes.items()
        }

    try:
        with h5py.File(path) as file:
            arrays = {name: file[name] for name in _HDF5_ROWS if name in file}
            sizes = {name: file[name][()] for name in ("image_w", "image_h") if name in file}
            ranges = file["pos_boxes"][()] if "pos_boxes" in file else None
            if "image_features" not in arrays:
                raise ValueError(f"it has no `image_features`, only: {', '.join(list(file)[:5])}")
            if ids := next((file[name] for name in _HDF5_IDS if name in file), None):
                rows = {n.decode() if isinstance(n, bytes) else str(n): row for row, n in enumerate(ids[()].tolist())}
            else:
                rows = msgspec.convert(_as_fields(load_pickle(index_file(path).read_bytes())), dict[str, int])
            for name, row in sorted(rows.items(), key=lambda item: item[1]):
                yield Entry(name, f"{path}, image {name},", partial(fields, row), 1 / len(rows))
    except FileNotFoundError:
        raise InputError(f"{path} does not name its images, and {index_file(path).name} is not beside it.") from None
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
