"""Visual Genome: the raw release, the STA paper's split (vg1_2_meta.h5) and VG150 (VG-SGG.h5)."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from roicache.cache_schema.annotations import TRAIN, AnnotationSet, Images, Objects, Relationships
from roicache.cache_schema.boxes import to_xyxy
from roicache.cache_schema.labels import clean_label
from roicache.cache_schema.pixels import stored_size
from roicache.cache_schema.selection import VALIDATION
from roicache.runtime.errors import InputError

from .files import DataFolder, clean_split, parse_json, read_json, read_text
from .matching import locate_images
from .triplets import End, TripletCollector

if TYPE_CHECKING:
    import h5py

IMAGE_FOLDERS = [parent + folder for parent in ("", "images/", "images2/") for folder in ("VG_100K", "VG_100K_2", "")]
IMAGE_FOLDERS = [folder.rstrip("/") for folder in IMAGE_FOLDERS]
_FOLDERS = ("", "annotations")
_TRAIN_PERCENT = 74
_CORRUPT_IMAGES = (1592, 1722, 4616, 4617)  # VG150's rows skip these
_VG150_VALIDATION_IMAGES = 5000
OBJECT_ALIASES = ("object_alias.txt",)
PREDICATE_ALIASES = ("relationship_alias.txt", "predicate_alias.txt")  # VG's name, and that of VG150's scripts


class _End(msgspec.Struct, gc=False):
    x: float
    y: float
    w: float
    h: float
    name: str | None = None
    names: list[str] | str | None = None


class _Row(msgspec.Struct, gc=False):
    predicate: str | None
    subject: _End
    object: _End


class _Entry(msgspec.Struct, gc=False):
    image_id: int | None = None
    id: int | None = None

    def __post_init__(self) -> None:
        self.id = self.id if self.image_id is None else self.image_id


class _ImageRows(_Entry, gc=False, kw_only=True):
    relationships: list[_Row] | None


class _ImageData(_Entry, gc=False):
    width: int | None = None
    height: int | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.width or 0, self.height or 0


class _Labels(dict[str, int]):
    """Numbers labels as they come. Aliases, and spellings that differ only in case or spacing, share a number."""

    def __init__(self, data: DataFolder, alias_files: tuple[str, ...]) -> None:
        self.clean: dict[str, int] = {}
        self.aliases: dict[str, str] = {}
        path = next(filter(None, (data.optional(name, _FOLDERS) for name in alias_files)), None)
        for line in read_text(path).splitlines() if path else ():
            if spellings := [label for written in line.split(",") if (label := clean_label(written))]:
                self.aliases |= dict.fromkeys(spellings, self.aliases.get(spellings[0], spellings[0]))

    def __missing__(self, written: str) -> int:
        label = clean_label(written)
        self[written] = self.clean.setdefault(self.aliases.get(label, label), len(self.clean))
        return self[written]


def read_raw(name: str, data: DataFolder, max_objects: int, max_predicates: int) -> AnnotationSet:
    path = data.find("relationships.json", _FOLDERS)
    sizes_path = data.optional("image_data.json", _FOLDERS)
    sizes = {image.id: image.size for image in read_json(sizes_path, list[_ImageData])} if sizes_path else {}
    splits = _read_splits(data)
    categories, predicates = _Labels(data, OBJECT_ALIASES), _Labels(data, PREDICATE_ALIASES)
    collector = TripletCollector("xywh")

    def end(box: _End) -> End:
        names = [box.name or "", *([box.names] if isinstance(box.names, str) else box.names or ())]
        return categories[next((label for label in names if label.strip()), "")], box.x, box.y, box.w, box.h

    seen = set()
    # One image at a time: parsed whole, the full file would take several gigabytes.
    for number, raw in enumerate(read_json(path, list[msgspec.Raw])):
        image = parse_json(raw, _ImageRows, f"{path}, entry {number},")
        if image.id is None:  # its rows are kept, and it is reported as an image that cannot be found
            image_id, split = f"entry {number} without an image_id", TRAIN
        else:
            image_id, split = str(image.id), _split_by_id(image.id) if splits is None else splits.get(image.id, "")
        if image_id in seen:
            raise InputError(f"{path}: image {image_id} appears twice.")
        seen.add(image_id)
        if split:
            rows = ((end(r.subject), predicates[r.predicate or ""], end(r.object)) for r in image.relationships or ())
            collector.add_image(image_id, f"{image_id}.jpg", split, rows, sizes.get(image.id, (0, 0)))
    dataset = collector.finish(name, list(categories.clean), list(predicates.clean))
    dataset = _with_files(_keep_frequent(dataset, max_objects, max_predicates), data.root)
    if lacking := [
        f[0] for f, labels in ((OBJECT_ALIASES, categories), (PREDICATE_ALIASES, predicates)) if not labels.aliases
    ]:
        remark = f"Without {' and '.join(lacking)}, which `fetch` gets, spellings such as `on` and `are on` stay apart."
        dataset.notes["remarks"] = [remark]
    return dataset


def _split_by_id(image_id: int) -> str:
    return TRAIN if zlib.crc32(str(image_id).encode()) % 100 < _TRAIN_PERCENT else "test"


def _read_splits(data: DataFolder) -> dict[int, str] | None:
    if not (path := data.optional("splits.json", _FOLDERS)):
        return None
    splits: dict[int, str] = {}
    for written, ids in read_json(path, dict[str, list[int]]).items():
        split = clean_split(written)
        for image_id in ids:
            if splits.setdefault(image_id, split) != split:
                raise InputError(f"{path} puts image {image_id} in both {splits[image_id]} and {split}.")
    if TRAIN not in splits.values():
        raise InputError(f"{path} lists no `train` images.")
    return splits


def _keep_frequent(dataset: AnnotationSet, max_objects: int, max_predicates: int) -> AnnotationSet:
    """Keep the rows whose three labels are among the training images' most frequent. A limit of 0 keeps all."""
    rows, has_name = dataset.relationships, np.array(dataset.categories, object)[dataset.objects.category] != ""
    is_whole = (
        (np.array(dataset.predicates, object)[rows.predicate] != "") & has_name[rows.subject] & has_name[rows.object]
    )
    dataset = _with_related_objects(
        dataset, dataset.objects, rows.take(is_whole), dataset.categories, dataset.predicates
    )
    objects, rows = dataset.objects, dataset.relationships
    in_train = (dataset.images.split == TRAIN)[objects.image]

    def frequent(names: list[str], uses: np.ndarray, limit: int) -> tuple[list[str], np.ndarray]:
        counts = np.bincount(uses, minlength=len(names)).tolist()
        usable = [i for i, label in enumerate(names) if counts[i] or (label and not limit)]
        ranked = sorted(usable, key=lambda i: (-counts[i], names[i]))[: limit or None]
        renumber = np.full(len(names), -1)
        renumber[ranked] = range(len(ranked))
        return [names[i] for i in ranked], renumber

    categories, new_category = frequent(dataset.categories, objects.category[in_train], max_objects)
    predicates, new_predicate = frequent(dataset.predicates, rows.predicate[in_train[rows.subject]], max_predicates)
    category, predicate = new_category[objects.category], new_predicate[rows.predicate]
    kept = (predicate >= 0) & (category[rows.subject] >= 0) & (category[rows.object] >= 0)
    rows = rows.replace(predicate=predicate).take(kept)
    dataset = dataset.replace(notes={"rows_outside_vocabulary": int((~kept).sum())})
    return _with_related_objects(dataset, objects.replace(category=category), rows, categories, predicates)


def _with_related_objects(
    dataset: AnnotationSet, objects: Objects, rows: Relationships, categories: list[str], predicates: list[str]
) -> AnnotationSet:
    """Objects in no relationship would cost disk and are never read."""
    used, ends = np.unique(np.concatenate([rows.subject, rows.object]), return_inverse=True)
    rows = rows.replace(subject=ends[: len(rows)], object=ends[len(rows) :])
    return dataset.replace(objects=objects.take(used), relationships=rows, categories=categories, predicates=predicates)


def _with_files(dataset: AnnotationSet, root: Path) -> AnnotationSet:
    return dataset.replace(images=locate_images(dataset.images, root, lambda row: IMAGE_FOLDERS))


@contextlib.contextmanager
def _hdf5(path: Path) -> Iterator["h5py.File"]:
    import h5py

    try:
        with h5py.File(path) as file:
            yield file
    except (OSError, KeyError, ValueError, IndexError) as error:
        raise InputError(f"{path} is malformed: {error}.") from None


def read_vtranse(name: str, data: DataFolder) -> AnnotationSet:
    collector = TripletCollector("xyxy")
    with _hdf5(data.find("vg1_2_meta.h5", _FOLDERS)) as file:

        def names(kind: str, first: int) -> list[str]:
            group = file[f"meta/{kind}/idx2name"]
            return [clean_label(group[str(i)].asstr()[()]) for i in range(first, max(map(int, group)) + 1)]

        for split in ("train", "test"):
            for image_id, group in file[f"gt/{split}"].items():
                columns = (group[key][()].tolist() for key in ("rlp_labels", "sub_boxes", "obj_boxes") if key in group)
                # Class 0 is the background.
                rows = (((s - 1, *sub), p, (o - 1, *obj)) for (s, p, o), sub, obj in zip(*columns))
                collector.add_image(image_id, f"{image_id}.jpg", split, rows)
        return _with_files(collector.finish(name, names("cls", 1), names("pre", 0)), data.root)


class _Dictionary(msgspec.Struct):
    idx_to_label: dict[int, str]
    idx_to_predicate: dict[int, str]


def read_vg150(name: str, data: DataFolder) -> AnnotationSet:
    def either(stem: str, suffix: str) -> Path:
        return data.optional(f"{stem}-with-attri{suffix}", _FOLDERS) or data.find(stem + suffix, _FOLDERS)

    path = either("VG-SGG", ".h5")
    words = read_json(either("VG-SGG-dicts", ".json"), _Dictionary)
    listed = read_json(data.find("image_data.json", _FOLDERS), list[_ImageData])
    listed = [image for image in listed if image.id not in _CORRUPT_IMAGES]
    with _hdf5(path) as file:
        codes, first, last = (file[key][()] for key in ("split", "img_to_first_box", "img_to_last_box"))
        if len(codes) != len(listed):
            raise InputError(f"{path} has {len(codes)} images, but image_data.json gives {len(listed)}.")
        images, wrong_sizes = _with_true_sizes(listed, data.root)
        owner = np.full(len(file["labels"]), -1)
        for image in np.flatnonzero(first >= 0):
            owner[first[image] : last[image] + 1] = image
        box = to_xyxy(file["boxes_1024"][()], "cxcywh") * (images.size.max(axis=1) / 1024)[owner, None]
        ends = file["relationships"][()].reshape(-1, 2)
        # Scene-Graph-Benchmark's rule. A sample that is too small for it validates like any set without `val`.
        split = np.array([TRAIN, VALIDATION, "test"], object)[codes]
        related = np.intersect1d(owner[ends[:, 0]], np.flatnonzero(split == TRAIN))
        if len(related) > _VG150_VALIDATION_IMAGES and VALIDATION not in split:
            split[related[:_VG150_VALIDATION_IMAGES]] = VALIDATION
        categories, predicates = (
            [clean_label(table[index]) for index in range(1, max(table) + 1)]
            for table in (words.idx_to_label, words.idx_to_predicate)
        )
        return AnnotationSet(
            name=name,
            images=images.replace(split=split),
            objects=Objects(image=owner, box=box, category=file["labels"][()].ravel() - 1),
            relationships=Relationships(
                subject=ends[:, 0], object=ends[:, 1], predicate=file["predicates"][()].ravel() - 1
            ),
            categories=categories,
            predicates=predicates,
            notes={"wrong_stated_sizes": wrong_sizes},
        )


def _with_true_sizes(listed: list[_ImageData], root: Path) -> tuple[Images, int]:
    """VG150's boxes are relative to the photos themselves, and some stated sizes are wrong. Returns how many."""
    images = Images(id=[image.id for image in listed], file=[f"{image.id}.jpg" for image in listed])
    images = locate_images(images, root, lambda row: IMAGE_FOLDERS)
    sizes = [
        (not error and stored_size(root / file)) or image.size
        for image, file, error in zip(listed, images.file, images.error)
    ]
    return images.replace(size=sizes), sum(size != image.size for size, image in zip(sizes, listed))
