"""`import`: stream a feature dump into a cache, as one tap and one set."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet, Images, Objects
from roicache.cache_schema.ids import region_ids
from roicache.cache_schema.pixels import NO_FILE, content_key
from roicache.cache_schema.reader import Cache, cache_exists
from roicache.cache_schema.recipe import Recipe
from roicache.cache_schema.store.encoding import ImageFeatures, encode
from roicache.cache_schema.store.sets import check_set_name
from roicache.cache_schema.writer import Writer, writing
from roicache.runtime.errors import InputError
from roicache.runtime.families import FAMILIES, default_cache
from roicache.runtime.terminal import progress
from roicache.runtime.threads import prefetch, usable_cores

from ..datasets.classes import listed_names
from ..datasets.matching import find_images
from .readers import read_dump
from .records import ImageRecord
from .settings import ImportSettings

_NOMINAL_SIZE = (1024, 1024)  # a power of two, so that fractions come back exactly
_OBJECT = np.dtype([("image", "i4"), ("box", "f4", 4), ("category", "i8"), ("score", "f4")])
_MAX_THREADS = 4  # that round and compress; one thread reads and decodes for them
_MAX_CLASSES = 1_000_000
_REMARKS = {
    "unmatched": "entries fit no readable image of the dataset, and were left out",
    "damaged": "entries are damaged or torn, and were left out",
    "repeated": "entries repeat an earlier image, and were left out",
    "conflict": "images give one box different features; the first were kept",
    "unsized": "images state no size, so their boxes are in a frame of 1024 x 1024 (--dataset gives the real sizes)",
}


class Imported(TypedDict):
    cache: str
    set: str
    tap: str
    images: int
    objects: int
    remarks: list[str]


def import_features(file: str | Path, settings: ImportSettings) -> Imported:
    path = Path(file).expanduser().absolute()
    location = settings.cache or (
        default_cache(settings.dataset) if settings.dataset in FAMILIES else "caches/imported"
    )
    cache = Cache(location) if settings.dataset or cache_exists(location) else None
    dataset = cache.annotations(settings.dataset) if cache is not None and settings.dataset else None
    name = settings.set or (dataset.name + DETECTIONS_SUFFIX if dataset else re.sub(r"^\W|[^\w+-]", "_", path.stem))
    check_set_name(name)
    is_taken = cache is not None and name in cache.sets and cache.sets[name].notes.get("imported_from") != str(path)
    if is_taken and not settings.overwrite:
        raise InputError(f"{location} already has a set {name}. Use another --set, or --overwrite to replace it.")
    class_names = listed_names(settings.classes) if settings.classes else {}
    dump = _Dump(path, dataset, settings.skip_damaged)
    records = dump.records()
    if not (first := next(records, None)):
        raise InputError(f"{path} holds no image with features. {' '.join(dump.remarks())}".strip())
    stored = cache.recipes.get(settings.tap) if cache is not None else None
    recipe = Recipe(
        taps={settings.tap: first[1].features.shape[1:]},
        model={"name": "imported"},
        dtype="float32" if settings.float32 else stored.dtype if stored else "float16",
        codec="zstd",  # values that keep all their bits gain nothing from Blosc's bit planes
    )
    with writing(location, [recipe]) as writer:
        recipes, threads = {settings.tap: writer.snapshot.recipes[settings.tap]}, min(usable_cores(), _MAX_THREADS)
        new = (dump.new_regions(*each, recipe, writer) for each in itertools.chain([first], records))
        encoded = prefetch(partial(encode, recipes=recipes), (each for each in new if len(each.boxes)), 8, threads)
        writer.write_encoded(encoded, recipes)
        imported = dump.annotations(name, dict(class_names))
        writer.commit([imported])
    counts = {"images": len(imported.images), "objects": len(imported.objects)}
    return Imported(cache=location, set=name, tap=settings.tap, remarks=dump.remarks(), **counts)  # type: ignore[typeddict-item]


class _Dump:
    """Reads a dump once. Of each image it keeps the name and the boxes, which make the set."""

    def __init__(self, path: Path, dataset: AnnotationSet | None, skip_damaged: bool) -> None:
        self.path, self.dataset, self.skip_damaged = path, dataset, skip_damaged
        self.images: dict[str, tuple[str, str, tuple[int, int]]] = {}  # by id: its id, key and size
        self.objects = bytearray()
        self.noted: Counter[str] = Counter()
        self.firsts: dict[str, str] = {}

    def note(self, kind: str, example: str) -> None:
        self.noted[kind] += 1
        self.firsts.setdefault(kind, example.rstrip(",."))

    def remarks(self) -> list[str]:
        return [f"{count:,} {_REMARKS[kind]}. The first: {self.firsts[kind]}." for kind, count in self.noted.items()]

    def records(self) -> Iterator[tuple[str, ImageRecord]]:
        """The images that have boxes, each with its key."""
        images = self.dataset.images if self.dataset else None
        rows = find_images(images, [entry.name for entry in read_dump(self.path)], self.path) if images else None
        shape, done = None, 0.0
        with progress(f"Importing {self.path.name}", 100, "%") as advance:
            for number, entry in enumerate(read_dump(self.path)):
                advance(round(done + 100 * entry.share) - round(done))
                done += 100 * entry.share
                if images and rows is not None and (rows[number] < 0 or not images.key[rows[number]]):
                    self.note("unmatched", entry.where)
                    continue
                try:
                    record = entry.load()
                    if len(record.boxes) and record.features.shape[1:] != (shape := shape or record.features.shape[1:]):
                        raise InputError(f"{entry.where} has features of {record.features.shape[1:]}, not of {shape}.")
                except InputError as error:
                    if not self.skip_damaged and not entry.may_be_torn:
                        raise InputError(f"{error} --skip-damaged leaves such entries out.") from None
                    self.note("damaged", str(error))
                    continue
                key, record = self._placed(record, images.take([rows[number]]) if images and rows is not None else None)
                if record.name in self.images:
                    self.note("repeated", entry.where)
                    continue
                self._keep(key, record)
                if len(record.boxes):
                    yield key, record

    def _placed(self, record: ImageRecord, image: Images | None) -> tuple[str, ImageRecord]:
        """The image's key, and the record in its pixels and under its id."""
        size = tuple(image.size[0].tolist()) if image else record.size or _NOMINAL_SIZE
        if image and record.size not in (None, size) and not image.key[0].endswith(NO_FILE):
            raise InputError(f"{self.path} gives image {record.name} the size {record.size}, but the cache has {size}.")
        if record.size is None:
            record = dataclasses.replace(record, boxes=record.boxes * np.array(size * 2, np.float32))
            if not image:
                self.note("unsized", record.name)
        key = image.key[0] if image else content_key(f"{record.name} {size}".encode()) + NO_FILE
        return key, dataclasses.replace(record, size=size, name=image.id[0] if image else record.name)

    def _keep(self, key: str, record: ImageRecord) -> None:
        objects = np.zeros(len(record.boxes), _OBJECT)
        objects["image"], objects["box"] = len(self.images), record.boxes
        objects["category"] = -1 if record.classes is None else record.classes
        objects["score"] = 1 if record.scores is None else record.scores
        self.objects += objects.tobytes()
        self.images[record.name] = (record.name, key, record.size or _NOMINAL_SIZE)

    def new_regions(self, key: str, record: ImageRecord, recipe: Recipe, writer: Writer) -> ImageFeatures:
        """Each box that the cache lacks, once. The others must have the same values there."""
        (tap,) = recipe.taps
        boxes, values = record.boxes, record.features
        _, firsts, owner = np.unique(region_ids(key, boxes), return_index=True, return_inverse=True)
        if len(firsts) < len(boxes):
            if not np.allclose(values[firsts[owner]], values, rtol=1e-3, atol=1e-5):
                self.note("conflict", record.name)
            boxes, values = boxes[np.sort(firsts)], values[np.sort(firsts)]
        if not max(values.max(), -values.min()) <= np.finfo(recipe.dtype).max:
            raise InputError(
                f"{self.path}: the features of image {record.name} are NaN, infinite or too large for {recipe.dtype}."
                + " --float32 holds larger ones." * (recipe.dtype == "float16")
            )
        if (known := ~writer.lacking(tap, key, boxes)).any():
            ours = writer.read(tap, key, boxes[known])
            if not np.array_equal(ours, values[known].astype(recipe.dtype).reshape(ours.shape)):
                raise InputError(f"The tap {tap} holds other features of image {record.name}. Use another --tap.")
            boxes, values = boxes[~known], values[~known]
        return ImageFeatures(key=key, boxes=boxes, taps={tap: values})

    def annotations(self, name: str, class_names: dict[int, str]) -> AnnotationSet:
        images = Images.from_rows(("id", "key", "size"), self.images.values())
        if self.dataset:
            images = self.dataset.images.take([self.dataset.image_rows[image_id] for image_id in images.id])
        objects = np.frombuffer(self.objects, _OBJECT)
        # A class keeps its id as its number, so an export gives the same ids back.
        is_unnamed = objects["category"] < 0
        if (count := int(objects["category"].max()) + 1) > _MAX_CLASSES:
            raise InputError(f"{self.path} has the class id {count - 1:,}; the limit is {_MAX_CLASSES:,}.")
        categories = [class_names.get(number, f"class {number}") for number in range(count)]
        return AnnotationSet(
            name=name,
            images=images,
            objects=Objects(
                image=objects["image"].copy(),
                box=objects["box"].copy(),
                score=objects["score"].copy(),
                category=np.where(is_unnamed, count, objects["category"]),
            ),
            categories=categories + ["object"] * bool(is_unnamed.any()),
            root=self.dataset.root if self.dataset else "",
            notes={"imported_from": str(self.path), "detections_file": self.path.name},
        )
