"""Tests of the checks that `fastloss check` runs."""

import pytest
import torch

from fastloss.cli.diagnostics import baselines, checks


def raise_error(error):
    raise error


def test_run_checks_continues_after_failure_or_out_of_memory(capsys):
    cases = [("large", lambda: raise_error(torch.OutOfMemoryError())), ("wrong", lambda: raise_error(ValueError()))]
    assert checks.run_checks(cases[:1])
    assert not checks.run_checks([*cases, ("last", lambda: "ran")])
    assert capsys.readouterr().out.endswith("]: ran\n")


def test_run_checks_skips_checks_after_timeout(capsys):
    assert checks.run_checks([("late", lambda: raise_error(ValueError()))], timeout_seconds=0)
    assert "skipped: past the timeout" in capsys.readouterr().out


def test_check_head_parity_passes_at_small_size(device):
    assert checks.check_head_parity(device, torch.bfloat16, 5, 20).startswith("within")


def test_check_head_parity_detects_wrong_gradient(device, monkeypatch):
    original_step = torch.optim.SGD.step

    def step_with_scaled_gradient(optimizer):
        optimizer.param_groups[0]["params"][0].grad *= 1.01
        original_step(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", step_with_scaled_gradient)
    with pytest.raises(AssertionError, match="results differ: momentum"):
        checks.check_head_parity(device, torch.float32, 5, 20)


def test_time_step_reports_ratio(device):
    assert checks.time_step(device, torch.float32, 2048, 8, baselines.compute_eager_loss).endswith("times as fast")
