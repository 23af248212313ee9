"""cuDNN's convolution with bias, shortcut and ReLU in one kernel, for the layers where it proves right and quick."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from roicache.runtime.transfers import wait

from .convolution import Convolution, Convolve

_TRIAL_VALUES = 1 << 20  # a smaller input shows nothing about speed
_TOLERANCE = 0.02  # of the largest output
_HEADROOM = 32  # the fused ReLU may turn NaN into zero and so hide an overflow: stay this far from one
_TIMING_NOISE = 1.25


def fastest_convolution(conv: Convolution) -> Convolve:
    """PyTorch's tracker has the fused kernel 17 times as slow on a 7x7 stem, and no two cuDNN versions are alike.

    So each layer tries it once, on its first sizeable input.
    """
    if not (conv.relu and conv.is_usual(8)):
        return conv
    chosen: Convolve | None = None

    def fused(x: Tensor, residual: Tensor | None) -> Tensor:
        rest = (conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        if residual is None:
            return torch.cudnn_convolution_relu(x, conv.weight, *rest)
        return torch.cudnn_convolution_add_relu(x, conv.weight, residual, 1.0, *rest)

    def convolve(x: Tensor, residual: Tensor | None) -> Tensor:
        nonlocal chosen
        try:
            if chosen is None and x.numel() >= _TRIAL_VALUES:
                chosen = fused if _pays(lambda: fused(x, residual), lambda: conv(x, residual)) else conv
            return (chosen or conv)(x, residual)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # cuDNN has no fused kernel for this shape, or is absent
            chosen = conv
            return conv(x, residual)

    return convolve


def _pays(fused: Callable[[], Tensor], plain: Callable[[], Tensor]) -> bool:
    expected = plain()
    largest = expected.max()
    is_right = fused().sub_(expected).abs_().max() <= _TOLERANCE * largest
    if not (is_right and largest < torch.finfo(expected.dtype).max / _HEADROOM):
        return False
    return _seconds(fused, expected.device) < _TIMING_NOISE * _seconds(plain, expected.device)


def _seconds(work: Callable[[], Tensor], device: torch.device) -> float:
    times = []
    for _ in range(3):
        wait(device)
        started = time.perf_counter()
        work()
        wait(device)
        times.append(time.perf_counter() - started)
    return min(times)
