"""RefCOCO, RefCOCO+ and RefCOCOg, as the `refer` toolkit, MMDetection or MDETR lay them out."""

from pathlib import Path

import msgspec
import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet, Expressions
from roicache.runtime.errors import InputError

from .coco import read_instances
from .files import DataFolder, clean_split, read_json, read_pickle
from .matching import locate_images

# Our name -> the dataset's folder and who made the split.
VARIANTS = {
    "refcoco": ("refcoco", "unc"),
    "refcoco+": ("refcoco+", "unc"),
    "refcocog": ("refcocog", "umd"),
    "refcoco-google": ("refcoco", "google"),
    "refcocog-google": ("refcocog", "google"),
}
_PARENTS = ("", "data/", "refer/data/", "coco/")
IMAGE_FOLDERS = [
    parent + folder
    for parent in _PARENTS
    for folder in ("images/mscoco/images/train2014", "train2014", "images/train2014", "images")
]
_MDETR_FOLDERS = [
    parent + folder for parent in _PARENTS for folder in ("mdetr_annotations", "OpenSource", "annotations", "")
]
_MDETR_SPLITS = (TRAIN, "val", "testA", "testB", "test")
_COCO_INSTANCES = "instances_train2014.json"


class _Sentence(msgspec.Struct):
    sent_id: int = -1
    tokens: list[str] | None = None
    sent: str | None = None
    raw: str | None = None


class _Ref(msgspec.Struct):
    ann_id: int
    split: str
    sentences: list[_Sentence]


class _MdetrImage(msgspec.Struct):
    """One sentence."""

    id: int
    caption: str


class _MdetrTarget(msgspec.Struct):
    image_id: int
    original_id: int


class _Mdetr(msgspec.Struct):
    images: list[_MdetrImage]
    annotations: list[_MdetrTarget]


def read_refcoco(name: str, data: DataFolder) -> AnnotationSet:
    source, instances, refs = _find_refs(name, data)
    dataset = read_instances(instances, name)
    object_rows = {object_id: row for row, object_id in enumerate(dataset.objects.id.tolist())}
    if unknown := next((ref for ref in refs if ref.ann_id not in object_rows), None):
        raise InputError(f"{source} refers to annotation {unknown.ann_id}, which {instances.name} does not have.")
    rows = [
        (object_rows[ref.ann_id], text, split, sentence.sent_id)
        for ref in refs
        for split in [clean_split(ref.split)]
        for sentence in ref.sentences
        if (text := " ".join((sentence.sent or " ".join(sentence.tokens or ()) or sentence.raw or "").split()))
    ]
    if not rows:
        raise InputError(f"{source} holds no sentences.")
    dataset = with_expressions(dataset, Expressions.from_rows(("object", "text", "split", "id"), rows))
    dataset = dataset.keep_images(np.array([len(rows) > 0 for rows in dataset.expressions_by_image]))
    folders = (*IMAGE_FOLDERS, f"{VARIANTS[name][0]}/images")
    return dataset.replace(images=locate_images(dataset.images, data.root, lambda row: folders))


def _find_refs(name: str, data: DataFolder) -> tuple[Path, Path, list[_Ref]]:
    """Where the sentences are, the instances file that they refer to, and the sentences."""
    variant, maker = VARIANTS[name]
    places = [p + place for p in _PARENTS for place in (variant, f"{variant}/annotations", f"annotations/{variant}")]
    places += ["", "annotations"] * (variant == _variant_at_top(data))
    refs_name = f"refs({maker}).p"
    if name == variant and not data.optional(refs_name, places):
        found = {split: data.optional(f"finetune_{name}_{split}.json", _MDETR_FOLDERS) for split in _MDETR_SPLITS}
        if files := {split: path for split, path in found.items() if path}:
            return _read_mdetr(files, data, places)
    path = data.find(refs_name, places)
    return path, data.find("instances.json", [str(path.parent)]), read_pickle(path, list[_Ref])


def _variant_at_top(data: DataFolder) -> str:
    """Which dataset DATA would be, if it is one dataset's own folder: their files have the same names."""
    folder = data.root.name.lower()
    if "refcocog" in folder or data.optional("refs(umd).p", ("", "annotations")):
        return "refcocog"
    return "refcoco+" if "+" in folder or "plus" in folder else "refcoco"


def _read_mdetr(files: dict[str, Path], data: DataFolder, places: list[str]) -> tuple[Path, Path, list[_Ref]]:
    source = next(iter(files.values()))
    instances = data.optional(_COCO_INSTANCES, _MDETR_FOLDERS) or data.optional(
        "instances.json", places + _MDETR_FOLDERS
    )
    if not instances:
        raise InputError(
            f"{source} is in MDETR's layout, which holds only each sentence's target. The other objects must come "
            f"from COCO's instances: put {_COCO_INSTANCES} in {data.root / 'annotations'}."
        )
    refs: list[_Ref] = []
    for split, path in files.items():
        content = read_json(path, _Mdetr)
        targets = {target.image_id: target.original_id for target in content.annotations}
        for entry in content.images:
            if entry.id not in targets:
                raise InputError(f"{path}: the sentence with id {entry.id} has no annotation.")
            refs.append(_Ref(targets[entry.id], split, [_Sentence(entry.id, sent=entry.caption)]))
    if len({ref.sentences[0].sent_id for ref in refs}) < len(refs):  # the ids restart in each file
        for number, ref in enumerate(refs):
            ref.sentences[0].sent_id = number
    return source, instances, refs


def with_expressions(dataset: AnnotationSet, expressions: Expressions) -> AnnotationSet:
    """Add sentences. An image that any evaluation sentence uses takes that sentence's split."""
    split, held_out = dataset.images.split.copy(), expressions.split != TRAIN
    split[dataset.objects.image[expressions.object[held_out]]] = expressions.split[held_out]
    return dataset.replace(images=dataset.images.replace(split=split), expressions=expressions)
