"""Extraction's settings. Each field is a flag and a config-file key. Imports nothing heavy, so `--help` is quick."""

from dataclasses import dataclass
from typing import Literal

from roicache.runtime.families import FAMILIES
from roicache.runtime.fields import device_setting, setting

MANTISSA_BITS = 3
COMPACT_STEP = 0.09  # as exact as three mantissa bits
_DATASETS = f"Comma-separated, from: {', '.join(FAMILIES)}."
_FOLDERS = "data/refcoco, data/vg or data/vrd"
_KEEP = "Raw VG: keep this many {}; 0 keeps all."


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    dataset: str = setting("refcoco", _DATASETS)
    data: str | None = setting(None, f"The dataset's folder.  [default: {_FOLDERS}]")
    limit: int | None = setting(None, "Use only this many images of each dataset.", 1)
    max_objects: int = setting(200, _KEEP.format("object names"), 0)
    max_predicates: int = setting(100, _KEEP.format("predicates"), 0)


@dataclass(frozen=True, kw_only=True)
class DetectorSettings:
    detector: str | None = setting(
        None,
        "A built-in name, a zoo model's name or an MMDetection config file.  "
        "[default: faster-rcnn-vgg16 for VG and VRD, else faster-rcnn-r50-c4]",
    )
    weights: str | None = setting(
        None, "A path, a URL, hf://REPO[/FILE], or `zoo` for the zoo's COCO weights.  [default: an ImageNet trunk]"
    )
    short_side: int | None = setting(None, "Resize images to this short side.  [default: the config's]", 16, 4096)
    override: tuple[str, ...] = setting((), "KEY=VALUE in the detector's config; may be repeated.")


@dataclass(frozen=True, kw_only=True)
class ExtractSettings(DetectorSettings):
    """What is left out is taken from the cache, where that has recorded it."""

    dataset: str | None = setting(None, f"{_DATASETS}  [default: without --data, the cache's sets; else refcoco]")
    data: str | None = setting(None, f"The dataset's folder.  [default: the set's own, else {_FOLDERS}]")
    limit: int | None = setting(None, "A trial on this many images of each dataset. A fuller set is kept.", 1)
    max_objects: int | None = setting(None, _KEEP.format("object names") + "  [default: the set's, else 200]", 0)
    max_predicates: int | None = setting(None, _KEEP.format("predicates") + "  [default: the set's, else 100]", 0)
    cache: str | None = setting(None, "A folder or s3:// URL.  [default: caches/refcoco, caches/vg or caches/vrd]")
    taps: str | None = setting(
        None,
        "Comma-separated, from c3, c4, roi512, map and the backbones' names; or none, for annotations alone.  "
        "[default: the cache's, else what the dataset needs]",
    )
    backbone: tuple[str, ...] = setting(
        (), "NAME=SOURCE adds the tap NAME from hf://REPO or a folder; may be repeated."
    )
    pool: Literal["auto", "map", "crop"] = setting(
        "auto", "For --backbone: RoIAlign on its map, or each box's own crop. auto: crop if it has a text tower."
    )
    crop_size: int | None = setting(None, "The side of a crop.  [default: the backbone's]", 32, 1024)
    grid: int | None = setting(None, "Store new taps at N x N; 1 stores a vector.  [default: 7]", 1, 32)
    detect: bool = setting(False, "Also store detections: the R-CNN's own if it has heads, else a default detector's.")
    detections: str | None = setting(
        None, "Also store the boxes of a COCO results file, a MAttNet detections file, or the detector hf://REPO."
    )
    detection_classes: str | None = setting(
        None,
        "What the class ids of --detections mean: coco, coco80, dataset, zero-based, one-based, a file of names, "
        "or names with commas.",
    )
    device: str = device_setting()
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "auto: a tap's own; for a new one, 16-bit if it is fast here and agrees with fp32."
    )
    mantissa_bits: int | None = setting(
        None,
        f"Mantissa bits that features keep; 0 stores exact float32.  [default: the cache's, else {MANTISSA_BITS}]",
        0,
        10,
    )
    codec: Literal["auto", "blosc", "zstd"] = setting(
        "auto", "For new taps: blosc reads faster, zstd is smaller. auto: the cache's, else blosc."
    )
    compact: bool = setting(False, "For new taps: 30% smaller and as exact, but several times as slow to read.")
    workers: int | None = setting(None, "Worker processes.  [default: by the GPUs, the cores and the job's size]", 1)
    scheduler: str | None = setting(None, "Use the Dask cluster at this address.")
    part_images: int | None = setting(None, "Images a part.  [default: 32 to 256, by the job's size]", 1)
    dry_run: bool = setting(False, "Count the work and the disk that it needs, and write nothing.")
