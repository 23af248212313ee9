"""Padding training batches to a few fixed shapes, which CUDA graphs require."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor

Batch = TypeVar("Batch")
Sizes = Mapping[str, int]  # by dimension letter
_HEADROOM = (1.0, 1.25, 1.75, 3.0)  # of each bucket over the largest sampled size; the first holds most batches
_ALIGNMENT = 8  # tensor cores need aligned matrix sizes; short dimensions, such as tokens, are not rounded


class Padding(Generic[Batch]):
    """Describes the variable dimensions of one batch type, a NamedTuple that may contain others.

    A model must give the same loss, gradients and running statistics for a padded batch.
    """

    dimensions: ClassVar[Mapping[str, str]]  # by field name: a letter for each leading dimension that varies

    def get_fill_values(self, sizes: Sizes) -> Mapping[str, float]:
        """By field name. Other fields are padded with 0."""
        return {}

    def measure(self, batch: Batch) -> dict[str, int]:
        """Return the smallest sizes that `pad` accepts for `batch`."""
        sizes: dict[str, int] = {}

        def record_sizes(name: str, tensor: Tensor) -> Tensor:
            for letter, size in zip(self.dimensions[name], tensor.shape):
                sizes[letter] = max(sizes.get(letter, 0), size)
            return tensor

        self._map_fields(batch, record_sizes)
        return sizes

    def pad(self, batch: Batch, sizes: Sizes) -> Batch:
        fill_values = self.get_fill_values(sizes)

        def pad_field(name: str, tensor: Tensor) -> Tensor:
            leading_sizes = [sizes[letter] for letter in self.dimensions[name]]
            return pad_tensor(tensor, leading_sizes, fill_values.get(name, 0))

        return cast(Batch, self._map_fields(batch, pad_field))

    def _map_fields(self, value: object, transform: Callable[[str, Tensor], Tensor], name: str = "") -> object:
        """Apply `transform` to the tensors of the fields in `dimensions`, also inside lists and dicts."""
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            items: list[Any] = [self._map_fields(item, transform, key) for key, item in zip(value._fields, value)]
            return type(value)(*items)
        if name not in self.dimensions or value is None:
            return value
        if isinstance(value, list):
            return [transform(name, tensor) for tensor in value]
        if isinstance(value, dict):
            return {key: transform(name, tensor) for key, tensor in value.items()}
        return transform(name, cast(Tensor, value))


def pad_tensor(tensor: Tensor, leading_sizes: Sequence[int], fill_value: float = 0) -> Tensor:
    """Extend the first dimensions of `tensor` to `leading_sizes`."""
    amounts = [0] * (2 * tensor.ndim)  # before and after each dimension, from the last to the first
    for dimension, (size, padded_size) in enumerate(zip(tensor.shape, leading_sizes)):
        amounts[-1 - 2 * dimension] = padded_size - size
    return torch.constant_pad_nd(tensor, amounts, fill_value) if any(amounts) else tensor.contiguous()


def choose_buckets(samples: Sequence[Sizes]) -> list[Sizes]:
    """Return four ascending buckets from the sizes of some batches."""
    largest = {letter: max(sample[letter] for sample in samples) for letter in samples[0]}
    return [{letter: _round_up(headroom * size) for letter, size in largest.items()} for headroom in _HEADROOM]


def _round_up(size: float) -> int:
    multiple = _ALIGNMENT if size > 4 * _ALIGNMENT else 1
    return math.ceil(size / multiple) * multiple


def find_bucket(buckets: Sequence[Sizes], sizes: Sizes) -> Sizes | None:
    """Return the first bucket that holds a batch of these sizes."""
    return next((bucket for bucket in buckets if all(size <= bucket[letter] for letter, size in sizes.items())), None)
