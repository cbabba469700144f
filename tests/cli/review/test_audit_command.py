"""Tests of `fastloss audit`."""

import numpy as np
import pytest

from tests.cli.dataset_files import generate_images, write_image_directory
from tests.cli.review.audits import (
    FLIPS,
    GIVEN_LABELS,
    OUTLIER_ROW,
    apply_decisions,
    assert_fails_without_writing,
    audit_table,
    generate_embeddings,
    read_rows,
    run_command,
)


def build_arguments(directory, output):
    options = ["--embeddings", directory / "clips.npy", "--label", "speaker"]
    return "audit", directory / "clips.csv", *options, "--output", directory / output


def test_audit_writes_csv_reports(audit_directory):
    suspects = {int(row["index"]): row for row in read_rows(audit_directory / "suspects.csv")}
    assert set(suspects) == {*FLIPS, OUTLIER_ROW}
    actual = [(suspects[row]["label"], suspects[row]["suggested"]) for row in (0, 80, OUTLIER_ROW)]
    assert actual == [("NA", "007"), ("'1-2", 'Zoë, "Z"'), ("'1-2", "")]
    assert suspects[60]["label"] == "'=1+1"
    assert all(0.5 < float(row["probability"]) <= 1 for row in suspects.values())
    (pair,) = read_rows(audit_directory / "duplicates.csv")
    assert [pair[key] for key in ("label", "twin", "label_samples", "twin_samples")] == ["ann", "anne", "12", "8"]
    classes = {row.pop("label"): list(map(int, row.values())) for row in read_rows(audit_directory / "classes.csv")}
    assert (classes["'1-2"], classes["007"], classes["anne"]) == ([21, 2, 0, 0], [20, 1, 1, 0], [8, 0, 0, 1])


def test_audit_rejects_embeddings_with_another_row_count(audit_directory, tmp_path):
    np.save(tmp_path / "clips.npy", generate_embeddings()[1:])
    assert_fails_without_writing(tmp_path, "239", *build_arguments(tmp_path, "new"))
    assert not (tmp_path / "new").exists()


def test_audit_rejects_directory_with_other_reports(audit_directory, tmp_path):
    audit_table(tmp_path, [*GIVEN_LABELS[:-1], "bob"], "second")
    assert_fails_without_writing(tmp_path, "contains an audit of other data", *build_arguments(tmp_path, "audit"))
    (tmp_path / "report.html").write_text("my report")
    assert_fails_without_writing(tmp_path, "report.html that is not from an audit", *build_arguments(tmp_path, "."))


def test_audit_again_keeps_previous_review_usable(audit_directory, tmp_path):
    previous_rows, embeddings = read_rows(audit_directory / "suspects.csv"), generate_embeddings()
    embeddings[-1] = embeddings[1]
    np.save(tmp_path / "clips.npy", embeddings)
    run_command(*build_arguments(tmp_path, "audit"))
    assert read_rows(audit_directory / "suspects.csv") == previous_rows
    assert apply_decisions(audit_directory, audit_directory / "suspects-2.csv")[239] == "007"
    previous_directory = audit_directory / previous_rows[0]["audit"]
    assert (previous_directory / "report.html").exists()
    run_command(
        "apply", previous_directory, "--decisions", audit_directory / "suspects.csv", "--output", tmp_path / "a.csv"
    )
    assert read_rows(tmp_path / "a.csv")[-1]["speaker"] == "di"


def test_train_audit_apply_and_train_again_on_image_directory(tmp_path):
    images, labels = generate_images(12, 12, noise_std=10)
    labels[0] = 5
    faces, run = tmp_path / "faces", tmp_path / "run"
    paths = write_image_directory(faces, images, labels)
    options = ["--heads", "arcface", "--epochs", 4, "--lr", 1e-4, "--shift", 0, "--batch-size", 32, "--device", "cpu"]
    run_command("train", faces, "--output", run, *options)
    with pytest.raises(SystemExit):
        run_command("audit", faces, "--output", tmp_path / "audit")
    run_command("audit", faces, "--run", run, "--output", tmp_path / "audit")
    for directory in (run, tmp_path / "audit"):
        run_command("apply", directory, "--accept-all", "--output", tmp_path / "clean.csv")
        actual = {tmp_path / row["image"]: row["label"] for row in read_rows(tmp_path / "clean.csv")}
        assert actual == {path: f"id{index // 12:02}" for index, path in enumerate(paths)}
    run_command("train", tmp_path / "clean.csv", "--output", tmp_path / "second", *options)
    assert read_rows(tmp_path / "second/suspects.csv") == []
