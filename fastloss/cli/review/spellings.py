"""Spells names in CSV cells so that they survive a spreadsheet, and maps saved cells back to the names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from decimal import Decimal

# Matches each position where a spreadsheet could read a formula: at the start of a name, or after any character that
# it may use as a separator. A sign between spaces, as in "Ann - Copy.jpg", does not start a formula.
_FORMULA_START_PATTERN = re.compile(
    r"""^(?=[\s"]*[=+@-]|[\t\r])|(?<=[,;|\t\r\n])(?=[ "]*[=+@-])|(?<= )(?="*[=+@-]\S)"""
)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|e|y|ust|t|(t?em|o)ber)?"
# Names that a spreadsheet converts irreversibly: dates, times, long or formatted numbers, and a leading apostrophe.
_LOSSY_NAME_PATTERN = re.compile(
    rf"(?!\d{{1,11}}$)[$€£(]?[.,]?\d[\d.,:/ -]*(e[+-]?\d+|[%)€]|[ap]m)?"
    rf"|(\d+[ ./-]*)?{_MONTH}[ ./-]*\d[\d ,./-]*|\d+[ ./-]*{_MONTH}|'.*",
    re.IGNORECASE | re.DOTALL,
)


def escape_formulas(text: str) -> str:
    """Insert apostrophes so that a spreadsheet reads a name such as =SUM(A1) as text, not as a formula."""
    return _FORMULA_START_PATTERN.sub("'", text)


def _convert_cell(cell: str) -> Decimal | str:
    """Return a key that a spreadsheet's conversions preserve: 007 equals 7 and 7.0, and true equals TRUE."""
    cell = unicodedata.normalize("NFC", cell.strip())
    if re.fullmatch(r"-?[0-9]{1,11}([.,]0+)?", cell):
        return Decimal(cell.replace(",", "."))
    return cell.lower() if cell.lower() in ("true", "false") else cell


class ClassSpellings:
    """A name such as 007 is written unchanged, because 7 maps back to it, unless another class is named 7."""

    def __init__(self, names: Collection[str]) -> None:
        keys = {name: _convert_cell(name) for name in names}
        key_counts = Counter(keys.values())
        self.cells_by_name: dict[str, str] = {}
        for name, key in keys.items():
            cell = escape_formulas(name)
            is_lossy = _LOSSY_NAME_PATTERN.fullmatch(name) or (key_counts[key] > 1 and name != str(key))
            self.cells_by_name[name] = f"'{cell}" if is_lossy and (cell == name or cell[0] != "'") else cell
        self._names_by_key = {key: name for name, key in keys.items() if key_counts[key] == 1 or name == str(key)}
        # Later entries take precedence. Some spreadsheets remove the leading apostrophe when they save.
        self._names_by_cell = {cell.removeprefix("'").strip(): name for name, cell in self.cells_by_name.items()}
        self._names_by_cell |= {name: name for name in names}
        self._names_by_cell |= {cell.strip(): name for name, cell in self.cells_by_name.items()}

    def find_name(self, cell: str, original_name: str | None = None) -> str | None:
        """Return the class that `cell` denotes, or None. `original_name` is what the audit wrote in that cell."""
        if original_name is not None and cell == self.cells_by_name.get(original_name, original_name).strip():
            return original_name
        if cell in self._names_by_cell:
            return self._names_by_cell[cell]
        return self._names_by_key.get(_convert_cell(cell.removeprefix("'")))
