"""Our annotation sets as MMDetection's training batches."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import Compose, pseudo_collate

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.masks import to_rle
from roicache.cache_schema.pixels import load_pixels


class Batches:
    """A step's batch depends on the seed and the step alone, so training resumes without reading earlier ones.

    Images are decoded as for extraction, so that EXIF turns and odd formats match the boxes here too.
    """

    def __init__(
        self, sets: Sequence[AnnotationSet], resize: dict[str, Any], with_masks: bool, size: int, seed: int
    ) -> None:
        self.images = [(dataset, image) for dataset in sets for image in range(len(dataset.images))]
        self.with_masks, self.size, self.seed = with_masks, size, seed
        start = [{"type": "LoadAnnotations", "with_mask": with_masks, "poly2mask": True}, resize]
        self.pipelines = [
            Compose([*start, {"type": "RandomFlip", "prob": chance}, {"type": "PackDetInputs"}])
            for chance in (0.0, 1.0)
        ]
        self._epoch = functools.lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """[images, 2] which image comes, and whether it is flipped."""
        random, count = np.random.default_rng([self.seed, epoch]), len(self.images)
        return np.column_stack([random.permutation(count), random.integers(2, size=count)])

    def of_step(self, step: int) -> Any:
        places = (divmod(place, len(self.images)) for place in range(step * self.size, (step + 1) * self.size))
        return pseudo_collate([self._sample(*self._epoch(epoch)[place].tolist()) for epoch, place in places])

    def _sample(self, index: int, is_flipped: int) -> Any:
        dataset, image = self.images[index]
        path = Path(dataset.root, dataset.images.file[image])
        objects = dataset.objects.take(dataset.objects_by_image[image])
        instances = [
            {"bbox": box, "bbox_label": label, "ignore_flag": int(crowd)}
            for box, label, crowd in zip(objects.box.tolist(), objects.category.tolist(), objects.crowd)
        ]
        for instance, mask in zip(instances, objects.mask if self.with_masks else ()):
            rle = to_rle(mask, dataset.images.size[image])
            if isinstance(rle["counts"], bytes):  # MMDetection silently ignores an object whose counts are bytes
                rle["counts"] = rle["counts"].decode()
            instance["mask"] = rle
        pixels = np.ascontiguousarray(load_pixels(path, dataset.images.key[image])[..., ::-1])
        shape = pixels.shape[:2]
        sample = {"img": pixels, "img_id": index, "img_path": str(path), "img_shape": shape, "ori_shape": shape}
        return self.pipelines[is_flipped]({**sample, "instances": instances})
