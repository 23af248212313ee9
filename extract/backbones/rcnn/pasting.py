"""From a mask head's small output to a mask of the photo, without an array of the photo's size."""

import json

import numpy as np
from pycocotools import mask as coco_mask


def pasted(chances: np.ndarray, box: np.ndarray, size: tuple[int, int], threshold: float) -> str:
    """[m, m] chances within `box` -> RLE for a photo of this width and height, as MMDetection would paste them."""
    width, height = size
    left, top = np.maximum(np.floor(box[:2]) - 1, 0).astype(int)
    right, bottom = np.minimum(np.ceil(box[2:]) + 1, size).astype(int)
    window = _stretched(_stretched(chances, box[1], box[3], top, bottom).T, box[0], box[2], left, right)
    is_inside = np.zeros((len(window), window.shape[1] + 2), bool)  # column after column, as RLE counts
    np.greater_equal(window, threshold, out=is_inside[:, 1:-1])
    column, row = np.divmod(np.flatnonzero(is_inside[:, 1:] != is_inside[:, :-1]), window.shape[1] + 1)
    # A run that ends one column and starts the next is one run.
    edges, times = np.unique((column + left) * height + row + top, return_counts=True)
    counts = np.diff(edges[(times == 1) & (edges < width * height)], prepend=0, append=width * height)
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
    return json.dumps({"size": [height, width], "counts": rle["counts"].decode()})


def _stretched(values: np.ndarray, start: np.float32, end: np.float32, first: int, last: int) -> np.ndarray:
    """Pixel rows `first` to `last`, if the rows of `values` are spread from `start` to `end` with zeros around them."""
    centres = np.arange(first, last, dtype=np.float32) + np.float32(0.5)
    share = (centres - start) / (end - start) if end > start else np.full_like(centres, 0.5)
    position = (share * len(values) + np.float32(0.5)).clip(0, len(values) + 1)
    padded = np.zeros((len(values) + 3, values.shape[1]), np.float32)
    padded[1:-2] = values
    below = position.astype(np.int64)
    result = (padded[1:] - padded[:-1])[below]
    result *= (position % 1)[:, None]
    result += padded[below]
    return result
