"""Annotation sets: a dataset's images, boxes, sentences and relationships, pointing at cached regions."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from roicache.runtime.errors import InputError

from .ids import NO_REGION, region_ids
from .recipe import Config
from .tables import TEXT, Column, Table, column, group_rows

if TYPE_CHECKING:
    import pandas as pd

TRAIN = "train"
DETECTIONS_SUFFIX = ".detections"


@dataclass(kw_only=True, eq=False)
class Images(Table):
    id: Column = column(TEXT)
    file: Column = column(TEXT, "")  # relative to the set's root
    size: Column = column(np.int32, 0, width=2)  # width, height; 0 where unknown
    split: Column = column(TEXT, TRAIN)
    key: Column = column(TEXT, "")  # identifies the content; empty where the image could not be read
    error: Column = column(TEXT, "")
    stamp: Column = column(TEXT, "")  # the file's size and times; while they hold, it is not hashed again
    validates: Column = column(np.bool_, False)  # the trainers validate on it, even if its split is train


@dataclass(kw_only=True, eq=False)
class Objects(Table):
    image: Column = column(np.int32)  # row of Images
    box: Column = column(np.float32, width=4)
    category: Column = column(np.int32, 0)  # index into the set's categories
    id: Column = column(np.int64, -1)  # the dataset's own
    score: Column = column(np.float32, 1)
    crowd: Column = column(np.bool_, False)
    mask: Column = column(TEXT, "")  # COCO polygons or RLE, as JSON
    region: Column = column(np.int64, NO_REGION)  # its number in the cache that the set was read from
    region_id: Column = column(np.int64, NO_REGION)  # the same in every cache. `Cache.read` takes either.


@dataclass(kw_only=True, eq=False)
class Expressions(Table):
    object: Column = column(np.int32)  # row of Objects
    text: Column = column(TEXT)
    split: Column = column(TEXT, TRAIN)  # per sentence: the google splits share images
    id: Column = column(np.int64, -1)


@dataclass(kw_only=True, eq=False)
class Relationships(Table):
    subject: Column = column(np.int32)  # row of Objects
    object: Column = column(np.int32)
    predicate: Column = column(np.int32)  # index into the set's predicates


@dataclass(kw_only=True, eq=False)
class Proposals(Table):
    """RPN boxes that overlap an annotated object. They have no features of their own: pool them from the map."""

    object: Column = column(np.int32)
    box: Column = column(np.float32, width=4)


OnObjects = TypeVar("OnObjects", Expressions, Relationships, Proposals)
TABLES: dict[str, type[Table]] = {
    "images": Images,
    "objects": Objects,
    "expressions": Expressions,
    "relationships": Relationships,
    "proposals": Proposals,
}


@dataclass(kw_only=True, eq=False)
class AnnotationSet:
    name: str
    images: Images
    objects: Objects = field(default_factory=Objects)
    expressions: Expressions = field(default_factory=Expressions)
    relationships: Relationships = field(default_factory=Relationships)
    proposals: Proposals = field(default_factory=Proposals)
    categories: list[str] = field(default_factory=lambda: ["object"])
    predicates: list[str] = field(default_factory=list)
    root: str = ""  # where the images were; only pictures and repairs need them
    notes: Config = field(default_factory=dict)

    def __post_init__(self) -> None:
        objects, relationships = self.objects, self.relationships
        for pointer, rows, count in (
            ("objects.image", objects.image, len(self.images)),
            ("objects.category", objects.category, len(self.categories)),
            ("expressions.object", self.expressions.object, len(objects)),
            ("relationships.subject", relationships.subject, len(objects)),
            ("relationships.object", relationships.object, len(objects)),
            ("relationships.predicate", relationships.predicate, len(self.predicates)),
            ("proposals.object", self.proposals.object, len(objects)),
        ):
            if len(bad := rows[(rows < 0) | (rows >= count)]):
                raise InputError(f"{self.name}: {pointer} holds {bad[0]}, but only 0 to {count - 1} exist.")
        if len(bad := objects.image[~np.isfinite(objects.box).all(axis=1)]):
            raise InputError(f"{self.name}: a box of image {self.images.id[bad[0]]} is not a finite number.")

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        counts = [
            f"{len(rows):,} {name}"
            for name in (*TABLES, "categories", "predicates")
            if len(rows := getattr(self, name))
        ]
        return f"<AnnotationSet {self.name}: {', '.join(counts)}>"

    def to_pandas(self) -> dict[str, "pd.DataFrame"]:
        """Each table, by name. Categories and predicates have their names beside their numbers."""
        frames = {name: getattr(self, name).to_pandas() for name in TABLES}
        frames["objects"]["category_name"] = np.array(self.categories, TEXT)[self.objects.category]
        frames["relationships"]["predicate_name"] = np.array(self.predicates, TEXT)[self.relationships.predicate]
        return frames

    def region_ids(self) -> np.ndarray:
        """[objects] from the images' keys and the boxes as they are now."""
        return region_ids(self.images.key, self.objects.box, self.objects.image)

    @cached_property
    def objects_by_image(self) -> list[np.ndarray]:
        return group_rows(self.objects.image, len(self.images))

    @cached_property
    def expressions_by_image(self) -> list[np.ndarray]:
        return group_rows(self.objects.image[self.expressions.object], len(self.images))

    @cached_property
    def relationships_by_image(self) -> list[np.ndarray]:
        return group_rows(self.objects.image[self.relationships.subject], len(self.images))

    @cached_property
    def image_rows(self) -> dict[str, int]:
        return {image_id: row for row, image_id in enumerate(self.images.id)}

    def objects_of(self, image_id: str | int) -> Objects:
        """The objects of the image with this dataset id."""
        if str(image_id) not in self.image_rows:
            raise InputError(f"{self.name} has no image {image_id}.")
        return self.objects.take(self.objects_by_image[self.image_rows[str(image_id)]])

    def evaluation_images(self) -> set[str]:
        """Ids of the images that a split other than train uses."""
        held_out = self.images.split != TRAIN
        held_out[self.objects.image[self.expressions.object[self.expressions.split != TRAIN]]] = True
        return set(self.images.id[held_out])

    def keep_images(self, keep: np.ndarray) -> Self:
        """The set cut down to the images where the boolean `keep` holds."""
        kept = keep[self.objects.image]
        image_row, object_row = np.cumsum(keep) - 1, np.cumsum(kept) - 1

        def follow(table: OnObjects, *pointers: str) -> OnObjects:
            table = table.take(kept[table.object])
            return table.replace(**{name: object_row[getattr(table, name)] for name in pointers})

        objects = self.objects.take(kept)
        return self.replace(
            images=self.images.take(keep),
            objects=objects.replace(image=image_row[objects.image]),
            expressions=follow(self.expressions, "object"),
            relationships=follow(self.relationships, "subject", "object"),
            proposals=follow(self.proposals, "object"),
        )
