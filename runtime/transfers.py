"""Copies between the host and a device. Many arrays travel as one, and only `download` waits.

All threads launch their kernels on the device's default stream, so any tensor can be shared among them, including
those that a library caches lazily. Only large copies use other streams, to overlap with kernels.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

Batch = TypeVar("Batch")
_ALIGNMENT = 16
_MIN_OVERLAPPED_BYTES = 4 << 20  # a smaller copy takes less time than switching streams


def map_arrays(batch: Batch, change: Callable[[np.ndarray | Tensor], object]) -> Batch:
    """`change` on each numeric array and tensor in nested tuples, lists, dicts and dataclasses."""
    result: object = batch
    if isinstance(batch, Tensor) or (isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf"):
        result = change(batch)
    elif isinstance(batch, (tuple, list)):
        items = [map_arrays(item, change) for item in batch]
        result = type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    elif isinstance(batch, Mapping):
        result = {name: map_arrays(item, change) for name, item in batch.items()}
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch) if field.init}
        result = dataclasses.replace(batch, **map_arrays(fields, change))
    return cast(Batch, result)


def list_tensors(batch: object) -> list[Tensor]:
    """Return the arrays and tensors of `batch` as tensors, in the order of `map_arrays`."""
    tensors: list[Tensor] = []
    map_arrays(batch, lambda array: tensors.append(_as_tensor(array)))
    return tensors


def upload(batch: Batch, device: torch.device) -> Batch:
    """The batch with its arrays as tensors on `device`, in one copy that the host does not wait for."""
    if device.type == "cpu":
        return map_arrays(batch, _as_tensor)
    tensors = list_tensors(batch)
    if not (on_host := [tensor for tensor in tensors if tensor.is_cpu]):
        return batch
    starts = _starts(on_host)
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    torch._foreach_copy_(_unpacked(staged, on_host, starts), on_host)
    copies = iter(_unpacked(_copy_to_device(staged, device), on_host, starts))
    moved = (next(copies) if tensor.is_cpu else tensor for tensor in tensors)
    return map_arrays(batch, lambda _: next(moved))


def download(*tensors: Tensor) -> list[np.ndarray]:
    """The tensors as arrays, in one copy and with one wait. bf16 comes back as float32."""
    found = [tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor.detach() for tensor in tensors]
    if all(tensor.is_cpu for tensor in found):
        return [tensor.numpy() for tensor in found]
    starts, device = _starts(found), found[0].device
    packed = torch.empty(starts[-1], dtype=torch.uint8, device=device)
    torch._foreach_copy_(_unpacked(packed, found, starts), found)
    return [tensor.numpy() for tensor in _unpacked(_copy_to_host(packed), found, starts)]


def wait(device: torch.device) -> None:
    """Block until the work that is queued on the current stream is complete. Other threads go on queueing."""
    if device.type == "cpu":
        return
    module = torch.get_device_module(device)
    if _has_streams(device):
        event = module.Event(blocking=True)  # the thread sleeps, and leaves its core to decoding and compression
        event.record(module.current_stream(device))
        event.synchronize()
    else:
        module.synchronize()


@functools.cache
def get_side_stream(device: torch.device, purpose: str) -> Any:
    """Return the process's stream for `purpose`. PyTorch reuses a pool of 32, so new streams would alias old ones."""
    return torch.get_device_module(device).Stream(device)


def _has_streams(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "Stream")


def _copy_to_device(staged: Tensor, device: torch.device) -> Tensor:
    if staged.nbytes < _MIN_OVERLAPPED_BYTES or not _has_streams(device):
        return staged.to(device, non_blocking=True)
    module, copy_stream = torch.get_device_module(device), get_side_stream(device, "upload")
    with module.stream(copy_stream):
        packed = staged.to(device, non_blocking=True)
    compute_stream = module.current_stream(device)
    compute_stream.wait_stream(copy_stream)
    packed.record_stream(compute_stream)  # or the next upload could reuse the memory while kernels still read it
    return packed


def _copy_to_host(packed: Tensor) -> Tensor:
    device, stream_context = packed.device, contextlib.nullcontext()
    staged = torch.empty(len(packed), dtype=torch.uint8, pin_memory=device.type == "cuda")
    if packed.nbytes >= _MIN_OVERLAPPED_BYTES and _has_streams(device):
        module, copy_stream = torch.get_device_module(device), get_side_stream(device, "download")
        copy_stream.wait_stream(module.current_stream(device))
        stream_context = module.stream(copy_stream)
    with stream_context:
        staged.copy_(packed, non_blocking=True)
        wait(device)
    return staged


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *itertools.accumulate(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]


def _unpacked(packed: Tensor, like: Sequence[Tensor], starts: Sequence[int]) -> list[Tensor]:
    typed = {dtype: packed.view(dtype) for dtype in {tensor.dtype for tensor in like}}
    return [
        typed[tensor.dtype].as_strided(tensor.shape, _get_contiguous_strides(tensor.shape), start // tensor.itemsize)
        for tensor, start in zip(like, starts)
    ]


@functools.lru_cache(maxsize=4096)
def _get_contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def _as_tensor(array: np.ndarray | Tensor) -> Tensor:
    return array if isinstance(array, Tensor) else torch.as_tensor(array)
