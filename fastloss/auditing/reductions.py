"""Deterministic reductions and subsampling over the audit's samples."""

import torch
from torch import Tensor

MAD_TO_STD = 1.4826  # standard deviation / median absolute deviation, for a normal distribution


def compute_robust_moments(values: Tensor) -> tuple[float, float]:
    """Return the median of `values`, and their standard deviation as estimated from the median absolute deviation."""
    median = values.median()
    return median.item(), MAD_TO_STD * (values - median).abs().median().item()


def sum_by_index(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """Return the float32 sum of `values` for each index. A weighted `bincount` raises on CUDA in deterministic mode."""
    dtype = torch.float32 if values.is_mps else torch.float64
    return values.new_zeros(size, dtype=dtype).index_add_(0, indices.flatten(), values.flatten().to(dtype)).float()


def subsample_indices(mask: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` indices at which `mask` is true, in ascending order. The choice has a fixed seed."""
    indices = mask.nonzero()[:, 0]
    if len(indices) <= max_count:
        return indices
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0), device="cpu")
    return indices[order[:max_count].sort().values.to(mask.device)]
