"""Rewrites an MMDetection model for inference: batch norm folded in, channels last, activations fused."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from mmcv.cnn import Conv2d, ConvModule, ConvTranspose2d
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from .. import cpu, cudnn
from ..convolution import Convolution

_CONTAINERS = {"ResNet", "ResNetV1d", "ResNeXt", "ResLayer", "VGG16Trunk", "FPN", "RPNHead", "FCNMaskHead"}


@dataclass(frozen=True)
class Tuning:
    dtype: torch.dtype
    plain: bool = False  # PyTorch's own convolution: slower, but it starts at once


class FusedConv(nn.Module):
    """relu(norm(conv(x)) + residual). It may overwrite the residual: a block's shortcut is not read again.

    The one place where devices take different ways.
    """

    def __init__(self, conv: Convolution, plain: bool) -> None:
        super().__init__()
        self.conv, self._plain = conv, plain
        fastest = {"cpu": cpu.fastest_convolution, "cuda": cudnn.fastest_convolution}.get(conv.weight.device.type)
        self._convolve = conv if plain or fastest is None else fastest(conv)

    @classmethod
    def of(cls, layer: Any, norm: Any, relu: bool, how: Tuning) -> "FusedConv":
        weight, bias = layer.weight.detach(), layer.bias
        if norm is not None:
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            weight, bias = fuse_conv_bn_weights(weight, bias, *statistics)
        conv = Convolution(
            weight=weight.detach().to(how.dtype, memory_format=torch.channels_last),
            bias=(weight.new_zeros(len(weight)) if bias is None else bias).detach().to(how.dtype),
            relu=relu,
            **{name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")},
        )
        return cls(conv, how.plain)

    @property
    def is_pointwise(self) -> bool:
        return self.conv.is_usual(1) and self.conv.weight.shape[2] == 1

    def linear_part(self) -> "FusedConv":
        """A 1x1 convolution without its stride, bias and activation."""
        bias = torch.zeros_like(self.conv.bias)
        return FusedConv(replace(self.conv, stride=(1, 1), relu=False, bias=bias), self._plain)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._convolve(x, residual)


class FusedBlock(nn.Module):
    """A ResNet block. It may overwrite its input, unless it has a projection shortcut, as a stage's first does."""

    def __init__(self, block: Any, how: Tuning) -> None:
        super().__init__()
        self.convs = nn.ModuleList(FusedConv.of(conv, norm, True, how) for conv, norm in _block_layers(block))
        self.shortcut = tune(block.downsample, how) if block.downsample else None

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.convs[0](x), self.shortcut(x) if self.shortcut else x)

    def finish(self, x: Tensor, residual: Tensor) -> Tensor:
        """The rest of the block, after its first convolution."""
        *middle, last = list(self.convs)[1:]
        for conv in middle:
            x = conv(x)
        return last(x, residual)


class HalvingMaxPool(nn.Module):
    """2x2 max pooling. PyTorch's own also computes indices, which takes most of its time."""

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2] // 2 * 2, x.shape[3] // 2 * 2
        x = torch.maximum(x[:, :, 0:height:2], x[:, :, 1:height:2])
        return torch.maximum(x[..., 0:width:2], x[..., 1:width:2])


class DoublingConv(nn.Module):
    """A mask head's transposed 2x2 convolution, as a 1x1 convolution that gives four pixels at once."""

    def __init__(self, layer: Any, how: Tuning) -> None:
        super().__init__()
        conv = nn.Conv2d(layer.in_channels, 4 * layer.out_channels, 1, device="meta")
        conv.weight = nn.Parameter(layer.weight.permute(2, 3, 1, 0).reshape(conv.weight.shape))
        conv.bias = None if layer.bias is None else nn.Parameter(layer.bias.repeat(4))
        self.conv = FusedConv.of(conv, None, False, how)

    @staticmethod
    def fits(layer: Any) -> bool:
        geometry = (layer.kernel_size, layer.stride, layer.padding, layer.output_padding, layer.dilation, layer.groups)
        return geometry == ((2, 2), (2, 2), (0, 0), (0, 0), (1, 1), 1)

    def forward(self, x: Tensor) -> Tensor:
        count, _, height, width = x.shape
        pixels = self.conv(x).permute(0, 2, 3, 1).unflatten(3, (2, 2, -1)).transpose(2, 3)
        return pixels.reshape(count, 2 * height, 2 * width, pixels.shape[-1]).permute(0, 3, 1, 2)


class Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


def _block_layers(block: Any) -> list[tuple[Any, Any]]:
    numbers = (1, 2, 3) if isinstance(block, Bottleneck) else (1, 2)
    return [(getattr(block, f"conv{number}"), getattr(block, f"norm{number}")) for number in numbers]


def _can_fuse(conv: Any, norm: Any = None) -> bool:
    is_plain = type(conv) in (nn.Conv2d, Conv2d) and conv.padding_mode == "zeros"
    return is_plain and (norm is None or isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm))


def tune(module: Any, how: Tuning) -> Any:
    """A module that computes the same in `how.dtype`. Layers that it does not know are only cast."""
    if type(module).forward in (Bottleneck.forward, BasicBlock.forward):
        if not getattr(module, "with_plugins", False) and all(_can_fuse(*pair) for pair in _block_layers(module)):
            return FusedBlock(module, how)
    elif type(module) is ConvModule:
        activation = module.activate if module.with_activation else None
        is_usual = module.order == ("conv", "norm", "act") and not module.with_explicit_padding
        if is_usual and _can_fuse(module.conv, module.norm) and isinstance(activation, nn.ReLU | None):
            return FusedConv.of(module.conv, module.norm, activation is not None, how)
    elif type(module) is nn.Sequential:
        return _tune_sequence(list(module), how)
    elif type(module) is nn.MaxPool2d and (module.kernel_size, module.stride, module.padding) == (2, 2, 0):
        return module if module.ceil_mode else HalvingMaxPool()
    elif type(module) in (nn.ConvTranspose2d, ConvTranspose2d) and DoublingConv.fits(module):
        return DoublingConv(module, how)
    elif _can_fuse(module):
        return FusedConv.of(module, None, False, how)
    elif isinstance(module, ResNet) and not module.deep_stem and _can_fuse(module.conv1, module.norm1):
        # In bf16, the first layer alone would cause two thirds of the error of the whole network.
        stem = replace(how, dtype=torch.float32) if how.dtype == torch.bfloat16 else how
        module.conv1 = FusedConv.of(module.conv1, module.norm1, True, stem)
        module.relu = Cast(how.dtype)
        setattr(module, module.norm1_name, nn.Identity())
    # Only MMDetection's own containers are opened: a foreign layer may read its children's weights directly.
    if isinstance(module, nn.ModuleList) or type(module).__name__ in _CONTAINERS:
        for name, child in module.named_children():
            setattr(module, name, tune(child, how))
    return module.to(how.dtype)


def _tune_sequence(layers: list[Any], how: Tuning) -> nn.Sequential:
    tuned = []
    while layers:
        layer = layers.pop(0)
        if _can_fuse(layer):
            norm = layers.pop(0) if layers and _can_fuse(layer, layers[0]) else None
            relu = layers.pop(0) if layers and isinstance(layers[0], nn.ReLU) else None
            tuned.append(FusedConv.of(layer, norm, relu is not None, how))
        else:
            tuned.append(tune(layer, how))
    return nn.Sequential(*tuned)
