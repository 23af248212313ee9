"""`export` to TSV and `import` from it, as whole commands, beside the plain csv and base64 loop."""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from roicache.cache_schema import AnnotationSet, Images, Objects, Recipe, write_features

from .timing import ROICACHE, compare, run

BOXES, CHANNELS = 36, 2048
_PLAIN = (sys.executable, Path(__file__).with_name("plain_tsv.py"))


def _write_inputs(folder, images):
    """The same seeded features as a cache and as a plain array. Half are zeros, as after a ReLU."""
    random = np.random.default_rng(0)
    corner = random.uniform(0, 240, (images, BOXES, 2))
    boxes = np.concatenate([corner, corner + random.uniform(8, 240, corner.shape)], axis=2).astype(np.float32)
    np.save(folder / "boxes.npy", boxes)
    pool = random.standard_normal((64, BOXES, CHANNELS), np.float32).clip(min=0).astype(np.float16)
    plain = np.lib.format.open_memmap(folder / "features.npy", "w+", np.float16, (images, BOXES, CHANNELS))
    for image in range(images):
        plain[image] = pool[image % len(pool)]
    objects = Objects(image=np.arange(images).repeat(BOXES), box=boxes.reshape(-1, 4), id=range(images * BOXES))
    dataset = AnnotationSet(name="s", images=Images(id=range(images), size=[(640, 480)] * images), objects=objects)
    rows = plain.reshape(-1, CHANNELS)
    write_features(
        folder / "cache", dataset, lambda path, found: {"v": rows[found.id]}, Recipe(taps={"v": (CHANNELS,)})
    )


def _round(folder):
    """Seconds and GB of: our export, the plain one, our import, the plain one."""
    figures = [
        run(*ROICACHE, "export", cache=folder / "cache", out=folder / "ours.tsv"),
        run(*_PLAIN, "export", folder),
    ]
    (folder / "plain.tsv").unlink()
    figures += [run(*ROICACHE, "import", folder / "ours.tsv", cache=folder / "back"), run(*_PLAIN, "import", folder)]
    shutil.rmtree(folder / "back")
    for name in ("ours.tsv", "plain.bin"):
        (folder / name).unlink()
    return figures


def bench_exchange(scratch, sizes=(1000, 10_000), rounds=3):
    """Needs 1.1 MB of disk under `scratch` for each image. Only our side syncs what it writes."""
    rows = []
    for images in sizes:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            _write_inputs(Path(folder), images)
            measured = list(zip(*(_round(Path(folder)) for _ in range(rounds))))
        for name, ours, theirs in (("export-tsv", *measured[:2]), ("import-tsv", *measured[2:])):
            rates = (images / statistics.median(seconds for seconds, _ in side) for side in (ours, theirs))
            peak = max(memory for _, memory in ours)
            rows.append(compare(name, "plain csv and base64 loop", *rates, "images/s", images=images, peak_gb=peak))
    return rows
