"""Pretrained models from the hub or a folder. Only JSON, vocabularies and safetensors are read: no code runs."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import InputError, RecipeError
from .hub import first_line, only_errors, using_hub
from .terminal import say

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel

HUB = "hf://"
TEXT_TOWER = "text_tower"  # in the `source` of a tap that shares its space with text
WEIGHTS_HASH = "weights_sha256"
ALIGNED_TYPES = ("siglip", "clip")
Json = Mapping[str, object]
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
_DESCRIPTIONS = ("*.json", "*.model", "merges.txt", "vocab.txt")
# Keys of a config through which transformers would fetch code or kernels.
_CODE_KEYS = re.compile(r"auto_map|custom_pipelines|quantization_config|_?(attn|experts)_implementation.*")


@dataclass(frozen=True)
class Pretrained:
    source: str
    """hf://OWNER/NAME, or the folder's absolute path."""
    folder: Path

    @classmethod
    def locate(cls, source: str) -> "Pretrained":
        """A copy on disk is used as it is: an update on the hub must not change a cache's recipe."""
        if source.startswith(HUB):
            model = cls(source.rstrip("/"), _snapshot(source.removeprefix(HUB).rstrip("/")))
        elif (folder := Path(source).expanduser().absolute()).is_dir():
            model = cls(str(folder), folder)
        else:
            raise InputError(f"There is no folder {source}. A model on the hub is written {HUB}OWNER/NAME.")
        model.settings("config.json")
        if not model.weight_files:
            raise InputError(
                f"{source} has no model.safetensors. A pickle (.bin, .pth) is not loaded: it could run code."
            )
        return model

    @property
    def weight_files(self) -> list[Path]:
        return next(filter(None, (sorted(self.folder.glob(pattern)) for pattern in _WEIGHTS)), [])

    @property
    def weights_hash(self) -> str:
        hashes = list(map(hash_weights, self.weight_files))
        return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()

    def require_weights(self, recorded: object) -> None:
        if recorded != self.weights_hash:
            raise RecipeError(f"The weights of {self.source} are not those that the features were made with.")

    def settings(self, name: str) -> dict[str, object]:
        """One of its JSON files, without the keys that name code."""
        try:
            found = json.loads(
                (self.folder / name).read_bytes(),
                object_hook=lambda table: {key: value for key, value in table.items() if not _CODE_KEYS.fullmatch(key)},
            )
        except FileNotFoundError:
            raise InputError(f"{self.source} has no {name}.") from None
        except ValueError as error:
            raise InputError(f"{name} of {self.source} is not JSON: {error}") from None
        if not isinstance(found, dict):
            raise InputError(f"{name} of {self.source} is not a table of settings.")
        return found

    def config(self) -> "PreTrainedConfig":
        from transformers import CONFIG_MAPPING

        settings = self.settings("config.json")
        if (kind := settings.get("model_type")) not in CONFIG_MAPPING:
            raise InputError(
                f"{self.source} is of type {kind}, which transformers lacks. A model's own code is not run."
            )
        with self.loading():
            return CONFIG_MAPPING[kind].from_dict(settings)

    def tensors(self, prefixes: tuple[str, ...] = ("",)) -> "dict[str, torch.Tensor]":
        """Mapped from the files, so that only what is used is read."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            found = [load_file(path) for path in self.weight_files]
        except SafetensorError as error:
            raise InputError(f"The weights of {self.source} are damaged, or only a Git LFS pointer: {error}") from None
        return {name: tensor for file in found for name, tensor in file.items() if name.startswith(prefixes)}

    def load(
        self,
        kind: "type[PreTrainedModel]",
        config: "PreTrainedConfig",
        dtype: "torch.dtype",
        prefixes: tuple[str, ...] = ("",),
        **options: object,
    ) -> "PreTrainedModel":
        """A frozen `kind` on the CPU, from the tensors whose names have these prefixes. No layer is left at random."""
        with self.loading():
            model, report = kind.from_pretrained(
                None, config=config, state_dict=self.tensors(prefixes), dtype=dtype, output_loading_info=True, **options
            )
        if missing := sorted(name for name in report["missing_keys"] if not name.endswith("mask_token")):
            raise InputError(f"The weights of {self.source} lack {len(missing)} tensors, such as {missing[0]}.")
        return model.eval().requires_grad_(False)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Keeps transformers' reports and bars, and the random start of a model's layers, from the caller."""
        import torch
        from transformers.utils.logging import set_tqdm_hook

        hook = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
        try:
            with only_errors("transformers"), torch.random.fork_rng(devices=[]):
                yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # a config that does not fit its model can raise nearly anything
            raise InputError(f"{self.source} does not load: {first_line(error)}") from error
        finally:
            set_tqdm_hook(hook)


def _snapshot(repository: str) -> Path:
    import huggingface_hub

    with using_hub(repository):
        config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
        folder = Path(config).parent if isinstance(config, str) else None
        if folder and _is_whole(folder):
            return folder
        say(f"Downloading {repository} from huggingface.co. This happens once.")
        for patterns in (_DESCRIPTIONS, _WEIGHTS):  # the weights last: having them then means having all
            revision = folder.name if folder else None
            folder = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=[*patterns]))
    assert folder
    return folder


def _is_whole(folder: Path) -> bool:
    """Another program may have downloaded only the files that it needed."""
    kind, index = json.loads((folder / "config.json").read_bytes()).get("model_type"), "model.safetensors.index.json"
    shards = json.loads((folder / index).read_bytes())["weight_map"].values() if (folder / index).exists() else []
    names = [*(shards or _WEIGHTS[:1]), *["tokenizer_config.json"] * (kind in ALIGNED_TYPES)]
    return all((folder / name).exists() for name in names) and (not kind or any(folder.glob("*processor_config.json")))


def hash_weights(path: Path) -> str:
    """Return the file's SHA-256. It is read once per process, unless it changes."""
    status = path.stat()
    return _hash(path.absolute(), status.st_size, status.st_ctime_ns)


@functools.cache
def _hash(path: Path, size: int, changed: int) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and len(target.name) == 64:  # the hub's cache names a file by its SHA-256
        return target.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
