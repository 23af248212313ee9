"""Relationships that another program predicted. docs/protocols.md has the layouts."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import AnnotationSet, Images
from roicache.cache_schema.labels import clean_label
from roicache.runtime.errors import InputError, unknown_name

from .coco import Box
from .files import parse_json, read_json, read_rows
from .matching import Key, find_images
from .triplets import Triplet, TripletCollector

Label = int | str
_LAYOUTS: dict[boxes.BoxLayout, str] = {
    "xyxy": "x1, y1, x2, y2",
    "vrd": "ymin, ymax, xmin, xmax",
    "xywh": "x, y, width, height",
}
_BY_IMAGE = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*(?:"(?:[^"\\]|\\.)*"\s*:\s*(?:\[\s*[{\]]|null)|\})')
# How many boxes are looked at to tell their layout, and how many it takes to overrule the stated one.
_SAMPLE, _ENOUGH = 2000, 20


class _End(msgspec.Struct, gc=False):
    category: Label
    box: Box | None = None
    bbox: Box | None = None


class _Row(msgspec.Struct, gc=False):
    predicate: Label
    score: float
    subject: _End
    object: _End


class _Line(_Row, gc=False):
    image_id: Key = None
    file_name: str | None = None


def read_predictions(path: Path, dataset: AnnotationSet) -> tuple[AnnotationSet, np.ndarray]:
    """The predicted relationships, as a set with the dataset's images and labels, and each one's score.

    Its notes hold `mentioned`, the rows of the images that the file names, and `remarks`.
    """
    by_image = _rows_by_image(path, dataset)
    category = _numbering(dataset.categories, "category", path)
    predicate = _numbering(dataset.predicates, "predicate", path)
    ends = ((i, end) for i, rows in by_image.items() for row in rows()[:10] for end in (row.subject, row.object))
    sample = list(itertools.islice(ends, _SAMPLE))
    if not sample:
        raise InputError(f"{path} holds no predictions.")
    key = "bbox" if sample[0][1].box is None else "box"

    def box_of(end: _End) -> Box:
        if (box := end.bbox if key == "bbox" else end.box) is None:
            raise InputError(f'{path}: every subject and object needs a `{key}`, such as "box": [x1, y1, x2, y2].')
        return box

    labels, values = [end.category for _, end in sample], np.array([box_of(end) for _, end in sample])
    layout, remarks = _layout(path, dataset, [i for i, _ in sample], values, labels, "vrd" if key == "bbox" else "xyxy")

    def triplet(row: _Row) -> Triplet:
        subject, target = row.subject, row.object
        ends = (category(subject.category), *box_of(subject)), (category(target.category), *box_of(target))
        return ends[0], predicate(row.predicate), ends[1]

    collector, scores = TripletCollector(layout), []
    for image, image_id in enumerate(dataset.images.id):
        rows = by_image[image]() if image in by_image else []
        collector.add_image(image_id, "", "", map(triplet, rows))
        scores.append(np.array([row.score for row in rows]))
        if not np.isfinite(scores[-1]).all():
            raise InputError(f"{path} has a score for image {image_id} that is not a finite number.")
    predicted = collector.finish(path.name, dataset.categories, dataset.predicates)
    notes = {"mentioned": list(by_image), "remarks": remarks}
    return predicted.replace(images=dataset.images, notes=notes), np.concatenate(scores)


def _rows_by_image(path: Path, dataset: AnnotationSet) -> dict[int, Callable[[], Sequence[_Row]]]:
    """A file that is keyed by image is parsed an image at a time: VG's predictions are millions of rows."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{path} is a table, but predicted relationships are read from JSON or JSON Lines.")
    if path.suffix.lower() != ".jsonl" and _BY_IMAGE.match(_start(path)):
        entries = read_json(path, dict[str, msgspec.Raw])
        parts: dict[int, list[tuple[msgspec.Raw, str]]] = {}
        for name, image in zip(entries, _find(path, dataset.images, list(entries), None)):
            parts.setdefault(image, []).append((entries[name], f"{path}, image {name},"))
        return {image: functools.partial(_parse, found) for image, found in parts.items()}
    lines = [line for _, line in read_rows(path, _Line)]
    grouped: dict[int, list[_Row]] = {}
    keys, names = [line.image_id for line in lines], [line.file_name for line in lines]
    for line, image in zip(lines, _find(path, dataset.images, keys, names)):
        grouped.setdefault(image, []).append(line)
    return {image: rows.copy for image, rows in grouped.items()}


def _start(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    with path.open("rb") as file:
        return file.read(1 << 16)


def _parse(parts: Iterable[tuple[msgspec.Raw, str]]) -> list[_Row]:
    return [row for raw, where in parts for row in parse_json(raw, list[_Row] | None, where) or ()]  # type: ignore[arg-type]


def _find(path: Path, images: Images, keys: Sequence[Key], names: Sequence[str | None] | None) -> Iterator[int]:
    found = find_images(images, keys, path, names)
    for number in np.flatnonzero(found < 0)[:1]:
        if (name := (names and names[number]) or keys[number]) is None:
            raise InputError(f"{path}, row {number + 1}, names no image. Give it an `image_id` or a `file_name`.")
        raise InputError(f"{path} has predictions for {name!r}, which is not an image of the dataset.")
    return iter(found.tolist())


def _numbering(names: list[str], kind: str, path: Path) -> Callable[[Label], int]:
    numbers = {clean_label(name): number for number, name in reversed(list(enumerate(names)))}

    @functools.cache
    def number(label: Label) -> int:
        if (text := clean_label(str(label))) in numbers and isinstance(label, str):
            return numbers[text]
        if not re.fullmatch(r"-?[0-9]{1,18}", text):
            raise InputError(f"{path}: {unknown_name(kind, str(label), names)}")
        if not 0 <= int(text) < len(names):
            raise InputError(f"{path} has the {kind} {label}, but only 0 to {len(names) - 1} exist. Names work too.")
        return int(text)

    return number


def _layout(
    path: Path,
    dataset: AnnotationSet,
    image: list[int],
    values: np.ndarray,
    labels: list[Label],
    stated: boxes.BoxLayout,
) -> tuple[boxes.BoxLayout, list[str]]:
    """The layout of [N, 4] sampled boxes, with remarks. Read another way they would all be misses, without a word."""
    if not np.isfinite(values).all():
        raise InputError(f"{path} has a box that is not a finite number.")
    if values.max() <= 1.5 < dataset.objects.box.max():
        raise InputError(f"The boxes of {path} look normalised, 0 to 1. Convert them to the images' own pixels.")
    own = [dataset.objects_by_image[row] for row in image]
    end, annotated = np.arange(len(own)).repeat([len(rows) for rows in own]), np.concatenate(own)
    overlaps = {
        layout: boxes.iou(boxes.to_xyxy(values, layout)[end], dataset.objects.box[annotated]) for layout in _LAYOUTS
    }

    def share(fits: np.ndarray) -> float:
        return len(np.unique(end[fits])) / len(values)

    fit = {layout: share(overlap >= 0.5) for layout, overlap in overlaps.items()}
    corners = values[:, (2, 0, 3, 1)] if stated == "vrd" else values
    is_reversed = (corners[:, 2:] < corners[:, :2]).any(axis=1).mean() > 0.2
    best, layout, remarks = max(fit, key=fit.__getitem__), stated, []
    if (
        best != stated
        and fit[best] > 0.25
        and (is_reversed or (len(values) >= _ENOUGH and fit[best] > 1.5 * fit[stated]))
    ):
        layout = best
        remarks.append(f"The boxes of {path.name} are read as {_LAYOUTS[best]}: as {_LAYOUTS[stated]} they do not fit.")
    elif is_reversed:
        raise InputError(f"Many boxes of {path} end before they start, so they are not {_LAYOUTS[stated]}.")
    if len(values) >= _ENOUGH:
        if fit[layout] < 0.1:
            remarks.append(f"Hardly any box of {path.name} fits an annotated one. Are they in the images' own pixels?")
        numbers, fits = (
            np.array([label if isinstance(label, int) else -2 for label in labels], float),
            overlaps[layout] >= 0.5,
        )
        right, shifted = (share(fits & (numbers[end] == dataset.objects.category[annotated] + step)) for step in (0, 1))
        if shifted > max(2 * right, 0.25):
            raise InputError(
                f"The labels of {path} count from 1, and those of {dataset.name} from 0. Give their names."
            )
    return layout, remarks
