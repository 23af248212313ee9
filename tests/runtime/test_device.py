"""Choosing a device on machines that we only pretend to have."""

import warnings

import pytest
import torch

from roicache.runtime import device, threads
from roicache.runtime.device import choose_device, computing_on
from roicache.runtime.errors import RoicacheError


@pytest.fixture
def machine(monkeypatch):
    """Four GPUs that work."""
    monkeypatch.setattr(device, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {
        "is_available": True,
        "device_count": 4,
        "get_device_capability": (9, 0),
        "get_device_name": "Tesla V100",
        "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
        "current_device": 0,
    }
    for name in answers:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    return answers


def test_a_gpu_that_is_too_old_for_the_wheel_stops_the_command(machine, cli, scene_cache):
    machine["get_device_capability"] = (7, 0)
    result = cli("train-mattnet", "--cache", scene_cache)
    assert result.code == 1
    assert all(text in result.err for text in ("V100 is sm_70", "whl/cu126", "--device cpu"))
    assert choose_device("cpu").type == "cpu"


def test_an_old_driver_is_named(machine, monkeypatch):
    message = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020). Please update."
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(message, stacklevel=1))
    with pytest.raises(RoicacheError, match=r"too old \(found version 12020\).*whl/cu126"):
        choose_device()


def test_a_build_without_cuda_is_named(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(RoicacheError, match="built without CUDA"):
        choose_device()


def test_hidden_gpus_mean_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device().type == "cpu"
    for name, message in (("cuda", "no GPU"), ("gpu", "takes auto"), ("xla", "no xla device")):
        with pytest.raises(RoicacheError, match=message):
            choose_device(name)


def test_a_rank_touches_only_its_own_gpu_and_fp32_is_exact_meanwhile(machine, monkeypatch):
    touched = []
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "set_device", lambda chosen: touched.append(torch.device(chosen).index))
    before = torch.backends.cudnn.conv.fp32_precision
    with computing_on(choose_device()):
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert touched == [2] and torch.backends.cudnn.conv.fp32_precision == before != "ieee"
    monkeypatch.setenv("LOCAL_RANK", "4")
    with pytest.raises(RoicacheError, match="no GPU 4"):
        choose_device()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_threads_keep_to_a_containers_quota(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))
    before = torch.get_num_threads()
    with computing_on(torch.device("cpu")):
        assert (threads.usable_cores(), torch.get_num_threads()) == (cores, min(cores, before))
    assert torch.get_num_threads() == before
