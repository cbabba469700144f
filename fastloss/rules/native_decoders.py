"""Builds the tables of the CPU decoders in csrc/decoding.h and csrc/closure.h, and calls those decoders."""

import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastloss.native.calls import DTYPE_CODES
from fastloss.native.row_library import LOADER
from fastloss.rules.constraints import Constraint
from fastloss.rules.forest import ForestDecoder, label_components

_MAX_TABLE_COUNT = 6
_REJECT, _ACCEPT = 0, 1  # the terminal nodes of a decision diagram
_pack_header = struct.Struct("9q").pack  # the fields of `DecodeArgs` before `columns`


class NativeDecoder:
    """The arguments that decode the attributes `columns` with the solver `name`, whose constructor takes `tables`."""

    def __init__(self, name: str, columns: np.ndarray, tables: Sequence[np.ndarray]) -> None:
        self.name = name
        self._arrays = [np.array(array, dtype=np.int32) for array in (columns, *tables)]
        packed_arrays = b"".join(struct.pack("2q", array.ctypes.data, array.size) for array in self._arrays)
        self.packed_arrays = packed_arrays + bytes(16 * (_MAX_TABLE_COUNT - len(tables)))


def run_native_decoders(decoders: Sequence[NativeDecoder], logits: Tensor) -> Tensor:
    """Return bool rows with the shape and device of `logits`. Columns that are in no decoder are uninitialized."""
    cpu_logits = logits.cpu()
    rows = cpu_logits.new_empty(logits.shape, dtype=torch.bool)
    logits_view = cpu_logits.data_ptr(), DTYPE_CODES[logits.dtype], *cpu_logits.stride(), 0
    header = _pack_header(*logits_view, rows.data_ptr(), *rows.shape, torch.get_num_threads())
    for decoder in decoders:
        getattr(LOADER.load(), f"fastloss_decode_{decoder.name}")(header + decoder.packed_arrays)
    return rows.to(logits.device)


def build_closure_decoder(edges: np.ndarray) -> NativeDecoder:
    """Decode by minimum cut. `edges` [E, 2] has pairs of a column and one that it requires, and may have cycles."""
    columns = np.unique(edges)
    edges = np.searchsorted(columns, edges[edges[:, 0].argsort(kind="stable")])
    edge_starts = np.searchsorted(edges[:, 0], np.arange(len(columns) + 1))
    # SciPy numbers strong components in reverse topological order, so required labels come first.
    label_order = label_components(edges, len(columns), "strong").argsort()
    return NativeDecoder("closure", columns, (edge_starts, edges[:, 1], label_order))


def build_compensation_decoder(constraints: Sequence[Constraint], num_attributes: int) -> NativeDecoder:
    """Apply label compensation for `constraints`, which are all AtLeastOne."""
    clauses = [[*members, *(literal ^ 1 for literal in conditions)] for _, conditions, members, _ in constraints]
    clause_starts = np.cumsum([0, *map(len, clauses)])
    member_counts = np.array([len(constraint.members) for constraint in constraints])
    literals = np.array([literal for clause in clauses for literal in clause])
    return NativeDecoder("compensation", np.arange(num_attributes), (clause_starts, member_counts, literals))


def build_forest_decoder(columns: np.ndarray, forest: ForestDecoder) -> NativeDecoder:
    """Decode the trees of `forest`, whose attributes are `columns`."""
    levels = forest.levels
    group_offsets = np.cumsum([0, *(len(level.parent_indices.array) for level in levels)])
    node_groups = np.concatenate([level.group_indices.array + group_offsets[i] for i, level in enumerate(levels)])
    group_starts = np.cumsum([0, *np.bincount(node_groups)])
    members = node_groups.argsort(kind="stable") + 1  # node 0 is the virtual root, which is in no level
    group_tables = [
        np.concatenate([getattr(level, name).array for level in levels])
        for name in ("parent_indices", "is_exclusive", "is_required")
    ]
    return NativeDecoder("forest", columns, (forest.node_indices.array, group_starts, members, *group_tables))


def build_diagram_decoder(components: Sequence[tuple[np.ndarray, np.ndarray]]) -> NativeDecoder:
    """Decode by a decision diagram. A component is its columns, and its valid rows in lexicographic order.

    Prefixes that have the same valid suffixes share a node, so there are usually far fewer nodes than rows.
    """
    nodes, roots, column_offset = [np.zeros((2, 3), dtype=np.int64)], [], 0  # each node is (column, low, high)
    node_count = _ACCEPT + 1
    for columns, valid_rows in components:
        # `prefixes` has one valid row for each distinct prefix, and `prefix_nodes` the node of that prefix's suffixes.
        prefixes, prefix_nodes = valid_rows, np.full(len(valid_rows), _ACCEPT)
        for column in reversed(range(len(columns))):
            is_first = np.append(True, (prefixes[1:, :column] != prefixes[:-1, :column]).any(1))
            children = np.full((is_first.sum(), 2), _REJECT)
            children[is_first.cumsum() - 1, prefixes[:, column].astype(np.int64)] = prefix_nodes
            prefixes, prefix_nodes = prefixes[is_first], children[:, 0].copy()
            needs_node = children[:, 1] != _REJECT
            keys, node_indices = np.unique(children[needs_node] @ [node_count, 1], return_inverse=True)
            nodes.append(np.stack([np.full_like(keys, column_offset + column), *np.divmod(keys, node_count)], 1))
            prefix_nodes[needs_node] = node_count + node_indices
            node_count += len(keys)
        roots.append(prefix_nodes[0])
        column_offset += len(columns)
    all_columns = np.concatenate([columns for columns, _ in components])
    return NativeDecoder("diagram", all_columns, (np.array(roots), *np.concatenate(nodes).T))
