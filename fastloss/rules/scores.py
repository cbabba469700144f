"""Find the rules that each row violates, and compute metrics from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.constants import constant
from fastloss.rules.constraints import Constraint
from fastloss.rules.inequalities import (
    InequalityChecker,
    LinearSystem,
    build_system,
    encode_inactive_condition,
    split_rows,
)
from fastloss.rules.kinds import AtLeastOne

VALID, INCOMPLETE, IMPOSSIBLE = 0, 1, 2
_STATUS_BY_PRIORITY = constant(np.array([VALID, IMPOSSIBLE, INCOMPLETE]))  # a row takes its highest priority


@dataclass(frozen=True)
class Metrics:
    """The result of `Rules.metrics`. Fractions exclude missing labels, and are NaN if all labels are missing.

    Attributes:
        accuracy: the fraction of labels that are predicted correctly.
        positive_accuracy: the accuracy on true labels.
        negative_accuracy: the accuracy on false labels.
        consistent_accuracy: the accuracy if every attribute of a row that violates a rule counts as incorrect.
        exact: the fraction of rows with no incorrect attribute.
        incomplete: the fraction of rows in which an AtLeastOne or ExactlyOne has no true member.
        impossible: the fraction of rows that violate only other rules.
        violations: for each rule, the number of rows that violate it.
        p_ex: the fraction of the rows where an exclusion applies that violate it, averaged over exclusions.
        p_d: the fraction of the rows where a dependency applies that satisfy it, averaged over dependencies.
    """

    accuracy: float
    positive_accuracy: float
    negative_accuracy: float
    consistent_accuracy: float
    exact: float
    incomplete: float
    impossible: float
    violations: tuple[int, ...]
    p_ex: float
    p_d: float

    @property
    def penalty(self) -> float:
        """The LCP paper's penalty, (1 - P_d + 24 P_ex)^2."""
        return (1 - self.p_d + 24 * self.p_ex) ** 2


def _compute_fraction(numerator: Tensor, denominator: Tensor | int) -> float:
    return int(numerator) / count if (count := int(denominator)) else math.nan


class RuleEvaluator:
    """Evaluates constraints on boolean rows [N, K].

    `rule_indices` is sorted, and gives the rule that each constraint came from. A rule has one or two constraints, and
    a row violates at most one of them.
    """

    def __init__(self, constraints: Sequence[Constraint], system: LinearSystem, rule_indices: Sequence[int]) -> None:
        self.rule_indices = np.array(rule_indices, dtype=np.int64)
        unique_indices = np.unique(self.rule_indices)
        first_constraints = self.rule_indices.searchsorted(unique_indices)
        last_constraints = self.rule_indices.searchsorted(unique_indices + 1) - 1
        self.constraint_ranges = constant(np.stack([first_constraints, last_constraints]))
        num_attributes = system.matrix.shape[1]
        self.elements_per_row = len(constraints) + num_attributes
        self.violation_checker = InequalityChecker(system)
        # A row violates one of these inequalities where the constraint is active.
        inactive_system = build_system(map(encode_inactive_condition, constraints), num_attributes)
        self.activity_checker = InequalityChecker(inactive_system)
        priorities = [2 if constraint.kind is AtLeastOne else 1 for constraint in constraints]
        self.status_priorities = constant(np.array(priorities, np.float32).reshape(-1, 1))
        self.is_dependency = np.array([constraint.is_dependency for constraint in constraints], bool)

    def _check_chunks(self, checker: InequalityChecker, rows: Tensor) -> Iterator[Tensor]:
        """Yield the violations of each chunk of `rows`, as 0 and 1 in float32 [constraints, chunk size]."""
        return map(checker.find_violations, split_rows(rows, self.elements_per_row))

    def find_violations(self, rows: Tensor) -> Tensor:
        """Return bool [N, rules], which is true where a row violates a rule."""
        first_constraints, last_constraints = self.constraint_ranges.on(rows.device)
        chunks = (violated.bool() for violated in self._check_chunks(self.violation_checker, rows))
        return torch.cat([(F.embedding(first_constraints, c) | F.embedding(last_constraints, c)).T for c in chunks])

    def classify_rows(self, rows: Tensor) -> Tensor:
        """Return VALID, INCOMPLETE or IMPOSSIBLE for each row."""
        if not len(self.rule_indices):
            return rows.new_full((len(rows),), VALID, dtype=torch.int64)
        priorities = self.status_priorities.on(rows.device)
        chunks = self._check_chunks(self.violation_checker, rows)
        max_priorities = torch.cat([(violated * priorities).amax(0) for violated in chunks])
        return _STATUS_BY_PRIORITY.on(rows.device)[max_priorities.long()]

    def count_rows(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """For each constraint, count the rows in which it is active, and the rows that violate it."""
        # A chunk has at most 2^24 rows, so its sum is exact.
        active_counts, violation_counts = (
            torch.stack([chunk.sum(1) for chunk in self._check_chunks(checker, rows)]).long().sum(0).cpu().numpy()
            for checker in (self.activity_checker, self.violation_checker)
        )
        return active_counts, violation_counts

    def compute_metrics(self, predictions: Tensor, is_true: Tensor, is_false: Tensor) -> Metrics:
        """Score `predictions` against the target masks `is_true` and `is_false`. A missing target is in neither."""
        status = self.classify_rows(predictions)
        active_counts, violation_counts = self.count_rows(predictions)
        is_true_positive, is_true_negative = predictions & is_true, ~predictions & is_false
        label_counts = (is_true | is_false).sum(1, dtype=torch.int32)
        correct_counts = (is_true_positive | is_true_negative).sum(1, dtype=torch.int32)

        def compute_violation_rate(constraint_mask: np.ndarray) -> float:
            mask = constraint_mask & (active_counts > 0)
            return float((violation_counts[mask] / active_counts[mask]).mean()) if mask.any() else 0.0

        has_labels, label_count = label_counts > 0, label_counts.sum()
        return Metrics(
            accuracy=_compute_fraction(correct_counts.sum(), label_count),
            positive_accuracy=_compute_fraction(is_true_positive.count_nonzero(), is_true.count_nonzero()),
            negative_accuracy=_compute_fraction(is_true_negative.count_nonzero(), is_false.count_nonzero()),
            consistent_accuracy=_compute_fraction((correct_counts * (status == VALID)).sum(), label_count),
            exact=_compute_fraction(((correct_counts == label_counts) & has_labels).sum(), has_labels.sum()),
            incomplete=_compute_fraction((status == INCOMPLETE).sum(), len(status)),
            impossible=_compute_fraction((status == IMPOSSIBLE).sum(), len(status)),
            violations=tuple(np.bincount(self.rule_indices, violation_counts).astype(int).tolist()),
            p_ex=compute_violation_rate(~self.is_dependency),
            p_d=1 - compute_violation_rate(self.is_dependency),
        )
