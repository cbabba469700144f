"""Reads a text table. Every nonempty line is used, is reported as skipped, or raises `InputError`."""

import codecs
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.cells import NUMBER_PATTERN, normalize_name
from fastloss.cli.readers.column_names import is_identifier_name
from fastloss.cli.readers.csv_parser import Row, compile_cell_pattern, parse_csv
from fastloss.cli.readers.dialect import DECIMAL_MARKS, Dialect
from fastloss.cli.readers.images import has_image_suffix
from fastloss.cli.readers.summary_rows import find_summary_rows
from fastloss.cli.readers.tables import Table

_NUM_DETECTION_ROWS = 200  # number of rows used to detect the header
_MIN_BINARY_ATTRIBUTES = 10  # This many columns of 0 and 1 identify a table like CelebA's.


@dataclass(frozen=True, kw_only=True)
class TextTable(Table):
    last_line_numbers: Sequence[int]
    column_indices: Mapping[str, int]  # the index of each column among the cells of a line

    def _read_source(self) -> tuple[bytes, list[bytes]]:
        """Return the byte order mark, if any, and the lines with their terminators."""
        data = self.path.read_bytes()
        byte_order_mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        return byte_order_mark, data.removeprefix(byte_order_mark).splitlines(keepends=True)

    def _partition_records(self, lines: list[bytes], column: str) -> Iterator[tuple[str, str, str]]:
        """Yield each row's source text before the cell of `column`, in that cell, and after it."""
        pattern = compile_cell_pattern(self.column_indices[column], self.separator)
        for first, last in zip(self.line_numbers, self.last_line_numbers, strict=True):
            record = b"".join(lines[first - 1 : last]).decode()
            if (match := pattern.match(record)) is None:
                raise InputError(f"{self.path}, line {first}: the row has no cell for the column {column!r}")
            yield record[: match.start(1)], match[1], record[match.end(1) :]

    def read_exact_cells(self, column: str) -> Sequence[str]:
        cells = [cell for _, cell, _ in self._partition_records(self._read_source()[1], column)]
        if all(cell.startswith(" ") for cell in cells):  # The space is part of the separator, as in "1.jpg, Ann".
            cells = [cell.lstrip(" ") for cell in cells]
        return [cell.strip(" ")[1:-1].replace('""', '"') if _is_quoted(cell) else cell for cell in cells]

    def encode_corrected(self, column: str, new_cells: Mapping[int, str], keep_mask: np.ndarray, output: Path) -> bytes:
        """Return the bytes of the file, in which only the changed cells and the dropped lines differ."""
        byte_order_mark, lines = self._read_source()
        records = list(self._partition_records(lines, column))
        padding = " " if all(cell.startswith(" ") for _, cell, _ in records) else ""
        for row_index in {*new_cells, *np.flatnonzero(~keep_mask).tolist()}:
            text = ""
            if keep_mask[row_index]:
                prefix, old_cell, suffix = records[row_index]
                text = prefix + padding + self._encode_cell(new_cells[row_index], _is_quoted(old_cell)) + suffix
            first, last = self.line_numbers[row_index], self.last_line_numbers[row_index]
            lines[first - 1 : last] = [text.encode(), *[b""] * (last - first)]
        return byte_order_mark + b"".join(lines)

    def _encode_cell(self, cell: str, always_quote: bool) -> str:
        if self.separator == " " and not always_quote and cell.split() != [cell]:
            raise InputError(f"{self.path} is separated by spaces, so it cannot store the label {cell!r}")
        has_special_character = any(character in cell for character in self.separator + '"\r\n')
        if always_quote or has_special_character or cell != cell.strip() or cell.startswith("# "):
            return '"' + cell.replace('"', '""') + '"'
        return cell


def _is_quoted(source_cell: str) -> bool:
    return source_cell.lstrip(" ").startswith('"')


def _get_trimmed_width(cells: Sequence[str]) -> int:
    """Return the number of cells, excluding trailing empty ones."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1]), 0)


def _omits_first_name(header: Row, rows: list[Row]) -> bool:
    """Check whether `header` has no name for the first column, as in CelebA's files and in R's write.table."""
    if is_identifier_name(header.cells[0]) or len(header.cells) < 2:
        return False
    if header.has_quote_prefix:
        row_names = {row.cells[0] for row in rows if row.has_quote_prefix and row.cells[0].isdecimal()}
        return len(row_names) == len(rows)
    labels = {"-1", "1", "0"} if len(header.cells) >= _MIN_BINARY_ATTRIBUTES else {"-1", "1"}
    return all(has_image_suffix(row.cells[0]) and set(row.cells[1:]) <= labels for row in rows)


def _strip_title_rows(path: Path, rows: list[Row], dialect: Dialect, min_width: int) -> list[Row]:
    """Drop the rows before the header, which is the first row with the typical width and mostly nonempty cells."""
    sample = [row.cells for row in rows if not row.has_comment_prefix][:_NUM_DETECTION_ROWS]
    sample = sample or [row.cells for row in rows]
    width = statistics.mode(map(len, reversed(sample))) if sample else 0
    typical_rows = [cells for cells in sample if len(cells) == width]
    width = max(map(_get_trimmed_width, typical_rows), default=0)  # Every line may end with a separator.
    if width < min_width:
        raise InputError(f"{path} has no rows with {min_width} or more columns; if it should, pass --separator")
    min_nonempty_cells = max(1, max(sum(map(bool, cells)) for cells in typical_rows) // 2)
    header_candidates = (
        index
        for index, row in enumerate(rows)
        if len(row.cells) >= width
        and sum(map(bool, row.cells[1:])) >= min_nonempty_cells
        and not row.has_comment_prefix
    )
    start = next(header_candidates, 0)
    if not start:
        return rows
    previous, first_cells = rows[start - 1], rows[start].cells
    has_numbers, has_images = any(map(NUMBER_PATTERN.fullmatch, first_cells)), any(map(has_image_suffix, first_cells))
    if previous.has_comment_prefix:
        if len(previous.cells) == width and has_numbers and not has_images:
            return [previous._replace(cells=[previous.cells[0][2:], *previous.cells[1:]]), *rows[start:]]
    elif len(previous.cells) == width - 1 and (
        dialect.row_names or _omits_first_name(previous, rows[start : start + _NUM_DETECTION_ROWS])
    ):
        return [previous._replace(cells=["", *previous.cells]), *rows[start:]]
    elif (
        (has_numbers or has_images)
        and 1 < len(previous.cells) < width
        and all(cell and not NUMBER_PATTERN.fullmatch(cell) for cell in previous.cells)
    ):
        raise InputError(
            f"{path}, line {previous.line_number}: the header has {len(previous.cells)} names, but line "
            f"{rows[start].line_number} has {width} cells; name every column. Pass --row-names if only the first "
            f"column has no name, or --skip-lines {previous.line_number} if the line is a title"
        )
    return rows[start:]


def _format_line_ranges(line_numbers: Sequence[int]) -> list[str]:
    """Format `line_numbers` as arguments of --skip-lines: [1, 2, 3, 7] becomes ["1-3", "7"]."""
    runs = np.split(np.array(line_numbers), np.flatnonzero(np.diff(line_numbers) > 1) + 1)
    return [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]


def _select_data_rows(
    path: Path, header: list[str], rows: list[Row], dialect: Dialect, skipped_lines: dict[str, list[int]]
) -> list[Row]:
    """Return the data rows, padded or trimmed to the width of `header`. Appends the other lines to `skipped_lines`."""
    data_rows, header_width = [], _get_trimmed_width(header)
    for row in rows:
        line_number, cells, has_comment_prefix = row.line_number, row.cells, row.has_comment_prefix
        has_valid_width = len(cells) == len(header) or (
            len(cells) >= header_width and _get_trimmed_width(cells) <= len(header)
        )
        if cells[:header_width] == header[:header_width]:
            skipped_lines["repeated headers"].append(line_number)
        elif has_comment_prefix and not (has_valid_width and any(cells[1:])):
            skipped_lines["comments"].append(line_number)
        elif has_comment_prefix and not dialect.should_keep_line(line_number):
            raise InputError(
                f"{path}, line {line_number}: this starts with # like a comment, but has the cells of a data row; "
                f"--comments skips such lines, and --keep-lines {line_number}-{rows[-1].line_number} reads them as data"
            )
        elif not has_valid_width:
            raise InputError(
                f"{path}, line {line_number}: {len(cells)} cells, but the header has {len(header)}; "
                f"fix the line, skip it with --skip-lines {line_number}, or pass --separator"
            )
        elif len(cells) == len(header):
            data_rows.append(row)
        else:
            data_rows.append(row._replace(cells=cells[: len(header)] + [""] * (len(header) - len(cells))))
    if not data_rows:
        raise InputError(f"{path} has a header but no rows")
    return data_rows


def _reject_summary_rows(path: Path, rows: list[Row], dialect: Dialect) -> None:
    summary_line_numbers = [
        row.line_number for row in find_summary_rows(rows) if not dialect.should_keep_line(row.line_number)
    ]
    if summary_line_numbers:
        ranges = " ".join(_format_line_ranges(summary_line_numbers))
        raise InputError(
            f"{path}, line {summary_line_numbers[0]}: this looks like a row of totals, statistics or notes; "
            f"--skip-lines {ranges} skips such rows, and --keep-lines {ranges} reads them as data"
        )


def read_table(
    path: Path,
    dialect: Dialect,
    is_headerless: Callable[[list[Row]], bool] | None = None,
    expected_row_count: int | None = None,
) -> TextTable:
    """Read the table at `path`.

    The header is required, unless `is_headerless(rows)` is true. The columns are then named "column 1", "column 2"
    and so on. `expected_row_count` is for a table that accompanies an array. Such a table may have a single column,
    and is not searched for summary rows if it has that many rows.
    """
    parsed = parse_csv(path, dialect)
    rows = _strip_title_rows(path, parsed.rows, dialect, min_width=2 if expected_row_count is None else 1)
    title_rows = parsed.rows[: len(parsed.rows) - len(rows)]
    for row in title_rows:
        if not row.has_comment_prefix and (image_name := next(filter(has_image_suffix, row.cells), None)):
            raise InputError(
                f"{path}, line {row.line_number}: the row of {image_name!r} has too few cells; see --skip-lines"
            )
    header = rows[0].cells
    if is_headerless is not None and is_headerless(rows):
        num_columns = max(_get_trimmed_width(row.cells) for row in rows[:_NUM_DETECTION_ROWS])
        header = [f"column {index + 1}" for index in range(num_columns)]
    elif image_name := next(filter(has_image_suffix, header), None):
        raise InputError(
            f"{path}, line {rows[0].line_number}: expected a header, got the image name {image_name!r}; "
            "add a row of column names above it"
        )
    else:
        rows = rows[1:]
    skipped_lines = {
        "titles": [row.line_number for row in title_rows],
        "comments": [],
        "repeated headers": [],
        "as requested": parsed.skipped_line_numbers,
    }
    rows = _select_data_rows(path, header, rows, dialect, skipped_lines)
    if len(rows) != expected_row_count:
        _reject_summary_rows(path, rows, dialect)

    named_indices = [
        (name, index) for index, name in enumerate(header) if name or any(row.cells[index] for row in rows)
    ]
    name_counts = Counter(normalize_name(name) for name, _ in named_indices)
    if duplicates := [name for name, _ in named_indices if name_counts[normalize_name(name)] > 1]:
        raise InputError(
            f"{path}: two columns are named {duplicates[0]!r}; the first row must have unique column names"
        )
    summary = f"{path}: {len(rows):,} rows"
    for reason, line_numbers in skipped_lines.items():
        if line_numbers:
            ranges = _format_line_ranges(line_numbers)
            ranges_text = ", ".join(ranges[:8] + ["..."] * (len(ranges) > 8))
            summary += f"; skipped {len(line_numbers):,} line(s), {reason}: {ranges_text}"
    return TextTable(
        path,
        [row.line_number for row in rows],
        {name: [row.cells[index] for row in rows] for name, index in named_indices},
        parsed.separator,
        DECIMAL_MARKS.get(dialect.decimal or ""),
        summary + ".",
        last_line_numbers=[row.last_line_number for row in rows],
        column_indices=dict(named_indices),
    )
