"""`export`: choose a set's boxes, and stream their features into a draft that becomes the file when whole."""

import dataclasses
import re
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TypedDict

import msgspec
import numpy as np

from roicache.cache_schema.annotations import DETECTIONS_SUFFIX, AnnotationSet
from roicache.cache_schema.reader import Cache
from roicache.cache_schema.recipe import MEAN_SUFFIX, fingerprint, tap_of
from roicache.runtime.errors import InputError, unknown_name
from roicache.runtime.families import FAMILIES, default_cache
from roicache.runtime.files import LOCK_FILE, locked, publish, write_atomically
from roicache.runtime.terminal import progress, say
from roicache.runtime.threads import prefetch

from ..datasets.files import clean_split
from .records import ImageRecord
from .settings import ExportSettings
from .writers import LMDB_KEYS, SCORE_THRESHOLD, WRITERS, Contents, LayoutWriter

_BLOCK_VALUES = 4 << 20  # a block is read, written and synced as one
_PROGRESS_FILE = "roicache-export.json"


class Exported(TypedDict):
    out: str
    layout: str
    set: str
    tap: str
    images: int
    regions: int
    categories: list[str]  # what the class ids mean
    remarks: list[str]


class _Progress(msgspec.Struct):
    job: str
    images: int = 0
    position: int = 0


def export_features(settings: ExportSettings) -> Exported:
    layouts, box_range = WRITERS[settings.format], _box_range(settings.boxes)
    automatic = "lxmert" if box_range and settings.format == "tsv" else next(iter(layouts))
    if (layout := automatic if settings.layout == "auto" else settings.layout) not in layouts:
        raise InputError(f"--format {settings.format} has no layout {layout}. It has: {', '.join(layouts)}.")
    cache = Cache(settings.cache or _default_cache(settings))
    dataset = cache.annotations(_set_name(cache, settings))
    tap = _tap(cache, dataset.name, settings.tap)
    images, objects, remarks = _choose(dataset, settings.split, box_range)
    contents = Contents(
        names=_names(dataset, images, settings.name_by, layout),
        counts=np.array([len(rows) for rows in objects]),
        sizes=dataset.images.size[images],
        channels=cache.taps[tap][-1],
        box_range=box_range,
    )

    def read(block: range) -> list[ImageRecord]:
        table = dataset.objects.take(np.concatenate(objects[block.start : block.stop]))
        columns = (table.box, cache.read(tap + MEAN_SUFFIX, table.region), table.category, table.score)
        pieces = zip(*(np.split(values, contents.counts[block].cumsum()[:-1]) for values in columns))
        return [
            ImageRecord(name=contents.names[i], size=tuple(size), boxes=b, features=f, classes=c, scores=s)
            for i, size, (b, f, c, s) in zip(block, contents.sizes[block].tolist(), pieces)
        ]

    out = Path(settings.out or f"exports/{dataset.name}-{tap}.{settings.format}").expanduser().absolute()
    options = dataclasses.asdict(settings) | {"overwrite": None, "out": None}
    job = fingerprint([options, cache.sets[dataset.name].digest, cache.recipes[tap].fingerprint])
    _write(lambda path: layouts[layout](path, contents), out, job, read, settings.overwrite)
    if cache.taps[tap][:2] != (1, 1):
        remarks.append(f"{tap} is a grid, and these readers take one vector a box: its mean was written.")
    return Exported(
        out=str(out),
        layout=layout,
        set=dataset.name,
        tap=tap,
        images=len(images),
        regions=int(contents.counts.sum()),
        categories=dataset.categories,
        remarks=remarks,
    )


def _box_range(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})(?:\s*[-–]\s*(\d{1,9}))?\s*", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise InputError(f"--boxes takes a count such as 36, or a range such as 10-100, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _default_cache(settings: ExportSettings) -> str:
    if (name := (settings.dataset or settings.set or "").removesuffix(DETECTIONS_SUFFIX)) in FAMILIES:
        return default_cache(name)
    found = sorted(str(path.parent) for path in Path("caches").glob("*/zarr.json"))
    return _only(found or [default_cache("refcoco")], "caches/ holds several caches", "--cache")


def _only(choices: list[str], problem: str, flag: str) -> str:
    if not choices:
        raise InputError(f"There is nothing to export: the cache has nothing that {flag} could name.")
    if len(choices) > 1:
        raise InputError(f"{problem}. Choose with {flag}: {', '.join(choices)}.")
    return choices[0]


def _set_name(cache: Cache, settings: ExportSettings) -> str:
    datasets = [name for name in cache.sets if not name.endswith(DETECTIONS_SUFFIX)] or list(cache.sets)
    name = settings.set or settings.dataset or _only(datasets, f"{cache.url} has several sets", "--set")
    if not settings.boxes or name not in cache.sets or name.endswith(DETECTIONS_SUFFIX):
        return name
    if name + DETECTIONS_SUFFIX in cache.sets:
        return name + DETECTIONS_SUFFIX
    if "imported_from" not in cache.sets[name].notes:
        raise InputError(f"--boxes chooses among detections, and {name} has none. Add them with `extract --detect`.")
    return name


def _tap(cache: Cache, name: str, wanted: str | None) -> str:
    taps = [tap for tap in cache.taps_of(name) if tap in cache.region_taps]
    if wanted and tap_of(wanted) not in taps:
        raise unknown_name(f"region tap of the set {name}:", wanted, taps)
    return tap_of(wanted or _only(taps, f"{name} has several taps", "--tap"))


def _choose(
    dataset: AnnotationSet, splits: str | None, box_range: tuple[int, int] | None
) -> tuple[np.ndarray, list[np.ndarray], list[str]]:
    """The rows of the images to write, the rows of each one's objects, and what to say about the others."""
    wanted = [clean_split(split) for split in splits.split(",")] if splits else sorted(set(dataset.images.split))
    if unknown := set(wanted) - set(dataset.images.split):
        raise unknown_name("split", min(unknown), sorted(set(dataset.images.split)))
    asked = np.flatnonzero(np.isin(dataset.images.split, wanted))
    images = np.array([i for i in asked if dataset.images.key[i] and len(dataset.objects_by_image[i])], int)
    if not len(images):
        raise InputError(f"{dataset.name} has no readable image with a box.")
    objects, remarks = [dataset.objects_by_image[image] for image in images], []
    if len(images) < len(asked):
        remarks.append(f"{len(asked) - len(images):,} images have no box or could not be read, and were left out.")
    if box_range:
        objects = [_surest(dataset, rows, *box_range) for rows in objects]
        if few := sum(len(rows) < box_range[0] for rows in objects):
            remarks.append(f"{few:,} images have fewer than {box_range[0]} detections in the cache, and got them all.")
    return images, objects, remarks


def _surest(dataset: AnnotationSet, rows: np.ndarray, least: int, most: int) -> np.ndarray:
    """bottom-up-attention's rule: each box once, with its best class; those that are sure enough, within the range."""
    rows = rows[np.argsort(-dataset.objects.score[rows], kind="stable")]
    rows = rows[np.sort(np.unique(dataset.objects.region[rows], return_index=True)[1])]
    return rows[: np.clip((dataset.objects.score[rows] >= SCORE_THRESHOLD).sum(), least, most)]


def _names(dataset: AnnotationSet, images: np.ndarray, name_by: str, layout: str) -> list[str]:
    names: list[str] = dataset.images.id[images].tolist()
    if name_by == "stem":
        names = [PurePosixPath(file).stem or name for name, file in zip(names, dataset.images.file[images])]
        names = [re.sub("^COCO_", "coco_", name) for name in names] if layout == "uniter" else names
    ((commonest, count),) = Counter(names).most_common(1)
    if count > 1:
        raise InputError(f"{count} images would all be called {commonest!r}. Try another --name-by.")
    if odd := [name for name in names if not re.fullmatch(r"[^\t\r\n\0]+", name) or name in LMDB_KEYS]:
        raise InputError(f"An image cannot be called {odd[0]!r} in these files. Try another --name-by.")
    return names


def _write(
    writer_at: Callable[[Path], LayoutWriter],
    out: Path,
    job: str,
    read: Callable[[range], list[ImageRecord]],
    overwrite: bool,
) -> None:
    draft = out.with_name(f"{out.name}.partial")
    record, staging = draft / _PROGRESS_FILE, draft / "files"
    _replaced_files(writer_at(out), overwrite)
    if (
        draft.is_dir()
        and any(not p.name.startswith((_PROGRESS_FILE, LOCK_FILE)) for p in draft.iterdir())
        and not record.exists()
    ):
        raise InputError(f"{draft} is in the way, and is not an unfinished export. Move it, or use another --out.")
    writer = writer_at(staging / out.name)
    total = len(writer.contents.names)
    with locked(draft):
        done = msgspec.json.decode(record.read_bytes(), type=_Progress) if record.exists() else _Progress(job)
        if done.job != job or not done.images or not _is_whole_so_far(writer.path, done):
            write_atomically(record, msgspec.json.encode(done := _Progress(job)))
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            writer.start()
        else:
            say(f"Going on after {done.images:,} of {total:,} images.")
        step = max(_BLOCK_VALUES // (int(writer.contents.counts.mean() + 1) * writer.contents.channels), 1)
        blocks = (range(start, min(start + step, total)) for start in range(done.images, total, step))
        with progress("Exporting", total, "images", done.images) as advance:
            for records in prefetch(read, blocks):
                done = _Progress(job, done.images + len(records), writer.write(records, done.images, done.position))
                write_atomically(record, msgspec.json.encode(done))
                advance(len(records))
        if _replaced_files(writer_at(out), overwrite) and out.is_dir():
            out.rename(draft / f"replaced-{job}")  # a folder cannot be renamed onto another
        for path in sorted(staging.iterdir(), key=lambda path: path == writer.path):
            publish(path, out.with_name(path.name))
    shutil.rmtree(draft)


def _is_whole_so_far(path: Path, done: _Progress) -> bool:
    return path.exists() and path.stat().st_size >= done.position


def _replaced_files(writer: LayoutWriter, overwrite: bool) -> list[Path]:
    """Only files that the export writes anew are ever replaced, and only when asked."""
    ours = set(writer.files())
    inside = [path for path in writer.path.rglob("*") if not path.is_dir() or path.is_symlink()]
    existing = sorted(
        {*inside, *filter(Path.exists, ours | {writer.path})}
        - ({writer.path} - ours if writer.path.is_dir() else set())
    )
    if foreign := [path for path in existing if path not in ours or path.is_dir()]:
        raise InputError(f"{foreign[0]} is in the way, and this export would not write it. Use another --out.")
    if existing and not overwrite:
        raise InputError(f"{existing[0]} exists. Use another --out, or --overwrite to replace it.")
    return existing
