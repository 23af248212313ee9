"""Small layers that the models share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_INITIAL_SCALE = 20.0
_MAX_PADDED_VALUES = 1 << 21


def zeroed(layer: nn.Linear) -> nn.Linear:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` for a number of rows that changes with every batch.

    In bf16 a CPU compiles a kernel for each new shape, which takes longer than a small product. So there the rows
    are rounded up to one of four counts an octave.
    """
    if not (x.is_cpu and torch.is_autocast_enabled("cpu")) or x.numel() > _MAX_PADDED_VALUES:
        return functional.linear(x, weight, bias)
    flat = x.flatten(0, -2).to(torch.get_autocast_dtype("cpu"))
    extra = -len(flat) % (1 << max(len(flat).bit_length() - 3, 3))
    result = functional.linear(functional.pad(flat, (0, 0, 0, extra)), weight, bias)
    return result[: len(flat)].unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def unit_length(values: Tensor) -> Tensor:
    """Along the last dimension. Under autocast the result has its type, so that it is cast once for all its uses."""
    device = values.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    return normalize_l2(values).to(dtype)


def normalize_l2(values: Tensor) -> Tensor:
    """Along the last dimension, in float32. A product has a cheaper gradient than `functional.normalize`'s quotient."""
    values = values.float()
    return values * torch.linalg.vector_norm(values, dim=-1, keepdim=True).clamp_min(1e-12).reciprocal()


class NormScale(nn.Module):
    """L2-normalise the last dimension, then scale each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((channels,), _INITIAL_SCALE))

    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=-1) * self.scale


class BatchNorm(nn.BatchNorm1d):
    """Uses its running statistics for a batch too small to have its own, such as one neighbour."""

    def forward(self, x: Tensor) -> Tensor:
        uses_batch = self.training and x.shape[0] > 1
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(x, *statistics, self.weight, self.bias, uses_batch, self.momentum or 0, self.eps)


def rows(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, whose gradient on a CPU adds up in a fixed order, so that training can be repeated exactly."""
    if index.ndim == 1:
        return values.index_select(0, index)
    return values.index_select(0, index.flatten()).view(*index.shape, *values.shape[1:])
