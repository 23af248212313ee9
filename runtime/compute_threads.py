"""Threads that each run whole batches through one model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

_CPU_THREADS = 4  # and on a large machine, one for every four cores
_DEVICE_THREADS = 2


class ComputeThreads(ThreadPoolExecutor):
    """A CPU's cores are split among the threads: that beats all cores on one small operation.

    On a GPU they share the default stream: one prepares or downloads a batch while another's kernels run.
    """

    def __init__(self, device: torch.device, cores: int) -> None:
        self.count = _cpu_threads(cores) if device.type == "cpu" else _DEVICE_THREADS
        super().__init__(self.count, "roicache-compute")
        # A thread that sets its own count also sets that of every later thread. So all start now, and that is undone.
        before, together = torch.get_num_threads(), threading.Barrier(self.count)
        # A device's threads only copy on the host, and idle OpenMP threads would spin on the cores that decode.
        cores_each = cores // self.count if device.type == "cpu" else 1
        try:
            for start in [self.submit(_start, device, cores_each, together) for _ in range(self.count)]:
                start.result()
        finally:
            together.abort()
            torch.set_num_threads(before)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)


def _cpu_threads(cores: int) -> int:
    most = min(cores, max(_CPU_THREADS, cores // 4))
    return max(most, max(most - 1, 1), key=lambda threads: cores // threads * threads)  # three for six cores


def _start(device: torch.device, cores: int, together: threading.Barrier) -> None:
    together.wait()
    torch.get_num_threads()  # PyTorch sets a new thread up on first use, which would undo the next line
    torch.set_num_threads(max(cores, 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
