"""Registers the simulated device with PyTorch, as a Python backend for PrivateUse1."""

import contextlib
import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from . import kernels, streams
from .ledger import free_and_total_memory, memory_in_use

_LIBRARIES: list[torch.library.Library] = []  # registrations last as long as these
# PyTorch builds these from other operators, alike for every device.
_COMPOSED = set(
    "_to_copy _copy_from _copy_from_and_resize _pack_padded_sequence _unsafe_view unsafe_split unsafe_split_with_sizes "
    "lift lift_fresh_copy is_pinned _pin_memory is_same_size _has_same_storage_numel _new_zeros_with_same_feature_meta "
    "_efficientzerotensor".split()
)
_METADATA_ONLY = {"set_", "is_set_to"}
# CUDA's autocast policy for the operators in common use.
_IN_16_BITS = (
    "linear matmul mm bmm addmm baddbmm mv einsum conv1d conv2d conv_transpose2d.input scaled_dot_product_attention"
)
_IN_32_BITS = (
    "softmax.int log_softmax.int layer_norm group_norm sum sum.dim_IntList cumsum exp log log1p softplus logsumexp "
    "pow.Tensor_Scalar rsqrt reciprocal linalg_vector_norm cosine_similarity cross_entropy_loss nll_loss mse_loss "
    "binary_cross_entropy_with_logits"
)


class _Module(_DummyBackendModule):
    """`torch.sim`. Random numbers are the CPU's, so that a seeded job draws the same ones on both."""

    Stream, Event = streams.Stream, streams.Event
    current_stream, stream = staticmethod(streams.get_current_stream), staticmethod(streams.use_stream)

    def synchronize(self, device: object = None) -> None:
        streams.synchronize_device()

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        return free_and_total_memory()

    def memory_allocated(self, device: object = None) -> int:
        return memory_in_use()

    def empty_cache(self) -> None:
        pass

    def device(self, device: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        torch.set_rng_state(state)


def register(name: str) -> None:
    _setup_privateuseone_for_python_backend(name, _Module())
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _LIBRARIES.extend([others, aten])
    Tensor.record_stream = lambda tensor, stream: None  # freed memory is never reused here, and the suite has no GPU
    others.fallback(kernels.run, "PrivateUse1")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, overload = qualified.partition("::")
        if namespace != "aten" or overload.partition(".")[0] in _COMPOSED:
            continue
        if has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if overload == "copy_":
            aten.impl(overload, kernels.copy, "PrivateUse1")
        elif _changes_no_values(overload):
            if has_kernel(qualified, "CPU"):
                aten.impl(
                    overload, functools.partial(_operator(overload).redispatch, kernels.CPU_KERNEL), "PrivateUse1"
                )
        else:  # whole, and not as PyTorch would compose it, so that it counts once
            aten.impl(overload, functools.partial(_run, overload), "PrivateUse1")
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for overloads, dtype in ((_IN_16_BITS, None), (_IN_32_BITS, torch.float32)):
        for overload in overloads.split():
            aten.impl(overload, functools.partial(_autocast, name, overload, dtype), "AutocastPrivateUse1")


@functools.cache
def _operator(overload: str) -> torch._ops.OpOverload:
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def _run(overload: str, /, *args: object, **kwargs: object) -> object:
    return kernels.run(_operator(overload), *args, **kwargs)


def _changes_no_values(overload: str) -> bool:
    operator = _operator(overload)
    reshapes = torch.Tag.inplace_view in operator.tags and not overload.startswith("resize")
    return operator.is_view or reshapes or operator._opname in _METADATA_ONLY


def _autocast(device: str, overload: str, dtype: torch.dtype | None, /, *args: object, **kwargs: object) -> object:
    def cast(tensor: Tensor) -> Tensor:
        eligible = not tensor.is_cpu and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(device)) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return _operator(overload)(*args, **kwargs)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias=None, hidden_bias=None) -> tuple[Tensor, ...]:
    """PyTorch asks an accelerator for fused cells, which the CPU lacks."""
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, input_bias=None, hidden_bias=None) -> tuple[Tensor, ...]:
    given, kept = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    candidate = (given[2] + reset * kept[2]).tanh()
    return candidate + update * (state - candidate), inputs
