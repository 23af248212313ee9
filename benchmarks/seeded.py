"""Seeded weights and generated photos, for benchmarks and tests that need no real ones."""

import itertools
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from roicache.extract.backbones.rcnn import catalog
from roicache.extract.backbones.rcnn.bridge import mmdetection
from roicache.extract.backbones.rcnn.spec import without_init

# A Mask R-CNN of about 50,000 weights.
TINY_CONFIG = """
_base_ = "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
model = dict(
    backbone=dict(depth=18, base_channels=4, stem_channels=4),
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=8),
    rpn_head=dict(in_channels=8, feat_channels=8, anchor_generator=dict(scales=[6])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=8, finest_scale=16),
        bbox_head=dict(in_channels=8, fc_out_channels=16, num_classes=4),
        mask_roi_extractor=dict(out_channels=8, finest_scale=16),
        mask_head=dict(in_channels=8, conv_out_channels=8, num_convs=1, num_classes=4),
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=600), rcnn=dict(max_per_img=12)),
)
test_dataloader = dict(dataset=dict(pipeline=[
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(128, 96), keep_ratio=True),
    dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")),
]))
"""


@mmdetection()
def stock_model(detector, overrides=()):
    """MMDetection's own model for a detector's config, without weights, as `inference_detector` wants it."""
    from mmdet.registry import MODELS

    config = catalog.load_config(detector, overrides)
    config.model = without_init(config.model.to_dict())
    model = MODELS.build(config.model)
    model.cfg = config
    model.eval()
    return model


def write_seeded_weights(detector, path: Path, seed=0, classes=None):
    """Save random weights, in the zoo's layout, under which activations keep their size and scores vary."""
    torch.manual_seed(seed)
    model = stock_model(detector).requires_grad_(False)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.0).mul_(0.3 if name.endswith("bn3") else 1)
            module.bias.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.2)
        elif isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(module.weight)
            module.weight.mul_({"rpn_reg": 0.005, "fc_reg": 0.05, "rpn_cls": 0.1}.get(name.rpartition(".")[2], 1))
    stem = next(module for module in model.backbone.modules() if isinstance(module, torch.nn.Conv2d))
    stem.weight.mul_(float(model.data_preprocessor.std.mean()) / 58)  # caffe-style inputs are not scaled
    meta = {"dataset_meta": {"classes": classes}} if classes else {}
    torch.save({"state_dict": model.state_dict(), "meta": meta}, path)
    return model


def write_seeded_trunk(detector, path: Path):
    """Save only what an ImageNet classifier has, as a built-in detector's default weights do."""
    state = write_seeded_weights(detector, path).state_dict()
    prefixes = ("backbone.", "roi_head.shared_head.")
    trunk = {name.removeprefix(prefix): state[name] for prefix in prefixes for name in state if name.startswith(prefix)}
    next(iter(trunk.values())).mul_(58)  # the first layer: a classifier's inputs are scaled, and the config's are not
    torch.save(trunk, path)


def write_tiny_detector(folder: Path, classes=None):
    """Returns the `detector` and `weights` settings."""
    (config := folder / "tiny.py").write_text(TINY_CONFIG)
    write_seeded_weights(str(config), folder / "tiny.pth", classes=classes)
    return {"detector": str(config), "weights": str(folder / "tiny.pth")}


def write_dataset(root, photos, sizes, boxes):
    """A COCO folder of these photos at these sizes, each with so many random boxes."""
    random, images, annotations = np.random.default_rng(0), [], []
    root.mkdir()
    for number, (photo, size) in enumerate(zip(photos, itertools.cycle(sizes))):
        Image.open(photo).convert("RGB").resize(size).save(root / f"{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg", "width": size[0], "height": size[1]})
        for box in random.uniform(0.05, 0.5, (boxes, 4)) * np.tile(size, 2):
            annotations.append({"id": len(annotations), "image_id": number, "category_id": 1, "bbox": box.tolist()})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "thing"}]}
    (root / "instances.json").write_text(json.dumps(content))
