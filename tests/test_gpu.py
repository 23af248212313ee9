"""The GPU against the CPU. The suite's own process never sees the GPU, so the jobs run in one that does."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gpu_jobs
import numpy as np
import pytest
import torch
from hub_models import tiny_detr, tiny_dinov2, tiny_siglip
from stand_ins import write_bert
from support import REPOSITORY, assert_same_features, flags, free_port, set_features

from roicache import Cache, Run

GPUS = os.environ.get("ROICACHE_TEST_GPUS", "0")  # CUDA_VISIBLE_DEVICES, as it was before hidden_gpu.py hid it
pytestmark = pytest.mark.skipif(GPUS in ("", "-1") or not shutil.which("nvidia-smi"), reason="needs a GPU")
TEXT_ENCODER = "tiny/bert"
MATTNET = ["train-mattnet", *flags(steps=10, width=16, batch_images=5, text_encoder="none")]
STA = ["train-sta", *flags(steps=10, pretrain_steps=4, hidden=16, batch_size=12, text_encoder="none")]
TRAININGS = {
    "mattnet": MATTNET,
    "mattnet-plus": [*MATTNET, "--preset", "plus", "--text-encoder", TEXT_ENCODER],
    "mattnet-best": [*MATTNET, "--preset", "best", "--taps", "c3,c4", "--text-encoder", TEXT_ENCODER],
    "sta": STA,
    "sta-on-maps": [*STA, "--oa-on", "map"],
    "sta-best": [*STA, "--preset", "best", "--taps", "roi512", "--text-encoder", TEXT_ENCODER],
}


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """With a seeded text encoder: GPU hosts often have no network."""
    repository = tmp_path_factory.mktemp("hub") / f"models--{TEXT_ENCODER.replace('/', '--')}"
    write_bert(repository / "snapshots" / "seeded")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("seeded")
    with mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent)):
        yield str(repository.parent)


@pytest.fixture(scope="module")
def gpu_process(hub_cache):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=GPUS, HF_HUB_CACHE=hub_cache):
            pool.submit(os.getpid).result()
        yield pool


@pytest.fixture
def on_gpu(gpu_process):
    """Runs a command with the default `--device auto`. Returns its stdout and its number of graph replays."""

    def run(*arguments, **options):
        job = gpu_process.submit(gpu_jobs.run_command, Path.cwd(), list(map(str, arguments)), **options)
        out, err, replay_count = job.result()
        assert " on cuda:0" in err, err
        return SimpleNamespace(out=out, replay_count=replay_count)

    return run


def run_python_on_gpu(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": GPUS}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " on cuda:0" in result.stderr, result.stderr
    return result.stdout


def report_error(name, value):
    """`pytest -s` shows the measurements behind the tolerances."""
    print(f"\nmeasured {name}: {value:.3g}")
    return value


def annotated_hits(rows):
    hits = [row["hits"] for row in rows if row["setting"] == "annotated"]
    assert hits
    return hits


def test_fp32_features_and_detections_are_the_cpus(on_gpu, scenes, scene_cache, tiny):
    settings = {"dataset": "refcoco,vg", "taps": "c3,c4,roi512,map", "precision": "fp32"}
    on_gpu("extract", "--detect", *flags(**tiny, **settings, data=scenes, cache="gpu"))
    for tap in ("c3", "c4", "roi512"):
        actual, expected = set_features("gpu", tap=tap), set_features(scene_cache, tap=tap)
        np.testing.assert_allclose(actual, expected, 0.13, 1e-3)  # one step of the stored rounding
        assert report_error(f"fraction of {tap} rounded differently", (actual != expected).mean()) < 0.01
    ours, theirs = (Cache(cache).annotations("refcoco.detections").objects for cache in ("gpu", scene_cache))
    is_same = (np.abs(ours.box[:, None] - theirs.box).max(axis=2) < 0.1) & (ours.image[:, None] == theirs.image)
    assert report_error("fraction of detections missed", 1 - is_same.any(axis=0).mean()) < 0.05  # near-ties in NMS


def test_default_features_are_16_bit_and_agree_with_the_cpus_fp32(on_gpu, cli, scenes, tiny):
    backbones = [f"--backbone=dino={tiny_dinov2()}", f"--backbone=siglip={tiny_siglip()}"]
    command = ["extract", *backbones, *flags(**tiny, data=scenes, taps="c4,dino,siglip")]
    on_gpu(*command, "--cache", "gpu")
    assert cli(*command, "--cache", "cpu", "--precision", "fp32").code == 0
    assert Cache("gpu").recipes["c4"].precision == "fp16"
    for tap in ("c4", "dino", "siglip"):
        both = (torch.tensor(set_features(cache, tap=tap)).flatten(1) for cache in ("gpu", "cpu"))
        assert report_error(f"worst cosine distance of {tap}", 1 - torch.cosine_similarity(*both).min().item()) < 0.005


def test_two_workers_share_one_gpu(on_gpu, scenes, tiny):
    command = ["extract", *flags(**tiny, data=scenes, precision="fp32", part_images=10)]
    on_gpu(*command, "--cache", "one")
    on_gpu(*command, "--cache", "two", "--workers", 2)
    assert_same_features("two", "one")


@pytest.mark.parametrize("model", TRAININGS)
def test_a_run_of_the_gpu_scores_the_same_on_the_cpu(on_gpu, cli, scene_cache, model):
    on_gpu(*TRAININGS[model], "--compile", "--cache", scene_cache, "--run", "run")
    command = ["eval-sta" if model.startswith("sta") else "eval-refcoco", "--json", *flags(run="run", precision="fp32")]
    there, here = json.loads(on_gpu(*command).out), json.loads(cli(*command).out)
    assert (
        report_error("difference in hits", np.abs(np.subtract(annotated_hits(there), annotated_hits(here))).max()) <= 2
    )


@pytest.mark.parametrize("training", [*TRAININGS.values(), [*STA, "--weak"]], ids=[*TRAININGS, "sta-weak"])
def test_cuda_graphs_give_the_losses_of_eager_steps(on_gpu, scene_cache, training):
    """On the same padded batches, so that dropout draws the same masks."""
    command = [*training, "--compile", *flags(cache=scene_cache, precision="fp32")]
    assert on_gpu(*command, "--run", "graphs").replay_count >= 6
    assert on_gpu(*command, "--run", "eager", captures=False).replay_count == 0
    actual, expected = (
        [entry.get("loss", 1) for entry in Run(run).read_json("history.json")] for run in ("graphs", "eager")
    )
    assert report_error("relative error of the losses", np.abs(np.divide(actual, expected) - 1).max()) < 0.01


def test_a_compiled_custom_model_gives_the_losses_of_eager_steps(gpu_process, scene_cache, tmp_path):
    (expected, _), (actual, has_graph) = (
        gpu_process.submit(gpu_jobs.fit_custom_model, scene_cache, tmp_path / str(compiles), compiles).result()
        for compiles in (False, True)
    )
    assert has_graph and actual[-1] < actual[0]
    assert report_error("relative error of the losses", np.abs(np.divide(actual, expected) - 1).max()) < 0.01


def test_torchrun_with_a_process_for_each_gpu(scene_cache):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=gpu", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={free_port()}", "--module", "--", "roicache.pipelines"]
    printed = run_python_on_gpu(*launch, *MATTNET, "--json", *flags(cache=scene_cache, run="run"))
    assert json.loads(printed) == json.loads(Path("run/metrics.json").read_text())


def test_a_model_of_ones_own_learns(scene_cache):
    run_python_on_gpu(REPOSITORY / "examples/grounding.py", scene_cache, "run")
    assert Run("run").validation_score() > 50


def test_answers_about_a_photo_are_the_cpus(on_gpu, cli, scenes, mattnet_run, sta_run):
    photo, boxes = scenes / "images/1.jpg", ["--box=10,60,80,130,star", "--box=170,60,240,130,circle"]
    for question, field in (
        (["ground", photo, "the left star", "--run", mattnet_run, *boxes], "candidates"),
        (["ground", photo, "a red star", *flags(backbone=tiny_siglip(), detections=tiny_detr())], "candidates"),
        (["relate", photo, "--run", sta_run, *boxes], "triplets"),
    ):
        command = [*question, "--json", *flags(precision="fp32", out="answer.png")]
        actual, expected = ([row["score"] for row in json.loads(run(*command).out)[field]] for run in (on_gpu, cli))
        assert report_error("error of the scores", np.abs(np.subtract(actual, expected)).max()) < 0.03
