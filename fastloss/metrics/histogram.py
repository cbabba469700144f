"""Counts the cosines of all pairs of embeddings in histograms, one for genuine pairs and one for impostor pairs."""

import struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastloss.metrics.inputs import create_progress_bar
from fastloss.native.build import get_histogram_target
from fastloss.native.library import LibraryLoader, try_load_kernels
from fastloss.ops.cosines import EmbeddingMatrix, iterate_cosine_blocks

LIBRARY = LibraryLoader(get_histogram_target())
MAX_THREADS = 16  # each has 4 MB of counts for each histogram


class Bins(NamedTuple):
    """`size` bins of equal `width` from `start`. The first and last also count the cosines outside that range."""

    start: float
    width: float
    size: int

    def compute_inner_edges(self) -> np.ndarray:
        return self.start + self.width * np.arange(1, self.size)


def _add_block_with_torch(cosines: Tensor, bounds: Tensor, bins: Bins, counts: Tensor) -> None:
    """In row i, the columns from bounds[0, i] are genuine pairs, and those from bounds[1, i] are impostor pairs."""
    indices = (cosines - bins.start).mul_(1 / bins.width).clamp_(0, bins.size - 1).int()
    if not bounds.any():
        counts[0, 1] += indices.flatten().bincount(minlength=bins.size)
        return
    columns = torch.arange(cosines.shape[1], device=cosines.device)
    for row_bounds in bounds.to(cosines.device):
        indices.add_(columns >= row_bounds[:, None], alpha=bins.size)
    counts[0] += indices.flatten().bincount(minlength=3 * bins.size).view(3, -1)[1:]


def _add_block_with_kernel(cosines: Tensor, bounds: Tensor, bins: Bins, counts: Tensor) -> None:
    """The same on the CPU, where `bincount` uses one thread. Each thread has its own entry of `counts`."""
    pointers = [tensor.data_ptr() for tensor in (cosines, bounds, counts)]
    sizes = cosines.dtype == torch.float64, *cosines.shape, len(counts), bins.size
    LIBRARY.load().fastloss_count_block(struct.pack("3P5q2d", *pointers, *sizes, bins.start, 1 / bins.width))


def count_pairs(
    embeddings: EmbeddingMatrix,
    labels: Tensor,
    all_bins: list[Bins],
    device: torch.device,
    dtype: torch.dtype,
    progress: bool | None,
) -> list[np.ndarray]:
    """Returns the genuine and impostor counts [2, bins.size] for each of `all_bins`, from one pass over the pairs."""
    sorted_labels, order = labels.sort(stable=True)  # makes each row's genuine pairs adjacent columns
    bounds = torch.stack([torch.arange(1, len(labels) + 1), labels.bincount().cumsum(0)[sorted_labels]])
    use_kernel = device.type == "cpu" and try_load_kernels("evaluate_verification", device, LIBRARY.load)
    add_block = _add_block_with_kernel if use_kernel else _add_block_with_torch
    num_threads = min(torch.get_num_threads(), MAX_THREADS) if use_kernel else 1
    all_counts = [torch.zeros(num_threads, 2, bins.size, dtype=torch.int64, device=device) for bins in all_bins]
    blocks = iterate_cosine_blocks(embeddings, order, embeddings, order, device, dtype, is_symmetric=True)
    with create_progress_bar("verification", len(labels) * (len(labels) - 1) // 2, progress) as progress_bar:
        for rows, columns, cosines in blocks:
            block_bounds = (bounds[:, rows] - columns.start).clamp_(0, cosines.shape[1])
            for bins, counts in zip(all_bins, all_counts, strict=True):
                add_block(cosines, block_bounds, bins, counts)
            progress_bar.update((cosines.numel() - len(cosines)) // 2 if rows == columns else cosines.numel())
    return [counts.sum(0).cpu().numpy() for counts in all_counts]
