"""Writes suspects.csv, duplicates.csv and classes.csv."""

import csv
import io
import itertools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastloss.cli.review.findings import DuplicatePair, Findings, Suspect
from fastloss.cli.review.spellings import ClassSpellings, escape_formulas
from fastloss.files import write_atomic

logger = logging.getLogger(__name__)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `rows`, to STEM-2.csv, STEM-3.csv and so on if `path` has other contents: the user may have edited it."""
    stream = io.StringIO()
    csv.writer(stream).writerows([header, *rows])
    contents = stream.getvalue().encode("utf-8-sig", "backslashreplace")
    candidates = itertools.chain([path], (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2)))
    target = next(candidate for candidate in candidates if not candidate.exists() or candidate.read_bytes() == contents)
    if not target.exists():
        write_atomic(target, contents)
    if target != path:
        logger.info("%s has different contents and was not overwritten; wrote %s", path.name, target.name)


def write_csv_reports(directory: Path, findings: Findings, audit_id: str) -> None:
    cells, classes = ClassSpellings(findings.classes).cells_by_name, findings.classes

    def format_suspect(suspect: Suspect) -> list[object]:
        name = escape_formulas(findings.get_sample_name(suspect.row_index))
        labels = cells[suspect.label], "" if suspect.suggested is None else cells[suspect.suggested]
        probability = "" if suspect.probability is None else f"{suspect.probability:.4f}"
        return [suspect.row_index, name, *labels, f"{suspect.score:.4f}", probability, "accept", audit_id]

    def format_pair(pair: DuplicatePair) -> list[object]:
        label, twin, suggested, cosine = pair
        sizes = classes[label].size, classes[twin].size
        return [cells[label], cells[twin], f"{cosine:.4f}", *sizes, cells[suggested], "accept", audit_id]

    name_column = "sample" if findings.dataset.images is None else "image"
    header = ["index", name_column, "label", "suggested", "score", "probability", "decision", "audit"]
    _write_csv(directory / "suspects.csv", header, map(format_suspect, findings.suspects))
    if findings.noise_rate is not None or findings.warning:  # RepFace alone does not search for duplicates.
        header = ["label", "twin", "cosine", "label_samples", "twin_samples", "suggested", "decision", "audit"]
        _write_csv(directory / "duplicates.csv", header, map(format_pair, findings.duplicates))
    rows = (
        [cells[name], summary.size, summary.suspect_count, summary.suggested_count, summary.duplicate_count]
        for name, summary in classes.items()
    )
    _write_csv(directory / "classes.csv", ["label", "samples", "suspects", "suggested_for", "duplicates"], rows)
