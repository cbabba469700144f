"""Concurrent saves and loads in one directory."""

import errno
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

import fastloss
from fastloss import checkpoint
from fastloss.checkpoint import reading


def save_version(path, version):
    head = fastloss.MarginSoftmaxLoss(50, 8)
    head.weight.data.fill_(version)
    checkpoint.save(path, head, extra=version)


def load_version(path):
    """Returns the save's version, after checking that the weight and `extra` agree on it."""
    head = fastloss.MarginSoftmaxLoss(50, 8)
    version = checkpoint.load(path, head)
    assert (head.weight == version).all()
    return version


def test_load_during_concurrent_saves(tmp_path):
    save_version(tmp_path, 0)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(save_version, tmp_path, version) for version in range(1, 31)]
        while not all(future.done() for future in futures):
            load_version(tmp_path)
    assert [future.exception() for future in futures] == [None] * 30
    assert load_version(tmp_path) > 0
    assert len(list(tmp_path.glob("save-*"))) == 1


@pytest.mark.parametrize(("method_name", "expected"), [("open_file", 2), ("verify_file", 1)])
def test_load_while_save_is_replaced(tmp_path, monkeypatch, method_name, expected):
    def save_then_call(*arguments, original=getattr(reading.SaveReader, method_name)):  # noqa: B008
        monkeypatch.undo()
        save_version(tmp_path, 2)
        return original(*arguments)

    save_version(tmp_path, 1)
    monkeypatch.setattr(reading.SaveReader, method_name, save_then_call)
    assert load_version(tmp_path) == expected


def test_save_without_file_locking(tmp_path, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", raise_no_locks)
    save_version(tmp_path, 1)
    assert load_version(tmp_path) == 1
