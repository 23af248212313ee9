"""Finding the image that a name means: among the files of a folder, or among the images of a set."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from roicache.cache_schema.annotations import Images
from roicache.runtime.errors import InputError

from .files import is_picture, list_pictures

Key = int | float | str | None
_NUMBERED = re.compile(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)")  # YOLO and COCO drop the zeros, and COCO its prefix


def _split(path: str) -> list[str]:
    """Label Studio puts a local file's path after `?d=`."""
    return [part for part in path.strip().replace("\\", "/").replace("?d=", "/").split("/") if part not in ("", ".")]


def _folded(path: str) -> tuple[str, ...]:
    return tuple(_split(unicodedata.normalize("NFKC", unquote(path)).lower())) or ("",)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_picture(name) else name


class PathIndex:
    """Paths, looked up by how they end. Letter case, the kind of slash and percent-encoding do not count."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = [_folded(path) for path in paths]
        self._named: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._by_folder: dict[tuple[str, ...], dict[str, list[int]]] = {}
        for row, path in enumerate(self.paths):
            self._named["name", path[-1]].append(row)
            self._named["stem", stem := _stem(path[-1])].append(row)
            if number := _NUMBERED.fullmatch(stem):
                self._named["number", number[1]].append(row)

    def with_stem(self, written: str) -> list[int]:
        return self._named.get(("stem", _stem(_folded(written)[-1])), [])

    def match(self, names: Iterable[str], by_stem: bool) -> dict[str, list[int]]:
        """For each name, the paths that share the longest ending with it.

        A name whose other folders disagree is from another machine, or else means another image. It keeps its path
        only if no other name fits that path as well.
        """
        found = {name: (path := _folded(name), *self._longest(path, by_stem)) for name in set(names)}
        claims: dict[int, dict[tuple[str, ...], int]] = defaultdict(dict)
        for path, rows, shared in found.values():
            if len(rows) == 1 and len(path) > 1:
                claims[rows[0]][path[:-1]] = shared

        def is_contested(path: tuple[str, ...], row: int, shared: int) -> bool:
            is_foreign = shared < len(path) - 1
            return is_foreign and any(depth >= shared for rival, depth in claims[row].items() if rival != path[:-1])

        return {
            name: [] if len(rows) == 1 and is_contested(path, rows[0], shared) else rows
            for name, (path, rows, shared) in found.items()
        }

    def _longest(self, path: tuple[str, ...], by_stem: bool) -> tuple[list[int], int]:
        """The rows, and how many folders they share with `path`."""
        name = path[-1]
        ways = [("name", name), ("stem", name), ("stem", _stem(name))] if by_stem else [("name", name)]
        if by_stem and (number := _NUMBERED.fullmatch(name)):
            ways = [("number", name)] if name == number[1] else [*ways, ("number", number[1])]
        if not (way := next((way for way in ways if way in self._named), None)):
            return [], 0
        rows, ending = self._named[way], tuple(way)
        for shared, folder in enumerate(reversed(path[:-1])):
            if ending not in self._by_folder:  # kept: a thousand videos may each have a 0001.jpg
                self._by_folder[ending] = defaultdict(list)
                for row in rows:
                    self._by_folder[ending]["".join(self.paths[row][-shared - 2 : -shared - 1])].append(row)
            if folder not in self._by_folder[ending]:
                return rows, shared
            rows, ending = self._by_folder[ending][folder], (*ending, folder)
        return rows, len(path) - 1


def locate_images(images: Images, root: Path, folders: Callable[[int], Sequence[str]]) -> Images:
    """Replace each written name by its file's path under `root`, or give the image an error.

    A name is looked for as written in `folders(row)`, then there with another extension (VRD lists a .gif as .jpg),
    then anywhere under `root` by how it ends. Only listed files are ever chosen, so nothing outside is read.
    """

    @functools.cache
    def listing(folder: str) -> frozenset[str]:
        return frozenset(os.listdir(root / folder) if os.path.isdir(root / folder) else ())  # noqa: PTH112, PTH208

    @functools.cache
    def places(expected: tuple[str, ...], parents: tuple[str, ...]) -> list[str]:
        candidates = ("/".join(filter(None, (folder, *parents))) for folder in expected)
        return [place and place + "/" for place in candidates if ".." not in parents and listing(place)]

    names = [_split(name) or [""] for name in images.file]
    expected = [places(tuple(folders(row)), tuple(name[:-1])) for row, name in enumerate(names)]
    files = [
        next((place + name[-1] for place in some if name[-1] in listing(place)), "")
        for name, some in zip(names, expected)
    ]
    errors = [""] * len(files)
    if lost := [row for row, file in enumerate(files) if not file]:
        spare = sorted(set(list_pictures(root)) - set(files))  # another image's file is never a stand-in
        index = PathIndex(spare)
        elsewhere = index.match(images.file[lost], by_stem=False)
        for row in lost:
            written = images.file[row]
            similar = index.with_stem(written) if expected[row] else []
            near = [spare[each] for each in similar if spare[each][: spare[each].rfind("/") + 1] in expected[row]]
            same = [file for file in near if _folded(file)[-1] == _folded(written)[-1]]
            fitting = same or near or [spare[each] for each in elsewhere[written][:4]]
            files[row], errors[row] = (fitting[0], "") if len(fitting) == 1 else _not_found(written, fitting)
    return images.replace(file=files, error=errors)


def _not_found(written: str, fitting: list[str]) -> tuple[str, str]:
    """The name to keep, which must not lead anywhere, and the error."""
    if fitting:
        return "", f"{written} could be any of {fitting}"
    parts = _split(written)
    if re.match(r"\s*([/\\]|\w+:)", written) or ".." in parts or "\0" in written:
        return "", f"{written!r} points outside the dataset's folder, and no file inside ends the same way"
    return "/".join(parts), f"{written} is missing"


def key_text(key: Key) -> str:
    """7, 7.0 and " 7" are one key."""
    return "" if key is None else str(int(key) if isinstance(key, float) and key.is_integer() else key).strip()


def find_images(
    images: Images, keys: Sequence[Key], where: object, file_names: Sequence[str | None] | None = None
) -> np.ndarray:
    """The row of `images` that each row of the file `where` means, or -1. A row's own file name wins over its key."""
    own_names = [(name or "").strip() for name in file_names or [None] * len(keys)]
    texts = ["" if name else key_text(key) for key, name in zip(keys, own_names)]
    ids = {image_id: row for row, image_id in enumerate(images.id)}
    is_named_by_id = all(i in (file, name := file.rpartition("/")[2], _stem(name)) for i, file in zip(ids, images.file))
    if is_named_by_id and ids.keys() >= set(texts):  # as in VG and VRD: then ids and names cannot disagree
        return np.array([ids[text] for text in texts], int)
    # An id that is not a number is a name too: a file's, or a number under its split's.
    names = [(file, row) for row, file in enumerate(images.file) if file]
    names += [(image_id, row) for image_id, row in ids.items() if not image_id.isdigit()]
    matched = PathIndex(name for name, _ in names).match(filter(None, [*texts, *own_names]), by_stem=True)
    by_name = {text: {names[entry][1] for entry in entries} for text, entries in matched.items()}
    by_name |= {text: {ids[text]} for text in by_name if is_picture(text) and text in ids}
    by_id = {text: {ids[text]} if text in ids else set() for text in set(texts) - {""}}
    # Ids and numbered files may be out of step. If just one of the two fits every key, the file uses that one.
    fits_ids, fits_names = all(by_id.values()), all(by_name[text] for text in by_id)
    by_key = {
        text: (rows if fits_ids or not fits_names else set()) | (by_name[text] if fits_names or not fits_ids else set())
        for text, rows in by_id.items()
    }
    found = np.full(len(texts), -1)
    for number, (text, name) in enumerate(zip(texts, own_names)):
        rows = by_name[name] if name else by_key.get(text, set())
        if len(rows) > 1:
            first, second = (f"{images.file[row]} (id {images.id[row]})" for row in sorted(rows)[:2])
            raise InputError(
                f"{where}, row {number + 1}: {name or text!r} fits two images, {first} and {second}. "
                "Name each row's image by its path, as `file_name`."
            )
        found[number] = next(iter(rows), -1)
    return found
