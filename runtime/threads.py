"""Work on threads: a range split among them, and the ordered, bounded queue behind extraction and prefetching."""

import contextlib
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Those that this process may run on, and no more than its container's quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _quota(_CGROUP) or cores)


@functools.cache
def _quota(cgroup: Path) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup versions 2 and 1
        with contextlib.suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None


@functools.cache
def _thread_pool(process: int) -> ThreadPoolExecutor:
    """One per process, because threads do not survive a fork. It starts a thread only when none is idle."""
    return ThreadPoolExecutor(max(usable_cores(), 32), thread_name_prefix="roicache-share")


def in_shares(work: Callable[..., None], count: int, threads: int, *arguments: object) -> None:
    """Split range(count) among threads, this one included. Each calls `work(start, end, *arguments)`."""
    threads = max(1, min(threads, count))
    bounds = [count * share // threads for share in range(threads + 1)]
    others = [_thread_pool(os.getpid()).submit(work, *share, *arguments) for share in pairwise(bounds[1:])]
    try:
        work(bounds[0], bounds[1], *arguments)
    finally:
        wait(others)
    for other in others:
        other.result()


def bounded_map(
    work: Callable[[Item], Result], items: Iterable[Item], pool: Executor, depth: int
) -> Generator[Result, None, None]:
    """`map` on a pool, in order, never more than `depth` results ahead of the consumer."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def prefetch(
    work: Callable[[Item], Result], items: Iterable[Item], depth: int = 2, threads: int = 1
) -> Generator[Result, None, None]:
    """`bounded_map` on threads of its own."""
    with ThreadPoolExecutor(threads, thread_name_prefix="roicache-prefetch") as pool:
        yield from bounded_map(work, items, pool, depth)
