"""Users' own data: a labelling tool's COCO export with optional tables beside it, or a plain folder of images."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet, Expressions, Images, Objects, Relationships
from roicache.cache_schema.labels import clean_label
from roicache.runtime.errors import InputError

from .coco import read_instances
from .files import DataFolder, MissingDataError, clean_split, list_pictures, read_rows
from .matching import locate_images
from .refcoco import with_expressions

# Who writes it -> its annotation files, in a folder or in that folder's `annotations`. The first that fits counts.
LAYOUTS = {
    "ours": "instances.json",
    "Roboflow": "_annotations.coco.json",
    "COCO, CVAT": "instances_*.json",
    "Label Studio": "result.json",
    "FiftyOne": "labels.json",
    "LVIS": "lvis_v*_[tv][ra][al]*.json",  # train and val; the test files have no annotations
}
_DEPTHS = ("", "*/", "*/*/")  # a folder for each split, and the one that unpacking an archive adds
_SPLIT_WORD = re.compile(r"(?<![a-z])(?:mini)?(train|val|test)(?:ing|id|idation)?(?![a-z])")
_TABLE_SUFFIXES = (".jsonl", ".csv", ".tsv")


class _Expression(msgspec.Struct):
    annotation_id: int
    text: str | None
    split: str | None = None


class _Relationship(msgspec.Struct):
    subject_id: int
    predicate: str | None
    object_id: int
    split: str | None = None


@dataclass(frozen=True)
class _InstancesFile:
    path: Path
    home: str  # its folder under the root, without `annotations`
    split: str

    @classmethod
    def at(cls, path: Path, root: Path) -> "_InstancesFile":
        home = export_folder(path)
        named = _SPLIT_WORD.search(path.stem.lower()) or _SPLIT_WORD.fullmatch(home.name.lower().rstrip("0123456789"))
        return cls(
            path, "/".join(home.relative_to(root).parts) if root in home.parents else "", named[1] if named else TRAIN
        )

    @property
    def image_folders(self) -> tuple[str, ...]:
        subset = self.path.stem.removeprefix("instances_")
        return tuple(f"{self.home}/{place}".strip("/") for place in (f"images/{subset}", subset, "images", "data", ""))


def export_folder(path: Path) -> Path:
    """The folder that an annotation file's images lie under."""
    return path.parent.parent if path.parent.name.lower() == "annotations" else path.parent


def read_custom(name: str, data: DataFolder, given: Path | None = None) -> AnnotationSet:
    """`given` is one annotation file to read, in place of those that the folder's layout has."""
    files = [_InstancesFile.at(data.note(path), data.root) for path in ([given] if given else _find_instances(data))]
    parts = [read_instances(file.path, name, file.split) for file in files]
    dataset = _merged(parts, files)
    file_of_image = np.arange(len(parts)).repeat([len(part.images) for part in parts])
    folders = [file.image_folders for file in files]
    images = locate_images(dataset.images, data.root, lambda row: folders[file_of_image[row]])
    owners: dict[str, int] = {}
    for image, number in zip(images.file[images.error == ""], file_of_image[images.error == ""]):
        if owners.setdefault(image, number) != number:
            raise _choose_one(files[owners[image]].path, files[number].path, f"both annotate {image}")
    tables = _Tables(dataset.replace(images=images), data, files, file_of_image)
    return tables.with_expressions(tables.with_relationships(tables.dataset))


def _find_instances(data: DataFolder) -> list[Path]:
    if path := data.optional(LAYOUTS["ours"], ("", "annotations")):
        return [path]
    for depth in _DEPTHS:
        for pattern in LAYOUTS.values():
            found = [path for folder in ("", "annotations/") for path in data.root.glob(depth + folder + pattern)]
            found = sorted(path for path in found if _may_be_instances(path, data.root))
            years = {year[0]: path for path in found if (year := re.search(r"(?<=[a-z])201[47]$", path.stem))}
            if len(years) > 1:  # the same photos under other names, in other splits
                raise _choose_one(years["2014"], years["2017"], "are two releases of one dataset")
            if found:
                return found
    raise MissingDataError(
        f"{data.root / LAYOUTS['ours']} is missing, and no COCO export of {', '.join([*LAYOUTS][1:])} is there. "
        "DATA (--data) names the export's folder, or its JSON file."
    )


def _may_be_instances(path: Path, root: Path) -> bool:
    """Not hidden, and not a list: detections and lists of labels are saved under the same names."""
    if not path.is_file() or any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts):
        return False
    with path.open("rb") as file:
        return not file.read(100).lstrip().startswith(b"[")


def _choose_one(first: Path, second: Path, problem: str) -> InputError:
    return InputError(f"{first} and {second} {problem}. Move one away, or name the file to read as DATA (--data).")


def _merged(parts: list[AnnotationSet], files: list[_InstancesFile]) -> AnnotationSet:
    """Where image ids restart in each file, they become FOLDER/ID or SUBSET/ID."""
    if len(parts) == 1:
        return parts[0]
    images = Images.concatenate([part.images for part in parts])
    if len(set(images.id)) < len(images):
        homes = [file.home for file in files]
        stems = [f"{file.home}/{file.path.stem.removeprefix('instances_')}".strip("/") for file in files]
        prefixes = homes if len(set(homes)) == len(homes) else stems
        images = images.replace(id=[f"{p}/{i}" for p, part in zip(prefixes, parts) for i in part.images.id])
    listed = sorted({(int(n), label) for part in parts for n, label in part.notes["category_names"].items()})
    categories = {label: index for index, label in enumerate(dict.fromkeys(label for _, label in listed))}
    starts = np.cumsum([0, *(len(part.images) for part in parts)])
    objects = [
        part.objects.replace(
            image=part.objects.image + start,
            category=np.array([categories[label] for label in part.categories], int)[part.objects.category],
        )
        for part, start in zip(parts, starts)
    ]
    ids = [number for number, _ in listed]  # one that the files name differently names nothing
    notes = {"category_names": {str(number): label for number, label in listed if ids.count(number) == 1}}
    return parts[0].replace(images=images, objects=Objects.concatenate(objects), categories=[*categories], notes=notes)


class _Tables:
    """Expressions and relationships: for the whole export at its top, or for one split in that split's folder."""

    def __init__(
        self, dataset: AnnotationSet, data: DataFolder, files: list[_InstancesFile], file_of_image: np.ndarray
    ) -> None:
        self.dataset, self.data, self.files = dataset, data, files
        self.file_of_object = file_of_image[dataset.objects.image]
        self.object_rows: dict[int, list[int]] = defaultdict(list)
        for row, object_id in enumerate(dataset.objects.id.tolist()):
            self.object_rows[object_id].append(row)

    def _paths(self, stem: str) -> list[tuple[str, Path]]:
        found = []
        for home in dict.fromkeys(["", *(file.home for file in self.files)]):
            folders = (home, f"{home}/annotations".strip("/"))
            paths = [path for suffix in _TABLE_SUFFIXES if (path := self.data.optional(stem + suffix, folders))]
            if len(paths) > 1:
                raise InputError(f"{paths[0]} and {paths[1].name} both hold {stem}. Keep one of them.")
            found += [(home, path) for path in paths]
        return found

    def _object(self, object_id: int, home: str, split: str | None, where: str) -> int:
        files = {row: self.files[self.file_of_object[row]] for row in self.object_rows.get(object_id, ())}
        rows = [row for row, file in files.items() if home in ("", file.home)]
        if not rows:
            raise InputError(f"{where}: {self.files[0].path.name} has no annotation {object_id}.")
        if len(rows) > 1 and len(rows := [row for row in rows if files[row].split == split]) != 1:
            raise InputError(f"{where}: several files have an annotation {object_id}. Give the row its file's `split`.")
        return rows[0]

    def with_relationships(self, dataset: AnnotationSet) -> AnnotationSet:
        image_of, split_of = dataset.objects.image, dataset.images.split.copy()
        stated: dict[int, str] = {}
        triplets = []
        for home, path in self._paths("relationships"):
            for where, row in read_rows(path, _Relationship):
                split = _stated_split(row.split)
                subject, target = (self._object(end, home, split, where) for end in (row.subject_id, row.object_id))
                if image_of[subject] != image_of[target]:
                    raise InputError(f"{where}: the two annotations are on different images.")
                if split:
                    split_of[image_of[subject]] = split
                    if stated.setdefault(image_of[subject], split) != split:
                        raise InputError(f"{where}: this image is already in the split {stated[image_of[subject]]}.")
                if label := clean_label(row.predicate or ""):
                    triplets.append((subject, target, label))
        predicates = {label: index for index, label in enumerate(sorted({label for _, _, label in triplets}))}
        rows = sorted((subject, target, predicates[label]) for subject, target, label in triplets)
        return dataset.replace(
            images=dataset.images.replace(split=split_of),
            relationships=Relationships.from_rows(("subject", "object", "predicate"), rows),
            predicates=[*predicates],
        )

    def with_expressions(self, dataset: AnnotationSet) -> AnnotationSet:
        split_of = dataset.images.split[dataset.objects.image]
        sentences: list[tuple[int, str, str, int]] = []
        for home, path in self._paths("expressions"):
            for where, row in read_rows(path, _Expression):
                target = self._object(row.annotation_id, home, split := _stated_split(row.split), where)
                if text := " ".join((row.text or "").split()):
                    sentences.append((target, text, split or split_of[target], len(sentences)))
        return with_expressions(dataset, Expressions.from_rows(("object", "text", "split", "id"), sentences))


def _stated_split(written: str | None) -> str | None:
    return clean_split(written) if written and written.strip() else None


def read_folder(name: str, data: DataFolder) -> AnnotationSet:
    files = list_pictures(data.root)
    return AnnotationSet(name=name, images=Images(id=files, file=files))
