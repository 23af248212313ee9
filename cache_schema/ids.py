"""A region's id: a number that depends only on its image and its box, and so is the same in every cache."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

NO_REGION = -1
FIRST_ID = 1 << 62  # what is below is a region's number in one cache


def region_ids(keys: str | Sequence[str] | np.ndarray, boxes: ArrayLike, image: np.ndarray | None = None) -> np.ndarray:
    """[N] ids of [N, 4] boxes; NO_REGION where the key is empty.

    `keys` is one `images.key`, one for each box, or a list into which `image` [N] points.
    """
    keys = [keys] if isinstance(keys, str) else keys
    rows = slice(None) if image is None else image
    seeds = np.frombuffer(b"".join(hashlib.sha256(key.encode()).digest()[:8] for key in keys), "<u8")[rows]
    corners = np.ascontiguousarray(np.asarray(boxes, "<f4").reshape(-1, 4) + np.float32(0)).view("<u8")  # -0 is 0
    ids = (_mixed(_mixed(seeds ^ corners[:, 0]) ^ corners[:, 1]) >> 2).astype(np.int64) | FIRST_ID
    return np.where(np.array([bool(key) for key in keys], bool)[rows], ids, NO_REGION)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


class IdTable:
    """Finds ids among those that it was given. Of equal ones, the first."""

    def __init__(self, ids: np.ndarray) -> None:
        self._ids, self._places = np.unique(ids, return_index=True)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """[N] places; NO_REGION for ids that are not here."""
        if not len(self._ids):
            return np.full(len(ids), NO_REGION)
        at = np.searchsorted(self._ids, ids).clip(max=len(self._ids) - 1)
        return np.where((self._ids[at] == ids) & (ids >= FIRST_ID), self._places[at], NO_REGION)
