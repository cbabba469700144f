"""audit.json, which records what was audited and what was suggested, for `fastloss apply`."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.formats import read_dataset
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.review.findings import Dataset, DuplicatePair, Findings, Suspect
from fastloss.files import write_atomic

MANIFEST_NAME, REPORT_NAME = "audit.json", "report.html"
FILE_NAMES = (MANIFEST_NAME, REPORT_NAME, "suspects.csv", "duplicates.csv", "classes.csv")  # of an audit
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    """The field names are the keys in audit.json."""

    id: str  # a hash of the data and the suggestions, which every decisions file repeats
    data: str | None  # the absolute path of DATA; None for generated data
    options: dict[str, Any]
    checksum: str | None
    suspects: list[Suspect]
    duplicates: list[DuplicatePair]

    @classmethod
    def from_findings(cls, findings: Findings, data_path: Path | None, options: DataOptions) -> Self:
        source, suspects, duplicates = findings.dataset.source, findings.suspects, findings.duplicates
        checksum = None if source is None else source.compute_checksum()
        # The scores are omitted, so that an audit that differs only by rounding keeps the reviewer's decisions.
        suggestions = sorted(suspect[:3] for suspect in suspects), [pair[:3] for pair in duplicates]
        digest = hashlib.sha256(json.dumps([checksum, source and source.label_column, suggestions]).encode())
        data = None if data_path is None else str(data_path.absolute())
        # The prefix stops a spreadsheet from reading the ID as a number.
        return cls(f"audit-{digest.hexdigest()[:12]}", data, options.to_dict(), checksum, suspects, duplicates)

    @classmethod
    def load(cls, directory: Path) -> Self:
        path = directory / MANIFEST_NAME
        if not path.is_file():
            raise InputError(f"{path} does not exist; expected the --output of `fastloss audit` or `fastloss train`")
        with wrap_read_errors(path, "the record of an audit"):
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format", None)) != FORMAT_VERSION:
                raise ValueError(f"its format is {version}, but this release reads format {FORMAT_VERSION}")
            fields["suspects"] = list(map(Suspect._make, fields["suspects"]))
            fields["duplicates"] = list(map(DuplicatePair._make, fields["duplicates"]))
            return cls(**fields)

    def save(self, directory: Path) -> None:
        write_atomic(directory / MANIFEST_NAME, json.dumps({"format": FORMAT_VERSION, **vars(self)}).encode())

    def read_dataset(self) -> Dataset:
        """Read the audited data again. Raises `InputError` if it has changed."""
        if self.data is None:
            raise InputError("this audit is of generated data, so there is no table to correct")
        try:
            dataset = read_dataset(Path(self.data), DataOptions.from_dict(self.options))
        except InputError as error:
            raise InputError(f"the data has changed or moved since the audit: {error}") from error
        if dataset.source is None or dataset.source.compute_checksum() != self.checksum:
            raise InputError(f"{self.data} has changed since the audit; restore it, or audit it again")
        return dataset
