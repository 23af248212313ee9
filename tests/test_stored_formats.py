"""What an earlier format's own code stored still opens, whole. That code comes from the git history."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import REPOSITORY, ROICACHE, flags, run_extract, set_features, snapshot

from roicache.cache_schema import Cache, gc, verify
from roicache.cache_schema.detections import detections_of
from roicache.extract.extraction import add_taps
from roicache.extract.settings import ExtractSettings

# Each format's commit, how it is asked for that format, and the rounding and codec that it then writes.
RELEASES = {
    1: ("5cca47906937a00e663873231e35c80d595a5c7a", [], {"mantissa_bits": 4}, "zstd"),
    2: ("f24c817ddd64f6bdc0b9fedc07b81c9e307bda60", ["--detect"], {"mantissa_bits": 3}, "blosc"),
    3: ("318c188a1ae77fb159d453cfc40b0c6dc5d23585", ["--compact"], {"compact": True}, "zstd"),
}


@pytest.fixture
def release(version, tmp_path):
    """Runs that commit's command line."""
    archive = ["git", "-C", REPOSITORY, "archive", "--prefix=roicache/", RELEASES[version][0]]
    packed = subprocess.run(archive, capture_output=True)
    if packed.returncode:
        pytest.skip("the git history is not here")
    subprocess.run(["tar", "x"], input=packed.stdout, cwd=tmp_path, check=True)
    (tmp_path / "roicache/__init__.py").touch()  # so that it hides the installed package

    def run(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return subprocess.run([*ROICACHE, *arguments], env=environment, check=True, stdout=subprocess.PIPE).stdout

    return run


@pytest.mark.parametrize("version", RELEASES)
def test_a_released_cache_and_run(version, release, scenes, tiny, cli):
    _, options, rounding, codec = RELEASES[version]
    release("extract", *flags(**tiny, data=scenes, cache="old", precision="fp32", limit=20, part_images=7), *options)
    root = Path("old/zarr.json").read_bytes()
    assert json.loads(root)["attributes"]["roicache"]["format"] == version

    def scores():
        return [json.loads(line)["score"] for line in Path("run/predictions.jsonl").read_text().splitlines()]

    if version != 2:  # all three write runs of one format: its first writer and its last will do
        release("train-mattnet", *flags(cache="old", run="run", steps=5, width=16, precision="fp32"))
        theirs = scores()
        assert cli("eval-refcoco", "--run", "run", "--precision", "fp32").code == 0
        np.testing.assert_allclose(scores(), theirs, atol=0.02)  # the first scores in bf16 where it can

    old = Cache("old")
    regions, digest = old.annotations("refcoco").objects.region, old.sets["refcoco"].digest
    values, before = old.read("c4", regions), snapshot("old")
    if "--detect" in options:
        found = detections_of(old, old.annotations("refcoco"))
        assert found.detected_on.all() and found.origin == tiny["detector"]
    assert add_taps(ExtractSettings(cache="old", taps="roi512")).computed_regions == len(old)
    assert snapshot("old").items() > before.items()
    assert run_extract(scenes, "old", tiny, limit=20).computed_images == 0
    assert Cache("old").sets["refcoco"].digest == digest
    assert run_extract(scenes, "old", tiny).computed_images == 20
    gc("old")
    assert Path("old/zarr.json").read_bytes() == root and not verify("old").damaged
    np.testing.assert_array_equal(Cache("old").read("c4", regions), values)
    run_extract(scenes, "new", tiny, taps="c4,roi512", **rounding)
    assert {recipe.codec for recipe in Cache("old").recipes.values()} == {codec}
    for tap in ("c4", "roi512"):
        ours, theirs = (set_features(cache, tap=tap) for cache in ("old", "new"))
        assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)
