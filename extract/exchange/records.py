"""One image of a feature dump, whatever tool wrote it."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# What the tools call each field.
_NAMES = {
    "features": ("features", "x", "image_features", "feat"),
    "boxes": ("bbox", "boxes", "image_bb"),
    "relative": ("norm_bb", "spatial_features"),
    "width": ("image_w", "image_width", "img_w"),
    "height": ("image_h", "image_height", "img_h"),
    "count": ("num_boxes", "num_bbox"),
    "classes": ("objects_id", "objects"),
    "scores": ("objects_conf", "conf"),
    "chances": ("cls_prob", "soft_labels"),
}


@dataclass(frozen=True, kw_only=True)
class ImageRecord:
    name: str
    size: tuple[int, int] | None  # width, height; None if the boxes are fractions of a size that is not given
    boxes: np.ndarray  # [N, 4] float32 x1, y1, x2, y2
    features: np.ndarray  # [N, C], or [N, H, W, C] when imported
    classes: np.ndarray | None = None  # [N]
    scores: np.ndarray | None = None  # [N]

    @property
    def relative_boxes(self) -> np.ndarray:
        """[N, 6] x1, y1, x2, y2, width and height, as fractions of the image's size."""
        corners = self.boxes / np.array((self.size or (1, 1)) * 2, np.float32)
        return np.concatenate([corners, corners[:, 2:] - corners[:, :2]], axis=1)


def record_of(name: str, given: Mapping[str, object]) -> ImageRecord:
    """Raises ValueError or TypeError for fields that do not make an image."""
    fields = {ours: given[n] for ours, names in _NAMES.items() for n in reversed(names) if given.get(n) is not None}
    if "features" not in fields or not {"boxes", "relative"} & fields.keys():
        raise ValueError(f"it needs features and boxes, but has: {', '.join(map(str, given)) or 'nothing'}")
    count = int(np.asarray(fields["count"]).item()) if "count" in fields else None
    relative = _rows(fields["relative"], count)[:, :4] if "relative" in fields else None
    boxes = _rows(fields["boxes"], count) if "boxes" in fields or relative is None else relative
    features = _rows(fields["features"], len(boxes))
    if boxes.shape != (len(features), 4) or features.ndim not in (2, 4) or (len(boxes) and not features.size):
        raise ValueError(f"its boxes have the shape {boxes.shape} and its features {features.shape}")
    if not np.isfinite(boxes).all():
        raise ValueError("a box is not a finite number")
    size = _size(fields, boxes, relative)
    if size and "boxes" not in fields:
        boxes = boxes * np.array(size * 2, np.float32)
    classes, scores = (np.asarray(fields[key]) if key in fields else None for key in ("classes", "scores"))
    if "chances" in fields and len(boxes) and (classes is None or scores is None):
        chances = _rows(fields["chances"], len(boxes))[:, 1:]  # the first class is the background
        classes = chances.argmax(axis=1) if classes is None else classes
        scores = chances.max(axis=1) if scores is None else scores
    return ImageRecord(
        name=name,
        size=size,
        boxes=boxes.astype(np.float32),
        features=features,
        classes=None if classes is None else classes.astype(np.int64).reshape(len(boxes)),
        scores=None if scores is None else scores.astype(np.float32).reshape(len(boxes)),
    )


def _rows(value: object, count: int | None) -> np.ndarray:
    """[count, ...] numbers, from an array, a flat one, or float32 in base64."""
    values = np.frombuffer(base64.b64decode(value), "<f4") if isinstance(value, str | bytes) else np.asarray(value)
    if values.dtype.kind not in "fiu":
        raise ValueError(f"it holds {values.dtype} where numbers belong")
    if values.ndim < 2 and not values.size:
        return values.reshape(0, 4)
    return values.reshape(count or 1, -1) if values.ndim < 2 else values


def _size(fields: Mapping[str, object], boxes: np.ndarray, relative: np.ndarray | None) -> tuple[int, int] | None:
    if "width" in fields and "height" in fields:
        size = np.array([np.ravel(np.asarray(fields[key], float))[0] for key in ("width", "height")])
    elif "boxes" not in fields:
        return None
    else:  # from the boxes and their fractions, else as far as the boxes reach
        size = np.ceil(boxes[:, 2:].max(axis=0, initial=1))
        if relative is not None and (reach := relative[:, 2:].max(axis=0, initial=0)).all():
            size = boxes[:, 2:].max(axis=0) / reach
    if not ((size >= 1) & (size < 2**31)).all():
        raise ValueError(f"its size is {size[0]:g} x {size[1]:g}")
    return round(size[0]), round(size[1])
