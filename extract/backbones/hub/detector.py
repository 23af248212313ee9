"""A detector from transformers, such as DETR. It gives boxes, classes and scores; features come from the backbones."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from roicache.cache_schema.boxes import clip
from roicache.cache_schema.labels import clean_label
from roicache.cache_schema.recipe import TrainedOn
from roicache.runtime.device import DTYPES, computing_on, mixed_precision
from roicache.runtime.errors import InputError, RoicacheError
from roicache.runtime.pretrained import Pretrained
from roicache.runtime.transfers import download, map_arrays, upload

from ..inputs import normalised
from ..protocol import Resized
from .libraries import byte_statistics, image_processor
from .spec import config_hash

MIN_SCORE = 0.3
_MAX_ASPECT = 50  # resizing would leave no pixels across a thinner strip
_ONLY_IN_COCO = {"frisbee", "hair drier", "parking meter", "toothbrush", "zebra"}
_FROZEN_NORM_EPSILON = 1e-5
_PREPROCESSING = "preprocessor_config.json"


class Found(NamedTuple):
    """One photo's detections, the most confident first."""

    boxes: np.ndarray  # [N, 4] in the original's pixels
    scores: np.ndarray  # [N]
    categories: np.ndarray  # [N] into the detector's classes


@dataclass(frozen=True)
class HubDetectorSpec:
    """Made from its files alone, without transformers."""

    source: str
    identity: str  # of whatever decides the boxes
    labels: tuple[str, ...]  # by the model's output; unused outputs often share a name

    @classmethod
    def resolve(cls, source: str) -> "HubDetectorSpec":
        pretrained = Pretrained.locate(source)
        config = pretrained.settings("config.json")
        if not any(name.endswith("ForObjectDetection") for name in cast(list[str], config.get("architectures") or [])):
            raise InputError(f"{source} is not an object detector of transformers, such as DETR.")
        names = cast(dict[str, str], config.get("id2label") or {"0": "label_0", "1": "label_1"})
        parts = (
            pretrained.weights_hash,
            config_hash(pretrained),
            pretrained.settings(_PREPROCESSING),
            names,
            MIN_SCORE,
        )
        labels = tuple(clean_label(names.get(str(number), "")) for number in range(len(names)))
        return cls(pretrained.source, hashlib.sha256(repr(parts).encode()).hexdigest()[:16], labels)

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(self.labels))

    @property
    def trained_on(self) -> TrainedOn:
        return "COCO" if set(self.labels) >= _ONLY_IN_COCO else "unknown"


class HubDetector:
    """Only its trunk runs in 16 bits: they would move a box by several pixels."""

    def __init__(self, spec: HubDetectorSpec, device: torch.device, precision: str = "auto") -> None:
        from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

        pretrained = Pretrained.locate(spec.source)
        config, self._processor = pretrained.config(), image_processor(pretrained)
        if type(config) not in MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise InputError(f"{spec.source} needs more than a photo to detect. Use a detector such as DETR.")
        self._model = pretrained.load(MODEL_FOR_OBJECT_DETECTION_MAPPING[type(config)], config, torch.float32)
        trunk = getattr(self._model.base_model, "backbone", None)
        self.device, self.precision = device, mixed_precision(device, precision) if trunk else "fp32"
        if trunk:
            _tune(trunk, DTYPES[self.precision])
        self._model.to(device)
        self._mean, self._std = upload(list(map(torch.tensor, byte_statistics(self._processor))), device)
        self._categories = np.array([spec.classes.index(label) for label in spec.labels])

    def resize(self, pixels: np.ndarray) -> Resized | None:
        """The host's step. None for a strip in which nothing can be found."""
        if max(pixels.shape[:2]) > _MAX_ASPECT * min(pixels.shape[:2]):
            return None
        steps = {"do_rescale": False, "do_normalize": False, "do_pad": False, "input_data_format": "channels_last"}
        resized = self._processor(images=[pixels.copy()], return_tensors="pt", **steps)["pixel_values"][0]
        rows = resized.permute(1, 2, 0).byte().contiguous().numpy()
        return Resized(rows, (pixels.shape[1], pixels.shape[0]), np.zeros((0, 4)))

    def run(self, batch: Sequence[Resized]) -> list[Found]:
        """Photos of one resized size: padding would move their boxes."""
        with torch.inference_mode(), computing_on(self.device):
            pixels = upload(torch.from_numpy(np.stack([photo.pixels for photo in batch])), self.device)
            output = self._model(normalised(pixels, self._mean, self._std, torch.float32))
            logits, boxes = map(torch.from_numpy, download(output.logits, output.pred_boxes))
        if logits.isnan().any() or boxes.isnan().any():
            raise RoicacheError(
                f"The detector gave values that are not numbers in {self.precision}. Try --precision fp32."
            )
        results = self._processor.post_process_object_detection(
            SimpleNamespace(logits=logits, pred_boxes=boxes), MIN_SCORE, [photo.size[::-1] for photo in batch]
        )
        return [self._found(result, photo.size) for result, photo in zip(results, batch)]

    def detect(self, pixels: np.ndarray) -> Found:
        resized = self.resize(pixels)
        return self.run([resized])[0] if resized else nothing_found()

    def _found(self, result: dict[str, Tensor], size: tuple[int, int]) -> Found:
        order = result["scores"].argsort(descending=True, stable=True)
        boxes, scores, labels = (result[name][order].numpy() for name in ("boxes", "scores", "labels"))
        return Found(clip(boxes, size), scores, self._categories[labels])


def nothing_found() -> Found:
    return Found(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))


def _tune(trunk: nn.Module, dtype: torch.dtype) -> None:
    """Fold the frozen batch norms, each of which is two more passes over the activations, and change the precision."""
    for parent in list(trunk.modules()):
        for (_, conv), (name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and type(norm).__name__.endswith("FrozenBatchNorm2d"):
                mean, variance, scale, shift = map(norm.get_buffer, ("running_mean", "running_var", "weight", "bias"))
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, mean, variance, _FROZEN_NORM_EPSILON, scale, shift
                )
                setattr(parent, name, nn.Identity())
    trunk.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if dtype != torch.float32:
        trunk.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(dtype), *inputs[1:]))
        trunk.register_forward_hook(lambda _, inputs, maps: map_arrays(maps, _full_precision))


def _full_precision(values: np.ndarray | Tensor) -> object:
    return values.float() if isinstance(values, Tensor) and values.is_floating_point() else values
