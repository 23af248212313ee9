"""A run's folder: its config, weights, checkpoint and results. docs/runs.md lists the files."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import Recipe
from roicache.runtime.errors import InputError, RoicacheError
from roicache.runtime.files import locked, replacing, write_atomically
from roicache.runtime.terminal import say

from ..results.metrics import Row, read_rows
from .record import CUSTOM, Evaluation, HistoryEntry, Json, RunRecord, Task, decode_record, set_digests
from .run_files import (
    ANALYSIS,
    CHECKPOINT,
    CONFIG,
    HISTORY,
    LIMITED,
    METRICS,
    MODEL,
    PREDICTIONS,
    TENSORBOARD,
    foreign_files,
    own_files,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["ANALYSIS", "CHECKPOINT", "CONFIG", "HISTORY", "METRICS", "MODEL", "PREDICTIONS", "TENSORBOARD", "Run"]
Record = TypeVar("Record")
_MODELS = {"expressions": "mattnet", "relationships": "sta"}


class Run(os.PathLike[str]):
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    @property
    def is_finished(self) -> bool:
        return self.has(MODEL) and self.has(CONFIG)

    @cached_property
    def record(self) -> RunRecord:
        with self._reading(CONFIG) as path:
            return decode_record(path.read_bytes())

    def details(self, kind: type[Record]) -> Record:
        """The part of the config that one model needs to be built again."""
        return self.read_json(CONFIG, kind)

    @cached_property
    def recipes(self) -> dict[str, Recipe]:
        with self._reading(CONFIG):
            return {tap: _recipe(recipe) for tap, recipe in self.record.recipes.items()}

    def require_finished(self, task: Task) -> None:
        if not self.is_finished:
            raise InputError(f"{self.folder} holds no finished run. Train one with `roicache train-{_MODELS[task]}`.")
        if self.record.task != task:
            raise InputError(f"{self.folder} is a run of {self.record.model}, not of {_MODELS[task]}.")
        if self.record.model == CUSTOM:
            raise InputError(f"{self.folder} holds a model of your own. Score it in Python, with `roicache.evaluate`.")

    def require_features(self, recipes: Mapping[str, Recipe], source: str) -> None:
        """Rounding may differ, and there may be more taps; anything else would give meaningless scores."""
        for tap, ours in self.recipes.items():
            if tap not in recipes:
                raise InputError(f"The run {self.folder} needs the tap {tap}, which {source} lacks.")
            ours, theirs = (Recipe(taps=recipe.taps, model=recipe.model) for recipe in (ours, recipes[tap]))
            ours.require_same(theirs, f"The run {self.folder}", f"It cannot use {source}.")

    def open_cache(self, location: str | None = None) -> Cache:
        """The given cache; else the one that was copied along with the run; else the one that it was trained on."""

        def checked(place: str) -> Cache:
            self.require_features((cache := Cache(place)).recipes, f"the cache {cache.url}")
            return cache

        if not location and self.record.cache_from_run:
            with contextlib.suppress(RoicacheError):
                return checked(os.path.normpath(self.folder / self.record.cache_from_run))
        return checked(location or self.record.cache)

    def training_notes(self, cache: Cache | None) -> list[str]:
        """What a reader of the results must know: that training saw only a part of the data, or other data."""
        if not self.is_finished:
            return []
        notes = [
            f"The run was trained on only a part of {name}: {used:,} of its {total:,} images."
            for name, (used, total) in self.record.partial.items()
        ]
        if not notes and self.record.format == 1 and (limit := self.record.settings.get("limit")):
            notes.append(f"The run was trained on only a part of its data: at most {limit} images of each set.")
        current = set_digests(cache) if cache is not None else {}
        changed = [name for name, digest in self.record.datasets.items() if current.get(name, digest) != digest]
        return notes + [f"{name} has changed since the run was trained on it." for name in changed]

    def require_writable(self, model: str) -> None:
        """For results of `model`, which may replace its own but not those of another that was trained here."""
        self.require_only_own_files()
        is_trained = self.has(CONFIG) and (self.record.training_images or self.is_finished)
        if is_trained and self.record.model != model:
            raise InputError(f"{self.folder} is a trained run, and its metrics would be replaced. Use another --run.")
        if self.folder.exists() and not os.access(self.folder, os.W_OK):
            raise InputError(f"{self.folder} is read-only, and the results have to be written to it.")

    def require_only_own_files(self) -> None:
        if not next(path for path in (self.folder, *self.folder.parents) if path.exists()).is_dir():
            raise InputError(f"{self.folder} is a file, or lies in one. --run names a folder.")
        if foreign := foreign_files(self.folder):
            raise InputError(
                f"{self.folder} holds {foreign[0].name}, which no run of this version of roicache wrote, so it is "
                "left alone. Use another --run."
            )

    def save_results(self, evaluation: Evaluation, outside: RunRecord | None = None) -> None:
        """`outside` describes answers that were not trained here. A trial never replaces fuller results."""
        if outside:
            self.require_writable(outside.model)
        target = self
        if evaluation.is_partial and _scored(self.read_rows()) > _scored(evaluation.rows):
            target = Run(self.folder / LIMITED)
            target.require_only_own_files()
            say(f"{self.folder} keeps its fuller results. These are in {target.folder}.")
        if outside or target is not self:
            target._write_config(msgspec.to_builtins(outside) if outside else self.read_json(CONFIG))
        # Without its metrics a run shows no results, so a kill in between cannot pair them with other predictions.
        (target.folder / METRICS).unlink(missing_ok=True)
        target.write_lines(PREDICTIONS, evaluation.predictions)
        if evaluation.analysis is None:
            (target.folder / ANALYSIS).unlink(missing_ok=True)
        else:
            target.write_json(ANALYSIS, evaluation.analysis)
        target.write_json(METRICS, evaluation.rows)

    def read_rows(self) -> list[Row]:
        return read_rows(self.folder / METRICS) if self.has(METRICS) else []

    def validation_score(self) -> float | None:
        """That of the weights which were kept, in the first phase that validates: later ones only add heads."""
        history = self.read_json(HISTORY, list[HistoryEntry]) if self.has(HISTORY) else []
        validated = [entry for entry in history if "validation" in entry]
        return max((float(e["validation"]) for e in validated if e["phase"] == validated[0]["phase"]), default=None)

    @contextlib.contextmanager
    def training(self, record: RunRecord, details: Json, compared: Json, overwrite: bool) -> Iterator[None]:
        """Hold the folder: start the run, or go on with it. Another is never replaced unasked.

        `compared` has the settings that must not differ, each with the value that it has where a config lacks it.
        """
        self.require_only_own_files()
        with locked(self.folder):
            ours = own_files(self.folder)
            if ours and not overwrite and (difference := self._difference(record, compared)):
                raise InputError(f"{self.folder} holds another run ({difference}). Use another --run, or --overwrite.")
            for path in ours if overwrite else ():
                path.unlink()
            if not self.is_finished:
                self._write_config(details | msgspec.to_builtins(record))
            yield

    def _difference(self, new: RunRecord, compared: Json) -> str | None:
        if not self.has(CONFIG) or self.record.model != new.model:
            return f"of {self.record.model if self.has(CONFIG) else 'something else'}"
        for name, default in compared.items():
            old, value = json.loads(json.dumps([self.record.settings.get(name, default), new.settings[name]]))
            if old != value:
                return f"its {name} is {old}, not {value}"
        fingerprints = {tap: _recipe(recipe).fingerprint for tap, recipe in new.recipes.items()}
        if fingerprints != {tap: recipe.fingerprint for tap, recipe in self.recipes.items()}:
            return "it was trained on other features"
        return None if self.record.datasets == new.datasets else "it was trained on other annotations"

    def _write_config(self, config: Json) -> None:
        if (cache := str(config["cache"])) and "://" not in cache and config["format"] != 1:
            config = config | {"cache_from_run": os.path.relpath(cache, self.folder)}
        self.write_json(CONFIG, config)
        for name in ("record", "recipes"):
            vars(self).pop(name, None)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.folder / name
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InputError(f"{self.folder / name} cannot be read: {error}.") from None

    def read_json(self, name: str, kind: type[Record] = object) -> Record:  # type: ignore[assignment]
        with self._reading(name) as path:
            return msgspec.convert(json.loads(path.read_bytes()), kind)

    def read_lines(self, name: str, kind: type[Record] = object) -> list[Record]:  # type: ignore[assignment]
        with self._reading(name) as path:
            return msgspec.json.Decoder(kind).decode_lines(path.read_bytes()) if path.exists() else []

    def write_json(self, name: str, value: object) -> None:
        write_atomically(self.folder / name, json.dumps(msgspec.to_builtins(value), indent=1).encode())

    def write_lines(self, name: str, rows: Iterable[object]) -> None:
        encode = msgspec.json.Encoder(enc_hook=lambda value: value.tolist()).encode  # NumPy's numbers
        with replacing(self.folder / name) as draft, draft.open("wb") as file:
            file.writelines(encode(row) + b"\n" for row in rows)

    def write_tensors(self, name: str, tensors: Mapping[str, "Tensor"], metadata: object = None) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        # Copies, because safetensors refuses tied weights.
        plain = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        try:
            with replacing(self.folder / name) as draft:
                save_file(plain, draft, {"roicache": json.dumps(msgspec.to_builtins(metadata))})
        except SafetensorError as error:
            raise InputError(f"{self.folder / name} cannot be written: {error}") from None

    def read_tensors(self, name: str) -> tuple[dict[str, "Tensor"], object]:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.folder / name, "pt") as file:
                names = file.keys()
                return {key: file.get_tensor(key) for key in names}, json.loads(file.metadata()["roicache"])
        except (SafetensorError, KeyError, TypeError) as error:
            raise InputError(f"{self.folder / name} is damaged ({error}). Train again with --overwrite.") from None

    def weights_hash(self) -> str:
        with self._reading(MODEL) as path, path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def load_weights(self, module: "nn.Module") -> None:
        try:
            module.load_state_dict(self.read_tensors(MODEL)[0])
        except RuntimeError as error:
            raise InputError(f"The weights of {self.folder} do not fit this model: {error}") from None


def _scored(rows: list[Row]) -> int:
    return max((row["total"] for row in rows), default=0)


def _recipe(stored: Json) -> Recipe:
    return dataclasses.replace(msgspec.convert(stored, Recipe))  # through the constructor, which fills in defaults
