"""The two sides of MAttNet's matching functions, with batch normalization that ignores padding.

Suffixes name the dimensions: N rows, G groups of rows, C channels, D the width.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .layers import BatchNorm, Linear, normalize_l2

_DROPOUT = 0.1


class Embedder(nn.Sequential):
    """One side of a matching function. The dot product of two sides' outputs is their cosine."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(
            Linear(inputs, width),
            BatchNorm(width),
            nn.ReLU(),
            nn.Dropout(_DROPOUT),
            Linear(width, width),
            BatchNorm(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return normalize_l2(super().forward(x))


class RowGroups:
    """Consecutive groups of rows, each with its own batch statistics. Rows whose mask is 0 belong to no group."""

    def __init__(self, masks: Sequence[Tensor]) -> None:
        """`masks` has a float32 vector for each group."""
        self.membership_GN = torch.block_diag(*masks)
        self.membership_NG = self.membership_GN.T
        count_G1 = self.membership_GN.sum(dim=1, keepdim=True)
        self.mean_weight_GN = self.membership_GN / count_G1.clamp_min(1)
        self.has_statistics_G1 = count_G1 > 1
        self.bessel_correction_G1 = count_G1 / (count_G1 - 1).clamp_min(1)

    def apply_batch_norms(self, norms: Sequence[BatchNorm], values_NC: Tensor) -> Tensor:
        """In training mode, apply each of `norms` to its group and update its running statistics. Padding becomes 0."""
        running_buffers = [norm.get_buffer(name) for name in ("running_mean", "running_var") for norm in norms]
        with torch.autocast(values_NC.device.type, enabled=False):
            values_NC = values_NC.float()
            running_2GC = torch.stack(running_buffers).unflatten(0, (2, -1))
            mean_GC = torch.where(self.has_statistics_G1, self.mean_weight_GN.mm(values_NC), running_2GC[0])
            centered_NC = torch.addmm(values_NC, self.membership_NG, mean_GC, alpha=-1)
            variance_GC = self.mean_weight_GN.mm(centered_NC * centered_NC)
            variance_GC = torch.where(self.has_statistics_G1, variance_GC, running_2GC[1])
            scale_GC = torch.stack([norm.weight for norm in norms]) * (variance_GC + norms[0].eps).rsqrt()
            shift_NC = self.membership_NG.mm(torch.stack([norm.bias for norm in norms]))
            normalized_NC = torch.addcmul(shift_NC, centered_NC, self.membership_NG.mm(scale_GC))
        with torch.no_grad():
            batch_2GC = torch.stack([mean_GC, variance_GC * self.bessel_correction_G1])
            updated_2GC = running_2GC.lerp(batch_2GC, self.has_statistics_G1 * (norms[0].momentum or 0.0))
            torch._foreach_copy_(running_buffers, updated_2GC.flatten(0, 1).unbind())
        return normalized_NC


def embed_all(embedders: Sequence[nn.Module], inputs: Sequence[Tensor], masks: Sequence[Tensor | None]) -> Tensor:
    """Return each `Embedder`'s output for its [N, C] input, concatenated along the rows.

    A mask is 0 for padding rows; all are None without padding. Only the linear layers run once per embedder.
    """
    sizes, real_masks = [values.shape[0] for values in inputs], [mask for mask in masks if mask is not None]
    groups = RowGroups(real_masks) if real_masks and embedders[0].training else None

    def apply_layers(layers: Sequence[nn.Module], norms: Sequence[BatchNorm], blocks: Sequence[Tensor]) -> Tensor:
        outputs = [layer(values) for layer, values in zip(layers, blocks)]
        if groups:
            return groups.apply_batch_norms(norms, torch.cat(outputs))
        return torch.cat([norm(values) for norm, values in zip(norms, outputs)])

    first, first_norms, _, dropouts, second, second_norms = zip(*embedders)
    hidden_ND = dropouts[0](apply_layers(first, first_norms, inputs).relu_())
    return normalize_l2(apply_layers(second, second_norms, hidden_ND.split_with_sizes(sizes)))
