import math
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings

from fastloss.rules import AtLeastOne, AtMost, AtMostOne, Excludes, Implies, Requires, Rules
from tests.rules import reference

BEARD_RULES = Rules(
    ["shaven", "goatee", "short", "long"],
    [
        Excludes("shaven", ["goatee", "short", "long"]),
        Requires("goatee", ["short", "long"]),
        AtMostOne(["short", "long"]),
        AtLeastOne(["short", "long"], unless="shaven"),
    ],
)


def test_fh37k_status_counts_over_all_rows(device):
    rows = (
        torch.arange(1 << 22, dtype=torch.int32, device=device)[:, None] >> torch.arange(22, device=device).int()
    ) & 1
    assert Rules.fh37k().check(rows.bool()).bincount().tolist() == [2517, 895_129, 3_296_658]


def test_import_and_preset_rules_defer_slow_imports():
    code = """
import sys, fastloss
assert not {"scipy", "sklearn", "triton", "pandas", "torch._dynamo"} & sys.modules.keys()
Rules = fastloss.rules.Rules
Rules.fh37k(), Rules.celeba(), Rules.from_hierarchy([-1, 0, 0, 1, 1])
assert "scipy.optimize" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_celeba_known_rows():
    rules = Rules.celeba()
    for true_columns, status in [([20], 0), ([24], 0), ([], 2), ([20, 24, 16], 2), ([20, 4, 35], 2), ([20, 5, 28], 2)]:
        assert rules.check(torch.eye(40)[true_columns].sum(0, keepdim=True)).item() == status
    assert [rules.names[k] for k in (0, 22, 39)] == ["5_o_Clock_Shadow", "Mustache", "Young"]


@settings(max_examples=60)
@given(reference.rule_sets())
def test_check_matches_brute_force(device, rule_set):
    num_attributes, rule_list = rule_set
    rows = reference.list_all_rows(num_attributes)
    expected_violations = [[bool(reference.is_violated(rule, row)) for rule in rule_list] for row in rows]
    incomplete = [any(reference.is_incomplete(rule, row) for rule in rule_list) for row in rows]
    rules, labels = Rules(num_attributes, rule_list), torch.tensor(rows, device=device)
    assert rules.violations(labels).tolist() == expected_violations
    assert rules.metrics(labels, labels).violations == tuple(map(sum, zip(*expected_violations, strict=True)))
    assert rules.check(labels).tolist() == [
        1 if is_incomplete else 2 * any(row) for is_incomplete, row in zip(incomplete, expected_violations, strict=True)
    ]


@settings(max_examples=40)
@given(reference.rule_sets(satisfiable=False))
def test_rules_contradiction_raises_with_minimal_conflict(rule_set):
    num_attributes, rules = rule_set
    if reference.list_valid_rows(num_attributes, rules):
        assert len(Rules(num_attributes, rules).rules) == len(rules)
        return
    with pytest.raises(ValueError, match="contradict") as exc_info:
        Rules(num_attributes, rules)
    conflict = [rules[int(rule_number) - 1] for rule_number in re.findall(r"rule (\d+),", str(exc_info.value))]
    assert not reference.list_valid_rows(num_attributes, conflict)
    assert all(
        reference.list_valid_rows(num_attributes, conflict[:k] + conflict[k + 1 :]) for k in range(len(conflict))
    )


def test_explain_returns_violated_rules():
    assert BEARD_RULES.explain(torch.tensor([1, 0, 1, 1])) == [BEARD_RULES.rules[0], AtMostOne(["short", "long"])]
    assert BEARD_RULES.explain(np.array([0, 1, 1, 0])) == []


def test_rules_equal_by_index_and_by_name():
    by_column = Rules(["a", "b", "c"], [Excludes(np.int64(0), 1), Requires("~2", np.array([0, 1, 1]))])
    assert by_column == Rules(["a", "b", "c"], [Excludes("a", "b"), Requires("~c", ["a", "b"])])


def test_rules_numeric_name_takes_precedence_over_index():
    rules = Rules(["1", "0"], [AtLeastOne(["~1"])])
    assert rules.check(torch.tensor([[0, 1], [1, 0]])).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("attributes", "rules", "error", "message"),
    [
        (["short", "long"], [AtMostOne(["Short", "long"])], ValueError, "rule 1.*'Short'; did you mean 'short'"),
        (["a", "b"], [Excludes("a", ["~zzz"])], ValueError, "unknown attribute 'zzz'"),
        (2, [Excludes(0, [2])], ValueError, r"column 2 is not in 0\.\.1"),
        (2, [Excludes(0, [~1])], ValueError, 'write "~1"'),
        (2, [Excludes(0, [1.0])], TypeError, "a name or a column index"),
        (2, [Requires(0, [])], ValueError, "group is empty"),
        (2, [Implies([], [1])], ValueError, "conditions is empty"),
        (2, [AtMost(-1, [0, 1])], ValueError, "k must be at least 0"),
        (2, [AtMost([0, 1], 1)], TypeError, "k must be an integer"),
        (2, [(0, 1)], TypeError, "expected Excludes"),
        (2, Excludes(0, 1), TypeError, "a list of rules"),
        (["a", "a"], [], ValueError, "repeated"),
        (["~a"], [], ValueError, "start with"),
        ("abc", [], TypeError, "a list of names or a count"),
        (0, [], ValueError, "1 to 1,048,576 attributes"),
        (10**12, [], ValueError, "1 to 1,048,576 attributes"),
    ],
)
def test_rules_invalid_arguments_raise(attributes, rules, error, message):
    with pytest.raises(error, match=message):
        Rules(attributes, rules)


@pytest.mark.parametrize("value", [-1, 0.7, math.nan])
def test_check_non_binary_value_raises(value):
    with pytest.raises(ValueError, match=r"labels\[0, 1\] is .*`labels > 0`"):
        BEARD_RULES.check(torch.tensor([[1, value, 0, 0]]))


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array,
        lambda array: np.asfortranarray(array[::-1].astype(">f4"))[::-1],
        pd.DataFrame,
        lambda array: pd.DataFrame(array, columns=BEARD_RULES.names).iloc[:, ::-1].assign(note="text"),
        lambda array: pd.DataFrame(array, columns=BEARD_RULES.names).convert_dtypes(),
    ],
)
def test_rules_array_and_dataframe_inputs_match_tensor(convert):
    logits = torch.randn(30, 4)
    rows, targets = (logits > 0).float(), BEARD_RULES.decode(logits).float()
    targets[0, 1] = math.nan
    for method, values in (
        (BEARD_RULES.decode, logits),
        (BEARD_RULES.compensate, logits),
        (BEARD_RULES.check, rows),
        (BEARD_RULES.violations, rows),
    ):
        assert torch.equal(method(convert(values.numpy())), method(values))
    assert BEARD_RULES.metrics(convert(rows.numpy()), convert(targets.numpy())) == BEARD_RULES.metrics(rows, targets)


def test_rules_accept_unsigned_labels_and_series_row():
    assert BEARD_RULES.check(np.array([[1, 0, 0, 0], [0, 0, 0, 0]], np.uint32)).tolist() == [0, 1]
    assert BEARD_RULES.explain(pd.Series({"id": "x", "long": True, "short": 1, "goatee": 0, "shaven": 0})) == [
        BEARD_RULES.rules[2]
    ]


@pytest.mark.parametrize(
    ("columns", "value", "message"),
    [
        (["Shaven", "goatee", "short", "long"], 0, r"no column for \['shaven'\]"),
        ([*BEARD_RULES.names, "long"], 0, "several columns named 'long'"),
        (BEARD_RULES.names, "yes", "labels must hold numbers"),
    ],
)
def test_check_invalid_dataframe_raises(columns, value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BEARD_RULES.check(pd.DataFrame([[value] * len(columns)], columns=columns))


def test_rules_empty_batch(device):
    logits = torch.zeros(0, 4, device=device)
    assert BEARD_RULES.check(logits).shape == (0,)
    assert (
        BEARD_RULES.violations(logits).shape
        == BEARD_RULES.decode(logits).shape
        == BEARD_RULES.compensate(logits).shape
        == (0, 4)
    )


def test_metrics_known_values(device):
    predictions = torch.tensor([[1, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 1, 1, 0]], device=device)
    targets = torch.tensor([[1, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 1], [0, math.nan, 1, 0]], device=device)
    metrics = BEARD_RULES.metrics(predictions, targets)
    assert (metrics.accuracy, metrics.consistent_accuracy) == (13 / 15, 7 / 15)
    assert (metrics.positive_accuracy, metrics.negative_accuracy) == (4 / 5, 9 / 10)
    assert (metrics.exact, metrics.incomplete, metrics.impossible) == (0.5, 0.25, 0.25)
    assert metrics.violations == (1, 1, 0, 1)
    assert (metrics.p_ex, metrics.p_d, metrics.penalty) == (0.25, 0.5, 6.5**2)


def test_metrics_exact_excludes_unlabeled_rows(device):
    predictions = torch.tensor([[1, 0, 0, 0]] * 3, device=device)
    targets = torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0], [math.nan] * 4], device=device)
    assert BEARD_RULES.metrics(predictions, targets).exact == 0.5


def test_from_hierarchy_valid_rows_are_paths():
    parents = {"animal": None, "cat": "animal", "dog": "animal", "plant": None}
    rows = torch.tensor(reference.list_all_rows(4))

    def get_valid_rows(**options):
        return rows[Rules.from_hierarchy(parents, **options).check(rows) == 0].tolist()

    assert get_valid_rows() == [[0, 0, 0, 1], [1, 0, 1, 0], [1, 1, 0, 0]]
    assert get_valid_rows(complete=False) == [[0, 0, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0]]
    assert len(get_valid_rows(exclusive=False, complete=False)) == 10
    assert Rules.from_hierarchy(np.array([-1, 0, 0, -1]), list(parents)) == Rules.from_hierarchy(parents)
    assert Rules.from_hierarchy(pd.Series(parents)) == Rules.from_hierarchy(parents)
    assert Rules.from_hierarchy(pd.Series([None, 0, 0, None]), list(parents)) == Rules.from_hierarchy(parents)


@pytest.mark.parametrize(
    ("parents", "message"),
    [({"a": "b", "b": "a"}, "cycle"), ([0], "cycle"), ({"a": "c"}, "parent of 'a': unknown"), ([-1, 5], "column 5")],
)
def test_from_hierarchy_invalid_parents_raise(parents, message):
    with pytest.raises(ValueError, match=message):
        Rules.from_hierarchy(parents)
