import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from roicache.extract.backbones import cpu, cudnn
from roicache.extract.backbones.convolution import Convolution

widths = st.sampled_from([24, 64, 128])
INSTRUCTIONS = ("DEFAULT", "AVX2", "AVX512")  # oneDNN; Winograd and sparse; Winograd and oneDNN


def convolution(inputs, outputs, size, stride=1, relu=True, dtype=torch.float32):
    layer = torch.nn.Conv2d(inputs, outputs, size, stride, size // 2, dtype=dtype).requires_grad_(False)
    geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    weight = layer.weight.detach().contiguous(memory_format=torch.channels_last)
    return Convolution(weight=weight, bias=layer.bias.detach(), relu=relu, **geometry)


def expected_of(conv, x, residual):
    result = functional.conv2d(x.float(), conv.weight.float(), conv.bias.float(), conv.stride, conv.padding)
    result = result if residual is None else result + residual
    return result.relu() if conv.relu else result


@pytest.fixture(autouse=True)
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@given(
    shape=st.tuples(st.integers(0, 3), widths, st.integers(1, 16), st.integers(1, 23)),
    outputs=widths,
    size=st.sampled_from([1, 3]),
    stride=st.sampled_from([1, 2]),
    relu=st.booleans(),
    adds=st.booleans(),
    threads=st.integers(1, 3),
)
@example(shape=(2, 64, 50, 71), outputs=128, size=3, stride=1, relu=True, adds=False, threads=1)  # several blocks
@example(shape=(5, 128, 7, 7), outputs=64, size=3, stride=1, relu=False, adds=True, threads=3)
@example(shape=(2, 64, 9, 12), outputs=64, size=3, stride=2, relu=True, adds=True, threads=2)
def test_every_route_is_a_convolution(shape, outputs, size, stride, relu, adds, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    conv, x = convolution(shape[1], outputs, size, stride, relu), torch.randn(shape) * (torch.rand(shape) < 0.5)
    residual = torch.randn_like(conv(x)) if adds else None
    for route in (conv, *(cpu.fastest_convolution(conv, instructions) for instructions in INSTRUCTIONS)):
        found = route(x, residual.clone() if adds else None)
        torch.testing.assert_close(found, expected_of(conv, x, residual), atol=3e-4, rtol=0)


@pytest.mark.parametrize("stride", [1, 2], ids=["winograd", "sparse"])
def test_compiled_routes_keep_nan_and_refuse_other_widths(stride):
    x, route = torch.ones(1, 64, 5, 5), cpu.fastest_convolution(convolution(64, 64, 3, stride), "AVX2")
    x[0, 3, 2, 2] = torch.nan
    assert route(x, None)[0, :, 2 // stride, 2 // stride].isnan().all()
    with pytest.raises(RuntimeError, match="64 channels"):
        route(torch.ones(1, 128, 5, 5), None)


@pytest.mark.parametrize("adds", [False, True])
def test_the_bf16_route_is_a_convolution(onednn_bf16, adds):
    torch.manual_seed(0)
    conv, x = convolution(64, 32, 3, dtype=torch.bfloat16), torch.randn(2, 64, 9, 11).bfloat16()
    residual = torch.randn(2, 32, 9, 11).bfloat16() if adds else None
    found = cpu.fastest_convolution(conv)(x, residual.clone() if adds else None)
    assert found.dtype == torch.bfloat16 and onednn_bf16.call_count == 1
    torch.testing.assert_close(found.float(), expected_of(conv, x, residual), atol=0.01, rtol=0.01)


def test_numba_is_not_loaded_where_no_layer_uses_it():
    program = """
import sys, torch
from roicache.extract.backbones import cpu, cudnn
from roicache.extract.backbones.convolution import Convolution
weight, geometry = torch.ones(64, 64, 3, 3), dict(stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1)
conv = Convolution(weight=weight, bias=torch.ones(64), relu=True, **geometry)
cpu.fastest_convolution(conv, "AVX2")
cpu.fastest_convolution(conv, "DEFAULT")(torch.ones(1, 64, 4, 4), None)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("kernel", "is_used"), [("good", True), ("wrong", False), ("slow", False), ("absent", False), ("too large", False)]
)
def test_cudnns_fused_kernel_is_kept_only_where_it_is_right_and_quick(kernel, is_used, monkeypatch):
    def fused(x, weight, residual, alpha, bias, *geometry):
        if kernel == "absent":
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return (functional.conv2d(x, weight, bias, *geometry) + alpha * residual).relu() + (kernel == "wrong")

    with_shortcut = Mock(wraps=fused)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", with_shortcut)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, weight, *rest: with_shortcut(x, weight, 0, 0, *rest))
    monkeypatch.setattr(cudnn, "_TRIAL_VALUES", 100)
    conv, x = convolution(8, 8, 3), torch.randn(1, 8, 6, 6) * (2e37 if kernel == "too large" else 1)
    for residual in (None, torch.randn(1, 8, 6, 6)):
        monkeypatch.setattr(cudnn, "_seconds", Mock(side_effect=[2 if kernel == "slow" else 1, 1]))
        route = cudnn.fastest_convolution(conv)
        for _ in range(2):
            with_shortcut.reset_mock()
            torch.testing.assert_close(route(x, residual), expected_of(conv, x, residual))
        assert with_shortcut.called == is_used
