"""A hub backbone, pinned down: its weights, preprocessing and pooling. Cheap to send: nothing is built."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from roicache.cache_schema.recipe import MAP_TAP, MEAN_SUFFIX, Recipe, TrainedOn
from roicache.runtime.errors import InputError, RecipeError
from roicache.runtime.pretrained import ALIGNED_TYPES, HUB, TEXT_TOWER, Pretrained

if TYPE_CHECKING:
    import torch

    from ..protocol import Backbone

Pool = Literal["map", "crop"]
_RESERVED_TAPS = ("c3", "c4", "roi512", MAP_TAP, "none")
_MAX_ASPECT = 4  # a panorama is shrunk further: attention's cost grows with the square of the patches
_ONLY_IMAGENET = re.compile(
    r"timm/\w+\.([a-z0-9]+_)?(in\d\dk_ft_)?in1k(_\d+)?|microsoft/resnet-\d+|facebook/convnext-\w+-\d+|google/vit-[\w-]+"
)
# Keys that saving a model again rewrites, and that change no value.
_IDLE_KEYS = re.compile(r"transformers_version|_name_or_path|(torch_)?dtype|id2label|label2id|label_\w+|architectures")


class Preprocessing(NamedTuple):
    """As the weights' authors give it."""

    mean: tuple[float, ...]  # on the scale of bytes
    std: tuple[float, ...]
    resample: str
    size: tuple[int, int]  # the width and height that the model was trained at
    short_side: int  # before the centre crop, which is never made here: a box may lie anywhere


@dataclass(frozen=True, kw_only=True)
class _Identity:
    architecture: str
    weights_sha256: str
    config_sha256: str
    pool: Pool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
    size: tuple[int, int] | None  # every crop or photo is squashed to this; or else
    short_side: int | None  # a photo keeps its shape,
    stride: int | None  # in whole cells


@dataclass(frozen=True, kw_only=True)
class HubSpec(_Identity):
    tap: str
    location: str  # hf://OWNER/NAME or a folder

    @property
    def identity(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(_Identity)}

    @property
    def source(self) -> dict[str, object]:
        source: dict[str, object] = {"backbone": self.location}
        if self.pool == "crop" and self.architecture in ALIGNED_TYPES:
            source[TEXT_TOWER] = self.location
        if self.trained_on == "unknown" and re.search("siglip|clip|dinov[23]", f"{self.architecture} {self.label}"):
            source["trained_on_note"] = f"{self.label} saw images from the web, which may include evaluation photos."
        return source

    @property
    def trained_on(self) -> TrainedOn:
        return "leak-free" if self.location.startswith(HUB) and _ONLY_IMAGENET.fullmatch(self.label) else "unknown"

    @property
    def label(self) -> str:
        return self.location.removeprefix(HUB) if self.location.startswith(HUB) else self.location.rpartition("/")[2]

    @property
    def taps(self) -> tuple[str, ...]:
        return (self.tap,)

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        if self.size:
            return self.size
        assert self.short_side and self.stride
        cells = self.short_side / max(min(width, height), max(width, height) / _MAX_ASPECT) / self.stride
        return max(round(width * cells), 1) * self.stride, max(round(height * cells), 1) * self.stride

    def pretrained(self) -> Pretrained:
        """Its files on this machine, which must be those that the spec was made from."""
        found = Pretrained.locate(self.location)
        found.require_weights(self.weights_sha256)
        if config_hash(found) != self.config_sha256:
            raise RecipeError(f"The config.json of {self.location} is not the one that the features were made with.")
        return found

    def build(self, precision: str, device: "torch.device") -> "Backbone":
        from .backbone import CropBackbone, MapBackbone

        return (CropBackbone if self.pool == "crop" else MapBackbone)(self, precision, device)


def config_hash(pretrained: Pretrained) -> str:
    def deciding(value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {key: deciding(item) for key, item in value.items() if not _IDLE_KEYS.fullmatch(key)}

    text = json.dumps(deciding(pretrained.settings("config.json")), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def resolve_backbones(
    flags: Sequence[str], *, pool: str | None = None, crop_size: int | None = None, short_side: int | None = None
) -> list[HubSpec]:
    """One spec for each NAME=SOURCE."""
    named: dict[str, str] = {}
    for flag in flags:
        tap, _, source = (text.strip() for text in flag.partition("="))
        if not source or not tap.isidentifier() or not tap.isascii():
            raise InputError(f"--backbone takes NAME=SOURCE, such as dino={HUB}facebook/dinov2-small, not {flag!r}.")
        if (tap := tap.lower()) in _RESERVED_TAPS or tap.endswith(MEAN_SUFFIX):
            raise InputError(f"A backbone's tap cannot be called {tap}: that name has another meaning.")
        if named.setdefault(tap, source) != source:
            raise InputError(f"Two backbones are called {tap}. Give each a name of its own.")
    specs = [resolve_backbone(tap, source, pool, crop_size, short_side) for tap, source in named.items()]
    if crop_size and specs and all(spec.pool == "map" for spec in specs):
        raise InputError("--crop-size goes with --pool crop. For --pool map, --short-side sets the size.")
    return specs


def resolve_backbone(
    tap: str, source: str, pool: str | None = None, crop_size: int | None = None, short_side: int | None = None
) -> HubSpec:
    from .libraries import library_of

    pretrained = Pretrained.locate(source)
    description, config = library_of(pretrained).describe(pretrained), pretrained.settings("config.json")
    given, stride = description.preprocessing, description.stride
    architecture = str(config.get("architecture") or config["model_type"])
    is_crop = pool == "crop" or (pool != "map" and architecture in ALIGNED_TYPES)
    size = given.size if is_crop or not stride else None
    if is_crop and crop_size and size != (crop_size, crop_size):
        if not stride:
            raise InputError(f"{source} takes only {given.size[0]}x{given.size[1]} pixels. Leave --crop-size out.")
        if crop_size % stride:
            below = max(crop_size - crop_size % stride, stride)
            raise InputError(f"--crop-size must be a multiple of {stride} for {source}, such as {below}.")
        size = (crop_size, crop_size)
    return _checked(
        f"The preprocessing of {source}",
        tap=tap,
        location=pretrained.source,
        architecture=architecture,
        weights_sha256=pretrained.weights_hash,
        config_sha256=config_hash(pretrained),
        pool="crop" if is_crop else "map",
        mean=given.mean,
        std=given.std,
        resample=given.resample,
        size=size,
        short_side=None if size else short_side or given.short_side,
        stride=None if size else stride,
    )


def is_hub(recipe: Recipe) -> bool:
    return "backbone" in recipe.source


def recorded(recipe: Recipe, moved: str | None = None) -> HubSpec:
    """The backbone that made a tap. `moved` is where its folder is now."""
    (tap,) = recipe.taps
    location = Pretrained.locate(moved or str(recipe.source["backbone"])).source
    spec = _checked(f"The recipe of {tap}", **{**recipe.model, "tap": tap, "location": location})
    spec.pretrained()
    return spec


def _checked(what: str, /, **fields: object) -> HubSpec:
    try:
        return msgspec.convert(fields, HubSpec)
    except msgspec.ValidationError as error:
        raise InputError(f"{what} cannot be used: {error}.") from None
