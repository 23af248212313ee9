"""The first stage of an extraction: the sets that it is about, from their files or from the cache."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet
from roicache.cache_schema.pixels import NO_FILE
from roicache.cache_schema.selection import limit_images, same_images
from roicache.cache_schema.store.sets import StoredSet
from roicache.cache_schema.store.snapshot import Snapshot
from roicache.runtime.errors import DamagedCacheError, InputError, unknown_name
from roicache.runtime.families import FAMILIES, default_data

from .datasets import annotations_changed, dataset_names, read_dataset
from .datasets.detections import read_detections
from .datasets.files import MissingDataError
from .datasets.scanning import Scanner
from .hub_detections import is_hub_detector
from .settings import DataSettings, ExtractSettings


@dataclass
class Inputs:
    """Every set is cut to the limit."""

    datasets: list[AnnotationSet] = field(default_factory=list)  # read from their files
    imported: list[AnnotationSet] = field(default_factory=list)  # their detections, from a file
    stored: list[AnnotationSet] = field(default_factory=list)  # taken from the cache, where they stay as they are

    @property
    def all_datasets(self) -> list[AnnotationSet]:
        return [*self.datasets, *self.stored]


def dataset_of(annotations: AnnotationSet) -> str:
    return annotations.name.removesuffix(DETECTIONS_SUFFIX)


def read_datasets(settings: DataSettings) -> list[AnnotationSet]:
    limits = (settings.max_objects, settings.max_predicates)
    return [
        read_dataset(name, settings.data or default_data(name), *limits) for name in dataset_names(settings.dataset)
    ]


def read_inputs(settings: ExtractSettings, snapshot: Snapshot) -> Inputs:
    """With no dataset and no folder given, the cache's own sets: read again where their files are still there."""
    inputs = Inputs()
    if settings.dataset or settings.data or not snapshot.sets:
        names = dataset_names(settings.dataset or DataSettings.dataset)
        inputs.datasets = [_read(name, settings, snapshot) for name in names]
    else:
        for name in main_sets(snapshot):
            with contextlib.suppress(MissingDataError):
                if name in FAMILIES and snapshot.sets[name].root:
                    inputs.datasets.append(_read(name, settings, snapshot))
                    continue
            inputs.stored.append(snapshot.annotations(name))
    imported = list(_imported(settings, inputs, snapshot))
    inputs.datasets = [limit_images(dataset, settings.limit) for dataset in inputs.datasets]
    inputs.stored = [limit_images(dataset, settings.limit) for dataset in inputs.stored]
    limited = {dataset.name + DETECTIONS_SUFFIX: dataset for dataset in inputs.all_datasets}
    inputs.imported = [cut for found in imported if len((cut := same_images(found, limited[found.name])).images)]
    return inputs


def stored_inputs(settings: ExtractSettings, snapshot: Snapshot) -> Inputs:
    """Without annotation files. A set that was stored without its images is scanned, like one that was just read."""
    names = [name.strip() for name in settings.dataset.split(",")] if settings.dataset else main_sets(snapshot)
    inputs = Inputs()
    for name in names:
        if name not in snapshot.sets:
            raise unknown_name(f"set in {snapshot.storage.url}", name, snapshot.sets)
        dataset = limit_images(snapshot.annotations(name), settings.limit)
        dataset = dataset.replace(root=str(Path(settings.data).expanduser().absolute())) if settings.data else dataset
        if not (has_no_file(dataset).any() and not snapshot.taps_of(name)):
            inputs.stored.append(dataset)
            continue
        inputs.datasets.append(_unscanned(dataset))
        if (name := name + DETECTIONS_SUFFIX) in snapshot.sets:
            inputs.imported.append(
                _unscanned(same_images(snapshot.annotations(name), dataset)).replace(root=dataset.root)
            )
    return inputs


def main_sets(snapshot: Snapshot) -> list[str]:
    """All but the detections of another set."""
    return [name for name in snapshot.sets if not any(name == each + DETECTIONS_SUFFIX for each in snapshot.sets)]


def source_of(stored: StoredSet) -> str:
    """The --data that a set was read from."""
    return str(stored.notes.get("read_with", {}).get("data", stored.root))


def has_no_file(dataset: AnnotationSet) -> np.ndarray:
    return np.array([key.endswith(NO_FILE) for key in dataset.images.key], bool)


def _unscanned(dataset: AnnotationSet) -> AnnotationSet:
    """An absent image's size may be only the extent of its boxes."""
    return dataset.replace(images=dataset.images.replace(size=dataset.images.size * ~has_no_file(dataset)[:, None]))


def _read(name: str, settings: ExtractSettings, snapshot: Snapshot) -> AnnotationSet:
    recorded, folders = dict[str, int](), [default_data(name)]
    if (stored := snapshot.sets.get(name)) and stored.root:
        # Formats 1 to 3 record no options, but the number of labels gives the same ones again.
        counts = {"max_objects": len(stored.categories), "max_predicates": len(stored.predicates)}
        is_same_folder = settings.data is None or Path(settings.data).absolute() == Path(stored.root)
        recorded = stored.notes.get("read_with") or (counts if is_same_folder else {})
        folders.insert(0, source_of(stored))
    folders += [source_of(other) for other in snapshot.sets.values() if FAMILIES.get(other.name) == FAMILIES[name]]
    folder = settings.data or next((each for each in folders if each and Path(each).exists()), folders[0])
    objects, predicates = (
        recorded.get(key, getattr(DataSettings, key)) if getattr(settings, key) is None else getattr(settings, key)
        for key in ("max_objects", "max_predicates")
    )
    return read_dataset(name, folder, objects, predicates)


def _imported(settings: ExtractSettings, inputs: Inputs, snapshot: Snapshot) -> Iterator[AnnotationSet]:
    """From the file that is given, else from those that a dataset's detections came from, if they are still there."""
    if settings.detections and not is_hub_detector(settings.detections):
        datasets = inputs.all_datasets
        before = [_recorded_import(snapshot, dataset.name) for dataset in datasets]
        path = Path(settings.detections).expanduser()
        classes = next((classes for file, classes in filter(None, before) if file == path.absolute()), None)
        yield from read_detections(path, datasets, settings.detection_classes or classes)
    elif not settings.detections and not settings.detect:
        by_file: dict[tuple[Path, str | None], list[AnnotationSet]] = {}
        for dataset in inputs.datasets:
            if (recorded := _recorded_import(snapshot, dataset.name)) and recorded[0].is_file():
                stored = snapshot.sets[dataset.name + DETECTIONS_SUFFIX]
                # In another folder the same ids may be other photos. The cache's boxes stay on those that are not.
                if Path(stored.root).resolve() == Path(dataset.root).resolve() or annotations_changed(stored.notes):
                    by_file.setdefault(recorded, []).append(dataset)
        for (path, classes), datasets in by_file.items():
            try:
                yield from read_detections(path, datasets, settings.detection_classes or classes)
            except InputError as error:
                remedy = f"`roicache remove --set {datasets[0].name}{DETECTIONS_SUFFIX}` forgets them"
                raise InputError(f"The cache's detections cannot be read again ({remedy}): {error}") from None


def _recorded_import(snapshot: Snapshot, dataset: str) -> tuple[Path, str | None] | None:
    stored = snapshot.sets.get(dataset + DETECTIONS_SUFFIX)
    options = stored.notes.get("read_with", {}) if stored else {}
    return (Path(options["detections"]), options.get("detection_classes")) if "detections" in options else None


def scanned(inputs: Inputs, snapshot: Snapshot | None = None, needs_pixels: bool = True) -> Inputs:
    """With each image's key and size. Files that the cache knows are not read again."""
    scanner, roots = Scanner(needs_pixels), {dataset.root for dataset in inputs.datasets}
    for stored in snapshot.sets.values() if snapshot else ():
        try:
            if stored.root in roots:
                scanner.remember(stored.root, stored.images())
        except DamagedCacheError:  # that only costs time, and the set may be about to be replaced
            continue
    result = Inputs(list(map(scanner.scan, inputs.datasets)), list(map(scanner.scan, inputs.imported)), inputs.stored)
    for dataset in (*result.datasets, *result.imported):
        errors, advice = dataset.images.error, " `--taps none` stores the annotations alone."
        stop_if_most_failed(errors[errors != ""].tolist(), len(errors), f" of {dataset.name} in {dataset.root}", advice)
    return result


def stop_if_most_failed(reasons: Sequence[str], tried: int, where: str = "", advice: str = "") -> None:
    if 2 * len(reasons) > tried:
        raise InputError(
            f"{len(reasons):,} of {tried:,} images{where} cannot be used. The first: {reasons[0]}.{advice}"
        )
