"""Reads embeddings with the table that describes their rows, such as a CSV file or Kaldi's utt2spk."""

import logging
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.arrays import find_image_key, read_image_array
from fastloss.cli.readers.binary_tables import BINARY_SUFFIXES, read_npz_table, read_parquet_table
from fastloss.cli.readers.cells import encode_labels, normalize_name
from fastloss.cli.readers.column_names import KNOWN_NAMES, describe_columns, is_identifier_name, strip_punctuation
from fastloss.cli.readers.csv_parser import Row
from fastloss.cli.readers.datasets import EmbeddingDataset
from fastloss.cli.readers.embeddings import find_nonfinite_rows, load_embeddings, select_embedding_fields
from fastloss.cli.readers.file_search import ImageFinder
from fastloss.cli.readers.image_columns import find_columns_with_image_suffix, find_image_column, resolve_image_files
from fastloss.cli.readers.images import ImageSource
from fastloss.cli.readers.label_lists import starts_with_data_row
from fastloss.cli.readers.labels import find_label_column, read_table_labels
from fastloss.cli.readers.npz import open_npz
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.reid import read_cameras
from fastloss.cli.readers.sources import LabelSource
from fastloss.cli.readers.tables import Table
from fastloss.cli.readers.templates import reject_template_list
from fastloss.cli.readers.text_tables import read_table

_NUM_DETECTION_LINES = 10000
logger = logging.getLogger(__name__)


def _is_utt2spk(path: Path) -> bool:
    return "utt2spk" in path.name.lower()


def _read_text_table(path: Path, options: DataOptions, embedding_count: int) -> Table:
    """The header is detected without `embedding_count`, so that a missing or extra row cannot shift the labels."""
    selected_names = {normalize_name(name) for name in (options.label_column, options.id_column) if name is not None}

    def is_headerless(rows: list[Row]) -> bool:
        cells = rows[0].cells
        if selected_names & set(map(normalize_name, cells)):
            return False
        is_known_name = [strip_punctuation(cell) in KNOWN_NAMES for cell in cells]
        if all(is_known_name) or (
            len(rows) > 1 and not cells[0] and rows[1].cells[0]
        ):  # pandas does not name its index.
            return False
        if starts_with_data_row(rows) or any(name.startswith("column_") for name in selected_names):
            return True
        if any(is_known_name):
            return False
        if _is_utt2spk(path) or all(any(map(str.isdigit, cell)) for cell in cells):
            return True
        raise InputError(
            f"{path}, line {rows[0].line_number} could be a header or a sample; "
            f"select the label column by name (--label {cells[-1]!r}) or by position (--label 'column {len(cells)}'), "
            "or see --separator and --skip-lines"
        )

    dialect = options.dialect
    with wrap_read_errors(path, "a table in UTF-8 text"), path.open(encoding="utf-8-sig") as file:
        first_line, *lines = [line.strip() for line in islice(file, _NUM_DETECTION_LINES) if line.strip()] or [""]
    has_one_name = normalize_name(first_line.strip('"')) in selected_names or (
        first_line.strip('"').isidentifier() and strip_punctuation(first_line) in KNOWN_NAMES
    )
    if dialect.separator is None and has_one_name and len(set(lines)) < len(lines):
        dialect = replace(dialect, separator="none")  # The spaces in "Ann Lee" are not separators.
    return read_table(path, dialect, is_headerless, embedding_count)


def read_embedding_table(path: Path, options: DataOptions) -> tuple[Table, np.ndarray]:
    """Return the table at `path` and its embeddings, which are in `options.embeddings` or in the same file."""
    if path.is_dir() or path.suffix.lower() in (".npy", ".rec") or "spk2utt" in path.name.lower():
        raise InputError(f"{path} is not a table with one row per embedding, such as a .csv file or Kaldi's utt2spk")
    embedding_path = options.embeddings or path
    embeddings = load_embeddings(embedding_path, options.embedding_column)
    fields = [] if options.embeddings else select_embedding_fields(path, options.embedding_column)
    table: Table
    match BINARY_SUFFIXES.get(path.suffix.lower()):
        case ".npz":
            with open_npz(path) as arrays:
                shapes = {key: arrays.read_header(key)[0] for key in arrays.stored_names}
                keys = [name.lower() for name in fields] or [
                    key for key, shape in shapes.items() if shape[:1] == embeddings.shape[:1]
                ]
                if not keys or not (table := read_npz_table(arrays, keys[0])).columns:
                    raise InputError(
                        f"{path} has no array with one label for each of the {len(embeddings):,} embeddings; "
                        f"its arrays have the shapes {shapes}"
                    )
        case ".parquet":
            table = read_parquet_table(path, fields)
        case _:
            table = _read_text_table(path, options, len(embeddings))
    if len(table) != len(embeddings):
        raise InputError(
            f"{table.parse_summary.removesuffix('.')}, but {embedding_path} has {len(embeddings):,} embeddings; "
            "expected one row for each embedding, in the same order"
        )
    logger.info(table.parse_summary)
    return table, embeddings


def check_finite_embeddings(table: Table, embeddings: np.ndarray, row_indices: np.ndarray) -> None:
    """Raise `InputError` if an embedding in `row_indices` has a NaN or an infinity."""
    if len(invalid_rows := np.intersect1d(find_nonfinite_rows(embeddings), row_indices)):
        raise InputError(
            f"{len(invalid_rows):,} embedding(s) contain NaN or infinity; the first has the index {invalid_rows[0]} "
            f"({table.path}, {table.describe_row(invalid_rows[0])})"
        )


def find_class_column(table: Table, options: DataOptions) -> str:
    """Return the label column. In utt2spk, that is the second one."""
    is_kaldi_list = _is_utt2spk(table.path) and list(table.columns) == ["column 1", "column 2"]
    return find_label_column(table, options.label_column or ("column 2" if is_kaldi_list else None))


def _find_id_column(table: Table, label_column: str, column_name: str | None) -> str | None:
    if column_name is not None:
        return table.require_column(column_name)
    candidates = [
        name
        for name in table.columns
        if name not in ("", label_column) and (is_identifier_name(name) or not table.is_numeric(name))
    ]
    return next((name for name in candidates if table.count_values(name) == len(table)), None)


def _find_images(table: Table, options: DataOptions, row_indices: np.ndarray) -> tuple[str | None, ImageSource | None]:
    """Return the image column and its images. They only illustrate the report, so they need not exist by default."""
    if table.binary_suffix == ".npz":
        with open_npz(table.path) as arrays:
            if (key := find_image_key(arrays)) and arrays.read_header(key)[0][0] == len(table):
                return None, read_image_array(arrays, key)
    is_required = options.image_directory is not None or options.image_column is not None
    if not (is_required or find_columns_with_image_suffix(table)):
        return None, None
    finder = ImageFinder(options.image_directory or table.path.parent, "--images")
    try:
        column = str(find_image_column(table, finder, True, options.image_column))
        return column, resolve_image_files(table, column, finder, row_indices.tolist())
    except InputError as error:
        if is_required:
            raise
        logger.info(f"Continuing without images: {error}")
        return None, None


def read_embedding_dataset(path: Path, options: DataOptions) -> EmbeddingDataset:
    reject_template_list(path, options)
    table, embeddings = read_embedding_table(path, options)
    label_column = find_class_column(table, options)
    row_indices, class_names = read_table_labels(table, label_column, options, keep_spellings=True)
    check_finite_embeddings(table, embeddings, row_indices)
    image_column, images = _find_images(table, options, row_indices)
    id_column = _find_id_column(table, label_column, options.id_column)
    logger.info(describe_columns(label=label_column, image=image_column, ID=id_column))
    return EmbeddingDataset(
        embeddings if len(row_indices) == len(table) else embeddings[row_indices],
        row_indices,
        *encode_labels(class_names),
        LabelSource(table, label_column, image_column, id_column),
        read_cameras(table, image_column or id_column, row_indices),
        images,
    )
