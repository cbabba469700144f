"""manifest.json, which holds the format version, the current save's name, and its files' sizes and checksums."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from fastloss.checkpoint.ranks import CheckpointError

FORMAT_NAME = "fastloss checkpoint"
FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
SAVE_NAME_PATTERN = re.compile(r"save-[0-9a-f]{32}")

FileInfo = dict[str, int]  # "bytes" and "crc32"


class CorruptManifestError(CheckpointError):
    """The manifest was written by fastloss, but cannot be parsed. A new save may replace it."""


class Manifest(NamedTuple):
    version: int
    save: str  # the name of its subdirectory
    files: dict[str, FileInfo]

    def encode(self) -> bytes:
        return (json.dumps({"format": FORMAT_NAME, **self._asdict()}, indent=2) + "\n").encode()


def exists(path: str | os.PathLike[str]) -> bool:
    """Returns whether a save to the directory `path` has finished."""
    return Path(path, MANIFEST_FILE).exists()


def _is_valid(manifest: Manifest) -> bool:
    return (
        type(manifest.version) is int
        and manifest.version > 0
        and isinstance(manifest.save, str)
        and SAVE_NAME_PATTERN.fullmatch(manifest.save) is not None
        and isinstance(manifest.files, dict)
        and all(re.fullmatch(r"[\w.-]+", name) for name in manifest.files)
        and all(isinstance(info, dict) and info.keys() == {"bytes", "crc32"} for info in manifest.files.values())
    )


def read_manifest(path: Path) -> Manifest:
    if not exists(path):
        raise CheckpointError(
            f"it has no {MANIFEST_FILE}, so it is not a checkpoint directory, or no save to it finished"
        )
    data = (path / MANIFEST_FILE).read_bytes()
    try:
        fields, reason = json.loads(data), "it has missing or invalid fields"
    except ValueError as error:
        fields, reason = None, str(error)
    if isinstance(fields, dict) and fields.get("format") == FORMAT_NAME:
        manifest = Manifest(*(fields.get(name, 0) for name in Manifest._fields))
        if type(manifest.version) is int and manifest.version > FORMAT_VERSION:
            raise CheckpointError(
                f"it has format version {manifest.version}, but this release reads up to version {FORMAT_VERSION}; "
                "upgrade fastloss"
            )
        if _is_valid(manifest):
            return manifest
    if FORMAT_NAME.encode() in data or any(map(SAVE_NAME_PATTERN.fullmatch, os.listdir(path))):
        raise CorruptManifestError(f"its {MANIFEST_FILE} is corrupt ({reason})")
    raise CheckpointError(f"its {MANIFEST_FILE} was not written by fastloss")


def read_current_save_name(path: Path) -> str | None:
    """Returns the name of the current save, or None if the manifest cannot be read."""
    try:
        return read_manifest(path).save
    except (CheckpointError, OSError):
        return None
