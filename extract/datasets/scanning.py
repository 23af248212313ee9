"""Giving a dataset's images their keys and frames, and fitting its boxes into them."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from roicache.cache_schema import boxes, pixels
from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet, Images
from roicache.runtime.errors import InputError
from roicache.runtime.threads import prefetch, usable_cores

from .fetch import require_fetched

MAX_BOXES = 5_000
_OVERRUN = 1.1  # annotators' boxes often pass the edge a little
_SCAN_BLOCK = 128
_STAMP_VERSION = "2"  # so that a file is looked at again when the rules for its key have changed
_SCALES = ((100, "percent"), (1000, "thousandths"))
Size = tuple[int, ...]  # width, height


@dataclass(frozen=True, slots=True)
class ImageFile:
    key: str  # as stored, not turned
    size: Size
    orientation: int  # EXIF; 1 is upright
    stamp: str


class _Frame(NamedTuple):
    key: str
    size: Size
    stamp: str = ""
    error: str = ""


def _orientation(image: Image.Image) -> int:
    # Asking a PNG for EXIF that it lacks would decode all of it.
    value = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
    return value if value in range(2, 9) else 1


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{_STAMP_VERSION}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


class Scanner:
    """Identifies images by content. A file that the cache knows, with unchanged size and times, is not read.

    Where no pixels are needed, an image without a file is identified by what the annotations say of it.
    """

    def __init__(self, needs_pixels: bool = True) -> None:
        self._needs_pixels = needs_pixels
        self._known: dict[tuple[str, str], ImageFile] = {}
        self._annotated: dict[tuple[str, str], _Frame] = {}  # by set and image id, for the set's detections

    def remember(self, root: str, images: Images) -> None:
        for file, key, size, stamp in zip(images.file, images.key, images.size.tolist(), images.stamp):
            if key and stamp:
                self._known[root, file] = ImageFile(key, tuple(size), 1, stamp)

    def _inspect(self, root: str, file: str) -> ImageFile | str:
        path, known = Path(root, file), self._known.get((root, file))
        try:
            stamp = _stamp(path)
            if not known or known.stamp != stamp:
                with pixels.opened(path) as (data, image):
                    key = pixels.content_key(data) + pixels.DEEP * pixels.is_deep(image)
                    known = ImageFile(key, image.size, _orientation(image), stamp)
        except OSError as error:
            return f"{path.name}: {error.strerror}"
        except pixels.UnreadableImageError as error:
            return str(error)
        self._known[root, file] = known
        return known

    def _inspect_all(self, dataset: AnnotationSet) -> list[ImageFile | str]:
        def inspect(start: int) -> list[ImageFile | str]:
            block = slice(start, start + _SCAN_BLOCK)
            pairs = zip(dataset.images.file[block], dataset.images.error[block])
            return [error or self._inspect(dataset.root, file) for file, error in pairs]

        threads = min(2 * usable_cores(), 16)
        with warnings.catch_warnings(action="ignore"):  # Pillow's, about odd metadata
            blocks = list(prefetch(inspect, range(0, len(dataset.images), _SCAN_BLOCK), threads, threads))
        return [file for block in blocks for file in block]

    def scan(self, dataset: AnnotationSet) -> AnnotationSet:
        """Give each image its key and true size, or an error, and clip the boxes to that size."""
        images, objects = dataset.images, dataset.objects
        counts = np.bincount(objects.image, minlength=len(images))
        if counts.max(initial=0) > MAX_BOXES:
            raise InputError(
                f"Image {images.id[counts.argmax()]} has {counts.max():,} boxes; the limit is {MAX_BOXES:,}."
            )
        if self._needs_pixels and (missing := images.error != "").any():
            require_fetched(dataset.name, Path(dataset.root), missing.mean())
        reach = np.zeros((len(images), 2), np.float32)
        np.maximum.at(reach, objects.image, objects.box[:, 2:])
        owner, frames = dataset.name.removesuffix(DETECTIONS_SUFFIX), []
        for row, (file, stated) in enumerate(zip(self._inspect_all(dataset), map(tuple, images.size.tolist()))):
            frame = self._annotated.get((owner, images.id[row])) if owner != dataset.name else None
            frame = frame or _frame(file, stated, reach[row].tolist())
            if frame.error and not self._needs_pixels:
                size = stated if min(stated) > 0 else tuple(np.ceil(reach[row]).clip(1, 1 << 24).astype(int).tolist())
                name = f"{images.id[row]} {images.file[row]} {size}"
                frame = _Frame(pixels.content_key(name.encode()) + pixels.NO_FILE, size)
            if owner == dataset.name and counts[row]:
                self._annotated[owner, images.id[row]] = frame
            frames.append(frame)
        scanned = images.replace(**dict(zip(_Frame._fields, zip(*frames))))
        is_wrong = (scanned.key != "") & images.size.all(axis=1) & (images.size != scanned.size).any(axis=1)
        notes = {
            **dataset.notes,
            "wrong_stated_sizes": int(is_wrong.sum()) + dataset.notes.get("wrong_stated_sizes", 0),
        }
        return _with_clipped_boxes(dataset.replace(images=scanned, notes=notes))


def _frame(file: ImageFile | str, stated: Size, reach: list[float]) -> _Frame:
    """The frame of an image whose boxes extend to `reach`: as stored, or as its EXIF tag turns it."""
    if isinstance(file, str):
        return _Frame("", stated, error=file)
    frames = [_Frame(file.key, file.size, file.stamp)]
    if file.orientation != 1:  # no stamp: edited boxes may choose the other frame
        upright = _Frame(file.key + pixels.UPRIGHT, file.size[::-1] if file.orientation > 4 else file.size)
        frames = [upright, _Frame(file.key, file.size)]

    def merits(frame: _Frame) -> tuple[bool, bool]:
        return all(end <= side * _OVERRUN + 2 for end, side in zip(reach, frame.size)), frame.size == stated

    best = max(frames, key=merits)
    if any(merits(best)) or not all(stated):  # with no stated size there is nothing to contradict: a box is clipped
        return best
    sizes = (f"{width}x{height}" for width, height in (file.size, stated))
    return _Frame("", stated, error="the file is {} but is annotated as {}, and its boxes do not fit".format(*sizes))


def _with_clipped_boxes(dataset: AnnotationSet) -> AnnotationSet:
    objects, box = dataset.objects, dataset.objects.box.copy()
    rows = np.flatnonzero((dataset.images.key != "")[objects.image])
    size = dataset.images.size[objects.image[rows]]
    files = [
        path for path, stamp in dataset.notes.get("annotation_files", {}).items() if stamp and path.endswith(".json")
    ]
    where = " and ".join(files) or dataset.notes.get("detections_file") or dataset.name
    require_pixel_units(box[rows], size, where, dataset.images.id[objects.image[rows]])
    empty = rows[_area_inside(box[rows], size) == 0]
    box[rows] = boxes.clip(box[rows], size)
    notes = dataset.notes
    if len(empty):
        remark = (
            f"{len(empty):,} of {len(box):,} boxes of {dataset.name} are empty or lie outside their image, and were "
            f"clipped to one pixel across. The first is on image {dataset.images.id[objects.image[empty[0]]]}."
        )
        notes = {**notes, "remarks": [*notes.get("remarks", ()), remark]}
    return dataset.replace(objects=objects.replace(box=box), notes=notes)


def _area_inside(box: np.ndarray, size: np.ndarray) -> np.ndarray:
    return boxes.intersection(box.astype(float), np.concatenate([np.zeros_like(size), size], axis=1))


def require_pixel_units(box: np.ndarray, size: np.ndarray, where: object, image_ids: np.ndarray | None = None) -> None:
    """Refuse [N, 4] boxes that cannot be in the pixels of their [N, 2] images, and say what they look like."""
    box, extent = box.astype(float), boxes.sizes(box)
    is_tiny = (extent.max(axis=1) < 1) | (
        (extent.max(axis=1) <= 1) & (box[:, :2].max(axis=1) < 1) & (size.max(axis=1) > 1)
    )
    is_outside = 3 * _area_inside(box, size) < boxes.areas(box)
    overruns = (box[:, 2:] > size * _OVERRUN + 2).any(axis=1)
    # x1, y1, x2, y2 that was read as x, y, width, height: every `width` is then a valid right edge.
    fits_as_corners = ((extent > box[:, :2]) & (extent <= size * 1.01 + 1)).all() and (box[:, :2] >= 0).all()
    if 2 * is_tiny.sum() > len(box):
        problem, example = "are under a pixel", is_tiny
        units = (
            "normalised, 0 to 1, as fractions of the image's size"
            if box[is_tiny].max() <= 2
            else "points, or another unit of length"
        )
    elif fits_as_corners and 4 * overruns.sum() > len(box):
        problem, example, units = "pass the edge of their image", overruns, "x1, y1, x2, y2, not x, y, width, height"
    elif 2 * is_outside.sum() > len(box):
        problem, example = "lie mostly outside their image", is_outside
        reach = np.maximum(box[:, :2], extent).max()
        relative = [f"{name} of the image's size, or " for scale, name in _SCALES if scale / 2 < reach <= scale]
        units = "".join(relative) + "pixels of a larger copy of the image"
    else:
        return
    shown = ", ".join(f"{value:g}" for value in boxes.to_xywh(box[example][0]))
    (width, height), image = size[example][0], "an image" if image_ids is None else f"image {image_ids[example][0]}"
    raise InputError(
        f"{example.sum():,} of {len(box):,} boxes of {where} {problem}, such as x, y, width, height = {shown} on "
        f"{image}, of {width} x {height}. They look like: {units}. Convert them to the image's own pixels."
    )
