"""Loads datasets with binary attributes, and their rules."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.cells import normalize_name
from fastloss.cli.readers.column_names import SPLIT_NAMES
from fastloss.cli.readers.dialect import Dialect
from fastloss.cli.readers.file_search import find_files
from fastloss.cli.readers.image_columns import find_image_column
from fastloss.cli.readers.images import has_image_suffix
from fastloss.cli.readers.npz import open_npz
from fastloss.cli.readers.sample_tables import SampleTable, read_splits
from fastloss.cli.readers.samples import TEST, TRAIN, Samples
from fastloss.cli.readers.text_tables import read_table
from fastloss.rules import AtLeastOne, AtMostOne, Excludes, Requires, Rule, Rules

RULE_PRESETS = {"fh37k": Rules.fh37k, "celeba": Rules.celeba}
LABEL_FILES = ("facial_hair_annotations.csv", "list_attr_celeba.txt", "list_attr_celeba.csv")
PARTITION_FILES = ("label_partition.csv", "list_eval_partition.txt", "list_eval_partition.csv")
_EXPECTED_LABELS = "expected 0 and 1 throughout, or -1 and 1 throughout, with missing labels left empty (NaN)"

AttributeDataset = tuple[Samples, Sequence[str], Rules | None]  # samples, attribute names, and rules if known


def load_digit_attributes() -> AttributeDataset:
    """Load scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI), labeled with each value and its properties."""
    from sklearn.datasets import load_digits

    images, values = load_digits(return_X_y=True)
    digit_names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    properties = {"even": [0, 2, 4, 6, 8], "prime": [2, 3, 5, 7], "square": [0, 1, 4, 9], "large": [5, 6, 7, 8, 9]}
    rule_list: list[Rule] = [AtMostOne(digit_names), AtLeastOne(digit_names)]
    for name, digits in properties.items():
        rule_list += [Requires(name, digits), Excludes(f"~{name}", digits)]
    rules = Rules([*digit_names, *properties], rule_list)
    labels = np.column_stack([np.eye(10)[values], *(np.isin(values, digits) for digits in properties.values())])
    return Samples(images, labels), rules.names, rules


def _binarize_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert -1/+1 labels to 0/1. Also return the indices of invalid labels; -1 is invalid if any label is 0."""
    labels = labels.astype(np.float32)
    if not (labels == 0).any():
        labels[labels == -1] = 0
    return labels, np.argwhere((labels != 0) & (labels != 1) & ~np.isnan(labels))


def _load_npz(path: Path, rules: Rules | None) -> AttributeDataset:
    with open_npz(path) as arrays:
        test_suffix = next((suffix for suffix in ("_test", "_val", "_eval") if "x" + suffix in arrays), "_test")
        suffixes = ("_train", test_suffix) if "x_train" in arrays else ("",)
        if missing := [name + suffix for name in "xy" for suffix in suffixes if name + suffix not in arrays]:
            raise ValueError(f"it has no {missing[0]}; expected x and y, or x_train, y_train, x_test and y_test")
        for suffix in suffixes:
            x, y = arrays["x" + suffix], arrays["y" + suffix]
            if x.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
                raise ValueError(f"expected numbers in x{suffix} and y{suffix}, got {x.dtype} and {y.dtype}")
            if x.ndim < 2 or y.ndim != 2 or len(x) != len(y) or np.isinf(x).any():
                raise ValueError(f"expected finite x{suffix} [N, D] and y{suffix} [N, K], got {x.shape} and {y.shape}")
        x, y = (np.concatenate([arrays[name + suffix] for suffix in suffixes]) for name in "xy")
        labels, invalid_indices = _binarize_labels(y)
        if len(invalid_indices):
            raise ValueError(f"a label is {y[tuple(invalid_indices[0])]}; {_EXPECTED_LABELS}")
        default_attributes = y.shape[1] if rules is None else rules.names
        names = Rules(arrays["names"].astype(str) if "names" in arrays else default_attributes).names
        if len(names) != y.shape[1]:
            raise ValueError(f"it has {y.shape[1]} label columns for {len(names)} attribute names")
        if rules is not None:
            column_indices = {normalize_name(name): index for index, name in enumerate(names)}
            if missing := [name for name in rules.names if normalize_name(name) not in column_indices]:
                raise ValueError(f"its names do not include the rules' attribute {missing[0]!r}")
            labels, names = labels[:, [column_indices[normalize_name(name)] for name in rules.names]], rules.names
        elif "parent" in arrays:
            rules = Rules.from_hierarchy(arrays["parent"], names)
        splits = np.where(np.arange(len(x)) < len(arrays["x_train"]), TRAIN, TEST) if len(suffixes) > 1 else None
        return Samples(x.reshape(len(x), -1), labels, splits), names, rules


def _normalize_image_name(name: str) -> str:
    return normalize_name(name.rpartition(".")[0] if has_image_suffix(name) else name)


def _read_partition_file(sample_table: SampleTable, path: Path) -> np.ndarray:
    """Return the split of each image in `sample_table`, as listed in the file at `path`."""
    partition = read_table(path, Dialect(), is_headerless=lambda rows: any(map(str.isdigit, rows[0].cells[1:])))
    split_column = next(iter(partition.match_columns([*SPLIT_NAMES, "column2"])), None)
    image_column = sample_table.image_column
    if split_column is None or image_column is None:
        raise InputError(f"{path} must list the table's images, each with a partition of 0, 1 or 2")
    listed_names = partition.columns[find_image_column(partition, sample_table.finder, required=True) or ""]
    listed_splits = read_splits(partition, split_column).tolist()
    split_by_image: dict[str, int] = {}
    for row_index, (name, split) in enumerate(zip(listed_names, listed_splits, strict=True)):
        if split_by_image.setdefault(_normalize_image_name(name), split) != split:
            raise partition.make_cell_error(split_column, row_index, f"an earlier line assigns {name} to another split")
    table = sample_table.table
    splits = np.array([split_by_image.get(_normalize_image_name(name), -1) for name in table.columns[image_column]])
    if (splits < 0).any():
        raise table.make_cell_error(image_column, int(splits.argmin()), f"{path} does not list it")
    return splits


def _load_table(path: Path, rules: Rules | None, options: argparse.Namespace) -> AttributeDataset:
    if path.is_dir():
        files = {file.name.lower(): file for file in find_files(path) if file.suffix.lower() in (".csv", ".txt")}
        if not (label_paths := [files[name] for name in LABEL_FILES if name in files]):
            raise InputError(f"{path} contains none of {', '.join(LABEL_FILES)}; pass the path of the label table")
        partition_path = next((files[name] for name in PARTITION_FILES if name in files), None)
        path, image_directory = label_paths[0], options.images or path
    else:
        partition_path = next((path.with_name(name) for name in PARTITION_FILES if path.with_name(name).exists()), None)
        image_directory = options.images
    sample_table = SampleTable(path, options, image_directory)
    table = sample_table.table
    if rules is None and options.rules is None and not options.labels:
        presets = (build_rules() for build_rules in RULE_PRESETS.values())
        rules = next((preset for preset in presets if all(map(table.find_column, preset.names))), None)
    if rules is not None:
        columns = [table.require_column(name) for name in rules.names]
    elif options.labels:
        columns = [table.require_column(name) for name in options.labels]
    elif sample_table.image_column is not None:
        columns = sample_table.get_data_columns()
        if text_columns := [column for column in columns if not table.is_numeric(column)]:
            raise table.make_cell_error(text_columns[0], 0, "if the column is not an attribute, exclude it with --drop")
    else:
        raise InputError(f"{path} has no image column, so select the attribute columns with --labels or --rules")
    if not columns:
        raise InputError(f"{path} has no attribute columns")
    labels, invalid_indices = _binarize_labels(np.column_stack([table.parse_numbers(column) for column in columns]))
    if len(invalid_indices):
        row_index, column_index = invalid_indices[0].tolist()
        raise table.make_cell_error(columns[column_index], row_index, _EXPECTED_LABELS)
    samples = sample_table.build_samples(labels, columns)
    if partition_path is not None and samples.splits is None:
        samples = dataclasses.replace(samples, splits=_read_partition_file(sample_table, partition_path))
    return samples, columns if rules is None else rules.names, rules


def load_dataset(options: argparse.Namespace) -> AttributeDataset:
    rules = None
    if options.rules not in (None, "discover"):
        preset_name = options.rules.lower()
        try:
            rules = RULE_PRESETS[preset_name]() if preset_name in RULE_PRESETS else Rules.load(options.rules)
        except ValueError as error:
            raise InputError(error) from None
    if options.data is None:
        samples, names, digit_rules = load_digit_attributes()
        if rules is not None and rules.names != names:
            raise InputError(f"--rules {options.rules} does not match the attributes of the digits; pass a dataset")
        rules = rules or digit_rules
    elif options.data.suffix.lower() == ".npz":
        samples, names, rules = _load_npz(options.data, rules)
    else:
        samples, names, rules = _load_table(options.data, rules, options)
    return samples, names, None if options.rules == "discover" else rules
