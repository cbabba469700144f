"""Reads a table with one sample per row, and detects its image, person, split and feature columns."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.cells import MISSING_VALUES, encode_labels, normalize_cell, normalize_name
from fastloss.cli.readers.column_names import SPLIT_NAMES, describe_columns
from fastloss.cli.readers.dialect import Dialect
from fastloss.cli.readers.file_search import ImageFinder
from fastloss.cli.readers.image_columns import find_image_column, resolve_image_files
from fastloss.cli.readers.person_ids import find_person_column, infer_person_ids, read_person_ids
from fastloss.cli.readers.samples import TEST, TRAIN, VALIDATION, Samples
from fastloss.cli.readers.tables import Table
from fastloss.cli.readers.text_tables import read_table

MAX_CATEGORIES = 50
_SPLITS_BY_NAME = {"0": TRAIN, "train": TRAIN, "training": TRAIN, "2": TEST, "test": TEST, "testing": TEST}
_SPLITS_BY_NAME |= dict.fromkeys(("1", "val", "valid", "validation"), VALIDATION)
_INDEX_COLUMN_NAMES = ("", "#", "id", "index", "unnamed:_0")


def read_splits(table: Table, column: str) -> np.ndarray:
    splits = np.array([_SPLITS_BY_NAME.get(normalize_cell(cell), -1) for cell in table.columns[column]])
    if (splits < 0).any():
        raise table.make_cell_error(column, int(splits.argmin()), "expected train, val or test, or 0, 1 or 2")
    return splits


def read_features(table: Table, columns: Sequence[str]) -> np.ndarray:
    """Return `columns` as a feature matrix, with categorical columns one-hot encoded."""
    if not columns:
        raise InputError(f"{table.path} has no image column and no feature columns")
    blocks = []
    for column in columns:
        if table.is_numeric(column):
            blocks.append(table.parse_numbers(column)[:, None])
            continue
        cells = ["" if cell.casefold() in MISSING_VALUES else normalize_name(cell) for cell in table.columns[column]]
        category_indices, categories = encode_labels(cells)
        if len(categories) > MAX_CATEGORIES:
            hint = "exclude it with --drop, or select it with --person if it contains person IDs"
            raise table.make_cell_error(column, 0, f"the column has more than {MAX_CATEGORIES} categories; {hint}")
        blocks.append(np.eye(len(categories))[category_indices])
    features = np.hstack(blocks)
    print(f"Features: {shorten(', '.join(columns), 300)}; {np.isnan(features).sum():,} missing values.")
    return features


class SampleTable:
    """The table at `path`, read according to `options`. If `image_directory` is set, an image column is required."""

    def __init__(self, path: Path, options: argparse.Namespace, image_directory: Path | None) -> None:
        self.table = table = read_table(path, Dialect.from_options(options)).drop_columns(options.drop)
        print(table.parse_summary)
        self.finder = ImageFinder(image_directory or path.parent, "--images")
        self.person_option = options.person
        self.image_column = find_image_column(table, self.finder, image_directory is not None, options.image_column)
        self.split_column = next(iter(table.match_columns(SPLIT_NAMES)), None)

    def _find_person_column(self, label_columns: Sequence[str]) -> str | None:
        if self.person_option is not None:
            return None if self.person_option == "none" else self.table.require_column(self.person_option)
        other_columns = [*label_columns, *filter(None, [self.image_column])]
        table = self.table.drop_columns(other_columns)
        return find_person_column(table, self.image_column is not None, self.split_column is not None)

    def get_data_columns(self, label_columns: Sequence[str] = ()) -> list[str]:
        """Return all columns except `label_columns` and the index, image, person and split columns."""
        excluded = {*label_columns, self.image_column, self.split_column, self._find_person_column(label_columns)}
        return [
            name
            for name in self.table.columns
            if name not in excluded and normalize_name(name) not in _INDEX_COLUMN_NAMES
        ]

    def build_samples(self, labels: np.ndarray, label_columns: Sequence[str]) -> Samples:
        """Use the images as inputs if there is an image column, else the data columns other than `label_columns`."""
        table, person_column = self.table, self._find_person_column(label_columns)
        label_text = shorten(", ".join(label_columns), 200)
        print(
            describe_columns(label=label_text, image=self.image_column, person=person_column, split=self.split_column)
        )
        person_ids = None if person_column is None else read_person_ids(table, person_column)
        splits = None if self.split_column is None else read_splits(table, self.split_column)
        if self.image_column is None:
            return Samples(read_features(table, self.get_data_columns(label_columns)), labels, splits, person_ids)
        images = resolve_image_files(table, self.image_column, self.finder)
        if person_ids is None and self.person_option is None:
            person_ids = infer_person_ids(images.paths)
        return Samples(images, labels, splits, person_ids)
