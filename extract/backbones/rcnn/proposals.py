"""The RPN's proposals for a whole batch, chosen as MMDetection chooses them for one photo.

B photos, G groups (one level of one photo), K candidates in a group.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder
from torch import Tensor
from torch.nn import functional
from torchvision.ops import nms

from roicache.runtime.errors import InputError
from roicache.runtime.transfers import download

_LARGEST_GROWTH = abs(math.log(16 / 1000))  # of an anchor's side, as in MMDetection
_DEVICE_NMS_BOXES = 1 << 16  # in one call, which takes a bit of memory for each pair


def require_numbers(are_numbers: bool) -> None:
    """NaN passes no threshold, so it would look like a photo with nothing in it."""
    if not are_numbers:
        raise InputError("The detector's heads give NaN. Its weights are broken, or they need --precision fp32.")


class Proposer:
    def __init__(self, head: Any, device: torch.device) -> None:
        self._head, self._config, coder = head, head.test_cfg, head.bbox_coder
        self._anchors = [anchors.to(device) for anchors in head.prior_generator.base_anchors]
        self._means, self._stds = torch.tensor([coder.means, coder.stds], dtype=torch.float32).to(device)

    @staticmethod
    def fits(head: Any) -> bool:
        kinds = (type(head), type(head.prior_generator), type(head.bbox_coder))
        if kinds != (RPNHead, AnchorGenerator, DeltaXYWHBBoxCoder):
            return False
        coder, rule = head.bbox_coder, {"type": "nms", **head.test_cfg.nms}
        is_greedy = rule["type"] == "nms" and set(rule) == {"type", "iou_threshold"}
        return is_greedy and head.use_sigmoid_cls and coder.clip_border and not coder.add_ctr_clamp

    def __call__(self, levels: Sequence[Tensor], sizes_B2: Tensor) -> list[np.ndarray]:
        """Each photo's [P, 4] proposals, best first, within its width and height. It waits twice."""
        boxes, scores = self._candidates(levels)
        is_broken = boxes.isnan().any() | scores.isnan().any()
        boxes = boxes.clamp_(min=0).minimum(sizes_B2.repeat(1, 2)[:, None, None])
        is_valid = (scores >= 0) & (boxes[..., 2:] - boxes[..., :2] > self._config.get("min_bbox_size", -1)).all(dim=-1)
        # A box without an area suppresses no other.
        boxes_GK4 = boxes.masked_fill_(~is_valid[..., None], 0).flatten(0, 1)
        is_kept = _survivors(boxes_GK4, scores.flatten(0, 1), self._config.nms.iou_threshold).view_as(scores)
        scores, best = _best(scores.masked_fill_(~(is_kept & is_valid), -1).flatten(1), self._config.max_per_img)
        found, is_real, has_nan = download(_rows(boxes.flatten(1, 2), best), scores >= 0, is_broken)
        require_numbers(not has_nan)
        return [photo[real] for photo, real in zip(found, is_real)]

    def _candidates(self, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """[B, levels, K, 4] boxes and their scores, which are -1 where a level has fewer than K anchors."""
        found = []
        outputs = zip(*self._head(levels), self._anchors, self._head.prior_generator.strides)
        for logits, deltas, anchors, (x_stride, y_stride) in outputs:
            # In float32: boxes' areas overflow in 16 bits.
            chances = logits.permute(0, 2, 3, 1).flatten(1).float().sigmoid()
            scores, best = _best(chances, self._config.get("nms_pre", -1))
            cell, width = best // len(anchors), logits.shape[3]
            shifts = torch.stack([cell % width * x_stride, cell // width * y_stride] * 2, dim=-1)
            deltas = _rows(deltas.permute(0, 2, 3, 1).reshape(len(deltas), -1, 4), best).float()
            found.append(torch.cat([anchors[best % len(anchors)] + shifts, deltas, scores[..., None]], dim=-1))
        most = max(level.shape[1] for level in found)
        table = torch.stack([functional.pad(level, (0, 0, 0, most - level.shape[1]), value=-1) for level in found], 1)
        start, end, deltas = table[..., :2], table[..., 2:4], table[..., 4:8] * self._stds + self._means
        centre = (start + end) * 0.5 + (end - start) * deltas[..., :2]
        half = (end - start) * deltas[..., 2:].clamp(-_LARGEST_GROWTH, _LARGEST_GROWTH).exp() * 0.5
        return torch.cat([centre - half, centre + half], dim=-1), table[..., 8].contiguous()


def _best(scores_BN: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sorted, not `topk`: a flat background gives equal scores, and the first of those wins."""
    scores, order = scores_BN.sort(dim=1, descending=True, stable=True)
    return (scores[:, :count], order[:, :count]) if count > 0 else (scores, order)


def _rows(boxes_BN4: Tensor, rows_BK: Tensor) -> Tensor:
    return boxes_BN4.gather(1, rows_BK[..., None].expand(-1, -1, 4))


def _survivors(boxes_GK4: Tensor, scores_GK: Tensor, threshold: float) -> Tensor:
    """[G, K] booleans: what NMS keeps within each group.

    NMS compares all pairs, so a CPU takes a group at a time. A device has the time for that, and each call is a wait.
    """
    groups = 1 if boxes_GK4.is_cpu else max(_DEVICE_NMS_BOXES // scores_GK.shape[1], 1)
    # Groups are moved apart, in float64 so that no corner is rounded.
    offsets = torch.arange(len(boxes_GK4), dtype=torch.float64, device=boxes_GK4.device) * (boxes_GK4.max() + 1)
    apart, is_kept = boxes_GK4 + offsets[:, None, None], torch.zeros_like(scores_GK, dtype=torch.bool)
    for boxes, scores, kept in zip(apart.split(groups), scores_GK.double().split(groups), is_kept.split(groups)):
        kept.view(-1).index_fill_(0, nms(boxes.flatten(0, 1), scores.flatten(), threshold), True)
    return is_kept
