import errno
import os
import stat
from pathlib import Path

import pytest

from roicache.runtime.errors import RoicacheError
from roicache.runtime.files import locked, replacing, write_atomically


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    write_atomically(path := tmp_path / "a/b", b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_bytes(b"ne")
        raise KeyboardInterrupt
    assert [(found, found.read_bytes()) for found in path.parent.iterdir()] == [(path, b"old")]


def test_a_second_writer_is_refused_and_a_file_is_no_folder(tmp_path):
    with locked(tmp_path) as is_exclusive, pytest.raises(RoicacheError, match="Another process"), locked(tmp_path):
        pass
    assert is_exclusive and not list(tmp_path.iterdir())
    Path("file").touch()
    with pytest.raises(RoicacheError, match="a file is in the way"), locked(Path("file")):
        pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_or_folder_sync(code, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr("os.fsync", lambda handle: stat.S_ISDIR(os.fstat(handle).st_mode) and refuse())
    with locked(tmp_path) as is_exclusive:
        write_atomically(tmp_path / "a", b"new")
    assert not is_exclusive and (tmp_path / "a").read_bytes() == b"new"
