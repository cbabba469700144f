"""Tests of the learning rate schedule."""

import pytest

from fastloss.cli.trainer.schedule import compute_one_cycle_lr


def test_compute_one_cycle_lr_warms_up_and_decays():
    learning_rates = [compute_one_cycle_lr(0.1, progress) for progress in (0, 0.05, 0.1, 0.55, 1)]
    assert learning_rates == pytest.approx([0.004, 0.052, 0.1, 0.05, 0])
