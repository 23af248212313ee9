"""The public route for one's own features."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from roicache.runtime.errors import InputError

from . import boxes
from .annotations import DETECTIONS_SUFFIX, AnnotationSet, Images, Objects
from .reader import Cache
from .recipe import MAP_TAP, Recipe
from .store.encoding import EncodedImage, ImageFeatures, encode
from .store.sets import StoredSet, check_set_name
from .store.snapshot import Snapshot
from .store.storage import Location
from .tables import group_rows
from .writer import holding

FeatureFunction = Callable[[Path, Objects], Mapping[str, ArrayLike]]


def write_features(location: Location, annotations: AnnotationSet, features: FeatureFunction, recipe: Recipe) -> Cache:
    """Cache your own features for a set, in a new cache or as more taps of an existing one.

    `features(image file, objects)` returns [len(objects), H, W, C] values, or [len(objects), C] vectors, for each tap
    of the recipe. It is called only for regions that lack them.
    """
    check_set_name(annotations.name)
    if MAP_TAP in recipe.taps:
        raise InputError(f"`write_features` stores region taps only, not `{MAP_TAP}`.")
    with holding(location) as writer:
        snapshot = writer.add([recipe])
        annotations = _with_keys(annotations, snapshot.sets.get(annotations.name))
        writer.start()
        writer.write_encoded(_computed(annotations, features, list(recipe.taps), snapshot), recipe.taps)
        writer.commit([annotations])
    return Cache(location)


def _computed(
    annotations: AnnotationSet, features: FeatureFunction, taps: list[str], snapshot: Snapshot
) -> Iterator[EncodedImage]:
    images, ids = annotations.images, annotations.region_ids()
    distinct = np.sort(np.unique(ids, return_index=True)[1])  # two entries may be copies of one file
    numbers = snapshot.find(ids[distinct])
    has = np.all([snapshot.has(tap, numbers) for tap in (None, *taps)], axis=0)
    lacking = distinct[~has & (ids[distinct] >= 0)]
    for image, rows in enumerate(group_rows(annotations.objects.image[lacking], len(images))):
        if not len(rows):
            continue
        objects = annotations.objects.take(lacking[rows]).replace(region_id=ids[lacking[rows]])
        box, found = objects.box.copy(), features(Path(annotations.root, images.file[image]), objects) if taps else {}
        try:
            if not isinstance(found, Mapping):
                raise InputError(f"The function must return {{tap: values}}, not a {type(found).__name__}.")
            values = ImageFeatures(key=images.key[image], boxes=box, taps={t: np.asarray(v) for t, v in found.items()})
            encoded = encode(values, {tap: snapshot.recipes[tap] for tap in taps})
        except InputError as error:
            file = f" ({images.file[image]})" if images.file[image] else ""
            raise InputError(f"Image {images.id[image]}{file} of {annotations.name}: {error}") from None
        yield encoded


class _Identity(NamedTuple):
    key: str
    size: tuple[int, ...]
    stamp: str = ""
    error: str = ""


def _with_keys(annotations: AnnotationSet, stored: StoredSet | None) -> AnnotationSet:
    """An image that the cache's set of this name has keeps its key, so that a new tap joins the regions there."""
    from .pixels import NO_FILE, content_key, stored_size

    old, root = stored.images() if stored else Images(), str(annotations.root)
    identities = map(_Identity, old.key, map(tuple, old.size.tolist()), old.stamp, old.error)
    known = dict(zip(zip(old.id, old.file), identities))
    dataset = annotations.name.removesuffix(DETECTIONS_SUFFIX)
    is_same_folder = stored is not None and stored.root == root

    def identify(image_id: str, file: str, size: tuple[int, ...], error: str) -> _Identity:
        path = Path(root, file)
        key = content_key(path.read_bytes()) if path.is_file() else ""
        if before := known.get((image_id, file)):
            is_still_absent = not key and is_same_folder and (not all(size) or size == before.size)
            if (is_still_absent or key == before.key.partition("-")[0]) if before.key else error and is_same_folder:
                return before
        size = size if all(size) or not key else stored_size(path) or size
        if not all(size):
            raise InputError(f"{annotations.name}: image {image_id} has neither a readable file nor a stated size.")
        # All that tells it from another absent image. Two sets share one only if they name the same file.
        described = (path.as_posix() if file else (root, dataset), image_id, size)
        return _Identity(key or content_key(repr(described).encode()) + NO_FILE, size)

    images, objects = annotations.images, annotations.objects
    found = map(identify, images.id, images.file, map(tuple, images.size.tolist()), images.error)
    images = images.replace(**dict(zip(_Identity._fields, zip(*found))))
    clipped = boxes.clip(objects.box, images.size[objects.image].clip(min=1))
    box = np.where((images.key != "")[objects.image, None], clipped, objects.box)
    return annotations.replace(images=images, objects=objects.replace(box=box), root=root)
