"""Many questions at once: one for each photo of a cache, or those of a file."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet
from roicache.cache_schema.pixels import load_pixels
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import Recipe
from roicache.extract.datasets.files import file_stamp, read_rows
from roicache.runtime.errors import InputError

from ..text.words import words
from .extractor import Choose
from .records import Box, Photo, PhotoError, origin_of


@dataclass(frozen=True)
class Question:
    image: str  # as its line of the answers names it
    sentence: str | None
    id: str | int | None
    content: str  # equal for the same photo with the same boxes, and only then
    open: Callable[[], Photo]


class _Row(msgspec.Struct):
    image: str
    sentence: str | None = None
    text: str | None = None  # as `custom` datasets call it
    boxes: list[list[float | str | None]] | None = None
    id: str | int | None = None


def file_questions(
    path: Path, sentence: str | None, needs_sentence: bool, open_photo: Callable[[Path, Sequence[Box]], Photo]
) -> list[Question]:
    """`sentence` is for the rows that have none. A relative path starts at the file's folder, or else at this one."""
    questions = []
    for where, row in read_rows(path, _Row):
        asked = row.sentence or row.text or sentence
        if needs_sentence and not words(asked or ""):
            raise InputError(f'{where} has no "sentence" with words. Add it, or give one sentence for all photos.')
        written = Path(row.image.strip().replace("\\", "/").replace("\0", "")).expanduser()
        image = next((place for place in (path.parent / written, written) if file_stamp(place)), path.parent / written)
        content = repr((str(image), file_stamp(image), row.boxes))
        opening = functools.partial(open_photo, image, row.boxes or ())
        questions.append(Question(row.image, asked if needs_sentence else None, row.id, content, opening))
    if not questions:
        raise InputError(f"{path} has no rows.")
    return questions


def cache_questions(
    cache: Cache, recipes: Mapping[str, Recipe], dataset: str | None, sentence: str | None, choose: Choose
) -> list[Question]:
    """A set's annotated boxes are the candidates, or else its detections. A photo of several sets is asked once."""
    names = [name for name in cache.sets if not name.endswith(DETECTIONS_SUFFIX)]
    questions: dict[str, Question] = {}
    for name in [name.strip() for name in dataset.split(",")] if dataset else names:
        annotations = cache.annotations(name)
        if not len(annotations.objects) and name + DETECTIONS_SUFFIX in cache.sets:
            annotations = cache.annotations(name + DETECTIONS_SUFFIX)
        state = cache.sets[annotations.name].digest + "".join(recipe.fingerprint for recipe in recipes.values())
        images = annotations.images
        for image, (image_id, file, key) in enumerate(zip(images.id, images.file, images.key)):
            path = str(Path(annotations.root, file)) if file else image_id
            opening = functools.partial(_cached_photo, cache, recipes, annotations, image, path, choose)
            questions.setdefault(path, Question(path, sentence, image_id, f"{state} {image} {key}", opening))
    if not questions:
        raise InputError(f"The cache {cache.url} holds no photos.")
    return list(questions.values())


def _cached_photo(
    cache: Cache, recipes: Mapping[str, Recipe], annotations: AnnotationSet, image: int, path: str, choose: Choose
) -> Photo:
    key, rows = annotations.images.key[image], annotations.objects_by_image[image]
    if not key:
        raise PhotoError(annotations.images.error[image] or f"{path} was not read")
    origin, rows = origin_of(annotations.name, annotations.notes), rows[~annotations.objects.crowd[rows]]
    if origin:
        rows = choose(annotations.objects, rows)
    return Photo(path, annotations, rows, cache, recipes, origin, lambda: load_pixels(Path(path), key))
