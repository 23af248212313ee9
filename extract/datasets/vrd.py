"""The Visual Relationship Detection dataset."""

import msgspec

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.labels import clean_label

from .coco import Box
from .files import DataFolder, read_json
from .matching import locate_images
from .triplets import Triplet, TripletCollector

_FOLDERS = ("json_dataset", "")


class _End(msgspec.Struct, gc=False):
    category: int
    bbox: Box


class _Row(msgspec.Struct, gc=False):
    predicate: int
    subject: _End
    object: _End

    def triplet(self) -> Triplet:
        return (self.subject.category, *self.subject.bbox), self.predicate, (self.object.category, *self.object.bbox)


def read_vrd(name: str, data: DataFolder) -> AnnotationSet:
    collector = TripletCollector("vrd")
    for split in ("train", "test"):
        path = data.find(f"annotations_{split}.json", _FOLDERS)
        for file, rows in sorted(read_json(path, dict[str, list[_Row] | None]).items()):
            collector.add_image(file.strip(), file, split, (row.triplet() for row in rows or ()))
    categories, predicates = (
        [clean_label(label) for label in read_json(data.find(file, _FOLDERS), list[str])]
        for file in ("objects.json", "predicates.json")
    )
    dataset = collector.finish(name, categories, predicates)
    folders = [(f"sg_dataset/sg_{split}_images", f"sg_{split}_images", "images") for split in dataset.images.split]
    return dataset.replace(images=locate_images(dataset.images, data.root, folders.__getitem__))
