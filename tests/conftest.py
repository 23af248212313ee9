import shutil
from types import SimpleNamespace

import hidden_gpu  # noqa: F401
import huggingface_hub.constants
import pytest
import simulated  # noqa: F401 (registers its device, which must happen before the first backward pass)
from hypothesis import settings
from support import run_extract

from benchmarks.seeded import write_tiny_detector
from roicache.extract.datasets.scenes import SHAPES, generate_scenes
from roicache.pipelines.cli import main
from roicache.pipelines.referring.train import train_mattnet
from roicache.pipelines.relations.train import train_sta
from roicache.pipelines.settings import MAttNetSettings, STASettings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """Default folders such as runs/ land in the test's own, and nothing asks a cloud's metadata address."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(autouse=True, scope="session")
def _own_home_cache(tmp_path_factory):
    """The user's keeps only the hub's models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_detector(tmp_path_factory.mktemp("detector"), SHAPES)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    generate_scenes(folder := tmp_path_factory.mktemp("scenes"), 40)
    return folder


@pytest.fixture
def data(scenes, tmp_path):
    """A copy of the scenes that a test may change."""
    return shutil.copytree(scenes, tmp_path / "data")


@pytest.fixture(scope="session")
def scene_cache(scenes, tiny, tmp_path_factory):
    """Every tap of both datasets, with detections."""
    cache = tmp_path_factory.mktemp("caches") / "scenes"
    run_extract(scenes, cache, tiny, "refcoco,vg", taps="c3,c4,roi512,map", detect=True)
    return str(cache)


@pytest.fixture(scope="session")
def mattnet_run(scene_cache, tmp_path_factory):
    run = str(tmp_path_factory.mktemp("mattnet"))
    train_mattnet(MAttNetSettings(cache=scene_cache, run=run, steps=30, width=32, batch_images=6))
    return run


@pytest.fixture(scope="session")
def sta_run(scene_cache, tmp_path_factory):
    run = str(tmp_path_factory.mktemp("sta"))
    train_sta(STASettings(cache=scene_cache, run=run, steps=12, pretrain_steps=4, hidden=32, batch_size=16))
    return run


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. A traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
