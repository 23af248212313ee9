"""The commands behind `make extract`, `make train-sta` and `make eval-refcoco`, each as a process of its own."""

import contextlib
import shutil
import statistics
import subprocess

from roicache.extract.backbones.rcnn.catalog import DEFAULT_RESNET, DEFAULT_VGG

from .timing import ROICACHE, run


@contextlib.contextmanager
def _sample_gpu_utilization(device):
    """Yields a list that, after the block, holds the percentage of each 200 ms in which a kernel ran."""
    samples = []
    if device.type != "cuda":
        yield samples
        return
    import torch

    gpu = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["nvidia-smi", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
            samples += [int(line) for line in sampler.communicate()[0].split() if line.isdigit()]


def bench_whole_commands(data, image_count, weights, directory, device, steps):
    """`weights` is by detector. Times include start-up; `train-*` includes its evaluation."""
    rows, cache = [], directory / "whole-cache"

    def time_command(name, command, count, unit, **flags):
        with _sample_gpu_utilization(device) as samples:
            seconds, _ = run(*ROICACHE, command, cache=cache, **flags)
        utilization = {"gpu_utilization": round(statistics.mean(samples))} if samples else {}
        rows.append(
            {"name": name, "ours": round(count / seconds, 3), "unit": unit, "seconds": round(seconds, 1), **utilization}
        )

    def extract(dataset, detector):
        shutil.rmtree(cache, ignore_errors=True)
        flags = {"dataset": dataset, "data": data, "limit": image_count, "weights": weights[detector]}
        time_command(f"command-extract-{dataset}", "extract", image_count, "images/s", **flags)

    extract("vg", DEFAULT_VGG)
    sta = {"run": directory / "sta", "steps": steps, "pretrain_steps": max(steps // 6, 1)}
    time_command("command-train-sta", "train-sta", 60, "jobs/min", **sta)
    extract("refcoco", DEFAULT_RESNET)
    time_command("command-train-mattnet", "train-mattnet", 60, "jobs/min", run=directory / "mattnet", steps=steps)
    time_command("command-eval-refcoco", "eval-refcoco", 60, "jobs/min", run=directory / "mattnet")
    shutil.rmtree(cache)
    return rows
