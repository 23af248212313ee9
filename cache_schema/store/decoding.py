"""Blosc2 decodes our Blosc frames nearly twice as fast as numcodecs, but takes a while to import: for large reads."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

from ..recipe import Codec
from .zarr_format import CHECKSUM_BYTES, decode_chunk

Decoder = Callable[[bytes, np.ndarray, Codec], None]
_LARGE_READ_BYTES, _LARGE_ROW_BYTES = 2 << 20, 16 << 10
_lock = threading.Lock()
_settings_before: list[bool] = []  # one for each read under way; the first is the process's own


@contextlib.contextmanager
def decoder_for(out: np.ndarray) -> Iterator[Decoder]:
    """For filling the rows of `out`, from any thread. Blosc2's switch for the GIL is set only meanwhile."""
    if out.nbytes < _LARGE_READ_BYTES or out[0].nbytes < _LARGE_ROW_BYTES:
        yield decode_chunk
        return
    blosc2 = _blosc2()

    def decode(chunk: bytes, row: np.ndarray, codec: Codec) -> None:
        if codec == "blosc":
            blosc2.decompress2(memoryview(chunk)[:-CHECKSUM_BYTES], row, nthreads=1)
        else:
            decode_chunk(chunk, row, codec)

    with _lock:
        _settings_before.append(blosc2.set_releasegil(True))
    try:
        yield decode
    finally:
        with _lock:
            blosc2.set_releasegil(_settings_before.pop())


@functools.cache
def _blosc2() -> ModuleType:
    variable = "ME_DSL_JIT_LIBTCC_PATH"  # the import sets it, for a compiler that we do not use
    was_set = variable in os.environ
    import blosc2

    if not was_set:
        os.environ.pop(variable, None)
    module: ModuleType = blosc2
    return module
