"""Finding and parsing a dataset's files, with messages that name the file and the place in it."""

import codecs
import csv
import io
import os
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from roicache.cache_schema.labels import clean_label
from roicache.runtime.errors import InputError

MAX_ANNOTATION_BYTES = 4 << 30
ANSWERS_MARK = ".roicache-answers"  # in a folder of our own drawings, which are not the user's photos
Record = TypeVar("Record")
Row = TypeVar("Row", bound=msgspec.Struct)
_SPLITS = {"testa": "testA", "testb": "testB", "validation": "val", "valid": "val", "training": "train"}
_SEPARATORS = ",;\t|"
_TITLE_LINES = 100  # that may stand above a table's header


class MissingDataError(InputError):
    """The dataset is not where it was looked for."""


def clean_split(name: str) -> str:
    name = clean_label(name)
    if not name:
        raise InputError("A split has an empty name. Use train, val or test.")
    return _SPLITS.get(name, name)


def file_stamp(path: Path) -> str:
    """Changes when the file is edited. Empty if there is none."""
    return f"{(status := path.stat()).st_size}-{status.st_mtime_ns}" if os.path.isfile(path) else ""  # noqa: PTH113


def annotations_changed(notes: Mapping[str, object]) -> bool:
    """Whether a set with these notes would now be read from other bytes. Data that is gone has not changed."""
    recorded = msgspec.convert(notes.get("annotation_files", {}), dict[str, str])
    stamps = {path: file_stamp(Path(path)) for path in recorded}
    return any(stamps.values()) and stamps != recorded


class DataFolder:
    """A dataset's folder. It notes which files were looked for, so that an edited or added one is noticed later."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.stamps: dict[str, str] = {}

    def note(self, path: Path) -> Path:
        self.stamps[str(path)] = file_stamp(path)
        return path

    def optional(self, name: str, folders: Sequence[str] = ("",)) -> Path | None:
        """The first of `folders` that holds `name`, in any letter case."""
        for folder in filter(Path.is_dir, (self.root / folder for folder in folders)):
            if self.note(folder / name).is_file():
                return folder / name
            if match := next((entry.name for entry in os.scandir(folder) if entry.name.lower() == name.lower()), None):
                return self.note(folder / match)
        return None

    def find(self, name: str, folders: Sequence[str] = ("",)) -> Path:
        if path := self.optional(name, folders):
            return path
        raise MissingDataError(
            f"{self.root / folders[0] / name} is missing. Is {self.root} the dataset's folder (DATA)?"
        )


def _read(path: Path) -> memoryview:
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_ANNOTATION_BYTES >> 30} GiB for an annotation file.")
    data = path.read_bytes()
    return memoryview(data)[len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8) :]  # a view: VG's file is 709 MB


def read_text(path: Path) -> str:
    try:
        return str(_read(path), "utf-8")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}, is not UTF-8. Save it as UTF-8 (in Excel: CSV UTF-8).") from None


def parse_json(data: bytes | memoryview | msgspec.Raw, schema: type[Record], where: object) -> Record:
    try:
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where} is malformed: {error}.") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{where} is not valid JSON in UTF-8: {error}.{_text_at(data, str(error))}") from None


def _text_at(data: bytes | memoryview | msgspec.Raw, error: str) -> str:
    """msgspec gives only a byte's number, and the cause is often plain to see there: NaN, or a comment."""
    if not (place := re.search(r"\(byte (\d+)\)", error)):
        return ""
    start = max(int(place[1]) - 40, 0)
    return f" There it reads: {' '.join(str(memoryview(data)[start : start + 60], 'utf-8', 'replace').split())}"


def read_json(path: Path, schema: type[Record]) -> Record:
    return parse_json(_read(path), schema, path)


def read_rows(path: Path, schema: type[Row]) -> list[tuple[str, Row]]:
    """Each row of a JSON list, of JSON Lines or of a spreadsheet's table, with its place for messages."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return list(_table_rows(path, schema))
    data = _read(path)
    if re.match(rb"\s*\[", data):
        entries = enumerate(parse_json(data, list[msgspec.Raw], path), 1)
        return [(where := f"{path}, entry {number}", parse_json(entry, schema, where)) for number, entry in entries]
    lines = ((number, line) for number, line in enumerate(bytes(data).splitlines(), 1) if line.strip())
    return [(where := f"{path}, line {number}", parse_json(line, schema, where)) for number, line in lines]


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[ -]", "_", clean_label(cell)) for cell in cells]


def _table_rows(path: Path, schema: type[Row]) -> Iterator[tuple[str, Row]]:
    fields = {field.encode_name: field.required for field in msgspec.structs.fields(schema)}
    lines = io.StringIO(read_text(path), newline="").readlines()
    start, separator, names = _find_header(path, lines, fields)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", start + reader.line_num + 1
            cells = [cell.strip() for cell in cells]
            if not any(cells) or _column_names(cells) == names:
                continue
            if any(cells[len(names) :]):
                raise InputError(f"{where} has more cells than the header. Put quotes around text with {separator!r}.")
            given = {name: cell for name, cell in zip(names, cells) if cell}
            row = {name: given.get(name) for name, is_required in fields.items() if is_required or name in given}
            try:
                yield where, msgspec.convert(row, schema, strict=False)
            except msgspec.ValidationError as error:
                raise InputError(f"{where} is malformed: {error}. It reads: {separator.join(cells)[:80]}") from None
    except csv.Error as error:
        raise InputError(f"{path}, line {line}, is malformed: {error}. Is a quote left open?") from None


def _find_header(path: Path, lines: list[str], fields: dict[str, bool]) -> tuple[int, str, list[str]]:
    """The first line that names the required columns gives the separator too. Returns the line after it."""
    required = {name for name, is_required in fields.items() if is_required}
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        for separator in _SEPARATORS:
            names = _column_names(next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
            if required <= set(names) and fields.keys() & set(names):
                if twice := [name for name in fields if names.count(name) > 1]:
                    raise InputError(f"{path}, line {number}: two columns are called {twice[0]}.")
                return number, separator, names
    wanted = ", ".join(name for name in fields if name in required or not required)
    raise InputError(f"{path} has no header line with the columns {wanted}.")


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only plain data is loaded")


def read_pickle(path: Path, schema: type[Record]) -> Record:
    """Lists, dicts, strings and numbers, from Python 2 or 3. Never runs code."""
    try:
        with path.open("rb") as file:
            data = _PlainDataUnpickler(file, encoding="utf-8", errors="replace").load()
        return msgspec.convert(data, schema, strict=False)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path} cannot be read: {error}.") from None


def is_picture(name: str) -> bool:
    return name.lower().endswith((".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff"))


def list_pictures(root: Path) -> list[str]:
    """Sorted paths under `root`, without hidden ones. A linked folder is followed, once."""
    pictures: list[str] = []
    seen = {root.resolve(), *root.resolve().parents}
    for folder, children, names in os.walk(root, followlinks=True):
        if ANSWERS_MARK in names and Path(folder) != root:
            children.clear()
            continue
        shown = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        children.clear()
        for child in (Path(folder, name) for name in shown):
            target = child.resolve()
            if not child.is_symlink() or not (target in seen or target.is_relative_to(root.resolve())):
                seen.add(target)
                children.append(child.name)
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        pictures += [prefix + name for name in names if is_picture(name) and not name.startswith(".")]
    return sorted(pictures)
