"""Metrics for predicted ranks."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from fastloss.arrays import TensorLike, convert_to_tensor
from fastloss.checks import INTEGERS, check_tensor, check_values
from fastloss.ordinal.inputs import parse_logits
from fastloss.ordinal.reference import compute_task_logits

_MAX_RANK_COUNT = 10_000  # kappa needs a confusion matrix with this many rows and columns


@dataclass(frozen=True)
class Metrics:
    """The result of `metrics`.

    Attributes:
        mean_absolute_error: the mean distance between prediction and label.
        quadratic_kappa: Cohen's kappa with quadratic weights; 1 is perfect and 0 is chance.
        cumulative_scores: the fractions of rows with an absolute error of at most 0, 1, ..., up to the largest error.
    """

    mean_absolute_error: float
    quadratic_kappa: float
    cumulative_scores: tuple[float, ...]

    def cumulative_score(self, within: int) -> float:
        """Return the fraction of rows with an absolute error of at most `within`."""
        if within < 0:
            raise ValueError(f"within must be at least 0, got {within}")
        return self.cumulative_scores[min(within, len(self.cumulative_scores) - 1)]


def _compute_quadratic_kappa(predictions: np.ndarray, labels: np.ndarray, rank_count: int) -> float:
    """Return Cohen's kappa with quadratic weights, for ranks from 0 to `rank_count` - 1. NaN if there is one rank."""
    if rank_count == 1:
        return np.nan
    confusion = np.bincount(labels * rank_count + predictions, minlength=rank_count**2).reshape(rank_count, rank_count)
    expected_confusion = np.outer(confusion.sum(0), confusion.sum(1)) / len(labels)  # if they were independent
    ranks = np.arange(rank_count, dtype=np.float64)
    weights = (ranks - ranks[:, None]) ** 2
    return float(1 - (weights * confusion).sum() / (weights * expected_confusion).sum())


def metrics(predictions: TensorLike, labels: TensorLike, *, ignore_index: int = -100) -> Metrics:
    """Score integer `predictions` [N] against `labels` [N]. Both may be ranks or original values, such as ages.

    Rows whose label is `ignore_index` are skipped.
    """
    predictions, labels = convert_to_tensor("predictions", predictions), convert_to_tensor("labels", labels)
    check_tensor("predictions", predictions, INTEGERS)
    check_tensor("labels", labels, INTEGERS)
    if predictions.shape not in ((labels.numel(),), (labels.numel(), 1)) or labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"predictions and labels must be [N], got {list(predictions.shape)} and {list(labels.shape)}")
    predicted_ranks, true_ranks = (values.reshape(-1).long().cpu() for values in (predictions, labels))
    is_valid = true_ranks != ignore_index
    check_values("labels", true_ranks, ~is_valid | (true_ranks >= 0), "at least 0")
    check_values(
        "predictions", predicted_ranks, ~is_valid | (predicted_ranks >= 0), "at least 0 (-1 comes from NaN logits)"
    )
    predicted_ranks, true_ranks = predicted_ranks[is_valid], true_ranks[is_valid]
    if not len(true_ranks):
        raise ValueError("labels has no rows to score")
    min_rank, max_rank = torch.cat([predicted_ranks, true_ranks]).aminmax()
    if max_rank - min_rank >= _MAX_RANK_COUNT:
        raise ValueError(
            f"the values span {min_rank} to {max_rank}, more than {_MAX_RANK_COUNT} ranks; score their ranks instead"
        )
    kappa = _compute_quadratic_kappa(
        (predicted_ranks - min_rank).numpy(), (true_ranks - min_rank).numpy(), int(max_rank - min_rank) + 1
    )
    errors = (predicted_ranks - true_ranks).abs()
    cumulative_scores = errors.bincount().cumsum(0).double() / len(errors)
    return Metrics(int(errors.sum()) / len(errors), kappa, tuple(cumulative_scores.tolist()))


def inconsistency(logits: TensorLike) -> float:
    """Return the fraction of rows of `logits`, [N, K-1] or [N, K-1, 2], where a positive task follows a negative."""
    z = compute_task_logits(parse_logits(logits).detach())
    is_positive = F.pad(z.clamp(0, 1).ceil_(), (1, 0), value=1)  # 0 or 1 in floating point, which propagates NaN
    return is_positive.diff().amax(1).clamp(min=0).float().mean().item()
