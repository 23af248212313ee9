"""Shuffle-Then-Assemble (Yang et al., 2018): the object-agnostic (OA) layer, its pre-training and the classifier.

Suffixes name the dimensions: R regions, H and W the grid, C channels, P pairs, K predicates, I images.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import rows
from .scene_graph import GEOMETRY_FEATURES, Heads, Scene, SceneClassifier, hide_some

CYCLE_WEIGHT = 10.0
_SLOPE = 0.2
_CLASS_DROPOUT = 0.1  # so that the model also works on boxes of unknown class
_NAME_LENGTH = 3.0


@dataclass(frozen=True, kw_only=True)
class STAConfig:
    shape: tuple[int, ...]  # one region's height, width and channels; empty without features
    joined: bool = False  # whether those channels come from several taps
    predicates: int
    oa_channels: int = 128  # 0: no OA layer, the paper's Base
    transfers: bool = True  # whether there is anything to pre-train with
    residual: bool = True
    dense: bool = False  # the authors' fully connected F, G and discriminators
    hidden: int = 2048
    pooled: bool = False  # the classifier sees each region's spatial mean instead of its grid
    channel_dropout: float = 0.0  # before the OA layer
    geometry: bool = False
    categories: int = 0  # if not 0, the two classes are inputs; index 0 is "unknown"
    name_channels: int = 0  # if not 0, so are text embeddings of the classes' names

    @property
    def embedded_shape(self) -> tuple[int, ...]:
        return self.shape and (*self.shape[:2], self.oa_channels or self.shape[2])


class Transfer(nn.Module):
    """F or G: two blocks from one domain's OA features to the other's."""

    def __init__(self, shape: tuple[int, ...], residual: bool, dense: bool) -> None:
        super().__init__()
        self.residual, self.dense = residual, dense
        channels = shape[2]
        width = shape[0] * shape[1] * channels if dense else channels
        self.spatial = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1, groups=channels) for _ in range(2 * (not dense))
        )
        self.mix = nn.ModuleList(nn.Linear(width, width) for _ in range(2))

    def forward(self, x_RHWC: Tensor) -> Tensor:
        for block, mix in enumerate(self.mix):
            if self.dense:
                change = mix(x_RHWC.flatten(1)).view_as(x_RHWC)
            else:
                change = mix(self.spatial[block](x_RHWC.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
            change = functional.leaky_relu_(change, _SLOPE)
            x_RHWC = x_RHWC + change if self.residual else change
        return x_RHWC


def _discriminator(shape: tuple[int, ...], dense: bool) -> nn.Module:
    cells, channels = shape[0] * shape[1], shape[2]
    if dense:
        first, widths = [], (cells * channels, 4096, 2048)
    else:
        first, widths = [nn.Linear(channels, 16), nn.LeakyReLU(_SLOPE)], (cells * 16, 256, 128)
    hidden = [(nn.Linear(widths[i], widths[i + 1]), nn.LeakyReLU(_SLOPE), nn.Dropout(0.5)) for i in range(2)]
    return nn.Sequential(*first, nn.Flatten(), *hidden[0], *hidden[1], nn.Linear(widths[2], 1))


class Assembler(nn.Module):
    """The two transfers and their discriminators. Its inputs are two unrelated samples: it never sees a pair."""

    def __init__(self, shape: tuple[int, ...], residual: bool = True, dense: bool = False) -> None:
        super().__init__()
        self.to_object, self.to_subject = (Transfer(shape, residual, dense) for _ in range(2))
        self.discriminators = nn.ModuleList(_discriminator(shape, dense) for _ in range(2))  # subjects', objects'

    @torch.no_grad()
    def real_and_fake(self, subjects_RHWC: Tensor, objects_RHWC: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(subjects_RHWC, self.to_subject(objects_RHWC)), (objects_RHWC, self.to_object(subjects_RHWC))]

    def discriminator_loss(self, samples: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Least squares, toward the authors' noisy targets: 0.8 to 1.2 for real, 0 to 0.2 for fake."""
        losses = []
        for judge, (real, fake) in zip(self.discriminators, samples):
            for verdict, low, high in ((judge(real).float(), 0.8, 1.2), (judge(fake).float(), 0.0, 0.2)):
                losses.append(functional.mse_loss(verdict, torch.empty_like(verdict).uniform_(low, high)))
        return torch.stack(losses).sum()

    def transfer_losses(self, subjects_RHWC: Tensor, objects_RHWC: Tensor) -> tuple[Tensor, Tensor]:
        """The adversarial loss, and the true cycle loss |a - G(F(a))| + |b - F(G(b))|."""
        as_subjects, as_objects = self.to_subject(objects_RHWC), self.to_object(subjects_RHWC)
        verdicts = (judge(fake).float() for judge, fake in zip(self.discriminators, (as_subjects, as_objects)))
        adversarial = torch.stack([(verdict - 1).square().mean() for verdict in verdicts]).sum()
        cycle = functional.l1_loss(self.to_subject(as_objects), subjects_RHWC)
        return adversarial, cycle + functional.l1_loss(self.to_object(as_subjects), objects_RHWC)


class PairContext(nn.Module):
    """Predicate logits from the two boxes' geometry and classes alone."""

    names: Tensor  # [categories, name channels]; it carries what is learned of "man" over to "guy"

    def __init__(
        self, predicates: int, geometry: bool, categories: int = 0, name_channels: int = 0, width: int = 256
    ) -> None:
        super().__init__()
        self.register_buffer("names", torch.zeros(categories, name_channels))
        self.from_names = nn.Linear(2 * name_channels, width) if name_channels else None
        self.geometry = (
            nn.Sequential(nn.Linear(GEOMETRY_FEATURES, width), nn.ReLU(), nn.Linear(width, width)) if geometry else None
        )
        self.classes = nn.ModuleList(nn.Embedding(categories, width) for _ in range(2 * bool(categories)))
        for table in self.classes.parameters():
            nn.init.normal_(table, std=0.1)
        self.out = nn.Sequential(nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, predicates))

    def set_names(self, vectors: Tensor) -> None:
        self.names[1:] = _NAME_LENGTH * functional.normalize(vectors - vectors.mean(dim=0), dim=1)

    def forward(self, geometry_P: Tensor, categories_P2: Tensor) -> Tensor:
        terms = [table(category) for table, category in zip(self.classes, categories_P2.T)]
        terms += [self.geometry(geometry_P)] if self.geometry else []
        terms += [self.from_names(self.names[categories_P2].flatten(1))] if self.from_names else []
        return self.out(sum(terms))


class Classifier(nn.Module):
    """The MLP on [subject; object]. Its first layer is split, so that a region passes it once, not once a pair."""

    def __init__(self, config: STAConfig) -> None:
        super().__init__()
        self.pooled, hidden = config.pooled, config.hidden
        if shape := config.embedded_shape:
            size = shape[2] if config.pooled else shape[0] * shape[1] * shape[2]
            self.subject, self.object = nn.Linear(size, hidden), nn.Linear(size, hidden, bias=False)
            self.rest = nn.Sequential(
                nn.ReLU(),
                nn.Dropout(0.5),
                nn.Linear(hidden, hidden // 2),
                nn.ReLU(),
                nn.Dropout(0.5),
                nn.Linear(hidden // 2, config.predicates),
            )
        self.context = None
        if config.geometry or config.categories:
            self.context = PairContext(config.predicates, config.geometry, config.categories, config.name_channels)

    def forward(self, regions_RHWC: Tensor | None, scene: Scene) -> Tensor:
        """[P, K] logits."""
        terms = []
        if regions_RHWC is not None:
            x_RC = regions_RHWC.mean(dim=(1, 2)) if self.pooled else regions_RHWC.flatten(1)
            subject, target = (
                layer(rows(x_RC, end_P)) if len(end_P) < len(x_RC) else rows(layer(x_RC), end_P)
                for layer, end_P in zip((self.subject, self.object), scene.pairs.T)
            )
            terms.append(self.rest(subject + target))
        if self.context:
            categories_P2 = rows(scene.categories, scene.pairs)
            if self.training and self.context.classes:
                categories_P2 = hide_some(categories_P2, _CLASS_DROPOUT)
            terms.append(self.context(scene.geometry, categories_P2))
        return sum(terms[1:], terms[0]).float()


class STA(nn.Module):
    """The OA layer with what pre-trains it, and a classifier: the paper's, unless another is given."""

    input_scale: Tensor

    def __init__(self, config: STAConfig, classifier: SceneClassifier | None = None) -> None:
        super().__init__()
        self.config = config
        # Set from the training features, so that one learning rate suits any backbone.
        self.register_buffer("input_scale", torch.ones(config.shape[2:] if config.joined else ()))
        self.oa = nn.Linear(config.shape[2], config.oa_channels) if config.oa_channels else None
        self.classifier = classifier or Classifier(config)
        self.assembler = Assembler(config.embedded_shape, config.residual, config.dense) if config.transfers else None
        self.heads: Heads | None = None

    def join(self, taps: list[Tensor]) -> Tensor:
        """[R, H, W, C] from each tap's [R, h, w, c] or [R, c]. A smaller grid is stretched to the largest."""
        grids, size = [tap[:, None, None] if tap.ndim == 2 else tap for tap in taps], self.config.shape[:2]
        for number, grid in enumerate(grids):
            if grid.shape[1:3] != size:
                grids[number] = functional.interpolate(grid.permute(0, 3, 1, 2), size, mode="nearest-exact").permute(
                    0, 2, 3, 1
                )
        return torch.cat(grids, dim=3) if len(grids) > 1 else grids[0]

    def embed(self, features: Tensor, map_index: Tensor | None = None, max_maps: int = 0) -> Tensor:
        """The OA layer, a 1x1 convolution, on [..., H, W, C] regions or on a whole map.

        With `map_index` [V], `features` are the [V, C] cells of up to `max_maps` maps. Channel dropout draws one mask
        for each region or map.
        """
        features = features.float()
        if self.training and self.config.channel_dropout:
            leading_shape = (*features.shape[:-3], 1, 1) if map_index is None else (max_maps,)
            scale = functional.dropout(
                features.new_ones(*leading_shape, features.shape[-1]), self.config.channel_dropout
            )
            features = features * (scale if map_index is None else rows(scale, map_index))
        if self.oa is None:
            return features * self.input_scale
        projected = functional.linear(features, self.oa.weight * self.input_scale, self.oa.bias)
        return functional.leaky_relu_(projected, _SLOPE)


def weak_loss(logits_PK: Tensor, image_P: Tensor, labels_IK: Tensor, mask_P: Tensor | None = None) -> Tensor:
    """Binary cross-entropy between each image's predicates and the mean prediction over all of its pairs.

    Pairs where `mask_P` is false are padding, and so are images without any other pair.
    """
    chances_PK = logits_PK.float().softmax(dim=1)
    chances_PK = chances_PK if mask_P is None else chances_PK * mask_P[:, None]
    sums_IK = chances_PK.new_zeros(labels_IK.shape).index_add(0, image_P, chances_PK)
    pair_count_I = sums_IK.sum(dim=1)  # each pair's probabilities sum to 1
    mean_IK = (sums_IK / pair_count_I.clamp_min(0.5)[:, None]).clamp(1e-7, 1 - 1e-6)
    losses_I = -(labels_IK * mean_IK.log() + (1 - labels_IK) * (-mean_IK).log1p()).sum(dim=1)
    is_real_I = pair_count_I > 0
    return (losses_I * is_real_I).sum() / is_real_I.sum()
