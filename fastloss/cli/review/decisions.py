"""Reads a reviewer's decisions: the review page's export, or an edited suspects.csv or duplicates.csv."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.cells import parse_number
from fastloss.cli.readers.csv_parser import parse_csv
from fastloss.cli.readers.dialect import Dialect
from fastloss.cli.readers.tables import Table
from fastloss.cli.readers.text_tables import read_table
from fastloss.cli.review.findings import DuplicatePair, Suspect
from fastloss.cli.review.manifest import Manifest
from fastloss.cli.review.spellings import ClassSpellings

EXPORT_FORMAT_VERSION = 1  # DECISIONS_FORMAT in page/decisions.js


@dataclass
class Decisions:
    """The outcome of each decided suspect and pair. Undecided ones are absent."""

    labels: dict[Suspect, str | None] = field(default_factory=dict)  # None drops the sample
    merged_names: dict[DuplicatePair, str | None] = field(default_factory=dict)  # None keeps both classes

    @classmethod
    def accept_all(cls, manifest: Manifest) -> Self:
        return cls(
            {suspect: suspect.suggested for suspect in manifest.suspects},
            {pair: pair.suggested for pair in manifest.duplicates},
        )

    def add_label(self, suspect: Suspect, label: str | None, location: str) -> None:
        if self.labels.setdefault(suspect, label) != label:
            raise InputError(f"{location}: sample {suspect.row_index} already has a different decision")

    def add_merge(self, pair: DuplicatePair, merged_name: str | None, location: str) -> None:
        if self.merged_names.setdefault(pair, merged_name) != merged_name:
            raise InputError(f"{location}: the pair {pair.label!r}, {pair.twin!r} already has a different decision")


class _Row:
    """A row of an edited CSV file."""

    def __init__(self, table: Table, row_index: int) -> None:
        self.table, self.row_index = table, row_index
        self.location = f"{table.path}, line {table.line_numbers[row_index]}"
        self.action = self.get_cell("decision").lower() if table.find_column("decision") else "accept"

    def get_cell(self, column: str) -> str:
        return self.table.columns[self.table.require_column(column)][self.row_index]

    def make_error(self, column: str, reason: str) -> InputError:
        return self.table.make_cell_error(self.table.require_column(column), self.row_index, reason)


def _select_outcome(outcomes: Mapping[str, str | None], entry: dict[str, Any]) -> str | None:
    if entry.get("action") not in outcomes:
        raise ValueError(f"the decision {json.dumps(entry)} is invalid")
    return outcomes[entry["action"]]


class DecisionReader:
    """Accumulates the decisions of several files on the audit in `manifest`."""

    def __init__(self, manifest: Manifest, spellings: ClassSpellings) -> None:
        self.manifest, self.spellings, self.decisions = manifest, spellings, Decisions()
        # A table's index is parsed as a float, which is an equal key.
        self.suspects_by_row: Mapping[float | None, Suspect] = {each.row_index: each for each in manifest.suspects}

    def read_file(self, path: Path) -> None:
        if path.suffix.lower() == ".json":
            with wrap_read_errors(path, "the decisions that report.html exports"):
                self._read_export(path)
            return
        # Every line is data: a class may be named "total", and a name may contain line breaks.
        dialect = Dialect(keep_lines=[range(sys.maxsize)])
        rows = parse_csv(path, dialect).rows
        if len(rows) == 1 and "audit" in map(str.lower, rows[0].cells):  # only the header
            return
        table = read_table(path, dialect)
        if table.find_column("twin"):
            self._read_duplicates_table(table)
        else:
            self._read_suspects_table(table)

    def _check_audit_id(self, audit_id: str, location: str) -> None:
        if audit_id != self.manifest.id:
            raise InputError(
                f"{location}: these decisions are for another audit, {audit_id!r}; DIRECTORY has {self.manifest.id!r}"
            )

    def _read_export(self, path: Path) -> None:
        export = json.loads(path.read_bytes())
        if not isinstance(export, dict) or export.get("format") != EXPORT_FORMAT_VERSION or "audit" not in export:
            raise ValueError(f'expected an object with "format": {EXPORT_FORMAT_VERSION} and "audit"')
        self._check_audit_id(export["audit"], str(path))
        for entry in export["suspects"]:
            suspect = self.suspects_by_row.get(entry["index"])
            if suspect is None:
                raise ValueError(f"sample {entry['index']!r} is not a suspect")
            labels = {"accept": suspect.suggested, "reject": suspect.label, "drop": None}
            if isinstance(label := entry.get("label"), str) and label.strip():
                labels["relabel"] = label
            self.decisions.add_label(suspect, _select_outcome(labels, entry), str(path))
        pairs = dict(enumerate(self.manifest.duplicates))
        for entry in export["duplicates"]:
            if (pair := pairs.get(entry["index"])) is None:
                raise ValueError(f"there is no duplicate pair {entry['index']!r}")
            other_name = pair.twin if pair.suggested == pair.label else pair.label
            names = {"accept": pair.suggested, "reject": None, "swap": other_name}
            self.decisions.add_merge(pair, _select_outcome(names, entry), str(path))

    def _iterate_decided_rows(self, table: Table, actions: tuple[str, ...]) -> Iterator[_Row]:
        """Yield the rows whose decision is not empty. Without that column, every row is accepted."""
        for row_index in range(len(table.line_numbers)):
            row = _Row(table, row_index)
            if not (audit_id := row.get_cell("audit").lower()):
                raise row.make_error("audit", "expected a row that the audit wrote; delete any other")
            self._check_audit_id(audit_id, row.location)
            if row.action in actions:
                yield row
            elif row.action:
                raise row.make_error("decision", f"expected {', '.join(actions)}, or an empty cell")

    def _read_suspects_table(self, table: Table) -> None:
        for row in self._iterate_decided_rows(table, ("accept", "reject", "relabel", "drop")):
            # An index is an integer, so a point or a comma before three digits is a thousands separator.
            indices = (parse_number(row.get_cell("index"), mark) for mark in ".,")
            candidates = [self.suspects_by_row[index] for index in indices if index in self.suspects_by_row]
            if not candidates:
                raise row.make_error("index", "expected the index of one of this audit's suspects")
            suspect = max(candidates)
            label_cell = row.get_cell("label") if table.find_column("label") else ""
            if label_cell and self.spellings.find_name(label_cell, suspect.label) != suspect.label:
                reason = f"sample {suspect.row_index} has the label {suspect.label!r}; write a new one under suggested"
                raise row.make_error("label", reason)
            self.decisions.add_label(suspect, self._resolve_label(row, suspect), row.location)

    def _resolve_label(self, row: _Row, suspect: Suspect) -> str | None:
        cell = row.get_cell("suggested")
        name = self.spellings.find_name(cell, suspect.suggested) if cell else None
        if row.action in ("reject", "drop"):
            if name not in (None, suspect.label, suspect.suggested):
                raise row.make_error("suggested", f"it was edited, but the decision is {row.action}, not accept")
            return suspect.label if row.action == "reject" else None
        if name is not None or (row.action == "accept" and not cell and suspect.suggested is None):
            return name
        if not cell:
            raise row.make_error("suggested", "write a class name, or set the decision to drop or reject")
        if row.action == "accept":
            raise row.make_error("suggested", "no class has that name; to create one, set the decision to relabel")
        return cell

    def _read_duplicates_table(self, table: Table) -> None:
        pairs = {(pair.label, pair.twin): pair for pair in self.manifest.duplicates}
        for row in self._iterate_decided_rows(table, ("accept", "reject")):
            label, twin, name = (self.spellings.find_name(row.get_cell(key)) for key in ("label", "twin", "suggested"))
            if label is None or twin is None or (pair := pairs.get((label, twin))) is None:
                raise row.make_error("twin", f"this audit does not pair it with {row.get_cell('label')!r}")
            if row.action == "accept" and name not in (label, twin):
                raise row.make_error("suggested", f"expected the name of the merged class, {label!r} or {twin!r}")
            self.decisions.add_merge(pair, name if row.action == "accept" else None, row.location)
