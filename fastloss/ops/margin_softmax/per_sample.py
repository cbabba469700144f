"""The O(BD) work in PyTorch: normalization, cosines with selected centers, and the gradient of the embeddings.

kernels.py has faster equivalents for eager calls on the native and Triton backends.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.checks import check_range

# The rows of `row_stats`: the LSE of all negatives' logits but the nearest; the embedding's norm; the cosine with the
# label; the cosine with the nearest negative; and from EXTRA on, the cosines with any other classes that the loss uses.
LSE, NORM, TARGET, NEAREST, EXTRA = range(5)
EPSILON = 1e-12  # as in F.normalize
MIN_SQUARED_SINE = 1e-36  # above 0, where the forward-mode derivative of sqrt would be 0 / 0


class PreparedBatch(NamedTuple):
    """The normalized embeddings, and the statistics from which each sample's loss is computed."""

    x_normalized: Tensor  # [B, D]; zero for an ignored sample
    x_compute: Tensor  # the same in the dtype of the matmuls
    labels: Tensor  # [B] int64; -1 for an ignored sample
    row_stats: Tensor  # [EXTRA + extra classes, B]
    center_indices: Tensor  # the weight row behind each cosine in row_stats[TARGET:]; -1 if it is not on this rank


def is_known_in_range(integers: Tensor, start: int, stop: float = math.inf) -> bool:
    """Whether all `integers` are in [start, stop), so that the caller can skip its masks, which dominate a small step.

    It returns False where checking would need a host sync or break a compiled graph.
    """
    if not integers.is_cpu or torch.compiler.is_compiling() or integers.numel() == 0:
        return False
    try:
        values = (integers if integers.ndim == 1 else integers.flatten()).tolist()
    except RuntimeError:  # a tensor that vmap batches has no readable values
        return False
    return start <= min(values) and max(values) < stop


def compute_inverse_norm(norms: Tensor) -> Tensor:
    """The factor that normalizes a vector. It is 0 for a zero vector, whose cosines and gradient are therefore 0."""
    return norms.sign() / norms.clamp_min(EPSILON)


def normalize_vectors(vectors: Tensor) -> Tensor:
    return vectors * compute_inverse_norm(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True))


def compute_sine(cosine: Tensor) -> Tensor:
    """sin(theta), with a gradient of 0 instead of infinity at cosines of 1 and -1."""
    return torch.threshold((1 - cosine) * (1 + cosine), MIN_SQUARED_SINE, MIN_SQUARED_SINE).sqrt()


def get_update_mask(labels: Tensor, values: Tensor) -> Tensor:
    """The samples that may update running state: the valid ones, or none if one of their `values` is not finite."""
    return (labels >= 0) & (values.isfinite() | (labels < 0)).all()


def combine_centers(weight: Tensor, center_indices: Tensor, coefficients: Tensor) -> Tensor:
    """Returns [B, D]: the sum over p of coefficients[p, i] times the normalized weight[center_indices[p, i]]."""
    are_all_local = is_known_in_range(center_indices, 0)
    centers = torch.embedding(weight, center_indices if are_all_local else center_indices.clamp_min(0))
    centers = centers.to(coefficients.dtype)
    factors = compute_inverse_norm(torch.linalg.vector_norm(centers, dim=-1)).mul_(coefficients)
    if not are_all_local:
        factors.masked_fill_(center_indices < 0, 0)
    return centers.mul_(factors.unsqueeze(-1)).sum(0)


def prepare_batch(
    embeddings: Tensor,
    labels: Tensor,
    weight: Tensor,
    sub_centers: int,
    class_start: int,
    num_classes: int,
    ignore_index: int,
    num_extra_classes: int,
    compute_dtype: torch.dtype,
) -> PreparedBatch:
    """Checks `labels`, normalizes `embeddings`, and fills in the NORM and TARGET statistics."""
    is_double = torch.float64 in (embeddings.dtype, weight.dtype, compute_dtype)
    x = embeddings.to(torch.float64 if is_double else torch.float32)
    if ignore_index < 0 and is_known_in_range(labels, 0, num_classes):
        labels = labels.clone()
    else:
        is_ignored = labels == ignore_index
        check_range("labels", labels, num_classes, is_ignored)
        labels, x = labels.masked_fill(is_ignored, -1), x.masked_fill(is_ignored[:, None], 0)
    norms = torch.linalg.vector_norm(x, dim=1)
    x_normalized = (x * compute_inverse_norm(norms).unsqueeze(1)).contiguous()
    target_cosine, target_center = compute_cosines(x_normalized, labels, weight, sub_centers, class_start)
    zeros, no_center = torch.zeros_like(norms), torch.full_like(labels, -1)
    row_stats = torch.stack([zeros, norms, target_cosine, zeros] + [zeros] * num_extra_classes)
    center_indices = torch.stack([target_center, no_center] + [no_center] * num_extra_classes)
    return PreparedBatch(x_normalized, x_normalized.to(compute_dtype), labels, row_stats, center_indices)


def compute_cosines(
    x_normalized: Tensor, classes: Tensor, weight: Tensor, sub_centers: int, class_start: int
) -> tuple[Tensor, Tensor]:
    """Each sample's cosines with its `classes` [..., B], and their weight rows; 0 and -1 for another rank's class."""
    indices, is_remote = classes - class_start if class_start else classes, None
    if not is_known_in_range(indices, 0, num_local_classes := weight.shape[0] // sub_centers):
        is_remote = (indices < 0) | (indices >= num_local_classes)
        indices = indices.masked_fill(is_remote, 0)
    candidates = indices
    if sub_centers > 1:
        indices, x_normalized = indices * sub_centers, x_normalized[:, None]
        candidates = indices[..., None] + torch.arange(sub_centers, device=weight.device)
    centers = torch.embedding(weight, candidates).to(x_normalized.dtype)
    inverse_norms = compute_inverse_norm(torch.linalg.vector_norm(centers, dim=-1))
    cosines = (centers * x_normalized).sum(-1).mul_(inverse_norms)  # not in place: vmap may batch `x_normalized` alone
    if sub_centers > 1:
        cosines, best_sub_center = cosines.max(-1)
        indices = indices + best_sub_center
    if is_remote is None:
        return cosines, indices
    return cosines.masked_fill_(is_remote, 0), indices.masked_fill_(is_remote, -1)


def fill_extra_stats(batch: PreparedBatch, classes: Tensor, weight: Tensor, sub_centers: int, class_start: int) -> None:
    """Fills in the statistics from EXTRA on, for `classes` [n, B]."""
    batch.row_stats[EXTRA:], batch.center_indices[EXTRA - TARGET :] = compute_cosines(
        batch.x_normalized, classes, weight, sub_centers, class_start
    )


def compute_embedding_gradient(
    batch: PreparedBatch,
    weight: Tensor,
    grad_x: Tensor,
    stat_grads: Tensor,
    extra_grad: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Backpropagates `stat_grads` to the embeddings. `extra_grad` is any other gradient of `batch.x_normalized`."""
    gradient = combine_centers(weight, batch.center_indices, stat_grads[TARGET:])
    gradient.addcmul_(grad_x, stat_grads[LSE].unsqueeze(1))
    if extra_grad is not None:
        gradient.add_(extra_grad)
    norms = batch.row_stats[NORM]
    inverse_norms = compute_inverse_norm(norms)
    radial = torch.linalg.vecdot(gradient, batch.x_normalized).masked_fill_(norms < EPSILON, 0)
    radial = torch.addcmul(stat_grads[NORM], radial, inverse_norms, value=-1)
    gradient.mul_(inverse_norms.unsqueeze(1)).addcmul_(batch.x_normalized, radial.unsqueeze(1))
    if not is_known_in_range(batch.labels, 0):
        gradient.masked_fill_(batch.labels[:, None] < 0, 0)
    return gradient.to(dtype)


def increment_calls(calls: Tensor, labels: Tensor, target_cosine: Tensor) -> None:
    """Adds 1 to `calls`, unless no sample is valid or a valid one has a cosine that is not finite."""
    calls.add_(get_update_mask(labels, target_cosine).any())
