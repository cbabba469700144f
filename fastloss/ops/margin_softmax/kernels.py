"""The per-sample work as kernels of csrc/per_sample. Each replaces many small PyTorch operations in an eager call.

per_sample.py, sampling.py and loss.py have the PyTorch equivalents, and document the arguments.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastloss.checks import check_range
from fastloss.native.calls import REDUCTION_CODES
from fastloss.native.per_sample import PerSampleKernel, count_sample_tasks, describe_view
from fastloss.ops.margin_softmax.args import CURRICULAR_FACE
from fastloss.ops.margin_softmax.context import ForwardContext, KernelMargin
from fastloss.ops.margin_softmax.per_sample import EXTRA, TARGET, PreparedBatch
from fastloss.ops.rng import RngState

CENTERS, MARGIN = "v qqqq", "q vv ff"  # the signatures of those structs
_PREPARE_BATCH = PerSampleKernel("prepare_batch", f"vv {CENTERS} qqqq f v lfl")
_FILL_EXTRA_STATS = PerSampleKernel("fill_extra_stats", f"{CENTERS} q flfl")
_COMPUTE_EMBEDDING_GRADIENT = PerSampleKernel("compute_embedding_gradient", "v qqq flfl ffff v")
_INCREMENT_CALLS = PerSampleKernel("increment_calls", "q lfl")
_DRAW_OPTIONAL_MASK = PerSampleKernel("draw_optional_mask", "ll qq lb")
_OBSERVE_ADAFACE = PerSampleKernel("observe_adaface", "q lff v fff")
_COMPUTE_MINING_THRESHOLD = PerSampleKernel("compute_mining_threshold", f"{MARGIN} q lfbf")
_COMPUTE_LOSS_AND_JACOBIAN = PerSampleKernel("compute_loss_and_jacobian", f"{MARGIN} fff qd qqq llf ffff ff")


def describe_centers(weight: Tensor, sub_centers: int, class_start: int) -> tuple[int, ...]:
    num_centers, embedding_size = weight.shape
    return *describe_view(weight), embedding_size, sub_centers, class_start, num_centers // sub_centers


def _describe_margin(context: ForwardContext, margin: KernelMargin) -> tuple[Any, ...]:
    parameters = *describe_view(margin.angle), *describe_view(margin.cosine)
    return margin.kind, *parameters, context.margin_batch_values, context.margin_strength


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
    (batch_size, embedding_size), num_stats = embeddings.shape, EXTRA + num_extra_classes
    x_normalized = embeddings.new_empty((batch_size, embedding_size), dtype=torch.float32)
    x_compute = None if compute_dtype == torch.float32 else torch.empty_like(x_normalized, dtype=compute_dtype)
    outputs = (
        labels.new_empty(batch_size),
        x_normalized.new_empty((num_stats, batch_size)),
        labels.new_empty((num_stats - TARGET, batch_size)),
    )
    fields: list[Any] = [*describe_view(embeddings), *describe_view(labels)]
    fields += describe_centers(weight, sub_centers, class_start)
    fields += [batch_size, num_classes, ignore_index, num_stats, x_normalized, *describe_view(x_compute), *outputs]
    if not _PREPARE_BATCH.launch(embeddings.device, batch_size, batch_size * embedding_size * sub_centers, fields):
        check_range("labels", labels, num_classes, labels == ignore_index)
    return PreparedBatch(x_normalized, x_normalized if x_compute is None else x_compute, *outputs)


def fill_extra_stats(batch: PreparedBatch, classes: Tensor, weight: Tensor, sub_centers: int, class_start: int) -> None:
    fields: list[Any] = [*describe_centers(weight, sub_centers, class_start), classes.shape[1], batch.x_normalized]
    fields += [classes, batch.row_stats, batch.center_indices]
    _FILL_EXTRA_STATS.launch(weight.device, classes.numel(), classes.numel() * weight.shape[1] * sub_centers, fields)


def compute_embedding_gradient(
    batch: PreparedBatch,
    weight: Tensor,
    grad_x: Tensor,
    stat_grads: Tensor,
    extra_grad: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (batch_size, embedding_size), scratch = batch.x_normalized.shape, torch.empty_like(batch.x_normalized)
    out = scratch if dtype == torch.float32 else torch.empty_like(scratch, dtype=dtype)
    fields: list[Any] = [*describe_view(weight), batch_size, embedding_size, batch.center_indices.shape[0]]
    fields += [batch.x_normalized, batch.labels, batch.row_stats, batch.center_indices]
    fields += [grad_x, stat_grads, extra_grad, scratch, *describe_view(out)]
    _COMPUTE_EMBEDDING_GRADIENT.launch(weight.device, batch_size, 2 * batch_size * embedding_size, fields)
    return out


def increment_calls(calls: Tensor, labels: Tensor, target_cosine: Tensor) -> None:
    _INCREMENT_CALLS.launch(labels.device, 1, 0, [labels.shape[0], labels, target_cosine, calls])


def draw_optional_mask(rng: RngState, optional_counts: Tensor, sample_size: int) -> Tensor:
    num_classes = optional_counts.shape[0]
    mask = optional_counts.new_zeros(num_classes + 1, dtype=torch.bool)
    fields = [*rng, num_classes, sample_size, optional_counts, mask]
    _DRAW_OPTIONAL_MASK.launch(mask.device, count_sample_tasks(sample_size), sample_size, fields)
    return mask


def observe_adaface(
    labels: Tensor, norms: Tensor, target_cosine: Tensor, h: Tensor, mean: Tensor, std: Tensor
) -> Tensor:
    """Updates the running `mean` and `std`, and returns each sample's quality."""
    quality = torch.empty_like(norms)
    fields = [labels.shape[0], labels, norms, target_cosine, *describe_view(h), mean, std, quality]
    _OBSERVE_ADAFACE.launch(labels.device, 1, 0, fields)
    return quality


def compute_mining_threshold(context: ForwardContext, margin: KernelMargin) -> Tensor:
    labels, row_stats = context.batch.labels, context.batch.row_stats
    threshold = row_stats.new_empty(batch_size := labels.shape[0])
    fields = [*_describe_margin(context, margin), batch_size, labels, row_stats, context.is_mining, threshold]
    _COMPUTE_MINING_THRESHOLD.launch(labels.device, count_sample_tasks(batch_size), 0, fields)
    return threshold


def compute_loss_and_jacobian(context: ForwardContext, margin: KernelMargin, reduction: str) -> tuple[Tensor, Tensor]:
    """Returns the reduced loss, and its derivatives by `row_stats`."""
    args, batch, correction = context.args, context.batch, context.correction
    num_stats, batch_size = batch.row_stats.shape
    loss = batch.row_stats.new_empty((batch_size,) if reduction == "none" else ())
    jacobian = torch.empty_like(batch.row_stats)
    fields = [*_describe_margin(context, margin), args.scale, args.mining_threshold, args.transform_parameters]
    fields += [args.transform == CURRICULAR_FACE]
    fields += [args.interclass_threshold or math.inf, batch_size, num_stats, REDUCTION_CODES[reduction]]
    fields += [batch.labels, context.nearest_class, batch.row_stats]
    fields += [None] * 4 if correction is None else [*correction[:3], correction.soft_probabilities]
    _COMPUTE_LOSS_AND_JACOBIAN.launch(loss.device, 1, 0, [*fields, loss, jacobian])
    return loss, jacobian
