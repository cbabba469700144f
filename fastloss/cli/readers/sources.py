"""Records where a dataset's labels were read from, and writes a corrected copy in the same format."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.binary_tables import BINARY_SUFFIXES, format_value
from fastloss.cli.readers.images import ImageSource
from fastloss.cli.readers.tables import Table
from fastloss.files import write_atomic


def build_keep_mask(row_count: int, dropped_rows: Collection[int]) -> np.ndarray:
    return np.isin(np.arange(row_count), list(dropped_rows), invert=True)


def check_distinct_output(output: Path, input_path: Path) -> None:
    if output.exists() and output.samefile(input_path):
        raise InputError(f"{output} is the input, which is never modified; choose another --output")


@dataclass(frozen=True)
class LabelSource:
    table: Table  # has one row per sample, including the excluded ones
    label_column: str
    image_column: str | None = None
    id_column: str | None = None

    @property
    def output_suffix(self) -> str | None:
        """The suffix that the output of `write_corrected` must have, or None for a text format."""
        return self.table.binary_suffix

    def compute_checksum(self) -> str:
        return self.table.compute_checksum()

    def write_corrected(self, output: Path, new_labels: Mapping[int, str], dropped_rows: Collection[int]) -> None:
        """Write the table to `output`, without `dropped_rows` and with `new_labels`, which are indexed by row."""
        table = self.table
        check_distinct_output(output, table.path)
        if BINARY_SUFFIXES.get(output.suffix.lower()) != self.output_suffix:
            expected = self.output_suffix or "a text suffix such as .csv"
            raise InputError(f"the corrected copy of {table.path} must end in {expected}, got --output {output}")
        # Class names can be in Unicode normal form, but the output keeps the table's spelling.
        cells = dict.fromkeys(table.read_exact_cells(self.label_column))
        spellings = {unicodedata.normalize("NFKC", cell): cell for cell in cells}
        new_cells = {
            int(row_index): name if name in cells else spellings.get(name, name)
            for row_index, name in zip(new_labels, map(str, new_labels.values()), strict=True)
        }
        keep_mask = build_keep_mask(len(table), dropped_rows)
        write_atomic(output, table.encode_corrected(self.label_column, new_cells, keep_mask, output))


class _LazyCells(Sequence[str]):
    """A column whose cells are formatted on access, so that millions of samples need no strings."""

    def __init__(self, length: int, get_value: Callable[[int], object]) -> None:
        self.length, self.get_value = length, get_value

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return format_value(self.get_value(index))


class _ImageListing(Table):
    """The columns "image" and "label" of a dataset that has no table, such as a directory."""

    def encode_corrected(self, column: str, new_cells: Mapping[int, str], keep_mask: np.ndarray, output: Path) -> bytes:
        directory = output.absolute().parent.resolve()  # `..` is relative to the target of a symlink.
        paths = [os.path.relpath(path, directory) for path in self.columns["image"]]
        table = Table(self.path, self.line_numbers, self.columns | {"image": paths})
        return table.encode_corrected(column, new_cells, keep_mask, output)

    def compute_checksum(self) -> str:
        digest, prefix = hashlib.sha256(), str(self.path)
        for name, label in zip(self.columns["image"], self.columns["label"], strict=True):
            digest.update(os.fsencode(f"{name.removeprefix(prefix)}\0{label}\0"))
        return digest.hexdigest()


def list_images(path: Path, images: ImageSource, labels: np.ndarray) -> LabelSource:
    """Return the source of the dataset at `path`, which has no table of its own."""
    columns: dict[str, Sequence[str]] = {
        "image": _LazyCells(len(images), images.get_name),
        "label": _LazyCells(len(labels), labels.item),
    }
    return LabelSource(_ImageListing(path, range(len(images)), columns), "label", "image")
