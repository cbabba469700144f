"""Reads a list of images and labels: lines such as "ann/1.jpg 0", or any table, with or without a header."""

import logging
import os
from pathlib import Path

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.binary_tables import BINARY_SUFFIXES, read_parquet_table
from fastloss.cli.readers.cells import NUMBER_PATTERN
from fastloss.cli.readers.column_names import describe_columns
from fastloss.cli.readers.csv_parser import Row
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.file_search import ImageFinder
from fastloss.cli.readers.image_columns import find_image_column, resolve_image_files
from fastloss.cli.readers.images import ImageSource, has_image_suffix
from fastloss.cli.readers.labels import find_label_column, read_table_labels
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.recordio import find_record_column, resolve_records
from fastloss.cli.readers.reid import read_cameras
from fastloss.cli.readers.sources import LabelSource
from fastloss.cli.readers.tables import Table
from fastloss.cli.readers.templates import reject_template_list
from fastloss.cli.readers.text_tables import read_table

logger = logging.getLogger(__name__)


def starts_with_data_row(rows: list[Row]) -> bool:
    """Check whether the first row has a path, a number, or a value that also occurs in its column."""
    first_cells = rows[0].cells
    if any(has_image_suffix(cell) or NUMBER_PATTERN.fullmatch(cell) or "/" in cell for cell in first_cells):
        return True
    other_rows = (row.cells for row in rows[1:] if row.cells != first_cells or len(first_cells) == 1)
    return any(cell == other for cells in other_rows for cell, other in zip(first_cells, cells, strict=False) if cell)


def _read_list_table(path: Path, options: DataOptions, finder: ImageFinder) -> Table:
    if path.suffix.lower() in BINARY_SUFFIXES:
        return read_parquet_table(path)

    def is_headerless(rows: list[Row]) -> bool:
        omits_suffixes = len(rows) > 1 and not any(map(has_image_suffix, rows[1].cells))
        return starts_with_data_row(rows) or (omits_suffixes and any(map(finder.find_matches, rows[0].cells)))

    return read_table(path, options.dialect, is_headerless)


def _expand_image_lists(table: Table, finder: ImageFinder) -> Table:
    """Give each image its own row if the cells of "images" are space-separated lists, as in Google Landmarks."""
    for column in table.match_columns(["images", "imageids"]):
        example = next((cell for cell in table.columns[column] if " " in cell), None)
        if example and not finder.find_matches(example):
            image_lists = [cell.split() for cell in table.columns[column]]
            row_indices = [row_index for row_index, names in enumerate(image_lists) for _ in names]
            columns = {name: [cells[index] for index in row_indices] for name, cells in table.columns.items()}
            columns[column] = [name for names in image_lists for name in names]
            return Table(table.path, [table.line_numbers[index] for index in row_indices], dict(columns))
    return table


def _check_repeated_images(
    source: LabelSource, images: ImageSource, row_indices: np.ndarray, class_names: np.ndarray, keep_conflicts: bool
) -> None:
    """Raise `InputError` for an image that is listed under two labels, and report any that is listed twice."""
    table = source.table
    first_samples: dict[str, int] = {}
    repeated_paths = []
    for sample_index, row_index in enumerate(row_indices.tolist()):
        path = images.get_name(row_index)
        if (first := first_samples.setdefault(os.path.normpath(path), sample_index)) == sample_index:
            continue
        repeated_paths.append(path)
        if class_names[first] != class_names[sample_index] and not keep_conflicts:
            raise table.make_cell_error(
                source.label_column,
                row_index,
                f"{table.describe_row(row_indices[first])} lists {path} under the label {str(class_names[first])!r}. "
                "Remove one of the rows, or pass --keep-conflicts to read both",
            )
    if repeated_paths:
        logger.warning(f"{table.path}: {len(repeated_paths):,} row(s) repeat an image, such as {repeated_paths[0]}")


def read_label_list(path: Path, options: DataOptions) -> IdentityDataset:
    reject_template_list(path, options)
    finder = ImageFinder(options.image_directory or path.parent, "--images")
    listed_table = _read_list_table(path, options, finder)
    logger.info(listed_table.parse_summary)
    table, record_column = _expand_image_lists(listed_table, finder), find_record_column(listed_table)
    image_column = str(find_image_column(table, finder, True, options.image_column or record_column))
    label_column = find_label_column(listed_table, options.label_column, image_column)
    if label_column == image_column:
        raise InputError(f"{path}: {label_column!r} cannot be both the label and the image; see --image-column")
    logger.info(describe_columns(label=label_column, image=image_column))
    row_indices, class_names = read_table_labels(table, label_column, options)
    images = (
        resolve_records(table, image_column, finder.root)
        if image_column == record_column
        else resolve_image_files(table, image_column, finder, row_indices.tolist())
    )
    source = LabelSource(table, label_column, image_column)
    _check_repeated_images(source, images, row_indices, class_names, options.keep_conflicts)
    cameras = read_cameras(table, image_column, row_indices)
    return IdentityDataset.from_class_names(images, class_names, row_indices, source, cameras)
