"""Tests that the runs of earlier releases still load. saved_runs/generate.py describes the fixtures."""

import json
import tarfile
from pathlib import Path

import pytest

from fastloss.cli import main

FIXTURE_DIRECTORY = Path(__file__).parent / "saved_runs"
NUM_SAVED_EPOCHS = 2


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def arguments(release, tmp_path, monkeypatch):
    """Extract the fixture of `release` into a new working directory, and return the trainer's arguments."""
    with tarfile.open(FIXTURE_DIRECTORY / f"release-{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return read_json("arguments.json")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_train_resumes_run_of_earlier_release(arguments, caplog):
    main(["train", *arguments, "--output", "run", "--resume"])
    actual, expected = read_json("run/history.json"), read_json("expected_history.json")
    for head_name in ("ArcFace", "RepFace"):
        assert f"{head_name} resumes after epoch {NUM_SAVED_EPOCHS}" in caplog.text
        assert actual[head_name][:NUM_SAVED_EPOCHS] == expected[head_name][:NUM_SAVED_EPOCHS]
        assert [list(metrics) for metrics in actual[head_name]] == [list(metrics) for metrics in expected[head_name]]
    # Each release has its own default RepFace rule, so only ArcFace reproduces the remaining epochs.
    expected_losses = [metrics["loss"] for metrics in expected["ArcFace"]]
    assert [metrics["loss"] for metrics in actual["ArcFace"]] == pytest.approx(expected_losses, rel=1e-3)


@pytest.mark.parametrize("release", ["0.2.0"])
def test_train_from_run_of_earlier_release(arguments, caplog):
    main(["train", *arguments, "--output", "new_run", "--from", "run", "--epochs", "1", "--no-audit"])
    for head_name in ("ArcFace", "RepFace"):
        assert f"{head_name} keeps 4 classes, drops 0 and adds 0" in caplog.text
