"""A convolution with its shortcut and ReLU, as PyTorch computes it anywhere. `cpu/` and `cudnn.py` have faster ways."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

Convolve = Callable[[Tensor, Tensor | None], Tensor]  # of the input and the residual, which it may overwrite


@dataclass(frozen=True, kw_only=True, eq=False)
class Convolution:
    weight: Tensor  # [K, C, S, S], channels last
    bias: Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    relu: bool

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = functional.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
        return self.finish(x, residual)

    def finish(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x = x if residual is None else x.add_(residual)
        return x.relu_() if self.relu else x

    def is_usual(self, channel_group: int) -> bool:
        """1x1 or 3x3, evenly strided and padded to keep its size, on whole groups of channels."""
        outputs, inputs, size, other_size = self.weight.shape
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        is_plain = geometry == ((size // 2,) * 2, self.stride[:1] * 2, (1, 1), 1)
        return is_plain and size == other_size in (1, 3) and inputs % channel_group == outputs % channel_group == 0
