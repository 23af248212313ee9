"""What transformers and timm know of a model: how it wants its pixels, and how to get its patch grid or its vector."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, cast

import torch
from PIL import Image
from torch import Tensor, nn

from roicache.runtime.errors import InputError
from roicache.runtime.pretrained import Pretrained

from .spec import Preprocessing

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedConfig

# A model's outputs do not say how to read them (MAE shuffles its patches), so only tested types are taken.
PATCH_TYPES = (
    *("vit", "deit", "ijepa", "dinov2", "dinov2_with_registers", "dinov3_vit"),
    *("siglip", "siglip_vision_model", "clip", "clip_vision_model"),
)
CONVOLUTIONAL_TYPES = ("convnext", "convnextv2", "resnet", "regnet")
_CONVOLUTIONAL_STRIDE = 32


@dataclass(frozen=True)
class Description:
    preprocessing: Preprocessing
    stride: int | None  # pixels a cell; None if the model takes only its own size


class Encoder(Protocol):
    """Both methods take normalised [B, 3, H, W] pixels."""

    stride: int

    def grid(self, pixels: Tensor) -> Tensor:
        """[B, h, w, C] cells that cover the pixels."""

    def vector(self, pixels: Tensor) -> Tensor:
        """[B, C]; in the space shared with text, where there is one."""


def library_of(pretrained: Pretrained) -> "type[TimmEncoder | TransformersEncoder]":
    return TimmEncoder if "pretrained_cfg" in pretrained.settings("config.json") else TransformersEncoder


def image_processor(pretrained: Pretrained) -> "BaseImageProcessor":
    from transformers import AutoImageProcessor

    with pretrained.loading():
        return AutoImageProcessor.from_pretrained(pretrained.folder, trust_remote_code=False)


def byte_statistics(processor: "BaseImageProcessor") -> tuple[tuple[float, ...], tuple[float, ...]]:
    """An image processor's mean and deviation, on the scale of bytes."""
    settings = processor.to_dict()
    scale = settings["rescale_factor"] if settings.get("do_rescale") else 1
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    return _channels(mean, 1 / scale), _channels(std, 1 / scale)


def _channels(values: object, factor: float) -> tuple[float, ...]:
    return tuple(round(value * factor, 4) for value in torch.tensor(values, dtype=torch.float64).expand(3).tolist())


def _last_tokens(tokens: Tensor, pixels: Tensor, stride: int) -> Tensor:
    """[B, T, C] -> [B, h, w, C]. Class and register tokens come before the patches."""
    rows, columns = pixels.shape[2] // stride, pixels.shape[3] // stride
    return tokens[:, -rows * columns :].unflatten(1, (rows, columns))


class TransformersEncoder:
    @staticmethod
    def describe(pretrained: Pretrained) -> Description:
        config = pretrained.config()
        if config.model_type not in (known := (*PATCH_TYPES, *CONVOLUTIONAL_TYPES)):
            raise InputError(
                f"{pretrained.source} is of type {config.model_type}. "
                f"A backbone is any timm model, or of one of transformers' types {', '.join(known)}."
            )
        processor = image_processor(pretrained)
        settings = processor.to_dict()
        resized = dict(settings["size"])
        side = resized.get("shortest_edge") or min(resized["height"], resized["width"])
        seen = dict(settings["crop_size"]) if settings.get("do_center_crop") else resized
        size = (seen.get("width", side), seen.get("height", side))
        resample = Image.Resampling(settings["resample"]).name.lower()
        return Description(
            Preprocessing(*byte_statistics(processor), resample, size, side), _transformers_stride(config)
        )

    def __init__(self, pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> None:
        from transformers import MODEL_MAPPING, CLIPVisionModelWithProjection

        whole = pretrained.config()
        config = getattr(whole, "vision_config", whole)
        kind, prefixes = MODEL_MAPPING[type(config)], ("",) if config is whole else ("vision_", "visual_")
        if whole.model_type == "clip":
            kind, config.projection_dim = CLIPVisionModelWithProjection, whole.projection_dim
        # A classifier's checkpoint has no weights for ViT's pooler.
        options = {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(kind).parameters else {}
        self._model = pretrained.load(kind, config, dtype, prefixes, **options)
        self._model.to(device, memory_format=torch.channels_last)
        self.stride = _transformers_stride(whole)
        flag = "interpolate_pos_encoding"
        self._options = {flag: True} if flag in inspect.signature(self._model.forward).parameters else {}
        for module in self._model.modules():
            if callable(interpolate := getattr(module, flag, None)):
                setattr(module, flag, _once_for_each_size(interpolate))

    def grid(self, pixels: Tensor) -> Tensor:
        cells = self._model(pixels, **self._options).last_hidden_state
        return _last_tokens(cells, pixels, self.stride) if cells.ndim == 3 else cells.permute(0, 2, 3, 1)

    def vector(self, pixels: Tensor) -> Tensor:
        output = self._model(pixels, **self._options)
        found = output.get("image_embeds", output.get("pooler_output"))
        return output.last_hidden_state[:, 0] if found is None else found.flatten(1)


def _transformers_stride(config: "PreTrainedConfig") -> int:
    is_patches = config.model_type in PATCH_TYPES
    return getattr(config, "vision_config", config).patch_size if is_patches else _CONVOLUTIONAL_STRIDE


def _once_for_each_size(interpolate: Callable[[Tensor, int, int], Tensor]) -> Callable[[Tensor, int, int], Tensor]:
    """transformers resizes the position embeddings anew for every batch."""
    known: dict[tuple[int, int], Tensor] = {}

    def positions(tokens: Tensor, height: int, width: int) -> Tensor:
        if (height, width) not in known:
            known[height, width] = interpolate(tokens, height, width)
        return known[height, width]

    return positions


class _TimmModel(Protocol):
    pretrained_cfg: Mapping[str, object]
    forward_features: Callable[[Tensor], Tensor]
    forward_head: Callable[..., Tensor]


class TimmEncoder:
    @staticmethod
    def describe(pretrained: Pretrained) -> Description:
        from timm.data import resolve_model_data_config

        with torch.device("meta"):
            model = _timm_model(pretrained)
        settings = resolve_model_data_config(model)
        height, width = settings["input_size"][1:]
        resample = settings["interpolation"] if settings["interpolation"] != "random" else "bicubic"
        statistics = (_channels(settings["mean"], 255), _channels(settings["std"], 255))
        is_fixed = cast(_TimmModel, model).pretrained_cfg.get("fixed_input_size") and not _takes_any_size(model)
        return Description(
            Preprocessing(*statistics, resample, (width, height), min(width, height)),
            None if is_fixed else _timm_stride(model),
        )

    def __init__(self, pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> None:
        with torch.device("meta"):
            options = {"dynamic_img_size": True} if _takes_any_size(_timm_model(pretrained)) else {}
        model = _timm_model(pretrained, **options)
        with pretrained.loading():
            model.load_state_dict(pretrained.tensors())
        model.eval().requires_grad_(False).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._model, self.stride = cast(_TimmModel, model), _timm_stride(model)
        self._is_channels_last = getattr(model, "output_fmt", None) == "NHWC"

    def grid(self, pixels: Tensor) -> Tensor:
        cells = self._model.forward_features(pixels)
        if cells.ndim == 3:
            return _last_tokens(cells, pixels, self.stride)
        return cells if self._is_channels_last else cells.permute(0, 2, 3, 1)

    def vector(self, pixels: Tensor) -> Tensor:
        return self._model.forward_head(self._model.forward_features(pixels), pre_logits=True)


def _timm_model(pretrained: Pretrained, **options: object) -> nn.Module:
    """With random weights. timm's own loader would also take a pickle, or a name that leads to another repository."""
    import timm

    config = pretrained.settings("config.json")
    name = str(config.get("architecture"))
    if not name.isidentifier() or not timm.is_model(name):
        raise InputError(f"{pretrained.source} is a {name}, which timm {timm.__version__} lacks.")
    with pretrained.loading():
        options |= cast(dict[str, object], config.get("model_args") or {})
        options |= {key: config[key] for key in ("num_classes", "global_pool") if config.get(key) is not None}
        preprocessing = cast(dict[str, object], config["pretrained_cfg"])
        known = {key: value for key, value in preprocessing.items() if hasattr(timm.models.PretrainedCfg, key)}
        return timm.create_model(name, pretrained=False, checkpoint_path=None, pretrained_cfg_overlay=known, **options)


def _takes_any_size(model: nn.Module) -> bool:
    return hasattr(model, "dynamic_img_size")


def _timm_stride(model: nn.Module) -> int:
    stages = getattr(model, "feature_info", None)
    return max(stage["reduction"] for stage in stages) if stages else _CONVOLUTIONAL_STRIDE
