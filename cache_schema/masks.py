"""Masks as the cache stores them: COCO polygons or RLE, as JSON text."""

import json
from typing import TypedDict

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from roicache.runtime.errors import InputError

_MAX_PIXELS = 100_000_000
_POLYGON_NUMBERS = 6  # three corners


class Rle(TypedDict):
    """As pycocotools takes it."""

    size: list[int]
    counts: str | bytes


class _Runs(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


Polygons = list[list[float]]
_STANDARD = msgspec.json.Decoder(Polygons | _Runs | None)
_ANY_NESTING = msgspec.json.Decoder(list[float | list[float | list[float]] | _Runs] | _Runs, strict=False)


def clean_mask(text: str | bytes) -> str:
    """A file's mask as it is stored, or "" if it has none. Raises for one that cannot be drawn."""
    text = msgspec.json.format(text.encode() if isinstance(text, str) else text, indent=-1).decode()
    if text in ("null", "[]", "[[]]", "{}", '""'):
        return ""
    mask, is_standard = _parse(text)
    return text if is_standard else msgspec.json.encode(mask).decode()


def _parse(text: str) -> tuple[Polygons | _Runs, bool]:
    """The mask, and whether it was written in COCO's own nesting."""
    try:
        mask, is_standard = _STANDARD.decode(text) or [], True
    except msgspec.DecodeError:
        mask, is_standard = _renest(text), False
    if isinstance(mask, _Runs):
        _check_runs(mask)
    elif len(mask) >= 3 and all(len(points) == 2 for points in mask):  # one polygon, as x, y pairs
        return [[value for point in mask for value in point]], False
    elif any(len(points) % 2 for points in mask):
        raise InputError("A mask's polygon has an odd count of numbers.")
    return mask, is_standard


def _renest(text: str) -> Polygons | _Runs:
    try:
        parts = _ANY_NESTING.decode(text)
        if isinstance(parts, _Runs):
            return parts
        if len(parts) == 1 and isinstance(parts[0], _Runs):
            return parts[0]
        polygons = [parts] if isinstance(parts[0], float) else parts
        return [np.array(points, float).ravel().tolist() for points in polygons]
    except (msgspec.DecodeError, ValueError, TypeError):
        raise InputError(f"A mask is neither COCO polygons nor RLE: {text[:80]}") from None


def _check_runs(mask: _Runs) -> None:
    """pycocotools trusts the runs, and never returns from comparing masks of different lengths."""
    height, width = mask.size
    if min(mask.size) <= 0 or height * width > _MAX_PIXELS:
        raise InputError(
            f"A mask of {height} x {width} is neither COCO polygons nor RLE of 1 to {_MAX_PIXELS:,} pixels."
        )
    runs = _unpack_runs(mask.counts) if isinstance(mask.counts, str) else mask.counts
    if min(runs, default=0) < 0:
        raise InputError("A mask's RLE counts are damaged: one is negative.")
    if sum(runs) != height * width:
        raise InputError(f"A mask's RLE counts sum to {sum(runs):,}, not to its {height} x {width} pixels.")


def _unpack_runs(text: str | bytes) -> list[int]:
    """Five bits a character, low ones first, and a sixth that says more follow. Later runs are differences."""
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise InputError("A mask's RLE counts are not in COCO's encoding.")
    ends = np.flatnonzero(codes & 32 == 0) + 1
    lengths = np.diff(ends, prepend=0)
    shifts = 5 * (np.arange(len(codes)) - (ends - lengths).repeat(lengths))
    runs = np.add.reduceat((codes & 31) << shifts, ends - lengths) - ((codes[ends - 1] >> 4 & 1) << 5 * lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs.tolist()


def encode_mask(pixels: np.ndarray) -> str:
    """[H, W] booleans -> RLE."""
    rle = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    return json.dumps({"size": rle["size"], "counts": rle["counts"].decode()})


def _compressed(mask: _Runs) -> Rle:
    if isinstance(mask.counts, str):
        return Rle(size=list(mask.size), counts=mask.counts)
    return coco_mask.frPyObjects({"size": list(mask.size), "counts": mask.counts}, *mask.size)


def to_rle(mask: str, image_size: np.ndarray) -> Rle:
    """A stored mask as pycocotools' compressed RLE at the image's (width, height). No mask is an empty one."""
    width, height = map(int, image_size)
    value, _ = _parse(mask or "[]")
    if isinstance(value, list):
        # pycocotools walks every pixel of an outline, however far outside the image it goes.
        reach = 2 * max(width, height)
        if polygons := [np.clip(points, -reach, reach).tolist() for points in value if len(points) >= _POLYGON_NUMBERS]:
            return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
        value = _Runs((height, width), [height * width])
    rle = _compressed(value)
    if value.size == (height, width):
        return rle
    rows, columns = (np.arange(new) * old // new for new, old in zip((height, width), value.size))
    return coco_mask.encode(np.asfortranarray(_pixels(rle)[rows][:, columns], np.uint8))


def mask_box(mask: str) -> tuple[float, float, float, float]:
    """x1, y1, x2, y2 around a stored mask."""
    value, _ = _parse(mask)
    if isinstance(value, _Runs):
        x, y, width, height = coco_mask.toBbox(_compressed(value)).tolist()
        return x, y, x + width, y + height
    xs, ys = ([number for points in value for number in points[axis::2]] or [0.0] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def decode_mask(mask: str, image_size: np.ndarray) -> np.ndarray:
    """[H, W] booleans."""
    return _pixels(to_rle(mask, image_size))


def _pixels(rle: Rle) -> np.ndarray:
    """pycocotools' own `decode` warns under NumPy 2."""
    runs = _unpack_runs(rle["counts"])
    return (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(rle["size"], order="F")


def overlap(a: str, b: str, image_size: np.ndarray) -> tuple[int, int]:
    """Pixels in the intersection and in the union of two masks."""
    pair = [to_rle(a, image_size), to_rle(b, image_size)]
    shared, either = (int(coco_mask.area(coco_mask.merge(pair, intersect=flag))) for flag in (True, False))
    return shared, either
