"""Answers to referring expressions that another program predicted. docs/grounding.md has the layout."""

import itertools
import math
from pathlib import Path

import msgspec
import numpy as np

from roicache.cache_schema import boxes, masks
from roicache.cache_schema.annotations import AnnotationSet, Objects
from roicache.runtime.errors import InputError

from .coco import Box
from .files import read_rows
from .scanning import require_pixel_units

_LAYOUTS: dict[boxes.BoxLayout, str] = {"xyxy": "x1, y1, x2, y2", "xywh": "x, y, width, height"}
_MAX_COORDINATE = 1e9
_ENOUGH = 20  # boxes, to overrule the stated layout


class _Row(msgspec.Struct, gc=False):
    sentence_id: int | None = None
    sent_id: int | None = None
    box: Box | None = None
    bbox: Box | None = None
    x1: float | None = None
    y1: float | None = None
    x2: float | None = None
    y2: float | None = None
    mask: object = None
    segmentation: object = None
    score: float | None = None


def read_groundings(
    path: Path, dataset: AnnotationSet, layout: boxes.BoxLayout | None = None
) -> tuple[Objects, np.ndarray]:
    """The predicted objects, and for each of the set's expressions its row of them, or -1."""
    numbers: dict[int | None, list[int]] = {}
    for number, sentence_id in enumerate(dataset.expressions.id.tolist()):
        numbers.setdefault(sentence_id, []).append(number)
    best: dict[int, tuple[str, _Row]] = {}
    for where, row in read_rows(path, _Row):
        sentence_id = row.sent_id if row.sentence_id is None else row.sentence_id
        if sentence_id is None:
            raise InputError(f"{where} has no `sentence_id`.")
        if len(found := numbers.get(sentence_id, [])) != 1:
            raise InputError(f"{where}: {len(found) or 'no'} sentences of {dataset.name} have the id {sentence_id}.")
        if row.score is not None and not math.isfinite(row.score):
            raise InputError(f"{where} has a score that is not a finite number.")
        first, other = best.setdefault(found[0], (where, row))
        if other != row and (row.score is None or other.score is None):
            raise InputError(
                f"{where} answers the same sentence as {first}. Give one row each, or a `score` to pick by."
            )
        if (row.score or 0) > (other.score or 0):
            best[found[0]] = where, row
    answers = {number: answer for number, entry in best.items() if (answer := _answer(*entry, layout))}
    if not answers:
        raise InputError(f"{path} holds no predictions. A row needs a `box` [x1, y1, x2, y2] or a `mask`.")
    targets = dataset.objects.take(dataset.expressions.object[list(answers)])
    box, mask, stated = zip(*answers.values())
    objects = Objects(image=targets.image, box=box, mask=mask)
    if layout is None:
        _require_layout(path, objects.box, np.array(stated), targets.box)
    if (is_sized := (size := dataset.images.size[targets.image]).all(axis=1) & objects.box.any(axis=1)).any():
        require_pixel_units(objects.box[is_sized], size[is_sized], path)
    rows = np.full(len(dataset.expressions), -1)
    rows[list(answers)] = np.arange(len(answers))
    return objects, rows


def _answer(where: str, row: _Row, layout: boxes.BoxLayout | None) -> tuple[tuple[float, ...], str, str] | None:
    """The corners, the mask, and the layout that the box was read in. A mask alone gives its box too."""
    given = row.segmentation if row.mask is None else row.mask
    try:
        mask = masks.clean_mask(given if isinstance(given, str) and given else msgspec.json.encode(given))
    except (InputError, msgspec.DecodeError) as error:
        raise InputError(f"{where}: {error}") from None
    columns = tuple(value for value in (row.x1, row.y1, row.x2, row.y2) if value is not None)
    if 0 < len(columns) < 4:
        raise InputError(f"{where} has only {len(columns)} of x1, y1, x2 and y2.")
    if not (values := row.box or row.bbox or columns):
        return (masks.mask_box(mask), mask, "") if mask else None
    if not all(abs(value) < _MAX_COORDINATE for value in values):
        raise InputError(f"{where} has a box that is not a finite number of pixels.")
    layout = layout or ("xywh" if row.bbox and not row.box else "xyxy")
    x, y, a, b = values
    return (x, y, x + a, y + b) if layout == "xywh" else (x, y, a, b), mask, layout


def _require_layout(path: Path, box: np.ndarray, stated: np.ndarray, target: np.ndarray) -> None:
    """Read the wrong way, boxes would be misses without a word."""
    for layout, other in itertools.permutations(_LAYOUTS):
        read, wanted = box[stated == layout], target[stated == layout]
        otherwise = boxes.to_xyxy(read if layout == "xyxy" else boxes.to_xywh(read), other)
        fits, would_fit = ((boxes.iou(each, wanted) >= 0.5).sum() for each in (read, otherwise))
        is_reversed = 5 * (boxes.sizes(read) < 0).any(axis=1).sum() > len(read)
        if is_reversed or (len(read) >= _ENOUGH and would_fit > max(1.5 * fits, len(read) / 4)):
            raise InputError(
                f"The boxes of {path} look like {_LAYOUTS[other]}, not {_LAYOUTS[layout]}. Say which with --box-format."
            )
