"""Reads the per-sample values of an .npz or Parquet file as a table of text, and writes corrections back."""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.npz import NpzArchive, open_npz
from fastloss.cli.readers.tables import Table

BINARY_SUFFIXES = {".npz": ".npz", ".parquet": ".parquet", ".pq": ".parquet"}  # maps each suffix to its format
_SPLIT_SUFFIX_PATTERN = re.compile(r"(?:^|_)(eval|test|val)(?:_|$)")


def format_value(value: object) -> str:
    """Convert an array element to a cell. NaN is an empty cell, and 7.0 is "7"."""
    if isinstance(value, float):
        return "" if np.isnan(value) else repr(value).removesuffix(".0")
    return str(value)


def _make_type_error(table: Table, column: str, column_type: object, error: Exception) -> InputError:
    return InputError(f"{table.path}: {column} has the type {column_type}, which cannot store a new label: {error}")


@dataclass(frozen=True, kw_only=True)
class NpzTable(Table):
    sample_arrays: Sequence[str]  # the arrays with one entry per row, including images and embeddings

    binary_suffix = ".npz"

    def _replace_labels(self, labels: np.ndarray, column: str, new_cells: Mapping[int, str]) -> np.ndarray:
        values = np.array(list(new_cells.values()), dtype=str)
        if labels.dtype.kind in "SU":
            values = np.char.encode(values, "utf-8") if labels.dtype.kind == "S" else values
            labels = labels.astype(np.result_type(labels, values))  # A longer name must not be truncated.
        else:
            try:
                values = np.array(list(new_cells.values()), dtype=labels.dtype)
            except (ValueError, OverflowError) as error:
                raise _make_type_error(self, column, labels.dtype, error) from None
        np.put(labels, list(new_cells), values)
        return labels

    def encode_corrected(self, column: str, new_cells: Mapping[int, str], keep_mask: np.ndarray, output: Path) -> bytes:
        stream = io.BytesIO()
        with open_npz(self.path) as arrays, zipfile.ZipFile(stream, "w") as archive:
            for member in arrays.zip_file.infolist():
                name = member.filename.removesuffix(".npy")
                if name not in self.sample_arrays:
                    archive.writestr(member.filename, arrays.zip_file.read(member), member.compress_type)
                    continue
                array = arrays.file[name]
                if name == column:
                    array = self._replace_labels(array, column, new_cells)
                archive.compression = member.compress_type
                with archive.open(member.filename, "w", force_zip64=True) as file:
                    np.save(file, array[keep_mask], allow_pickle=False)
        return stream.getvalue()


def read_npz_table(arrays: NpzArchive, reference_key: str) -> NpzTable:
    """Return the table of the arrays that have the length and the split (such as "_test") of `reference_key`."""
    shapes = {key: arrays.read_header(key)[0] for key in arrays.stored_names}
    row_count, split = shapes[reference_key][0], _SPLIT_SUFFIX_PATTERN.findall(reference_key)
    keys = [
        key
        for key, shape in shapes.items()
        if shape[:1] == (row_count,) and _SPLIT_SUFFIX_PATTERN.findall(key) == split
    ]
    columns: dict[str, Sequence[str]] = {
        arrays.stored_names[key]: list(map(format_value, arrays[key].ravel().tolist()))
        for key in keys
        if shapes[key][1:] in ((), (1,))
    }
    sample_arrays = [arrays.stored_names[key] for key in keys]
    summary = f"{arrays.path}: {row_count:,} rows."
    return NpzTable(arrays.path, range(row_count), columns, parse_summary=summary, sample_arrays=sample_arrays)


class ParquetTable(Table):
    binary_suffix = ".parquet"

    def encode_corrected(self, column: str, new_cells: Mapping[int, str], keep_mask: np.ndarray, output: Path) -> bytes:
        table = pq.read_table(self.path)
        field, values = table.field(column), table[column].to_pylist()
        value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        try:
            new_values = pa.array(new_cells.values(), pa.string()).cast(value_type).to_pylist()
            for row_index, value in zip(new_cells, new_values, strict=True):
                values[row_index] = value
            labels = pa.array(values, field.type)
        except pa.ArrowException as error:
            raise _make_type_error(self, column, field.type, error) from None
        table = table.set_column(table.schema.get_field_index(column), field, labels)
        pq.write_table(table.filter(keep_mask), stream := io.BytesIO())
        return stream.getvalue()


def read_parquet_table(path: Path, excluded_columns: Sequence[str] = ()) -> ParquetTable:
    """Return the scalar columns of a Parquet file. A null is an empty cell."""
    with wrap_read_errors(path, "a Parquet file"), pq.ParquetFile(path) as file:
        names = [
            field.name
            for field in file.schema_arrow
            if not pa.types.is_nested(getattr(field.type, "storage_type", field.type))
            and field.name not in excluded_columns
        ]
        row_count, table = file.metadata.num_rows, file.read(names)
        columns: dict[str, Sequence[str]] = {
            name: ["" if value is None else format_value(value) for value in table[name].to_pylist()] for name in names
        }
    if not row_count:
        raise InputError(f"{path} has no rows")
    return ParquetTable(path, range(row_count), columns, parse_summary=f"{path}: {row_count:,} rows.")
