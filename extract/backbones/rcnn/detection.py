"""Detection over a batch: the neck, proposals, the box head and the mask head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmcv.ops import RoIAlign
from mmdet.models.roi_heads import BBoxHead, ConvFCBBoxHead, FCNMaskHead, SingleRoIExtractor, StandardRoIHead
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from roicache.cache_schema.masks import encode_mask
from roicache.runtime.transfers import download, upload

from ..protocol import Resized
from .proposals import Proposer, require_numbers
from .regions import HeadInputs, Regions, SharedHead
from .tuning import Tuning, tune

_CANDIDATES_PER_DETECTION = 20


@dataclass(frozen=True)
class Instances:
    """One photo's detections, best first. Boxes are in network pixels."""

    boxes: np.ndarray  # [D, 4]
    scores: np.ndarray
    labels: np.ndarray
    proposals: np.ndarray  # [P, 4]
    masks: list[str] | None = None  # only from a head that MMDetection runs


def is_standard(head: Any) -> bool:
    """Whether we can run this RoI head ourselves. Any other is left to MMDetection: in fp32, a photo at a time."""
    extractors = [head.bbox_roi_extractor, *([head.mask_roi_extractor] if head.with_mask else [])]
    if type(head) is not StandardRoIHead or any(type(extractor) is not SingleRoIExtractor for extractor in extractors):
        return False
    layers = [layer for extractor in extractors for layer in extractor.roi_layers]
    is_plain = all(type(x) is RoIAlign and x.pool_mode == "avg" and len(set(x.output_size)) == 1 for x in layers)
    has_usual_boxes = type(head.bbox_head).forward in (BBoxHead.forward, ConvFCBBoxHead.forward)
    has_usual_masks = not head.with_mask or type(head.mask_head).predict_by_feat is FCNMaskHead.predict_by_feat
    return is_plain and has_usual_boxes and has_usual_masks


class Detector:
    """Tunes a model's heads in place."""

    def __init__(self, model: Any, shared_head: SharedHead | None, how: Tuning, device: torch.device) -> None:
        self._head, self._shared_head, self._dtype, self._device = model.roi_head, shared_head, how.dtype, device
        self._neck = tune(model.neck, how) if model.with_neck else tuple
        self._rpn = tune(model.rpn_head, how)
        self._proposer = Proposer(self._rpn, device) if Proposer.fits(self._rpn) else None
        self._is_standard = is_standard(self._head)
        if self._is_standard:
            self._head.bbox_head.to(how.dtype)
            self._mask_head: Any = tune(self._head.mask_head, how) if self._head.with_mask else None

    @property
    def mask_threshold(self) -> float:
        return self._head.test_cfg.mask_thr_binary

    def __call__(
        self, stages: Sequence[Tensor], batch: Sequence[Resized], padded: tuple[int, int], sizes_B2: Tensor
    ) -> tuple[list[Instances], Tensor | None]:
        """With the [D, m, m] chances of all of the batch's masks, if they are still to be pasted."""
        levels, metas = self._neck(stages), [_meta(photo, padded) for photo in batch]
        proposals = self._proposer(levels, sizes_B2) if self._proposer else self._stock_proposals(levels, metas)
        if not self._is_standard:
            return [self._stock_instances(levels, row, *pair) for row, pair in enumerate(zip(proposals, metas))], None
        extractors = [self._head.bbox_roi_extractor, *([self._head.mask_roi_extractor] if self._mask_head else [])]
        used = max(extractor.num_inputs for extractor in extractors)
        inputs = HeadInputs(levels[:used], self._shared_head, self._dtype)
        found = self._instances(inputs, proposals, metas)
        return found, self._masks(inputs, found) if self._mask_head else None

    def _instances(self, inputs: HeadInputs, proposals: list[np.ndarray], metas: list[ConfigDict]) -> list[Instances]:
        head, counts = self._head.bbox_head, [len(boxes) for boxes in proposals]
        if not sum(counts):
            return [Instances(none, none[:, 0], none[:, 0].astype(np.int64), none) for none in proposals]
        chunks = upload(inputs.plan(self._head.bbox_roi_extractor, Regions.of(proposals)), self._device)
        outputs = [[output[:count] for output in head(crops)] for crops, count in inputs.pool(chunks)]
        arrays = download(*(torch.cat(pieces).float() for pieces in zip(*outputs)))
        require_numbers(all(np.isfinite(array).all() for array in arrays))
        logits, deltas = (torch.from_numpy(array).split(counts) for array in arrays)
        return [best_instances(head, self._head.test_cfg, *photo) for photo in zip(proposals, logits, deltas, metas)]

    def _masks(self, inputs: HeadInputs, found: list[Instances]) -> Tensor | None:
        labels = np.concatenate([photo.labels for photo in found]) * (not self._head.mask_head.class_agnostic)
        if not len(labels):
            return None
        chunks = inputs.plan(self._head.mask_roi_extractor, Regions.of([photo.boxes for photo in found]))
        chunks, classes = upload((chunks, torch.from_numpy(labels)), self._device)
        chances = []
        for (crops, count), wanted in zip(inputs.pool(chunks), classes.split([chunk.count for chunk in chunks])):
            logits = self._mask_head(crops)[torch.arange(count, device=self._device), wanted]
            chances.append(logits.float().sigmoid())
        return torch.cat(chances)

    def _stock_proposals(self, levels: Sequence[Tensor], metas: list[ConfigDict]) -> list[np.ndarray]:
        outputs = [[level.float() for level in output] for output in self._rpn(levels)]
        found = self._rpn.predict_by_feat(*outputs, batch_img_metas=metas, rescale=False)
        return download(*(photo.bboxes for photo in found))

    def _stock_instances(self, levels: Sequence[Tensor], row: int, boxes: np.ndarray, meta: ConfigDict) -> Instances:
        levels = [level[row : row + 1].float().contiguous() for level in levels]
        proposals = InstanceData(bboxes=upload(torch.tensor(boxes), self._device))
        (found,) = self._head.predict(levels, [proposals], [DetDataSample(metainfo=meta)], rescale=True)
        masks = [encode_mask(mask) for mask in download(found.masks)[0]] if "masks" in found else None
        corners, scores, labels = download(found.bboxes, found.scores, found.labels)
        return Instances(corners * np.array(meta.scale_factor * 2, np.float32), scores, labels, boxes, masks)


def best_instances(
    head: Any, config: Any, proposals: np.ndarray, logits: Tensor, deltas: Tensor, meta: ConfigDict
) -> Instances:
    """The box head's own choice among one photo's candidates, but without the many that cannot win."""
    rois = torch.from_numpy(np.pad(proposals, ((0, 0), (1, 0))))
    scores = (head.loss_cls.get_activation(logits) if head.custom_cls_channels else logits.softmax(dim=1))[:, :-1]

    def above(threshold: float) -> Any:
        rows, rule = (scores > threshold).any(dim=1), ConfigDict({**config, "score_thr": threshold})
        return head.predict_by_feat([rois[rows]], [logits[rows]], [deltas[rows]], [meta], rule)[0]

    found, count = None, _CANDIDATES_PER_DETECTION * config.max_per_img
    if config.nms.get("type", "nms") == "nms" and 0 < count < (scores > config.score_thr).sum():
        # NMS is greedy: if the best candidates fill the photo's quota, those under them change nothing.
        found = above(scores.flatten().topk(count).values[-1].item())
    if found is None or len(found) < config.max_per_img:
        found = above(config.score_thr)
    return Instances(found.bboxes.numpy(), found.scores.numpy(), found.labels.numpy(), proposals)


def _meta(photo: Resized, padded: tuple[int, int]) -> ConfigDict:
    height, width = photo.pixels.shape[:2]
    return ConfigDict(
        img_shape=(height, width),
        ori_shape=photo.size[::-1],
        pad_shape=padded[::-1],
        batch_input_shape=padded[::-1],
        scale_factor=(width / photo.size[0], height / photo.size[1]),
    )
