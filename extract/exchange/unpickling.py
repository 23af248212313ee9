"""Pickles and .npy files that hold NumPy arrays, loaded as plain data.

NumPy's own rebuilding trusts a pickle with raw pointers, so stand-ins take its place and only copy numbers.
"""

import io
import pickle
from typing import IO

import numpy as np


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.code = f"{state[1]}{self.code}"


class _Array:
    value: object = None

    def __init__(self, *empty: object) -> None:
        pass

    def __setstate__(self, state: tuple[int, tuple[int, ...], _Dtype, bool, bytes | str | list[object]]) -> None:
        _, shape, dtype, is_fortran, data = state
        if isinstance(data, list):  # of objects; `np.save` wraps a dict so
            self.value = data if shape else data[0]
        else:
            self.value = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: str = "C") -> np.ndarray:
    values = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.code)  # refuses objects
    return values.reshape(shape, order="F" if order == "F" else "C")


_NUMPY = {
    "ndarray": _Array,
    "_reconstruct": _Array,
    "dtype": _Dtype,
    "_frombuffer": _from_buffer,
    "scalar": lambda dtype, data: _from_buffer(data, dtype, ()).item(),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] == "numpy" and name in _NUMPY:
            return _NUMPY[name]
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
            return lambda text, encoding: str(text).encode("latin1")
        if module in ("__builtin__", "builtins") and name == "bytes":
            return lambda: b""
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only plain data is loaded")


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return _plain(value.value) if isinstance(value, _Array) else value


def load_pickle(data: bytes) -> object:
    try:
        return _plain(_Unpickler(io.BytesIO(data), encoding="latin1").load())
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(str(error)) from None


def load_npy(file: IO[bytes]) -> object:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        return load_pickle(file.read())
    return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
