"""The ordinal losses in plain PyTorch: the reference that csrc/ordinal.h is tested against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.checks import check_values, get_accumulation_dtype


def compute_task_logits(logits: Tensor) -> Tensor:
    """Convert logits [N, K-1] or [N, K-1, 2] to one logit per task, [N, K-1], in float32 or float64."""
    z = logits.to(get_accumulation_dtype(logits.dtype))
    return z[..., 1] - z[..., 0] if z.dim() == 3 else z


def compute_ordinal_reference(
    logits: Tensor,
    labels: Tensor,
    task_weights: Tensor | None = None,
    sample_weights: Tensor | None = None,
    class_weights: Tensor | None = None,
    cost: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    conditional: bool = False,
) -> Tensor:
    z, y = compute_task_logits(logits), labels.long()
    is_valid = y != ignore_index
    expected = f"ranks from 0 to K-1, where the logits have K-1 tasks, or ignore_index ({ignore_index})"
    if not torch.compiler.is_compiling():
        expected = f"ranks from 0 to {z.shape[1]} for logits with {z.shape[1]} tasks, or ignore_index ({ignore_index})"
    check_values("labels", y, ~is_valid | ((y >= 0) & (y <= z.shape[1])), expected)
    y = torch.where(is_valid, y, 0)
    t = torch.arange(z.shape[1], device=z.device)
    task_mask = is_valid[:, None] & (t <= y[:, None]) if conditional else is_valid[:, None]

    weight = z.new_ones(())
    if task_weights is not None:
        weight = weight * task_weights.to(z.dtype)
    if sample_weights is not None:
        weight = weight * sample_weights.to(z.dtype)[:, None]
    if class_weights is not None:
        weight = weight * class_weights.to(z.dtype)[y, None]
    if cost is not None:
        weight = weight * cost.to(z.dtype).diff(dim=1).abs()[y]
    weight = torch.where(task_mask, weight, 0)

    target_logits = torch.where(y[:, None] > t, z, -z)
    # A weight of 0 also cancels inf and NaN.
    target_logits = torch.where((weight == 0) & ~target_logits.isfinite(), 0, target_logits)
    row_losses = -(weight * F.logsigmoid(target_logits)).sum(1)
    if reduction == "none":
        return row_losses
    return row_losses.sum() / task_mask.sum().clamp(min=1) if reduction == "mean" else row_losses.sum()
