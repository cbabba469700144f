"""Detects a table's label column, validates the labels, and excludes or reports placeholder labels."""

import logging
import shlex
import unicodedata
from collections.abc import Callable, Collection

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.cells import MISSING_VALUES, NUMBER_PATTERN, encode_labels, normalize_cell, normalize_name
from fastloss.cli.readers.column_names import (
    GENERIC_NAMES,
    LABEL_NAMES,
    METADATA_NAMES,
    resembles_label_name,
    strip_punctuation,
)
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.tables import Table

# A class dominates if it has this many times the samples of the next one. In LFW, the largest ratio is 2.2.
_DOMINANCE_RATIO = 5
_MAX_DOMINANT_CLASSES = 3
_PLACEHOLDER_NAMES = frozenset(
    {"newwhale", "newindividual", "unknown", "unidentified", "unlabeled", "unlabelled", "none", "null", "na", "nan"}
)
logger = logging.getLogger(__name__)


def find_label_column(table: Table, column_name: str | None, image_column: str | None = None) -> str:
    """Return `column_name`, or the column with a name such as "label", or the only one that groups the rows."""
    if column_name is not None:
        return table.require_column(column_name)
    if image_column is not None:
        table = table.drop_columns([image_column])
    if named_columns := table.match_columns(LABEL_NAMES):
        other_columns = [*table.match_columns(GENERIC_NAMES), *filter(resembles_label_name, table.columns)]
        candidates = list(dict.fromkeys([*named_columns, *filter(table.has_groups, other_columns)]))
        return str(table.select_column(candidates, "label", "--label"))
    candidates = list(table.drop_columns(table.match_columns(METADATA_NAMES)).columns)
    if len(table.columns) > 1 or image_column is None:
        candidates = list(filter(table.has_groups, candidates))
    if len(candidates) != 1:
        choices = ", ".join(f"{name!r} ({cells[0][:40]})" for name, cells in list(table.columns.items())[:20])
        raise InputError(f"select the label column of {table.path} with --label: {choices or 'it has no other column'}")
    return candidates[0]


def _format_exclusion(label: str) -> str:
    return f"--exclude-label={shlex.quote(label)}"


def find_included_rows(labels: np.ndarray, options: DataOptions, source_name: object) -> np.ndarray:
    """Return the indices of the `labels` that are not excluded. An excluded 7 also matches 7.0."""
    if not options.excluded_labels:
        return np.arange(len(labels))
    name_indices, names = encode_labels(labels)
    texts, is_excluded = names.astype(str), np.zeros(len(names), bool)
    numbers = np.array([normalize_cell(text) if NUMBER_PATTERN.fullmatch(text) else text for text in texts])
    for label in options.excluded_labels:
        matches = (texts == label) | (numbers == label)
        if options.is_primary_file and not matches.any():
            raise InputError(f"{_format_exclusion(label)}: no sample of {source_name} has that label")
        is_excluded |= matches
    if is_excluded.all():
        raise InputError(f"--exclude-label excludes all the samples of {source_name}")
    row_indices = np.flatnonzero(~is_excluded[name_indices])
    logger.info(f"{source_name}: --exclude-label skips {len(labels) - len(row_indices):,} of {len(labels):,} samples.")
    return row_indices


def select_array_labels(labels: np.ndarray, options: DataOptions, source_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the included `labels`, and their values, which are strings or non-negative integers."""
    row_indices = find_included_rows(labels, options, source_name)
    labels = labels[row_indices]
    if labels.dtype.kind == "U":
        return row_indices, labels
    if not (is_valid := np.isfinite(labels) & (labels >= 0) & (labels == np.floor(labels))).all():
        index = is_valid.argmin()
        raise InputError(
            f"{source_name}: image {row_indices[index]} has the label {labels[index]}; expected an integer >= 0. "
            f"{_format_exclusion(str(labels[index]))} skips such images"
        )
    return row_indices, labels.astype(np.int64)


def _get_spelling_key(name: str) -> str:
    """Return a key that is equal for names that differ in letter case, spacing or number format."""
    name = unicodedata.normalize("NFKC", name).strip()
    return normalize_cell(name) if NUMBER_PATTERN.fullmatch(name) else normalize_name(name).rstrip(".")


def _is_mostly_numeric(names: Collection[str]) -> bool:
    return 2 * sum(bool(NUMBER_PATTERN.fullmatch(name)) for name in names) > len(names)


def _merge_spellings(names: Collection[str], make_error: Callable[[str, str], InputError]) -> dict[str, str]:
    """Map each of `names` to its class. Equal numbers (7 and 7.0) and equivalent Unicode strings are one class."""
    is_mostly_numeric = _is_mostly_numeric(names)
    first_spellings: dict[str, str] = {}
    class_names = {}
    for name in dict.fromkeys(names):
        normalized = unicodedata.normalize("NFKC", name)
        is_number = NUMBER_PATTERN.fullmatch(normalized)
        class_names[name] = first_spellings.setdefault(_get_spelling_key(name), normalized)
        if name.casefold() in MISSING_VALUES or normalize_cell(name) == "-1":
            raise make_error(name, "every sample needs a label")
        if is_mostly_numeric and not is_number:
            raise make_error(name, "most labels are numbers")
        if class_names[name] != normalized and not is_number:
            raise make_error(name, f"an earlier line spells it {class_names[name]!r}")
    return class_names


def _report_likely_typos(names: Collection[str], source_name: object) -> None:
    """Warn about distinct `names` that `_merge_spellings` would merge or reject."""
    first_spellings: dict[str, str] = {}
    similar_names = [
        f"{first_spelling!r} and {name!r}"
        for name in names
        if (first_spelling := first_spellings.setdefault(_get_spelling_key(name), name)) != name
    ]
    if similar_names:
        logger.warning(
            f"{source_name}: {len(similar_names):,} pair(s) of labels differ only in letter case, spacing or number "
            f"format, and are read as different classes: {'; '.join(similar_names[:3])}"
        )
    if _is_mostly_numeric(names) and (texts := [name for name in names if not NUMBER_PATTERN.fullmatch(name.strip())]):
        logger.warning(
            f"{source_name}: most labels are numbers, but {len(texts):,} are not, such as {texts[0]!r}. "
            f"Each is read as a class unless you pass {_format_exclusion(texts[0])}"
        )


def read_table_labels(
    table: Table, column: str, options: DataOptions, keep_spellings: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the included rows, and their class names.

    A missing label raises `InputError` without --exact-labels. So does one that looks like a typo, unless
    `keep_spellings`, in which case every distinct string is a class and similar ones are reported.
    """
    is_exact = keep_spellings or options.exact_labels
    cells = np.array(
        table.read_exact_cells(column) if is_exact else list(map(str.strip, table.columns[column])), object
    )
    row_indices = find_included_rows(cells, options, table.path)
    if options.exact_labels:
        return row_indices, cells[row_indices]
    names = cells[row_indices].tolist()

    def make_error(name: str, reason: str) -> InputError:
        hint = f"{_format_exclusion(name)} skips such rows, and --exact-labels treats each distinct string as a class"
        return table.make_cell_error(column, row_indices[names.index(name)], f"{reason}. {hint}")

    if not keep_spellings:
        class_names = _merge_spellings(names, make_error)
        return row_indices, np.array([class_names[name] for name in names], object)
    distinct_names = dict.fromkeys(names)
    for name in distinct_names:
        if normalize_cell(name.strip()) in ("-1", ""):
            raise make_error(name, "every sample needs a label")
    _report_likely_typos(distinct_names, table.path)
    return row_indices, cells[row_indices]


def report_placeholder_classes(labels: np.ndarray, class_names: np.ndarray, source_name: object) -> None:
    """Warn about classes that are far larger than all others, or that have a name such as "unknown"."""
    sizes = np.bincount(labels)
    largest = sizes.argsort()[::-1][: min(_MAX_DOMINANT_CLASSES, (len(sizes) - 1) // 2) + 1]
    gaps = np.flatnonzero(sizes[largest[:-1]] >= np.maximum(10, _DOMINANCE_RATIO * sizes[largest[1:]]))
    suspects = largest[: gaps[-1] + 1].tolist() if len(gaps) else []
    if class_names.dtype.kind == "U":
        suspects += [
            label for label, name in enumerate(class_names.tolist()) if strip_punctuation(name) in _PLACEHOLDER_NAMES
        ]
    for label in dict.fromkeys(suspects):
        name = str(class_names[label])
        logger.warning(
            f"{source_name}: the class {name!r} has {sizes[label]:,} samples ({sizes[label] / len(labels):.0%}); "
            f"the median class has {np.median(sizes):g}. If it is a placeholder, pass {_format_exclusion(name)}"
        )
