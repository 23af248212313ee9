"""Choosing the device and its precision."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from .errors import InputError, RoicacheError
from .terminal import say
from .threads import usable_cores

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DRIVER_DEVICES = "nvidia[0-9]*"
_WHEEL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{}"


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is this process's GPU, or the CPU of a machine that has none. A GPU that cannot be used is an error."""
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError:
        raise InputError(f"--device takes auto, cpu, cuda or cuda:N, not {name!r}.") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        if not getattr(getattr(torch, device.type, None), "is_available", bool)():
            raise InputError(f"This machine has no {device.type} device. Use --device auto.")
        return torch.device(device.type, device.index or 0)
    if name == "auto" and not _has_nvidia_gpu():
        return torch.device("cpu")
    # Under torchrun, so that no rank ever makes a context on another's GPU.
    return _usable_gpu(int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index)


def _has_nvidia_gpu() -> bool:
    """Asks the driver's files too: PyTorch answers no for a GPU that it cannot use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    return any(Path("/dev").glob(_DRIVER_DEVICES)) or torch.cuda.device_count() > 0


def _usable_gpu(index: int) -> torch.device:
    def unusable(cause: str, wheel: str = "cu126") -> RoicacheError:
        return RoicacheError(
            f"PyTorch {torch.__version__} cannot use this machine's GPU: {cause}. "
            f"Install another build (`{_WHEEL.format(wheel)}`), or go on without the GPU with --device cpu."
        )

    if not _has_nvidia_gpu():
        raise InputError("This machine shows no GPU. Use --device auto or --device cpu.")
    if torch.version.cuda is None and torch.version.hip is None:
        raise unusable("it was built without CUDA")
    with warnings.catch_warnings(record=True, action="always") as raised:  # PyTorch gives the cause only as a warning
        if not torch.cuda.is_available():
            raise unusable(str(raised[0].message).partition(". ")[0] if raised else "CUDA does not start")
        if index >= (count := torch.cuda.device_count()):
            raise InputError(f"There is no GPU {index}: this machine shows {count}. Start one process for each GPU.")
        major, minor = torch.cuda.get_device_capability(index)
    built = [int("".join(filter(str.isdigit, name))) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    if built and 10 * major + minor < min(built):
        raise unusable(f"{torch.cuda.get_device_name(index)} is sm_{major}{minor}, older than its sm_{min(built)}")
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"the CPU ({usable_cores()} cores)" if usable_cores() > 1 else "the CPU (1 core)"
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def announce(work: str, device: torch.device, precision: str) -> None:
    """Such as: Training on cuda:0 (NVIDIA H100) in bf16."""
    say(f"{work} on {device_name(device)} in {precision}.")


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        limit = Path("/sys/fs/cgroup/memory.max")  # a container's
        quota = limit.read_text().strip() if limit.exists() else ""
        available: int = psutil.virtual_memory().available
        return min(available, int(quota) - psutil.Process().memory_info().rss) if quota.isdigit() else available
    free: int = torch.get_device_module(device).mem_get_info(device)[0]
    if device.type == "cuda":
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free


def has_fast_bf16(device: torch.device) -> bool:
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN also offers bf16 on plain AVX-512, where it is emulated and slower than fp32.
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def fastest_precision(device: torch.device) -> str:
    """For a backbone. A GPU runs fp16 as fast as bf16, with three more bits."""
    return "fp16" if device.type == "cuda" else mixed_precision(device, "auto")


def mixed_precision(device: torch.device, precision: str) -> str:
    """What `--precision` means for a light model: fp32 or bf16."""
    return precision if precision != "auto" else "bf16" if has_fast_bf16(device) else "fp32"


def autocast(device: torch.device, precision: str = "auto") -> contextlib.AbstractContextManager[object]:
    if mixed_precision(device, precision) == "fp32":
        return contextlib.nullcontext()
    # No weight cache: a step may update the same weights several times.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextlib.contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Around a whole job. Threads keep to the cores' quota; a GPU is the current one, and its fp32 is not TF32."""
    with contextlib.ExitStack() as undo:
        if (threads := torch.get_num_threads()) > usable_cores():
            undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(usable_cores())
        if device.type == "cuda":
            cudnn = torch.backends.cudnn
            for switch in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):  # type: ignore[attr-defined]
                undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"  # type: ignore[union-attr]
            # Under torchrun, going back would make a context on the first GPU, which is another rank's.
            if "LOCAL_RANK" not in os.environ and torch.cuda.current_device() != device.index:
                undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            torch.cuda.set_device(device)
        yield
