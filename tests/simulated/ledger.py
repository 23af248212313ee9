"""What the simulated device has done, and how much of its memory is taken. All threads share one ledger."""

import contextlib
import dataclasses
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

_NOT_THE_CALLER = (
    *(f"{Path(torch.__file__).parent.with_name(library)}/" for library in ("torch", "torchvision")),
    *(str(Path(__file__).with_name(name)) for name in ("ledger.py", "kernels.py", "backend.py", "streams.py")),
)


@dataclasses.dataclass(repr=False)
class Counts:
    """Each counter's keys say what happened, and where: "nonzero at heads.py:31 in keep"."""

    operation_sites: Counter[str] = dataclasses.field(default_factory=Counter)
    upload_sites: Counter[str] = dataclasses.field(default_factory=Counter)
    download_sites: Counter[str] = dataclasses.field(default_factory=Counter)
    wait_sites: Counter[str] = dataclasses.field(default_factory=Counter)
    peak_bytes: int = 0

    @property
    def operations(self) -> int:
        """Kernel launches. Views, allocations and transfers are none."""
        return self.operation_sites.total()

    @property
    def uploads(self) -> int:
        return self.upload_sites.total()

    @property
    def downloads(self) -> int:
        return self.download_sites.total()

    @property
    def waits(self) -> int:
        return self.wait_sites.total()

    def __repr__(self) -> str:
        totals = f"{self.operations} operations, {self.uploads} uploads, {self.downloads} downloads, {self.waits} waits"
        return "\n".join([totals, *(f"  {count} x {site}" for site, count in self.wait_sites.most_common())])


class _Device:
    lock = threading.RLock()  # memory is also freed by the garbage collector, at any point
    watchers: tuple[Counts, ...] = ()
    used = 0
    capacity = 16 << 30


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Counts what any thread does on the device inside the block. Blocks may nest."""
    counts = Counts(peak_bytes=_Device.used)
    with _Device.lock:
        _Device.watchers += (counts,)
    try:
        yield counts
    finally:
        with _Device.lock:
            _Device.watchers = tuple(other for other in _Device.watchers if other is not counts)


def record(what: str, *kinds: str) -> None:
    """`kinds` are among operation, upload, download and wait."""
    if not _Device.watchers:
        return
    frame = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    place = "a backward pass"  # autograd's own thread has no Python caller
    if frame:
        place = f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno} in {frame.f_code.co_name}"
    with _Device.lock:
        for counts in _Device.watchers:
            for kind in kinds:
                getattr(counts, f"{kind}_sites")[f"{what} at {place}"] += 1


@contextlib.contextmanager
def memory_limit(free_bytes: int) -> Iterator[None]:
    """Inside the block, the device has room for this much beyond what it holds already."""
    before, _Device.capacity = _Device.capacity, _Device.used + free_bytes
    try:
        yield
    finally:
        _Device.capacity = before


def memory_in_use() -> int:
    return _Device.used


def free_and_total_memory() -> tuple[int, int]:
    return _Device.capacity - _Device.used, _Device.capacity


class Allocation:
    """Host memory that stands for the device's, and counts against it for as long as it lives."""

    size = 0
    last_write = None  # (stream, position in it), for streams.py

    def __init__(self, host: torch.UntypedStorage) -> None:
        self.host, size = host, host.nbytes()
        with _Device.lock:
            if size > (free := _Device.capacity - _Device.used):
                raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes; {free} are free.")
            self.size = size
            _Device.used += size
            for counts in _Device.watchers:
                counts.peak_bytes = max(counts.peak_bytes, _Device.used)

    def __del__(self, device: type[_Device] = _Device) -> None:  # globals may be gone at exit
        with device.lock:
            device.used -= self.size
