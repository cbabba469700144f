"""Options that resolve ambiguities in a table's format."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

# In order of precedence, for ties in separator detection. "none" is a character that text does not contain.
SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " ", "none": "\x1f"}
DECIMAL_MARKS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class Dialect:
    separator: str | None = None  # a key of SEPARATORS
    decimal: str | None = None  # a key of DECIMAL_MARKS
    comments: bool = False
    row_names: bool = False
    skip_lines: Sequence[range] = ()
    keep_lines: Sequence[range] = ()

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "Dialect":
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def should_skip_line(self, line_number: int, text: str) -> bool:
        is_listed = any(line_number in line_range for line_range in self.skip_lines)
        return is_listed or (self.comments and text.startswith("#"))

    def should_keep_line(self, line_number: int) -> bool:
        return any(line_number in line_range for line_range in self.keep_lines)


def _parse_line_range(text: str) -> range:
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", text)):
        raise argparse.ArgumentTypeError(f"expected a line number, or a range such as 1-3, got {text!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def add_dialect_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("table format (an error message names the option when one is needed)")
    group.add_argument("--separator", choices=SEPARATORS, help="column separator")
    group.add_argument("--decimal", choices=DECIMAL_MARKS, help="decimal mark; the other is the thousands separator")
    group.add_argument("--comments", action="store_true", help="treat every line that starts with # as a comment")
    group.add_argument("--row-names", action="store_true", help="the header omits the name of the first column")
    for option, help_text in (
        ("--skip-lines", "line numbers to skip, as in 1-3 1002"),
        ("--keep-lines", "line numbers to read as data even if they look like summary rows or comments"),
    ):
        group.add_argument(option, type=_parse_line_range, nargs="+", default=(), metavar="LINES", help=help_text)
