import pandas as pd
import pytest
import torch

from fastloss.rules import AtLeastOne, AtMostOne, Excludes, Requires, Rules, discovery
from tests.rules import reference


def test_discover_fh37k_rules_with_label_noise(device):
    logits = torch.randn(20_000, 22)
    logits[:, [3, 8]] -= 2.5  # a hidden beard is rare
    labels = Rules.fh37k().decode(logits - 2)
    labels[:3] = False
    discovered = Rules.discover(labels.to(device))
    groups = {tuple(map(int, rule.group)) for rule in discovered.rules if isinstance(rule, AtLeastOne)}
    assert groups >= {(0, 1, 2, 3), (9, 10, 11, 12), (13, 14, 15, 16), (17, 18, 19, 20, 21)}
    rows = discovered.decode(3 * torch.randn(3000, 22))
    assert not Rules.fh37k().violations(rows)[:, :8].any()  # the discovered rules imply every exclusion
    assert (discovered.check(labels) != 0).sum() <= 20


def test_discover_recovers_hierarchy():
    tree = Rules.from_hierarchy([-1, -1, -1, 0, 0, 1, 1, 1, 3, 3, 2], list("abcdefghijk"))
    assert set(Rules.discover(tree.decode(torch.randn(3000, 11)), tree.names).rules) == set(tree.rules)


def test_discover_support_counts_active_rows():
    labels = torch.rand(2000, 5) < 0.3
    labels[:, 1] &= ~labels[:, 0]
    labels[:, 3] |= labels[:, 2]
    discovered = Rules.discover(labels, list("abcde")).rules
    assert discovered == (Excludes("a", ["b"]), Requires("c", ["d"]))
    assert [rule.support for rule in discovered] == labels[:, [0, 2]].sum(0).tolist()


def test_discover_independent_attributes_give_no_rules():
    frequencies = torch.tensor([0, 0.002, 0.004, 0.01, 0.01, 0.3, 0.5, 0.9, 0.99, 0.998, 1] * 3)
    assert Rules.discover(torch.rand(1500, 33) < frequencies).rules == ()
    assert Rules.discover(torch.ones(5, 1)).rules == ()


@pytest.mark.parametrize("group_size", [2, 30])
def test_discover_group_among_independent_attributes(group_size, monkeypatch):
    monkeypatch.setattr(discovery, "UNLIKELY_SEARCH_BUDGET", 0)  # search only from likely cover members
    group = torch.eye(group_size)[torch.randint(group_size, (4000,))].bool()
    labels = torch.cat([torch.rand(4000, 100) < torch.linspace(0.01, 0.6, 100), group], 1)
    assert AtLeastOne(map(str, range(100, 100 + group_size))) in Rules.discover(labels).rules
    assert not discovery._LabelStatistics(labels[:, :100].numpy(), 0.001, 0.01).is_likely_cover_member.any()


def test_discover_uses_dataframe_column_names():
    is_cat = torch.rand(2000) < 0.2
    frame = pd.DataFrame({"cat": is_cat.numpy(), "dog": (~is_cat & (torch.rand(2000) < 0.5)).numpy()})
    assert Rules.discover(frame) == Rules.discover(frame.to_numpy(), ["cat", "dog"])
    assert Rules.discover(frame, ["dog", "cat"]) == Rules.discover(frame.to_numpy()[:, ::-1], ["dog", "cat"])


def test_discover_drops_implied_rules():
    rules = [Requires("0", "1"), Requires("1", "2"), Excludes("2", "3"), AtMostOne(["3", "4", "5"])]
    valid_rows = reference.list_valid_rows(6, rules)
    discovered = Rules.discover(torch.tensor(valid_rows).repeat(100, 1)).rules
    assert reference.list_valid_rows(6, discovered) == valid_rows
    assert all(
        reference.list_valid_rows(6, discovered[:k] + discovered[k + 1 :]) != valid_rows for k in range(len(discovered))
    )


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (torch.zeros(0, 3), {}, "must have rows"),
        (torch.zeros(2, 1001), {}, "at most 1,000 columns"),
        (torch.zeros(2, 3), {"names": ["a", "b"]}, r"labels must be \[N, 2\]"),
        (torch.zeros(2, 3), {"tolerance": 1}, "tolerance"),
        (-torch.ones(2, 3), {}, "is -1"),
    ],
)
def test_discover_invalid_arguments_raise(labels, options, message):
    with pytest.raises(ValueError, match=message):
        Rules.discover(labels, **options)
