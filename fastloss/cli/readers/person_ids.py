"""Reads each sample's person ID, so that no person is in both the training set and the test set."""

import os
import re
from collections.abc import Sequence

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.cells import MISSING_VALUES, normalize_cell, normalize_name
from fastloss.cli.readers.column_names import GENERIC_NAMES, PERSON_NAMES, has_id_suffix
from fastloss.cli.readers.tables import Table

# Group 1 of each pattern is the person, in the file names of the dataset.
_FILE_NAME_PATTERNS = {
    "AFAD": re.compile(r"(\d+)-\d+"),  # 638660-0
    "CACD": re.compile(r"\d{1,3}_(\D.*)_\d{4}"),  # 53_Ann_Lee_0001
    "IMDB-WIKI": re.compile(r"(nm\d+)_rm\d+.*", re.IGNORECASE),  # nm0000001_rm124825600_1899-5-10_1968
    "AgeDB": re.compile(r"\d+_(\D.*)_\d{1,3}_[fm]", re.IGNORECASE),  # 0_AnnLee_35_f
    "FG-NET": re.compile(r"(\d{3})A\d\d[ab]?", re.IGNORECASE),  # 001A02
    "MORPH": re.compile(r"(\d{5,6})_\d{1,2}[FM]\d\d", re.IGNORECASE),  # 009055_0M54
}


def find_person_column(table: Table, has_images: bool, has_split: bool) -> str | None:
    """Return the column with a name such as "patient", or a column "id" or "name" whose values repeat.

    Any other repeating identifier, such as "case_id", raises `InputError` unless the table defines its own split.
    """
    candidates = [*table.match_columns(PERSON_NAMES), *filter(table.has_groups, table.match_columns(GENERIC_NAMES))]
    if has_images and not candidates:
        candidates = table.match_columns(["name"])
    if candidates or has_split:
        return table.select_column(candidates, "person", "--person")
    for column in table.columns:
        if has_id_suffix(column) and table.has_groups(column):
            raise InputError(
                f"{table.path}: the values of {column!r} repeat, so it could identify a person; "
                f"pass --person {column!r} to split by it, or --person none to split by row"
            )
    return None


def read_person_ids(table: Table, column: str) -> np.ndarray:
    person_ids = [normalize_cell(normalize_name(cell)) for cell in table.columns[column]]
    if missing_rows := [index for index, person_id in enumerate(person_ids) if person_id in MISSING_VALUES]:
        reason = "rows are split by person, so each needs a person ID; pass --person with another column, or none"
        raise table.make_cell_error(column, missing_rows[0], reason)
    return np.array(person_ids)


def infer_person_ids(paths: Sequence[str]) -> np.ndarray | None:
    """Extract person IDs from `paths` if most file names have the format of a known dataset, else return None.

    A file whose name does not have that format is treated as a separate person.
    """
    stems = [os.path.splitext(os.path.basename(path))[0] for path in paths]
    for dataset_name, pattern in _FILE_NAME_PATTERNS.items():
        matches = [pattern.fullmatch(stem) for stem in stems]
        if 2 * sum(map(bool, matches)) > len(paths):
            print(f"Person IDs are read from the file names, which have the format of {dataset_name}.")
            return np.array([match[1] if match else path for match, path in zip(matches, paths, strict=True)])
    return None
