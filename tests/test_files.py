"""`write_atomic` either replaces a file completely or leaves it unchanged."""

import errno
import os

import pytest

from fastloss.files import write_atomic
from tests.disks import limit_file_size


def test_write_atomic_full_disk_keeps_old_file(tmp_path):
    write_atomic(tmp_path / "a.txt", b"old")
    with pytest.raises(OSError, match=r"too large.*a\.txt"), limit_file_size(10):
        write_atomic(tmp_path / "a.txt", bytes(11))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.txt": b"old"}


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_write_atomic_late_failure_keeps_old_file(tmp_path, monkeypatch, function_name, error):
    def raise_error(*_):
        raise error

    write_atomic(tmp_path / "a.txt", b"old")
    monkeypatch.setattr(os, function_name, raise_error)
    with pytest.raises(type(error)):
        write_atomic(tmp_path / "a.txt", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.txt": b"old"}


def test_write_atomic_keeps_symlink_and_permissions(tmp_path):
    (tmp_path / "a.txt").touch(0o600)
    (tmp_path / "link").symlink_to("a.txt")
    write_atomic(tmp_path / "link", b"new")
    assert ((tmp_path / "a.txt").read_bytes(), (tmp_path / "a.txt").stat().st_mode & 0o777) == (b"new", 0o600)
