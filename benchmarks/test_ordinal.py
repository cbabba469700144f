"""pytest benchmarks/test_ordinal.py"""

import pytest
import torch

from benchmarks.row_cases import add_synchronization, make_ordinal_case

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("implementation", ["fastloss", "peer", "PyTorch", "torch.compile"])
@pytest.mark.parametrize("row_count", [256, 32_768])
@pytest.mark.parametrize("loss", ["CORAL", "CORN", "OR-CNN"])
def test_ordinal_loss_speed(benchmark, loss, row_count, implementation):
    if implementation == "peer" and loss != "OR-CNN":
        pytest.importorskip("coral_pytorch")
    benchmark.group = f"{loss}, K=100, N={row_count}"
    case = make_ordinal_case(loss, row_count, 100, DEVICE)
    benchmark(add_synchronization(case.build_step(implementation), DEVICE))
    assert case.logits.grad is not None and case.logits.grad.any()
