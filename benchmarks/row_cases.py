"""Benchmark cases for the LCP and ordinal losses: a forward and backward pass of fastloss and of each baseline."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import fastloss
from fastloss.ordinal.reference import compute_ordinal_reference
from fastloss.rules import AtLeastOne, AtMostOne, Excludes, Requires, Rules

Step = Callable[[], object]
Loss = Callable[[Tensor], Tensor]


def build_ontology(num_labels: int = 4126) -> Rules:
    """Build rules shaped like the Gene Ontology: three roots, and 1 to 4 parents (mean 1.6) for each other label."""
    generator = np.random.default_rng(0)
    parent_counts = generator.choice([1, 2, 3, 4], num_labels, p=[0.57, 0.29, 0.1, 0.04])
    parents: list[list[int]] = [
        generator.integers(k // 8, k, parent_count).tolist() if k > 2 else []
        for k, parent_count in enumerate(parent_counts)
    ]
    return Rules.from_hierarchy(parents, exclusive=False, complete=False)


def build_random_ontology(num_labels: int = 3500) -> Rules:
    """Build rules in which each label requires two random earlier labels."""
    generator = np.random.default_rng(0)
    parents = [generator.choice(k, min(k, 2), replace=False).tolist() for k in range(num_labels)]
    return Rules.from_hierarchy(parents, exclusive=False, complete=False)


RULE_SETS: dict[str, Callable[[], Rules]] = {
    "FH37K": Rules.fh37k,
    "tree of 96": lambda: Rules.from_hierarchy([k // 4 - 1 for k in range(96)]),
    "tree of 4,000": lambda: Rules.from_hierarchy([k // 8 - 1 for k in range(4000)]),
    "ontology of 3,500": build_random_ontology,
    "ontology of 4,126": build_ontology,
}


@functools.cache
def get_rule_set(name: str) -> Rules:
    return RULE_SETS[name]()


@dataclass
class LossCase:
    """Several implementations of one loss, by name, and the logits to run them on."""

    logits: Tensor
    losses: dict[str, Loss]
    compile_target: Loss

    def build_step(self, name: str) -> Step:
        """Check that implementation `name` matches fastloss, and return a function that runs forward and backward."""
        logits = self.logits.requires_grad_()
        if name == "torch.compile":
            torch.compiler.reset()
            loss = torch.compile(self.compile_target, fullgraph=True, dynamic=False)
        else:
            loss = self.losses[name]
        torch.testing.assert_close(loss(logits), self.losses["fastloss"](logits), rtol=1e-4, atol=0)

        def run_step() -> None:
            logits.grad = None
            loss(logits).backward()

        return run_step


def build_dense_lcp(rules: Rules, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """Build an LCP baseline with minimal PyTorch calls, from K x K exclusion and K x R dependency matrices.

    It supports no negations, missing labels or weights, validates no input, and overflows on very negative logits.
    """
    K, column_by_name = rules.num_attributes, {name: k for k, name in enumerate(rules.names)}
    dependencies: list[Any] = [rule for rule in rules.rules if isinstance(rule, Requires | AtLeastOne)]
    excluded, is_unconditional = torch.zeros(K, K), torch.zeros(len(dependencies))
    members, conditions = torch.zeros(2, K, len(dependencies))
    rule: Any
    for rule in rules.rules:
        group = [column_by_name[name] for name in rule.group]
        if isinstance(rule, Excludes):
            excluded[column_by_name[str(rule.attribute)], group] = excluded[
                group, column_by_name[str(rule.attribute)]
            ] = 1
        elif isinstance(rule, AtMostOne):
            excluded[tuple(zip(*permutations(group, 2), strict=True))] = 1
    for r, rule in enumerate(dependencies):
        members[[column_by_name[name] for name in rule.group], r] = 1
        is_unconditional[r] = isinstance(rule, AtLeastOne)
        if (name := rule.unless if is_unconditional[r] else rule.attribute) is not None:
            conditions[column_by_name[name], r] = 1 - 2 * is_unconditional[r]
    excluded, is_unconditional, members, conditions = (
        tensor.to(device) for tensor in (excluded, is_unconditional, members, conditions)
    )

    def compute_loss(z: Tensor, t: Tensor) -> Tensor:
        softplus = F.softplus(z)
        bce_and_exclusions = torch.addcmul(softplus * ((t @ excluded) * (1 - t) + 1), z, t, value=-1)
        active = torch.addmm(is_unconditional, t, conditions) * (t @ members > 0)
        log_any_true = torch.log(-torch.expm1(-(softplus @ members)))
        return (bce_and_exclusions.sum() - (active * log_any_true).sum()) * (0.5 / z.numel())

    return compute_loss


def make_lcp_case(name: str, row_count: int, device: torch.device) -> LossCase:
    torch.manual_seed(0)
    rules = get_rule_set(name)
    logits = 2 * torch.randn(row_count, rules.num_attributes, device=device)
    targets = rules.decode(torch.randn_like(logits)).float()
    dense_loss, module = build_dense_lcp(rules, device), fastloss.LCPLoss(rules)
    losses: dict[str, Loss] = {"fastloss": lambda z: module(z, targets), "PyTorch": lambda z: dense_loss(z, targets)}
    return LossCase(logits, losses, losses["PyTorch"])


def make_ordinal_case(name: str, row_count: int, num_classes: int, device: torch.device) -> LossCase:
    """The target matrices of the eager baselines are precomputed, so their timings exclude that cost.

    The peer is coral-pytorch or, for OR-CNN, which it lacks, `F.cross_entropy` over each pair of logits.
    """
    torch.manual_seed(0)
    logits = 2 * torch.randn(row_count, num_classes - 1, *[2] * (name == "OR-CNN"), device=device)
    labels = torch.randint(num_classes, (row_count,), device=device)
    tasks, conditional = torch.arange(num_classes - 1, device=device), name == "CORN"
    levels, task_mask = (labels[:, None] > tasks).float(), (labels[:, None] >= tasks).float() if conditional else None
    denominator = row_count if task_mask is None else task_mask.sum().item()

    def compute_bce_loss(z: Tensor) -> Tensor:
        z = z[..., 1] - z[..., 0] if name == "OR-CNN" else z
        return F.binary_cross_entropy_with_logits(z, levels, task_mask, reduction="sum") / denominator

    loss_function = fastloss.corn_loss if conditional else fastloss.ordinal_loss
    losses: dict[str, Loss] = {"fastloss": lambda z: loss_function(z, labels), "PyTorch": compute_bce_loss}
    if name == "OR-CNN":
        classes = levels.long()
        losses["peer"] = lambda z: F.cross_entropy(z.transpose(1, 2), classes, reduction="sum") / row_count
    elif importlib.util.find_spec("coral_pytorch"):
        from coral_pytorch.losses import coral_loss, corn_loss

        losses["peer"] = lambda z: corn_loss(z, labels, num_classes) if conditional else coral_loss(z, levels)
    return LossCase(logits, losses, lambda z: compute_ordinal_reference(z, labels, conditional=conditional))


def add_synchronization(step: Step, device: torch.device) -> Step:
    """Make `step` wait for the device, because pytest-benchmark does not synchronize a GPU."""
    synchronize = torch.get_device_module(device).synchronize
    return lambda: (step(), synchronize())[0]
