"""A detector, pinned down: its config, resizing and weights. Cheap to make and to send: nothing is built."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roicache.cache_schema.labels import clean_label
from roicache.cache_schema.recipe import MAP_TAP, Recipe, TrainedOn
from roicache.extract.settings import DetectorSettings
from roicache.runtime.errors import InputError
from roicache.runtime.hub import hub_file
from roicache.runtime.pretrained import hash_weights

from . import catalog, weights
from .bridge import load_mmdetection

if TYPE_CHECKING:
    import torch

    from .backbone import Rcnn

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True, kw_only=True)
class DetectorSpec:
    model: dict[str, Any]  # MMDetection's `model` section
    imports: list[str]  # its `custom_imports`
    resize: dict[str, Any]
    weights_sha256: str
    has_heads: bool  # False for a classifier's trunk
    classes: list[str] | None  # the checkpoint's
    trained_on: TrainedOn
    source: dict[str, Any]  # the settings that give this spec; `held_out`; the config's `classes`

    @property
    def identity(self) -> dict[str, Any]:
        """The recipe's `model`."""
        config = {key: value for key, value in self.model.items() if key != "train_cfg"}
        return {"config": config, "resize": self.resize, "weights_sha256": self.weights_sha256}

    @property
    def label(self) -> str:
        return Path(self.source["detector"]).name

    @property
    def taps(self) -> tuple[str, ...]:
        return ("roi512", MAP_TAP) if self.is_vgg else ("c3", "c4", "roi512", MAP_TAP)

    @property
    def is_vgg(self) -> bool:
        return self.model["backbone"]["type"] == "VGG16Trunk"

    @property
    def class_names(self) -> list[str]:
        """The checkpoint's, else those of the config's dataset, else COCO's: the first that fit the box head."""
        head = self.model["roi_head"]["bbox_head"]
        count = (head[-1] if isinstance(head, list) else head).get("num_classes", 80)
        for known in (self.classes, self.source.get("classes"), "CocoDataset"):
            names = _dataset_classes(known) if isinstance(known, str) else known
            if names and len(names) == count:
                return [clean_label(name) for name in names]
        return [f"class {i}" for i in range(count)]

    def resized(self, width: int, height: int) -> tuple[int, int]:
        """The size at which the network sees an image, rounded as mmcv rounds it."""
        scale = self.resize["scale"]
        if not self.resize["keep_ratio"]:
            return scale[0], scale[1]
        factor = min(max(scale) / max(width, height), min(scale) / min(width, height))
        return max(int(width * factor + 0.5), 1), max(int(height * factor + 0.5), 1)

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """Resized, then padded as the config says. It depends on this image alone, never on its batch."""
        return self.with_padding(*self.resized(width, height))

    def with_padding(self, width: int, height: int) -> tuple[int, int]:
        step = self.model["data_preprocessor"].get("pad_size_divisor", 1)
        width, height = (max(side, 16 * self.is_vgg) for side in (width, height))
        return width + -width % step, height + -height % step

    def build(self, precision: str, device: "torch.device") -> "Rcnn":
        load_mmdetection()
        from .backbone import Rcnn

        return Rcnn(self, precision, device)

    def require_heads(self) -> None:
        if not self.has_heads:
            raise InputError(
                f"{self.source['weights']} is only a trunk: the detector's heads are untrained and cannot detect. "
                "Train them with `roicache train-detector`, or give --weights a detector's checkpoint (or `zoo`)."
            )


def resolve(settings: DetectorSettings, default: str = catalog.DEFAULT_RESNET) -> DetectorSpec:
    detector = settings.detector or default
    config = catalog.load_config(detector, settings.override)
    source = catalog.weights_source(detector, settings.weights)
    path = weights.locate(source)
    names, meta = weights.read_checkpoint(path, names_only=True)
    model = without_init(json.loads(json.dumps(config.model.to_dict(), default=str)))
    model["data_preprocessor"] = model.get("data_preprocessor") or {"type": "DetDataPreprocessor"}
    if weights.is_trunk(names):
        _adopt_trunk_preprocessing(model, source)
    else:
        _require_same_style(model, meta, source)
    step = catalog.resize_step(config)
    scale = [step["scale"]] * 2 if isinstance(step["scale"], int) else list(step["scale"])
    if settings.short_side:
        scale = [round(side * settings.short_side / min(scale)) for side in scale]
    imports = (config.get("custom_imports") or {}).get("imports") or []
    return DetectorSpec(
        model=model,
        imports=[imports] if isinstance(imports, str) else list(imports),
        resize={
            "scale": scale,
            "keep_ratio": step.get("keep_ratio", False),
            "interpolation": step.get("interpolation", "bilinear"),
            "backend": step.get("backend", "cv2"),
        },
        weights_sha256=hash_weights(path),
        has_heads=not weights.is_trunk(names),
        classes=_classes(meta),
        trained_on=_trained_on(source, meta),
        source={
            "detector": _absolute(detector),
            "weights": _absolute(source),
            "short_side": settings.short_side,
            "override": list(settings.override),
            "held_out": meta.get("roicache", {}).get("held_out"),
            **({} if weights.is_trunk(names) or _classes(meta) else {"classes": _configured_classes(config)}),
        },
    )


def recorded(recipe: Recipe, detector: str | None = None, weights_source: str | None = None) -> DetectorSpec:
    """The detector that made a cache or a run. The two sources may be given anew, where files have moved.

    Caches and runs get passed around, so the config file that one names is never run. The model is built from the
    recorded config, and only from MMDetection's registered parts, unless the user names a config.
    """
    if "detector" not in recipe.source:
        raise InputError("These features were written by `write_features`, so there is no detector to run.")
    source = recipe.source | ({"weights": _absolute(weights_source)} if weights_source else {})
    if detector:
        settings: dict[str, Any] = {"short_side": source["short_side"], "override": tuple(source["override"])}
        return resolve(DetectorSettings(detector=detector, weights=source["weights"], **settings))
    if foreign := re.search(r'"type": "(?!(?:mmdet\.)?\w+")([^"]*)', json.dumps(recipe.model["config"])):
        raise InputError(
            f"The recorded detector uses {foreign[1]}, which is not MMDetection's. Give --detector its config."
        )
    path = weights.locate(source["weights"])
    names, meta = weights.read_checkpoint(path, names_only=True)
    return DetectorSpec(
        model={**recipe.model["config"], "train_cfg": None},
        imports=[],
        resize=recipe.model["resize"],
        weights_sha256=hash_weights(path),
        has_heads=not weights.is_trunk(names),
        classes=_classes(meta),
        trained_on=recipe.trained_on,
        source=source,
    )


def _classes(meta: dict[str, Any]) -> list[str] | None:
    return _named_classes(meta.get("dataset_meta")) or _named_classes(meta)


def _named_classes(description: Mapping[str, Any] | None) -> list[str] | None:
    """MMDetection 2, and checkpoints converted from it, write the key in capitals."""
    classes = {str(key).lower(): value for key, value in (description or {}).items()}.get("classes")
    return [classes] if isinstance(classes, str) else [str(name) for name in classes] if classes else None


def _configured_classes(config: Any) -> list[str] | str | None:
    """Their names, or the name of the kind of dataset that knows them."""
    dataset = catalog.evaluation_dataset(config)
    return _named_classes(dataset.get("metainfo")) or (kind if isinstance(kind := dataset.get("type"), str) else None)


def _dataset_classes(kind: str) -> list[str] | None:
    load_mmdetection()
    import mmdet.datasets

    return _named_classes(getattr(getattr(mmdet.datasets, kind.removeprefix("mmdet."), None), "METAINFO", None))


def _absolute(name: str) -> str:
    return str(Path(name).absolute()) if "://" not in name and Path(name).is_file() else name


def without_init(node: Any) -> Any:
    """Building must download nothing, and where a config's training once started does not change its features."""
    if not isinstance(node, dict):
        return node
    is_start = {"pretrained", "_scope_"}
    if isinstance(node.get("init_cfg"), dict) and node["init_cfg"].get("type") == "Pretrained":
        is_start.add("init_cfg")
    return {key: without_init(value) for key, value in node.items() if key not in is_start}


def _adopt_trunk_preprocessing(model: dict[str, Any], source: str) -> None:
    """torchvision's and timm's trunks take scaled RGB and stride in the 3x3 convolution, whatever the config says."""
    statistics = _IMAGENET
    if source.startswith(f"{weights.HUB}timm/"):
        statistics = json.loads(hub_file(weights.split_hub_id(source)[0], "config.json").read_bytes())["pretrained_cfg"]
    model["data_preprocessor"] |= {key: [round(255 * value, 4) for value in statistics[key]] for key in _IMAGENET}
    model["data_preprocessor"]["bgr_to_rgb"] = True
    for section in (model["backbone"], model["roi_head"].get("shared_head") or {}):
        if "style" in section:
            section["style"] = "pytorch"


def _require_same_style(model: dict[str, Any], meta: dict[str, Any], source: str) -> None:
    """Caffe-style and PyTorch-style ResNets have the same keys, so the wrong one would load and give nonsense."""
    trained = set(re.findall(r"\bstyle=['\"](caffe|pytorch)", str(meta.get("cfg") or meta.get("config"))))
    style = model["backbone"].get("style")
    if trained and style and style not in trained:
        raise InputError(
            f"{source} was trained with a {trained.pop()}-style backbone, but the config's is {style}-style. "
            "Give --detector the config that it was trained with."
        )


def _trained_on(source: str, meta: dict[str, Any]) -> TrainedOn:
    if "roicache" in meta:
        return meta["roicache"]["trained_on"]
    if re.fullmatch(r"hf://timm/\w+\.[a-z0-9]+_in1k", source):
        return "leak-free"
    description = f"{source.rpartition('/')[2]} {meta.get('cfg') or meta.get('config')}"
    return "COCO" if re.search(r"_coco[_.-]|instances_train201[47]|lvis_v\d", description) else "unknown"
