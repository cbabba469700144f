"""The cache directory, and atomic writes: after a crash or a full disk, a file is either complete or unchanged."""

import errno
import os
import shutil
import uuid
from pathlib import Path


def get_cache_directory() -> Path:
    """Returns the directory of compiled libraries, tuning results and self-check results."""
    if directory := os.environ.get("FASTLOSS_CACHE"):
        return Path(directory).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "fastloss"


def sync_to_disk(path: Path) -> None:
    """Calls `fsync` on a file or a directory, so that its contents survive a power failure."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # the file system does not support fsync
                raise
        finally:
            os.close(descriptor)


def write_atomic(path: str | os.PathLike[str], data: bytes) -> None:
    """Like `Path.write_bytes`, but the old file is replaced only once the new one is complete and on disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a terminal, which must not be replaced
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()  # write to the target of a symlink, and keep the link
    temporary_path = target.with_name(f".tmp-{uuid.uuid4().hex}")
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        temporary_path.write_bytes(data)
        if target.exists():
            shutil.copymode(target, temporary_path)
        sync_to_disk(temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_to_disk(target.parent)
