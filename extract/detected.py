"""What finds each dataset's boxes, and the sets that are made from what it found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet, Objects, Proposals
from roicache.cache_schema.boxes import iou
from roicache.cache_schema.recipe import Recipe, fingerprint
from roicache.cache_schema.selection import same_images
from roicache.cache_schema.store.parts import Part
from roicache.cache_schema.store.sets import detector_notes
from roicache.cache_schema.store.snapshot import Snapshot
from roicache.cache_schema.writer import Writer
from roicache.runtime.terminal import say

from .hub_detections import DEFAULT_DETECTOR, hub_detections, is_hub_detector
from .inputs import Inputs, dataset_of
from .networks import Backbones
from .settings import ExtractSettings
from .taps import rcnn_recipes
from .workers.cluster import Cluster

if TYPE_CHECKING:
    from .backbones.rcnn.spec import DetectorSpec

PROPOSAL_IOU = 0.7
_FILE_NOTES = ("read_with", "annotation_files")  # by which a file of detections is read again


@dataclass
class Detectors:
    """By dataset. One whose detections come from a file, or that has none, is in neither."""

    hub: dict[str, str] = field(default_factory=dict)  # hf://REPO or a folder
    rcnn: dict[str, str] = field(default_factory=dict)  # the fingerprint of its model
    asked: "DetectorSpec | None" = None  # the R-CNN that the settings ask to detect

    @property
    def datasets(self) -> set[str]:
        return {*self.hub, *self.rcnn}


def choose_detectors(
    settings: ExtractSettings, snapshot: Snapshot, inputs: Inputs, rcnn: "DetectorSpec | None", backbones: Backbones
) -> Detectors:
    """The settings', else the one that has detected on the dataset before. A plain folder always needs one."""
    chosen, undecided = Detectors(), []
    if settings.detections:
        names = [dataset.name for dataset in inputs.all_datasets]
        return Detectors(hub=dict.fromkeys(names, settings.detections) if is_hub_detector(settings.detections) else {})
    for name in (dataset.name for dataset in (*inputs.datasets, *(inputs.stored if settings.detect else ()))):
        stored = snapshot.sets.get(name + DETECTIONS_SUFFIX)
        notes = stored.full_notes(snapshot.legacy) if stored else {}
        if "detector_identity" in notes:
            chosen.hub[name] = notes["detector"]
        elif notes.get("rcnn", "") in snapshot.detectors:
            chosen.rcnn[name] = notes["rcnn"]
        if settings.detect or (name == "images" and not stored):
            undecided.append(name)
    if undecided and not rcnn and (recipes := rcnn_recipes(snapshot)) and not set(undecided) <= chosen.rcnn.keys():
        rcnn = backbones.rcnn(recipes[0])
        backbones.add([rcnn])
    if undecided and rcnn and rcnn.has_heads:
        chosen.asked, chosen.rcnn = rcnn, chosen.rcnn | dict.fromkeys(undecided, fingerprint(rcnn.identity))
        chosen.hub = {name: source for name, source in chosen.hub.items() if name not in undecided}
    elif defaulted := [name for name in undecided if name not in chosen.hub and name not in chosen.rcnn]:
        say(f"{'The R-CNN is only a trunk, so b' if rcnn else 'B'}oxes come from {DEFAULT_DETECTOR}, trained on COCO.")
        chosen.hub |= dict.fromkeys(defaulted, DEFAULT_DETECTOR)
    return chosen


def known_detections(
    settings: ExtractSettings, inputs: Inputs, detectors: Detectors, writer: Writer, cluster: Cluster
) -> list[AnnotationSet]:
    """The boxes that need no R-CNN: a file's, those that the cache has, or a hub detector's, which runs here."""
    found, pending = list(inputs.imported), dict[str, list[AnnotationSet]]()
    for dataset in inputs.all_datasets:
        if dataset.name in detectors.rcnn or dataset.name in map(dataset_of, inputs.imported):
            continue
        stored, source = _stored_detections(dataset, writer.snapshot), detectors.hub.get(dataset.name)
        # A folder's files may have changed, so a detector in one is always asked.
        is_same = stored and source and "://" in source and stored.notes.get("detector") == source
        if source and not (stored and is_same and len(stored.images) == len(dataset.images)):
            pending.setdefault(source, []).append(dataset)
        elif stored:
            found.append(stored)
    for source, datasets in () if settings.dry_run else pending.items():
        writer.start()
        cluster.scale(sum(len(dataset.images) for dataset in datasets))
        found += hub_detections(source, datasets, writer.storage, settings.device, settings.precision, cluster.map)
    return found


def _stored_detections(dataset: AnnotationSet, snapshot: Snapshot) -> AnnotationSet | None:
    """What the cache has on the dataset's images, but for photos that were replaced."""
    if (name := dataset.name + DETECTIONS_SUFFIX) not in snapshot.sets:
        return None
    found = same_images(snapshot.annotations(name), dataset)
    now = dataset.images.take([dataset.image_rows[image_id] for image_id in found.images.id])
    is_same = (now.key == found.images.key) | (now.key == "")
    if found.root != dataset.root and not (len(is_same) and is_same.all()):  # their file describes other photos
        found = found.replace(notes={key: value for key, value in found.notes.items() if key not in _FILE_NOTES})
    return found.replace(images=found.images.replace(file=now.file), root=dataset.root).keep_images(is_same)


def _rcnn_detections(dataset: AnnotationSet, snapshot: Snapshot, detector: Recipe, classes: list[str]) -> AnnotationSet:
    """On the images that it has detected on so far, and those that cannot be read."""
    detected, tables = snapshot.detected(fingerprint(detector.model)), []
    for image, key in enumerate(dataset.images.key):
        if key in detected:
            part, row = detected[key]
            found = part.detections.take(part.images.span("detections", row))
            columns = {"category": found.category, "score": found.score, "mask": found.mask}
            tables.append(Objects(image=np.full(len(found), image), box=part.boxes[found.region], **columns))
    limit = {key: value for key, value in dataset.notes.items() if key == "limited_from"}
    return AnnotationSet(
        name=dataset.name + DETECTIONS_SUFFIX,
        images=dataset.images,
        objects=Objects.concatenate(tables),
        categories=classes,
        root=dataset.root,
        notes=detector_notes(detector, dataset.name) | limit,
    ).keep_images(np.array([not key or key in detected for key in dataset.images.key], bool))


def rcnn_sets(datasets: Sequence[AnnotationSet], snapshot: Snapshot, detectors: Detectors) -> Iterator[AnnotationSet]:
    for dataset in datasets:
        if detector := detectors.rcnn.get(dataset.name):
            is_asked = detectors.asked is not None and fingerprint(detectors.asked.identity) == detector
            stored = snapshot.sets.get(dataset.name + DETECTIONS_SUFFIX)
            classes = (
                detectors.asked.class_names if detectors.asked and is_asked else stored.categories if stored else []
            )
            yield _rcnn_detections(dataset, snapshot, snapshot.detectors[detector], classes)


def with_proposals(dataset: AnnotationSet, snapshot: Snapshot, detector: str | None) -> AnnotationSet:
    """Parts keep all of an image's proposals, so a box that is annotated later finds its own without the detector."""
    detected: dict[str, tuple[Part, int]] = {}
    for each in [detector] if detector else snapshot.detectors:
        detected |= snapshot.detected(each)
    tables = []
    for key, objects in zip(dataset.images.key, dataset.objects_by_image) if detected else ():
        if key in detected:
            part, row = detected[key]
            proposals = part.proposals[part.images.span("proposals", row)]
            owner, proposal = np.nonzero(iou(dataset.objects.box[objects, None], proposals) > PROPOSAL_IOU)
            tables.append(Proposals(object=objects[owner], box=proposals[proposal]))
    return dataset.replace(proposals=Proposals.concatenate(tables)) if tables else dataset
