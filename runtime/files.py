"""Files that appear whole or not at all, and locks."""

import contextlib
import errno
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import RoicacheError

DRAFT_SUFFIX = ".draft"
LOCK_FILE = ".lock"
# How Lustre, some NFS servers and FUSE mounts say that they lack a call.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write. If that succeeds, it durably takes the place of `path`; if not, it is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")
    try:
        yield draft
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """For a draft that is kept between attempts, such as a partial download."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut, where the file system can."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(handle)


@contextlib.contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[bool]:
    """Hold a folder for writing. Yields whether other writers are really kept out: not every file system can."""
    path = folder / LOCK_FILE
    # The system drops the lock when its holder dies. The file is removed afterwards, because zarr warns about it.
    while True:
        with _created(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_exclusive = True
            except BlockingIOError:
                raise RoicacheError(f"Another process is writing to {folder}. Run this again when it ends.") from None
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                is_exclusive = False
            if is_exclusive and not _is_at(file, path):
                continue  # its last holder has just removed it
            try:
                yield is_exclusive
            finally:
                path.unlink(missing_ok=True)
            return


def _created(path: Path) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")
    except (FileExistsError, NotADirectoryError):
        raise RoicacheError(f"{path.parent} cannot be a folder: a file is in the way.") from None
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise RoicacheError(f"{path.parent} is read-only, and this command has to write to it.") from None


def _is_at(file: BinaryIO, path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
