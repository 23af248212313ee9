"""`--detections hf://REPO`: a hub detector's boxes, found once for each image content.

They reach the cache as a set only once their features are stored. Until then each finished task is kept under
`found/`, so that a stopped extraction does not detect again.
"""

import base64
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet, Objects
from roicache.cache_schema.cleanup import FOUND
from roicache.cache_schema.pixels import UnreadableImageError, load_pixels
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.store.storage import Storage
from roicache.cache_schema.store.zarr_format import METADATA, group_metadata, parse_record
from roicache.runtime.errors import RoicacheError
from roicache.runtime.pretrained import HUB
from roicache.runtime.terminal import progress, say
from roicache.runtime.threads import prefetch, usable_cores

if TYPE_CHECKING:
    from .backbones.hub.detector import Found, HubDetector, HubDetectorSpec
    from .backbones.protocol import Resized

DEFAULT_DETECTOR = "hf://facebook/detr-resnet-50"
_TASKS, _TASK_IMAGES = 100, (4, 256)
_CPU_PIXELS, _DEVICE_PIXELS = 400_000, 16_000_000
_COLUMNS = 6  # x1, y1, x2, y2, score, category


class _Image(NamedTuple):
    shape: float  # sorts photos that can share a batch side by side
    key: str
    path: str


@dataclass(frozen=True)
class DetectionTask:
    spec: "HubDetectorSpec"
    device: str
    precision: str
    images: Sequence[_Image]


class TaskResult(NamedTuple):
    rows: dict[str, np.ndarray]  # by image key, [N, 6]
    failures: dict[str, str]
    place: str  # the device and precision, in words


Runner = Callable[[Callable[[DetectionTask], TaskResult], Sequence[DetectionTask]], Iterable[TaskResult]]


def is_hub_detector(value: str) -> bool:
    return value.startswith(HUB) or Path(value).expanduser().is_dir()


def hub_detections(
    source: str,
    datasets: Sequence[AnnotationSet],
    storage: Storage,
    device: str = "auto",
    precision: str = "auto",
    run: Runner | None = None,
) -> list[AnnotationSet]:
    """The `.detections` set of each scanned dataset. An image that cannot be decoded has its `error` there."""
    from .backbones.hub.detector import HubDetectorSpec

    spec = HubDetectorSpec.resolve(source)
    images = {
        key: _Image(width / height, key, str(Path(dataset.root, file)))
        for dataset in datasets
        for key, file, (width, height) in zip(dataset.images.key, dataset.images.file, dataset.images.size.tolist())
        if key
    }
    known = _committed(Cache(storage.url), spec.identity)
    if images.keys() - known.keys():
        known = _kept(storage, spec.identity) | known
    failures: dict[str, str] = {}
    if missing := sorted(image for key, image in images.items() if key not in known):
        size = int(np.clip(len(missing) // _TASKS, *_TASK_IMAGES))
        tasks = [DetectionTask(spec, device, precision, missing[at : at + size]) for at in range(0, len(missing), size)]
        try:
            with progress("Detecting", len(images), "images", len(images) - len(missing)) as advance:
                for number, result in enumerate((run or map)(detect, tasks)):
                    if not number:
                        say(f"Detecting with {spec.source.removeprefix(HUB)} on {result.place}.")
                    _keep(storage, spec.identity, result.rows)
                    known |= result.rows
                    failures |= result.failures
                    advance(len(result.rows) + len(result.failures))
        finally:
            _detector.cache_clear()
    return [_as_set(dataset, spec, known, failures) for dataset in datasets]


@functools.lru_cache(maxsize=1)
def _detector(spec: "HubDetectorSpec", device: str, precision: str) -> "HubDetector":
    from roicache.runtime.device import choose_device

    from .backbones.hub.detector import HubDetector

    return HubDetector(spec, choose_device(device), precision)


def detect(task: DetectionTask) -> TaskResult:
    """Runs on a worker. Threads decode while the device computes."""
    from roicache.runtime.device import device_name

    detector = _detector(task.spec, task.device, task.precision)
    result = TaskResult({}, {}, f"{device_name(detector.device)} in {detector.precision}")
    is_cpu = detector.device.type == "cpu"

    def decode(image: _Image) -> "tuple[str, Resized] | None":
        try:
            resized = detector.resize(load_pixels(Path(image.path), image.key))
        except UnreadableImageError as error:
            result.failures[image.key] = str(error)
            return None
        result.rows[image.key] = np.zeros((0, _COLUMNS), np.float32)
        return (image.key, resized) if resized else None

    decoded = filter(None, prefetch(decode, task.images, *((2, 1) if is_cpu else (32, usable_cores()))))
    for shape, alike in itertools.groupby(decoded, lambda pair: pair[1].pixels.shape):
        size = max((_CPU_PIXELS if is_cpu else _DEVICE_PIXELS) // (shape[0] * shape[1]), 1)
        while batch := dict(itertools.islice(alike, size)):
            for key, found in zip(batch, _in_halves_if_need_be(detector, list(batch.values()))):
                result.rows[key] = np.column_stack(found).astype(np.float32)
    return result


def _in_halves_if_need_be(detector: "HubDetector", batch: "list[Resized]") -> "list[Found]":
    import torch

    try:
        return detector.run(batch)
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise RoicacheError("The detector does not fit in the GPU's memory. Try --device cpu.") from None
    half = len(batch) // 2
    return _in_halves_if_need_be(detector, batch[:half]) + _in_halves_if_need_be(detector, batch[half:])


def _as_set(
    dataset: AnnotationSet, spec: "HubDetectorSpec", known: Mapping[str, np.ndarray], failures: Mapping[str, str]
) -> AnnotationSet:
    images, none = dataset.images, np.zeros((0, _COLUMNS), np.float32)
    each = [known.get(key, none) for key in images.key]
    rows, owners = np.concatenate([none, *each]), np.repeat(np.arange(len(each)), [len(found) for found in each])
    return AnnotationSet(
        name=dataset.name + DETECTIONS_SUFFIX,
        images=images.replace(
            key=["" if key in failures else key for key in images.key],
            error=[failures.get(key, error) for key, error in zip(images.key, images.error)],
        ),
        objects=Objects(image=owners, box=rows[:, :4], score=rows[:, 4], category=rows[:, 5]),
        categories=spec.classes,
        root=dataset.root,
        notes={"detector": spec.source, "trained_on": spec.trained_on, "detector_identity": spec.identity},
    )


def _committed(cache: Cache, identity: str) -> dict[str, np.ndarray]:
    known: dict[str, np.ndarray] = {}
    for name, stored in cache.sets.items():
        if stored.notes.get("detector_identity") == identity:
            found = cache.annotations(name)
            rows = np.column_stack([found.objects.box, found.objects.score, found.objects.category]).astype(np.float32)
            known |= {key: rows[own] for key, own in zip(found.images.key, found.objects_by_image) if key}
    return known


def _keep(storage: Storage, identity: str, rows: Mapping[str, np.ndarray]) -> None:
    """As the attributes of a group, which stock Zarr readers pass over."""
    record = {key: base64.b64encode(values.astype("<f4").tobytes()).decode() for key, values in rows.items()}
    name = hashlib.sha256(" ".join(sorted(rows)).encode()).hexdigest()[:16]
    storage.publish(f"{FOUND}/{METADATA}", group_metadata())
    storage.publish(f"{FOUND}/{identity}-{name}/{METADATA}", group_metadata(record))


def _kept(storage: Storage, identity: str) -> dict[str, np.ndarray]:
    """A record that is damaged or unfinished is passed over, and its images are detected again."""

    def records() -> Iterator[Mapping[str, object]]:
        for name in storage.children(FOUND):
            if name.startswith(identity) and METADATA in storage.children(f"{FOUND}/{name}"):
                yield parse_record(storage.read(f"{FOUND}/{name}/{METADATA}")) or {}

    return {
        key: np.frombuffer(base64.b64decode(str(text)), "<f4").reshape(-1, _COLUMNS)
        for record in records()
        for key, text in record.items()
    }
