"""Discover the rules that hold in a label matrix.

A candidate rule may fail in at most a fraction `tolerance` of the rows that it applies to. It must also be
statistically significant against independent attributes, with a Bonferroni correction for the number of candidates of
its size. Candidates that the others imply are then dropped.

A "cover" is a group of attributes of which at least one is true in every row. It becomes an AtLeastOne rule.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from operator import or_
from typing import Any

import numpy as np

from fastloss.rules.constraints import Constraint
from fastloss.rules.inequalities import build_system, encode_constraint
from fastloss.rules.kinds import AtLeastOne, AtMostOne, Excludes, Requires, Rule
from fastloss.rules.solver import is_implied

MAX_ATTRIBUTES = 1000
MAX_OVERLAP = 0.1  # the mean number of true members per row that a cover may have beyond the first
MAX_SEARCH_STEPS = 5000  # in the search for a cover that contains one attribute
# The total number of members that all cover searches may try, starting from likely and from unlikely cover members.
LIKELY_SEARCH_BUDGET, UNLIKELY_SEARCH_BUDGET = 5_000_000, 50_000
_CHUNK_SIZE = 16384  # rows per matmul; small enough that float32 counts are exact


def _make_constraint(kind: type[Rule], condition: int | None, members: Iterable[int]) -> Constraint:
    """Build a constraint without negations from column indices."""
    conditions = () if condition is None else (2 * int(condition),)
    return Constraint(kind, conditions, tuple(2 * int(column) for column in sorted(members)))


def convert_to_rule(constraint: Constraint, support: int) -> Rule:
    """Convert a discovered constraint, which has no negations, to a rule over column indices."""
    kind: Any = constraint.kind
    conditions = (literal >> 1 for literal in constraint.conditions)
    return kind(*conditions, [literal >> 1 for literal in constraint.members], support=support)


def _compose_relations(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply two boolean matrices: [a, c] is true if left[a, b] and right[b, c] for some b."""
    return left.astype(np.float32) @ right.astype(np.float32) > 0


class _LabelStatistics:
    """Co-occurrence counts of a boolean label matrix [N, K], and the hypothesis tests that use them.

    Attributes:
        bitsets: for each attribute, an integer whose bit i is set if the attribute is true in `rows[i]`.
        pair_counts: [K, K]; the number of rows in which both attributes are true. `counts` is its diagonal.
        is_disjoint: [K, K]; whether the attributes are never both true, within the tolerance.
        excludes: [K, K]; whether they are disjoint, and that is significant.
        implies: [K, K]; whether the first attribute implies the second, and that is significant.
    """

    def __init__(self, labels: np.ndarray, tolerance: float, significance: float) -> None:
        self.row_count, self.num_attributes = labels.shape
        self.tolerance, self.significance = tolerance, significance
        self.search_budgets = {True: LIKELY_SEARCH_BUDGET, False: UNLIKELY_SEARCH_BUDGET}
        packed = np.ascontiguousarray(np.packbits(labels, axis=1))
        row_keys = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, pattern_ids, pattern_counts = np.unique(row_keys, return_inverse=True, return_counts=True)
        # Frequent patterns come first, so that mislabeled rows come last.
        self.rows = labels[np.argsort(-pattern_counts[pattern_ids], kind="stable")]
        self.bitsets = [int.from_bytes(np.packbits(column, bitorder="little"), "little") for column in self.rows.T]
        starts = range(0, self.row_count, _CHUNK_SIZE)
        chunks = (self.rows[start : start + _CHUNK_SIZE].astype(np.float32) for start in starts)
        self.pair_counts = reduce(np.add, ((chunk.T @ chunk).astype(np.int64) for chunk in chunks))
        self.counts = self.pair_counts.diagonal()
        self.columns_by_frequency = np.argsort(-self.counts, kind="stable").tolist()

        count_a, count_b = np.broadcast_arrays(self.counts[:, None], self.counts)
        off_diagonal = ~np.eye(self.num_attributes, dtype=bool)
        mask = self.is_disjoint = off_diagonal & (self.pair_counts <= tolerance * np.minimum(count_a, count_b))
        self.excludes = mask.copy()
        self.excludes[mask] = self.is_significant(self.pair_counts[mask], count_a[mask], count_b[mask], rule_size=2)
        count_a_not_b = count_a - self.pair_counts
        mask = off_diagonal & (count_a_not_b <= tolerance * count_a)
        self.implies = mask.copy()
        count_not_b = self.row_count - count_b[mask]
        self.implies[mask] = self.is_significant(count_a_not_b[mask], count_a[mask], count_not_b, rule_size=2)

    def compute_max_p_value(self, rule_size: int) -> float:
        """Return `significance` with a Bonferroni correction for the number of rules over `rule_size` attributes."""
        return self.significance / min(rule_size * max(math.comb(self.num_attributes, rule_size), 1), 10**200)

    def is_significant(
        self, overlap: np.ndarray | int, count_a: np.ndarray | int, count_b: np.ndarray | int, rule_size: int
    ) -> np.ndarray:
        """Test whether `overlap` is significantly smaller than for independent sets of `count_a` and `count_b` rows."""
        from scipy.stats import hypergeom

        # An upper bound on the hypergeometric CDF, which is much slower to compute.
        p_value_bound = (overlap + 1) * np.exp(hypergeom.logpmf(overlap, self.row_count, count_a, count_b))
        return (overlap < count_a / self.row_count * count_b) & (p_value_bound < self.compute_max_p_value(rule_size))

    def compute_union(self, members: Iterable[int]) -> int:
        """Return the bitset of the rows in which any of `members` is true."""
        return reduce(or_, (self.bitsets[member] for member in members), 0)

    def count_uncovered(self, attribute: int, members: Iterable[int]) -> int:
        """Count the rows in which `attribute` is true and none of `members` is."""
        return (self.bitsets[attribute] & ~self.compute_union(members)).bit_count()

    def is_requirement(self, attribute: int, members: list[int]) -> bool:
        """Test whether Requires(attribute, members) holds and is significant."""
        uncovered_count = self.count_uncovered(attribute, members)
        if not members or uncovered_count > self.tolerance * self.counts[attribute]:
            return False
        no_member_count = self.row_count - self.compute_union(members).bit_count()
        return bool(self.is_significant(uncovered_count, self.counts[attribute], no_member_count, len(members) + 1))

    def is_mutually_exclusive(self, members: list[int]) -> bool:
        member_count = len(members)
        pair_count = member_count * (member_count - 1)
        return member_count > 1 and self.is_disjoint[np.ix_(members, members)].sum() == pair_count

    @cached_property
    def is_likely_cover_member(self) -> np.ndarray:
        """bool [K]: whether the pair counts suggest that an attribute is in a cover. Every cover has such a member."""
        frequencies = self.counts / self.row_count
        is_likely = np.zeros(self.num_attributes, dtype=bool)
        if self.compute_union(range(self.num_attributes)).bit_count() < (1 - self.tolerance) * self.row_count:
            return is_likely

        # The sum of a cover's members is nearly constant. If all members are rare, that sum therefore lies mostly in
        # the span of the correlation matrix's eigenvectors with small eigenvalues, and some member projects onto it.
        nonconstant = np.flatnonzero((frequencies > 0) & (frequencies < 1))
        p = frequencies[nonconstant]
        stds = np.sqrt(p * (1 - p))
        covariances = self.pair_counts[np.ix_(nonconstant, nonconstant)] / self.row_count - np.outer(p, p)
        eigenvalues, eigenvectors = np.linalg.eigh(covariances / np.outer(stds, stds))
        is_likely[nonconstant] = np.square(eigenvectors[:, eigenvalues < 0.4]).sum(1) > p / 8

        # A frequent member needs other members that cover the remaining rows and rarely overlap it. The overlap is
        # smallest if those are the attributes with the lowest fraction of their rows in common with it.
        for attribute in np.flatnonzero(frequencies > 0.2):
            order = np.argsort(self.pair_counts[attribute] / np.maximum(self.counts, 1))
            remaining_count = (1 - self.tolerance) * self.row_count - self.counts[attribute]
            overlaps = self.pair_counts[attribute, order]
            cumulative_covered = np.r_[0, (self.counts[order] - overlaps).cumsum()]
            min_overlap = np.interp(remaining_count, cumulative_covered, np.r_[0, overlaps.cumsum()])
            is_likely[attribute] = min_overlap <= MAX_OVERLAP * self.row_count
        return is_likely

    def find_cover(self, seed_attribute: int) -> list[int]:
        """Return a significant cover that contains `seed_attribute`, or [] if the search finds none.

        A depth-first branch-and-bound search minimizes (uncovered rows, overlap, member count) lexicographically.
        """
        from scipy.stats import binom

        best_cover: list[int] = []
        best_cost = (self.row_count, 0, 0)
        all_rows = (1 << self.row_count) - 1
        # Each entry is ((overlap, member count), members, bitset of the uncovered rows).
        stack = [((0, 1), [seed_attribute], all_rows & ~self.bitsets[seed_attribute])]
        is_likely = bool(self.is_likely_cover_member[seed_attribute])
        for _ in range(MAX_SEARCH_STEPS):
            if not stack or self.search_budgets[is_likely] <= 0:
                break
            cost, members, uncovered = stack.pop()
            if (0, *cost) >= best_cost:
                continue
            if (uncovered_count := uncovered.bit_count()) <= self.tolerance * self.row_count:
                best_cost, best_cover = min((best_cost, best_cover), ((uncovered_count, *cost), members))
                continue
            first_uncovered_row = (uncovered & -uncovered).bit_length() - 1
            candidates = np.flatnonzero(self.rows[first_uncovered_row]).tolist()
            self.search_budgets[is_likely] -= 1 + len(candidates)
            overlaps = {j: int(self.counts[j]) - (self.bitsets[j] & uncovered).bit_count() for j in candidates}
            for j in sorted(candidates, key=lambda j: (-overlaps[j], self.counts[j], -j)):
                if (overlap := cost[0] + overlaps[j]) <= MAX_OVERLAP * self.row_count:
                    stack.append(((overlap, cost[1] + 1), [*members, j], uncovered & ~self.bitsets[j]))
        if not best_cover:
            return []
        covered = self.compute_union(best_cover)
        for j in self.columns_by_frequency:  # add members that are so rare that the tolerance hides their absence
            if self.bitsets[j] and not self.bitsets[j] & covered:
                best_cover, covered = [*best_cover, j], covered | self.bitsets[j]
        uncovered_probability = np.prod(1 - self.counts[best_cover] / self.row_count)  # if they were independent
        p_value = binom.cdf(self.row_count - covered.bit_count(), self.row_count, uncovered_probability)
        return best_cover if p_value < self.compute_max_p_value(len(best_cover)) else []


def _group_exclusions(excluded_pairs: np.ndarray, statistics: _LabelStatistics) -> Iterator[Constraint]:
    """Split `excluded_pairs` [K, K] greedily into cliques: AtMostOne for three or more members, else Excludes."""
    remaining_pairs = excluded_pairs.copy()
    for attribute in statistics.columns_by_frequency:
        while remaining_pairs[attribute].any():
            clique, is_adjacent = [attribute], excluded_pairs[attribute].copy()
            while (candidates := np.flatnonzero(is_adjacent & remaining_pairs[clique].all(0))).size:
                member = candidates[excluded_pairs[np.ix_(candidates, candidates)].sum(1).argmax()]
                clique.append(member)
                is_adjacent &= excluded_pairs[member]
            remaining_pairs[np.ix_(clique, clique)] = False
            if len(clique) > 2:
                yield _make_constraint(AtMostOne, None, clique)
            else:
                yield _make_constraint(Excludes, attribute, clique[1:])


def _generate_candidates(statistics: _LabelStatistics) -> Iterator[Constraint]:
    """Yield the constraints that hold, in descending order of priority when redundant ones are dropped."""
    implies, excludes, columns = statistics.implies, statistics.excludes, np.arange(statistics.num_attributes)
    # If two attributes imply each other, the one with the larger column index is the descendant.
    is_descendant = implies & (~implies.T | (columns[:, None] > columns))
    is_child = is_descendant & ~_compose_relations(is_descendant, is_descendant)
    is_inherited = _compose_relations(is_descendant, excludes) | _compose_relations(excludes, is_descendant.T)
    excluded_pairs = excludes & ~is_inherited

    covers: list[list[int]] = []
    for attribute in statistics.columns_by_frequency:
        is_root = statistics.counts[attribute] and not is_descendant[attribute].any()
        if is_root and not any(attribute in cover for cover in covers) and (cover := statistics.find_cover(attribute)):
            covers.append(cover)
    child_lists = [np.flatnonzero(is_child[:, parent]).tolist() for parent in range(statistics.num_attributes)]
    required_children = [
        (parent, children) for parent, children in enumerate(child_lists) if statistics.is_requirement(parent, children)
    ]

    yield from (_make_constraint(Requires, child, [parent]) for child, parent in np.argwhere(is_child).tolist())
    for parent, members in [*((None, cover) for cover in covers), *required_children]:
        yield _make_constraint(AtLeastOne if parent is None else Requires, parent, members)
        if statistics.is_mutually_exclusive(members):
            yield _make_constraint(AtMostOne, None, members)
            excluded_pairs[np.ix_(members, members)] = False
    yield from _group_exclusions(excluded_pairs, statistics)
    for cover in covers:  # an attribute outside a cover may require a proper subset of it
        for attribute in sorted(set(range(statistics.num_attributes)) - set(cover)):
            co_occurring = (member for member in cover if statistics.pair_counts[attribute, member])
            subset = sorted(co_occurring, key=lambda member: statistics.counts[member])
            for member in list(subset):
                count_without_member = statistics.count_uncovered(attribute, set(subset) - {member})
                if count_without_member == statistics.count_uncovered(attribute, subset):
                    subset.remove(member)
            if 1 < len(subset) < len(cover) and statistics.is_requirement(attribute, subset):
                yield _make_constraint(Requires, attribute, subset)


def discover_constraints(labels: np.ndarray, tolerance: float, significance: float) -> list[Constraint]:
    if not 0 <= tolerance < 0.5 or not 0 < significance < 1:
        raise ValueError(f"expected 0 <= tolerance < 0.5 and 0 < significance < 1, got {tolerance} and {significance}")
    if not len(labels) or labels.shape[1] > MAX_ATTRIBUTES:
        raise ValueError(f"labels must have rows, and at most {MAX_ATTRIBUTES:,} columns, got {list(labels.shape)}")
    candidates = list(dict.fromkeys(_generate_candidates(_LabelStatistics(labels, tolerance, significance))))
    system = build_system(map(encode_constraint, candidates), labels.shape[1])
    kept_indices = list(range(len(candidates)))
    for index in reversed(range(len(candidates))):
        other_indices = [other for other in kept_indices if other != index]
        if is_implied(system, index, other_indices):
            kept_indices = other_indices

    merged: dict[object, Constraint] = {}  # Excludes constraints with the same condition become one
    for constraint in (candidates[index] for index in kept_indices):
        key = constraint.conditions if constraint.kind is Excludes else constraint
        previous_members = merged[key].members if key in merged else ()
        merged[key] = constraint._replace(members=tuple(sorted(previous_members + constraint.members)))
    kind_order = (AtLeastOne, AtMostOne, Excludes, Requires)
    return sorted(merged.values(), key=lambda constraint: (kind_order.index(constraint.kind), constraint.literals))
