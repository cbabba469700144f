"""Loads a matrix of embeddings from an .npy, .npz or Parquet file."""

import io
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.arrays import find_image_key
from fastloss.cli.readers.binary_tables import BINARY_SUFFIXES
from fastloss.cli.readers.npz import open_npz
from fastloss.cli.readers.sources import build_keep_mask, check_distinct_output
from fastloss.files import write_atomic

_NAME_PATTERN = re.compile(r"emb|feat|vec|descriptor", re.IGNORECASE)
_MIN_SCALAR_COLUMNS = 8  # for embeddings that are stored with one Parquet column per dimension
_ROWS_PER_CHUNK = 16384


def find_embedding_fields(path: Path) -> dict[str, list[str]]:
    """Return the candidates for the embeddings in an .npz or Parquet file. Each maps to its arrays or columns."""
    fields: dict[str, list[str]] = {}
    match BINARY_SUFFIXES.get(path.suffix.lower()):
        case ".npz":
            with open_npz(path) as arrays:
                has_images = find_image_key(arrays) is not None
                for key, name in arrays.stored_names.items():
                    shape, dtype = arrays.read_header(key)
                    is_matrix = len(shape) == 2 and shape[1] > 1
                    if (_NAME_PATTERN.search(name) and len(shape) > 1) or (
                        is_matrix and dtype.kind == "f" and not has_images
                    ):
                        fields[name] = [name]
        case ".parquet":
            with wrap_read_errors(path, "a Parquet file"):
                schema = pq.read_schema(path)
            numbered_columns: dict[str, list[str]] = {}
            for field in schema:
                field_type = getattr(field.type, "storage_type", field.type)
                if pa.types.is_nested(field_type) and hasattr(field_type, "value_type"):
                    if _NAME_PATTERN.search(field.name) or pa.types.is_floating(field_type.value_type):
                        fields[field.name] = [field.name]
                elif pa.types.is_floating(field_type) and field.name[-1:].isdigit():
                    numbered_columns.setdefault(field.name.rstrip("0123456789") + "*", []).append(field.name)
            fields |= {key: names for key, names in numbered_columns.items() if len(names) >= _MIN_SCALAR_COLUMNS}
    return fields


def select_embedding_fields(path: Path, name: str | None) -> list[str]:
    """Return the arrays or columns of the candidate `name`, or by default of the only candidate."""
    fields = find_embedding_fields(path)
    if name is not None:
        return fields.get(name, [name])
    candidates = list(filter(_NAME_PATTERN.search, fields)) or list(fields)
    if not candidates:
        raise InputError(f"{path} has no embeddings; select them with --embedding-column, or pass --embeddings FILE")
    if len(candidates) > 1:
        raise InputError(
            f"{path}: both {candidates[0]!r} and {candidates[1]!r} could be the embeddings; "
            "select one with --embedding-column"
        )
    return fields[candidates[0]]


def _read_parquet_matrix(path: Path, columns: Sequence[str]) -> np.ndarray:
    with wrap_read_errors(f"{path}:{columns[0]}", "embeddings"):
        table = pq.read_table(path, columns=columns)
        if len(columns) > 1:
            return np.column_stack([column.to_numpy() for column in table.columns])
        lists = table[0].combine_chunks()
        lists = getattr(lists, "storage", lists)
        lengths = lists.value_lengths().fill_null(0).to_numpy()
        if (is_ragged := lengths != lengths.max()).any():
            row_index = is_ragged.argmax()
            raise ValueError(f"row {row_index} has {lengths[row_index]} values, but another has {lengths.max()}")
        return lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lengths), -1)


def load_embeddings(path: Path, name: str | None = None) -> np.ndarray:
    """Return the floating-point embeddings at `path`, [N, D]. An .npy file is memory-mapped."""
    match BINARY_SUFFIXES.get(path.suffix.lower()):
        case ".npz":
            key = select_embedding_fields(path, name)[0].lower()
            with open_npz(path) as arrays:
                if key not in arrays:
                    raise InputError(f"{path} has no array {name!r}; it has {arrays.file.files}")
                embeddings = arrays[key]
        case ".parquet":
            embeddings = _read_parquet_matrix(path, select_embedding_fields(path, name))
        case _:
            with wrap_read_errors(path, "an .npy file of embeddings"):
                embeddings = np.lib.format.open_memmap(path, mode="r")
    if embeddings.ndim == 3 and embeddings.shape[1] == 1:  # a stack of batches of one
        embeddings = embeddings[:, 0]
    if embeddings.ndim != 2 or embeddings.shape[1] < 2 or not embeddings.size or embeddings.dtype.kind not in "fiu":
        raise InputError(
            f"the embeddings in {path} have shape {embeddings.shape} and dtype {embeddings.dtype}; "
            "expected numbers [N, D] with D >= 2"
        )
    return embeddings if embeddings.dtype in (np.float16, np.float32, np.float64) else embeddings.astype(np.float32)


def find_nonfinite_rows(embeddings: np.ndarray) -> np.ndarray:
    chunks = (embeddings[start : start + _ROWS_PER_CHUNK] for start in range(0, len(embeddings), _ROWS_PER_CHUNK))
    return np.flatnonzero(np.concatenate([~np.isfinite(chunk).all(1) for chunk in chunks]))


def write_remaining_embeddings(
    path: Path, output: Path, dropped_rows: Collection[int], name: str | None = None
) -> None:
    """Write the embeddings at `path` to the .npy file `output`, without `dropped_rows`."""
    check_distinct_output(output, path)
    embeddings = load_embeddings(path, name)
    np.save(stream := io.BytesIO(), embeddings[build_keep_mask(len(embeddings), dropped_rows)])
    write_atomic(output, stream.getvalue())
