"""The boxes and features of new photos, made as some recipes say."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike

from roicache.cache_schema import boxes as geometry
from roicache.cache_schema.annotations import AnnotationSet, Images, Objects
from roicache.cache_schema.labels import clean_label
from roicache.cache_schema.reader import Cache, cache_exists
from roicache.cache_schema.recipe import MEAN_SUFFIX, Recipe
from roicache.cache_schema.store.encoding import FeatureMap, ImageFeatures
from roicache.extract.backbones.hub import spec as hub
from roicache.extract.backbones.hub.detector import HubDetector, HubDetectorSpec
from roicache.extract.datasets.scanning import MAX_BOXES
from roicache.extract.hub_detections import DEFAULT_DETECTOR
from roicache.extract.settings import ExtractSettings
from roicache.extract.workers.device_loop import DeviceLoop
from roicache.extract.workers.jobs import Network
from roicache.runtime.device import fastest_precision, mixed_precision
from roicache.runtime.pretrained import HUB
from roicache.runtime.terminal import say

from ..settings.common import ALIGNED_BACKBONE, ALIGNED_CROP_SIZE
from ..text.aligned import TextTower
from .records import Box, Origin, PathLike, Photo, PhotoError

if TYPE_CHECKING:
    from roicache.extract.backbones.rcnn.spec import DetectorSpec

Choose = Callable[[Objects, np.ndarray], np.ndarray]


def aligned_recipe(tap: str, source: str | None, device: torch.device, precision: str) -> Recipe:
    """For a new text-aligned tap, by default SigLIP's."""
    source = source or ALIGNED_BACKBONE
    spec = hub.resolve_backbone(tap, source, "crop", ALIGNED_CROP_SIZE if source == ALIGNED_BACKBONE else None)
    return Recipe(
        taps={tap: (1, 1, TextTower(source, device).width)},
        model=spec.identity,
        precision=mixed_precision(device, precision),
        trained_on=spec.trained_on,
        source=spec.source,
    )


def gives_same_features(recipe: Recipe, other: Recipe | None) -> bool:
    """But for precision and rounding."""
    return other is not None and (recipe.taps, recipe.model) == (other.taps, other.model)


@dataclasses.dataclass(frozen=True)
class _InMemory:
    """One photo's features, which read like a cache's."""

    features: ImageFeatures

    def read(self, tap: str, regions: ArrayLike) -> np.ndarray:
        taps, rows = self.features.taps, np.asarray(regions, np.int64)
        return taps[tap][rows] if tap in taps else taps[tap.removesuffix(MEAN_SUFFIX)][rows, 0, 0]

    def read_map(self, image_key: str) -> FeatureMap:
        assert self.features.map is not None
        return self.features.map


@dataclasses.dataclass
class PhotoExtractor:
    """Networks are built at their first use. `detector` and `weights` say where an R-CNN's files are now."""

    recipes: Mapping[str, Recipe]
    device: torch.device
    precision: str = "auto"
    detections: str | None = None
    detector: str | None = None
    weights: str | None = None

    def __post_init__(self) -> None:
        # 16 bits only where they are fast, and only the kind that these weights are known to survive.
        fast = {fastest_precision(self.device), mixed_precision(self.device, "auto")}
        allowed = fast if self.precision == "auto" else {self.precision}
        self.recipes = {
            tap: recipe if recipe.precision in allowed else dataclasses.replace(recipe, precision="fp32")
            for tap, recipe in self.recipes.items()
        }
        self._loop = DeviceLoop(self.device)

    def photo(
        self, path: str, pixels: np.ndarray, boxes: Sequence[Box], choose: Choose = lambda _, rows: rows
    ) -> Photo:
        """With the given boxes; or else with those of the detector's that `choose` keeps."""
        if len(boxes):
            given = checked_boxes(boxes, pixels)
            names = [clean_label(str(box[4] or "")) if len(box) > 4 else "" for box in boxes]
            categories, numbers = np.unique(names, return_inverse=True)
            return self._pooled(path, pixels, _objects(given, category=numbers), categories.tolist(), {})
        if (rcnn := self._detecting_rcnn) is not None:
            features = self._loop.photo(self._networks, pixels, np.zeros((0, 4), np.float32), detect=True)
            assert features.detections is not None
            objects = _objects(features.boxes[features.detections.region], **dict(features.detections.columns()))
            chosen = objects.take(choose(objects, np.arange(len(objects))))
            origin = Origin(detector=rcnn.label, detector_trained_on=rcnn.trained_on)
            return self._photo(path, pixels, chosen, rcnn.class_names, origin, features)
        spec, found = self._hub_spec, self._hub_detector.detect(pixels)
        objects = _objects(found.boxes, score=found.scores, category=found.categories)
        chosen = objects.take(choose(objects, np.arange(len(objects))))
        origin = Origin(detector=spec.source, detector_trained_on=spec.trained_on)
        return self._pooled(path, pixels, chosen, spec.classes, origin)

    def adopted(self, photo: Photo) -> Photo:
        """A photo that was made for another model, with this one's features of its boxes."""
        if all(gives_same_features(recipe, photo.recipes.get(tap)) for tap, recipe in self.recipes.items()):
            return photo
        objects = photo.annotations.objects.take(photo.rows)
        objects = objects.replace(image=np.zeros(len(objects)))
        return self._pooled(photo.path, photo.pixels, objects, photo.annotations.categories, photo.origin)

    def cache_of(self, folder: PathLike, cache: PathLike | None = None) -> Cache:
        """Holds every photo under `folder`. Only new and changed photos are computed."""
        from roicache.extract.extraction import extract

        folder = Path(folder).expanduser()
        location = str(cache or self._default_cache(folder))
        stored = Cache(location).recipes if cache_exists(location) else {}
        recipes = {
            tap: stored[tap] if self.precision != "fp32" and gives_same_features(recipe, stored.get(tap)) else recipe
            for tap, recipe in self.recipes.items()
        }
        if not stored:
            say(f"The photos' boxes and features are kept in {location}, so later questions are quick.")
        settings = ExtractSettings(
            dataset="images",
            data=str(folder),
            cache=location,
            detect=self._detecting_rcnn is not None,
            detections=None if self._detecting_rcnn else self._hub_spec.source,
            detector=self.detector,
            weights=self.weights,
            device=str(self.device),
            precision="fp32" if self.precision == "fp32" else "auto",
        )
        if failed := extract(settings, recipes).failed:
            say(f"{len(failed):,} of the photos cannot be read. The first: {next(iter(failed.values()))}.")
        return Cache(location)

    def _default_cache(self, folder: Path) -> str:
        """One for each folder and kind of features, so that no question is refused for another's recipe."""
        features = [(recipe.taps, recipe.model) for recipe in self.recipes.values()]
        kind = json.dumps([str(folder.resolve()), features, self.precision == "fp32"], sort_keys=True)
        name = re.sub(r"\W+", "-", folder.resolve().name)[:40]
        return f"caches/{name}-{hashlib.sha256(kind.encode()).hexdigest()[:8]}"

    def _pooled(self, path: str, pixels: np.ndarray, objects: Objects, categories: list[str], origin: Origin) -> Photo:
        features = self._loop.photo(self._networks, pixels, objects.box)
        return self._photo(path, pixels, objects.replace(region=np.arange(len(objects))), categories, origin, features)

    def _photo(
        self,
        path: str,
        pixels: np.ndarray,
        objects: Objects,
        categories: list[str],
        origin: Origin,
        features: ImageFeatures,
    ) -> Photo:
        images = Images(id=[path], key=[path], size=[pixels.shape[1::-1]])
        annotations = AnnotationSet(name="photo", images=images, objects=objects, categories=categories)
        source = _InMemory(features)
        return Photo(path, annotations, np.arange(len(objects)), source, self.recipes, origin, lambda: pixels)

    @cached_property
    def _networks(self) -> list[Network]:
        """The R-CNN first, because it may detect."""
        hubs = {tap: recipe for tap, recipe in self.recipes.items() if hub.is_hub(recipe)}
        networks = [Network(hub.recorded(recipe), recipe.precision, {tap: recipe}) for tap, recipe in hubs.items()]
        if self._rcnn is None:
            return networks
        recipes = {tap: recipe for tap, recipe in self.recipes.items() if tap not in hubs}
        return [Network(self._rcnn, next(iter(recipes.values())).precision, recipes), *networks]

    @cached_property
    def _rcnn(self) -> "DetectorSpec | None":
        recipes = [recipe for recipe in self.recipes.values() if not hub.is_hub(recipe)]
        if not recipes:
            return None
        from roicache.extract.backbones.rcnn.spec import recorded

        spec = recorded(min(recipes, key=lambda recipe: "detector" in recipe.source), self.detector, self.weights)
        for recipe in recipes:
            found = dataclasses.replace(recipe, model=dict(spec.identity))
            recipe.require_same(found, "The run", "It cannot use this detector.")
        return spec

    @property
    def _detecting_rcnn(self) -> "DetectorSpec | None":
        return self._rcnn if self._rcnn and self._rcnn.has_heads and not self.detections else None

    @cached_property
    def _hub_spec(self) -> HubDetectorSpec:
        spec = HubDetectorSpec.resolve(self.detections or DEFAULT_DETECTOR)
        reason = "The run's R-CNN is only a trunk, so boxes" if self._rcnn and not self.detections else "Boxes"
        learned = ", which was trained on COCO" * (spec.trained_on == "COCO")
        say(f"{reason} come from {spec.source.removeprefix(HUB)}{learned}.")
        return spec

    @cached_property
    def _hub_detector(self) -> HubDetector:
        return HubDetector(self._hub_spec, self.device, self.precision)


def _objects(boxes: np.ndarray, **columns: np.ndarray) -> Objects:
    return Objects(image=np.zeros(len(boxes)), box=boxes, **columns)


def checked_boxes(boxes: Sequence[Box], pixels: np.ndarray) -> np.ndarray:
    """[N, 4] within the photo."""
    height, width = pixels.shape[:2]
    if len(boxes) > MAX_BOXES:
        raise PhotoError(f"{len(boxes):,} boxes are more than the limit of {MAX_BOXES:,}.")
    checked = np.zeros((len(boxes), 4))
    for row, box in enumerate(boxes):
        try:
            x1, y1, x2, y2 = checked[row] = [float(value) for value in box[:4]]  # type: ignore[arg-type]
        except (ValueError, TypeError):
            shown = ",".join(map(str, box)) if isinstance(box, list | tuple) else box
            raise PhotoError(f"A box is X1,Y1,X2,Y2[,CATEGORY], not {shown}.") from None
        if not (max(x1, 0) < min(x2, width) and max(y1, 0) < min(y2, height)):
            raise PhotoError(
                f"The box {x1:g},{y1:g},{x2:g},{y2:g} (X1,Y1,X2,Y2) covers nothing of this {width}x{height} photo."
            )
    if len(checked) and checked.max() <= 1 < min(width, height):
        raise PhotoError("A box is given in pixels, but these lie within one pixel. Are they shares of the photo?")
    return geometry.clip(checked, (width, height))
