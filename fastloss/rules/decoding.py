"""Find the most probable valid row for each row of logits.

Each connected component of the rule graph is decoded independently. Label trees use dynamic programming. Any other
component is scored against a table of its valid rows. If that table is too large, the component is solved row by row
on the CPU: by a minimum cut if its labels only require each other, and otherwise by integer programming.

Eager calls on the CPU run native code for the trees and tables, and use the minimum cut at any size.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.constants import Constant, constant
from fastloss.native.row_library import is_available
from fastloss.rules.constraints import Constraint
from fastloss.rules.forest import ForestDecoder, ForestStructure, label_components
from fastloss.rules.inequalities import LinearSystem, build_system, derive_sibling_cuts, encode_constraint, split_rows
from fastloss.rules.inputs import is_eager_cpu
from fastloss.rules.native_decoders import (
    NativeDecoder,
    build_closure_decoder,
    build_diagram_decoder,
    build_forest_decoder,
    run_native_decoders,
)
from fastloss.rules.solver import find_best_row

MAX_TABLE_SIZE = 1 << 22  # elements in one component's table of valid rows
_SCORE_SCALE = 2.0**-64  # keeps sums of float64 logits from overflowing


def enumerate_valid_rows(system: LinearSystem) -> np.ndarray | None:
    """Return every valid row, or None if they exceed MAX_TABLE_SIZE.

    Extends all prefixes by one column at a time, and prunes those that no later columns can make valid.
    """
    csc_matrix = system.matrix.tocsc()
    num_columns = csc_matrix.shape[1]
    # The largest sum that each inequality allows a prefix, if the remaining columns take their most favorable values.
    prefix_bounds = system.bounds - system.matrix.minimum(0).sum(1)
    rows = np.zeros((1, num_columns), dtype=bool)
    for column in range(num_columns):
        entries = slice(csc_matrix.indptr[column], csc_matrix.indptr[column + 1])
        affected = csc_matrix.indices[entries]  # the inequalities that contain this column
        prefix_bounds[affected] += np.minimum(csc_matrix.data[entries], 0)
        rows = rows.repeat(2, axis=0)
        rows[1::2, column] = True
        submatrix = system.matrix[affected]
        used_columns = np.unique(submatrix.indices)
        rows = rows[(submatrix[:, used_columns] @ rows[:, used_columns].T <= prefix_bounds[affected, None]).all(0)]
        if rows.size > MAX_TABLE_SIZE:
            return None
    return rows


class _TableDecoder:
    """Scores every valid row. Selects the best block of rows first, because `amax` is much faster than `argmax`."""

    def __init__(self, valid_rows: np.ndarray) -> None:
        self.block_size = int(len(valid_rows) ** 0.5)
        padded_rows = np.pad(valid_rows, ((0, -len(valid_rows) % self.block_size), (0, 0)), mode="edge")
        self.valid_rows = constant(padded_rows)
        self.score_matrix = constant(padded_rows.T.astype(np.float64))
        self.elements_per_row = len(padded_rows)

    def __call__(self, logits: Tensor) -> Tensor:
        scores = (logits @ self.score_matrix.on(logits.device)).unflatten(1, (-1, self.block_size))
        block_index = scores.amax(2).argmax(1)
        offset = scores[torch.arange(len(logits), device=logits.device), block_index].argmax(1)
        return F.embedding(block_index * self.block_size + offset, self.valid_rows.on(logits.device))


class _MilpDecoder:
    """Solves one integer program for each row."""

    def __init__(self, system: LinearSystem) -> None:
        self.system, self.elements_per_row = system, system.matrix.shape[1]

    def __call__(self, logits: Tensor, time_limit: float) -> Tensor:
        rows = [find_best_row(self.system, row_logits, time_limit) for row_logits in logits.cpu().numpy()]
        return torch.from_numpy(np.stack(rows)).to(logits.device)


type _TensorDecoder = ForestDecoder | _TableDecoder | _MilpDecoder


def _clamp_infinite_logits(logits: Tensor) -> Tensor:
    """Convert to float64, and replace each infinity with a finite value that dominates the row's finite logits."""
    logits = logits.double() * _SCORE_SCALE
    bound = 2 * logits.nan_to_num(posinf=0, neginf=0).abs().sum(1, keepdim=True) + _SCORE_SCALE
    return logits.clamp(-bound, bound)


def _build_component_system(
    constraints: Sequence[Constraint], columns: np.ndarray, num_attributes: int
) -> LinearSystem:
    inequalities = [*map(encode_constraint, constraints), *derive_sibling_cuts(constraints)]
    matrix, bounds = build_system(inequalities, num_attributes)
    return LinearSystem(matrix[:, columns], bounds)


class _DecodingPlan:
    """Assigns each component to a decoder.

    If `prefer_native` is false, it uses native code only where the alternative is integer programming, so that other
    rules decode on the logits' device, and can be traced. `tensor_decoders` holds (columns, decoder) pairs.
    """

    def __init__(self, constraints: Sequence[Constraint], num_attributes: int, prefer_native: bool) -> None:
        edges = [
            (constraint.members[0] >> 1, literal >> 1) for constraint in constraints for literal in constraint.literals
        ]
        component_ids = label_components(edges, num_attributes, "weak")
        structure = ForestStructure(constraints, num_attributes)
        is_in_tree = ~np.isin(component_ids, component_ids[structure.non_tree_columns])
        self.prefer_native = prefer_native and is_available()
        self.native_decoders: list[NativeDecoder] = []
        self.tensor_decoders: list[tuple[Constant, _TensorDecoder]] = []
        if len(tree_columns := np.flatnonzero(is_in_tree)):
            forest = ForestDecoder(structure, tree_columns)
            if self.prefer_native:
                self.native_decoders.append(build_forest_decoder(tree_columns, forest))
            else:
                self.tensor_decoders.append((constant(tree_columns), forest))
        constraints_by_component = defaultdict(list)
        for constraint in constraints:
            if not is_in_tree[column := constraint.members[0] >> 1]:
                constraints_by_component[component_ids[column]].append(constraint)
        self._add_non_tree_decoders(constraints_by_component, component_ids)

    def _add_non_tree_decoders(
        self, constraints_by_component: dict[int, list[Constraint]], component_ids: np.ndarray
    ) -> None:
        closure_constraints, tables = [], []
        for component_id, constraints in constraints_by_component.items():
            has_only_edges = all(constraint.is_edge for constraint in constraints)
            if has_only_edges and self.prefer_native:
                closure_constraints += constraints
                continue
            columns = np.flatnonzero(component_ids == component_id)
            system = _build_component_system(constraints, columns, len(component_ids))
            if (valid_rows := enumerate_valid_rows(system)) is not None:
                tables.append((columns, valid_rows))
            elif has_only_edges and is_available():
                closure_constraints += constraints
            else:
                self.tensor_decoders.append((constant(columns), _MilpDecoder(system)))
        if closure_constraints:
            edges = np.array([constraint.literals for constraint in closure_constraints]) >> 1
            self.native_decoders.append(build_closure_decoder(edges))
        if tables and self.prefer_native:
            self.native_decoders.append(build_diagram_decoder(tables))
        else:
            self.tensor_decoders += [(constant(columns), _TableDecoder(valid_rows)) for columns, valid_rows in tables]

    def __call__(self, logits: Tensor, time_limit: float) -> Tensor:
        if self.native_decoders:
            rows = run_native_decoders(self.native_decoders, logits)
        else:
            rows = torch.empty(logits.shape, dtype=torch.bool, device=logits.device)
        for component_columns, decoder in self.tensor_decoders if len(logits) else ():
            columns = component_columns.on(logits.device)
            elements_per_row = max(decoder.elements_per_row, len(columns))
            chunks = zip(split_rows(logits, elements_per_row), split_rows(rows, elements_per_row), strict=True)
            for logit_chunk, row_chunk in chunks:
                scores = _clamp_infinite_logits(logit_chunk.index_select(1, columns))
                decoded = decoder(scores, time_limit) if isinstance(decoder, _MilpDecoder) else decoder(scores)
                row_chunk.index_copy_(1, columns, decoded)
        return rows


class Decoder:
    """Finds the valid row with the largest sum of logits. Builds each plan on first use."""

    def __init__(self, constraints: Sequence[Constraint], num_attributes: int) -> None:
        self.constraints, self.num_attributes, self.id = constraints, num_attributes, next(_decoder_ids)
        self._plans: dict[bool, _DecodingPlan] = {}
        _decoders_by_id[self.id] = self

    def get_plan(self, prefer_native: bool) -> _DecodingPlan:
        if prefer_native not in self._plans:
            self._plans[prefer_native] = _DecodingPlan(self.constraints, self.num_attributes, prefer_native)
        return self._plans[prefer_native]

    def __call__(self, logits: Tensor, time_limit: float) -> Tensor:
        # An exported program must not depend on `id`, which is valid only in this process.
        if torch.compiler.is_compiling() and logits.is_cpu and not torch.compiler.is_exporting():
            return torch.ops.fastloss.decode_rules(logits, self.id, time_limit)
        return self.get_plan(is_eager_cpu(logits))(logits, time_limit)


_decoder_ids = itertools.count()
_decoders_by_id: weakref.WeakValueDictionary[int, Decoder] = weakref.WeakValueDictionary()
torch.library.define("fastloss::decode_rules", "(Tensor logits, int decoder_id, float time_limit) -> Tensor")
torch.library.register_fake("fastloss::decode_rules", lambda z, *_: z.new_empty(z.shape, dtype=torch.bool))


@torch.library.impl("fastloss::decode_rules", "cpu")
def _decode_rules(logits: Tensor, decoder_id: int, time_limit: float) -> Tensor:
    return _decoders_by_id[decoder_id].get_plan(prefer_native=True)(logits, time_limit)
