"""The report's pictures: a small copy of a photo, and what the page draws over it."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from numpy.typing import ArrayLike
from PIL import Image

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.masks import decode_mask
from roicache.cache_schema.pixels import UnreadableImageError, load_pixels
from roicache.cache_schema.reader import Cache

_THUMBNAIL, _CLOSE_UP = 400, 160
_TINY = 0.06  # of the picture's longer side
_MAX_ASPECT = 4
_MASK_TINT = np.array([232, 89, 12, 120], np.uint8)

Marked = tuple[str, Sequence[float] | np.ndarray | None]  # a style of the page's, and x1, y1, x2, y2


def data_url(image: Image.Image, kind: str) -> str:
    image.save(buffer := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _small(pixels: np.ndarray, side: int, kind: str) -> str:
    size = np.array(pixels.shape[1::-1])
    width, height = (size * min(side / size.max(), 1)).round().clip(min=size.clip(max=side // _MAX_ASPECT)).astype(int)
    return data_url(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR), kind)


def heat(values: ArrayLike) -> str:
    cells = np.asarray(values, float)
    return data_url(Image.fromarray(colormaps["inferno"](cells / max(cells.max(), 1e-12), bytes=True)), "png")


@dataclass
class Picture:
    """Drawn by the page in the image's own pixels. Without the photo, the boxes stand on a blank ground."""

    view: list[float]  # the part of the image that is shown
    photo: str | None
    boxes: list[tuple[str, list[float]]]
    overlays: list[tuple[str, list[float]]] = field(default_factory=list)  # data URL, corners
    close_ups: list["Picture"] = field(default_factory=list)  # of boxes too small to see
    caption: str = ""

    @property
    def aspect(self) -> float:
        """A sliver of an image is stretched until it shows."""
        x1, y1, x2, y2 = self.view
        return float(np.clip((x2 - x1) / (y2 - y1), 1 / _MAX_ASPECT, _MAX_ASPECT))


def _surroundings(box: list[float], size: np.ndarray) -> list[float]:
    """Whole pixels around a tiny box, inside the image."""
    corners = np.reshape(box, (2, 2))
    reach = np.minimum(max(2 * np.ptp(corners, axis=0).max(), 8), size / 2)
    centre = corners.mean(axis=0).clip(reach, size - reach)
    return [*np.floor(centre - reach).tolist(), *np.ceil(centre + reach).tolist()]


class Album:
    """Finds a cache's photos. Any of the cache, a set and a photo may be absent."""

    def __init__(self, cache: Cache | None, root: str | None) -> None:
        self.cache, self.root = cache, root
        self._sets: dict[str, AnnotationSet | None] = {}

    def annotations(self, name: str) -> AnnotationSet | None:
        if name not in self._sets:
            is_held = self.cache is not None and name in self.cache.sets
            self._sets[name] = self.cache.annotations(name) if self.cache is not None and is_held else None
        return self._sets[name]

    def _photo(self, name: str, image_id: str) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The image's width and height, and its pixels."""
        dataset = self.annotations(name)
        if not dataset or (row := dataset.image_rows.get(image_id)) is None or not dataset.images.key[row]:
            return None, None
        size, path = dataset.images.size[row].clip(min=1), Path(self.root or dataset.root, dataset.images.file[row])
        try:
            # The key makes sure that only this very image, and no other file, can end up in the page.
            return size, load_pixels(path, dataset.images.key[row])
        except UnreadableImageError:
            return size, None

    def picture(self, name: str, image_id: str, marked: Iterable[Marked], caption: str = "", zoom: int = 0) -> Picture:
        """Of the first `zoom` boxes, the tiny ones get a frame around them and a close-up."""
        boxes = [(style, [float(value) for value in box]) for style, box in marked if box is not None]
        size, pixels = self._photo(name, image_id)
        size = np.ceil(np.max([box[2:] for _, box in boxes] + [[1, 1]], axis=0)) if size is None else size
        photo = None if pixels is None else _small(pixels, _THUMBNAIL, "jpeg")
        picture = Picture([0, 0, *size.tolist()], photo, list(boxes), caption=caption)
        for style, box in boxes[:zoom]:
            if max(box[2] - box[0], box[3] - box[1]) < _TINY * size.max():
                if (view := _surroundings(box, size)) in (each.view for each in picture.close_ups):
                    continue
                x1, y1, x2, y2 = map(int, view)
                crop = None if pixels is None else _small(pixels[y1:y2, x1:x2], _CLOSE_UP, "jpeg")
                picture.close_ups.append(Picture(view, crop, boxes))
                picture.boxes.append((f"{style} frame", (box + _TINY / 2 * np.tile(size, 2) * (-1, -1, 1, 1)).tolist()))
        return picture


def add_mask(picture: Picture, mask: str) -> None:
    if mask:
        inside = decode_mask(mask, np.array(picture.view[2:], int))
        picture.overlays.append((_small(inside[..., None] * _MASK_TINT, _THUMBNAIL, "png"), picture.view))


def cache_pictures(cache: Cache, root: str | None) -> list[Picture]:
    album, pictures = Album(cache, root), []
    for dataset in filter(None, map(album.annotations, cache.sets)):
        for image_id in dataset.images.id[:: max(len(dataset.images) // 4, 1)][:4]:
            boxes = [("other", box) for box in dataset.objects_of(image_id).box[:50]]
            pictures.append(album.picture(dataset.name, image_id, boxes, f"{dataset.name} {image_id}"))
    return pictures
