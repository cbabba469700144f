"""Merges the shards' results into those of one pass over all classes."""

import math

import torch
from torch import Tensor

from fastloss.distributed import Shard
from fastloss.ops.margin_softmax.args import compute_probabilities, get_center_classes, transform_negative_logits
from fastloss.ops.margin_softmax.context import ForwardContext
from fastloss.ops.margin_softmax.per_sample import LSE, NEAREST, NORM, TARGET

# The rows of `ForwardContext.shard_jacobian` [4, B]: derivatives of the merged statistics by this shard's.
# NORM_BY_NORM is 1 on the first rank alone, so that the norm's gradient counts once.
LSE_BY_LSE, LSE_BY_NEAREST, NEAREST_BY_NEAREST, NORM_BY_NORM = range(4)


def merge_nearest_negatives(shard: Shard, cosine: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the nearest of all shards' nearest negatives: its cosine, its class, and whether this rank holds it."""
    cosine, rank = shard.all_gather(cosine).max(0)
    return cosine, shard.all_gather(classes).gather(0, rank[None])[0], rank == shard.rank


def merge_top_classes(shard: Shard, cosines: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the k largest of all shards' `cosines` [B, k], and their classes."""
    all_cosines, all_classes = (shard.all_gather(values).transpose(0, 1).flatten(1) for values in (cosines, classes))
    cosines, order = all_cosines.topk(cosines.shape[1])
    return cosines, all_classes.gather(1, order)


def merge_forward_results(context: ForwardContext) -> None:
    """Fills in the LSE and NEAREST statistics. Every shard's nearest negative but the nearest of all joins the LSE."""
    args, result, shard, row_stats = context.args, context.result, context.shard, context.batch.row_stats
    local_class = get_center_classes(args, result.nearest_center)
    cosine, context.nearest_class, is_local = merge_nearest_negatives(shard, result.nearest_cosine, local_class)
    row_stats[NEAREST], context.batch.center_indices[NEAREST - TARGET] = cosine, result.nearest_center
    value, slope, _ = transform_negative_logits(args, result.nearest_cosine.clamp_min(-1)[:, None])
    is_excluded = is_local | (result.nearest_center < 0)
    logit = (args.scale * value[:, 0]).masked_fill(is_excluded, 0 if args.sum_logits else -math.inf)
    if args.sum_logits:
        row_stats[LSE] = shard.all_reduce_(result.lse + logit)
        lse_by_lse, lse_by_logit = torch.ones_like(logit), (~is_excluded).to(logit.dtype)
    else:
        row_stats[LSE] = shard.all_gather(torch.logaddexp(result.lse, logit)).logsumexp(0)
        lse_by_lse, lse_by_logit = compute_probabilities(torch.stack([result.lse, logit]), row_stats[LSE]).unbind()
    if result.bias_grad is not None:
        shard.all_reduce_(result.bias_grad)
    lse_by_nearest = lse_by_logit * args.scale if slope is None else lse_by_logit * args.scale * slope[:, 0]
    context.shard_jacobian = torch.stack(
        [lse_by_lse, lse_by_nearest, is_local.to(logit.dtype), torch.full_like(logit, shard.rank == 0)]
    )


def apply_shard_jacobian_(stat_grads: Tensor, jacobian: Tensor) -> None:
    """Turns the gradients of the merged statistics into those of this shard's."""
    stat_grads[NEAREST] = (
        stat_grads[LSE] * jacobian[LSE_BY_NEAREST] + stat_grads[NEAREST] * jacobian[NEAREST_BY_NEAREST]
    )
    stat_grads[LSE] *= jacobian[LSE_BY_LSE]
    stat_grads[NORM] *= jacobian[NORM_BY_NORM]
