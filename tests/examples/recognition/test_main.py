"""Tests of the demonstration."""

import pytest

from examples.recognition.__main__ import main
from fastloss.cli.trainer import glyphs


def test_main_trains_both_heads_and_writes_reports(tmp_path, monkeypatch, capsys):
    datasets = glyphs.generate_glyphs(13, 4, 10)
    monkeypatch.setattr(glyphs, "generate_glyphs", lambda: datasets)
    monkeypatch.chdir(tmp_path)
    main(["--epochs", "3"])
    output = capsys.readouterr().out
    assert "ArcFace   3/3" in output
    assert "RepFace   3/3" in output
    assert {"curves.png", "report.html", "suspects.csv"} <= {path.name for path in tmp_path.glob("runs/glyphs/*")}


def test_main_refers_other_options_to_train_command(capsys):
    with pytest.raises(SystemExit):
        main(["faces/", "--mirror"])
    assert "fastloss train DATA" in capsys.readouterr().err
