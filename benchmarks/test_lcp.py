"""pytest benchmarks/test_lcp.py"""

import pytest
import torch

from benchmarks.row_cases import RULE_SETS, add_synchronization, get_rule_set, make_lcp_case

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("implementation", ["fastloss", "PyTorch", "torch.compile"])
@pytest.mark.parametrize(("rules", "row_count"), [("FH37K", 256), ("FH37K", 65_536), ("tree of 4,000", 256)])
def test_lcp_loss_speed(benchmark, rules, row_count, implementation):
    benchmark.group = f"LCP, {rules}, N={row_count}"
    case = make_lcp_case(rules, row_count, DEVICE)
    benchmark(add_synchronization(case.build_step(implementation), DEVICE))
    assert case.logits.grad is not None and case.logits.grad.any()


@pytest.mark.parametrize("name", RULE_SETS)
def test_decode_speed(benchmark, name):
    benchmark.group = "decode, N=1,000"
    rules = get_rule_set(name)
    logits = torch.randn(1000, rules.num_attributes, device=DEVICE)
    assert not rules.check(benchmark(add_synchronization(lambda: rules.decode(logits), DEVICE))).any()
