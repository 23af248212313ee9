"""Vectors of float32 for compiled loops, with `+`, `-` and `*`. Numba's own vectoriser keeps no sums in registers.

LLVM maps a vector of any length onto the registers that the CPU has. After editing this file, delete `__pycache__`.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from torch import Tensor

Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]  # its types, and what writes its instructions


def as_pixels(images: Tensor) -> np.ndarray:
    """[N, C, H, W] -> contiguous [N, H, W, C]; the same memory if it is channels last."""
    return images.permute(0, 2, 3, 1).contiguous().numpy()


def aligned_empty(*shape: int) -> np.ndarray:
    """float32 that starts on a cache line. Unlike PyTorch, NumPy asks for huge pages, which are cheaper to touch."""
    size = math.prod(shape)
    spare = np.empty(size + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:size].reshape(shape)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"Vector({width})")
        self.width = width


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.width))


def _address(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value], vector: Vector
) -> ir.Value:
    """Where the first two arguments, an array and an index, point."""
    array, index = signature.args[:2]
    indices = [
        context.cast(builder, *pair, types.intp) for pair in zip(cgutils.unpack_tuple(builder, values[1]), index)
    ]
    item = cgutils.get_item_pointer(
        context, builder, array, context.make_array(array)(context, builder, values[0]), indices
    )
    return builder.bitcast(item, context.get_value_type(vector).as_pointer())


def _spread(context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, vector: Vector) -> ir.Value:
    """A number in every place; a vector as it is."""
    if kind == vector:
        return value
    empty = context.get_constant_null(vector)
    first = builder.insert_element(empty, context.cast(builder, value, kind, types.float32), ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), vector.width)(None))


@intrinsic(prefer_literal=True)
def zeros(typing: object, width: types.IntegerLiteral) -> Intrinsic:
    vector = Vector(width.literal_value)
    return vector(width), lambda context, *_: context.get_constant_null(vector)


@intrinsic(prefer_literal=True)
def load(typing: object, array: types.Array, index: types.Tuple, width: types.IntegerLiteral) -> Intrinsic:
    """`width` values of a C-contiguous array, from the tuple `index` on."""
    vector = Vector(width.literal_value)

    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        address = _address(context, builder, signature, values, vector)
        return builder.load(address, align=4, typ=context.get_value_type(vector))

    return vector(array, index, width), build


@intrinsic
def store(typing: object, array: types.Array, index: types.Tuple, vector: Vector) -> Intrinsic:
    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> None:
        builder.store(values[2], _address(context, builder, signature, values, vector), align=4)

    return types.void(array, index, vector), build


@intrinsic
def at_least(typing: object, vector: Vector, floor: types.Float) -> Intrinsic:
    """NaN stays NaN, so that broken features are noticed."""

    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        floors = _spread(context, builder, values[1], floor, vector)
        return builder.select(builder.fcmp_ordered("<", values[0], floors), floors, values[0])

    return vector(vector, floor), build


@intrinsic
def nonzero_bits(typing: object, vector: Vector) -> Intrinsic:
    """For 64 values: an integer with a bit set for each that is not zero."""

    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.bitcast(
            builder.fcmp_unordered("!=", values[0], context.get_constant_null(vector)), ir.IntType(64)
        )

    return types.uint64(vector), build


def _define(operation: Callable[..., object], instruction: str) -> None:
    """`vector OPERATION vector_or_number`."""
    type_callable(operation)(lambda typing: lambda left, right: left if isinstance(left, Vector) else None)

    @lower_builtin(operation, Vector, types.Any)
    def build(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        right = _spread(context, builder, values[1], signature.args[1], signature.args[0])
        return getattr(builder, instruction)(values[0], right, flags=["contract", "nsz"])


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
