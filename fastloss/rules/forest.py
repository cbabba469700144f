"""Exact decoding in O(K) per row, for rules that describe trees of labels.

A node is one attribute, or several that require each other. It requires its parent, and belongs to one sibling group.
A sibling group may be exclusive (at most one member is true) and required (at least one is true if the parent is). A
bottom-up pass computes the best score of each subtree, and a top-down pass selects the nodes.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastloss.constants import constant
from fastloss.rules.constraints import Constraint
from fastloss.rules.kinds import AtMost, AtMostOne, Excludes

_VIRTUAL_ROOT = -1  # the parent of all roots; always true
SiblingGroup = frozenset[int]


def label_components(edges: Sequence[tuple[int, int]] | np.ndarray, num_vertices: int, connection: str) -> np.ndarray:
    """Return the ID of each vertex's connected component. `connection` is "weak" or "strong"."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    tails, heads = np.array(edges, dtype=np.int32).reshape(-1, 2).T
    graph = csr_array((np.ones(len(edges)), (tails, heads)), shape=(num_vertices, num_vertices))
    return connected_components(graph, connection=connection)[1]


class ForestStructure:
    """The trees that `constraints` describe. `non_tree_columns` has one column of each constraint that fits no tree."""

    def __init__(self, constraints: Sequence[Constraint], num_attributes: int) -> None:
        self.parent_by_node: dict[int, int] = {}
        self.group_by_node: dict[int, SiblingGroup] = {}
        self.exclusive_groups: set[SiblingGroup] = set()
        self.required_groups: set[SiblingGroup] = set()
        self.non_tree_columns: list[int] = []
        edges, group_constraints = [], []
        for constraint in constraints:
            kind, conditions, members, _ = constraint
            if kind in (Excludes, AtMost) or len(conditions) > 1 or constraint.has_negation:
                self.non_tree_columns.append(members[0] >> 1)
            elif constraint.is_edge:
                edges.append((conditions[0] >> 1, members[0] >> 1))
            else:
                group_constraints.append(constraint)
        self.node_by_column: list[int] = label_components(edges, num_attributes, "strong").tolist()
        for child_column, parent_column in edges:
            child, parent = self.node_by_column[child_column], self.node_by_column[parent_column]
            if child != parent and self.parent_by_node.setdefault(child, parent) != parent:
                self.non_tree_columns.append(child_column)
        for constraint in group_constraints:
            if not self._add_sibling_group(constraint):
                self.non_tree_columns.append(constraint.members[0] >> 1)

    def get_parent(self, node: int) -> int:
        return self.parent_by_node.get(node, _VIRTUAL_ROOT)

    def _add_sibling_group(self, constraint: Constraint) -> bool:
        """Record the members of `constraint` as a sibling group. Return False if they do not form one."""
        group = frozenset(self.node_by_column[member >> 1] for member in constraint.members)
        parents = {self.get_parent(node) for node in group}
        if len(group) < len(constraint.members) or len(parents) > 1:
            return False
        required_by = self.node_by_column[constraint.conditions[0] >> 1] if constraint.conditions else _VIRTUAL_ROOT
        if constraint.is_dependency and parents != {required_by}:
            return False
        (self.exclusive_groups if constraint.kind is AtMostOne else self.required_groups).add(group)
        return {self.group_by_node.setdefault(node, group) for node in group} == {group}


class _Level:
    """The nodes at one depth, which are contiguous in breadth-first order, and their sibling groups."""

    def __init__(self, structure: ForestStructure, nodes: list[int], index_by_node: dict[int, int]) -> None:
        self.node_slice = slice(index_by_node[nodes[0]], index_by_node[nodes[-1]] + 1)
        node_groups = [structure.group_by_node.get(node, frozenset([node])) for node in nodes]
        groups = {group: index for index, group in enumerate(dict.fromkeys(node_groups))}
        self.group_indices = constant(np.array([groups[group] for group in node_groups]))
        # The remaining arrays have one entry per group.
        self.parent_indices = constant(np.array([index_by_node[structure.get_parent(min(group))] for group in groups]))
        self.is_exclusive = constant(np.array([[group in structure.exclusive_groups] for group in groups]))
        self.is_required = constant(np.array([[group in structure.required_groups] for group in groups]))

    def select_nodes(self, scores: Tensor) -> Tensor:
        """Return which nodes are true if their parent is, and add their scores to the parents' rows of `scores`."""
        group_indices, parent_indices, is_exclusive, is_required = (
            array.on(scores.device)
            for array in (self.group_indices, self.parent_indices, self.is_exclusive, self.is_required)
        )
        node_scores = scores[self.node_slice]
        scatter_index = group_indices[:, None].expand_as(node_scores)
        group_max = node_scores.new_full((len(parent_indices), node_scores.shape[1]), -torch.inf)
        group_max.scatter_reduce_(0, scatter_index, node_scores, "amax")
        # Break ties in favor of the first node of each group.
        priority = torch.arange(len(node_scores), 0, -1, device=scores.device, dtype=scores.dtype)[:, None]
        tied_priority = (node_scores == group_max[group_indices]) * priority
        max_priority = torch.zeros_like(group_max).scatter_reduce_(0, scatter_index, tied_priority, "amax")
        is_argmax = max_priority[group_indices] == priority
        is_positive = node_scores > 0
        is_selected = is_argmax & (is_positive | is_required[group_indices])
        is_selected |= is_positive & ~is_exclusive[group_indices]
        scores.index_add_(0, parent_indices[group_indices], node_scores * is_selected)
        return is_selected


class ForestDecoder:
    """Decodes the attributes `columns`, which must make up whole trees of `structure`."""

    def __init__(self, structure: ForestStructure, columns: np.ndarray) -> None:
        nodes = [structure.node_by_column[column] for column in columns]
        children_by_node = defaultdict(list)
        for node in dict.fromkeys(nodes):
            children_by_node[structure.get_parent(node)].append(node)
        index_by_node, level_nodes = {_VIRTUAL_ROOT: 0}, [_VIRTUAL_ROOT]  # indices are in breadth-first order
        self.levels = []
        while level_nodes := [child for node in level_nodes for child in children_by_node[node]]:
            index_by_node |= {node: index for index, node in enumerate(level_nodes, len(index_by_node))}
            self.levels.append(_Level(structure, level_nodes, index_by_node))
        self.node_indices = constant(np.array([index_by_node[node] for node in nodes]))
        self.elements_per_row = len(index_by_node)

    def __call__(self, logits: Tensor) -> Tensor:
        device = logits.device
        node_indices = self.node_indices.on(device)
        scores = logits.new_zeros(self.elements_per_row, len(logits))  # [nodes, N]
        scores.index_add_(0, node_indices, logits.T.contiguous())
        is_true = torch.ones_like(scores, dtype=torch.bool)
        for level in reversed(self.levels):
            is_true[level.node_slice] = level.select_nodes(scores)
        for level in self.levels[1:]:
            is_true[level.node_slice] &= is_true[level.parent_indices.on(device)[level.group_indices.on(device)]]
        return is_true[node_indices].T
