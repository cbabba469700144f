"""Detects table rows that contain totals, statistics or footnotes instead of data."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fastloss.cli.readers.cells import NUMBER_PATTERN, parse_number
from fastloss.cli.readers.csv_parser import Row

_NUM_FOOTER_ROWS = 12  # number of rows at the end of a table that are checked more strictly
_SUMMARY_TITLE_PATTERN = re.compile(
    r"(grand )?totals?|sum|mean|average|avg|median|variance|st(andar)?d?\.? ?dev(iation)?|std"
)
# These titles can also be data, such as the name Max, so they only count in the footer.
_FOOTER_TITLE_PATTERN = re.compile(r"totals?\b.*|.* total|min(imum)?|max(imum)?|count|sd|sem?|var|mode|overall|all")
_MAX_COINCIDENCE_PROBABILITY = 1e-3  # that a data row matches the column sums or means by chance


def _get_title(row: Row) -> str:
    return next(filter(None, row.cells)).casefold().rstrip(":. ")


def _find_first_aggregate_row(rows: Sequence[Row]) -> int | None:
    """Return the index of the first footer row whose numbers are the sums or the means of the preceding rows."""

    @functools.cache
    def parse_column(column_index: int) -> np.ndarray:
        parse_cell = functools.cache(parse_number)
        return np.array([parse_cell(row.cells[column_index]) for row in rows], dtype=np.float64)

    def is_aggregate_row(row_index: int) -> bool:
        matches_sums, matches_means, exceeds_range, coincidence_probability = True, True, False, 1.0
        for column_index, cell in enumerate(rows[row_index].cells):
            if not NUMBER_PATTERN.fullmatch(cell):
                continue
            value, preceding = parse_column(column_index)[row_index], parse_column(column_index)[:row_index]
            preceding = preceding[~np.isnan(preceding)]
            if np.count_nonzero(preceding) < 4 or preceding.min() == preceding.max():
                continue
            resolution = 10.0 ** -len(re.sub(r"^[^.,]*[.,]?|[eE].*", "", cell))  # one unit of the last digit
            matches_sums &= math.isclose(value, preceding.sum(), rel_tol=1e-3)
            exceeds_range |= abs(value) > 1.5 * np.abs(preceding).max()
            matches_means &= abs(value - preceding.mean()) <= 0.501 * resolution
            coincidence_probability *= min(0.99, max(resolution / preceding.std(), np.mean(preceding == value)))
            if not (matches_sums or matches_means):
                return False
        return (matches_sums and exceeds_range) or coincidence_probability < _MAX_COINCIDENCE_PROBABILITY

    return next(filter(is_aggregate_row, range(max(0, len(rows) - _NUM_FOOTER_ROWS), len(rows))), None)


def _ends_with_footnote(rows: Sequence[Row]) -> bool:
    """Check whether the last row is the only one with an empty first cell, or the only one with just a first cell."""
    other_rows, cells = rows[:-1], rows[-1].cells
    if len(other_rows) < 3:
        return False
    if not cells[0]:
        return all(row.cells[0] for row in other_rows)
    return len(cells) > 2 and not any(cells[1:]) and all(any(row.cells[1:]) for row in other_rows)


def find_summary_rows(rows: Sequence[Row]) -> list[Row]:
    """Detect summary rows by title or by value. A title such as "average" in several rows is treated as data."""
    titles = [_get_title(row) for row in rows]
    title_counts = Counter(titles)
    aggregate_index = _find_first_aggregate_row(rows)
    summary_start = len(rows) - _ends_with_footnote(rows) if aggregate_index is None else aggregate_index

    def is_summary(index: int, title: str) -> bool:
        if index >= summary_start or title.replace("-", "") == "subtotal":
            return True
        in_footer = index >= len(rows) - _NUM_FOOTER_ROWS
        return title_counts[title] == 1 and bool(
            _SUMMARY_TITLE_PATTERN.fullmatch(title) or (in_footer and _FOOTER_TITLE_PATTERN.fullmatch(title))
        )

    return [rows[index] for index, title in enumerate(titles) if is_summary(index, title)]
