"""An image file's identity and pixels."""

import contextlib
import hashlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from roicache.runtime.errors import InputError

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 500_000_000
# A key is the digest of the file, then what else decides the pixels.
DEEP = "-deep"  # more than 8 bits a channel, with their contrast kept; without this mark, only the top byte is used
UPRIGHT = "-upright"  # turned as its EXIF tag says
NO_FILE = "-nofile"  # the annotations alone describe it
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")  # Pillow would hand EPS to Ghostscript
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_FULL_SCALES = (1, 255, 65535)
_OUTLIER_PERCENT = 0.1  # a sensor's dead and hot pixels must not set the range


class UnreadableImageError(InputError):
    pass


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[bytes, Image.Image]]:
    try:
        if not path.is_file():
            problem = "a folder" if path.is_dir() else "not a file" if path.exists() else "missing"
            raise UnreadableImageError(f"{path.name} is {problem}")
        if not 0 < (size := path.stat().st_size) <= MAX_FILE_BYTES:
            raise UnreadableImageError(f"{path.name} is {'over the limit of 500 MB' if size else 'empty'}")
        data = path.read_bytes()
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield data, image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableImageError(f"{path.name} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError(f"{path.name} is not an image") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImageError(f"{path.name} cannot be decoded: {error}") from None


def stored_size(path: Path) -> tuple[int, int] | None:
    """Width and height, from the header alone."""
    with (
        contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(path, "r", _FORMATS) as image,
    ):
        return image.size
    return None


def load_pixels(path: Path, key: str | None = None) -> np.ndarray:
    """[H, W, 3] RGB bytes, in the frame that `key` names; upright if there is no key."""
    with opened(path) as (data, image):
        if key and content_key(data) != key.partition("-")[0]:
            raise UnreadableImageError(f"{path.name} changed after it was scanned")
        if is_deep(image) and (not key or DEEP in key):
            deep, image = image, Image.fromarray(_to_bytes(_deep_values(image, data)))
            image.info["exif"] = deep.info.get("exif", b"")
        if key is None or key.endswith(UPRIGHT):
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGBA").convert("RGB"))


def is_deep(image: Image.Image) -> bool:
    """Whether a file that is not decoded yet has more than 8 bits a channel."""
    return image.mode[0] in "IF" or _deep_colour(image) is not None


def _deep_colour(image: Image.Image) -> re.Match[str] | None:
    tiles = getattr(image, "tile", None)
    return _DEEP_COLOUR.search(str(tiles[0][3])) if tiles and image.format in ("PNG", "TIFF") else None


def _deep_values(image: Image.Image, data: bytes) -> np.ndarray:
    """[H, W] or [H, W, 3]. Of 16-bit colour Pillow keeps the top bytes; told the other byte order, the low ones."""
    if not (layout := _deep_colour(image)):
        return np.asarray(image)
    is_big_endian = layout[2] == "B" or (layout[2] == "N" and sys.byteorder == "big")
    mode = "RGBA" if layout[1] == "LA" else f"{layout[1]};16{'L' if is_big_endian else 'B'}"
    with Image.open(io.BytesIO(data), formats=_FORMATS) as again:
        again.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in again.tile
        ]
        high, low = np.asarray(image).astype(np.uint16) << 8, np.asarray(again)
    return high[..., 0] | low[..., 1] if layout[1] == "LA" else (high | low)[..., :3]


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Values that use a good part of a usual scale keep it. Others, such as a thermal camera's, are stretched."""
    values = values.astype(np.float32)
    if not len(finite := values[np.isfinite(values)]):
        return np.zeros(values.shape, np.uint8)
    low, high = np.percentile(finite, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT]).tolist()
    if low == high:
        low, high = float(finite.min()), float(finite.max())
    scale = next((scale for scale in _FULL_SCALES if low >= 0 and high <= scale), None)
    if low == high or (scale and high - low >= scale / 2):
        low, high = 0, scale or 1
    return np.nan_to_num((values - low) * (255 / (high - low))).clip(0, 255).round().astype(np.uint8)


def content_key(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
