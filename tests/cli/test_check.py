"""Tests of `fastloss check`."""

import pytest
import torch

from fastloss.cli import check, main
from fastloss.cli.diagnostics import checks


def test_check_prints_versions_and_results(monkeypatch, capsys):
    monkeypatch.setattr(check, "CHECK_GROUPS", [checks.build_row_loss_checks])
    main(["check"])
    report = capsys.readouterr().out
    assert f"PyTorch {torch.__version__}" in report
    assert report.count("of float64") == 9


def test_check_fails_with_reason_if_kernels_are_unavailable(monkeypatch, capsys):
    monkeypatch.setattr(check, "CHECK_GROUPS", [checks.build_parity_checks])
    monkeypatch.setattr(checks, "get_unsupported_reason", lambda *_: "no compiler was found")
    with pytest.raises(SystemExit, match="Some checks failed"):
        main(["check"])
    report = capsys.readouterr().out
    assert "cannot run: no compiler was found" in report
    assert "Traceback" not in report
