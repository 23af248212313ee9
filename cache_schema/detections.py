"""A dataset's detections: which of its images were detected on, what was found there, and by what."""

from dataclasses import dataclass

import numpy as np

from .annotations import DETECTIONS_SUFFIX, AnnotationSet
from .reader import Cache
from .recipe import TrainedOn


@dataclass(frozen=True)
class Detected:
    annotations: AnnotationSet  # the set NAME.detections
    detected_on: np.ndarray  # [the dataset's images] False: never tried on this photo, which is not a miss
    rows: list[np.ndarray]  # for each of the dataset's images, its rows of `annotations.objects`

    @property
    def trained_on(self) -> TrainedOn:
        """What made the boxes had seen. Of an imported file, that is unknown."""
        trained_on: TrainedOn = self.annotations.notes.get("trained_on", "unknown")
        return trained_on

    @property
    def origin(self) -> str:
        notes = self.annotations.notes
        return str(notes.get("detections_file") or notes.get("detector") or self.annotations.name)


def detections_of(cache: Cache, dataset: AnnotationSet) -> Detected | None:
    """None if the cache has no detections for the dataset."""
    if (name := dataset.name + DETECTIONS_SUFFIX) not in cache.sets:
        return None
    found = cache.annotations(name)
    image = np.array([found.image_rows.get(image_id, -1) for image_id in dataset.images.id], np.int64)
    detected_on = (np.append(found.images.key, "")[image] == dataset.images.key) & (dataset.images.key != "")
    nothing = np.zeros(0, np.int64)
    return Detected(
        found, detected_on, [found.objects_by_image[i] if on else nothing for i, on in zip(image, detected_on)]
    )
