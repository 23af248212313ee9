"""The processes of `torchrun`."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
from torch import distributed

from roicache.runtime.errors import RoicacheError

_PATIENCE = timedelta(days=2)
_GROUPS = itertools.count()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else int(os.environ.get("RANK", "0"))


def world_size() -> int:
    """Right also before the processes have joined."""
    return distributed.get_world_size() if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes, if `torchrun` started several."""
    if world_size() == 1 or distributed.is_initialized():
        yield
        return
    is_gpu = device.type == "cuda"
    # The others wait while the first extracts or validates, which can take hours.
    store, number, size = next(distributed.rendezvous("env://", timeout=_PATIENCE))
    distributed.init_process_group(
        "nccl" if is_gpu else "gloo",
        # torchrun's store outlives a group: a script's second `fit` would wait on the addresses of its first.
        store=distributed.PrefixStore(f"group{next(_GROUPS)}", store),
        rank=number,
        world_size=size,
        timeout=_PATIENCE,
        device_id=device if is_gpu else None,
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


@contextlib.contextmanager
def leader_only(context: contextlib.AbstractContextManager[object]) -> Iterator[None]:
    """The first process enters `context`; the others wait for that, and stop if it fails."""
    with contextlib.ExitStack() as stack:
        failure: list[RoicacheError | None] = [None]
        if rank() == 0:
            try:
                stack.enter_context(context)
            except RoicacheError as error:
                failure = [error]
        if world_size() > 1:
            distributed.broadcast_object_list(failure)
        if failure[0]:
            raise failure[0]
        yield
