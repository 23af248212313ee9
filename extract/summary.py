"""What an extraction did, or in a dry run would do."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.store.snapshot import Snapshot

from .inputs import dataset_of
from .workers.plan import JobGroup, expected_bytes


@dataclass(kw_only=True)
class Summary:
    cache: str
    images: int  # that the datasets hold
    empty_images: int = 0  # of those, the ones without a box,
    cached_images: int = 0  # and the others that needed nothing
    computed_images: int = 0
    computed_regions: int = 0
    computed_taps: list[str] = field(default_factory=list)
    changed_sets: list[str] = field(default_factory=list)
    expected_bytes: int = 0
    wrong_stated_sizes: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # "set/image id" -> reason
    remarks: list[str] = field(default_factory=list)

    def note_failures(self, sets: Sequence[AnnotationSet]) -> None:
        """An image that fails in a set and in its detections is listed once."""
        for each in sets:
            images = each.images
            self.failed |= {f"{dataset_of(each)}/{i}": error for i, error in zip(images.id, images.error) if error}


def summarise_plan(
    groups: Sequence[JobGroup],
    datasets: Sequence[AnnotationSet],
    detections: Sequence[AnnotationSet],
    snapshot: Snapshot,
) -> Summary:
    sets, planned = (*datasets, *detections), {job.key for group in groups for job in group.jobs}
    idle = {key for dataset in datasets for key in dataset.images.key if key} - planned
    boxed = {key for each in sets for key in each.images.key[np.unique(each.objects.image)]}
    summary = Summary(
        cache=snapshot.storage.url,
        images=len({(dataset.root, image_id) for dataset in datasets for image_id in dataset.images.id}),
        empty_images=len(idle - boxed),
        cached_images=len(idle & boxed),
        computed_images=len(planned),
        computed_regions=sum(len(job.boxes) for group in groups for job in group.jobs),
        computed_taps=list(dict.fromkeys(tap for group in groups for tap in group.taps)),
        expected_bytes=expected_bytes(groups, snapshot),
        wrong_stated_sizes=sum(dataset.notes.get("wrong_stated_sizes", 0) for dataset in datasets),
        remarks=list(dict.fromkeys(remark for each in sets for remark in each.notes.get("remarks", ()))),
    )
    summary.note_failures(sets)
    return summary
