import math
import signal
import subprocess
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from benchmarks.row_cases import build_ontology
from fastloss.checks import FLOATS
from fastloss.rules import AtLeastOne, AtMostOne, Excludes, Requires, Rules, compensation, decoding, solver
from tests.rules import reference


def decode_with_tensors(rules, logits):
    """Decode as a GPU does."""
    return rules._decoder.get_plan(prefer_native=False)(logits, 60.0)


def assert_decode_is_optimal(num_attributes, rules, logits):
    valid_rows = reference.list_valid_rows(num_attributes, rules)
    rule_set, z = Rules(num_attributes, rules), logits.double().cpu()
    best_scores = (z @ torch.tensor(valid_rows).double().T).amax(1)
    for decoded in (rule_set.decode(logits), decode_with_tensors(rule_set, logits)):
        assert (decoded.dtype, decoded.device) == (torch.bool, logits.device)
        assert set(map(tuple, decoded.int().tolist())) <= set(valid_rows)
        torch.testing.assert_close((z * decoded.cpu()).sum(1), best_scores, rtol=0, atol=1e-9)


def make_logits_with_ties(seed, num_attributes):
    logits = reference.make_logits(seed, 24, num_attributes)
    return torch.cat([logits, logits[:6].sign(), torch.zeros(1, num_attributes)])


@settings(max_examples=60)
@given(reference.rule_sets() | reference.rule_sets(allow_negation=False), st.integers(0, 1000))
def test_decode_matches_brute_force(device, rule_set, seed):
    assert_decode_is_optimal(*rule_set, make_logits_with_ties(seed, rule_set[0]).to(device))


@settings(max_examples=15)
@given(reference.rule_sets(), st.integers(0, 1000))
def test_decode_milp_matches_brute_force(device, rule_set, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "MAX_TABLE_SIZE", 0)
        assert_decode_is_optimal(*rule_set, make_logits_with_ties(seed, rule_set[0]).to(device))


@settings(max_examples=60)
@given(st.lists(st.integers(0, 100), min_size=1, max_size=9), st.integers(0, 1000))
def test_decode_tree_rule_subset_matches_brute_force(device, parent_draws, seed):
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(parent_draws)).tolist()
    parents = {str(k): None for k in range(len(parent_draws))}
    parents |= {
        str(order[k]): order[parent_draw % (k + 1)]
        for k, parent_draw in enumerate(parent_draws)
        if parent_draw % (k + 1) < k
    }
    rules = [rule for rule in Rules.from_hierarchy(parents).rules if generator.random() < 0.8]
    assert_decode_is_optimal(len(parent_draws), rules, make_logits_with_ties(seed, len(parent_draws)).to(device))


def make_random_tree(num_attributes):
    generator = np.random.default_rng(0)
    return [-1] * 4 + [int(generator.integers(k)) for k in range(4, num_attributes)]


def test_decode_large_tree_returns_best_path(device):
    parents = make_random_tree(4000)
    logits = torch.randn(300, 4000)
    path_scores = logits.double().T.contiguous()
    for child, parent in enumerate(parents):
        if parent >= 0:
            path_scores[child] += path_scores[parent]
    best_scores = path_scores[sorted(set(range(4000)) - set(parents))].amax(0)
    rules = Rules.from_hierarchy(parents)
    decoded = rules.decode(logits.to(device))
    assert not rules.check(decoded).any()
    torch.testing.assert_close((logits.double() * decoded.cpu()).sum(1), best_scores, rtol=0, atol=1e-9)


def test_decode_milp_matches_forest_on_large_tree(device):
    parents = make_random_tree(4000)
    tree = Rules.from_hierarchy(parents, exclusive=False, complete=False)
    equivalent_rules = Rules(4000, [Excludes(rule.attribute, [f"~{rule.group[0]}"]) for rule in tree.rules])
    logits = torch.randn(2, 4000, device=device)
    assert torch.equal(equivalent_rules.decode(logits), tree.decode(logits))


def test_decode_tree_with_cross_branch_rule(device):
    tree = Rules.from_hierarchy([k // 8 - 1 for k in range(4000)])
    logits = torch.randn(2, 4000, device=device)
    logits[:, 0] += 20
    rules = Rules(4000, [*tree.rules, Requires(0, [3999])])  # a leaf under another root, so 0 is never true
    assert torch.equal(rules.decode(logits), tree.decode(logits.index_fill(1, logits.new_zeros(1).long(), -math.inf)))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=6, max_size=20), st.integers(0, 1000))
def test_decode_min_cut_matches_brute_force(device, edges, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "MAX_TABLE_SIZE", 0)
        assert_decode_is_optimal(
            8, [Requires(str(a), [str(b)]) for a, b in edges], make_logits_with_ties(seed, 8).to(device)
        )


def test_decode_min_cut_matches_milp_on_ontology(device, monkeypatch):
    logits = torch.randn(6, 4126, dtype=torch.float64, device=device) - torch.arange(6, device=device)[:, None] / 5
    rules = build_ontology()
    decoded = rules.decode(logits)
    assert "closure" in [decoder.name for decoder in rules._decoder.get_plan(logits.is_cpu).native_decoders]
    monkeypatch.setattr(decoding, "is_available", lambda: False)  # simulate a missing C++ compiler
    assert torch.equal(decoded, build_ontology().decode(logits))


@pytest.mark.parametrize("parent_offsets", [(-3, 0), (-20, 0), (-400, 0), (-400, 400)], ids=str)
def test_decode_min_cut_matches_maximum_flow(parent_offsets, device):
    """Integer logits have many ties, and SciPy's maximum flow gives their exact best score."""
    generator, K = np.random.default_rng(0), 400
    children = np.arange(K).repeat(2)
    parents = (children + generator.integers(*parent_offsets, 2 * K)).clip(0, K - 1)
    rules = Rules(K, [Requires(child, [parent]) for child, parent in zip(children, parents, strict=True)])
    means = np.linspace(*generator.uniform(-4, 4, (2, 40)), K).T
    logits = generator.normal(means, 3).round().astype(np.int32)
    decoded = rules.decode(torch.from_numpy(logits).float().to(device))
    assert not rules.check(decoded).any()
    for z, row in zip(logits, decoded.cpu().numpy(), strict=True):
        capacities = np.zeros((K + 2, K + 2), np.int32)
        capacities[children, parents], capacities[K, :K], capacities[:K, K + 1] = 10**6, z.clip(0), (-z).clip(0)
        assert z[row].sum() == z.clip(0).sum() - maximum_flow(csr_array(capacities), K, K + 1).flow_value


def test_decode_min_cut_has_float64_precision(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_TABLE_SIZE", 0)
    rules = Rules.from_hierarchy([[], [], [0, 1], [0, 1]], exclusive=False, complete=False)
    logits = [[-1e4, -1, 1e4, 1 + 1e-11], [-1e4, -1, 1e4, 1 - 1e-11], [-math.inf, 1, 5, 5], [-9, -9, math.inf, -1]]
    expected = [[1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0]]
    assert rules.decode(torch.tensor(logits, dtype=torch.float64)).int().tolist() == expected


@pytest.fixture(scope="module")
def intractable_rules():
    """Rules whose best row is a maximum independent set of a random graph, which no test's time limit allows."""
    pairs = np.argwhere(np.triu(np.random.default_rng(0).random((400, 400)) < 0.05, 1))
    return Rules(400, [Excludes(a, [b]) for a, b in pairs])


@pytest.mark.parametrize("in_process_timeout", [0.0, 1.0])
def test_decode_raises_on_timeout(intractable_rules, in_process_timeout, monkeypatch):
    monkeypatch.setattr(solver, "IN_PROCESS_TIMEOUT", in_process_timeout)
    with pytest.raises(TimeoutError, match=r"in 0\.2 s; increase time_limit"):
        intractable_rules.decode(torch.ones(1, 400), time_limit=0.2)
    with pytest.raises(ValueError, match="time_limit must be"):
        intractable_rules.decode(torch.zeros(1, 400), time_limit=0)


def test_decode_solves_slow_row_in_subprocess(monkeypatch):
    monkeypatch.setattr(solver, "IN_PROCESS_TIMEOUT", 0.0)
    monkeypatch.setattr(decoding, "MAX_TABLE_SIZE", 0)
    rules = Rules(3, [Excludes(0, [1]), Excludes(1, [2])])
    assert rules.decode(torch.tensor([[2.0, 3, 2]]), time_limit=math.inf).int().tolist() == [[1, 0, 1]]


def test_decode_keyboard_interrupt_kills_subprocess(intractable_rules, monkeypatch):
    children = []

    def raise_interrupt(child, *_, **__):
        children.append(child)
        raise KeyboardInterrupt

    monkeypatch.setattr(solver, "IN_PROCESS_TIMEOUT", 0.0)
    monkeypatch.setattr(subprocess.Popen, "communicate", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        intractable_rules.decode(torch.ones(1, 400))
    assert [child.wait() for child in children] == [-signal.SIGKILL]


def test_decode_label_requires_both_parents():
    rules = Rules.from_hierarchy({"a": None, "b": None, "c": ["a", "b"]}, exclusive=False, complete=False)
    assert rules.decode(torch.tensor([[-1.0, -1, 3], [1, -4, 3]])).int().tolist() == [[1, 1, 1], [1, 0, 0]]


def test_decode_resolves_small_logits_with_large_and_infinite_logits(device):
    rules = Rules(4, [Requires(0, [1, 2]), Excludes(1, [2]), Excludes(0, [3])])
    logits = [[1e4, -1e-4, -2e-4, 1], [math.inf, -2, -1, 1e4], [5, -math.inf, -6, 1], [math.inf, 2, 1, -math.inf]]
    expected = [[1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1], [1, 1, 0, 0]]
    with torch.autocast(device.type, torch.bfloat16):
        assert rules.decode(torch.tensor(logits, device=device, requires_grad=True)).int().tolist() == expected


@pytest.mark.parametrize("decode", [Rules.decode, decode_with_tensors])
def test_decode_sums_past_float64_range(decode, device):
    rules, lowest = Rules.from_hierarchy([-1, -1, 0, 2, 1]), torch.finfo(torch.float64).min
    logits = torch.tensor([[1, -2, lowest, lowest, -1], [math.inf, 1, lowest, lowest, 1]], dtype=torch.float64)
    assert decode(rules, logits.to(device)).int().tolist() == [[0, 1, 0, 0, 1], [1, 0, 1, 1, 0]]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_decode_and_compensate_strided_logits_with_mixed_components(dtype, device, monkeypatch):
    rules = reference.make_mixed_rules()
    logits = (torch.randn(rules.num_attributes, 600, device=device) * 2).round().to(dtype).T[::2]
    decoded, compensated = rules.decode(logits), rules.compensate(logits)
    assert torch.equal(decoded, decode_with_tensors(rules, logits))  # including the ties
    monkeypatch.setattr(compensation, "is_available", lambda: False)
    assert torch.equal(compensated, rules.compensate(logits))


class Predictor(torch.nn.Module):
    def __init__(self, rules):
        super().__init__()
        self.rules = rules

    def forward(self, z):
        return self.rules.decode(z), self.rules.compensate(z), self.rules.check(z > 0), self.rules.violations(z > 0)


def test_decode_compiled_uses_each_modules_rules():
    logits = torch.randn(8, 13)
    for rules in (reference.make_mixed_rules(), build_ontology(13), build_ontology(13)):
        compiled = torch.compile(Predictor(rules), backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(logits), Predictor(rules)(logits))


def test_decode_exported_program_has_no_custom_operator():
    predictor, (example, logits) = Predictor(reference.make_mixed_rules()), torch.randn(2, 8, 13)
    program = torch.export.export(predictor, (example,))
    assert "ops.fastloss" not in program.graph_module.code
    torch.testing.assert_close(program.module()(logits), predictor(logits))
    assert torch.equal(decode_with_tensors(predictor.rules, logits), predictor.rules.decode(logits))


def test_decode_fh37k_multiple_chunks(device):
    rules = Rules.fh37k()
    logits = torch.randn(20_000 if device.type == "cuda" else 2000, 22, device=device).bfloat16()
    decoded = rules.decode(logits)
    assert not rules.check(decoded).any()
    assert torch.equal(rules.decode(decoded * 2.0 - 1), decoded)
    assert torch.equal(rules.decode(logits[-5:]), decoded[-5:])
    assert torch.equal(decode_with_tensors(rules, logits), decoded)


@pytest.mark.parametrize("method", [Rules.decode, Rules.compensate])
def test_decode_and_compensate_nan_logits_raise(method):
    with pytest.raises(ValueError, match=r"logits\[0, 1\] is nan"):
        method(Rules(2, [AtMostOne([0, 1])]), torch.tensor([[0, math.nan]]))


@settings(max_examples=40)
@given(reference.rule_sets(), st.integers(0, 1000))
def test_compensate_applies_rules_in_order(device, rule_set, seed):
    num_attributes, rules = rule_set
    logits = torch.randn(12, num_attributes, generator=torch.Generator().manual_seed(seed))
    expected = (logits > 0).int().tolist()
    for z, row in zip(logits.tolist(), expected, strict=True):
        for rule in rules:
            if reference.is_incomplete(rule, row):
                scores = [
                    -z[reference.get_column(name)] if "~" in name else z[reference.get_column(name)]
                    for name in rule.group
                ]
                best = rule.group[np.argmax(scores)]
                row[reference.get_column(best)] = int(not best.startswith("~"))
    rule_set = Rules(num_attributes, rules)
    assert rule_set.compensate(logits.to(device)).int().tolist() == expected
    with mock.patch.object(compensation, "is_available", return_value=False):
        assert rule_set.compensate(logits.to(device)).int().tolist() == expected


def test_compensate_negated_members_and_unless(device):
    def compensate_logits(rule, logits):
        return Rules(3, [rule]).compensate(torch.tensor(logits, device=device)).int().tolist()

    assert compensate_logits(AtLeastOne([0, "~1"]), [[-1.0, 2, 1], [-2, 1, 1]]) == [[1, 1, 1], [0, 0, 1]]
    logits = [[-1.0, -2, 1], [-1, -2, -1]]
    assert compensate_logits(AtLeastOne([0, 1], unless=2), logits) == [[0, 0, 1], [1, 0, 0]]
    assert compensate_logits(AtLeastOne([0, 1], unless="~2"), logits) == [[1, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("device_type", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("make_rules", [Rules.fh37k, Rules.celeba, lambda: Rules.from_hierarchy(make_random_tree(50))])
def test_decode_and_compensate_do_not_sync_host(make_rules, device_type):
    rules = make_rules()
    logits = torch.randn(100, rules.num_attributes, device=device_type)
    if device_type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        results = [rules.check(rules.decode(logits)), rules.check(rules.compensate(logits).float())]
    finally:
        if device_type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert [(result.shape, result.device.type) for result in results] == [((100,), device_type)] * 2


@pytest.mark.parametrize(
    "make_rules", [Rules.fh37k, lambda: Rules.from_hierarchy([-1, 0, 0, 1, 1])], ids=["table", "tree"]
)
def test_rules_ignore_default_device(make_rules, device):
    logits = torch.randn(9, make_rules().num_attributes, device=device)

    def compute_results():
        rules = make_rules()
        rows = rules.decode(logits)
        return rows, rules.compensate(logits), rules.check(logits > 0), rules.metrics(logits > 0, rows).accuracy

    with torch.device("meta"):
        actual = compute_results()
    torch.testing.assert_close(actual, compute_results())
