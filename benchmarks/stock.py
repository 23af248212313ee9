"""The peer of extraction, and the reference of its tests: MMDetection as it comes."""

import numpy as np
import torch

from roicache.extract.backbones.rcnn.bridge import mmdetection


@mmdetection()
@torch.no_grad()
def stock_features(model, spec, path, boxes, taps):
    """[N, 7, 7, C] for each tap, from MMDetection's own pipeline, preprocessor, backbone, RoIAlign and shared head."""
    from mmcv.ops import RoIAlign
    from mmengine.dataset import Compose

    resize = {"type": "Resize", "scale": tuple(spec.resize["scale"]), "keep_ratio": True}
    sample = Compose([{"type": "LoadImageFromFile"}, resize, {"type": "PackDetInputs"}])({"img_path": str(path)})
    batch = model.data_preprocessor({"inputs": [sample["inputs"]], "data_samples": [sample["data_samples"]]})
    scaled = (
        torch.from_numpy(boxes * np.tile(sample["data_samples"].scale_factor, 2)).float().to(batch["inputs"].device)
    )
    rois = torch.nn.functional.pad(scaled, (1, 0))
    backbone, head = model.backbone, model.roi_head
    if spec.is_vgg:
        stages = {"roi512": (backbone(batch["inputs"])[0], 16)}
    else:
        usual, backbone.out_indices = backbone.out_indices, range(1, len(backbone.res_layers))
        stages = dict(zip(("roi512", "c3", "c4"), zip(backbone(batch["inputs"]), (8, 16, 32))))
        backbone.out_indices = usual

    def pooled(tap):
        if tap == "c4" and head.with_shared_head:
            return head.shared_head(head.bbox_roi_extractor([stages["c3"][0]], rois))
        return RoIAlign(7, 1 / stages[tap][1])(stages[tap][0], rois)

    found = {tap: pooled(tap).permute(0, 2, 3, 1) for tap in taps if tap != "map"}
    found |= {"map": stages["roi512"][0][0].permute(1, 2, 0)} if "map" in taps else {}
    return {tap: values.cpu().numpy() for tap, values in found.items()}


@mmdetection()
def stock_detections(model, path):
    from mmdet.apis import inference_detector

    return inference_detector(model, str(path)).pred_instances
