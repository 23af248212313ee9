"""A one-layer LSTM on dense input: no sequence length is a host value, and `torch.compile` traces it.

Suffixes name the dimensions: B rows, L positions in a row, C input channels, H hidden units.
"""

import torch
from torch import Tensor, nn

_RESET_CHANNELS = 8  # keeps the input width aligned for cuBLAS
_CLOSED_GATE_WEIGHT = -1e3
_CUDNN_ORDER = (0, 1, 4, 5, 2, 3, 6, 7)  # the matrices of all directions, then their biases


class LSTM(nn.Module):
    """`nn.LSTM`'s parameters, names and fused kernel. TorchDynamo refuses to trace that class itself."""

    reset_weight: Tensor  # [4 H, _RESET_CHANNELS]

    def __init__(self, input_size: int, hidden_size: int, bidirectional: bool = False) -> None:
        super().__init__()
        self.hidden_size, self.bidirectional = hidden_size, bidirectional
        for name, parameter in nn.LSTM(input_size, hidden_size, bidirectional=bidirectional).named_parameters():
            self.register_parameter(name, parameter)
        reset_weight = torch.zeros(4 * hidden_size, _RESET_CHANNELS)
        reset_weight[: 2 * hidden_size] = _CLOSED_GATE_WEIGHT  # the input and forget gates
        self.register_buffer("reset_weight", reset_weight, persistent=False)

    def forward(self, inputs_BLC: Tensor, is_separator_BL: Tensor | None = None) -> Tensor:
        """Return the [B, L, directions * H] hidden states.

        Where `is_separator_BL` is true, extra input channels close the input and forget gates. That zeroes the state
        in both directions, so a row can hold several independent sequences and any amount of padding.
        """
        weights: list[Tensor] = list(self.parameters())
        if is_separator_BL is not None:
            inputs_BLC = torch.cat([inputs_BLC, is_separator_BL[..., None].expand(-1, -1, _RESET_CHANNELS)], dim=2)
            for index in range(0, len(weights), 4):
                weights[index] = torch.cat([weights[index], self.reset_weight], dim=1)
        # On a GPU, autocast would select float16, whose gradients need loss scaling.
        if inputs_BLC.is_cpu and torch.is_autocast_enabled("cpu"):
            weights = [weight.to(torch.get_autocast_dtype("cpu")) for weight in weights]
        inputs_BLC = inputs_BLC.to(weights[0].dtype)
        state = inputs_BLC.new_zeros(1 + self.bidirectional, len(inputs_BLC), self.hidden_size)
        with torch.autocast(inputs_BLC.device.type, enabled=False):
            if inputs_BLC.is_cuda:
                weights = _copy_to_cudnn_layout(weights)
            options = (True, 1, 0.0, torch.is_grad_enabled(), self.bidirectional, True)
            return torch.lstm(inputs_BLC, (state, state), weights, *options)[0]


def _copy_to_cudnn_layout(weights: list[Tensor]) -> list[Tensor]:
    """Return views of one buffer. For separate tensors, PyTorch makes this copy itself and warns."""
    order = [index for index in _CUDNN_ORDER if index < len(weights)]
    buffer = torch.cat([weights[index].flatten() for index in order])
    views = dict(zip(order, buffer.split([weights[index].numel() for index in order])))
    return [views[index].view_as(weight) for index, weight in enumerate(weights)]
