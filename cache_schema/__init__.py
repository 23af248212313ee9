"""The cache: its format, records, geometry, writer, reader and verification."""

from roicache.runtime.errors import DamagedCacheError, InputError, RecipeError, RoicacheError

from .annotations import AnnotationSet, Expressions, Images, Objects, Relationships
from .cleanup import gc, remove
from .ids import region_ids
from .own_features import write_features
from .reader import Cache
from .recipe import Recipe
from .store.verification import verify

__all__ = [
    "AnnotationSet",
    "Cache",
    "DamagedCacheError",
    "Expressions",
    "Images",
    "InputError",
    "Objects",
    "Recipe",
    "RecipeError",
    "Relationships",
    "RoicacheError",
    "gc",
    "region_ids",
    "remove",
    "verify",
    "write_features",
]
