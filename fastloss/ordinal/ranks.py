"""Convert labels to ranks and task weights, and logits to ranks and probabilities."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.arrays import TensorLike, convert_to_tensor
from fastloss.checks import INTEGERS, NUMBERS, check_tensor, check_values
from fastloss.ordinal.inputs import parse_logits
from fastloss.ordinal.reference import compute_task_logits


def to_ranks(values: TensorLike) -> tuple[Tensor, Tensor]:
    """Map `values` with any offset or gaps to ranks 0 to K-1. Return (ranks, levels), with levels[ranks] == values."""
    values = convert_to_tensor("values", values)
    check_tensor("values", values, NUMBERS)
    check_values("values", values, values.isfinite(), "finite")
    levels, ranks = values.unique(return_inverse=True)
    return ranks, levels


def task_weights(labels: TensorLike, num_classes: int, *, ignore_index: int = -100) -> Tensor:
    """Return OR-CNN's task weights [K-1], sqrt(N_t) / sum_k sqrt(N_k). An absent rank is counted once.

    Args:
        labels: the training set's integer ranks. N_t is the number of labels equal to t.
        num_classes: K, the number of ranks.
        ignore_index: a label that is not counted.
    """
    labels = convert_to_tensor("labels", labels)
    check_tensor("labels", labels, INTEGERS)
    if num_classes < 2:
        raise ValueError(f"num_classes must be at least 2, got {num_classes}")
    y = labels.reshape(-1).long()
    is_valid = y != ignore_index
    check_values("labels", y, ~is_valid | ((y >= 0) & (y < num_classes)), f"ranks from 0 to {num_classes - 1}")
    counts = y.new_zeros(num_classes).index_add_(0, torch.where(is_valid, y, 0), is_valid.long())
    sqrt_counts = counts.clamp(min=1).sqrt()
    return sqrt_counts[:-1] / sqrt_counts.sum()


def predict(logits: TensorLike, conditional: bool = False) -> Tensor:
    """Return ranks [N]: the number of tasks t with P(rank > t) > 0.5. A row with NaN gives -1.

    Args:
        logits: [N, K-1], or [N, K-1, 2] with the scores of "rank <= t" and "rank > t".
        conditional: True for logits trained with CORN. The `predict` method of each loss module sets it.
    """
    z = compute_task_logits(parse_logits(logits).detach())
    # ceil() maps these to 1 for a positive task and 0 otherwise. Counting in floating point propagates NaN.
    task_margins = z.sigmoid().cumprod_(1).sub_(0.5) if conditional else z.clamp(0, 1)
    return task_margins.ceil_().sum(1).nan_to_num_(-1).long()


def probabilities(logits: TensorLike, conditional: bool = False) -> Tensor:
    """Return each rank's probability, [N, K]. A row with NaN gives all NaN.

    Args:
        logits: [N, K-1], or [N, K-1, 2] with the scores of "rank <= t" and "rank > t".
        conditional: True for logits trained with CORN. The `probabilities` method of each loss module sets it.
    """
    z = compute_task_logits(parse_logits(logits))
    # Both branches compute P(rank > t - 1) - P(rank > t), in forms that avoid cancellation near 1.
    if conditional:
        probs = F.pad(F.logsigmoid(z).cumsum(1).exp(), (1, 0), value=1) * F.pad((-z).sigmoid(), (0, 1), value=1)
    else:
        padded_logits = F.pad(F.pad(z.cummin(1).values, (1, 0), value=torch.inf), (0, 1), value=-torch.inf)
        above, below = padded_logits.sigmoid(), (-padded_logits).sigmoid()
        probs = (above[:, :-1] * below[:, 1:] - below[:, :-1] * above[:, 1:]).clamp(min=0)
    # Both cumulative operations carry a NaN to the last rank. This adds NaN to such a row, and 0 to any other.
    return probs + 0 * probs[:, -1:].detach()
