"""What the device loop is asked to do. Imports no PyTorch, so that planning is quick."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from roicache.cache_schema.recipe import Recipe

from ..backbones.protocol import BackboneSpec

_PHOTOS_THAT_REPAY_TUNING = 10_000  # of one size, on one worker


@dataclass(frozen=True)
class Network:
    """One backbone at one precision."""

    spec: BackboneSpec
    precision: str
    recipes: Mapping[str, Recipe]  # by tap: its shape and its rounding


@dataclass(frozen=True, slots=True)
class ImageJob:
    key: str
    path: str
    size: tuple[int, int]  # width and height
    boxes: np.ndarray  # [N, 4]
    taps: tuple[str, ...]
    detect: bool = False  # with the first network. Its boxes then get all of `taps` too.


@dataclass(frozen=True)
class Probe:
    """What trying a backbone showed."""

    shapes: dict[str, tuple[int, ...]]
    precision: str
    note: str = ""  # why it is not in 16 bits


def batch_order(networks: Sequence[Network]) -> Callable[[ImageJob], tuple[object, ...]]:
    """A sort key that puts jobs which can share a batch side by side."""
    return lambda job: (job.taps, job.detect, [network.spec.input_size(*job.size) for network in networks], job.key)


def worth_tuning(jobs: Sequence[ImageJob], workers: int) -> Callable[[Sequence[ImageJob]], bool]:
    """For a part of `jobs`: whether to let cuDNN time its algorithms, which takes seconds for each size of photo."""
    counts = Counter(job.size for job in jobs)
    common = {size for size, count in counts.items() if count >= _PHOTOS_THAT_REPAY_TUNING * workers}
    return lambda part: all(job.size in common for job in part)
