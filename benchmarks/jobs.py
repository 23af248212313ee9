"""Extraction of jobs unlike the usual one: tiny, of mixed image sizes, and with few or many boxes."""

import dataclasses
import shutil
import sys

from .extraction import bench_extract
from .seeded import write_dataset
from .stock_loop import annotated_images
from .timing import ROICACHE, compare, median_seconds, run

_MIXED_SIZES = [(64, 48), (4000, 3000), (500, 375), (333, 500), (1920, 1080), (300, 1200), (800, 800), (1600, 400)]


def _bench_start_up(settings, folder):
    """Two photos, each side as a process of its own."""
    names = {"dataset": settings.dataset, "data": settings.data, "detector": settings.detector, "limit": 2}

    def from_nothing():
        shutil.rmtree(folder / "small", ignore_errors=True)
        run(*ROICACHE, "extract", cache=folder / "small", **names)

    ours, theirs = median_seconds(
        from_nothing, lambda: run(sys.executable, "-m", "benchmarks.stock_loop", *names.values(), folder / "small.h5")
    )
    return compare("extract-two-photos", "stock MMDetection script", 60 / ours, 60 / theirs, "jobs/min")


def bench_jobs(settings, folder):
    photos, rows = [path for _, path, _ in annotated_images(settings)], [_bench_start_up(settings, folder)]
    for name, share, sizes, boxes in (
        ("extract-mixed-sizes", 4, _MIXED_SIZES, 10),
        ("extract-1-box", 4, [(640, 480)], 1),
        ("extract-100-boxes", 10, [(640, 480)], 100),
    ):
        write_dataset(folder / name, photos[::share], sizes, boxes)
        places = {"data": str(folder / name), "cache": str(folder / f"{name}-cache")}
        rows.append(bench_extract(name, dataclasses.replace(settings, dataset="custom", **places)))
    return rows
