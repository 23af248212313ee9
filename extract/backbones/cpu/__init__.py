"""Fast convolutions for CPUs. Numba and the compiled loops are loaded only when a layer first runs on them."""

import functools

import torch
from torch import Tensor

from ..convolution import Convolution, Convolve

_LAYOUTS = 6  # kept of each weight: an RPN runs on five levels
_CHANNEL_GROUP = 64  # what the compiled loops work in; narrower layers would not gain from them


def fastest_convolution(conv: Convolution, instructions: str | None = None) -> Convolve:
    """For a CPU with these `instructions`, such as AVX2; by default this one."""
    instructions, dtype = instructions or torch.backends.cpu.get_cpu_capability(), conv.weight.dtype
    can_compile = dtype == torch.float32 and conv.is_usual(_CHANNEL_GROUP)
    if can_compile and (conv.weight.shape[2], conv.stride[0]) == (3, 1) and instructions in ("AVX2", "AVX512"):
        fast = _winograd(conv)
    elif can_compile and instructions == "AVX2":  # AVX-512 doubles oneDNN's rate, but not that of the sparse loop
        fast = _sparse(conv)
    elif _onednn_takes(dtype):
        fast = _onednn(conv)
    else:
        return conv
    takes = (conv.weight.shape[1] * conv.groups, dtype)
    # The compiled loops check no bounds, so an input that does not fit goes to PyTorch, which says why.
    return lambda x, residual: (fast if x.numel() and (x.shape[1], x.dtype) == takes else conv)(x, residual)


def _winograd(conv: Convolution) -> Convolve:
    packed = functools.cache(lambda pack: pack(conv.weight))

    def convolve(x: Tensor, residual: Tensor | None) -> Tensor:
        from . import winograd

        x = winograd.convolve(x, packed(winograd.pack_kernel), conv.bias, conv.relu and residual is None)
        return x if residual is None else conv.finish(x, residual)

    return convolve


def _sparse(conv: Convolution) -> Convolve:
    packed = functools.cache(lambda pack: pack(conv.weight))

    def convolve(x: Tensor, residual: Tensor | None) -> Tensor:
        from . import sparse

        return sparse.convolve(x, packed(sparse.pack_kernel), conv.bias, conv.stride[0], conv.relu, residual)

    return convolve


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(conv: Convolution) -> Convolve:
    geometry, activation = (conv.padding, conv.stride, conv.dilation, conv.groups), "relu" if conv.relu else None

    @functools.lru_cache(_LAYOUTS)
    def packed(shape: torch.Size) -> Tensor:
        """Its layout depends on the input's size, and converting a wrong one can take longer than the convolution."""
        return torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *geometry, [1, *shape])

    def convolve(x: Tensor, residual: Tensor | None) -> Tensor:
        operands = (x.contiguous(memory_format=torch.channels_last), packed(x.shape[1:]), conv.bias, *geometry)
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(*operands, activation or "none", [], "")
        residual = residual.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise_.binary(residual, *operands, "add", 1.0, activation, [], "")

    return convolve
