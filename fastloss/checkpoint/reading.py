"""Reads the latest complete save in a checkpoint directory, which a writer may be replacing at the same time.

A reader takes no lock, so it needs no write permission and never blocks training. It opens all files of the save first,
which keeps them readable after a writer deletes them. If they are already deleted, it retries with the new save.
"""

import functools
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from fastloss.checkpoint.manifest import Manifest, read_current_save_name, read_manifest
from fastloss.checkpoint.ranks import CheckpointError, RankGroup

MAX_OPEN_FILES = 200  # well below the usual limit on a process's file descriptors


class SaveReader:
    """Opens and verifies the files of one save."""

    def __init__(self, path: Path, manifest: Manifest, exit_stack: ExitStack) -> None:
        self.directory, self.manifest, self._exit_stack = path / manifest.save, manifest, exit_stack
        self._streams: dict[str, IO[bytes]] = {}

    def open_file(self, name: str, offset: int = 0) -> Any:
        """Returns the file's stream, positioned at `offset`. `exit_stack` closes it."""
        if name not in self._streams:
            if name not in self.manifest.files or not (self.directory / name).is_file():
                raise CheckpointError(f"{self.directory / name} is missing")
            self._streams[name] = self._exit_stack.enter_context((self.directory / name).open("rb"))
        self._streams[name].seek(offset)
        return self._streams[name]

    def verify_file(self, name: str) -> None:
        stream, expected, checksum = self.open_file(name), self.manifest.files[name], 0
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        if stream.tell() != expected["bytes"]:
            raise CheckpointError(
                f"{self.directory / name} is corrupt: it has {stream.tell()} of {expected['bytes']} bytes"
            )
        if checksum != expected["crc32"]:
            raise CheckpointError(
                f"{self.directory / name} is corrupt: its CRC-32 is {checksum}, expected {expected['crc32']}"
            )
        if len(self._streams) > MAX_OPEN_FILES:
            self._streams.pop(name).close()


def read_save[T](
    path: Path,
    ranks: RankGroup,
    error_prefix: str,
    read: Callable[[SaveReader], T],
    only_file: str | None = None,
    restore: Callable[[SaveReader], None] | None = None,
) -> T:
    """Verifies all files, or `only_file`, with the work divided among the ranks. Then returns the result of `read`.

    A retry calls `read` again, so it must have no side effects. `restore` runs once `read` has succeeded on all ranks.
    """

    def open_and_verify() -> SaveReader:
        reader = SaveReader(path, read_manifest(path), exit_stack)
        opened_saves.append(reader.manifest.save)
        names = list(reader.manifest.files) if only_file is None else [only_file]
        for name in names[:MAX_OPEN_FILES]:
            reader.open_file(name)
        for name in names[ranks.rank :: ranks.world_size]:
            reader.verify_file(name)
        return reader

    while True:
        opened_saves: list[str] = []
        try:
            with ExitStack() as exit_stack:
                reader = ranks.run_on_all(open_and_verify, error_prefix)
                if len(set(ranks.all_gather(reader.manifest.save))) > 1:
                    raise CheckpointError(
                        f"{error_prefix}: the ranks see different saves; all need the same path on a shared disk"
                    )
                result = ranks.run_on_all(functools.partial(read, reader), error_prefix)
                if restore is not None:
                    ranks.run_on_all(functools.partial(restore, reader), f"{error_prefix}, and the head is incomplete")
                return result
        except CheckpointError:
            was_replaced = bool(opened_saves) and read_current_save_name(path) not in (None, *opened_saves)
            if not any(ranks.all_gather(was_replaced)):
                raise
