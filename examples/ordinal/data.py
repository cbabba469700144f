"""Loads datasets with an ordinal label, such as an age, a grade or a count."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.cells import normalize_name
from fastloss.cli.readers.file_search import find_files
from fastloss.cli.readers.images import ImageFiles, is_image_file
from fastloss.cli.readers.person_ids import infer_person_ids
from fastloss.cli.readers.sample_tables import SampleTable, read_features
from fastloss.cli.readers.samples import Samples
from fastloss.cli.readers.tables import Table

_AGE_DIRECTORY_PATTERN = re.compile(r"\d{1,3}")
# Matches the file names of UTKFace, a few of which omit the gender or the race, and of CACD.
_AGE_FILE_NAME_PATTERN = re.compile(r"(\d{1,3})_(\d?_\d?_?\d{8,}|\D.*_\d{4}\b)")
_LABEL_COLUMN_NAMES = ("age", "rings", "rank", "grade", "label")


def load_abalone_rings() -> Samples:
    """Load the ring counts of 4,177 abalone shells (Nash et al., UCI, CC BY 4.0) from scikit-lego."""
    try:
        from sklego.datasets import load_abalone
    except ImportError:
        raise InputError("the default dataset requires scikit-lego; install fastloss's examples extra") from None
    frame = load_abalone(as_frame=True)
    table = Table(Path("abalone"), range(len(frame)), {name: list(map(str, frame[name])) for name in frame})
    return Samples(read_features(table, [name for name in frame if name != "rings"]), table.parse_numbers("rings"))


def load_face_ages(root: Path, split_by_person: bool = True) -> Samples:
    """Load the images under `root`, labeled by age.

    The age is read from the file name (26_1_2_20170116174525125.jpg, 26_Ann_Lee_0001.jpg) or from a directory name
    (26/111/638660-0.jpg).
    """
    paths = [path for path in find_files(root) if is_image_file(path)]
    if not paths:
        raise InputError(f"{root} contains no images")
    use_file_names = any(_AGE_FILE_NAME_PATTERN.match(path.name) for path in paths)
    ages = []
    for path in paths:
        if use_file_names:
            age = match[1] if (match := _AGE_FILE_NAME_PATTERN.match(path.name)) else None
            expected = "a file name such as AGE_GENDER_RACE_DATE.jpg"
        else:
            age = next(filter(_AGE_DIRECTORY_PATTERN.fullmatch, path.parent.relative_to(root).parts), None)
            expected = "a parent directory whose name is the age"
        if age is None:
            raise InputError(f"cannot determine the age of {path}; expected {expected}")
        ages.append(int(age))
    images = ImageFiles([str(path) for path in paths])
    person_ids = infer_person_ids(images.paths) if split_by_person else None
    return Samples(images, np.array(ages, dtype=np.float64), person_ids=person_ids)


def _read_labels(table: Table, column: str, order: Sequence[str] | None) -> np.ndarray:
    if order:
        ranks = {normalize_name(name): rank for rank, name in enumerate(order)}
        labels = np.array([ranks.get(normalize_name(cell), np.nan) for cell in table.columns[column]], dtype=np.float64)
    elif table.is_numeric(column):
        labels = table.parse_numbers(column)
    else:
        raise table.make_cell_error(column, 0, "list the labels from lowest to highest with --order")
    if np.isnan(labels).any():
        reason = f"expected one of {', '.join(order)}" if order else "every row needs a label; see --skip-lines"
        raise table.make_cell_error(column, int(np.isnan(labels).argmax()), reason)
    return labels


def load_dataset(options: argparse.Namespace) -> Samples:
    if options.data is None:
        return load_abalone_rings()
    if options.data.is_dir():
        return load_face_ages(options.data, options.person != "none")
    sample_table = SampleTable(options.data, options, options.images)
    table = sample_table.table
    candidates = [table.require_column(options.label)] if options.label else table.match_columns(_LABEL_COLUMN_NAMES)
    column = table.select_column(candidates, "label", "--label")
    if column is None:
        raise InputError(f"select the label column of {options.data} with --label: {', '.join(table.columns)}")
    return sample_table.build_samples(_read_labels(table, column, options.order), [column])
