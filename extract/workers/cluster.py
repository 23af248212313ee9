"""Where an extraction runs: in this process, on a local Dask cluster, or on the user's own."""

import contextlib
import functools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from functools import cached_property
from typing import TYPE_CHECKING, Concatenate, Generic, ParamSpec, TypeVar, cast

from roicache.runtime.errors import RoicacheError
from roicache.runtime.process import is_command_line
from roicache.runtime.terminal import progress, say
from roicache.runtime.threads import usable_cores

from . import tasks

if TYPE_CHECKING:
    import distributed

Task = TypeVar("Task")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
_FinishedParts = Iterator[tuple[tasks.PartTask, dict[str, str]]]  # each with its failures, by image key
_CONNECT_SECONDS = 15
_PARTS_PER_WORKER = 2  # the second keeps the device busy while the first commits
_SECONDS_BETWEEN_REMINDERS = 300
_MIN_IMAGES_PER_GPU = 256
# Workers that share a GPU each have their own GIL. Starting one takes as long as extracting thousands of images.
_CORES_PER_WORKER, _MAX_WORKERS_PER_GPU, _MIN_IMAGES_PER_WORKER = 4, 4, 5000
_DASK_SETTINGS: dict[str, object] = {
    "distributed.scheduler.allowed-failures": 10,  # pre-emption is not the task's fault
    "distributed.scheduler.worker-ttl": None,  # or a job that was suspended for a while would lose its workers
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class Cluster(contextlib.ExitStack):
    """Dask starts on first use, and only for several workers. What this sets in the process, it undoes."""

    def __init__(self, device: str = "auto", workers: int | None = None, scheduler: str | None = None) -> None:
        super().__init__()
        self._workers, self._scheduler = workers, scheduler
        self._place = tasks.Place(device, None)
        self._local_worker_count = workers or 1
        self.callback(tasks.release)

    def scale(self, image_count: int) -> None:
        """Choose the number of workers for a job, unless it was given or they have started."""
        if not (self._workers or self._scheduler or "client" in vars(self)):
            gpu_count = len(_shared_gpus(self._place.device)) or int(self._place.device.startswith("cuda:"))
            # A spawned process imports the main script again, and a user's script may lack the `__main__` guard.
            max_per_gpu = _MAX_WORKERS_PER_GPU if is_command_line() else 1
            self._local_worker_count = choose_worker_count(image_count, gpu_count, usable_cores(), max_per_gpu)

    @property
    def _uses_dask(self) -> bool:
        return bool(self._workers or self._scheduler) or self._local_worker_count > 1

    @cached_property
    def client(self) -> "distributed.Client":
        import dask
        import distributed

        # After the import: undoing these would otherwise also remove the defaults that it adds.
        self.enter_context(dask.config.set(_DASK_SETTINGS))
        for name in ("distributed", "distributed.client", "tornado", "asyncio"):
            logger = logging.getLogger(name)
            self.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        try:
            address = self._scheduler or self._local_cluster()
            client = self.enter_context(distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False))
            _wait_for_a_worker(client)
        except (OSError, ValueError) as error:
            where = self._scheduler or "on this machine"
            raise RoicacheError(f"Cannot use the Dask cluster {where}: {error}") from None
        return client

    def _local_cluster(self) -> "distributed.SpecCluster":
        """Without `--workers`, this process is the first worker: it computes while the others import PyTorch."""
        import distributed

        tasks.release()
        gpus, count = _shared_gpus(self._place.device), self._local_worker_count
        self._place = self._place._replace(cores=max(usable_cores() // count, 1), client_pid=os.getpid())
        # A Dask scheduler runs whatever it is sent, so neither other machines nor other users may reach it.
        security = distributed.Security.temporary()
        common = {"protocol": "tls://", "host": "127.0.0.1", "security": security, "dashboard_address": "127.0.0.1:0"}
        worker = {**common, "nthreads": _PARTS_PER_WORKER, "memory_limit": 0}

        def worker_spec(index: int) -> dict[str, object]:
            if not index and not self._workers:
                return {"cls": distributed.Worker, "options": worker}
            # Without the first two, every layer would fault its pages in again.
            env = {"MALLOC_TRIM_THRESHOLD_": str(1 << 28), "THP_MEM_ALLOC_ENABLE": "1"}
            env |= {"OMP_NUM_THREADS": str(self._place.cores)}
            env |= {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)], "LOCAL_RANK": "0"} if gpus else {}
            options = {**worker, "env": env, "silence_logs": logging.CRITICAL, "death_timeout": 60}
            return {"cls": distributed.Nanny, "options": options}

        self.callback(_restore_environment, dict(os.environ))  # a nanny sets its worker's variables here too
        return self.enter_context(
            distributed.SpecCluster(
                workers={index: worker_spec(index) for index in range(count)},
                scheduler={"cls": distributed.Scheduler, "options": {**common, "port": 0, "dashboard": False}},
                security=security,
                silence_logs=logging.CRITICAL,
            )
        )

    @property
    def workers(self) -> int:
        return max(len(self.client.nthreads()), 1) if self._uses_dask else 1

    def call(
        self,
        function: Callable[Concatenate[tasks.Place, Arguments], Result],
        *args: Arguments.args,
        **kw: Arguments.kwargs,
    ) -> Result:
        """On one worker."""
        if not self._uses_dask:
            return function(self._place, *args, **kw)
        client = self.client
        future = client.submit(_call, _Sealed(functools.partial(function, self._place, *args, **kw)), pure=False)
        return cast(Result, _result(future))

    def map(self, function: Callable[[Task], Result], items: Sequence[Task]) -> Iterator[Result]:
        """The results as they come."""
        if not self._uses_dask:
            return map(function, items)
        return (result for _, result in self._completed(function, items, 1))

    def extract(self, parts: Sequence[tasks.PartTask]) -> _FinishedParts:
        """Each part with its failures, as it is committed."""
        with progress("Extracting", sum(len(task.jobs) for task in parts), "images") as advance:
            count_done = _counter(advance)
            extract_parts = self._extract_on_dask if self._uses_dask else self._extract_in_process
            for task, failures in extract_parts(parts, count_done):
                count_done(task.part.name, len(task.jobs))
                yield task, failures

    def _extract_in_process(self, parts: Sequence[tasks.PartTask], count_done: tasks.Report) -> _FinishedParts:
        stop = threading.Event()

        def report(name: str, count: int) -> None:
            if stop.is_set():
                raise RoicacheError("The extraction was stopped.")
            count_done(name, count)

        pool = futures.ThreadPoolExecutor(_PARTS_PER_WORKER, "roicache-part")
        self.callback(pool.shutdown, cancel_futures=True)
        self.callback(stop.set)
        submitted = {pool.submit(tasks.extract_part, self._place, report, task): task for task in parts}
        for future in futures.as_completed(submitted):
            yield submitted[future], future.result()

    def _extract_on_dask(self, parts: Sequence[tasks.PartTask], count_done: tasks.Report) -> _FinishedParts:
        client, topic = self.client, f"roicache-{uuid.uuid4().hex}"
        client.subscribe_topic(topic, lambda event: count_done(*event[1]))
        report = functools.partial(tasks.report_to_scheduler, topic)
        yield from self._completed(functools.partial(tasks.extract_part, self._place, report), parts, _PARTS_PER_WORKER)
        client.unsubscribe_topic(topic)

    def _completed(
        self, function: Callable[[Task], Result], items: Sequence[Task], each: int
    ) -> Iterator[tuple[Task, Result]]:
        """Only `each` tasks a worker are submitted at a time."""
        from distributed import as_completed

        client = self.client
        waiting, running, submitted = list(reversed(items)), as_completed(loop=client.loop), dict[object, Task]()
        while waiting or submitted:
            while waiting and len(submitted) < each * self.workers:
                call = _Sealed(functools.partial(function, item := waiting.pop()))
                running.add(future := client.submit(_call, call, key=f"roicache-{uuid.uuid4().hex}"))
                submitted[future.key] = item
            future = next(running)
            yield submitted.pop(future.key), cast(Result, _result(future))


def choose_worker_count(image_count: int, gpu_count: int, core_count: int, max_per_gpu: int) -> int:
    """Return as many workers as the cores can feed and the job repays. On a CPU, one uses all cores."""
    used_gpus = min(gpu_count, image_count // _MIN_IMAGES_PER_GPU)
    if not used_gpus:
        return 1
    per_gpu = min(max_per_gpu, core_count // _CORES_PER_WORKER // used_gpus)
    return used_gpus * max(min(per_gpu, image_count // _MIN_IMAGES_PER_WORKER // used_gpus), 1)


def _shared_gpus(name: str) -> list[str]:
    """Those to share the work among. `cuda:N` is left to the workers as it is."""
    import torch

    from roicache.runtime.device import choose_device

    device = choose_device(name)
    if device.type != "cuda" or name not in ("auto", "cuda"):
        return []
    count = torch.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def _wait_for_a_worker(client: "distributed.Client") -> None:
    """For as long as it takes: they may be in a batch queue."""
    reminded = float("-inf")
    while not client.nthreads():
        if time.monotonic() - reminded > _SECONDS_BETWEEN_REMINDERS:
            reminded = time.monotonic()
            say("Waiting for a worker to join the cluster. Ctrl-C stops.")
        time.sleep(0.2)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


class _Sealed(Generic[Result]):
    """A call whose arguments Dask does not search for futures, which would visit every image and box."""

    def __init__(self, call: Callable[[], Result]) -> None:
        self.call = call


def _call(sealed: _Sealed[Result]) -> Result:
    return sealed.call()


def _result(future: "distributed.Future[object]") -> object:
    from distributed import KilledWorker

    try:
        return future.result()
    except (KilledWorker, futures.CancelledError) as error:
        cause = (
            "Workers kept dying, perhaps out of memory" if isinstance(error, KilledWorker) else "The cluster is gone"
        )
        raise RoicacheError(f"{cause}. Finished parts are kept: run the same command again.") from None


def _counter(advance: Callable[[int], None]) -> Callable[[str, int], None]:
    """Progress from each task's running count, so that a task that runs again is not counted twice."""
    counts: dict[str, int] = {}
    lock = threading.Lock()

    def count_done(name: str, count: int) -> None:
        with lock:
            if count > counts.get(name, 0):
                advance(count - counts.get(name, 0))
                counts[name] = count

    return count_done
