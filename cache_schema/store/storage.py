"""Where a cache's bytes live: a folder or an S3 prefix. Paths are relative and use `/`."""

import contextlib
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from roicache.runtime import files
from roicache.runtime.errors import InputError, RoicacheError
from roicache.runtime.threads import usable_cores

if TYPE_CHECKING:
    import s3fs

Location = str | os.PathLike[str]
_OWN_FILE = re.compile(r"zarr\.json(\.[0-9a-f]{8}\.draft)?|c(\.0)+")  # all that a cache is made of


class Storage(ABC):
    """Reading something absent raises FileNotFoundError."""

    url: str
    read_threads: int
    is_remote: bool

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def read_ranges(self, path: str, starts: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
        """One result per range, shorter than asked where the file ends early."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def children(self, path: str) -> list[str]:
        """Sorted names in a folder; none if it is absent."""

    @abstractmethod
    def create(self, path: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """A new file, durable once closed."""

    @abstractmethod
    def publish(self, path: str, data: bytes) -> None:
        """Write atomically and durably."""

    @abstractmethod
    def own_files(self, path: str) -> dict[str, int]:
        """The sizes of the files at or under `path` that a cache would write, by path."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete `own_files`, and the folders that are then empty. A user's files among them stay."""

    def sync_folders(self, paths: Sequence[str]) -> None:  # noqa: B027 (object stores have no folders)
        """Make the names of these files survive a power cut."""

    def free_bytes(self) -> float:
        return float("inf")

    def lock(self) -> contextlib.AbstractContextManager[bool]:
        """Hold the cache for writing. Yields whether other writers are really kept out."""
        return contextlib.nullcontext(False)


class LocalStorage(Storage):
    is_remote = False

    def __init__(self, root: Location) -> None:
        self.root = Path(root).expanduser().absolute()
        self.url = str(self.root)
        self.read_threads = min(usable_cores(), 16)

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def read_ranges(self, path: str, starts: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
        # Opened for every read, so that no handle crosses a fork and thousands of shards need no handle each.
        handle = os.open(f"{self.url}/{path}", os.O_RDONLY)
        try:
            return [os.pread(handle, length, start) for start, length in zip(starts, lengths)]
        finally:
            os.close(handle)

    def size(self, path: str) -> int:
        return (self.root / path).stat().st_size

    def children(self, path: str) -> list[str]:
        folder = self.root / path
        return sorted(child.name for child in folder.iterdir()) if folder.is_dir() else []

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            yield file
        files.sync(target)

    def publish(self, path: str, data: bytes) -> None:
        files.write_atomically(self.root / path, data)
        self.sync_folders([path])

    def sync_folders(self, paths: Sequence[str]) -> None:
        for folder in {parent for path in paths for parent in Path(path).parents}:
            files.sync(self.root / folder)

    def own_files(self, path: str) -> dict[str, int]:
        target = self.root / path
        found = (file for file in (target, *target.rglob("*")) if _OWN_FILE.fullmatch(file.name) and file.is_file())
        return {file.relative_to(self.root).as_posix(): file.stat().st_size for file in found}

    def remove(self, path: str) -> None:
        for file in sorted(self.own_files(path), key=lambda file: file.count("/")):  # the record first
            (self.root / file).unlink(missing_ok=True)
        for folder, _, _ in os.walk(self.root / path, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()

    def free_bytes(self) -> float:
        return shutil.disk_usage(next(p for p in (self.root, *self.root.parents) if p.exists())).free

    @contextlib.contextmanager
    def lock(self) -> Iterator[bool]:
        made = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
        try:
            with files.locked(self.root) as is_exclusive:
                yield is_exclusive
        finally:
            with contextlib.suppress(OSError):  # they are removed only if nothing was put into them
                for folder in made:
                    folder.rmdir()


class S3Storage(Storage):
    """Credentials and endpoint come from the usual AWS variables and files."""

    is_remote = True
    read_threads = 32  # latency, not the CPU, is the limit

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    @contextlib.contextmanager
    def _bucket(self) -> Iterator["s3fs.S3FileSystem"]:
        try:
            import s3fs
            from botocore.exceptions import BotoCoreError
        except ImportError:
            raise InputError("A cache on S3 needs the `s3` extra: pip install s3fs") from None
        try:
            # fsspec keeps one client per process, so this is cheap and safe after a fork.
            yield s3fs.S3FileSystem(use_listings_cache=False)
        except (BotoCoreError, PermissionError) as error:
            raise RoicacheError(f"Cannot use {self.url}: {error}") from error

    def read(self, path: str) -> bytes:
        with self._bucket() as bucket:
            return bucket.cat_file(f"{self.url}/{path}")

    def read_ranges(self, path: str, starts: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
        ends = [start + length for start, length in zip(starts, lengths)]
        with self._bucket() as bucket:
            results = bucket.cat_ranges([f"{self.url}/{path}"] * len(ends), list(starts), ends)
            for result in results:
                if isinstance(result, Exception):
                    raise result
            return results

    def size(self, path: str) -> int:
        with self._bucket() as bucket:
            return bucket.size(f"{self.url}/{path}")

    def children(self, path: str) -> list[str]:
        with self._bucket() as bucket, contextlib.suppress(FileNotFoundError):
            prefix = f"{self.url}/{path}".removeprefix("s3://").rstrip("/")
            # A console's "create folder" leaves an empty object that has the prefix's own name.
            return sorted({name.removeprefix(prefix).strip("/") for name in bucket.ls(prefix)} - {""})
        return []

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        with self._bucket() as bucket, bucket.open(f"{self.url}/{path}", "wb") as file:
            yield file

    def publish(self, path: str, data: bytes) -> None:
        with self._bucket() as bucket:
            bucket.pipe_file(f"{self.url}/{path}", data)

    def own_files(self, path: str) -> dict[str, int]:
        with self._bucket() as bucket:
            found = bucket.find(f"{self.url}/{path}", detail=True)
        sizes = {f"s3://{name}".removeprefix(f"{self.url}/"): entry["size"] for name, entry in found.items()}
        return {file: size for file, size in sizes.items() if _OWN_FILE.fullmatch(file.rpartition("/")[2])}

    def remove(self, path: str) -> None:
        if found := sorted(self.own_files(path), key=lambda file: file.count("/")):
            with self._bucket() as bucket:
                bucket.rm([f"{self.url}/{file}" for file in found])


def open_storage(location: Location) -> Storage:
    text = os.fspath(location)
    if text.startswith("s3://"):
        return S3Storage(text)
    if "://" in text:
        raise InputError(f"A cache is a folder or an s3:// URL, not {text}.")
    return LocalStorage(text)
