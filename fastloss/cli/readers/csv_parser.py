"""Splits delimited text into rows of cells. Parsing is strict: an unbalanced quote is an error."""

import csv
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.dialect import SEPARATORS, Dialect

_NUM_DETECTION_LINES = 200  # number of lines used to detect the separator
# The "# " that numpy.savetxt writes before the header.
_NUMPY_HEADER_PATTERN = re.compile(r"\A((?:#.*\n)*)# (?=.*\n(?:[-+\de.,; \t]|nan)+$)", re.MULTILINE)
_QUOTING_HINT = "a cell that contains a quote must be quoted, with its inner quotes doubled"


class Row(NamedTuple):
    line_number: int
    last_line_number: int  # greater than `line_number` if a quoted cell contains a line break
    cells: list[str]  # without surrounding whitespace
    has_comment_prefix: bool  # the line starts with "# "
    has_quote_prefix: bool


class ParsedCsv(NamedTuple):
    rows: list[Row]  # excluding empty rows
    separator: str
    skipped_line_numbers: list[int]  # skipped because of --skip-lines or --comments


def _detect_separator(lines: list[str]) -> str:
    """Return the separator for which the most lines have the same cell count. The fallback is a space, or none."""
    sample = re.sub(r'"[^"\n]*"', "x", "\n".join(lines[: 5 * _NUM_DETECTION_LINES])).split("\n")
    sample = [line for line in sample if line.strip() and not line.startswith("# ")][:_NUM_DETECTION_LINES] or sample
    consistent_line_counts = {}
    for separator in SEPARATORS.values():
        counts = [line.count(separator) for line in sample]
        if separator != " " and (modal_count := statistics.mode(reversed(counts))):
            consistent_line_counts[separator] = counts.count(modal_count)
    has_spaces = statistics.mode(len(line.split()) > 1 for line in reversed(sample))
    fallback = SEPARATORS["space" if has_spaces else "none"]
    return max(consistent_line_counts, key=consistent_line_counts.__getitem__, default=fallback)


def _iterate_records(path: Path, lines: list[str], separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first line number, the last line number and the cells of each record."""
    csv.field_size_limit(2**31 - 1)  # A cell of Google Landmarks' train_clean.csv lists all the images of a class.
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for record in reader:
            yield line_number, reader.line_num, record
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line_number}: a quote is not closed at the end of its cell ({error}); {_QUOTING_HINT}. "
            f"Fix the line, or skip it with --skip-lines {line_number}"
        ) from None


def compile_cell_pattern(column_index: int, separator: str) -> re.Pattern[str]:
    """Return a pattern that matches a valid record, with the source text of cell `column_index` as group 1."""
    quoted_cell = '"(?:[^"]|"")*+"'
    if separator == " ":
        cell = rf"(?>{quoted_cell}|\S*)"
        return re.compile(rf"\s*(?:{cell}\s+){{{column_index}}}({cell})")
    cell = rf"(?> *{quoted_cell} *|[^{re.escape(separator)}\r\n]*)"
    return re.compile(rf"(?:{cell}{re.escape(separator)}){{{column_index}}}({cell})")


def parse_csv(path: Path, dialect: Dialect) -> ParsedCsv:
    with wrap_read_errors(path, 'a table in UTF-8 text, such as a spreadsheet\'s "CSV UTF-8"'):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it contains NUL bytes, as UTF-16 and binary files do")
    lines = _NUMPY_HEADER_PATTERN.sub(r"\1", text).split("\n")
    skipped_line_numbers = [
        line_number for line_number, line in enumerate(lines, 1) if line and dialect.should_skip_line(line_number, line)
    ]
    for line_number in skipped_line_numbers:
        lines[line_number - 1] = ""
    separator = SEPARATORS[dialect.separator] if dialect.separator else _detect_separator(lines)
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    elif '" ' in text:  # Strip the spaces after closing quotes.
        lines = [re.sub(f'" +(?={re.escape(separator)}|$)', '"', line) for line in lines]

    rows = []
    for line_number, last_line_number, record in _iterate_records(path, lines, separator):
        if last_line_number > line_number and not dialect.should_keep_line(line_number):
            # Two unbalanced quotes merge all the rows between them into one cell, which is still valid CSV.
            record_lines = lines[line_number - 1 : last_line_number]
            if sum(line.count(separator) >= len(record) - 1 for line in record_lines) > 1:
                raise InputError(
                    f"{path}, line {line_number}: a quoted cell spans the rows up to line {last_line_number}; "
                    f"{_QUOTING_HINT}. If it is one cell, pass --keep-lines {line_number}"
                )
        if any(cells := [cell.strip() for cell in record]):
            line = lines[line_number - 1]
            rows.append(Row(line_number, last_line_number, cells, line.startswith("# "), line.startswith('"')))
    return ParsedCsv(rows, separator, skipped_line_numbers)
