"""Sentences' vectors, kept between commands: a text tower takes longer than all the rest of a light model."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from roicache.cache_schema.recipe import Recipe
from roicache.runtime.device import mixed_precision
from roicache.runtime.pretrained import WEIGHTS_HASH
from roicache.runtime.transfers import download

from .aligned import TextTower

_QUERY_KEYS = 500


class SentenceVectors:
    """In the space of one text-aligned tap. The store holds each sentence's hash, not its text."""

    def __init__(self, recipe: Recipe, device: torch.device, precision: str = "auto") -> None:
        self._recipe, self._device, self._precision = recipe, device, mixed_precision(device, precision)
        self._tower: TextTower | None = None
        self._known: dict[bytes, bytes] = {}

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """[N, C] float32, of unit length."""
        weights = self._recipe.model.get(WEIGHTS_HASH)
        keys = [
            hashlib.sha256(f"{weights} {self._precision} {text}".encode(errors="replace")).digest() for text in texts
        ]
        if weights and (asked := [key for key in keys if key not in self._known]):
            with _store() as store:
                for start in range(0, len(asked) if store else 0, _QUERY_KEYS):
                    block = asked[start : start + _QUERY_KEYS]
                    query = f"SELECT key, vector FROM vectors WHERE key IN ({','.join('?' * len(block))})"
                    self._known.update(store.execute(query, block))  # type: ignore[union-attr]
        if lacking := {key: text for key, text in zip(keys, texts) if key not in self._known}:
            self._tower = self._tower or TextTower.of(self._recipe, self._device, self._precision)
            (vectors,) = download(self._tower.embed(list(lacking.values())).half())
            self._known.update(found := [(key, vector.tobytes()) for key, vector in zip(lacking, vectors)])
            with _store() as store:
                if weights and store:
                    store.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", found)
        (width,) = {shape[-1] for shape in self._recipe.taps.values()}
        return (
            np.frombuffer(b"".join(self._known[key] for key in keys), np.float16).reshape(-1, width).astype(np.float32)
        )


@contextlib.contextmanager
def _store() -> Iterator[sqlite3.Connection | None]:
    """Where it cannot be used, as in a read-only home, sentences are just embedded again."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "roicache", "sentences.sqlite")
    store = None
    with contextlib.suppress(OSError, sqlite3.Error):
        path.parent.mkdir(parents=True, exist_ok=True)
        store = sqlite3.connect(path)
        store.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
    with contextlib.closing(store) if store else contextlib.nullcontext(), contextlib.suppress(sqlite3.Error):
        yield store
        if store:
            store.commit()
