"""A small data set with known label errors and difficult class names, and functions that run the commands on it."""

import csv

import numpy as np
import pytest

from fastloss.cli import main

MARKUP = "</script><img src=x onerror=alert(1)><!--"
NAMES = ["007", "NA", "=1+1", MARKUP, 'Zoë, "Z"', "1-2", "$data", "Total", "ann", "bob", "cy", "di"]
CLASS_SIZE = 20
FLIPS = {0: "NA", 20: "007", 40: MARKUP, 60: "=1+1", 80: "1-2"}  # the given label, by row
OUTLIER_ROW = 100
TWIN_ROWS = range(160, 168)  # samples of "ann" that are labeled "anne"
TRUE_LABELS = [name for name in NAMES for _ in range(CLASS_SIZE)]
GIVEN_LABELS = [FLIPS.get(row, "anne" if row in TWIN_ROWS else name) for row, name in enumerate(TRUE_LABELS)]


def generate_embeddings(seed=0):
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(len(NAMES), 64)).repeat(CLASS_SIZE, 0)
    centers[OUTLIER_ROW] = rng.normal(size=64)
    return (centers + 0.3 * rng.normal(size=centers.shape)).astype(np.float32)


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, **format_options):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **format_options)
        writer.writeheader()
        writer.writerows(rows)


def run_command(*arguments):
    main(list(map(str, arguments)))


def audit_table(directory, labels=GIVEN_LABELS, output="audit"):
    """Write clips.csv and clips.npy into `directory`, and audit them."""
    rows = [{"clip": f"{row:04}", "speaker": name, "note": f"<b>{row}"} for row, name in enumerate(labels)]
    write_rows(directory / "clips.csv", rows)
    np.save(directory / "clips.npy", generate_embeddings())
    options = ["--embeddings", directory / "clips.npy", "--label", "speaker"]
    run_command("audit", directory / "clips.csv", *options, "--output", directory / output)
    return directory / output


def apply_decisions(audit_directory, *decision_paths):
    """Return the differences from `GIVEN_LABELS`: the new label of each row, or None if it is dropped."""
    output = audit_directory.parent / "clean.csv"
    options = ["--decisions", *decision_paths] if decision_paths else ["--accept-all"]
    run_command("apply", audit_directory, *options, "--output", output)
    labels = {int(row["clip"]): row["speaker"] for row in read_rows(output)}
    return {row: labels.get(row) for row, name in enumerate(GIVEN_LABELS) if labels.get(row) != name}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_fails_without_writing(directory, message_pattern, *arguments):
    files = read_files(directory)
    with pytest.raises(SystemExit, match=message_pattern):
        run_command(*arguments)
    assert read_files(directory) == files
