"""The LCP paper's label compensation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastloss.constants import constant
from fastloss.native.row_library import is_available
from fastloss.rules.constraints import Constraint
from fastloss.rules.inputs import is_eager_cpu
from fastloss.rules.kinds import AtLeastOne
from fastloss.rules.native_decoders import build_compensation_decoder, run_native_decoders


class Compensator:
    """Thresholds logits at 0, then sets the most probable member of each violated AtLeastOne, in rule order."""

    def __init__(self, constraints: Sequence[Constraint], num_attributes: int) -> None:
        constraints = [constraint for constraint in constraints if constraint.kind is AtLeastOne]
        self.native_decoder = build_compensation_decoder(constraints, num_attributes)
        self.groups = [
            (conditions, constant(np.array(members) >> 1), constant(np.array(members) & 1 == 0))
            for _, conditions, members, _ in constraints
        ]

    def __call__(self, logits: Tensor) -> Tensor:
        if self.groups and is_eager_cpu(logits) and is_available():
            return run_native_decoders([self.native_decoder], logits)
        rows = logits > 0
        for conditions, *member_arrays in self.groups:
            columns, is_positive = (array.on(logits.device) for array in member_arrays)
            is_violated = (rows[:, columns] != is_positive).all(1)
            for condition in conditions:
                is_violated &= rows[:, condition >> 1] ^ bool(condition & 1)
            member_logits = logits[:, columns]
            best_column = columns[torch.where(is_positive, member_logits, -member_logits).argmax(1, keepdim=True)]
            rows.scatter_(1, best_column, rows.gather(1, best_column) ^ is_violated[:, None])
        return rows
