"""A table of text cells with named columns, independent of its file format."""

import csv
import hashlib
import io
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.cells import (
    BOOLEAN_VALUES,
    MISSING_VALUES,
    detect_decimal_marks,
    find_ambiguous_number,
    normalize_name,
    parse_number,
)
from fastloss.cli.readers.column_names import strip_punctuation
from fastloss.cli.readers.dialect import DECIMAL_MARKS


@dataclass(frozen=True)
class Table:
    path: Path
    line_numbers: Sequence[int]  # one for each row
    columns: dict[str, Sequence[str]]
    separator: str = ","
    decimal_mark: str | None = None
    parse_summary: str = ""  # a message with the row count and the skipped lines

    binary_suffix: ClassVar[str | None] = None  # the file name suffix of a binary format

    def __len__(self) -> int:
        return len(self.line_numbers)

    @cached_property
    def _columns_by_normalized_name(self) -> dict[str, str]:
        return {normalize_name(name): name for name in self.columns}

    def find_column(self, name: str) -> str | None:
        """Return the column that equals `name`, or else matches it after `normalize_name`, or None."""
        return name if name in self.columns else self._columns_by_normalized_name.get(normalize_name(name))

    def match_columns(self, names: Iterable[str]) -> list[str]:
        """Return the columns that are one of `names` after `strip_punctuation`, in the order of `names`."""
        columns_by_name = defaultdict(list)
        for column in self.columns:
            columns_by_name[strip_punctuation(column)].append(column)
        return [column for name in names for column in columns_by_name.pop(name, ())]

    def count_values(self, column: str) -> int:
        return len(set(self.columns[column]))

    def has_groups(self, column: str) -> bool:
        """Check whether `column` is neither constant nor unique."""
        return 1 < self.count_values(column) < len(self)

    def select_column(self, candidates: Sequence[str], role: str, option: str) -> str | None:
        """Return the first of `candidates`, if any. Raises `InputError` if another one groups the rows differently."""
        for other in candidates[1:]:
            pair_count = len(set(zip(self.columns[candidates[0]], self.columns[other], strict=True)))
            if not pair_count == self.count_values(candidates[0]) == self.count_values(other):
                raise InputError(
                    f"{self.path}: both {candidates[0]!r} and {other!r} could be the {role} column; "
                    f"select one with {option}"
                )
        return next(iter(candidates), None)

    def read_exact_cells(self, column: str) -> Sequence[str]:
        """Return the cells of `column` with their leading and trailing whitespace."""
        return self.columns[column]

    def require_column(self, name: str) -> str:
        if (column := self.find_column(name)) is None:
            raise InputError(
                f"{self.path} has no column {name!r}; its header has {', '.join(islice(self.columns, 50))}"
            )
        return column

    def drop_columns(self, names: Collection[str]) -> Self:
        dropped = set(map(self.require_column, names))
        return replace(self, columns={name: cells for name, cells in self.columns.items() if name not in dropped})

    def describe_row(self, row_index: int) -> str:
        return f"{'row' if self.binary_suffix else 'line'} {self.line_numbers[row_index]}"

    def make_cell_error(self, column: str, row_index: int, reason: str) -> InputError:
        cell = self.columns[column][row_index]
        return InputError(f"{self.path}, {self.describe_row(row_index)}: {column} is {cell!r}; {reason}")

    def is_numeric(self, column: str) -> bool:
        """Check whether the non-missing cells of `column` are mostly numbers, or all booleans."""
        cell_counts = [(cell.casefold(), count) for cell, count in Counter(self.columns[column]).items()]
        cell_counts = [(cell, count) for cell, count in cell_counts if cell not in MISSING_VALUES]
        numeric_count = sum(count for cell, count in cell_counts if re.match(r"\W{0,2}\d", cell))
        total_count = sum(count for _, count in cell_counts)
        return all(cell in BOOLEAN_VALUES for cell, _ in cell_counts) or 2 * numeric_count > total_count

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks in the table. If none is detected, a comma or space separator implies a decimal point."""
        marks = detect_decimal_marks({cell for cells in self.columns.values() for cell in cells})
        return marks or ({"."} if self.separator in ", " else set())

    def parse_numbers(self, column: str) -> np.ndarray:
        """Parse `column`, with NaN for missing values.

        A number such as 1.200 raises `InputError` unless the table's decimal mark is set or can be detected.
        """
        cells = self.columns[column]
        unique_cells = dict.fromkeys(cells)
        if self.decimal_mark is None and (cell := find_ambiguous_number(unique_cells, self._decimal_marks)):
            reason = "it has either a thousands separator or a decimal mark; pass --decimal point or --decimal comma"
            raise self.make_cell_error(column, cells.index(cell), reason)
        values = {cell: parse_number(cell, self.decimal_mark) for cell in unique_cells}
        for cell, value in values.items():
            if value is None:
                marks = [name for name, mark in DECIMAL_MARKS.items() if parse_number(cell, mark) is not None]
                hint = f"--decimal {marks[0]} parses it" if marks else "fix it, or see --drop and --skip-lines"
                raise self.make_cell_error(column, cells.index(cell), f"expected a number; {hint}")
        return np.array([values[cell] for cell in cells])

    def encode_corrected(self, column: str, new_cells: Mapping[int, str], keep_mask: np.ndarray, output: Path) -> bytes:
        """Return the contents of the file `output`: the rows in `keep_mask`, with `new_cells` by row in `column`."""
        new_column = [new_cells.get(row_index, cell) for row_index, cell in enumerate(self.columns[column])]
        rows = compress(zip(*(self.columns | {column: new_column}).values(), strict=True), keep_mask)
        stream = io.StringIO()
        csv.writer(stream, lineterminator="\n").writerows([self.columns, *rows])
        return stream.getvalue().encode()

    def compute_checksum(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
