"""The steps of training an MMDetection model, with checkpoints of tensors and plain values only."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from roicache.cache_schema.annotations import AnnotationSet
from roicache.runtime.device import announce, computing_on
from roicache.runtime.errors import RoicacheError
from roicache.runtime.files import replacing
from roicache.runtime.terminal import progress, say
from roicache.runtime.threads import prefetch

from ..backbones.rcnn.bridge import mmdetection
from ..backbones.rcnn.network import build_model
from ..backbones.rcnn.spec import DetectorSpec
from .settings import DetectorTrainingSettings

_CHECKPOINT_STEPS = 500
_WARM_UP_STEPS = 500
_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 10
_LOADING_THREADS = 2


def has_masks(spec: DetectorSpec) -> bool:
    return bool(spec.model["roi_head"].get("mask_head"))


def resize_step(spec: DetectorSpec) -> dict[str, Any]:
    return {"type": "Resize", **spec.resize, "scale": tuple(spec.resize["scale"])}


def saved_job(checkpoint: Path) -> str | None:
    """Which training a checkpoint belongs to, or None if the file is not one of ours."""
    try:
        return str(torch.load(checkpoint, "cpu", weights_only=True, mmap=True)["job"])
    except Exception:  # a foreign file can raise nearly anything
        return None


def train_model(
    spec: DetectorSpec,
    training: Sequence[AnnotationSet],
    settings: DetectorTrainingSettings,
    device: torch.device,
    checkpoint: Path,
    job: str,
) -> dict[str, torch.Tensor]:
    """The trained weights, on the host. Goes on from `checkpoint` if that is `job`'s."""
    # MMDetection warns at every step, about its own use of PyTorch and NumPy.
    with mmdetection(), computing_on(device), _own_randomness(device), warnings.catch_warnings(action="ignore"):
        from .batches import Batches

        batches = Batches(training, resize_step(spec), has_masks(spec), settings.batch_images, settings.seed)
        steps = settings.steps or math.ceil(settings.epochs * len(batches.images) / settings.batch_images)
        _seed(device, settings.seed, 0)
        # Not channels last: on a CPU, the backward pass of a narrow ResNet then crashes.
        model = build_model(spec, for_training=True).to(device).train()
        if settings.freeze_trunk:
            nn.Module.train(model.backbone.requires_grad_(False), False)  # its own `train` would unfreeze stages
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, weight_decay=_WEIGHT_DECAY, fused=device.type in ("cpu", "cuda"))
        first = 0
        if saved_job(checkpoint) == job:
            saved = torch.load(checkpoint, "cpu", weights_only=True)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            say(f"Resuming at step {(first := saved['step'])}.")
        announce("Training", device, "fp32")
        loaded = prefetch(batches.of_step, range(first, steps), 2 * _LOADING_THREADS, _LOADING_THREADS)
        with progress("Training", steps, "steps", first) as advance, contextlib.closing(loaded):
            for step, batch in enumerate(loaded, first + 1):
                _seed(device, settings.seed, step)
                optimizer.param_groups[0]["lr"] = settings.learning_rate * _schedule(step - 1, steps)
                advance(1, f"(loss {_step(model, optimizer, batch):.3f})")
                if step % _CHECKPOINT_STEPS == 0:
                    state = {"job": job, "step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    save(state, checkpoint)
    return {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}


def _step(model: Any, optimizer: torch.optim.Optimizer, batch: Any) -> float:
    loss, _ = model.parse_losses(model(**model.data_preprocessor(batch, training=True), mode="loss"))
    if not math.isfinite(value := loss.item()):
        raise RoicacheError("The detector's loss is not finite. Lower --learning-rate.")
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], _MAX_GRADIENT_NORM)
    optimizer.step()
    return float(value)


def _schedule(step: int, steps: int) -> float:
    """A warm-up from a hundredth of the peak, and tenfold drops at three quarters and eleven twelfths."""
    warm_up = min(_WARM_UP_STEPS, steps // 10)
    rising = 0.01 + 0.99 * step / warm_up if step < warm_up else 1
    return rising * 0.1 ** ((step > steps * 3 // 4) + (step > steps * 11 // 12))


def save(state: dict[str, object], path: Path) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(state, file)


def _seed(device: torch.device, seed: int, step: int) -> None:
    """MMDetection samples its RoIs from the global generators. Seeded at each step, they resume too."""
    number = int(np.random.default_rng([seed, step]).integers(2**63))
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)


@contextlib.contextmanager
def _own_randomness(device: torch.device) -> Iterator[None]:
    state = np.random.get_state()
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        np.random.set_state(state)
