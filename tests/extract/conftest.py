from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch


@pytest.fixture(params=["native", "emulated"])
def onednn_bf16(request, monkeypatch):
    """Makes bf16 take oneDNN's route on any CPU, and returns a record of the weights that were packed for it.

    Emulated, oneDNN gets the same values as float32 and its result is rounded, which is what bf16 hardware does.
    """
    ops = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    pack = ops._reorder_convolution_weight
    if request.param == "emulated":

        def widened(op):
            return lambda *given: op(
                *(x.float() if isinstance(x, torch.Tensor) and not x.is_mkldnn else x for x in given)
            )

        def narrowed(op):
            return lambda first, *rest: widened(op)(first, *rest).to(first.dtype)

        pack, in_place = widened(pack), SimpleNamespace(binary=narrowed(ops._convolution_pointwise_.binary))
        monkeypatch.setattr(ops, "_convolution_pointwise", narrowed(ops._convolution_pointwise))
        monkeypatch.setattr(ops, "_convolution_pointwise_", in_place)
        monkeypatch.setattr(ops, "_is_mkldnn_bf16_supported", lambda: True)
    elif not ops._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no bf16")
    monkeypatch.setattr(ops, "_reorder_convolution_weight", packing := Mock(wraps=pack))
    return packing
