"""Tests of the attribute trainer's command line."""

import numpy as np
import pytest
import torch

from examples.attributes.__main__ import main
from fastloss.rules import Rules
from tests.examples.comparison_helpers import parse_results_table


def test_main_prints_comparison_on_default_dataset(capsys):
    main(["--runs", "1", "--epochs", "8"])
    results = parse_results_table(capsys.readouterr().out, 2)
    assert len(results) == 12
    for loss_name in ("BCE", "MOON", "focal", "LCP"):
        accuracy, consistent, incomplete, impossible, exact = results[f"{loss_name} decoded"]
        assert (consistent, incomplete, impossible) == (accuracy, 0, 0)
        assert exact > max(90, results[f"{loss_name} thresholded"][4])
        assert results[f"{loss_name} compensated"][2] == 0 < results[f"{loss_name} thresholded"][2]


def test_main_discovers_rules_in_npz(tmp_path, capsys):
    hierarchy = Rules.from_hierarchy([-1, -1, 0, 0], list("abcd"))
    features = torch.randn(400, 4)
    np.savez(tmp_path / "dataset.npz", x=features.numpy(), y=2 * hierarchy.decode(features).numpy() - 1)
    main([str(tmp_path / "dataset.npz"), "--runs", "1"])
    output = capsys.readouterr().out
    assert "AtMostOne(['2', '3']" in output
    assert parse_results_table(output, 2)["LCP decoded"][4] > 85


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        ("file,a,b\n1.jpg,1,0\n1.jpg,-1,1\n", [], "line 3: a is '-1'; expected 0 and 1 throughout"),
        ("file,a,note\n1.jpg,1,fine\n", [], "note is 'fine'.*--drop"),
        ("file,a\n1.jpg,1\n", ["--rules", "celeba"], "no column '5_o_Clock_Shadow'"),
        ("file,a\n1.jpg,1\n", ["--rules", "absent.toml"], "absent.toml"),
        ("x,a\n1,1\n", [], "--labels or --rules"),
        ("file,a\n" + "1.jpg,1\n" * 5, ["--image-size", "8"], "1.jpg cannot be read as an image"),
    ],
)
def test_main_reports_invalid_input(tmp_path, table, arguments, message):
    (tmp_path / "1.jpg").write_text("not an image")
    (tmp_path / "labels.csv").write_text(table)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main([str(tmp_path / "labels.csv"), "--runs", "1", "--epochs", "1", *arguments])
