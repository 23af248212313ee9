"""One image's features, from floats to the compressed chunks that a part stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from roicache.runtime.errors import InputError

from ..recipe import MAP_BLOCK_CELLS, MAP_TAP, MEAN_SUFFIX, Codec, Recipe, is_vector
from ..tables import TEXT, Column, Table, column
from . import zarr_format


@dataclass(frozen=True)
class FeatureMap:
    values: np.ndarray  # [H, W, C]
    scale: tuple[float, float]  # cells per pixel of the original image, along x and y


@dataclass(kw_only=True, eq=False)
class Detections(Table):
    region: Column = column(np.int64)
    category: Column = column(np.int32)
    score: Column = column(np.float32)
    mask: Column = column(TEXT, "")


@dataclass(kw_only=True)
class ImageFeatures:
    key: str
    boxes: np.ndarray  # [N, 4]
    taps: Mapping[str, np.ndarray]  # [N, H, W, C] or [N, C] each; `<tap>_mean` [N, C] is computed unless given
    map: FeatureMap | None = None
    detections: Detections | None = None  # `region` is a row of `boxes`; None if the detector was not asked
    proposals: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))


class Chunks(NamedTuple):
    """Compressed rows. Their checksums are kept apart, because appending one would copy the frame under the GIL."""

    frames: list[bytes]
    checksums: list[int]

    @classmethod
    def compress(cls, rows: np.ndarray, codec: Codec) -> Self:
        frames = [zarr_format.compress(row, codec) for row in np.ascontiguousarray(rows)]
        return cls(frames, list(map(zarr_format.checksum, frames)))

    @classmethod
    def from_stored(cls, chunks: Sequence[bytes]) -> Self:
        frames = [chunk[: -zarr_format.CHECKSUM_BYTES] for chunk in chunks]
        return cls(frames, list(map(zarr_format.stored_checksum, chunks)))


@dataclass(frozen=True, kw_only=True)
class EncodedImage:
    key: str
    boxes: np.ndarray  # [N, 4]
    chunks: dict[str, Chunks]  # by array: one for each box, or for each block of the map
    map_size: tuple[int, ...] = (0, 0)  # height, width in cells
    map_scale: tuple[float, ...] = (0, 0)
    detections: Detections | None = None
    proposals: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))

    @property
    def map_blocks(self) -> int:
        return -(-self.map_size[0] * self.map_size[1] // MAP_BLOCK_CELLS)

    def without_chunks(self) -> "EncodedImage":
        return replace(self, chunks={})


def encode(features: ImageFeatures, recipes: Mapping[str, Recipe], *, ready: bool = False) -> EncodedImage:
    """`recipes` is by tap. `ready` values are already rounded and in their stored type, and come with their means."""
    chunks = {}
    for tap, recipe in recipes.items():
        for array, rows in _rows(features, tap, recipe.taps[tap]).items():
            stored = rows if ready else to_stored(rows, recipe, array)
            chunks[array] = Chunks.compress(stored, recipe.codec)
    whole = features.map if MAP_TAP in chunks else None
    return EncodedImage(
        key=features.key,
        boxes=features.boxes,
        chunks=chunks,
        map_size=whole.values.shape[:2] if whole else (0, 0),
        map_scale=whole.scale if whole else (0, 0),
        detections=features.detections,
        proposals=features.proposals,
    )


def _rows(features: ImageFeatures, tap: str, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The arrays of one tap, with a row for each chunk."""
    if tap == MAP_TAP:
        if features.map is None:
            return {}
        cells = features.map.values.reshape(-1, *shape)
        return {tap: np.pad(cells, ((0, -len(cells) % MAP_BLOCK_CELLS), (0, 0))).reshape(-1, MAP_BLOCK_CELLS, *shape)}
    if not (count := len(features.boxes)):
        return {}
    values = features.taps.get(tap)
    expected = (count, shape[-1]) if is_vector(shape) else (count, *shape)
    if values is None or values.shape not in (expected, (count, *shape)):
        raise InputError(f"Tap {tap} needs shape {expected}, but got {'nothing' if values is None else values.shape}.")
    if is_vector(shape):
        return {tap: values}
    mean = features.taps.get(tap + MEAN_SUFFIX)
    return {tap: values, tap + MEAN_SUFFIX: values.mean(axis=(1, 2), dtype=np.float32) if mean is None else mean}


def to_stored(values: np.ndarray, recipe: Recipe, name: str) -> np.ndarray:
    """A copy in the cache's type, rounded as its recipe says (ties to even). Means keep all their bits."""
    is_mean = name.endswith(MEAN_SUFFIX)
    with np.errstate(over="ignore", invalid="ignore"):
        values = _in_steps(values, recipe.cell_step) if recipe.cell_step and not is_mean else values
        stored = np.array(values, recipe.dtype, order="C")
    # On the bits, because NumPy's float16 arithmetic is slow.
    bits = stored.view(f"u{stored.itemsize}")
    infinity = np.array(np.inf, stored.dtype).view(bits.dtype)
    overflowed = (bits & infinity).max() == infinity
    dropped = np.finfo(stored.dtype).nmant - (recipe.mantissa_bits or 99)
    if dropped > 0 and not is_mean:
        bits += ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
        bits &= ~bits.dtype.type((1 << dropped) - 1)
    if overflowed or (bits & infinity).max() == infinity:
        raise InputError(f"Features of {name} are NaN, infinite or too large for {recipe.dtype}.")
    return stored


def _in_steps(values: np.ndarray, share: float) -> np.ndarray:
    """Even steps within each cell of [..., C]: for the same error, they take fewer bits than a short mantissa."""
    values = np.asarray(values, np.float32)
    size = np.sqrt(np.square(values).sum(axis=-1) / np.maximum((values != 0).sum(axis=-1), 1), dtype=np.float32)
    step = np.exp2(np.rint(np.log2(np.maximum(share * size, np.finfo(np.float32).tiny))))[..., None]
    return np.rint(values / step) * step
