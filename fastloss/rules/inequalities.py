"""Encode each constraint as one linear inequality over a row of 0s and 1s, for checking, enumerating and solving.

Excludes(a, G)     |G| a + sum G <= |G|
AtMost(k, G)       sum G <= k
Requires(C, G)     sum C - sum G <= |C| - 1
AtLeastOne(G, u)   as Requires, where C is the negation of u, or is empty
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.constants import constant
from fastloss.rules.constraints import Constraint
from fastloss.rules.kinds import AtMost, AtMostOne, Excludes

# ([(literal, coefficient), ...], bound), which means sum(coefficient * literal) <= bound.
Inequality = tuple[list[tuple[int, int]], int]


class LinearSystem(NamedTuple):
    """The inequalities matrix @ x <= bounds, where `matrix` is a scipy.sparse.csr_array."""

    matrix: Any
    bounds: np.ndarray

    def select_inequalities(self, indices: Sequence[int] | np.ndarray) -> "LinearSystem":
        indices = np.asarray(indices, dtype=np.int64)
        return LinearSystem(self.matrix[indices], self.bounds[indices])


def _attach_coefficient(literals: Iterable[int], coefficient: int) -> list[tuple[int, int]]:
    return [(literal, coefficient) for literal in literals]


def encode_constraint(constraint: Constraint) -> Inequality:
    """Return the inequality that holds in the rows that satisfy `constraint`."""
    kind, conditions, members, limit = constraint
    if constraint.is_dependency:
        return _attach_coefficient(members, -1) + _attach_coefficient(conditions, 1), len(conditions) - 1
    if kind is Excludes:
        return [*_attach_coefficient(members, 1), (conditions[0], len(members))], len(members)
    return _attach_coefficient(members, 1), limit


def encode_inactive_condition(constraint: Constraint) -> Inequality:
    """Return the inequality that holds in the rows where `constraint` is inactive.

    AtMost(k) is active if at least k members are true. The other kinds are active if all their conditions are true.
    """
    if constraint.kind in (AtMost, AtMostOne):
        return _attach_coefficient(constraint.members, 1), constraint.limit - 1
    return _attach_coefficient(constraint.conditions, 1), len(constraint.conditions) - 1


def derive_sibling_cuts(constraints: Sequence[Constraint]) -> Iterator[Inequality]:
    """Yield sum G <= p for each AtMostOne(G) whose members all require p.

    These inequalities are redundant, but tighten the linear relaxation so that a hierarchy needs no branching.
    """
    required_literals = defaultdict(set)
    for constraint in constraints:
        if constraint.is_dependency and len(constraint.conditions) == len(constraint.members) == 1:
            required_literals[constraint.conditions[0]].add(constraint.members[0])
    for kind, _, members, _ in constraints:
        if kind is AtMostOne:
            for parent in set.intersection(*(required_literals[member] for member in members)):
                yield [*_attach_coefficient(members, 1), (parent, -1)], 0


def build_system(inequalities: Iterable[Inequality], num_attributes: int) -> LinearSystem:
    """Convert inequalities over literals to a system over attributes, substituting 1 - a for each negation ~a."""
    from scipy.sparse import csr_array

    entries, bounds = [], []
    for row, (pairs, bound) in enumerate(inequalities):
        entries += [(row, literal >> 1, -coefficient if literal & 1 else coefficient) for literal, coefficient in pairs]
        bounds.append(bound - sum(coefficient for literal, coefficient in pairs if literal & 1))
    rows, columns, coefficients = np.array(entries, dtype=np.int32).reshape(-1, 3).T
    matrix = csr_array((coefficients.astype(np.float64), (rows, columns)), shape=(len(bounds), num_attributes))
    return LinearSystem(matrix, np.array(bounds, dtype=np.float64))


class InequalityChecker:
    """Evaluates a `LinearSystem` on any device, in time proportional to its number of nonzero entries."""

    def __init__(self, system: LinearSystem) -> None:
        self.columns = constant(system.matrix.indices.astype(np.int64))
        self.offsets = constant(system.matrix.indptr[:-1].astype(np.int64))
        self.coefficients = constant(system.matrix.data.astype(np.float32))  # sums stay below 2^24, so they are exact
        self.bounds = constant(system.bounds.astype(np.float32)[:, None])

    def find_violations(self, rows: Tensor) -> Tensor:
        """Map bool `rows` [N, K] to float32 [inequalities, N], which is 1 where a row violates one, and else 0.

        On the CPU, comparisons and reductions are several times faster in float32 than with a bool result.
        """
        columns, offsets, coefficients, bounds = (
            array.on(rows.device) for array in (self.columns, self.offsets, self.coefficients, self.bounds)
        )
        if not len(rows) or not len(columns):
            return (bounds < 0).float().expand(-1, len(rows))
        x = rows.T.to(torch.float32, memory_format=torch.contiguous_format)
        return F.embedding_bag(columns, x, offsets, mode="sum", per_sample_weights=coefficients).gt_(bounds)


def split_rows(rows: Tensor, elements_per_row: int) -> tuple[Tensor, ...]:
    """Split `rows` into chunks whose intermediate tensors fit in a CPU's cache, or in a small part of GPU memory."""
    return rows.split(max(16, (1 << (20 if rows.is_cpu else 25)) // elements_per_row))
