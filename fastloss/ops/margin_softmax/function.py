"""The operator's entry points, and its autograd Function.

`run_forward` fills in each sample's `row_stats` outside autograd. `compute_loss` makes them a function of the
embeddings and the weight through `MarginSoftmaxFunction`, and computes the loss from them.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.ops.margin_softmax import (
    custom_ops,
    kernels,
    loss,
    per_sample,
    reference,
    shard_merge,
    smoothing,
)
from fastloss.ops.margin_softmax.args import (
    NUM_TENSOR_ARGS,
    ForwardArgs,
    ForwardResult,
    GradientRecord,
    RequestedOutputs,
    get_center_classes,
    search_masked_samples,
    store_result,
)
from fastloss.ops.margin_softmax.backends import device_guard, get_backend
from fastloss.ops.margin_softmax.context import ForwardContext
from fastloss.ops.margin_softmax.lazy_gradient import LazyGradient, holds_exp_cache
from fastloss.ops.margin_softmax.per_sample import EXTRA, NEAREST, TARGET, PreparedBatch
from fastloss.ops.margin_softmax.weight_gradient import compute_dense_gradient
from fastloss.torch_internals import get_saved_tensors_hooks


def find_nearest_negatives(context: ForwardContext, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each sample's nearest negative cosine over all shards, and its class; -inf and -1 for one not in `mask`."""
    args = context.args
    if args.backend == "reference":
        return search_masked_samples(reference.find_nearest_negatives, args, mask)
    if torch.compiler.is_compiling():
        cosine, classes = custom_ops.nearest_negatives_op(*args, mask)
    else:
        cosine, classes = get_backend(args.backend).find_nearest_negatives(args, mask)
    if context.exchange is None:
        return cosine, classes
    return shard_merge.merge_nearest_negatives(context.shard, cosine, classes)[:2]


def find_top_classes(context: ForwardContext, k: int) -> tuple[Tensor, Tensor]:
    """Each sample's `k` largest cosines over all shards, and their classes; -inf and -1 where there are fewer."""
    args, local_k = context.args, min(k, context.args.num_sampled_classes)
    if args.backend == "reference":
        cosines, classes = reference.find_top_classes(args, local_k)
    elif torch.compiler.is_compiling():
        cosines, classes = custom_ops.top_classes_op(*args, k=local_k)
    else:
        cosines, classes = get_backend(args.backend).find_top_classes(args, local_k)
    padding = (0, k - local_k)
    cosines, classes = F.pad(cosines, padding, value=-math.inf), F.pad(classes, padding, value=-1)
    if context.exchange is None:
        return cosines, classes
    return shard_merge.merge_top_classes(context.shard, cosines, classes)


def _compute_forward(args: ForwardArgs, requested: RequestedOutputs) -> ForwardResult:
    if torch.compiler.is_compiling():
        return custom_ops.compute_forward(args, requested)
    return get_backend(args.backend).compute_forward(args, requested)


def _get_requested_outputs(context: ForwardContext) -> RequestedOutputs:
    args, has_grad = context.args, torch.is_grad_enabled()
    needs_weight_grad = has_grad and context.weight.requires_grad
    is_deferred = needs_weight_grad and context.deferred_grad_id is not None
    use_cache = needs_weight_grad
    if is_deferred and not torch.compiler.is_compiling():  # a pending gradient may occupy the workspace
        # Both runs of an activation checkpoint must save the same tensors, so there the choice cannot depend on that.
        in_checkpoint = get_saved_tensors_hooks(True) is not None
        use_cache = not (args.is_workspace_strict if in_checkpoint else holds_exp_cache(context.weight))
    weights = context.loss_weights
    is_smoothed = context.label_smoothing > 0 and (weights is None or weights.class_weights is None)
    return RequestedOutputs(
        grad_x=has_grad and (context.embeddings.requires_grad or context.learned_scale is not None),
        exp_cache=use_cache,
        center_sum=is_smoothed and smoothing.is_linear(args),
        checksums=is_deferred,
        logit_sum=is_smoothed and args.backend == "native" and not smoothing.is_linear(args),
        bias_grad=context.binary_loss is not None,
    )


def run_forward(context: ForwardContext) -> None:
    """Visits the classes, and fills in the LSE and NEAREST statistics, `result` and `nearest_class` of `context`."""
    args, batch = context.args, context.batch
    if args.backend == "reference":  # its loss starts again from the inputs
        batch.row_stats[NEAREST], context.nearest_class = reference.find_nearest_negatives(args)
        return
    requested = _get_requested_outputs(context)
    if context.exchange is not None:
        context.result = _compute_forward(args, requested)
        shard_merge.merge_forward_results(context)
        return
    if torch.compiler.is_compiling():
        store_result(result := custom_ops.compute_forward(args, requested), batch)
    else:
        result = get_backend(args.backend).compute_forward(args, requested, batch)
    context.result, context.nearest_class = result, get_center_classes(args, result.nearest_center)


def _compute_lse_by_scale(context: ForwardContext) -> Tensor:
    """d LSE / d scale, the mean cosine under the softmax. Where H(c) is c or 0, it is `grad_x` along the embedding."""
    result, jacobian = context.result, context.shard_jacobian
    radial = torch.linalg.vecdot(result.grad_x, context.batch.x_normalized)
    if jacobian is not None:
        from_nearest = jacobian[shard_merge.LSE_BY_NEAREST] * result.nearest_cosine.clamp_min(-1)
        radial = context.shard.all_reduce_(jacobian[shard_merge.LSE_BY_LSE] * radial + from_nearest)
    return radial / context.args.scale


def compute_loss(context: ForwardContext, reduction: str) -> Tensor:
    """The loss after `run_forward`. If `context.shares_forward`, it covers all K labels, and unreduced is [K, B]."""
    args, batch, weights = context.args, context.batch, context.loss_weights
    if args.backend == "reference":
        return loss.reduce_losses(reference.compute_sample_losses(context), batch.labels, reduction)
    all_labels = weights.labels if weights is not None and context.shares_forward else None
    extra_classes = [
        None if context.correction is None else context.correction.soft_classes,
        None if context.top_negatives is None else context.top_negatives.classes,
        None if all_labels is None else all_labels[1:],
    ]
    if class_lists := [classes for classes in extra_classes if classes is not None]:
        classes = class_lists[0] if len(class_lists) == 1 else torch.cat(class_lists)
        ops = kernels if context.use_kernels else per_sample
        ops.fill_extra_stats(batch, classes, args.weight, args.sub_centers, args.class_start)
        if context.exchange is not None:
            batch.row_stats[EXTRA:] = context.shard.all_reduce_(batch.row_stats[EXTRA:].clone())

    logit_sum = smoothing_term = None
    if context.label_smoothing > 0:
        if weights is not None and weights.class_weights is not None:
            smoothing_term = smoothing.compute_weighted_term(context, weights.class_weights)
        else:
            logit_sum = smoothing.compute_logit_sum(context, _compute_forward)
    elif (
        context.use_kernels
        and context.top_negatives is None
        and all_labels is None
        and context.learned_scale is None
        and (margin := context.margin.get_kernel_margin(batch.x_normalized)) is not None
    ):
        fused_loss = kernels.compute_loss_and_jacobian(context, margin, reduction)
        return MarginSoftmaxFunction.apply(context.embeddings, context.weight, context, None, fused_loss)[0]

    row_stats, *sums = MarginSoftmaxFunction.apply(context.embeddings, context.weight, context, logit_sum, None)
    scale, labels = args.scale, batch.labels
    if context.learned_scale is not None and torch.is_grad_enabled():
        scale = context.learned_scale
        row_stats = torch.cat(
            [row_stats[:1] + (scale - scale.detach()) * _compute_lse_by_scale(context), row_stats[1:]]
        )
    first_label_cosine = row_stats[TARGET] if sums else None
    if all_labels is not None:
        labels, row_stats = all_labels, loss.expand_stats_to_labels(row_stats, all_labels, context.nearest_class, scale)
    if first_label_cosine is not None:
        # The sum includes every class if it is linear, and otherwise all but the first label.
        if smoothing.is_linear(args):
            smoothing_term = loss.SmoothingTerm(sums[0] - scale * row_stats[TARGET])
        elif all_labels is not None:
            smoothing_term = loss.SmoothingTerm(sums[0] + scale * first_label_cosine - scale * row_stats[TARGET])
        else:
            smoothing_term = loss.SmoothingTerm(sums[0])
    if context.binary_loss is None:
        losses = loss.compute_sample_losses(context, row_stats, labels, scale, smoothing_term)
    else:
        losses = loss.compute_binary_losses(context, context.binary_loss, row_stats)
    return loss.reduce_losses(losses, labels, reduction)


class MarginSoftmaxFunction(torch.autograd.Function):
    """Attaches the results of `run_forward` to the embeddings and the weight.

    It returns `row_stats` and the value of any `logit_sum`. Given `fused_loss`, a kernel's loss and its Jacobian by
    `row_stats`, it returns that loss instead.
    """

    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        weight: Tensor,
        context: ForwardContext,
        logit_sum: smoothing.LogitSum | None,
        fused_loss: tuple[Tensor, Tensor] | None,
    ) -> tuple[Tensor, ...]:
        args, batch, result = context.args, context.batch, context.result
        ctx.constant_args, ctx.embeddings_dtype = args[NUM_TENSOR_ARGS:], embeddings.dtype
        ctx.use_kernels, ctx.deferred_grad_id = context.use_kernels, context.deferred_grad_id
        ctx.save_for_backward(
            *args[:NUM_TENSOR_ARGS],
            *(batch.row_stats, batch.center_indices, result.lse, result.grad_x, result.exp_cache, result.checksums),
            context.shard_jacobian,
            None if fused_loss is None else fused_loss[1],
            *((None, None, None) if logit_sum is None else logit_sum[1:]),
        )
        if fused_loss is not None:
            return (fused_loss[0],)
        return (batch.row_stats.clone(),) if logit_sum is None else (batch.row_stats.clone(), logit_sum.value.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, logit_sum_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        saved, is_compiling = ctx.saved_tensors, torch.compiler.is_compiling()
        args = ForwardArgs(*saved[:NUM_TENSOR_ARGS], *ctx.constant_args)
        row_stats, center_indices, lse, grad_x, exp_cache, checksums = saved[NUM_TENSOR_ARGS:-5]
        shard_jacobian, loss_jacobian, logit_sum_grad_x, nearest_slope, nearest_center = saved[-5:]
        if torch.is_grad_enabled() and not is_compiling:
            raise RuntimeError(f"backend must be 'reference' for create_graph=True, got {args.backend!r}")
        embeddings_grad = weight_grad = None
        with device_guard(gradient.device):
            if loss_jacobian is not None:
                stat_grads = loss_jacobian * gradient
            elif per_sample.is_known_in_range(args.labels, 0):
                stat_grads = gradient.clone(memory_format=torch.contiguous_format)
            else:  # an ignored sample's gradient is 0 already, unless a margin has made it NaN
                stat_grads = gradient.masked_fill(args.labels < 0, 0).contiguous()
            if shard_jacobian is not None:
                shard_merge.apply_shard_jacobian_(stat_grads, shard_jacobian)

            if ctx.needs_input_grad[0]:
                batch = PreparedBatch(args.x_normalized, args.x_compute, args.labels, row_stats, center_indices)
                extra_grad = None if logit_sum_grad is None else logit_sum_grad[:, None] * logit_sum_grad_x
                embeddings_grad = (kernels if ctx.use_kernels else per_sample).compute_embedding_gradient(
                    batch, args.weight, grad_x, stat_grads, extra_grad, ctx.embeddings_dtype
                )
            if ctx.needs_input_grad[1]:
                records = [GradientRecord(args, lse, exp_cache, checksums, center_indices, stat_grads)]
                if logit_sum_grad is not None:
                    records = smoothing.add_logit_sum_gradient(
                        records[0], logit_sum_grad, nearest_slope, nearest_center
                    )
                if is_compiling:
                    weight_grad = custom_ops.compute_weight_gradient(records, ctx.deferred_grad_id)
                elif ctx.deferred_grad_id is None:
                    weight_grad = compute_dense_gradient(records)
                else:
                    weight_grad = LazyGradient.from_records(records)
        return embeddings_grad, weight_grad, None, None, None
