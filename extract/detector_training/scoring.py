"""Box and mask AP of a detector, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from roicache.cache_schema import boxes
from roicache.cache_schema.annotations import AnnotationSet, Objects
from roicache.cache_schema.masks import to_rle
from roicache.runtime.terminal import progress

from ..backbones.rcnn.spec import DetectorSpec
from ..workers.device_loop import DeviceLoop
from ..workers.jobs import ImageJob, Network, batch_order
from .loop import has_masks

Shape = Literal["bbox", "segm"]
_SHAPES: tuple[tuple[Shape, str, str], ...] = (("bbox", "box", "detected"), ("segm", "mask", "masks"))


class Precision(TypedDict):
    """A row of metrics.json."""

    dataset: str
    split: str
    setting: str
    metric: str
    protocol: str
    value: float
    hits: None
    total: int
    trained_on: str


def average_precision(
    spec: DetectorSpec, splits: Sequence[tuple[AnnotationSet, str]], device: torch.device
) -> list[Precision]:
    """Rows for each (images of one split, its name). An unreadable image's objects are misses."""
    rows = []
    with DeviceLoop(device) as loop:
        for dataset, split in splits:
            found = _detect(loop, Network(spec, "fp32", {}), dataset, f"Scoring {dataset.name} {split}")
            rows += [
                Precision(
                    dataset=dataset.name,
                    split=split,
                    setting=setting,
                    metric=f"{name} {metric}",
                    protocol="COCO detection",
                    value=value,
                    hits=None,
                    total=int((~dataset.objects.crowd).sum()),
                    trained_on=spec.trained_on,
                )
                for kind, name, setting in _SHAPES[: 1 + has_masks(spec)]
                for metric, value in zip(("AP", "AP50"), coco_scores(dataset, found, kind))
            ]
    return rows


def _detect(loop: DeviceLoop, network: Network, dataset: AnnotationSet, label: str) -> Objects:
    images, no_boxes = dataset.images, np.zeros((0, 4), np.float32)
    jobs = {
        key: ImageJob(key, str(Path(dataset.root, file)), tuple(size), no_boxes, (), detect=True)
        for key, file, size in zip(images.key, images.file, images.size.tolist())
        if key
    }
    found = {}
    with progress(label, len(jobs), "images") as advance:
        for result in loop.process([network], sorted(jobs.values(), key=batch_order([network])), {}, lambda f: f):
            if detections := result.detections:
                found[result.key] = {**dict(detections.columns()), "box": result.boxes[detections.region]}
            advance(1)
    rows = [(image, found[key]) for image, key in enumerate(images.key) if key in found]
    return Objects.concatenate([Objects(image=np.full(len(each["box"]), image), **each) for image, each in rows])


def coco_scores(dataset: AnnotationSet, found: Objects, kind: Shape) -> tuple[float, float]:
    """AP over IoUs 0.5 to 0.95, and at 0.5, in percent."""

    def as_coco(objects: Objects) -> COCO:
        annotations = []
        for row, (image, box) in enumerate(zip(objects.image.tolist(), objects.box)):
            entry = {"id": row + 1, "image_id": image, "category_id": int(objects.category[row])}
            shape: dict[str, object] = {"bbox": boxes.to_xywh(box).tolist(), "area": float(boxes.areas(box))}
            if kind == "segm":
                rle = to_rle(objects.mask[row], dataset.images.size[image].clip(min=1))
                shape |= {"segmentation": rle, "area": float(coco_mask.area(rle))}
            annotations.append(
                {**entry, **shape, "iscrowd": int(objects.crowd[row]), "score": float(objects.score[row])}
            )
        coco = COCO()
        coco.dataset = {
            "images": [{"id": i, "width": w, "height": h} for i, (w, h) in enumerate(dataset.images.size.tolist())],
            "categories": [{"id": index} for index in range(len(dataset.categories))],
            "annotations": annotations,
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(as_coco(dataset.objects), as_coco(found), kind)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return max(100 * float(scorer.stats[0]), 0), max(100 * float(scorer.stats[1]), 0)
