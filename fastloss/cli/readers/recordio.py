"""Reads insightface training sets without MXNet: RecordIO files (.rec) with an index (.idx).

A record consists of one or more parts. Each part has a 32-bit magic number, a 32-bit length word with a continuation
flag in its top 3 bits, and a payload that is padded to a multiple of 4 bytes. Where the payload contains the magic
number, the writer omits it and starts a new part. The joined payload is a header, `num_extra_labels` float32 labels
that override the header's label, and the encoded image. Records without an image are metadata about the identities.
The first label of the metadata record with key 0 is the number of images plus one.
"""

import os
import re
import struct
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.images import EncodedImageSource
from fastloss.cli.readers.labels import select_array_labels
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.sources import list_images
from fastloss.cli.readers.tables import Table

MAGIC_NUMBER = 0xCED7230A
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
FINAL_PART_FLAGS = (0, 3)  # the continuation flags of a single-part record and of a record's last part
HEADER_BYTES = 24
# The first bytes of a record, up to and including the first extra label.
_PREFIX_DTYPE = np.dtype(
    [
        ("magic_number", "<u4"),
        ("length_word", "<u4"),
        ("num_extra_labels", "<u4"),
        ("label", "<f4"),
        ("ids", "V16"),
        ("first_extra_label", "<f4"),
    ]
)
_RECORDS_PER_CHUNK = 16384
_RECORD_NAME_PATTERN = re.compile(r"(.+\.rec):(\d{1,18})", re.IGNORECASE)


def _read_record(path: Path, offset: int) -> tuple[bytes, int]:
    """Return the payload of the record at `offset`, and the offset of its end."""
    parts = []
    with path.open("rb") as file:
        file.seek(offset)
        while len(part_header := file.read(8)) == 8:
            magic_number, length_word = struct.unpack("<II", part_header)
            length = length_word & LENGTH_MASK
            if magic_number != MAGIC_NUMBER:
                raise ValueError("a part of the record is corrupt")
            parts.append(file.read(length))
            if len(parts[-1]) < length:
                break
            end_offset = file.seek(-length % 4, os.SEEK_CUR)
            if length_word >> LENGTH_BITS in FINAL_PART_FLAGS:
                return struct.pack("<I", MAGIC_NUMBER).join(parts), end_offset
    raise ValueError("the file is truncated within the record")


class RecordIOImages(EncodedImageSource):
    def __init__(self, path: Path, keys: np.ndarray, offsets: np.ndarray) -> None:
        self.path, self.keys, self.offsets = path, keys, offsets

    def __len__(self) -> int:
        return len(self.keys)

    def get_name(self, index: int) -> str:
        return f"{self.path}:{self.keys[index]}"

    def read_bytes(self, index: int) -> bytes:
        payload, _ = _read_record(self.path, int(self.offsets[index]))
        num_extra_labels = int.from_bytes(payload[:4], "little")
        return payload[HEADER_BYTES + 4 * num_extra_labels :]


def _get_index_path(path: Path) -> Path:
    return path.with_suffix(".IDX" if path.suffix.isupper() else ".idx")


def _read_index(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and byte offsets of the records, sorted by key."""
    with wrap_read_errors(path, "a RecordIO index, with a key and an offset on each line"):
        if not path.stat().st_size:
            raise ValueError("it is empty")
        keys, offsets = np.loadtxt(path, dtype=np.int64, ndmin=2, encoding="utf-8-sig", unpack=True)
        if (offsets < 0).any():
            raise ValueError(f"record {keys[offsets.argmin()]} has a negative offset")
    order = keys.argsort()
    return keys[order], offsets[order]


def _read_prefixes(path: Path, offsets: np.ndarray) -> np.ndarray:
    """Return the first bytes of each record, as an array of `_PREFIX_DTYPE`."""
    file_bytes = np.memmap(path, mode="r")
    chunks = np.split(offsets, range(_RECORDS_PER_CHUNK, len(offsets), _RECORDS_PER_CHUNK))
    prefixes = [
        file_bytes.take(chunk[:, None] + np.arange(_PREFIX_DTYPE.itemsize), mode="clip")
        for chunk in tqdm(chunks, desc=f"labels of {path.name}", delay=2, leave=False, disable=None)
    ]
    return np.concatenate(prefixes).view(_PREFIX_DTYPE)[:, 0]


def find_record_column(table: Table) -> str | None:
    """Return the column of record names such as train.rec:17, if there is one."""
    return next((name for name, cells in table.columns.items() if _RECORD_NAME_PATTERN.fullmatch(cells[0])), None)


def resolve_records(table: Table, column: str, root: Path) -> RecordIOImages:
    """Return the record that each cell of `column` names. All must be in one file, whose path is relative to `root`."""
    file_name = table.columns[column][0].rpartition(":")[0]
    keys = []
    for row_index, cell in enumerate(table.columns[column]):
        if not (match := _RECORD_NAME_PATTERN.fullmatch(cell)) or match[1] != file_name:
            raise table.make_cell_error(column, row_index, f"expected {file_name}:KEY, as in the first row")
        keys.append(int(match[2]))
    index_keys, offsets = _read_index(_get_index_path(path := root / file_name))
    indices = np.searchsorted(index_keys[:-1], keys)
    if (is_missing := index_keys[indices] != keys).any():
        raise table.make_cell_error(column, int(is_missing.argmax()), f"{path} has no such record")
    return RecordIOImages(path, index_keys[indices], offsets[indices])


def read_recordio(path: Path, options: DataOptions) -> IdentityDataset:
    """Read the label of every record. The images are loaded on demand."""
    index_path = _get_index_path(path)
    with wrap_read_errors(path, "a RecordIO file"):
        file_size = path.stat().st_size
        keys, offsets = _read_index(index_path)
        prefixes = _read_prefixes(path, offsets)
    if (is_missing := offsets + 8 + HEADER_BYTES > file_size).any():
        raise InputError(f"{path} is truncated: it ends at byte {file_size}, before record {keys[is_missing.argmax()]}")
    if (is_corrupt := prefixes["magic_number"] != MAGIC_NUMBER).any():
        raise InputError(
            f"{path}:{keys[is_corrupt.argmax()]} is not a record ({is_corrupt.sum()} of {len(keys)} are invalid): "
            f"the file is corrupt, or {index_path.name} is not its index"
        )
    with wrap_read_errors(f"{path}:{keys[offsets.argmax()]}", "a record"):
        _, end_offset = _read_record(path, int(offsets.max()))
    if end_offset < file_size:
        raise InputError(
            f"{index_path} is truncated: its records end at byte {end_offset} of the {file_size} in {path.name}"
        )

    num_extra_labels = prefixes["num_extra_labels"]
    labels = np.where(num_extra_labels > 0, prefixes["first_extra_label"], prefixes["label"])
    # A record without extra labels is treated as an image even if it is empty, so that loading it reports an error.
    is_image = (num_extra_labels == 0) | (prefixes["length_word"] & LENGTH_MASK != HEADER_BYTES + 4 * num_extra_labels)
    num_images = int(is_image.sum())
    if not num_images:
        raise InputError(f"{path} contains no images")
    if keys[0] == 0 and not is_image[0] and np.float32(num_images + 1) < labels[0]:
        raise InputError(f"{index_path} lists {num_images} images, but {path.name} declares {int(labels[0]) - 1}")
    images = RecordIOImages(path, keys[is_image], offsets[is_image])
    labels = labels[is_image]
    row_indices, class_names = select_array_labels(labels, options, str(path))
    return IdentityDataset.from_class_names(images, class_names, row_indices, list_images(path, images, labels))
