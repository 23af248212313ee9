"""COCO instances files."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet, Images, Objects
from roicache.cache_schema.boxes import to_xyxy
from roicache.cache_schema.labels import clean_label
from roicache.cache_schema.masks import clean_mask, mask_box
from roicache.runtime.errors import InputError

from .files import clean_split, read_json
from .matching import key_text

Box = tuple[float, float, float, float]
NO_MASK = msgspec.Raw(b"null")
_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
COCO_CLASSES = {number: name for number, name in enumerate(_NAMES.split(","), 1) if name}


class CocoImage(msgspec.Struct, gc=False):
    id: int | float | str
    file_name: str | None = None
    coco_url: str | None = None  # all that LVIS gives
    width: int | None = None
    height: int | None = None
    split: str | None = None

    @property
    def file(self) -> str:
        return self.file_name or re.sub(r"^\w+://[^/]*/", "", self.coco_url or "")


class CocoCategory(msgspec.Struct):
    id: int
    name: str | int


class _Attributes(msgspec.Struct, gc=False):
    rotation: float | None = None  # CVAT's, in degrees


class _Annotation(msgspec.Struct, gc=False):
    id: int
    image_id: int | float | str
    category_id: int
    bbox: list[float] | None = None
    iscrowd: bool | float | None = False
    segmentation: msgspec.Raw = NO_MASK  # most of the file, and stored as it is
    attributes: _Attributes | list[msgspec.Raw] | None = None

    @property
    def rotation(self) -> float:
        return isinstance(self.attributes, _Attributes) and self.bbox and self.attributes.rotation or 0  # noqa: RUF021


class _Instances(msgspec.Struct):
    images: list[CocoImage]
    annotations: list[_Annotation]
    categories: list[CocoCategory]


def box_and_mask(bbox: Sequence[float] | None, segmentation: msgspec.Raw) -> tuple[Sequence[float], str]:
    """An object's x, y, width and height, and its mask. Without a box of its own, it has its mask's."""
    mask = "" if segmentation is NO_MASK else clean_mask(bytes(segmentation))
    if not bbox and mask:
        x1, y1, x2, y2 = mask_box(mask)
        return (x1, y1, x2 - x1, y2 - y1), mask
    if not bbox or len(bbox) != 4 or not all(abs(value) < 1e30 for value in bbox):
        raise InputError(f"`bbox` must be x, y, width and height, not {bbox}.")
    return bbox, mask


def read_instances(path: Path, name: str, split: str = TRAIN) -> AnnotationSet:
    """Images and objects. File names are still as the file gives them. `split` is for images that state none."""
    data = read_json(path, _Instances)
    ids = [key_text(image.id) for image in data.images]
    labels = sorted((category.id, clean_label(str(category.name))) for category in data.categories)
    category_ids = [number for number, _ in dict.fromkeys(labels)]
    for kind, values in (("image", ids), ("annotation", [a.id for a in data.annotations]), ("category", category_ids)):
        if len(set(values)) < len(values):
            raise InputError(f"{path}: {kind} id {Counter(values).most_common(1)[0][0]} appears twice.")
    if nameless := next((image for image in data.images if not image.file), None):
        raise InputError(f"{path}: image {nameless.id} has no `file_name`.")
    categories = {label: index for index, label in enumerate(dict.fromkeys(label for _, label in labels))}
    category_rows = {number: categories[label] for number, label in labels}
    image_rows = {image_id: row for row, image_id in enumerate(ids)}
    rows = []
    for entry in data.annotations:
        try:
            image, category = image_rows.get(key_text(entry.image_id)), category_rows.get(entry.category_id)
            if image is None or category is None:
                unlisted = f"image {entry.image_id}" if image is None else f"category {entry.category_id}"
                raise InputError(f"Its {unlisted} is not listed.")
            rows.append((image, category, entry.id, bool(entry.iscrowd), *box_and_mask(entry.bbox, entry.segmentation)))
        except InputError as error:
            raise InputError(f"{path}, annotation {entry.id}: {error}") from None
    objects = Objects.from_rows(("image", "category", "id", "crowd", "box", "mask"), rows)
    box = to_xyxy([row[4] for row in rows], "xywh", np.array([entry.rotation for entry in data.annotations], float))
    images = Images(
        id=ids,
        file=[image.file for image in data.images],
        size=[(image.width or 0, image.height or 0) for image in data.images],
        split=[clean_split((image.split or "").strip() or split) for image in data.images],
    )
    notes = {"category_names": {str(number): label for number, label in labels}}
    return AnnotationSet(
        name=name, images=images, objects=objects.replace(box=box), categories=list(categories), notes=notes
    )
