"""Settings of `export` and `import`. Imports nothing heavy, so `--help` is quick."""

from dataclasses import dataclass
from typing import Literal

from roicache.runtime.fields import setting


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    cache: str | None = setting(None, "A folder or s3:// URL.  [default: the dataset's, or the only one in caches/]")
    dataset: str | None = setting(None, "Take this dataset's set, and its default cache.")
    set: str | None = setting(None, "The set to write.  [default: the cache's only dataset]")
    split: str | None = setting(None, "Comma-separated splits to write.  [default: all]")
    tap: str | None = setting(None, "A grid is written as its mean.  [default: the set's only tap]")
    format: Literal["tsv", "npz", "hdf5", "lmdb"] = setting("tsv", "The kind of file.")
    layout: Literal["auto", "bottom-up", "lxmert", "mmf", "uniter"] = setting(
        "auto", "Who will read it. tsv: bottom-up, or lxmert (auto with --boxes). lmdb: mmf, or uniter."
    )
    boxes: str | None = setting(None, "N or MIN-MAX detections an image, by bottom-up-attention's rule.")
    name_by: Literal["id", "stem"] = setting("id", "Name images by their id, or by their file's stem.")
    out: str | None = setting(None, "The file or folder to write.  [default: exports/SET-TAP.FORMAT]")
    overwrite: bool = setting(False, "Replace an earlier export at --out.")


@dataclass(frozen=True, kw_only=True)
class ImportSettings:
    cache: str | None = setting(None, "A folder or s3:// URL.  [default: the dataset's, else caches/imported]")
    dataset: str | None = setting(None, "A set of the cache whose images the file describes.")
    set: str | None = setting(None, "The new set's name.  [default: DATASET.detections, else the file's stem]")
    tap: str = setting("imported", "The features' name in the cache.")
    classes: str | None = setting(None, "Names of the class ids from 0: a file, or names with commas.")
    float32: bool = setting(False, "Store exact float32 values, not float16.")
    skip_damaged: bool = setting(False, "Leave out damaged entries. A torn last row is always left out.")
    overwrite: bool = setting(False, "Replace a set of that name that came from elsewhere.")
