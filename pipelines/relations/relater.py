"""A relationship model with its vocabulary: scores predicates for pairs of boxes."""

import os
from collections.abc import Mapping
from typing import Self

import msgspec
import numpy as np
import torch
from torch import Tensor

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.labels import clean_label
from roicache.cache_schema.recipe import MAP_TAP, MEAN_SUFFIX
from roicache.models.scene_graph import Heads, HeadsConfig, SceneClassifier, SceneConfig
from roicache.models.sta import STA, STAConfig
from roicache.runtime.device import choose_device, computing_on
from roicache.runtime.errors import InputError
from roicache.runtime.transfers import upload

from ..settings import TEXT_ENCODER
from ..text.encoder import name_vectors
from ..training.bank import FeatureBank, Features
from ..training.fitting import inference
from ..training.phases import seeded
from ..training.run import Run
from .answers import Asker, Relations
from .batches import Groups, MapRegions, RelationBatch, RelationScores, Scenes

MODEL = "sta"
_MIN_NAME_COSINE = 0.65  # below this, most of the matches between COCO and VRD are wrong: carrot, elephant


class RelaterConfig(msgspec.Struct, kw_only=True):
    """The part of a run's config that builds its model. The defaults are those of a run of format 1."""

    network: STAConfig
    categories: list[str]
    predicates: list[str]
    taps: list[str]
    oa_on: str
    sampled_from: str
    steps: int
    pretrain_steps: int
    learning_rate: float
    embedded: list[str] | None = None  # what the OA layer reads; default: the first tap
    vectors: list[str] = []  # what the heads read
    heads: HeadsConfig | None = None
    scene: SceneConfig | None = None  # the classifier of `best`
    predicate_counts: list[int] = []
    text_encoder: str = TEXT_ENCODER


class Relater:
    def __init__(self, config: RelaterConfig, device: torch.device, precision: str = "auto", seed: int = 0) -> None:
        """An untrained model."""
        self.config, self.device = config, device
        self.precision = narrow_precision(device, precision) if config.scene else precision
        self.predicates, self.categories, self.taps = config.predicates, config.categories, config.taps
        self.embedded = config.taps[:1] if config.embedded is None else config.embedded
        self.on_map = config.oa_on == "map"
        self.reads_labels = config.scene.reads_labels if config.scene else bool(config.network.categories)
        self.logit_adjustment = 0.0
        self._adjustment: Tensor | None = None
        self._nearest_labels = {name: name for name in ["", *self.categories]}
        with seeded(seed):
            self.model = STA(config.network, SceneClassifier(config.scene) if config.scene else None)
            self.model.heads = Heads(config.heads) if config.heads else None
        self.model.to(device)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        device: str | torch.device = "auto",
        precision: str = "auto",
        logit_adjustment: float | None = None,
    ) -> Self:
        run = Run(folder)
        run.require_finished("relationships")
        relater = cls(run.details(RelaterConfig), choose_device(device), precision)
        run.load_weights(relater.model)
        relater.model.eval()
        stored = msgspec.convert(run.record.settings.get("logit_adjustment") or 0, float)
        relater._adjust(stored if logit_adjustment is None else logit_adjustment)
        return relater

    def _adjust(self, strength: float) -> None:
        """Menon et al. (2021), after training. A predicate that training never saw is not helped."""
        if not strength:
            return
        if not len(counts := np.array(self.config.predicate_counts, np.float32)):
            raise InputError("This run does not record its predicates' frequencies. Train it again to adjust by them.")
        shift = -strength * np.log(np.where(counts > 0, counts, counts.max()))
        self.logit_adjustment, self._adjustment = strength, upload(torch.from_numpy(shift).float(), self.device)

    @property
    def classifier_reads(self) -> list[str]:
        """The arrays that `classify` needs in a batch."""
        own = [MAP_TAP] if self.on_map else self.embedded
        return list(dict.fromkeys([*own, *(self.config.vectors if self.config.scene else ())]))

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys([*self.classifier_reads, *self.config.vectors]))

    def embed(self, regions: Mapping[str, Tensor] | MapRegions) -> Tensor:
        """[R, H, W, C] OA features."""
        if not isinstance(regions, MapRegions):
            return self.model.embed(self.model.join([regions[tap] for tap in self.embedded]))
        return regions.pool(self.model.embed(regions.cells, regions.map_index, len(regions.rois)))

    def ask_heads(self, batch: RelationBatch, pairs: bool = True) -> tuple[Tensor | None, Tensor | None]:
        """[P] logits that a pair is related, and [R, 1 + L] of the objects' classes, as far as the run has them."""
        if (heads := self.model.heads) is None:
            return None, None
        vectors = heads.standardised([batch.features[tap] for tap in self.config.vectors])
        related = heads.pairs(vectors, batch) if heads.pairs and pairs else None
        return related, heads.objects(vectors, batch.boxes) if heads.objects else None

    def classify(self, batch: RelationBatch, objects: Tensor | None = None) -> RelationScores:
        """The predicates alone."""
        regions = self.embed(batch.maps or batch.features) if self.embedded else None
        if not self.config.scene:
            return RelationScores(self.model.classifier(regions, batch))
        if objects is None:
            with torch.no_grad():
                objects = self.ask_heads(batch, pairs=False)[1]
        visual = None if regions is None else regions.mean(dim=(1, 2))
        return RelationScores(self.model.classifier(visual, objects, batch))

    def __call__(self, batch: RelationBatch) -> RelationScores:
        related, objects = self.ask_heads(batch)
        logits = self.classify(batch, objects).predicates
        return RelationScores(logits if self._adjustment is None else logits + self._adjustment, related, objects)

    def predict(self, features: Features, annotations: AnnotationSet, ends: np.ndarray) -> np.ndarray:
        """[P, K] probabilities of `self.predicates` for [P, 2] subjects and objects, as rows of the set's objects."""
        ends = np.asarray(ends, np.int64).reshape(-1, 2)
        image = annotations.objects.image
        if (image[ends[:, 0]] != image[ends[:, 1]]).any():
            raise InputError("A pair's subject and object must be on the same image.")
        # Only `best` looks at an image's other objects.
        others = [annotations.objects_by_image[row] for row in np.unique(image[ends])] if self.config.scene else []
        return self._answer(features, annotations, np.unique(np.concatenate([ends.ravel(), *others])), ends).chances

    def relate(self, features: Features, annotations: AnnotationSet, rows: np.ndarray) -> Relations:
        """All ordered pairs of these objects of one image."""
        rows = np.asarray(rows, np.int64)
        return self._answer(features, annotations, np.sort(rows), rows[np.argwhere(~np.eye(len(rows), dtype=bool))])

    def _answer(self, features: Features, annotations: AnnotationSet, rows: np.ndarray, ends: np.ndarray) -> Relations:
        """`rows` ascend, and are the objects that the model sees."""
        images, image = np.unique(annotations.objects.image[rows], return_inverse=True)
        seen = AnnotationSet(
            name=annotations.name,
            images=annotations.images.take(images),
            objects=annotations.objects.take(rows).replace(image=image),
            categories=annotations.categories,
            predicates=self.predicates,
        )
        own = rows.searchsorted(ends)
        groups = Groups(seen.objects.image[own[:, 0]], len(seen.images))
        scenes = Scenes(seen, self.reads, self.categories, self.predicates)
        fn, values = inference(self, self.device, self.precision), int(np.prod(self.config.network.shape))
        asker = Asker(fn, scenes, FeatureBank(features, self.device), values)
        chances, related = np.zeros((len(ends), len(self.predicates)), np.float32), np.ones(len(ends), np.float32)
        with computing_on(self.device):
            for answer in asker.ask(np.arange(len(seen.images)), groups.counts, lambda some: own[groups.rows(some)]):
                place = groups.rows(answer.images)
                _, chances[place], related[place] = answer.relations
        return Relations(ends, chances, related)

    def with_own_labels(self, annotations: AnnotationSet) -> AnnotationSet:
        """Each category that the run lacks takes its nearest by name embedding, or no name if none is near."""
        if not self.reads_labels:
            return annotations
        if new := sorted(set(annotations.categories) - self._nearest_labels.keys()):
            vectors = name_vectors(self.config.text_encoder, [*map(clean_label, new), *self.categories])
            cosine, nearest = (vectors[: len(new)] @ vectors[len(new) :].T).max(dim=1)
            for name, similarity, number in zip(new, cosine.tolist(), nearest.tolist()):
                self._nearest_labels[name] = self.categories[number] if similarity >= _MIN_NAME_COSINE else ""
        return annotations.replace(categories=[self._nearest_labels[name] for name in annotations.categories])


def narrow_precision(device: torch.device, precision: str) -> str:
    """For narrow layers on batches that vary in size: a CPU builds a bf16 kernel for each size, and so loses."""
    return "fp32" if device.type == "cpu" and precision == "auto" else precision


def vector_name(tap: str, shape: tuple[int, ...]) -> str:
    """Under which name a tap is read as one vector a region."""
    return tap if shape[:2] == (1, 1) else tap + MEAN_SUFFIX
