"""From recipes to the backbones that made them. Nothing is looked up or hashed until there is work for it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from roicache.cache_schema.recipe import Recipe, fingerprint

from .backbones.hub import spec as hub
from .backbones.protocol import BackboneSpec
from .workers.jobs import Network

if TYPE_CHECKING:
    from .backbones.rcnn.spec import DetectorSpec


def is_rcnn(recipe: Recipe) -> bool:
    return "detector" in recipe.source


def is_computable(recipe: Recipe) -> bool:
    """One's own features and imported ones are not."""
    return is_rcnn(recipe) or hub.is_hub(recipe)


def recipe_of(spec: BackboneSpec, precision: str = "fp32") -> Recipe:
    """Without taps."""
    return Recipe(
        taps={}, model={**spec.identity}, precision=precision, trained_on=spec.trained_on, source={**spec.source}
    )


class Backbones:
    """`detector` and `weights` are for an R-CNN whose files have moved."""

    def __init__(self, detector: str | None = None, weights: str | None = None) -> None:
        self._moved = detector, weights
        self._specs: dict[tuple[str, tuple[str, ...]], BackboneSpec] = {}

    def add(self, specs: Iterable[BackboneSpec]) -> None:
        for spec in specs:
            self._specs[fingerprint(spec.identity), spec.taps if isinstance(spec, hub.HubSpec) else ()] = spec

    def spec(self, recipe: Recipe) -> BackboneSpec:
        key = fingerprint(recipe.model), () if is_rcnn(recipe) else tuple(recipe.taps)
        if key not in self._specs:
            spec: BackboneSpec = self.rcnn(recipe) if is_rcnn(recipe) else hub.recorded(recipe)
            owner = f"The tap {next(iter(recipe.taps))}" if recipe.taps else "The cache's detector"
            recipe.require_same(
                dataclasses.replace(recipe, model={**spec.identity}), owner, "Give the files that it had."
            )
            self._specs[key] = spec
        return self._specs[key]

    def rcnn(self, recipe: Recipe) -> "DetectorSpec":
        from .backbones.rcnn.spec import DetectorSpec, recorded

        known = self._specs.get((fingerprint(recipe.model), ()))
        return known if isinstance(known, DetectorSpec) else recorded(recipe, *self._moved)

    def networks(self, recipes: Mapping[str, Recipe], detector: Recipe | None = None) -> list[Network]:
        """One for each backbone and precision among these taps. The detector's comes first."""
        groups: dict[tuple[int, str], tuple[BackboneSpec, dict[str, Recipe]]] = {}
        for recipe in (*([detector] if detector else ()), *recipes.values()):
            spec = self.spec(recipe)
            groups.setdefault((id(spec), recipe.precision), (spec, {}))[1].update(recipe.by_tap())
        return [Network(spec, precision, taps) for (_, precision), (spec, taps) in groups.items()]
