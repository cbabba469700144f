"""Index tables for the LCP loss, laid out so that the cost per row is about linear in the size of the rules.

Each row has a state vector. It starts with the truth value of each literal: t for an attribute and 1 - t for its
negation, or 0 for both if the target t is missing. Then comes a constant 1. Last, for each set of literals, comes the
sum of their truth values minus the set's slack. The rules add two kinds of term to the loss:

    link (source, target)          adds state[source] * truth(target) * -log p(target). An excluded pair {a, b} is the
                                   links (a, ~b) and (b, ~a), and Requires(a, [b]) is the link (a, b). An AtMostOne is
                                   a link from its set to each member's negation, with `excludes_self` to omit that
                                   member from the set's sum. AtMost(k) is the same with a slack of k - 1.
    clause (conditions, members)   adds -log(1 - prod_j (1 - p_j)) over the members j, times the truth values of "all
                                   conditions are true" and of "any member is true".
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from fastloss.constants import Constant, constant
from fastloss.rules.constraints import Constraint
from fastloss.rules.kinds import AtMost, AtMostOne, Excludes

Literals = frozenset[int]


class _LiteralSet(NamedTuple):
    members: Literals
    slack: int = 0


class _Link(NamedTuple):
    source: int  # an index into the state vector
    target: int  # a literal
    excludes_self: bool = False
    is_dependency: bool = False


def _split_union(groups: Sequence[Literals]) -> list[Literals]:
    """Split the union of `groups`, which all contain one literal, into subsets that overlap in no other literal."""
    largest, *smaller_groups = sorted(groups, key=len, reverse=True)
    subsets, seen = [largest], set[int]()
    for group in smaller_groups:
        new_members = group - largest - seen
        # Keep a group intact where possible, so that its other members can reuse its set.
        subsets.append(group if len(new_members) == len(group) - 1 else new_members)
        seen |= new_members
    return [subset for subset in subsets if subset]


def _build_exclusion_links(constraints: Sequence[Constraint], set_offset: int) -> tuple[list[_LiteralSet], list[_Link]]:
    """Return the sets, and links that count each excluded pair once in each direction.

    `set_offset` is the index of the first set in the state vector.
    """
    excluded_by_literal: dict[int, set[int]] = defaultdict(set)
    groups_by_literal: dict[int, list[Literals]] = defaultdict(list)
    set_indices: dict[_LiteralSet, int] = {}
    links = []

    def register_set(literal_set: _LiteralSet) -> int:
        """Return the set's index in the state vector, adding the set if it is new."""
        return set_offset + set_indices.setdefault(literal_set, len(set_indices))

    for kind, conditions, members, limit in constraints:
        if kind is AtMostOne:
            group = frozenset(members)
            for member in members:
                groups_by_literal[member].append(group)
        elif kind is Excludes:
            excluded_by_literal[conditions[0]].update(members)
            for member in members:
                excluded_by_literal[member].add(conditions[0])
        elif kind is AtMost and (literal_set := _LiteralSet(frozenset(members), limit - 1)) not in set_indices:
            source = register_set(literal_set)
            links += [_Link(source, member ^ 1, excludes_self=True) for member in members]

    source_cache: dict[tuple[Literals, ...], list[tuple[int, Literals]]] = {(): []}
    for literal in sorted(excluded_by_literal.keys() | groups_by_literal.keys()):
        groups = tuple(groups_by_literal[literal])
        if groups not in source_cache:
            source_cache[groups] = [(register_set(_LiteralSet(subset)), subset) for subset in _split_union(groups)]
        for source, subset in source_cache[groups]:
            links.append(_Link(source, literal ^ 1, excludes_self=literal in subset))
        for other in sorted(excluded_by_literal[literal]):
            if other == literal or not any(other in group for group in groups):  # else a set already counts the pair
                links.append(_Link(other, literal ^ 1))
    return list(set_indices), links


def _pack_records(records: Iterable[tuple[int, ...]], field_count: int) -> Constant:
    """Return an int64 array [field_count, records]."""
    return constant(np.array(list(records), dtype=np.int64).reshape(-1, field_count).T)


def _pack_segments(segments: Iterable[Iterable[int]]) -> Constant:
    """Flatten `segments` to an array [2, values] of segment indices and values."""
    return _pack_records(((index, value) for index, segment in enumerate(segments) for value in segment), 2)


class LossTables:
    """Index arrays for the PyTorch reference, and the same data packed into `native_table` for csrc/lcp.h."""

    def __init__(self, constraints: Sequence[Constraint], num_attributes: int) -> None:
        constant_one_index = 2 * num_attributes  # in the state vector
        sets, links = _build_exclusion_links(constraints, constant_one_index + 1)
        clauses = []
        for dependency in (constraint for constraint in constraints if constraint.is_dependency):
            if len(dependency.members) == 1 and len(dependency.conditions) <= 1:
                source = dependency.conditions[0] if dependency.conditions else constant_one_index
                links.append(_Link(source, dependency.members[0], is_dependency=True))
            else:
                clauses.append(dependency)

        self.num_sets, self.num_clauses = len(sets), len(clauses)
        self.set_members = _pack_segments(sorted(literal_set.members) for literal_set in sets)
        self.set_slacks = constant(np.array([literal_set.slack for literal_set in sets], dtype=np.int64))
        self.links = _pack_records(links, len(_Link._fields))
        self.clause_conditions = _pack_segments(clause.conditions for clause in clauses)
        self.clause_members = _pack_segments(clause.members for clause in clauses)

        links_by_column: list[list[int]] = [[] for _ in range(num_attributes)]
        clauses_by_column: list[list[int]] = [[] for _ in range(num_attributes)]
        for link in links:
            flags = 4 * link.excludes_self + 2 * link.is_dependency + (link.target & 1)
            links_by_column[link.target >> 1].append(8 * link.source + flags)
        for clause_index, member in self.clause_members.array.T.tolist():
            clauses_by_column[member >> 1].append(2 * clause_index + (member & 1))
        segments: list[Sequence[int]] = [
            *((literal_set.slack, *sorted(literal_set.members)) for literal_set in sets),
            *((len(clause.conditions), *clause.conditions, *clause.members) for clause in clauses),
            *links_by_column,
            *clauses_by_column,
        ]
        offsets = np.cumsum([len(segments) + 1, *map(len, segments)])  # segment i is table[table[i] : table[i + 1]]
        self.native_table = constant(np.array([*offsets, *chain.from_iterable(segments)], dtype=np.int32))
