"""Which benchmarks there are, and what each runs on: real photos, or with `--quick` generated ones."""

import dataclasses
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import click

from roicache.extract.backbones.rcnn.catalog import DEFAULT_RESNET, DEFAULT_VGG
from roicache.extract.extraction import extract
from roicache.extract.settings import ExtractSettings
from roicache.pipelines.results.metrics import format_table
from roicache.runtime.terminal import say

from . import backbone, exchange, extraction, host_ceiling, jobs, reading, referring, relations, scoring, search, sizes
from .generated import generate_dataset
from .seeded import write_seeded_trunk
from .whole_commands import bench_whole_commands

_SAMPLES = Path(__file__).parents[2] / "shared" / "data"
QUICK = ("tests", "check", "tuned", "ceiling", "detect", "backbone", "mattnet", "sta", "commands")
_SMALL_JOB_IMAGES, _MIN_DETECT_IMAGES = 12, 20


class Inputs:
    def __init__(self, folder, device, quick, images, data, vg_data):
        self.folder, self.device, self.quick, self.is_cpu = folder, device, quick, device.type == "cpu"
        self.images = images or (self.choose(cpu=12 if quick else 60, gpu=3000))
        self.rounds = 1 if quick else 3  # of the long extractions
        self.generated_images = self.choose(cpu=max(self.images, 200), gpu=max(self.images, 10_000))
        self._data, self._vg_data = data, vg_data

    def choose(self, cpu, gpu):
        return cpu if self.is_cpu else gpu

    @cached_property
    def generated(self):
        generate_dataset(self.folder / "generated", self.generated_images)
        return str(self.folder / "generated")

    @cached_property
    def seeded_weights(self):
        paths = {detector: self.folder / f"{detector}.pth" for detector in (DEFAULT_RESNET, DEFAULT_VGG)}
        for detector, path in paths.items():
            write_seeded_trunk(detector, path)
        return paths

    def _configure(self, dataset, detector, limit, *roots):
        """The first of `roots` that exists has the images; else they are generated."""
        root = None if self.quick else roots[0] or next((str(root) for root in roots[1:] if Path(root).is_dir()), None)
        if not root and not self.quick:
            say("No photos were given, so generated images stand in.")
        weights = str(self.seeded_weights[detector]) if self.quick else None
        paths = {"data": root or self.generated, "cache": f"{self.folder}/{dataset}", "weights": weights}
        return ExtractSettings(dataset=dataset, detector=detector, limit=limit, **paths)

    @cached_property
    def resnet(self):
        roots = self._data, "data/refcoco", _SAMPLES / "refcoco-photos"
        return self._configure("refcoco", DEFAULT_RESNET, self.images, *roots)

    @cached_property
    def vgg(self):
        return self._configure("vg", DEFAULT_VGG, self.images // 2, self._vg_data, "data/vg", _SAMPLES / "vg-photos")

    def limited(self, images):
        return dataclasses.replace(self.resnet, limit=images)

    def cache(self, dataset):
        """With the taps that this dataset's model reads."""
        if self.quick:
            small = {"cache": f"{self.folder}/small", "short_side": 128, "limit": self.choose(cpu=30, gpu=200)}
            settings = dataclasses.replace(self.resnet, dataset="refcoco,vg", taps="c3,c4,roi512", **small)
        else:
            settings = self.resnet if dataset == "refcoco" else self.vgg
        extract(settings)
        return settings.cache


def _run_gpu_tests(inputs):
    if inputs.is_cpu:
        return []
    tests = Path(__file__).parents[1] / "tests" / "test_gpu.py"
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", "-s", "--tb=short", tests], stdout=sys.stderr)
    return [{"name": "tests/test_gpu.py", "passed": result.returncode == 0}]


def _bench_tuned(inputs):
    rows = [extraction.bench_tuned("extract-vs-tuned", inputs.resnet, inputs.rounds)]
    if inputs.images > _SMALL_JOB_IMAGES:
        small_job = dataclasses.replace(inputs.limited(_SMALL_JOB_IMAGES), cache=f"{inputs.folder}/small-job")
        rows.append(extraction.bench_tuned("extract-12-vs-tuned", small_job))
    return rows


def _detect(inputs):
    detectors = [("detect", "mask-rcnn-r50-fpn"), ("detect-c4", "faster-rcnn_r50-caffe-c4_1x_coco")]
    settings, rounds = inputs.limited(inputs.choose(cpu=_MIN_DETECT_IMAGES, gpu=100)), inputs.choose(cpu=1, gpu=2)
    return [
        extraction.bench_detect(name, detector, settings, inputs.folder, rounds)
        for name, detector in detectors[: 1 if inputs.quick else 2]
    ]


def _backbone(inputs):
    dinov2 = backbone.write_seeded_dinov2(inputs.folder / "dinov2") if inputs.quick else backbone.DINOV2
    siglip = backbone.write_seeded_siglip(inputs.folder / "siglip") if inputs.quick else backbone.SIGLIP
    jobs = [
        ("extract-backbone", inputs.choose(cpu=inputs.images * 3, gpu=inputs.images), dinov2, "map"),
        ("extract-backbone-crops", inputs.choose(cpu=inputs.images // 4, gpu=inputs.images), siglip, "crop"),
    ]
    data = inputs.resnet.data
    return [backbone.bench_backbone(name, data, inputs.folder, *job, inputs.rounds) for name, *job in jobs]


def _mattnet(inputs):
    cache = inputs.cache("refcoco")
    rows = referring.bench_mattnet_vs_cached(
        cache, "refcoco", steps=inputs.choose(cpu=3 if inputs.quick else 10, gpu=100)
    )
    rows += referring.bench_mattnet_host(cache, "refcoco")
    rows += [] if inputs.is_cpu else referring.bench_mattnet_compile(cache, "refcoco", steps=100)
    return rows if inputs.quick else [*rows, *referring.bench_mattnet(cache, "refcoco")]


def _bench_commands(inputs):
    image_count, steps = inputs.choose(cpu=(_SMALL_JOB_IMAGES, 6), gpu=(inputs.generated_images, 3000))
    return bench_whole_commands(
        inputs.generated, image_count, inputs.seeded_weights, inputs.folder, inputs.device, steps
    )


def _plus(inputs):
    data = next((place for place in (_SAMPLES / "refcoco-text", Path("data/refcoco")) if place.is_dir()), None)
    return referring.bench_plus(str(data)) if data else []


def _read(inputs):
    cache = inputs.cache("refcoco")
    return [*reading.bench_reading(cache, inputs.folder), *reading.bench_columns(cache, inputs.folder)]


def _sizes(inputs):
    rows = sizes.bench_sizes(inputs.resnet, inputs.folder)
    click.echo(format_table([list(rows[0]), *([str(value) for value in row.values()] for row in rows)]) + "\n")
    return []


GROUPS = {
    "tests": _run_gpu_tests,
    "check": lambda inputs: extraction.check_against_cpu(
        inputs.resnet, inputs.folder, images=2 if inputs.is_cpu else 4
    ),
    "tuned": _bench_tuned,
    "ceiling": lambda inputs: [
        host_ceiling.bench_host_ceiling(inputs.limited(max(inputs.images, 2000)), inputs.rounds)
    ],
    "extract": lambda inputs: [
        extraction.bench_extract("extract-resnet", inputs.resnet),
        extraction.bench_extract("extract-vgg", inputs.vgg),
    ],
    "jobs": lambda inputs: jobs.bench_jobs(inputs.resnet, inputs.folder),
    "detect": _detect,
    "backbone": _backbone,
    "read": _read,
    "sizes": _sizes,
    "mattnet": _mattnet,
    "plus": _plus,
    "sta": lambda inputs: relations.bench_sta(
        inputs.cache("vg"), "vg", inputs.choose(cpu=5 if inputs.quick else 20, gpu=200)
    ),
    "commands": _bench_commands,
    "scoring": lambda inputs: scoring.bench_predcls(),
    "exchange": lambda inputs: exchange.bench_exchange(inputs.folder),
    "search": lambda inputs: [search.bench_search(inputs.folder)],
}
