"""Box geometry. A box is float32 x1, y1, x2, y2 in the original image's pixels, with x2 - x1 its width."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

BoxLayout = Literal["xyxy", "xywh", "cxcywh", "vrd"]


def to_xyxy(values: ArrayLike, layout: BoxLayout, degrees: ArrayLike | None = None) -> np.ndarray:
    """[N, 4] boxes in a dataset's layout -> [N, 4] in ours. `vrd` is ymin, ymax, xmin, xmax, ends included.

    A box lies between its corners, whichever comes first. One that is turned by [N] `degrees` about its centre
    becomes its upright hull.
    """
    a, b, c, d = np.asarray(values, np.float64).reshape(-1, 4).T
    with np.errstate(over="ignore", invalid="ignore"):  # an absurd value becomes inf, which the set's own check names
        match layout:
            case "xyxy":
                corners = (a, b, c, d)
            case "xywh":
                corners = (a, b, a + c, b + d)
            case "cxcywh":
                corners = (a - c / 2, b - d / 2, a + c / 2, b + d / 2)
            case "vrd":
                corners = (c, a, d, b)
        first, second = np.stack(corners[:2], axis=1), np.stack(corners[2:], axis=1)
        start, end = np.minimum(first, second), np.maximum(first, second) + (layout == "vrd")
        if degrees is not None:
            angle, size = np.radians(degrees)[:, None], end - start
            growth = (size * (np.abs(np.cos(angle)) - 1) + size[:, ::-1] * np.abs(np.sin(angle))).round(6) / 2
            start, end = start - growth, end + growth
        return np.concatenate([start, end], axis=1).astype(np.float32)


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[..., :2], sizes(boxes)], axis=-1)


def sizes(boxes: np.ndarray) -> np.ndarray:
    """[..., 4] -> [..., 2] width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def areas(boxes: np.ndarray) -> np.ndarray:
    return sizes(boxes).clip(min=0).prod(axis=-1)


def clip(boxes: np.ndarray, image_size: ArrayLike) -> np.ndarray:
    """Move [..., 4] boxes inside images of [..., 2] width and height. An empty box gets one pixel."""
    limit = np.asarray(image_size, np.float32)
    start = np.clip(boxes[..., :2], 0, limit - 1)
    end = np.clip(boxes[..., 2:], start + 1, limit)
    # Adding zero turns -0.0 into 0.0: regions are looked up by their boxes' bytes.
    return np.concatenate([start, end], axis=-1).astype(np.float32) + np.float32(0)


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Shared area of [..., 4] boxes that broadcast against each other."""
    return (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(axis=-1)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union of [..., 4] boxes that broadcast; `iou(a[:, None], b)` gives all pairs."""
    shared = intersection(a, b)
    return shared / np.maximum(areas(a) + areas(b) - shared, 1e-9)


def enclosing(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.concatenate([np.minimum(a[..., :2], b[..., :2]), np.maximum(a[..., 2:], b[..., 2:])], axis=-1)
