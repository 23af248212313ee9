"""Finding, reading and loading weights. Reading a checkpoint never runs its code."""

import hashlib
import os
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roicache.extract.download import DownloadError, download
from roicache.runtime.errors import InputError
from roicache.runtime.hub import hub_file

HUB = "hf://"
# What mmengine saves beside the weights. None of it is needed, so each name loads as an inert stand-in.
_LOG_OBJECTS = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "mmengine.config.config.ConfigDict",
    "builtins.getattr",
    "numpy.ndarray",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
)


class _Inert:
    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def split_hub_id(source: str) -> tuple[str, str]:
    parts = source.removeprefix(HUB).split("/", 2)
    return "/".join(parts[:2]), parts[2] if len(parts) > 2 else "model.safetensors"


def locate(source: str) -> Path:
    """The local file of a path, URL or hub id, downloaded if need be."""
    if source.startswith(HUB):
        return hub_file(*split_hub_id(source))
    if source.startswith(("http://", "https://")):
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "roicache" / "weights"
        name = re.sub(r"[^\w.-]", "_", source.partition("?")[0].rpartition("/")[2])
        path = home / f"{hashlib.sha256(source.encode()).hexdigest()[:12]}-{name}"
        try:
            download(source, path)
        except DownloadError as error:
            raise InputError(f"{error}. Get the file another way and pass its path as --weights.") from None
        return path
    if not Path(source).is_file():
        raise InputError(f"The weights {source} do not exist. --weights takes a path, a URL or hf://REPO.")
    return Path(source)


def read_checkpoint(path: Path, *, names_only: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tensors by name, and the checkpoint's `meta`."""
    import safetensors

    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "numpy" if names_only else "pt") as file:
                names = file.keys()
                return {name: None if names_only else file.get_tensor(name) for name in names}, {}
        import torch

        stand_ins = [(type("Inert", (_Inert,), {}), name) for name in _LOG_OBJECTS]
        with torch.serialization.safe_globals([*stand_ins]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            content = torch.load(path, map_location="cpu", weights_only=True)
        state = content.get("state_dict", content)
        return {name.removeprefix("module."): tensor for name, tensor in state.items()}, dict(content.get("meta", {}))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        reason = f"it holds {named[1]}, and loading that could run code" if named else "it is not a plain checkpoint"
        raise InputError(f"{path} was refused: {reason}.") from None
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(f"{path} is not a readable checkpoint: {str(error).partition(chr(10))[0]}") from None


def is_trunk(names: Mapping[str, object]) -> bool:
    """Whether these are a classifier's weights, in torchvision's and timm's naming."""
    return "conv1.weight" in names or "features.0.weight" in names


def load_into(model: Any, state: Mapping[str, Any], source: str, *, new_heads: bool = False) -> None:
    """Every layer that will be used gets its weights, or this raises.

    With `new_heads`, for training, the per-class layers may have another shape and then start afresh.
    """
    wanted = model.state_dict()
    if is_trunk(state):
        has_head = model.roi_head.with_shared_head
        wanted = {name: t for name, t in wanted.items() if name.startswith(("backbone.", "roi_head.shared_head."))}
        state = {
            ("roi_head.shared_head." if has_head and name.startswith("layer4.") else "backbone.") + name: tensor
            for name, tensor in state.items()
            if not name.startswith(("fc.", "head.", "pre_logits.", "classifier."))
        }
    shared = wanted.keys() & state.keys()
    reshaped = {name for name in shared if wanted[name].shape != getattr(state[name], "shape", None)}
    per_class = {name for name in reshaped if new_heads and re.search(r"\.(fc_cls|fc_reg|conv_logits)\.", name)}
    problems = {
        "missing": wanted.keys() - shared,
        "of another shape": reshaped - per_class,
        "not in the model": state.keys() - shared,
    }
    listed = [
        f"{len(names)} {kind} ({', '.join(names[:8])}{', ...' * (len(names) > 8)})"
        for kind, found in problems.items()
        if (names := sorted(name for name in found if not name.endswith("num_batches_tracked")))
    ]
    if listed:
        raise InputError(f"The weights {source} do not fit this detector. Keys: {'; '.join(listed)}.")
    model.load_state_dict({name: state[name] for name in shared - per_class}, strict=False)
