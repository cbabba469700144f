import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastloss import LCPLoss, lcp_loss
from fastloss.rules import AtLeastOne, AtMost, AtMostOne, ExactlyOne, Excludes, Implies, Requires, Rules, moon_weights
from tests.native.loss_cases import assert_matches_reference, assert_results_close, compute_loss_and_grad
from tests.rules import reference

parametrize_backend = pytest.mark.parametrize("backend", ["native", "reference"])
NAN, INF, LOG2 = math.nan, math.inf, math.log(2)


@settings(max_examples=60)
@given(reference.rule_sets(), st.integers(0, 1000), st.sampled_from([0.5, 0.9, 1.0]), st.sampled_from([0.0, 0.5, 2.0]))
def test_lcp_loss_matches_float64_definition(device, rule_set, seed, lam, gamma):
    num_attributes, rules = rule_set
    torch.manual_seed(seed)
    logits = reference.make_logits(seed, 10, num_attributes)
    targets = torch.tensor([0, 0, 1, 1, 1, NAN])[torch.randint(6, logits.shape)]
    targets[6:] = (targets[6:] - torch.randint(8, (4, num_attributes)) / 8).abs()  # soft targets
    weight, pos_weight = torch.rand(num_attributes), 3 * torch.rand(num_attributes)

    def compute_expected_loss(z):
        hyperparameters = (lam, 2.0, 0.75, weight.double(), pos_weight.double(), gamma)
        return torch.stack(
            [reference.compute_row_loss(*row, rules, *hyperparameters) for row in zip(z, targets.tolist(), strict=True)]
        )

    expected = compute_loss_and_grad(compute_expected_loss, logits.double())
    options = {
        "targets": targets.to(device),
        "rules": Rules(num_attributes, rules),
        "lam": lam,
        "alpha": 2.0,
        "beta": 0.75,
    }
    options |= {"weight": weight.to(device), "pos_weight": pos_weight.to(device), "focal_gamma": gamma}
    for backend in ("native", "reference"):
        for dtype in (torch.float32, torch.float64):
            actual = compute_loss_and_grad(
                lcp_loss, logits.to(device, dtype), **options, reduction="none", backend=backend
            )
            assert_results_close(actual, expected, dtype)


def compute_rule_penalty(rules, logits, targets, device, backend):
    """Return E + D and its gradient for one row."""
    options = {"targets": torch.tensor([targets], device=device), "rules": Rules(len(logits), rules), "lam": 1.0}
    value, gradient = compute_loss_and_grad(lcp_loss, torch.tensor([logits], device=device), **options, backend=backend)
    return value.item() * len(logits), (gradient[0] * len(logits)).tolist()


@parametrize_backend
def test_lcp_loss_counts_repeated_pair_once(backend, device):
    rules = [Excludes(0, [1]), Excludes(1, [0, 2]), AtMostOne([0, 1, 2]), AtMostOne([2, 1, 0]), AtMostOne([0, 1, 3])]
    assert compute_rule_penalty(rules, [0.0] * 4, [1, 0, 0, 0], device, backend)[0] == pytest.approx(3 * LOG2)


@parametrize_backend
def test_lcp_loss_counts_pair_in_two_smaller_groups_once(backend, device):
    rules = [AtMostOne([0, 1, 2, 3]), AtMostOne([0, 4, 5]), AtMostOne([0, 4, 6])]
    assert compute_rule_penalty(rules, [0.0] * 7, [0, 0, 0, 0, 1, 0, 0], device, backend)[0] == pytest.approx(3 * LOG2)


@parametrize_backend
@pytest.mark.parametrize("targets", [[1, 1, 0, 0], [1, NAN, NAN, 0], [NAN, 0, 1, 1]])
def test_lcp_loss_invalid_or_missing_labels_activate_no_rule(targets, backend, device):
    rules = [Excludes(0, [1]), Requires(0, [2, 3]), AtLeastOne([2, 3], unless=0)]
    assert compute_rule_penalty(rules, [1.0, 2.0, -1.0, 0.5], targets, device, backend) == (0, [0] * 4)


@parametrize_backend
@pytest.mark.parametrize(
    ("rule", "targets", "expected"),
    [
        (AtMost(2, range(4)), [1, 0, 0, 0], 0),
        (AtMost(2, range(4)), [1, 1, 0, 0], 2 * LOG2),
        (ExactlyOne(range(2)), [1, 0, 0, 0], LOG2 - math.log(0.75)),
        (Implies([0, 1], [2, 3]), [1, 0, 1, 0], 0),
        (Implies([0, 1], [2, 3]), [1, 1, 1, 0], -math.log(0.75)),
    ],
)
def test_lcp_loss_cardinality_and_implies_rules(rule, targets, expected, backend, device):
    assert compute_rule_penalty([rule], [0.0] * 4, targets, device, backend)[0] == pytest.approx(expected)


@parametrize_backend
def test_lcp_loss_soft_targets_equal_expectation_over_hard_targets(backend, device):
    rules = Rules(5, [ExactlyOne([0, 1, 2]), AtMostOne([1, 2, 3]), Implies([0, "~3"], [1, 4]), Requires(4, [3])])
    logits, soft_targets = (
        torch.randn(1, 5, dtype=torch.float64, device=device),
        torch.rand(1, 5, device=device).double(),
    )
    hard_targets = torch.tensor(reference.list_all_rows(5), device=device)
    row_probabilities = torch.where(hard_targets == 1, soft_targets, 1 - soft_targets).prod(1)
    loss = LCPLoss(rules, focal_gamma=2, pos_weight=torch.rand(5, device=device), reduction="none", backend=backend)
    expected = compute_loss_and_grad(lambda z: row_probabilities @ loss(z.expand(32, 5), hard_targets), logits)
    torch.testing.assert_close(compute_loss_and_grad(lambda z: loss(z, soft_targets).sum(), logits), expected)


def test_lcp_loss_smoothed_targets_with_4000_labels(device):
    targets = 0.9 * torch.eye(4000, device=device)[:2] + 0.1 / 4000
    logits = torch.randn(2, 4000, device=device) - 8
    assert_matches_reference(lcp_loss, logits, targets=targets, rules=Rules(4000, [ExactlyOne(range(4000))]))


@parametrize_backend
def test_lcp_loss_dependency_probability_underflow(backend, device):
    value, gradient = compute_rule_penalty([AtLeastOne([0, 1])], [-1e4, -1e4], [1, 0], device, backend)
    assert value == pytest.approx(1e4 - LOG2, rel=1e-6)
    assert gradient == pytest.approx([-0.5, -0.5])


@parametrize_backend
@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_lcp_loss_infinite_logits(gamma, backend, device):
    rules = Rules(3, [AtLeastOne([0, 1]), Excludes(0, [1])])
    logits = torch.tensor([[INF, -INF, INF], [-INF, -INF, NAN], [INF, INF, -INF]], device=device)
    targets = torch.tensor([[1, 0, NAN]] * 3, device=device)
    options = {"focal_gamma": gamma, "reduction": "none", "backend": backend}
    value, gradient = compute_loss_and_grad(lcp_loss, logits, targets=targets, rules=rules, **options)
    assert value.tolist() == [0, INF, INF]
    assert gradient[0].tolist() == [0, 0, 0]
    assert gradient[1].isfinite().all() and gradient[1, 0] < 0
    assert gradient[2].tolist() == pytest.approx([0, 1, 0])


@parametrize_backend
@pytest.mark.parametrize("gamma", [0.0, 2.0])
def test_lcp_loss_logits_near_float32_max(gamma, backend, device):
    rules = Rules(3, [AtLeastOne([0, 1]), Excludes(0, [1])])
    logits = torch.tensor([[3e38, -3e38, 3e38], [-1e38, -1e38, -1e38]], device=device)
    targets = torch.tensor([[1, 0, 1]] * 2, device=device)
    options = {"focal_gamma": gamma, "reduction": "none", "backend": backend}
    value, gradient = compute_loss_and_grad(lcp_loss, logits, targets=targets, rules=rules, **options)
    assert value.tolist() == pytest.approx([0, 0.5e38])
    assert gradient.flatten().tolist() == pytest.approx([0, 0, 0, -1 / 2, -1 / 6, -1 / 3])


def test_lcp_module_bfloat16_cast_preserves_rules(device):
    rules = Rules(600, [Excludes(598, [599])])
    logits, targets = torch.randn(1, 600, device=device), torch.eye(600, device=device)[[598]]
    loss = LCPLoss(rules, lam=1).bfloat16()
    expected = (F.softplus(logits[0, 599]) / 600).item()
    assert loss(logits, targets).item() == pytest.approx(expected, rel=1e-5)


@parametrize_backend
def test_lcp_loss_propagates_nan_logit(backend, device):
    logits = torch.tensor([[NAN, 0.0], [1.0, NAN], [1.0, 0.0]], device=device)
    targets = torch.tensor([[1, NAN]] * 3, device=device)
    rules = Rules(2, [AtLeastOne([0, 1])])
    value, gradient = compute_loss_and_grad(
        lcp_loss, logits, targets=targets, rules=rules, reduction="none", backend=backend
    )
    assert value.isnan().tolist() == gradient.isnan().any(1).tolist() == [True, True, False]


@parametrize_backend
@pytest.mark.parametrize("shape", [(), (22,), (9, 1), (1, 22), (9, 22)])
def test_lcp_loss_zero_lam_matches_bce(shape, backend, device):
    logits, targets = torch.randn(9, 22, device=device), (3 * torch.rand(9, 22, device=device) - 1).clamp(0, 1)
    weights = {"weight": torch.rand(shape, device=device), "pos_weight": torch.rand(shape, device=device) * 4}
    expected = compute_loss_and_grad(F.binary_cross_entropy_with_logits, logits, target=targets, **weights)
    loss = LCPLoss(Rules.fh37k(), lam=0, **weights, backend=backend)
    torch.testing.assert_close(compute_loss_and_grad(loss, logits, targets=targets), expected)


def test_lcp_loss_large_bfloat16_logit_has_nonzero_loss(device):
    logits = torch.tensor([[12.0]], dtype=torch.bfloat16, device=device)
    assert lcp_loss(logits, torch.ones_like(logits), Rules(1), lam=0).item() == pytest.approx(6.144193e-6, rel=1e-5)


def test_moon_weights_known_values(device):
    labels = torch.tensor([[1, 1, 0, NAN], [0, 1, 0, 1], [0, 1, 0, 0], [0, 0, 0, NAN]], device=device)
    weight, pos_weight = moon_weights(labels)
    assert weight.tolist() == pytest.approx([1 / 3, 1, 1 / 4, 1])  # the weight of a negative label
    assert (weight * pos_weight).tolist() == pytest.approx([1, 1 / 3, 1, 1])  # the weight of a positive label


@pytest.mark.parametrize("parents", [[-1] * 4000, [k // 8 - 1 for k in range(4000)]], ids=["flat", "tree"])
def test_loss_tables_size_is_linear_for_hierarchy(parents, device):
    rules = Rules.from_hierarchy(parents)
    assert rules.loss_tables.native_table.array.size < 10 * 4000
    assert rules.loss_tables.links.array.shape[1] < 3 * 4000
    logits = torch.randn(5, 4000, device=device) * 2 - 9
    assert_matches_reference(lcp_loss, logits, targets=rules.decode(torch.randn_like(logits)), rules=rules)


@pytest.mark.parametrize("logit", [-7.0, -8.3, -10.0, -17.5, -90.0])
def test_lcp_loss_rounding_error_with_4000_equal_logits(logit, device):
    logits, targets = torch.full((2, 4000), logit, device=device), torch.zeros(2, 4000, device=device)
    targets[:, 7] = 1
    assert_matches_reference(lcp_loss, logits, targets=targets, rules=Rules(4000, [AtLeastOne(range(4000))]))


def test_loss_tables_size_is_linear_for_overlapping_groups():
    rules = Rules(3000, [AtMostOne(range(2000)), AtMostOne(range(1000, 3000)), Excludes(0, range(1, 3000))])
    assert rules.loss_tables.native_table.array.size < 10 * 3000
    targets = torch.eye(3000)[[1500]]
    assert lcp_loss(torch.zeros(1, 3000), targets, rules, lam=1).item() == pytest.approx(2999 * LOG2 / 3000, rel=1e-5)


def test_lcp_module_supports_to_deepcopy_and_pickle(device):
    loss = LCPLoss(Rules.celeba(), pos_weight=torch.rand(40), focal_gamma=1).to(device)
    logits, targets = torch.randn(5, 40, device=device), torch.rand(5, 40, device=device) < 0.5
    expected = lcp_loss(logits, targets, Rules.celeba(), pos_weight=loss.pos_weight, focal_gamma=1)
    for module in (loss, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert module(logits, targets) == expected


@parametrize_backend
@pytest.mark.parametrize(
    ("invalid_value", "dtype"), [(-1, torch.int8), (-1, torch.float32), (1.5, torch.half), (255, torch.uint8)]
)
def test_lcp_loss_out_of_range_target_raises(invalid_value, dtype, backend):
    targets = torch.zeros(3000, 40, dtype=dtype)
    targets[2999, 39] = invalid_value
    with pytest.raises(ValueError, match=rf"targets\[2999, 39\] is {invalid_value}.*`targets > 0`"):
        lcp_loss(torch.zeros(3000, 40), targets, Rules.celeba(), backend=backend)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"logits": torch.zeros(2, 4)}, ValueError, r"logits must be \[N, 3\].*\[2, 4\]"),
        ({"logits": torch.zeros(3)}, ValueError, r"logits must be \[N, 3\]"),
        ({"logits": torch.zeros(2, 3).long()}, TypeError, "logits has dtype torch.int64"),
        ({"targets": torch.zeros(3, 3)}, ValueError, r"targets must have the logits' shape"),
        ({"targets": [[0, 0, 0]] * 2}, TypeError, "targets must be a tensor"),
        ({"targets": torch.zeros(2, 3, device="meta")}, ValueError, "targets is on meta"),
        ({"rules": [Excludes(0, [1])]}, TypeError, "rules must be a Rules"),
        ({"weight": torch.ones(2)}, ValueError, "weight must broadcast"),
        ({"pos_weight": torch.ones(1, 2, 3)}, ValueError, "pos_weight must broadcast"),
        ({"lam": 1.5}, ValueError, r"lam must be a finite number in \[0, 1\], got 1.5"),
        ({"alpha": NAN}, ValueError, "alpha must be a finite number"),
        ({"focal_gamma": "2"}, TypeError, "focal_gamma must be a number"),
        ({"reduction": None}, ValueError, "reduction must be"),
        ({"backend": "triton"}, ValueError, "backend must be"),
    ],
)
def test_lcp_loss_invalid_arguments_raise(overrides, error, message):
    with pytest.raises(error, match=message):
        lcp_loss(**{"logits": torch.zeros(2, 3), "targets": torch.zeros(2, 3), "rules": Rules(3)} | overrides)
