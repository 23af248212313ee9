"""Trying a backbone before its first tap is stored: the taps' shapes, and whether 16 bits will do."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from roicache.cache_schema.pixels import UnreadableImageError, load_pixels
from roicache.cache_schema.recipe import MAP_TAP
from roicache.runtime.device import fastest_precision
from roicache.runtime.errors import unknown_name
from roicache.runtime.transfers import download

from ..backbones.protocol import GRID, Backbone, BackboneSpec, BatchOutput, DetectingBackbone, QuickToProbe
from .jobs import ImageJob, Probe

MIN_COSINE = 0.9995  # full-size images lose a fifth more, and rounding to 3 mantissa bits 0.00035, which leaves 0.999
_SAMPLE_BOXES = 8


def probe(
    spec: BackboneSpec,
    built: Callable[[str], Backbone],
    taps: Sequence[str],
    precision: str,
    samples: Sequence[ImageJob],
    grid: int | None,
    device: torch.device,
) -> Probe:
    """`built` gives the backbone at a precision."""
    if unknown := [tap for tap in taps if tap not in spec.taps]:
        raise unknown_name(f"tap of {spec.label}", unknown[0], spec.taps)
    grids = dict.fromkeys(taps, max(grid or GRID, GRID))
    chosen, note = fastest_precision(device) if precision == "auto" else precision, ""
    if chosen != "fp32":
        try:
            backbone = built(chosen)
            shapes = _shapes(backbone, grids, grid, any(job.detect for job in samples))
            if precision != "auto":
                return Probe(shapes, chosen)
            reference = backbone.reference() if isinstance(backbone, QuickToProbe) else spec.build("fp32", device)
            if (cosine := _agreement(backbone, reference, grids, samples)) >= MIN_COSINE:
                return Probe(shapes, chosen)
            note = f"In {chosen}, {spec.label} reaches a cosine of only {cosine:.4f} with fp32, so it runs in fp32."
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # an operation without 16 bits, or a constant of the model's that stays in fp32
            note = f"{spec.label} fails in {chosen} ({str(error).partition(chr(10))[0]}), so it runs in fp32."
    return Probe(_shapes(built("fp32"), grids, grid, False), "fp32", note)


def _shapes(backbone: Backbone, grids: Mapping[str, int], grid: int | None, detect: bool) -> dict[str, tuple[int, ...]]:
    if isinstance(backbone, QuickToProbe):
        blank = backbone.blank()
    else:
        blank = backbone.resize(np.zeros((64, 64, 3), np.uint8), np.array([[0, 0, 64, 64]], np.float32))
    step = backbone.detect if detect and isinstance(backbone, DetectingBackbone) else backbone.run
    shapes: dict[str, tuple[int, ...]] = {}
    for tap, values in _whole_taps(step([blank], grids)).items():
        _, height, width, channels = values.shape
        sides = (grid, grid) if grid and (height, width) != (1, 1) else (height, width)
        shapes[tap] = (channels,) if tap == MAP_TAP else (*sides, channels)
    return shapes


def _whole_taps(output: BatchOutput) -> dict[str, Tensor]:
    pieces = defaultdict(list, {} if output.maps is None else {MAP_TAP: [output.maps]})
    for tap, values in output.regions:
        pieces[tap].append(values)
    return {tap: torch.cat(values) for tap, values in pieces.items()}


def _agreement(backbone: Backbone, reference: Backbone, grids: Mapping[str, int], samples: Sequence[ImageJob]) -> float:
    """The worst tap's mean cosine between the two. Some weights do not survive 16 bits."""
    cosines: dict[str, list[np.ndarray]] = defaultdict(list)
    for job in samples:
        with contextlib.suppress(UnreadableImageError):
            boxes = job.boxes[:_SAMPLE_BOXES] if len(job.boxes) else np.array([[0, 0, *job.size]], np.float32)
            photo = reference.resize(load_pixels(Path(job.path), job.key), boxes)
            ours, theirs = (_whole_taps(network.run([photo], grids)) for network in (backbone, reference))
            for tap in ours:
                a, b = ours[tap].flatten(1).float(), theirs[tap].flatten(1)
                cosines[tap] += download(((a * b).sum(dim=1) + 1e-12) / (a.norm(dim=1) * b.norm(dim=1) + 1e-12))
    return float(np.nan_to_num([np.concatenate(values).mean() for values in cosines.values()] or [0]).min())
