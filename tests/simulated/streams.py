"""Streams and events, with a race detector.

Kernels run at once on the CPU, so no race can change a value here. Instead, vector clocks record which kernels CUDA
would guarantee to be complete, and using memory before its last write is among them raises `StreamRaceError`.
"""

import contextlib
import threading
from collections import Counter

from torch import Tensor

from .ledger import record

_lock = threading.RLock()
_thread_state = threading.local()
_launched = Counter()  # by stream: its number of kernels
_complete = Counter()  # by stream: the number that the host has waited for


class StreamRaceError(AssertionError):
    pass


class Stream:
    def __init__(self, device=None):
        self.clock = Counter()  # by stream: the number of its kernels that precede this stream's next one

    def wait_stream(self, other):
        with _lock:
            self.clock |= other.clock

    def synchronize(self):
        record("synchronize", "wait")
        _mark_complete(self.clock)


class Event:
    def __init__(self, blocking=False):
        self.clock = Counter()

    def record(self, stream):
        with _lock:
            self.clock = stream.clock.copy()

    synchronize = Stream.synchronize


_DEFAULT_STREAM = Stream()


def get_current_stream(device=None):
    return getattr(_thread_state, "stream", _DEFAULT_STREAM)


@contextlib.contextmanager
def use_stream(stream):
    previous = get_current_stream()
    _thread_state.stream = stream
    try:
        yield
    finally:
        _thread_state.stream = previous


def synchronize_device():
    record("synchronize", "wait")
    _mark_complete(_launched)


def _mark_complete(clock):
    with _lock:
        _complete.__ior__(clock)


def launch(name, reads, writes, blocks):
    """Queue a kernel on the current stream. With `blocks`, the host waits for it."""
    stream, written = get_current_stream(), _get_allocations(writes)
    with _lock:
        for allocation in (*_get_allocations(reads), *written):
            writer, position = allocation.last_write or (stream, 0)
            if position > max(stream.clock[writer], _complete[writer]):
                raise StreamRaceError(f"{name} uses a tensor that another stream writes, without waiting for it.")
        stream.clock[stream] = _launched[stream] = _launched[stream] + 1
        for allocation in written:
            allocation.last_write = stream, _launched[stream]
        if blocks:
            _mark_complete(stream.clock)


def _get_allocations(values):
    storages = (value.untyped_storage() for value in values if isinstance(value, Tensor) and not value.is_cpu)
    return [storage.allocation for storage in storages if hasattr(storage, "allocation")]
