"""The conventions of Market-1501, which DukeMTMC-reID, VeRi and other re-identification datasets share."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastloss.cli.errors import wrap_read_errors
from fastloss.cli.readers.cells import encode_labels, normalize_cell
from fastloss.cli.readers.column_names import CAMERA_NAMES
from fastloss.cli.readers.file_search import is_visible
from fastloss.cli.readers.tables import Table

# IDENTITY_cCAMERA, followed in Market-1501 by sSEQUENCE: 0002_c1s1_000451_03.jpg
_FILE_NAME_PATTERN = re.compile(r"(?:^|[/\\])(-1|\d+)_c(\d+)(s\d+)?_[^/\\]*$", re.IGNORECASE)
_DIRECTORY_NAMES = (
    ("bounding_box_train", "image_train", "train"),
    ("query", "image_query", "queries"),
    ("bounding_box_test", "image_test", "gallery", "test"),
)


class SplitDirectories(NamedTuple):
    train: Path | None
    query: Path | None
    gallery: Path | None


class FileNameFields(NamedTuple):
    """Each array has one entry per image."""

    identities: np.ndarray  # as text; empty if the name has another format
    cameras: np.ndarray
    is_junk: np.ndarray  # identity -1: a poor detection, which counts neither as a match nor as a mismatch
    is_distractor: np.ndarray  # identity 0 in Market-1501: a false detection, which matches nothing


def find_split_directories(root: Path) -> SplitDirectories | None:
    """Return the splits of the re-identification dataset at `root` or in its only subdirectory, if it is one."""
    with wrap_read_errors(root, "a directory"):
        directories = {path.name.lower(): path for path in root.iterdir() if is_visible(path.name) and path.is_dir()}
    splits = SplitDirectories(
        *(next((directories[name] for name in names if name in directories), None) for names in _DIRECTORY_NAMES)
    )
    if (splits.query and splits.gallery) or (splits.train and splits.train.name.lower() != "train"):
        return splits
    if len(directories) == 1 and not root.resolve().is_relative_to((child := directories.popitem()[1]).resolve()):
        return find_split_directories(child)
    return None


def parse_file_names(paths: Sequence[str]) -> FileNameFields | None:
    """Return the fields of the file names, or None unless most have Market-1501's format."""
    matches = [_FILE_NAME_PATTERN.search(path) if "_c" in path or "_C" in path else None for path in paths]
    if 2 * sum(map(bool, matches)) <= len(paths):
        return None
    identities = np.array([match[1] if match else "" for match in matches])
    cameras = np.array([int(match[2]) if match else -1 for match in matches], dtype=np.int64)
    is_distractor = np.array([bool(match and match[3] and not int(match[1])) for match in matches])
    return FileNameFields(identities, cameras, identities == "-1", is_distractor)


def read_cameras(table: Table, name_column: str | None, row_indices: np.ndarray) -> np.ndarray | None:
    """Return the camera of each of `row_indices`, from a column such as "camera" or from the file names, if any.

    A camera has the same number in every table, so that queries and a gallery can be read separately.
    """
    if columns := table.match_columns(CAMERA_NAMES):
        name_indices, names = encode_labels(table.columns[columns[0]])
        numbers = [
            int(name) if name.isdecimal() else zlib.crc32(name.encode()) for name in map(normalize_cell, names.tolist())
        ]
        return np.array(numbers, dtype=np.int64)[name_indices[row_indices]]
    fields = None if name_column is None else parse_file_names(table.columns[name_column])
    return None if fields is None else fields.cameras[row_indices]
