"""What the weights behind a result have seen: those that made its features, and those that found its boxes."""

from collections.abc import Iterable

from roicache.cache_schema.annotations import AnnotationSet
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MEAN_SUFFIX

from .metrics import Provenance


def provenance(cache: Cache, taps: Iterable[str], dataset: str, detections: AnnotationSet | None = None) -> Provenance:
    """For results on `dataset` by a model that reads `taps`, on the annotated boxes or on `detections`."""
    recipes = [cache.recipes[tap.removesuffix(MEAN_SUFFIX)] for tap in taps]
    seen: list[str] = [recipe.trained_on_for(dataset) for recipe in recipes]
    notes = [str(note) for recipe in recipes if (note := recipe.source.get("trained_on_note"))]
    if not recipes:
        notes.append("The model reads no features of the pixels.")
    origin = Provenance()
    if detections is not None:
        stated = detections.notes  # empty for a set that a user handed to `write_features`
        origin["boxes"] = str(stated.get("detections_file") or stated.get("detector") or "elsewhere")
        seen.append(trained_on := str(stated.get("trained_on", "unknown")))
        known = {"unknown": "what their detector was trained on is unknown", "leak-free": "it is leak-free"}
        notes.append(
            f"Detected boxes come from {origin['boxes']}; {known.get(trained_on, f'it was trained on {trained_on}')}."
        )
    # The worst decides: a known leak, then a possible one.
    origin["trained_on"] = max(seen, key=lambda name: (name == "COCO", name != "leak-free"), default="leak-free")
    origin["notes"] = list(dict.fromkeys(notes))
    return origin
