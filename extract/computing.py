"""Work for the cluster: trying a backbone, and turning planned jobs into parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.ids import region_ids
from roicache.cache_schema.store.encoding import EncodedImage
from roicache.cache_schema.store.part_writer import PartPlan
from roicache.cache_schema.writer import Writer
from roicache.runtime.terminal import say

from .backbones.protocol import BackboneSpec
from .inputs import stop_if_most_failed
from .networks import Backbones
from .workers import tasks
from .workers.cluster import Cluster
from .workers.jobs import ImageJob, Probe, batch_order, worth_tuning
from .workers.plan import JobGroup, plan_parts

_ENOUGH_TO_JUDGE = 32
_PRECISION_SAMPLES = 3
_DETECTION_COST = 10  # the host's work for an image's detections, in images with given boxes


@dataclass(frozen=True)
class Prober:
    """Tries a backbone on a few of a dataset's images."""

    cluster: Cluster
    dataset: AnnotationSet
    grid: int | None
    detector: BackboneSpec | None  # this one is also tried on detecting

    def __call__(self, spec: BackboneSpec, taps: Sequence[str], precision: str) -> Probe:
        images, objects, readable = (
            self.dataset.images,
            self.dataset.objects,
            np.flatnonzero(self.dataset.images.key != ""),
        )
        samples = [
            ImageJob(
                key=images.key[row],
                path=str(Path(self.dataset.root, images.file[row])),
                size=tuple(images.size[row].tolist()),
                boxes=objects.box[objects.image == row],
                taps=(),
                detect=spec is self.detector,
            )
            for row in readable[:: max(len(readable) // _PRECISION_SAMPLES, 1)][:_PRECISION_SAMPLES]
        ]
        found = self.cluster.call(tasks.probe, spec, taps, precision, samples, self.grid)
        if found.note:
            say(found.note)
        return found


def compute(
    groups: Sequence[JobGroup],
    writer: Writer,
    backbones: Backbones,
    cluster: Cluster,
    part_images: int | None = None,
    cached_images: int = 0,
) -> dict[str, str]:
    """Returns the reason for each image that could not be decoded, by key. It stops if that is most of them."""
    parts = _tasks([group for group in groups if group.taps or group.detector], writer, backbones, cluster, part_images)
    for group in (group for group in groups if not group.taps and not group.detector):
        writer.write_encoded((EncodedImage(key=job.key, boxes=job.boxes, chunks={}) for job in group.jobs), ())
    failures: dict[str, str] = {}
    if parts:
        _announce(parts, cluster)
        tried = cached_images
        for done, (task, failed) in enumerate(cluster.extract(parts), 1):
            failures, tried = failures | failed, tried + len(task.jobs)
            if done == len(parts) or tried >= _ENOUGH_TO_JUDGE:
                stop_if_most_failed(list(failures.values()), tried)
    if groups:
        writer.refresh()
    return failures


def with_failures(sets: Sequence[AnnotationSet], failures: Mapping[str, str]) -> list[AnnotationSet]:
    """The images that could not be decoded get their error, and lose their key."""

    def marked(annotations: AnnotationSet) -> AnnotationSet:
        images = annotations.images
        error = [failures.get(key, error) for key, error in zip(images.key, images.error)]
        keys = ["" if key in failures else key for key in images.key]
        return annotations.replace(images=images.replace(error=error, key=keys))

    return list(map(marked, sets) if failures else sets)


def _tasks(
    groups: Sequence[JobGroup], writer: Writer, backbones: Backbones, cluster: Cluster, part_images: int | None
) -> list[tasks.PartTask]:
    snapshot, jobs, planned = writer.snapshot, [job for group in groups for job in group.jobs], []
    if jobs:
        cluster.scale(sum(_DETECTION_COST if job.detect else 1 for job in jobs))
    for group in groups:
        recipes = {tap: snapshot.recipes[tap] for tap in group.taps}
        networks = backbones.networks(recipes, snapshot.detectors.get(group.detector))
        tunes = worth_tuning(jobs, workers := cluster.workers)
        for part in plan_parts(sorted(group.jobs, key=batch_order(networks)), len(jobs), workers, part_images):
            known = snapshot.known.only(_ids(part))
            plan = PartPlan(name=next(writer.part_names), recipes=recipes, known=known, detector=group.detector)
            planned.append(
                tasks.PartTask(url=writer.storage.url, part=plan, networks=networks, jobs=part, tune=tunes(part))
            )
    return planned


def _ids(jobs: Sequence[ImageJob]) -> np.ndarray:
    image = np.arange(len(jobs)).repeat([len(job.boxes) for job in jobs])
    return region_ids([job.key for job in jobs], np.concatenate([job.boxes for job in jobs]), image)


def _announce(parts: Sequence[tasks.PartTask], cluster: Cluster) -> None:
    networks = dict.fromkeys(f"{each.spec.label} in {each.precision}" for task in parts for each in task.networks)
    images = len({job.key for task in parts for job in task.jobs})
    others = f" and {cluster.workers - 1} more workers" if cluster.workers > 1 else ""
    say(f"Extracting {images:,} images on {cluster.call(tasks.name_device)}{others}, with {', '.join(networks)}.")
