"""Relationships from whole images: the classifier of `--preset best`, and the heads that every preset has.

Suffixes name the dimensions: R regions, I images, N objects of an image (padded), P pairs, K predicates,
L labels (0 is "unknown"), C channels, D the model's width. Boxes are shares of their image's sides.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import rows, zeroed

GEOMETRY_FEATURES = 24
_BOX_FEATURES = 8
_ATTENTION_HEADS, _HEAD_WIDTH = 4, 16
# These branches start at zero and learn this much more slowly: a small dataset is over before they can memorise it.
_SLOW = 0.1
_GEOMETRY_NOISE = 0.1


class Scene(Protocol):
    """A batch of images, whose objects lie side by side."""

    @property
    def boxes(self) -> Tensor: ...  # [R, 4]
    @property
    def categories(self) -> Tensor: ...  # [R]
    @property
    def image(self) -> Tensor: ...  # [R]
    @property
    def members(self) -> Tensor: ...  # [I, N] each image's regions
    @property
    def mask(self) -> Tensor: ...  # [I, N] false at padding
    @property
    def pairs(self) -> Tensor: ...  # [P, 2]
    @property
    def geometry(self) -> Tensor: ...  # [P, GEOMETRY_FEATURES]


def hide_some(categories: Tensor, share: float) -> Tensor:
    return categories * (torch.rand_like(categories, dtype=torch.float32) >= share)


def _box_features(boxes_R4: Tensor) -> Tensor:
    sides = (boxes_R4[:, 2:] - boxes_R4[:, :2]).clamp(1e-3, 2)
    return torch.cat([(4 * boxes_R4 - 2).clamp(-3, 3), sides.log() + 1, 2 * sides], dim=1)


def _area(boxes: Tensor) -> Tensor:
    return ((boxes[..., 2] - boxes[..., 0]).clamp(min=0) * (boxes[..., 3] - boxes[..., 1]).clamp(min=0)) + 1e-8


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    return _area(torch.cat([a[..., :2].maximum(b[..., :2]), a[..., 2:].minimum(b[..., 2:])], dim=-1))


def _from_zero(inputs: int, outputs: int) -> nn.Linear:
    return zeroed(nn.Linear(inputs, outputs, bias=False))


class LabelVectors(nn.Module):
    """A vector for each label: from its name's embedding, which carries "man" over to "guy"; else a free one."""

    names: Tensor

    def __init__(self, labels: int, name_channels: int, width: int) -> None:
        super().__init__()
        self.register_buffer("names", torch.zeros(labels, name_channels))
        self.from_names = nn.Linear(name_channels, width) if name_channels else None
        self.free = None if name_channels else nn.Parameter(0.3 * torch.randn(labels, width))

    def set_names(self, vectors: Tensor) -> None:
        """From [L - 1, C] embeddings."""
        self.names[1:] = functional.normalize(vectors - vectors.mean(dim=0), dim=1) * vectors.shape[1] ** 0.5 / 2

    def forward(self) -> Tensor:
        """[L, D]."""
        return self.from_names(self.names) if self.from_names else self.free  # type: ignore[return-value]


@dataclass(frozen=True, kw_only=True)
class HeadsConfig:
    channels: int  # of a region's vector; 0: no features, and so no object classifier
    labels: int
    reads_labels: bool
    finds_pairs: bool  # weak training may not know which pairs are related
    name_channels: int = 0
    aligned: tuple[int, int] = (0, 0)  # the channels that can be compared with the labels' text vectors
    width: int = 128


class ObjectClassifier(nn.Module):
    """With text-aligned features it starts from their similarity to the labels."""

    texts: Tensor  # [L, aligned channels]

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__()
        width, self.aligned = 2 * config.width, slice(*config.aligned)
        self.register_buffer("texts", torch.zeros(config.labels, config.aligned[1] - config.aligned[0]))
        self.similarity = nn.Parameter(torch.tensor(0.75))
        self.look, self.place = nn.Linear(config.channels, width), nn.Linear(_BOX_FEATURES, width)
        self.mix = nn.Sequential(nn.GELU(), nn.Dropout(0.5), nn.Linear(width, width))
        self.labels = LabelVectors(config.labels, config.name_channels, width)
        self.prior = nn.Parameter(torch.zeros(config.labels))

    def forward(self, vectors_RC: Tensor, boxes_R4: Tensor) -> Tensor:
        """[R, L] logits."""
        look_RD = self.look(functional.dropout(vectors_RC, 0.5, self.training))
        x_RD = look_RD + self.mix(look_RD + self.place(_box_features(boxes_R4)))
        logits_RL = x_RD @ self.labels().T * x_RD.shape[1] ** -0.5 + self.prior
        if self.texts.numel():
            logits_RL = logits_RL + self.similarity * (vectors_RC[:, self.aligned] @ self.texts.T)
        return logits_RL.float()


class PairFinder(nn.Module):
    """Whether two objects are related at all."""

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__()
        width = config.width
        self.labels = LabelVectors(config.labels, config.name_channels, 2 * width) if config.reads_labels else None
        self.look = _from_zero(config.channels, 2 * width) if config.channels else None
        self.place = nn.Linear(_BOX_FEATURES, 2 * width)
        self.geometry = nn.Sequential(nn.Linear(GEOMETRY_FEATURES, width), nn.GELU(), nn.Linear(width, width))
        self.out = nn.Sequential(nn.GELU(), nn.Linear(width, 1))

    def forward(self, vectors_RC: Tensor | None, scene: Scene) -> Tensor:
        """[P] logits."""
        x_RD = self.place(_box_features(scene.boxes))
        if self.labels:
            x_RD = x_RD + rows(self.labels(), hide_some(scene.categories, 0.1) if self.training else scene.categories)
        if self.look and vectors_RC is not None:
            x_RD = x_RD + _SLOW * self.look(functional.dropout(vectors_RC, 0.5, self.training))
        roles = functional.dropout(x_RD, 0.2, self.training).chunk(2, dim=1)
        subject_PD, object_PD = (rows(role, end) for role, end in zip(roles, scene.pairs.T))
        return self.out(subject_PD + object_PD + subject_PD * object_PD + self.geometry(scene.geometry))[:, 0].float()


class Heads(nn.Module):
    """What ranking all pairs needs beside a predicate classifier. They share no weight with it."""

    centre: Tensor
    scale: Tensor

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(config.channels))
        self.register_buffer("scale", torch.ones(config.channels))
        self.objects = ObjectClassifier(config) if config.channels else None
        self.pairs = PairFinder(config) if config.finds_pairs else None

    def standardised(self, vectors: list[Tensor]) -> Tensor | None:
        """[R, C] from each tap's vectors."""
        return (torch.cat(vectors, dim=1) - self.centre) * self.scale if vectors else None


@dataclass(frozen=True, kw_only=True)
class SceneConfig:
    predicates: int
    labels: int
    channels: int  # of the visual input, if any
    reads_labels: bool = True
    geometry: bool = True
    context: bool = True
    name_channels: int = 0
    width: int = 128
    dropout: float = 0.3


class Attention(nn.Module):
    """Each object attends to those of its image, by content and by where they lie."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inputs = nn.Linear(width, 3 * _ATTENTION_HEADS * _HEAD_WIDTH)
        self.by_place = nn.Linear(4, _ATTENTION_HEADS)
        self.out = _from_zero(_ATTENTION_HEADS * _HEAD_WIDTH, width)

    def forward(self, x_RD: Tensor, scene: Scene) -> Tensor:
        boxes_IN4 = rows(scene.boxes, scene.members)
        own, other = boxes_IN4[:, :, None], boxes_IN4[:, None]
        shared, gap = _shared_area(own, other), (own - other).unflatten(-1, (2, 2)).mean(dim=-2)
        place = torch.stack([shared / _area(own), shared / _area(other), gap[..., 1], gap.norm(dim=-1)], dim=-1)
        bias = self.by_place(3 * place).permute(0, 3, 1, 2).masked_fill(~scene.mask[:, None, None], -1e4)
        inputs = rows(self.inputs(x_RD), scene.members).unflatten(-1, (3, _ATTENTION_HEADS, _HEAD_WIDTH))
        query, key, value = inputs.permute(2, 0, 3, 1, 4)
        seen = ((query @ key.mT * _HEAD_WIDTH**-0.5 + bias).softmax(dim=-1) @ value).transpose(1, 2).flatten(2)
        column = torch.arange(len(x_RD), device=x_RD.device) - rows(scene.members[:, 0], scene.image)
        column = column.clamp_max(seen.shape[1] - 1)  # regions that pad the batch belong to no image
        return self.out(rows(seen.flatten(0, 1), scene.image * seen.shape[1] + column))


def union_mean(x_RD: Tensor, scene: Scene) -> Tensor:
    """[P, D]: what lies in each pair's union box, as the mean of the image's objects weighted by their IoU with it."""
    subject, target = rows(scene.boxes, scene.pairs).unbind(1)
    union = torch.cat([subject[:, :2].minimum(target[:, :2]), subject[:, 2:].maximum(target[:, 2:])], dim=1)[:, None]
    image_P = rows(scene.image, scene.pairs[:, 0])
    members_PN = rows(scene.members, image_P)
    boxes_PN4 = rows(scene.boxes, members_PN)
    shared = _shared_area(union, boxes_PN4)
    weight_PN = shared / (_area(union) + _area(boxes_PN4) - shared) * rows(scene.mask, image_P)
    weight_PN = weight_PN / weight_PN.sum(dim=1, keepdim=True)
    return functional.embedding_bag(members_PN, x_RD.float(), mode="sum", per_sample_weights=weight_PN)


class SceneClassifier(nn.Module):
    """An object is its label's vector. Without a label, it is the mean over the labels that it may have."""

    def __init__(self, config: SceneConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.labels = LabelVectors(config.labels, config.name_channels, width)
        self.place = nn.Linear(_BOX_FEATURES, width) if config.geometry else None
        self.look = _from_zero(config.channels, width) if config.channels else None
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(config.dropout)
        self.attention = Attention(width) if config.context else None
        self.union = _from_zero(width, width) if config.context else None
        self.roles = nn.Linear(width, 2 * width)
        self.geometry = None
        if config.geometry:
            self.geometry = nn.Sequential(nn.Linear(GEOMETRY_FEATURES, width), nn.GELU(), nn.Linear(width, 2 * width))
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), self.drop, nn.Linear(width, width)
        )
        self.out = nn.Sequential(nn.GELU(), self.drop, nn.Linear(width, config.predicates))

    def forward(self, visual_RC: Tensor | None, guessed_RL: Tensor | None, scene: Scene) -> Tensor:
        """[P, K] logits. `guessed_RL` are an object classifier's logits."""
        x_RD = self._identities(guessed_RL, scene.categories)
        if self.place:
            x_RD = x_RD + self.place(_box_features(scene.boxes))
        if self.look and visual_RC is not None:
            x_RD = x_RD + _SLOW * self.look(self.drop(visual_RC))
        x_RD = self.norm(x_RD)
        if self.attention:
            x_RD = x_RD + _SLOW * self.drop(self.attention(x_RD, scene))
        roles = self.roles(self.drop(x_RD)).chunk(2, dim=1)
        subject_PD, object_PD = (rows(role, end) for role, end in zip(roles, scene.pairs.T))
        both_PD = subject_PD + object_PD
        x_PD = both_PD + subject_PD * object_PD
        if self.geometry:
            noise = _GEOMETRY_NOISE * torch.randn_like(scene.geometry) if self.training else 0
            shift_PD, gain_PD = self.geometry(scene.geometry + noise).chunk(2, dim=1)
            x_PD = x_PD + shift_PD + gain_PD * both_PD
        if self.union:
            x_PD = x_PD + _SLOW * union_mean(self.union(self.drop(x_RD)), scene)
        return self.out(x_PD + self.mix(x_PD)).float()

    def _identities(self, guessed_RL: Tensor | None, categories: Tensor) -> Tensor:
        if not self.config.reads_labels and (guessed_RL is None or not self.training):
            categories = torch.zeros_like(categories)
        elif self.training:  # a model that will have to guess still learns from the true label half of the time
            categories = hide_some(categories, 0.1 if self.config.reads_labels else 0.5)
        vectors_LD = self.labels()
        x_RD = rows(vectors_LD, categories)
        if guessed_RL is not None:
            x_RD = torch.where(categories[:, None] > 0, x_RD, guessed_RL[:, 1:].softmax(dim=1) @ vectors_LD[1:])
        return functional.dropout(x_RD, 0.2, self.training)
