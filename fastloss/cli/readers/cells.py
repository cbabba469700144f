"""Parses table cells: names, numbers, booleans and missing values."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-"})
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1.200 is 1.2 or 1200, depending on the locale
_INTEGER_PATTERN = re.compile(r"[+-]?[1-9]\d*")


def normalize_name(name: str) -> str:
    """Case-fold `name`, convert it to Unicode NFC, and replace each run of whitespace and underscores with "_"."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", name.strip().casefold()))


def normalize_cell(cell: str) -> str:
    """Lowercase `cell`, and strip a zero fraction and exponent: "1.0", "1,0" and "1E+00" all become "1"."""
    return re.sub(r"([.,]0+)?(e\+0+)?$", "", cell.lower())


def encode_labels(names: np.ndarray | Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the int64 index of each of `names` among the sorted distinct names, and those names."""
    if isinstance(names, np.ndarray) and names.dtype != object:
        distinct_names, labels = np.unique(names, return_inverse=True)
        return labels.astype(np.int64), distinct_names
    # An array of fixed-width strings would store every name at the length of the longest.
    labels, distinct_names = pd.factorize(np.asarray(names, dtype=object), sort=True)
    return labels.astype(np.int64), distinct_names.astype(str)


def _normalize_minus_sign(cell: str) -> str:
    return cell.replace("\N{MINUS SIGN}", "-")


def parse_number(cell: str, decimal_mark: str | None = None) -> float | None:
    """Return the value of `cell`: NaN if it is a missing value, and None if it is not a number or a boolean.

    If `decimal_mark` is None, both "." and "," are accepted as the decimal mark.
    """
    text = _normalize_minus_sign(cell.casefold())
    if text in MISSING_VALUES or text in BOOLEAN_VALUES:
        return BOOLEAN_VALUES.get(text, math.nan)
    if decimal_mark is not None:
        thousands_separator = f"[{',' if decimal_mark == '.' else '.'}' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
        if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({thousands_separator}\d{{3}})+(\{decimal_mark}\d*)?", text):
            text = re.sub(thousands_separator, "", text)
        elif re.search(thousands_separator, text):
            return None
    if NUMBER_PATTERN.fullmatch(text) and abs(number := float(text.replace(",", "."))) < 1e38:
        return number
    return None


def detect_decimal_marks(cells: Collection[str]) -> set[str]:
    """Return the marks that occur in `cells` where they cannot be thousands separators, as in 0,125 or 1.5."""
    candidates = (_normalize_minus_sign(cell) for cell in cells if "." in cell or "," in cell)
    return {
        "." if "." in cell else ","
        for cell in candidates
        if NUMBER_PATTERN.fullmatch(cell) and not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell)
    }


def find_ambiguous_number(cells: Collection[str], table_marks: Collection[str]) -> str | None:
    """Return a cell of one column whose "." or "," could be a decimal mark or a thousands separator, if there is one.

    `table_marks` are the decimal marks that the table is known to use.
    """
    for mark in sorted({".", ","} - detect_decimal_marks(cells)):
        candidates = [
            cell for cell in cells if mark in cell and _AMBIGUOUS_NUMBER_PATTERN.fullmatch(_normalize_minus_sign(cell))
        ]
        if candidates and set(table_marks) != {mark}:
            return candidates[0]
        # A program that writes 830 without decimals would write 1.2, not 1.200.
        zero_padded = next((cell for cell in candidates if cell.endswith("0")), None)
        if zero_padded and any(map(_INTEGER_PATTERN.fullmatch, cells)):
            return zero_padded
    return None
