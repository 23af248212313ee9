"""Helpers that several test modules share."""

import contextlib
import functools
import hashlib
import http.server
import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from roicache.cache_schema import AnnotationSet, Cache, Images, Objects, Recipe, write_features
from roicache.extract.extraction import extract
from roicache.extract.settings import ExtractSettings

REPOSITORY = Path(__file__).parent.parent
SAMPLES = REPOSITORY.parent / "shared" / "data"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the real samples are not here")
ROICACHE = [sys.executable, "-m", "roicache.pipelines"]


def run_extract(data, cache, detector, dataset="refcoco", **settings):
    settings = {"precision": "fp32", **detector, **settings}
    return extract(ExtractSettings(dataset=dataset, data=str(data), cache=str(cache), **settings))


def flags(**settings):
    return [text for name, value in settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def start(*arguments, **options):
    """The command line as a real process, in a process group of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*ROICACHE, *map(str, arguments)], start_new_session=True, **pipes, **options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def snapshot(folder):
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).rglob("*") if path.is_file()}


def committed_parts(cache):
    return {path.parent.name for path in Path(cache).glob("parts/*/zarr.json")}


def set_features(cache, name="refcoco", tap="c4"):
    cache = Cache(cache)
    return cache.read(tap, cache.annotations(name).objects.region).astype(np.float32)


def features_of(cache, image_id):
    cache = Cache(cache)
    return cache.read("c4", cache.annotations("refcoco").objects_of(image_id).region)


def assert_same_features(cache, other, name="refcoco"):
    """Equal up to one step of the stored rounding, with no region stored twice."""
    assert len(Cache(cache)) == len(Cache(other))
    recipe = Cache(other).recipe
    for tap in recipe.region_taps:
        ours, theirs = set_features(cache, name, tap), set_features(other, name, tap)
        np.testing.assert_allclose(ours, theirs, rtol=2.0 ** -(recipe.mantissa_bits or 4), atol=1e-3)


@contextlib.contextmanager
def edited_json(path):
    content = json.loads(Path(path).read_text())
    yield content
    Path(path).write_text(json.dumps(content))


def random_cache(location, images=3, boxes=4, shape=(2, 2, 8), seed=0, name="mine", **recipe):
    """A cache written through the public writer, and the values that went in, in the order of its objects."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(images * boxes, *shape)).astype(np.float32)
    corner = np.arange(images * boxes)[:, None] % boxes
    annotations = AnnotationSet(
        name=name,
        images=Images(id=[f"{name}{image}" for image in range(images)], size=[(100, 100)] * images),
        objects=Objects(
            image=np.arange(images).repeat(boxes), box=corner + np.array([0, 0, 9, 9]), id=range(len(values))
        ),
    )
    recipe = Recipe(taps={"grid": shape}, **recipe)
    return write_features(location, annotations, lambda path, objects: {"grid": values[objects.id]}, recipe), values


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve(folder, handler=QuietHandler):
    """An HTTP server on loopback. Yields its address."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
