"""`--compile`: training steps as CUDA graphs, on batches that are padded to at most four shapes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from roicache.runtime.terminal import say
from roicache.runtime.transfers import get_side_stream, list_tensors, map_arrays

from ..settings.common import FitSettings, TrainSettings
from .devices import world_size
from .padding import choose_buckets, find_bucket
from .phases import Logs, Objective, Phase

Batch = TypeVar("Batch")
_SAMPLED_BATCHES = 24
_MIN_STEPS_TO_COMPILE = 200  # by default; a shorter phase does not repay the sampling and the captures


def compile_phase(phase: Phase[Batch], settings: TrainSettings, device: torch.device) -> Phase[Batch]:
    """Return `phase` with CUDA graphs if `settings.compile` and `device` call for them, else unchanged."""
    # A captured step would freeze whatever a user's model computes in Python, and cannot contain
    # DistributedDataParallel's search for unused parameters. `torch.compile` guards against both, but starts slowly.
    can_capture = not isinstance(settings, FitSettings) and world_size() == 1
    is_default = can_capture and device.type == "cuda" and phase.steps >= _MIN_STEPS_TO_COMPILE
    if not (is_default if settings.compile is None else settings.compile):
        return phase
    if device.type != "cuda":
        say(f"--compile needs a CUDA device. On {device}, {phase.name} runs eagerly and without padding.")
        return phase
    phase = pad_phase(phase, settings.seed)
    if not can_capture:
        return trace_phase(phase, mode="reduce-overhead")
    return dataclasses.replace(phase, update=GraphedUpdate(phase.update, phase.objectives, device))


def pad_phase(phase: Phase[Batch], seed: int) -> Phase[Batch]:
    """Pad each batch to one of four buckets. They depend only on `seed`, so a resumed run has the same ones.

    A batch that exceeds the largest bucket keeps its own shape.
    """
    if (padding := phase.padding) is None:
        return phase
    rng = np.random.default_rng(seed)
    buckets = choose_buckets([padding.measure(phase.load(index, rng)) for index in range(_SAMPLED_BATCHES)])

    def load_padded(index: int, rng: np.random.Generator) -> Batch:
        batch = phase.load(index, rng)
        bucket = find_bucket(buckets, padding.measure(batch))
        return padding.pad(batch, bucket) if bucket else batch

    return dataclasses.replace(phase, load=load_padded)


def trace_phase(phase: Phase[Batch], **options: object) -> Phase[Batch]:
    """Pass the loss of each objective through `torch.compile(**options)`, in place."""
    for objective in phase.objectives:
        objective.loss = torch.compile(objective.loss, dynamic=False, **options)  # type: ignore[call-overload]

    def update(batch: Batch, precision: str) -> Logs:
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay overwrites a graph's outputs.
        return {name: value.clone() for name, value in phase.update(batch, precision).items()}

    return dataclasses.replace(phase, update=update)


class _CapturedUpdate(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    log_names: list[str]
    log_values: Tensor  # [len(log_names)]


class GraphedUpdate(Generic[Batch]):
    """A whole step as one CUDA graph for each batch shape: forward, backward, clipping and the optimizers.

    The first batch of a shape runs eagerly, which initializes the optimizers and the libraries' workspaces. The second
    is captured. So a shape that occurs once costs no capture.
    """

    def __init__(self, update: Callable[[Batch, str], Logs], objectives: Sequence[Objective], device: torch.device):
        self._update = update
        self._groups = [group for objective in objectives for group in objective.optimizer.param_groups]
        for group in self._groups:
            group["lr"] = torch.zeros((), device=device)
        self._captures: dict[str, _CapturedUpdate | None] = {}
        self._stream = get_side_stream(device, "capture")
        self._memory_pool = torch.cuda.graph_pool_handle()  # shared: no tensor outlives a replay

    def __call__(self, batch: Batch, precision: str) -> Logs:
        signature = str(map_arrays(batch, lambda tensor: tensor.shape))  # with the batch's other values
        if signature not in self._captures:
            logs = self._warm_up(batch, precision)
            self._captures[signature] = None
            return logs
        captured = self._captures[signature] = self._captures[signature] or self._capture(batch, precision)
        torch._foreach_copy_(captured.inputs, list_tensors(batch))
        captured.graph.replay()
        return dict(zip(captured.log_names, captured.log_values.clone().unbind()))

    def _warm_up(self, batch: Batch, precision: str) -> Logs:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._update(batch, precision)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, batch: Batch, precision: str) -> _CapturedUpdate:
        static_batch = map_arrays(batch, torch.empty_like)  # type: ignore[arg-type]
        graph = torch.cuda.CUDAGraph()
        # A fused optimizer computes the same either way. The flag only decides whether it accepts a capture.
        for group in self._groups:
            group["capturable"] = True
        try:
            # `thread_local` lets the loader threads use the device during the capture.
            with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
                logs = self._update(static_batch, precision)
                log_values = torch.stack([value.float() for value in logs.values()])
        finally:
            for group in self._groups:
                group["capturable"] = False
        return _CapturedUpdate(graph, list_tensors(static_batch), list(logs), log_values)
