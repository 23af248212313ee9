"""Small relationship sets whose right answers are known, written straight into a cache."""

import numpy as np

from roicache import AnnotationSet, Images, Objects, Recipe, Relationships, write_features
from roicache.cache_schema import boxes

CATEGORIES = ["man", "horse", "hat", "tree"]
PREDICATES = ["rides", "wears", "feeds"]
TAPS = {"grid": (3, 3, 6), "small": (2, 2, 4), "vector": (1, 1, 5)}


def farm(images=48, seed=0, name="farm", predicates=PREDICATES):
    """In each image a man wears a hat and rides or feeds a horse, as his features say. A tree stands by."""
    random, first = np.random.default_rng(seed), 4 * np.arange(images)
    corners = (np.arange(4)[:, None] * [50, 0] + random.uniform(0, 9, (images, 4, 2))).reshape(-1, 2)
    return AnnotationSet(
        name=name,
        images=Images(
            id=np.arange(images),
            file=[f"{number}.jpg" for number in range(images)],
            size=[(200, 60)] * images,
            split=np.where(np.arange(images) % 4, "train", "test"),
        ),
        objects=Objects(
            image=np.arange(images).repeat(4),
            box=boxes.to_xyxy(np.column_stack([corners, np.full_like(corners, 40)]), "xywh"),
            category=np.tile(np.arange(4), images),
            id=np.arange(4 * images),
        ),
        relationships=Relationships(
            subject=first.repeat(2),
            object=np.column_stack([first + 1, first + 2]).ravel(),
            predicate=np.column_stack([2 * _feeds(first), np.ones(images)]).ravel(),
        ),
        categories=CATEGORIES,
        predicates=predicates,
    )


def _feeds(object_id):
    return object_id // 4 % 3 == 0


def write(location, dataset):
    """Every tap shows an object's class. Only `vector` shows what the man does."""

    def features(path, objects):
        shown = np.column_stack([np.eye(4)[objects.id % 4], _feeds(objects.id), np.zeros(len(objects))])
        taps = {tap: np.tile(shown[:, None, None, : shape[2]], (1, *shape[:2], 1)) for tap, shape in TAPS.items()}
        taps["grid"][..., 4:] = np.random.default_rng(objects.id).normal(0, 0.1, (len(objects), 3, 3, 2))
        return taps

    return write_features(location, dataset, features, Recipe(taps=TAPS))
