"""Tests of `fastloss apply`, from the audit of a table to the corrected table."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.cli.dataset_files import generate_images, write_image_directory
from tests.cli.review.audits import (
    FLIPS,
    GIVEN_LABELS,
    OUTLIER_ROW,
    TRUE_LABELS,
    TWIN_ROWS,
    apply_decisions,
    assert_fails_without_writing,
    audit_table,
    generate_embeddings,
    read_files,
    read_rows,
    run_command,
    write_rows,
)

SAMPLE_CHANGES = {row: TRUE_LABELS[row] for row in FLIPS} | {OUTLIER_ROW: None}
MERGE_CHANGES = dict.fromkeys(TWIN_ROWS, "ann")


def edit_suspects(audit_directory, edits):
    """Write a copy of suspects.csv with the cells in `edits`, by index. None deletes the row."""
    rows = [(row, edits.get(int(row["index"]), {})) for row in read_rows(audit_directory / "suspects.csv")]
    write_rows(path := audit_directory / "edited.csv", [row | edit for row, edit in rows if edit is not None])
    return path


def assert_apply_fails(audit_directory, message_pattern, *options, output="clean.csv"):
    root = audit_directory.parent
    arguments = "apply", audit_directory, *(options or ["--accept-all"]), "--output", root / output
    assert_fails_without_writing(root, message_pattern, *arguments)


def test_apply_accept_all_corrects_table_and_keeps_inputs(audit_directory, tmp_path):
    inputs = read_files(tmp_path)
    assert apply_decisions(audit_directory) == SAMPLE_CHANGES | MERGE_CHANGES
    expected = [
        row | {"speaker": name} for row, name in zip(read_rows(tmp_path / "clips.csv"), TRUE_LABELS, strict=True)
    ]
    del expected[OUTLIER_ROW]
    assert read_rows(tmp_path / "clean.csv") == expected
    assert np.array_equal(np.load(tmp_path / "clean.embeddings.npy"), np.delete(generate_embeddings(), OUTLIER_ROW, 0))
    assert inputs.items() <= read_files(tmp_path).items()


def test_apply_output_audits_as_clean(audit_directory, tmp_path):
    apply_decisions(audit_directory)
    options = ["--embeddings", tmp_path / "clean.embeddings.npy", "--label", "speaker"]
    run_command("audit", tmp_path / "clean.csv", *options, "--output", tmp_path / "second")
    assert read_rows(tmp_path / "second/suspects.csv") == read_rows(tmp_path / "second/duplicates.csv") == []


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_apply_keeps_format_and_integer_labels(tmp_path, suffix):
    names = list(dict.fromkeys(GIVEN_LABELS))
    given, true = (
        np.array([10 * names.index(name) for name in each], np.int32) for each in (GIVEN_LABELS, TRUE_LABELS)
    )
    data, output = tmp_path / f"clips{suffix}", tmp_path / f"clean{suffix}"
    if suffix == ".npz":
        np.savez(data, embeddings=generate_embeddings(), labels=given)
    else:
        pd.DataFrame({"embeddings": list(generate_embeddings()), "labels": given}).to_parquet(data)
    run_command("audit", data, "--output", tmp_path / "audit")
    run_command("apply", tmp_path / "audit", "--accept-all", "--output", output)
    actual = dict(np.load(output)) if suffix == ".npz" else pd.read_parquet(output)
    np.testing.assert_array_equal(np.asarray(actual["labels"]), np.delete(true, OUTLIER_ROW), strict=True)
    assert np.array_equal(np.stack(actual["embeddings"]), np.delete(generate_embeddings(), OUTLIER_ROW, 0))


def test_apply_with_excluded_label_corrects_source_rows(tmp_path):
    audit_table(tmp_path)
    options = ["--embeddings", tmp_path / "clips.npy", "--label", "speaker", "--exclude-label", "007"]
    run_command("audit", tmp_path / "clips.csv", *options, "--output", tmp_path / "subset")
    changes = apply_decisions(tmp_path / "subset")
    assert changes.pop(0) is None  # Its true class is excluded, so it is an outlier.
    assert changes == {row: SAMPLE_CHANGES[row] for row in (40, 60, 80, OUTLIER_ROW)} | MERGE_CHANGES


def test_apply_to_other_directory_names_image_directory(tmp_path, caplog):
    paths = write_image_directory(tmp_path / "faces", *generate_images(12, 20))
    rows = [
        {"image": path.relative_to(tmp_path), "label": name} for path, name in zip(paths, GIVEN_LABELS, strict=True)
    ]
    write_rows(tmp_path / "faces.csv", rows)
    np.save(tmp_path / "faces.npy", generate_embeddings())
    run_command("audit", tmp_path / "faces.csv", "--embeddings", tmp_path / "faces.npy", "--output", tmp_path / "audit")
    run_command("apply", tmp_path / "audit", "--accept-all", "--output", tmp_path / "audit/clean.csv")
    assert f"pass --images {tmp_path}" in caplog.text


def test_apply_edited_suspects(audit_directory):
    edits = {
        0: None,
        20: {"decision": "Reject"},
        40: {"decision": "drop"},
        60: {"suggested": "bob"},
        80: {"decision": ""},
        OUTLIER_ROW: {"suggested": "new, class", "decision": "relabel"},
    }
    expected = {40: None, 60: "bob", OUTLIER_ROW: "new, class"}
    assert apply_decisions(audit_directory, edit_suspects(audit_directory, edits)) == expected


def test_apply_suspects_saved_by_spreadsheet(audit_directory):
    def convert_cell(cell):
        return f"{float(cell):g}".replace(".", ",") if cell.replace(".", "").isdecimal() else cell

    rows = [
        {"My notes": "x"} | {column.title(): convert_cell(cell) for column, cell in row.items()}
        for row in reversed(read_rows(audit_directory / "suspects.csv"))
    ]
    assert "7" in [row["Suggested"] for row in rows]
    write_rows(path := audit_directory / "saved.csv", [*rows, dict.fromkeys(rows[0], "")], delimiter=";")
    assert apply_decisions(audit_directory, path) == SAMPLE_CHANGES


def test_apply_file_without_rows_changes_nothing(audit_directory):
    path = audit_directory / "duplicates.csv"
    path.write_bytes(path.read_bytes().splitlines()[0])
    assert apply_decisions(audit_directory, path) == {}


def test_apply_relabeled_sample_follows_merged_class(audit_directory):
    (pair,) = read_rows(audit_directory / "duplicates.csv")
    write_rows(audit_directory / "duplicates.csv", [pair | {"suggested": "anne"}])
    suspects_path = edit_suspects(audit_directory, {0: {"suggested": "ann"}})
    changes = apply_decisions(audit_directory, suspects_path, audit_directory / "duplicates.csv")
    assert changes == SAMPLE_CHANGES | dict.fromkeys([0, *range(168, 180)], "anne")


@pytest.mark.parametrize(
    ("edit", "message_pattern"),
    [
        ({"suggested": "bbo"}, "suggested is 'bbo'; no class has that name"),
        ({"suggested": ""}, "set the decision to drop or reject"),
        ({"suggested": "bob", "decision": "reject"}, "it was edited, but the decision is reject"),
        ({"decision": "maybe"}, "expected accept, reject, relabel, drop"),
        ({"label": "bob"}, "write a new one under suggested"),
        ({"audit": ""}, "expected a row that the audit wrote"),
        ({"index": "1"}, "one of this audit's suspects"),
    ],
)
def test_apply_rejects_invalid_row(audit_directory, edit, message_pattern):
    path = edit_suspects(audit_directory, {0: edit})
    assert_apply_fails(audit_directory, f"edited.csv, line .*{message_pattern}", "--decisions", path)


def test_apply_rejects_contradictory_files(audit_directory):
    paths = audit_directory / "suspects.csv", edit_suspects(audit_directory, {0: {"decision": "drop"}})
    assert_apply_fails(audit_directory, "sample 0 already has a different decision", "--decisions", *paths)


def test_apply_rejects_decisions_for_another_audit(audit_directory, tmp_path):
    (tmp_path / "other").mkdir()
    other_directory = audit_table(tmp_path / "other", [*GIVEN_LABELS[:-1], "bob"])
    other_id = read_rows(other_directory / "suspects.csv")[0]["audit"]
    export = {"format": 1, "audit": other_id, "suspects": [{"index": 0, "action": "drop"}], "duplicates": []}
    (other_directory / "decisions.json").write_text(json.dumps(export))
    for name in ("suspects.csv", "duplicates.csv", "decisions.json"):
        assert_apply_fails(audit_directory, "for another audit", "--decisions", other_directory / name)


def test_apply_rejects_changed_table(audit_directory, tmp_path):
    write_rows(tmp_path / "clips.csv", read_rows(tmp_path / "clips.csv")[::-1])
    assert_apply_fails(audit_directory, "clips.csv has changed since the audit")


def test_apply_rejects_embeddings_with_another_row_count(audit_directory, tmp_path):
    np.save(tmp_path / "clips.npy", generate_embeddings()[1:])
    assert_apply_fails(audit_directory, "has changed or moved since the audit.*239")


@pytest.mark.parametrize("output", ["clips.csv", "link.csv", "clips.npy", "audit/suspects.csv"])
def test_apply_rejects_output_that_is_an_input(audit_directory, tmp_path, output):
    (tmp_path / "link.csv").symlink_to(tmp_path / "clips.csv")
    assert_apply_fails(audit_directory, "would overwrite the input", output=output)
