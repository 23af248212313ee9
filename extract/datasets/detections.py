"""Detections made elsewhere, in COCO's results format or MAttNet's."""

import math
from pathlib import Path

import msgspec
import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet, Objects
from roicache.cache_schema.boxes import to_xyxy
from roicache.cache_schema.labels import clean_label
from roicache.runtime.errors import InputError

from .classes import class_names
from .coco import NO_MASK, CocoCategory, CocoImage, box_and_mask
from .files import file_stamp, read_json, read_rows
from .matching import find_images, key_text


class _Detection(msgspec.Struct, gc=False):
    image_id: int | float | str | None = None
    file_name: str | None = None
    category_id: int | str | None = None
    category_name: str | None = None
    score: float = 1.0
    bbox: list[float] | None = None
    segmentation: msgspec.Raw = NO_MASK
    keypoints: list[float] | None = None
    # MAttNet's names
    box: list[float] | None = None
    rle: msgspec.Raw = NO_MASK


class _Results(msgspec.Struct):
    """Results in the shape of an instances file."""

    annotations: list[_Detection]
    images: list[CocoImage] = []
    categories: list[CocoCategory] = []


def read_detections(path: Path, datasets: list[AnnotationSet], classes: str | None = None) -> list[AnnotationSet]:
    """One set for each dataset that the file has boxes for. A set's images are those that were detected on."""
    path = path.expanduser().absolute()
    notes = {
        "detections_file": path.name,
        "read_with": {"detections": str(path), "detection_classes": classes},
        "annotation_files": {str(path): file_stamp(path)},
    }
    results = _read_results(path)
    rows = results.annotations
    objects, labels = _objects(results, path, use_listed=classes is None)
    files = {key_text(image.id): image.file for image in results.images}
    keys = [row.image_id for row in rows] + [image.id for image in results.images]
    names = [row.file_name or files.get(key_text(row.image_id)) for row in rows] + [i.file for i in results.images]
    sets, is_matched = [], np.zeros(len(rows), bool)
    for dataset in datasets:
        image, listed = np.split(find_images(dataset.images, keys, path, names), [len(rows)])
        is_matched |= image >= 0
        if (image >= 0).any():
            found = _on_dataset(objects.replace(image=image).take(image >= 0), labels, dataset, classes, path)
            looked_at = _detected_on(dataset, found.objects.image, listed[listed >= 0])
            sets.append(found.keep_images(looked_at).replace(notes={**notes, **found.notes}))
    missed = np.flatnonzero(~is_matched).tolist()
    first = f" The first is row {missed[0] + 1}, for {names[missed[0]] or keys[missed[0]]!r}." if missed else ""
    if not sets:
        raise InputError(f"{path} has no detection on any image of {', '.join(d.name for d in datasets)}.{first}")
    if missed:
        sets[0].notes["remarks"].append(f"{len(missed):,} of {len(rows):,} rows of {path.name} fit no image.{first}")
    return sets


def _read_results(path: Path) -> _Results:
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return _Results([row for _, row in read_rows(path, _Detection)])
    content = read_json(path, list[_Detection] | _Results)  # type: ignore[arg-type]
    return content if isinstance(content, _Results) else _Results(content)


def _objects(results: _Results, path: Path, use_listed: bool) -> tuple[Objects, list[str]]:
    """Each row with its class id as `id` and its place in the file as `region`; and its class's name, if it has one."""
    listed = {category.id: str(category.name) for category in results.categories if use_listed}
    table, labels = [], []
    for number, row in enumerate(results.annotations):
        try:
            mask = row.rle if row.segmentation is NO_MASK or bytes(row.segmentation) == b"null" else row.segmentation
            box = row.bbox or row.box or _around(row.keypoints or [])
            written = key_text(row.category_id)
            class_id = int(written) if written.removeprefix("-").isdecimal() and len(written) < 18 else None
            label = clean_label(row.category_name or "") or clean_label(
                written if class_id is None else listed.get(class_id, "")
            )
            if class_id is None and not label:
                raise InputError("It has neither `category_id` nor `category_name`.")
            if row.image_id is None and not row.file_name:
                raise InputError("It has neither `image_id` nor `file_name`.")
            if not math.isfinite(row.score):
                raise InputError("Its score is not a number.")
            table.append((*box_and_mask(box, mask), 0, class_id or 0, row.score, number))
            labels.append(label)
        except InputError as error:
            raise InputError(f"{path}, row {number + 1}: {error}") from None
    objects = Objects.from_rows(("box", "mask", "image", "id", "score", "region"), table)
    return objects.replace(box=to_xyxy([row[0] for row in table], "xywh")), labels


def _around(keypoints: list[float]) -> list[float]:
    """The box of x, y, visibility triples. Points that were not found are all zeros."""
    points = [(x, y) for x, y, seen in zip(keypoints[::3], keypoints[1::3], keypoints[2::3]) if x or y or seen]
    return [*np.min(points, axis=0), *np.ptp(points, axis=0)] if points else []


def _on_dataset(
    found: Objects, labels: list[str], dataset: AnnotationSet, classes: str | None, path: Path
) -> AnnotationSet:
    labels = [labels[row] for row in found.region.tolist()]
    numbered = found.take(np.array(labels, object) == "")
    names, remark = class_names(numbered, dataset, classes, path) if len(numbered) else ({}, "")
    labels = [label or names[number] for label, number in zip(labels, found.id.tolist())]
    categories = [*dataset.categories, *sorted(set(labels) - set(dataset.categories))]
    numbers = {name: index for index, name in enumerate(categories)}
    return AnnotationSet(
        name=dataset.name + DETECTIONS_SUFFIX,
        images=dataset.images,
        objects=found.replace(category=[numbers[label] for label in labels], id=None, region=None),
        categories=categories,
        root=dataset.root,
        notes={"remarks": [remark] if remark else []},
    )


def _detected_on(dataset: AnnotationSet, mentioned: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """[images] booleans. A list of results cannot say where nothing was found, but detectors run on whole splits."""
    looked_at = np.zeros(len(dataset.images), bool)
    looked_at[mentioned] = looked_at[listed] = True
    for split in () if len(listed) else set(dataset.images.split):
        rows = dataset.images.split == split
        looked_at[rows] |= looked_at[rows].mean() >= 0.5
    return looked_at
