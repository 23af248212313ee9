"""The geometry of a pair of boxes, and boxes sampled around an annotated one."""

import numpy as np

from roicache.cache_schema import boxes

ROIS_PER_BOX = 10
MIN_ROI_IOU = 0.7
_JITTER = 0.12


def pair_features(subject: np.ndarray, target: np.ndarray, image_size: np.ndarray) -> np.ndarray:
    """[P, 24] from [P, 4] boxes and [P, 2] image sizes, each roughly within -2 to 2."""
    frame, union = np.tile(image_size.clip(min=1), 2), boxes.enclosing(subject, target)
    sizes = [boxes.sizes(box).clip(min=1) for box in (subject, target)]
    span, shared = boxes.sizes(union).clip(min=1), boxes.intersection(subject, target)
    gap = boxes.centres(subject) - boxes.centres(target)
    columns = [
        *((4 * box / frame - 2).clip(-3, 3) for box in (subject, target)),
        2 * (subject - target) / np.tile(span, 2),
        *(np.arcsinh(gap / size) for size in sizes),
        np.log(sizes[0] / sizes[1]),
        *(np.log(size[:, 0] / size[:, 1]) for size in sizes),
        *(3 * shared / size.prod(axis=1) - 1 for size in sizes),
        3 * boxes.iou(subject, target),
        shared > 0,
    ]
    return np.column_stack(columns).astype(np.float32)


def sample_rois(
    box: np.ndarray, proposals: np.ndarray, owner: np.ndarray, image_size: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """[B, 10, 4] boxes at an IoU above 0.7 with each of [B, 4] `box`: RPN proposals, jittered copies, then itself.

    `owner` gives the row of `box` that each of the [N, 4] `proposals` belongs to.
    """
    shifts = random.uniform(-_JITTER, _JITTER, (len(box), 3 * ROIS_PER_BOX, 4)) * np.tile(boxes.sizes(box), 2)[:, None]
    jittered = boxes.clip(box[:, None] + shifts, image_size[:, None])
    is_close = boxes.iou(jittered, box[:, None]) > MIN_ROI_IOU
    shuffled = random.permutation(len(owner))
    pool = np.concatenate([proposals[shuffled], jittered[is_close], box.repeat(ROIS_PER_BOX, axis=0)])
    owners = np.concatenate([owner[shuffled], np.nonzero(is_close)[0], np.arange(len(box)).repeat(ROIS_PER_BOX)])
    order = np.argsort(owners, kind="stable")
    return pool[order[owners[order].searchsorted(np.arange(len(box)))[:, None] + np.arange(ROIS_PER_BOX)]]
