"""The functions that run on workers. Features go from a worker to storage, never through the scheduler."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from roicache.cache_schema.store.encoding import EncodedImage, encode
from roicache.cache_schema.store.part_writer import PartPlan, write_part
from roicache.cache_schema.store.parts import Part
from roicache.cache_schema.store.records import PARTS, PartRecord, read_record
from roicache.cache_schema.store.storage import open_storage
from roicache.runtime.errors import RoicacheError
from roicache.runtime.memory import keep_freed_memory

from ..backbones.protocol import BackboneSpec
from .jobs import ImageJob, Network, Probe

if TYPE_CHECKING:
    from .device_loop import DeviceLoop

_SECONDS_BETWEEN_REPORTS = 0.25
Report = Callable[[str, int], None]  # takes a part's name and its count of finished images; raises to stop the task


class Place(NamedTuple):
    """Where a task computes."""

    device: str
    cores: int | None  # None: those of the worker's machine
    client_pid: int | None = None  # in a local cluster; every other process was started for this extraction


@dataclass(frozen=True, kw_only=True)
class PartTask:
    url: str
    part: PartPlan
    networks: Sequence[Network]
    jobs: Sequence[ImageJob]
    tune: bool = False


_loops: dict[Place, "DeviceLoop"] = {}  # a worker loads its backbones once
_loading = threading.Lock()


def _loop(place: Place) -> "DeviceLoop":
    from roicache.runtime.device import choose_device

    from .device_loop import DeviceLoop

    with _loading:
        if place not in _loops:
            if place.client_pid not in (None, os.getpid()):
                keep_freed_memory()
            _loops[place] = DeviceLoop(choose_device(place.device), place.cores)
        return _loops[place]


def release() -> None:
    while _loops:
        _loops.popitem()[1].close()


def name_device(place: Place) -> str:
    from roicache.runtime.device import device_name

    return device_name(_loop(place).device)


def probe(
    place: Place, spec: BackboneSpec, taps: Sequence[str], precision: str, samples: Sequence[ImageJob], grid: int | None
) -> Probe:
    return _loop(place).probe(spec, taps, precision, samples, grid)


def extract_part(place: Place, report: Report, task: PartTask) -> dict[str, str]:
    """Write one part. Returns the reason for each image that failed, by key."""
    storage = open_storage(task.url)
    if not storage.children(""):
        raise RoicacheError(f"A worker cannot see {task.url}. A cluster needs the cache on a shared disk or on S3.")
    for name in storage.children(PARTS):  # a worker may have committed this part and died before saying so
        if name.startswith(task.part.name) and (record := read_record(storage, f"{PARTS}/{name}", PartRecord)):
            stored = set(Part(storage, record, ()).keys)
            return {job.key: "it could not be decoded" for job in task.jobs if job.key not in stored}
    failures: dict[str, str] = {}
    compress = functools.partial(encode, recipes=task.part.recipes, ready=True)
    with contextlib.closing(_loop(place).process(task.networks, task.jobs, failures, compress, task.tune)) as images:
        write_part(storage, task.part, _reported(images, report, task.part.name))
    return failures


def _reported(images: Iterator[EncodedImage], report: Report, name: str) -> Iterator[EncodedImage]:
    last = 0.0
    for count, image in enumerate(images, 1):
        if time.monotonic() - last > _SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            report(name, count)
        yield image


def report_to_scheduler(topic: str, name: str, count: int) -> None:
    from distributed import Status, get_worker

    worker = get_worker()
    if worker.status in (Status.closing, Status.closed):
        raise RoicacheError("The worker was stopped.")
    worker.log_event(topic, [name, count])
