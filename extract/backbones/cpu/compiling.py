"""How Numba compiles our few inner loops. It takes 0.2 s to import, so import their modules late."""

import contextlib
from collections.abc import Callable
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def compiled(function: Function) -> Function:
    """Runs without the GIL and without bounds checks. The machine code is kept until the function's file changes."""
    dispatcher = numba.njit(nogil=True)(function)
    with contextlib.suppress(RuntimeError):  # a read-only installation and home: each process compiles for itself
        dispatcher.enable_caching()
    return cast(Function, dispatcher)
