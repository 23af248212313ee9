"""Whether a cached set still describes the files that it was read from. Only their sizes and times are looked at."""

from pathlib import Path

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, Images
from roicache.cache_schema.pixels import NO_FILE, content_key
from roicache.cache_schema.reader import Cache
from roicache.runtime.threads import prefetch

from .datasets import annotations_changed
from .inputs import source_of

_BLOCK, _THREADS = 512, 8


def staleness(cache: Cache, name: str, data: str | None = None, limit: int | None = None) -> str | None:
    """Why `extract` would change the set, to follow its name in a sentence; None if it would not.

    A cache is self-contained, so files that are gone are no reason.
    """
    stored = cache.sets[name]
    if not stored.root:
        return None
    source = source_of(stored)
    if data and Path(data).expanduser().resolve() != Path(source).resolve():
        return f"was read from {source}"
    if limit and limit > stored.counts["images"] and "limited_from" in stored.notes:
        return f"holds only {stored.counts['images']:,} images"
    if annotations_changed(stored.notes):
        return "has annotation files that have changed"
    if (found := cache.sets.get(name + DETECTIONS_SUFFIX)) and annotations_changed(found.notes):
        return "has a detections file that has changed"
    if Path(stored.root).is_dir() and (changed := _changed_photos(stored.root, stored.images())):
        return f"has {changed:,} photos that have changed" if changed > 1 else "has a photo that has changed"
    return None


def _changed_photos(root: str, images: Images) -> int:
    def has_changed(file: str, key: str, stamp: str, error: str) -> bool:
        path = Path(root, file)
        try:
            status = path.stat()
            if key.endswith(NO_FILE) or stamp.endswith(f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"):
                return False
            if not key:
                return "missing" in error or "No such file" in error
            return content_key(path.read_bytes()) != key.partition("-")[0]
        except OSError:
            return False

    def count(start: int) -> int:
        block = images.take(slice(start, start + _BLOCK))
        return sum(map(has_changed, block.file, block.key, block.stamp, block.error))

    return sum(prefetch(count, range(0, len(images), _BLOCK), _THREADS, _THREADS))
