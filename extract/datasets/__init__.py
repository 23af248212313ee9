"""Dataset readers. Each turns a folder in the dataset's native layout into an `AnnotationSet`."""

import os
from pathlib import Path

from roicache.cache_schema.annotations import AnnotationSet
from roicache.runtime.errors import InputError, unknown_name
from roicache.runtime.families import FAMILIES

from ..settings import DataSettings
from .files import DataFolder, MissingDataError, annotations_changed
from .own import export_folder, read_custom, read_folder
from .refcoco import VARIANTS, read_refcoco
from .visual_genome import read_raw, read_vg150, read_vtranse
from .vrd import read_vrd

__all__ = ["annotations_changed", "dataset_names", "read_dataset"]

_READERS = {
    **dict.fromkeys(VARIANTS, read_refcoco),
    "vg-vtranse": read_vtranse,
    "vg150": read_vg150,
    "vrd": read_vrd,
    "images": read_folder,
}


def dataset_names(text: str) -> list[str]:
    """A comma-separated list, checked."""
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",") if name.strip()))
    for name in names or [text]:
        if name not in FAMILIES:
            raise unknown_name("dataset", name, FAMILIES)
    return names


def read_dataset(
    name: str,
    root: str | os.PathLike[str],
    max_objects: int = DataSettings.max_objects,
    max_predicates: int = DataSettings.max_predicates,
) -> AnnotationSet:
    """Annotations only: no image is decoded. The two limits apply to raw Visual Genome; 0 keeps every label."""
    (name,) = dataset_names(name)
    path = Path(root).expanduser().absolute()
    given = path if name == "custom" and path.is_file() else None
    if not given and not path.is_dir():
        raise MissingDataError(f"{path} is not a folder. DATA (--data) names the folder that holds {name}.")
    data = DataFolder(export_folder(given) if given else path)
    try:
        if name == "vg":
            dataset = read_raw(name, data, max_objects, max_predicates)
        else:
            dataset = read_custom(name, data, given) if name == "custom" else _READERS[name](name, data)
    except OverflowError as error:
        raise InputError(f"An id or size in {path} is out of range: {error}.") from None
    if not len(dataset.images):
        raise InputError(f"{path} holds no images of {name}.")
    read_with = {"data": str(path), "max_objects": max_objects, "max_predicates": max_predicates}
    notes = {**dataset.notes, "read_with": read_with, "annotation_files": data.stamps}
    return dataset.replace(root=str(data.root), notes=notes)
