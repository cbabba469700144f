"""Writes to a checkpoint directory atomically, so that it always contains one complete save.

    manifest.json     names the current save
    save-<random>/    its files

A writer locks the directory, writes a new subdirectory, and atomically replaces the manifest. Only then does it delete
the older subdirectories. The lock serializes jobs that save to the same directory.
"""

import errno
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from fastloss.checkpoint import manifest
from fastloss.checkpoint.manifest import MANIFEST_FILE, CorruptManifestError, FileInfo, Manifest
from fastloss.checkpoint.ranks import CheckpointError, RankGroup
from fastloss.files import sync_to_disk

LOCK_FILE = ".lock"
LOCKING_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class SaveWriter:
    """Writes this rank's files to the directory of an uncommitted save, and records their sizes and checksums."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.files: dict[str, FileInfo] = {}

    def write_file(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        """Writes and syncs a file. A second thread computes the checksum of each block during its write."""
        checksum = 0
        with (self.directory / name).open("wb") as stream, ThreadPoolExecutor(1) as executor:
            for block in blocks:
                future = executor.submit(zlib.crc32, block, checksum)
                stream.write(block)
                checksum = future.result()
            self.files[name] = {"bytes": stream.tell(), "crc32": checksum}
        sync_to_disk(self.directory / name)


def _acquire_lock(path: Path, exit_stack: ExitStack) -> None:
    """Waits for other writers. The operating system releases the lock of a killed process."""
    try:
        exit_stack.enter_context(filelock.FileLock(path / LOCK_FILE))
    except (NotImplementedError, OSError) as error:  # on a file system without locks, the save proceeds unlocked
        if isinstance(error, OSError) and error.errno not in LOCKING_UNSUPPORTED_ERRNOS:
            raise


def _remove_saves(path: Path, keep: str | None) -> None:
    for child in path.iterdir():
        if child.name != keep and manifest.SAVE_NAME_PATTERN.fullmatch(child.name):
            shutil.rmtree(child, ignore_errors=True)


@contextmanager
def create_save(path: Path, ranks: RankGroup, error_prefix: str) -> Iterator[SaveWriter]:
    """Yields the writer of a new save, which is committed if the block raises no error, and is deleted otherwise."""
    is_committed = False

    def create_directory() -> str:
        path.mkdir(parents=True, exist_ok=True)
        _acquire_lock(path, exit_stack)
        # Free the disk space of interrupted saves. If the manifest is corrupt, any save may be the complete one.
        with suppress(CorruptManifestError):
            _remove_saves(path, keep=manifest.read_manifest(path).save if manifest.exists(path) else None)
        directory = path / f"save-{uuid.uuid4().hex}"
        exit_stack.callback(remove_if_uncommitted, directory)
        directory.mkdir()
        return directory.name

    def remove_if_uncommitted(directory: Path) -> None:
        if not is_committed and manifest.read_current_save_name(path) != directory.name:
            shutil.rmtree(directory, ignore_errors=True)

    def check_directory_exists() -> None:
        if not writer.directory.is_dir():
            raise CheckpointError(
                f"rank {ranks.rank} cannot see rank 0's directory; all ranks need the same path on a shared disk"
            )

    def commit_save() -> None:
        nonlocal is_committed
        writer.write_file(MANIFEST_FILE, [Manifest(manifest.FORMAT_VERSION, writer.directory.name, files).encode()])
        sync_to_disk(writer.directory)
        sync_to_disk(path)
        (writer.directory / MANIFEST_FILE).replace(path / MANIFEST_FILE)
        is_committed = True
        sync_to_disk(path)
        _remove_saves(path, keep=writer.directory.name)

    with ExitStack() as exit_stack:  # only rank 0 adds to it
        writer = SaveWriter(path / ranks.run_on_rank_zero(create_directory, error_prefix))
        ranks.run_on_all(check_directory_exists, error_prefix)
        yield writer
        files = {name: info for rank_files in ranks.all_gather(writer.files) for name, info in rank_files.items()}
        ranks.run_on_rank_zero(commit_save, error_prefix)
