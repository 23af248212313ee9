"""`python -m benchmarks.scale`: does a large job stay linear? A tiny detector leaves only our own overhead."""

import io
import json
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image

from roicache.cache_schema import Cache

from .seeded import write_tiny_detector
from .timing import ROICACHE, run, seconds

_BOXES = 20


def write_dataset(root, count):
    """Raw Visual Genome with 20 boxes an image. A trailer after the pixels makes each file distinct."""
    (root / "VG_100K").mkdir(parents=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)).save(
        buffer := io.BytesIO(), "jpeg"
    )
    ends = [{"x": n, "y": n // 2, "w": 10, "h": 12, "name": "thing"} for n in range(_BOXES)]
    rows = json.dumps([{"subject": a, "predicate": "on", "object": b} for a, b in zip(ends[::2], ends[1::2])])
    for number in range(count):
        (root / "VG_100K" / f"{number}.jpg").write_bytes(buffer.getvalue() + str(number).encode())
    entries = ",".join(f'{{"image_id": {number}, "relationships": {rows}}}' for number in range(count))
    (root / "relationships.json").write_text(f"[{entries}]")


def measure(count, folder):
    write_dataset(folder / "data", count)
    paths = {**write_tiny_detector(folder), "data": folder / "data", "cache": folder / "cache"}
    (took, memory), (rerun, _) = (run(*ROICACHE, "extract", dataset="vg", short_side=24, **paths) for _ in range(2))
    opening = round(seconds(lambda: Cache(paths["cache"]).annotations("vg")), 2)
    return {
        "images": count,
        "regions": len(Cache(paths["cache"])),
        "seconds": round(took, 1),
        "peak_gb": round(memory, 2),
        "open_seconds": opening,
        "rerun_seconds": round(rerun, 1),
    }


@click.command()
@click.argument("counts", type=int, nargs=-1)
def main(counts):
    for count in counts or (10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            click.echo(json.dumps(measure(count, Path(scratch))))


if __name__ == "__main__":
    main()
