"""The page of a search's best crops: one file that needs no other."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
from PIL import Image

from roicache.cache_schema.pixels import UnreadableImageError, load_pixels
from roicache.runtime.files import write_atomically
from roicache.runtime.threads import prefetch, usable_cores

from .records import Hit

MAX_SHOWN = 200
_SIDE = 240


def write_page(path: Path, title: str, hits: Sequence[Hit]) -> None:
    shown = hits[:MAX_SHOWN]
    by_photo: dict[tuple[str, str], list[int]] = {}
    for row, hit in enumerate(shown):
        by_photo.setdefault((hit["image"], hit["image_key"]), []).append(row)

    def crops_of(photo: tuple[str, str]) -> dict[int, str]:
        try:
            image = Image.fromarray(load_pixels(Path(photo[0]), photo[1]))
        except UnreadableImageError:  # a cache outlives its photos
            return {}
        return {row: _crop_url(image, shown[row]["box"]) for row in by_photo[photo]}

    threads = min(usable_cores(), 8)
    crops = {row: url for found in prefetch(crops_of, by_photo, threads, threads) for row, url in found.items()}
    template = jinja2.Template(
        Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True, trim_blocks=True
    )
    detectors = sorted({(hit["detector"], hit["detector_trained_on"]) for hit in shown if "detector" in hit})
    page = template.render(title=title, hits=shown, total=len(hits), crops=crops, detectors=detectors)
    write_atomically(path, page.encode("utf-8", "replace"))


def _crop_url(image: Image.Image, box: Sequence[float]) -> str:
    x1, y1, x2, y2 = box
    scale = _SIDE / max(x2 - x1, y2 - y1)
    size = (max(round((x2 - x1) * scale), 1), max(round((y2 - y1) * scale), 1))
    inside = (max(x1, 0), max(y1, 0), min(x2, image.width), min(y2, image.height))
    image.resize(size, Image.Resampling.BICUBIC, inside, reducing_gap=2).save(
        buffer := io.BytesIO(), "jpeg", quality=85
    )
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
