"""Tests of how names are written to CSV cells, and read back."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastloss.cli.review.spellings import ClassSpellings, escape_formulas


@pytest.mark.parametrize("separator", ",;\t| ")
def test_escape_formulas_for_any_separator(separator):
    names = [
        f"{prefix}{sign}A1" for prefix in ("", " ", *(f"a{each}" for each in ",;\t|\n "), 'a; "') for sign in "=+-@"
    ]
    csv.writer(stream := io.StringIO()).writerows([0, escape_formulas(name)] for name in names)
    cells = [
        cell.strip('" ') for row in csv.reader(stream.getvalue().splitlines(), delimiter=separator) for cell in row
    ]
    assert [cell for cell in cells if cell.startswith(tuple("=+-@"))] == []


def test_class_spellings_leave_ordinary_names_unchanged():
    names = ["007", "12", "NA", "Ann - Copy", "id10001", "n000002", "Marco 2", "true", "O'Neil", "0a1f"]
    assert list(ClassSpellings(names).cells_by_name.values()) == names


@pytest.mark.parametrize("name", ["=1+1", "1-2", "SEPT2", "2 Mar", "1e5", "1.10", "12:30", "5%", "1" * 12, "'a"])
def test_class_spellings_protect_name_that_spreadsheet_converts(name):
    spellings = ClassSpellings([name])
    assert spellings.cells_by_name[name] == f"'{name}"
    assert spellings.find_name(f"'{name}") == spellings.find_name(name) == name


def test_find_name_reverts_conversions():
    spellings = ClassSpellings(["007", "true", "Zoë"])
    cells = ["7", "7.0", "TRUE", "Zoe\N{COMBINING DIAERESIS}", "8"]
    assert list(map(spellings.find_name, cells)) == ["007", "007", "true", "Zoë", None]


def test_find_name_distinguishes_equal_numbers():
    spellings = ClassSpellings(["7", "007"])
    assert spellings.cells_by_name == {"7": "7", "007": "'007"}
    assert list(map(spellings.find_name, ["7", "7.0", "'007", "007"])) == ["7", "7", "007", "007"]


@settings(max_examples=60)
@given(st.sets(st.text("07'=-,.a ", min_size=1, max_size=4).map(str.strip).filter(bool), min_size=1, max_size=12))
def test_find_name_inverts_unedited_cell(names):
    spellings = ClassSpellings(sorted(names))
    assert all(spellings.find_name(cell, name) == name for name, cell in spellings.cells_by_name.items())
