"""What has to be computed, cut into tasks of one part each."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.recipe import MAP_TAP, Recipe, is_vector
from roicache.cache_schema.store.part_writer import PART_IMAGES, PART_REGIONS
from roicache.cache_schema.store.snapshot import Snapshot

from .jobs import ImageJob

_MIN_PART_IMAGES = 32
_PARTS_PER_WORKER = 8  # so that workers end together and a crash loses little
_EXPECTED_DETECTIONS = 30
_NO_BOXES = np.zeros((0, 4), np.float32)


@dataclass(frozen=True)
class WantedSet:
    """A set, and what the cache should have for it."""

    annotations: AnnotationSet
    taps: Sequence[str]
    detector: str = ""  # the fingerprint of an R-CNN that should have detected on each of its images


@dataclass(frozen=True)
class JobGroup:
    """Jobs whose regions get the same taps, and so can share a part."""

    taps: tuple[str, ...]  # with `map`, if any of them wants it
    detector: str
    jobs: list[ImageJob]


def plan_images(wanted: Sequence[WantedSet], snapshot: Snapshot) -> list[JobGroup]:
    """The images that lack a tap of a region, their map or their detections."""
    blank: dict[str, ImageJob] = {}  # by key; its file is that of the first set that has the image
    for each in wanted:
        images, root = each.annotations.images, each.annotations.root
        for key, file, (width, height) in zip(images.key, images.file, images.size.tolist()):
            if key and key not in blank:
                blank[key] = ImageJob(key, os.path.join(root, file), (width, height), _NO_BOXES, ())  # noqa: PTH118 (far quicker)
    jobs: dict[str, dict[tuple[tuple[str, ...], str], ImageJob]] = {}  # by key, then by region taps and detector
    for key, taps, boxes in _lacking_regions(wanted, snapshot, list(blank)):
        jobs.setdefault(key, {})[taps, ""] = replace(blank[key], boxes=boxes, taps=taps)
    for each in (each for each in wanted if each.detector):
        taps, detected = _region_taps(each.taps, snapshot), snapshot.detected(each.detector)
        for key in (key for key in each.annotations.images.key if key and key not in detected):
            if not any(detector == each.detector for _, detector in jobs.setdefault(key, {})):
                jobs[key][taps, each.detector] = replace(jobs[key].pop((taps, ""), blank[key]), taps=taps, detect=True)
    for key in _lacking_maps(wanted, snapshot):
        kind, job = next(iter(jobs.setdefault(key, {}).items()), (((), ""), blank[key]))
        jobs[key][kind] = replace(job, taps=(*job.taps, MAP_TAP))
    groups: dict[tuple[tuple[str, ...], str], list[ImageJob]] = {}
    for kind, job in (item for kinds in jobs.values() for item in kinds.items()):
        groups.setdefault(kind, []).append(job)
    return [JobGroup(max((job.taps for job in alike), key=len), kind[1], alike) for kind, alike in groups.items()]


def _region_taps(taps: Sequence[str], snapshot: Snapshot) -> tuple[str, ...]:
    return tuple(tap for tap in snapshot.recipes if tap in taps and tap != MAP_TAP)


def _lacking_regions(
    wanted: Sequence[WantedSet], snapshot: Snapshot, keys: list[str]
) -> Iterator[tuple[str, tuple[str, ...], np.ndarray]]:
    """An image's key, some taps, and the [N, 4] distinct boxes that lack just those. A new box may lack none."""
    bits = {tap: 1 << place for place, tap in enumerate((None, *snapshot.recipes))}
    places, columns = {key: place for place, key in enumerate(keys)}, []
    for each in wanted:
        objects, ids = each.annotations.objects, each.annotations.region_ids()
        numbers = snapshot.find(ids)
        lacks = np.sum(
            [bits[t] * ~snapshot.has(t, numbers) for t in (None, *_region_taps(each.taps, snapshot))], axis=0
        )
        rows = (lacks > 0) & (ids >= 0)
        image = np.array([places.get(key, -1) for key in each.annotations.images.key], np.int64)[objects.image[rows]]
        columns.append((ids[rows], lacks[rows], image, objects.box[rows]))
    if not sum(len(column[0]) for column in columns):
        return
    ids, lacks, image, boxes = map(np.concatenate, zip(*columns))
    _, first, region = np.unique(ids, return_index=True, return_inverse=True)
    np.bitwise_or.at(lacks, first[region], lacks.copy())
    lacks >>= 1  # whether the box itself is new makes no difference to the work
    first = first[np.lexsort((first, lacks[first], image[first]))]
    starts = np.flatnonzero(np.diff(image[first], prepend=-1) | np.diff(lacks[first], prepend=-1))
    for start, end in itertools.pairwise([*starts.tolist(), len(first)]):
        row = first[start]
        taps = tuple(tap for tap in snapshot.recipes if int(lacks[row]) << 1 & bits[tap])
        yield keys[image[row]], taps, boxes[first[start:end]]


def _lacking_maps(wanted: Sequence[WantedSet], snapshot: Snapshot) -> list[str]:
    """Only an image with regions has a map."""
    keys: dict[str, None] = {}
    for each in (each for each in wanted if MAP_TAP in each.taps):
        images, detected = each.annotations.images, snapshot.detected(each.detector) if each.detector else None
        counts = np.bincount(each.annotations.objects.image, minlength=len(images))
        will_have = (count or (detected is not None and key not in detected) for key, count in zip(images.key, counts))
        keys |= dict.fromkeys(
            key for key, has in zip(images.key, will_have) if key and has and key not in snapshot.maps
        )
    return list(keys)


def plan_parts(jobs: Iterable[ImageJob], total: int, workers: int, part_images: int | None) -> list[list[ImageJob]]:
    """`total` is the number of jobs in the whole extraction."""
    size = part_images or min(max(total // (_PARTS_PER_WORKER * workers), _MIN_PART_IMAGES), PART_IMAGES)
    parts: list[list[ImageJob]] = []
    regions = 0
    for job in jobs:
        if not parts or len(parts[-1]) >= size or regions + len(job.boxes) > PART_REGIONS:
            parts.append([])
            regions = 0
        parts[-1].append(job)
        regions += len(job.boxes)
    return parts


def expected_bytes(groups: Sequence[JobGroup], snapshot: Snapshot) -> int:
    """From what a tap takes in the cache so far or, for a new one, from how such features compress on photos."""
    total = 0.0
    for group, tap in ((each, tap) for each in groups for tap in each.taps):
        parts, recipe = [part for part in snapshot.parts if tap in part.taps], snapshot.recipes[tap]
        if tap == MAP_TAP:
            count, stored = sum(tap in job.taps for job in group.jobs), len(snapshot.maps)
        else:
            count = sum(len(job.boxes) + _EXPECTED_DETECTIONS * job.detect for job in group.jobs)
            stored = sum(part.rows for part in parts)
        total += count * (sum(part.tap_bytes(tap) for part in parts) / stored if stored else _usual_bytes(tap, recipe))
    return int(total)


def _usual_bytes(tap: str, recipe: Recipe) -> float:
    """Of a region, or of the map of a 4:3 photo. VGG16's conv5_3 is mostly zeros."""
    is_vgg, shape = "VGG" in str(recipe.model.get("config", {}).get("backbone")), recipe.taps[tap]
    values: float = math.prod(shape)
    if tap == MAP_TAP:
        values *= 4 / 3 * (min(recipe.model["resize"]["scale"]) / (16 if is_vgg else 8)) ** 2
    share = 0.1 if is_vgg and not is_vector(shape) else 0.48 if "config" in recipe.model else 0.6
    share *= 0.7 if recipe.cell_step else 1 if recipe.mantissa_bits else 1.7
    return values * np.dtype(recipe.dtype).itemsize * share
