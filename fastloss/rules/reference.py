"""The LCP loss in plain PyTorch: the reference that csrc/lcp.h is tested against.

loss_tables.py defines the state vector, links and clauses.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.checks import get_accumulation_dtype
from fastloss.rules.inputs import parse_soft_targets
from fastloss.rules.loss_tables import LossTables

_LARGE_LOGIT = 1e30  # replaces infinity where a difference or a derivative would be NaN
_UNDERFLOW_LOGIT = -40  # below this, sigmoid(z) equals exp(z) to within rounding


def _gather_literal_logits(logits: Tensor, literals: Tensor) -> Tensor:
    """Select the logit of each literal's attribute, with the opposite sign for a negation."""
    return logits.index_select(1, literals >> 1) * (1 - 2 * (literals & 1))


def _sum_segments(values: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    return values.new_zeros(values.shape[0], num_segments).index_add(1, segment_ids, values)


def _compute_clause_losses(member_logits: Tensor, clause_ids: Tensor, num_clauses: int) -> Tensor:
    """Return -log(1 - prod_j (1 - p_j)) for each clause, where j runs over its members."""
    max_logits = member_logits.new_zeros(member_logits.shape[0], num_clauses).scatter_reduce(
        1, clause_ids.expand_as(member_logits), member_logits.detach(), "amax", include_self=False
    )
    # If p_j = exp(z_j) for every member, shifting the logits only scales the probability, and prevents its underflow.
    needs_shift = max_logits < _UNDERFLOW_LOGIT
    shifted_logits = torch.where(
        needs_shift[:, clause_ids], member_logits - max_logits[:, clause_ids] + _UNDERFLOW_LOGIT, member_logits
    )
    log_none_true = _sum_segments(F.logsigmoid(-shifted_logits), clause_ids, num_clauses)
    log_half = -math.log(2)
    log_any_true = torch.where(
        log_none_true < log_half,
        (-log_none_true.clamp(max=log_half).exp()).log1p(),
        (-log_none_true.clamp(min=log_half).expm1()).log(),
    )
    return -log_any_true - torch.where(needs_shift, max_logits - _UNDERFLOW_LOGIT, 0)


def compute_lcp_reference(
    logits: Tensor,
    targets: Tensor,
    tables: LossTables,
    lam: float,
    alpha: float,
    beta: float,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    focal_gamma: float,
    reduction: str,
) -> Tensor:
    z = logits.to(get_accumulation_dtype(logits.dtype))
    N, K = z.shape
    positive, negative = parse_soft_targets("targets", targets, z.dtype)
    # Tensors of shape [N, 2K] are indexed by literal.
    truth = torch.stack([positive, negative], 2).flatten(1)
    literal_logits = torch.stack([z, -z], 2).flatten(1)

    # BCE and the links are both multiples of a literal's -log p, so sum their coefficients first.
    weighted_positive = positive if pos_weight is None else positive * pos_weight.to(z.dtype)
    coefficients = torch.stack([weighted_positive, negative], 2) * (1 - lam)
    coefficients = (coefficients if weight is None else coefficients * weight.to(z.dtype)[..., None]).flatten(1)
    if focal_gamma:
        labeled_logits = torch.where(truth > 0, literal_logits, 0)
        coefficients = coefficients * (focal_gamma * F.logsigmoid(-labeled_logits.clamp(min=-_LARGE_LOGIT))).exp()

    set_ids, set_members = tables.set_members.on(z.device)
    set_sums = _sum_segments(truth[:, set_members], set_ids, tables.num_sets) - tables.set_slacks.on(z.device)
    state = torch.cat([truth, z.new_ones(N, 1), set_sums], 1)
    source, target, excludes_self, is_dependency = tables.links.on(z.device)
    link_weights = (state[:, source] - excludes_self * truth[:, target ^ 1]).relu() * truth[:, target]
    link_weights = torch.where(is_dependency == 1, beta * link_weights, alpha * link_weights)
    coefficients = coefficients + lam * _sum_segments(link_weights, target, 2 * K)
    is_masked = (coefficients == 0) & ~literal_logits.isfinite()  # a coefficient of 0 also cancels inf and NaN
    row_losses = -(coefficients * F.logsigmoid(torch.where(is_masked, 0, literal_logits))).sum(1)

    if num_clauses := tables.num_clauses:
        clause_ids, conditions = tables.clause_conditions.on(z.device)
        all_conditions_true = _sum_segments(truth[:, conditions].log(), clause_ids, num_clauses).exp()
        clause_ids, members = tables.clause_members.on(z.device)
        any_member_true = -_sum_segments((-truth[:, members]).log1p(), clause_ids, num_clauses).expm1()
        clause_weights = all_conditions_true * any_member_true
        member_logits = _gather_literal_logits(torch.where(z.isinf(), z.sign() * _LARGE_LOGIT, z), members)
        member_logits = torch.where((clause_weights > 0)[:, clause_ids], member_logits, 0)
        clause_losses = _compute_clause_losses(member_logits, clause_ids, num_clauses)
        row_losses = row_losses + lam * beta * (clause_weights * clause_losses).sum(1)
    if reduction == "none":
        return row_losses / K
    return row_losses.sum() / (K * max(N, 1) if reduction == "mean" else K)
