"""Built-in detectors, the zoo's list, and reading a config."""

import ast
import difflib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from roicache.runtime.errors import InputError, unknown_name

from .bridge import config_class, package_folder

DEFAULT_RESNET = "faster-rcnn-r50-c4"
DEFAULT_VGG = "faster-rcnn-vgg16"
_PAPER_SCALE = (1000, 600)
_C4 = {
    "faster": "faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco.py",
    "mask": "mask_rcnn/mask-rcnn_r50-caffe-c4_1x_coco.py",
}
_VGG16 = {
    "model.backbone": {"_delete_": True, "type": "VGG16Trunk"},
    "model.rpn_head": {"in_channels": 512, "feat_channels": 512},
    "model.roi_head.shared_head": None,
    "model.roi_head.bbox_roi_extractor": {"out_channels": 512, "roi_layer": {"output_size": 7}},
    "model.roi_head.bbox_head": {
        "type": "Shared2FCBBoxHead",
        "with_avg_pool": False,
        "in_channels": 512,
        "fc_out_channels": 4096,
    },
    "model.test_cfg.rpn.max_per_img": 300,
}
# A narrow FPN model that trains in minutes on a CPU.
_LIGHT = {
    "model.backbone.depth": 18,
    "model.neck": {"in_channels": [64, 128, 256, 512], "out_channels": 64},
    "model.rpn_head": {"in_channels": 64, "feat_channels": 64, "anchor_generator": {"scales": [4]}},
    "model.roi_head.bbox_roi_extractor": {"out_channels": 64, "finest_scale": 28},
    "model.roi_head.bbox_head": {"in_channels": 64, "fc_out_channels": 512},
    "model.train_cfg.rpn_proposal": {"nms_pre": 300, "max_per_img": 300},
    "model.train_cfg.rcnn.sampler.num": 128,
    "model.test_cfg.rpn": {"nms_pre": 300, "max_per_img": 300},
}
_LIGHT_MASKS = {
    "model.roi_head.mask_roi_extractor": {"out_channels": 64, "finest_scale": 28},
    "model.roi_head.mask_head": {"in_channels": 64, "conv_out_channels": 64},
}


@dataclass(frozen=True)
class BuiltIn:
    config: str  # among the zoo's
    changes: dict[str, Any]
    trunk: str  # ImageNet weights
    scale: tuple[int, int] | None = None


def _built_ins() -> Iterator[tuple[str, BuiltIn]]:
    for kind in ("faster", "mask"):
        for depth in (18, 50, 101):
            trunk = f"hf://timm/resnet{depth}.tv_in1k"
            fpn = f"{kind}_rcnn/{kind}-rcnn_r{max(depth, 50)}_fpn_1x_coco.py"
            if depth == 18:
                yield (
                    f"{kind}-rcnn-r18-light",
                    BuiltIn(fpn, _LIGHT | (_LIGHT_MASKS if kind == "mask" else {}), trunk, (640, 384)),
                )
                continue
            deeper = {"model.backbone.depth": 101, "model.roi_head.shared_head.depth": 101} if depth == 101 else {}
            yield f"{kind}-rcnn-r{depth}-c4", BuiltIn(_C4[kind], deeper, trunk, _PAPER_SCALE)
            yield f"{kind}-rcnn-r{depth}-fpn", BuiltIn(fpn, {}, trunk)
    yield DEFAULT_VGG, BuiltIn(_C4["faster"], _VGG16, "hf://timm/vgg16.tv_in1k", _PAPER_SCALE)


BUILT_INS = dict(_built_ins())


def _zoo_folder() -> Path:
    return package_folder("mmdet") / ".mim" / "configs"


@functools.cache
def zoo_models() -> dict[str, tuple[str, str | None]]:
    """Name -> config and weights' address, if any, from the metafiles that MMDetection ships."""
    import yaml

    models = {}
    for metafile in sorted(_zoo_folder().glob("*/metafile.yml")):
        content = yaml.load(metafile.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        for model in content if isinstance(content, list) else content.get("Models", []):
            stated = unquote(model["Config"]).removeprefix("configs/")
            places = (stated, f"{metafile.parent.name}/{Path(stated).name}")  # some state a wrong folder
            if config := next((place for place in places if (_zoo_folder() / place).is_file()), None):
                models[model["Name"]] = config, model.get("Weights")
    return models


def weights_source(detector: str, weights: str | None) -> str:
    """What `--weights` stands for, with its default filled in."""
    built_in = BUILT_INS.get(detector)
    if weights not in (None, "zoo"):
        return str(weights)
    if built_in and weights is None:
        return built_in.trunk
    if url := zoo_models().get(detector, ("", None))[1]:
        return url
    config = Path(detector).name if not built_in else "" if built_in.changes else Path(built_in.config).name
    urls = [url for file, url in zoo_models().values() if url and Path(file).name == config]
    if weights and urls:
        return urls[0]
    if weights:
        raise InputError(f"The zoo has no weights for {detector}. Train some with `roicache train-detector`.")
    raise InputError(
        f"{detector} needs --weights: a checkpoint, or an ImageNet trunk such as hf://timm/resnet50.tv_in1k."
    )


def load_config(detector: str, overrides: Sequence[str]) -> Any:
    """The detector's whole config. It is a Python file, and reading it runs it."""
    built_in = BUILT_INS.get(detector)
    if built_in:
        path = _zoo_folder() / built_in.config
    elif Path(detector).is_file():
        path = Path(detector)
    elif detector in zoo_models():
        path = _zoo_folder() / zoo_models()[detector][0]
    elif Path(detector).suffix == ".py":
        raise InputError(f"The config {detector} does not exist.")
    else:
        nearest = difflib.get_close_matches(detector, zoo_models(), n=1)
        raise unknown_name("detector", detector, [*BUILT_INS, *nearest])
    reader = config_class()
    try:
        config = reader.fromfile(str(path))
    except Exception as error:  # whatever the user's file raises
        raise InputError(f"The config {path} cannot be read: {error}") from None
    if not {"backbone", "rpn_head", "roi_head"} <= {key for key, value in config.get("model", {}).items() if value}:
        raise InputError(
            f"{detector} is a {config.get('model', {}).get('type', 'config with no model')}, not an R-CNN: "
            "a one-stage detector has no region head, and a tracker only wraps one. Use a Faster or Mask R-CNN."
        )
    if built_in:
        config.merge_from_dict(built_in.changes)
        if built_in.scale:
            resize_step(config)["scale"] = built_in.scale
    for override in overrides:
        _apply_override(config, override)
    return config


def _apply_override(config: Any, override: str) -> None:
    key, equals, text = (piece.strip() for piece in override.partition("="))
    *parents, leaf = key.split(".")
    node = config
    for parent in parents:
        node = node.get(parent) if hasattr(node, "get") else None
    if not equals or not hasattr(node, "get") or leaf not in node:
        raise InputError(f"--override takes KEY=VALUE with a key that the config has, not {override!r}.")
    try:
        node[leaf] = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        node[leaf] = text


def evaluation_dataset(config: Any) -> Any:
    dataset = (config.get("test_dataloader") or {}).get("dataset", {})
    while "dataset" in dataset:
        dataset = dataset["dataset"]
    return dataset


def resize_step(config: Any) -> Any:
    """The test pipeline's one step that changes pixels."""
    pipeline = evaluation_dataset(config).get("pipeline") or config.get("test_pipeline") or []
    steps = [step for step in pipeline if not str(step["type"]).rpartition(".")[2].startswith(("Load", "Pack"))]
    if len(steps) != 1 or not str(steps[0]["type"]).endswith("Resize") or not steps[0].get("scale"):
        found = ", ".join(str(step["type"]) for step in steps) or "no such step"
        raise InputError(f"The config's test pipeline must be one Resize with a scale, but it has {found}.")
    return steps[0]
