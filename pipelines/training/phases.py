"""What the training loop runs: phases, each with its batches and the objectives that learn from them.

A step's batch and dropout depend only on the seed and the step's number. So resuming needs no loader or
generator state, and on a CPU it ends with the very weights of an undisturbed run.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from roicache.runtime.device import autocast
from roicache.runtime.errors import RoicacheError
from roicache.runtime.threads import prefetch, usable_cores
from roicache.runtime.transfers import upload

from .devices import rank, world_size
from .padding import Padding
from .record import HistoryEntry

Batch = TypeVar("Batch")
Logs = dict[str, Tensor]
_DEVICE_LOADER_THREADS = 2


class DivergedError(RoicacheError):
    pass


class Objective(nn.Module, Generic[Batch]):
    """Some of a model's weights, with what trains them. `loss(batch)` returns `loss` and other things to log."""

    def __init__(
        self,
        trained: Sequence[nn.Module],
        loss: Callable[[Batch], Logs],
        optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer],
        rate: Callable[[int], float],
        clip: float | None = None,
    ) -> None:
        super().__init__()
        self.trained, self.loss, self.rate, self.clip = nn.ModuleList(trained), loss, rate, clip
        self.weights = [weight for weight in self.parameters() if weight.requires_grad]
        self.optimizer = optimizer(self.weights)
        self._parallel: list[nn.Module] = []  # in a list, or the wrapper would become its own child

    def forward(self, batch: Batch) -> Logs:
        return self.loss(batch)

    def set_learning_rate(self, step: int) -> None:
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], Tensor):  # a CUDA graph reads it from the device
                group["lr"].fill_(self.rate(step))
            else:
                group["lr"] = self.rate(step)

    def update(self, batch: Batch, precision: str) -> Logs:
        if world_size() > 1 and not self._parallel:
            self._parallel.append(nn.parallel.DistributedDataParallel(self, find_unused_parameters=True))
        with autocast(self.weights[0].device, precision):
            logs: Logs = (self._parallel[0] if self._parallel else self)(batch)
        logs["loss"].backward(inputs=self.weights)
        if self.clip:
            nn.utils.clip_grad_value_(self.weights, self.clip, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {name: value.detach() for name, value in logs.items()}


@dataclass(kw_only=True)
class Phase(Generic[Batch]):
    name: str
    steps: int
    load: Callable[[int, np.random.Generator], Batch]  # from the batch's number, counted across processes
    objectives: Sequence[Objective]
    update: Callable[[Batch, str], Logs]  # one step's updates of the objectives, at a precision
    padding: Padding[Batch] | None = None  # None if the batches have one shape, or cannot be padded
    validate: Callable[[], float] | None = None  # higher is better
    validate_every: int = 0
    validates_first: bool = False  # for a model that starts out good, and is kept as it is unless training beats that
    check: Callable[[list[HistoryEntry]], None] | None = None  # sees the phase's history; raises to stop the run

    def run_step(self, batch: Batch, step: int, precision: str) -> Logs:
        for objective in self.objectives:
            objective.set_learning_rate(step)
        return self.update(batch, precision)

    def batches(self, start: int, seed: Sequence[int], device: torch.device) -> Generator[Batch, None, None]:
        process, processes = rank(), world_size()

        def load(step: int) -> Batch:
            return upload(self.load(step * processes + process, np.random.default_rng([*seed, step, process])), device)

        threads = 1 if device.type == "cpu" else min(usable_cores(), _DEVICE_LOADER_THREADS)
        return prefetch(load, range(start, self.steps), depth=threads + 1, threads=threads)


@functools.lru_cache(maxsize=4)
def _shuffled(items: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(items)


def epoch_order(items: int, position: int, count: int, seed: Sequence[int]) -> np.ndarray:
    """`count` entries from `position` on, in the endless sequence of shuffled passes over `items`."""
    passes = range(position // items, (position + count - 1) // items + 1)
    pieces = [_shuffled(items, *seed, number)[max(position - number * items, 0) :][:count] for number in passes]
    return np.concatenate(pieces)[:count]


@contextlib.contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[Callable[[int], None]]:
    """Seeds the CPU's generator and the device's, and restores them afterwards. Yields a way to seed them again."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]

    def reseed(value: int) -> None:
        for generator in generators:
            generator.manual_seed(value)

    reseed(seed)
    try:
        yield reseed
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
