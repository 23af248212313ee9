"""Building the stock MMDetection model of a spec."""

import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from roicache.runtime.errors import InputError, RoicacheError
from roicache.runtime.pretrained import hash_weights

from . import weights
from .bridge import config_class, load_mmdetection, mmdetection
from .spec import DetectorSpec


class _SkipRandomWeights(TorchFunctionMode):
    """Drawing weights that a checkpoint then replaces is most of the time that building takes."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        return kwargs["tensor"] if function is torch.nn.init.kaiming_uniform_ else function(*args, **kwargs)


@contextmanager
def _undrawn() -> Iterator[None]:
    """The weights that are still drawn do not move the caller's generator."""
    with torch.random.fork_rng(devices=[]), _SkipRandomWeights():
        yield


def _buildable(node: Any) -> Any:
    """JSON made a list of a layer's `order`, and mmcv's synchronised batch norm would want a process group."""
    if isinstance(node, dict):
        return {key: tuple(value) if key == "order" else _buildable(value) for key, value in node.items()}
    return list(map(_buildable, node)) if isinstance(node, list) else "BN" if node == "MMSyncBN" else node


def build_model(spec: DetectorSpec, *, for_training: bool = False) -> Any:
    """The stock MMDetection model, with its weights. For training, layers that the weights lack are initialised."""
    load_mmdetection()
    from mmdet.registry import MODELS

    source = spec.source["weights"]
    path = weights.locate(source)
    if hash_weights(path) != spec.weights_sha256:
        raise RoicacheError(f"The weights {source} differ between this worker and the process that started the job.")
    try:
        for module in spec.imports:
            importlib.import_module(module)
        with mmdetection(), warnings.catch_warnings(action="ignore"), nullcontext() if for_training else _undrawn():
            model = MODELS.build(config_class()({"model": _buildable(spec.model)}).model)
            if for_training:
                model.init_weights()
                model.init_weights = lambda: None  # the runner calls it again, after the weights are in
    except Exception as error:  # whatever the user's config makes MMDetection raise
        raise InputError(f"MMDetection cannot build {spec.source['detector']}: {str(error) or repr(error)}") from None
    weights.load_into(model, weights.read_checkpoint(path)[0], source, new_heads=for_training)
    model.eval()
    return model
