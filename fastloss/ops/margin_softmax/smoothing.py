"""The term that label smoothing needs: the sum of each sample's negative logits.

Where H(c) = c and there are no sub-centers, it is linear in the centers, and follows from their sum.
Otherwise the native backend sums the logits in its forward pass, and the others run a second one. No backend knows
class weights, so with those PyTorch sums the logits one chunk at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastloss.ops.margin_softmax.args import (
    IDENTITY,
    ForwardArgs,
    ForwardResult,
    GradientRecord,
    RequestedOutputs,
    transform_negative_logits,
)
from fastloss.ops.margin_softmax.context import ForwardContext
from fastloss.ops.margin_softmax.loss import SmoothingTerm
from fastloss.ops.margin_softmax.per_sample import LSE, NEAREST, TARGET, combine_centers, normalize_vectors

MAX_CHUNK_ELEMENTS = 2**23  # of the cosines, in `compute_weighted_term`


class LogitSum(NamedTuple):
    value: Tensor  # [B], over all shards; if linear, it includes the label's cosine
    grad_x: Tensor  # [B, D] or [1, D], d value / d x_normalized, through this rank's classes
    nearest_slope: Tensor | None = None  # [B], d value / d nearest cosine; None if linear
    nearest_center: Tensor | None = None  # [B]


def is_linear(args: ForwardArgs) -> bool:
    return args.transform == IDENTITY and args.interclass_threshold is None and args.sub_centers == 1


def compute_logit_sum(
    context: ForwardContext, compute_forward: Callable[[ForwardArgs, RequestedOutputs], ForwardResult]
) -> LogitSum:
    args, result, shard = context.args, context.result, context.shard
    if is_linear(args):
        value = (args.x_normalized * result.center_sum).sum(1) * args.scale
        return LogitSum(shard.all_reduce_(value), result.center_sum[None] * args.scale)
    needs_grad_x = result.grad_x.ndim == 2
    if result.logit_sum is None or result.logit_sum_grad_x is None:
        result = compute_forward(args._replace(sum_logits=True), RequestedOutputs(grad_x=needs_grad_x))
    else:
        result = result._replace(lse=result.logit_sum, grad_x=result.logit_sum_grad_x)
    is_missing, grad_x = result.nearest_center < 0, result.grad_x
    value, slope, _ = transform_negative_logits(args, result.nearest_cosine.masked_fill(is_missing, 0)[:, None])
    slope = torch.ones_like(value) if slope is None else slope
    value, slope = ((part[:, 0] * args.scale).masked_fill(is_missing, 0) for part in (value, slope))
    if needs_grad_x:
        grad_x = grad_x + combine_centers(args.weight, result.nearest_center[None], slope[None])
    return LogitSum(shard.all_reduce_(result.lse + value), grad_x, slope, result.nearest_center)


def add_logit_sum_gradient(
    record: GradientRecord, gradient: Tensor, nearest_slope: Tensor | None, nearest_center: Tensor | None
) -> list[GradientRecord]:
    """Returns records whose sum is `record` plus the weight gradient that flows through `LogitSum.value`."""
    args = record.args
    if nearest_slope is None or nearest_center is None:
        return [record._replace(center_sum_grad=(gradient[:, None] * args.x_normalized).sum(0) * args.scale)]
    if args.backend == "native":
        stat_grads = record.stat_grads.clone()
        stat_grads[NEAREST].addcmul_(gradient, nearest_slope)
        return [record._replace(stat_grads=stat_grads, logit_sum_grad=gradient.clone())]
    stat_grads = gradient.new_zeros(NEAREST + 1, gradient.shape[0])
    stat_grads[LSE], stat_grads[NEAREST] = gradient, gradient * nearest_slope
    center_indices = torch.full_like(record.center_indices[: NEAREST + 1 - TARGET], -1)
    center_indices[NEAREST - TARGET] = nearest_center
    extra_record = record._replace(
        args=args._replace(sum_logits=True), center_indices=center_indices, stat_grads=stat_grads
    )
    return [record, extra_record.drop_cache()]


def compute_weighted_term(context: ForwardContext, class_weights: Tensor) -> SmoothingTerm:
    """Autograd computes its gradient, so the weight gradient is dense."""
    args, shard, class_weights = context.args, context.shard, class_weights.to(context.args.x_normalized)
    x = normalize_vectors(context.embeddings.to(args.x_normalized.dtype).masked_fill(args.labels[:, None] < 0, 0))
    centers = context.weight.unflatten(0, (-1, args.sub_centers))
    classes = torch.arange(shard.start, shard.stop, device=x.device)
    if args.sampled_classes is not None:
        centers, classes = centers[args.sampled_classes], classes[args.sampled_classes]

    def sum_chunk(x: Tensor, centers: Tensor, classes: Tensor) -> Tensor:
        cosines = torch.einsum("bd,ckd->bck", x, normalize_vectors(centers.to(x.dtype))).max(2).values
        values = transform_negative_logits(args, cosines).values
        return values.masked_fill(args.labels[:, None] == classes, 0) @ class_weights[classes]

    chunk_size = max(1, MAX_CHUNK_ELEMENTS // (max(x.shape) * args.sub_centers))
    chunks = zip(centers.split(chunk_size), classes.split(chunk_size), strict=True)
    local_sum = torch.stack([checkpoint(sum_chunk, x, *chunk, use_reentrant=False) for chunk in chunks]).sum(0)
    total = (local_sum - local_sum.detach() + shard.all_reduce_(local_sum.detach().clone())) * args.scale
    mean_class_weight = shard.all_reduce_(class_weights[classes].sum()) / context.num_sampled_classes
    return SmoothingTerm(total, class_weights, mean_class_weight)
