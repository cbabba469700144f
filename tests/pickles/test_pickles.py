"""Rules, losses, metrics and audit reports saved with `torch.save` load across releases."""

import dataclasses
import operator
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import fastloss

RELEASES = ["0.1.0", "0.2.0"]


def load_fixture(release):
    return torch.load(Path(__file__).with_name(f"release-{release}.pt"), weights_only=False)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["LCPLoss", "OrdinalLoss", "CornLoss", "CoralLayer"])
def test_load_module_matches_saved_output(name, release):
    module, inputs, expected = load_fixture(release)[name]
    assert type(module) is getattr(fastloss, name)
    torch.testing.assert_close(module(*inputs), expected)


@pytest.mark.parametrize("release", RELEASES)
def test_load_rules_and_metrics(release):
    fixture = load_fixture(release)
    rules, inputs, expected = fixture["Rules"]
    assert torch.equal(rules.decode(*inputs), expected)
    assert rules.rules[1].support == 5
    for name, compute_metrics in (("rules.Metrics", rules.metrics), ("ordinal.Metrics", fastloss.ordinal.metrics)):
        metrics, inputs, _ = fixture[name]
        assert type(metrics) is operator.attrgetter(name)(fastloss)
        torch.testing.assert_close(dataclasses.asdict(metrics), dataclasses.asdict(compute_metrics(*inputs)))


def test_load_audit_report():
    actual, inputs, _ = load_fixture("0.2.0")["AuditReport"]
    expected = fastloss.audit(*inputs)
    assert type(actual) is fastloss.AuditReport and type(actual.duplicates) is fastloss.auditing.Duplicates
    assert actual.suspects.indices.tolist() == [1] and actual.duplicates.pairs.tolist() == [[0, 5]]
    assert actual.noise_rate == pytest.approx(1 / 60) and actual.suspects.coverage == 1 and len(actual.scores) == 60
    assert actual.noise_probabilities is actual.class_names is actual.warning is actual.duplicates.sizes is None
    torch.testing.assert_close(actual.suspects[:3], expected.suspects[:3])
    assert torch.equal(actual.duplicates.pairs, expected.duplicates.pairs)


def test_pickle_refers_to_public_modules_only():
    objects = [load_fixture("0.2.0"), fastloss.IndexedDataset([1])]
    instructions = pickletools.genops(pickle.dumps(objects, protocol=2))
    modules = {argument.split()[0] for opcode, argument, _ in instructions if opcode.name == "GLOBAL"}
    actual = {module for module in modules if module.startswith("fastloss")}
    assert actual == {"fastloss", "fastloss.auditing", "fastloss.ordinal", "fastloss.rules"}
