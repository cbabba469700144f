"""Tests of the ordinal trainer's command line."""

import numpy as np
import pytest
from PIL import Image

from examples.ordinal.__main__ import main
from examples.ordinal.data import load_face_ages
from tests.examples.comparison_helpers import parse_results_table, write_gray_image


@pytest.fixture
def run_trainer(tmp_path, capsys):
    def run_trainer(*arguments):
        """Return the trainer's output, and the mean absolute error of each method."""
        main([*map(str, arguments), "--runs", "1", "--plot", str(tmp_path / "plots/score.png")])
        output = capsys.readouterr().out
        return output, {name: metrics[0] for name, metrics in parse_results_table(output, 1).items()}

    return run_trainer


def test_main_trains_on_abalone_by_default(run_trainer, tmp_path):
    pytest.importorskip("sklego")
    _, errors = run_trainer("--epochs", 5)
    assert list(errors) == ["L2 regression", "cross-entropy", "OR-CNN", "CORAL", "CORN"]
    assert max(errors.values()) < 1.8  # Predicting the median gives 2.4.
    assert Image.open(tmp_path / "plots/score.png").size == (780, 520)


@pytest.mark.parametrize("labels", [[-5, 0.5, 70], ["Mild", "moderate", "SEVERE"]])
def test_main_maps_nonconsecutive_and_text_labels_to_ranks(labels, run_trainer, tmp_path):
    rows = [f"{index % 3},{labels[index % 3]},train" for index in range(60)]
    rows += [f"0,{labels[0]},test", f"1,{labels[1]},test", f"2,{labels[2]},test", f"2,{labels[1]},test"]
    (tmp_path / "table.csv").write_text("\n".join(["x,Grade,split", *rows]))
    is_text = isinstance(labels[0], str)
    _, errors = run_trainer(tmp_path / "table.csv", *["--order", "mild", "moderate", "severe"] * is_text)
    assert list(errors.values()) == [0.25 if is_text else 69.5 / 4] * 5


def test_main_scores_test_label_absent_from_training_by_its_distance(run_trainer, tmp_path):
    rows = [f"{index % 2},{10 + index % 2},train" for index in range(40)]
    (tmp_path / "table.csv").write_text("\n".join(["x,age,split", *rows, "1,19,test", "0,10,test"]))
    assert list(run_trainer(tmp_path / "table.csv")[1].values()) == [4] * 5


def test_main_trains_on_afad_layout(run_trainer, tmp_path):
    for index in range(20):
        age, gender_code, person = 15 + 5 * (index // 10), 111 + index // 2 % 2, index // 2
        write_gray_image(tmp_path / f"AFAD-Full/{age}/{gender_code}/{person}-{index % 2}.jpg", 200 * (index // 10))
    (tmp_path / "AFAD-Full/15/111/Thumbs.db").touch()
    samples = load_face_ages(tmp_path)
    assert samples.labels.tolist() == [15] * 10 + [20] * 10
    assert len(np.unique(samples.person_ids)) == 10
    output, errors = run_trainer(tmp_path, "--epochs", 20, "--batch-size", 4)
    assert "2 ranks from 15 to 20" in output
    assert errors["CORN"] == 0


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        ("x,y\n1,2\n", [], "--label: x, y"),
        ("x,age\n1,2\n2,\n", [], "line 3: age is ''; every row needs a label"),
        ("age,grade\n1,2\n1,3\n", [], "both 'age' and 'grade' could be the label column"),
        ("x,grade\n1,low\n", [], "--order"),
        ("x,grade\n1,low\n2,mid\n", ["--order", "low", "high"], "line 3: grade is 'mid'; expected one of low, high"),
        ("x,age\n" + "1,2\n" * 9, [], "have 1 distinct value"),
    ],
)
def test_main_reports_invalid_table(run_trainer, tmp_path, table, arguments, message):
    (tmp_path / "table.csv").write_text(table)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run_trainer(tmp_path / "table.csv", *arguments)


def test_main_reports_image_without_age(run_trainer, tmp_path):
    write_gray_image(tmp_path / "faces/someone.jpg", 0)
    with pytest.raises(SystemExit, match=r"cannot determine the age of .*someone\.jpg"):
        run_trainer(tmp_path / "faces")
