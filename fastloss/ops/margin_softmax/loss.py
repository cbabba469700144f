"""Each sample's loss from its `row_stats`, in PyTorch. Autograd differentiates it, so any margin works.

c_y and c_n are the cosines with the label and the nearest negative, and z_y and z_n are their logits.

Mixed labels and the inter-top-k penalty adjust the LSE by the terms of a few classes. Each term that they subtract is
at most the nearest negative's, which is not in the LSE, so the cancellation costs no accuracy that the loss needs.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.ops.margin_softmax.args import transform_negative_logits
from fastloss.ops.margin_softmax.context import BinaryLoss, ForwardContext, LossWeights, MarginRows
from fastloss.ops.margin_softmax.per_sample import EXTRA, TARGET, compute_sine, is_known_in_range


class SmoothingTerm(NamedTuple):
    """What label smoothing adds to the statistics."""

    negative_logit_sum: Tensor  # [B], each logit times its class's weight
    class_weights: Tensor | None = None
    mean_class_weight: Tensor | None = None  # over the visited classes

    def get_class_weights(self, classes: Tensor) -> Tensor | float:
        return 1.0 if self.class_weights is None else self.class_weights[classes]


def apply_margin(context: ForwardContext, cosine: Tensor, classes: Tensor, norms: Tensor) -> Tensor:
    """T(cosine). The margin gets a copy, because a user's margin may work in place."""
    rows = MarginRows(classes, norms, context.margin_batch_values)
    value = context.margin.target(cosine.clone(), rows).to(cosine.dtype)
    return value if context.margin_strength is None else cosine.lerp(value, context.margin_strength.to(cosine.dtype))


def expand_stats_to_labels(row_stats: Tensor, labels: Tensor, nearest_class: Tensor, scale: Tensor) -> Tensor:
    """Returns the [EXTRA, K, B] statistics that a forward pass for each of `labels` [K, B] would give.

    `row_stats` are those of the first label, followed by the other labels' cosines. For another label, the first one
    is the negative outside the LSE, and the nearest class joins the LSE.
    """
    (lse, norms, c_y, c_n), label_cosines = row_stats[:EXTRA].unbind(), row_stats[EXTRA - 1 :]  # row 0 is a placeholder
    is_first, is_nearest = (labels == labels[0]) | (labels < 0), labels == nearest_class
    offset = torch.maximum(lse, scale * c_n).detach()
    removed = (scale * label_cosines - offset).masked_fill(is_first | is_nearest, -math.inf).exp()
    adjusted_lse = offset + ((lse - offset).exp() + (scale * c_n - offset).exp() - removed).clamp_min(1e-3).log()
    return torch.stack(
        [
            torch.where(is_first | is_nearest, lse, adjusted_lse),
            norms.expand_as(label_cosines),
            torch.where(is_first, c_y, label_cosines),
            torch.where(is_first, c_n, c_y),
        ]
    )


def _compute_top_k_penalty(context: ForwardContext, cosines: Tensor, classes: Tensor) -> Tensor:
    """cos(theta - angle) - c for those of `classes` that are among the top negatives, and 0 for the others."""
    assert context.top_negatives is not None
    top_classes, angle = context.top_negatives
    mask = (classes[..., None, :] == top_classes).any(-2) & (classes >= 0)
    if context.args.interclass_threshold is not None:
        mask = mask & (cosines <= context.args.interclass_threshold)
    return (cosines * (angle.cos() - 1) + compute_sine(cosines) * angle.sin()).masked_fill(~mask, 0)


def _add_penalty_to_lse(
    context: ForwardContext, lse: Tensor, cosines: Tensor, classes: Tensor, penalties: Tensor, scale: Tensor
) -> Tensor:
    is_excluded = (classes == context.nearest_class) | (classes < 0)
    if context.args.interclass_threshold is not None:
        is_excluded = is_excluded | (cosines > context.args.interclass_threshold)
    before, after = ((scale * values).masked_fill(is_excluded, -math.inf) for values in (cosines, cosines + penalties))
    offset = torch.maximum(lse, after.amax(0)).clamp_min(-1e30).detach()
    total = (lse - offset).exp() + ((after - offset).exp() - (before - offset).exp()).sum(0)
    return offset + total.clamp_min(1e-3).log()


def _apply_smoothing(
    context: ForwardContext, smoothing: SmoothingTerm, losses: Tensor, z_y: Tensor, labels: Tensor
) -> Tensor:
    """As in `F.cross_entropy`, each class's part of the smoothed target has that class's weight."""
    amount, num_classes = context.label_smoothing, context.num_sampled_classes
    if smoothing.mean_class_weight is None:
        return losses + amount * (z_y - (z_y + smoothing.negative_logit_sum) / num_classes)
    label_weight = smoothing.get_class_weights(labels)
    uniform_loss = smoothing.mean_class_weight * (losses + z_y)
    uniform_loss = uniform_loss - (label_weight * z_y + smoothing.negative_logit_sum) / num_classes
    return (1 - amount) * label_weight * losses + amount * uniform_loss


def compute_sample_losses(
    context: ForwardContext, row_stats: Tensor, labels: Tensor, scale: Tensor, smoothing: SmoothingTerm | None
) -> Tensor:
    """The EXTRA statistics are the cosines of the correction's `soft_classes`, and then of the top negatives."""
    lse, norms, c_y, c_n = row_stats.unbind()[:EXTRA]
    correction, top, nearest_class = context.correction, context.top_negatives, context.nearest_class
    if top is not None:
        row_stats, top_cosines = row_stats.split_with_sizes([len(row_stats) - len(top.classes), len(top.classes)])
        penalties = _compute_top_k_penalty(context, top_cosines, top.classes)
        lse = _add_penalty_to_lse(context, lse, top_cosines, top.classes, penalties, scale)
        if smoothing is not None:
            added = (scale * penalties * smoothing.get_class_weights(top.classes)).sum(0)
            smoothing = smoothing._replace(negative_logit_sum=smoothing.negative_logit_sum + added)
    if correction is None:
        h_n = transform_negative_logits(context.args, c_n, batch_dim=1).values
        z_y = scale * apply_margin(context, c_y, labels, norms)
        z_n = scale * (h_n if top is None else h_n + _compute_top_k_penalty(context, c_n, nearest_class))
    else:
        # The label and the nearest class go through the margin together. A fraction k of it moves to the latter.
        k, pair = correction.relabel_fraction, torch.stack([labels, nearest_class])
        h = transform_negative_logits(context.args, row_stats[TARGET:], batch_dim=1).values
        if top is not None:
            classes = pair if correction.soft_classes is None else torch.cat([pair, correction.soft_classes])
            h = h + _compute_top_k_penalty(context, row_stats[TARGET:], classes)
        h_pair, h_soft = h.split_with_sizes([EXTRA - TARGET, len(row_stats) - EXTRA])
        with_margin = apply_margin(context, row_stats[TARGET:EXTRA], pair, norms)
        z_y, z_n = (scale * with_margin.lerp(h_pair, torch.stack([k, 1 - k]))).unbind()
    losses = F.softplus(torch.logaddexp(lse, z_n) - z_y, threshold=40)  # logsumexp(z) - z_y, exact when small
    if smoothing is not None:
        losses = _apply_smoothing(context, smoothing, losses, z_y, labels)
    if (penalty := context.margin.compute_penalty(norms)) is not None:
        losses = losses + (penalty if smoothing is None else penalty * smoothing.get_class_weights(labels))
    if correction is None:
        return losses
    if correction.soft_probabilities is None:
        losses = losses.addcmul(k + correction.soft_fraction, z_y - z_n)
    else:
        soft_targets = correction.soft_fraction * correction.soft_probabilities
        soft_loss = torch.linalg.vecdot(soft_targets, z_y - scale * h_soft, dim=0)
        losses = losses.addcmul(k, z_y - z_n) + soft_loss
    return (losses * correction.sample_weights).masked_fill_(correction.sample_weights == 0, 0)


def compute_binary_losses(context: ForwardContext, settings: BinaryLoss, row_stats: Tensor) -> Tensor:
    """SphereFace2's losses. The LSE statistic is the plain sum of H over all negatives but the nearest."""
    (negative_sum, norms, c_y, c_n), (scale, bias, positive_weight) = row_stats.unbind(), settings[:3]
    positive_loss = F.softplus(-scale * apply_margin(context, c_y, context.batch.labels, norms) - bias, threshold=40)
    negative_loss = negative_sum + transform_negative_logits(context.args, c_n, batch_dim=1).values
    assert context.result.bias_grad is not None
    negative_loss = negative_loss.addcmul(bias - bias.detach(), context.result.bias_grad)
    return positive_weight * positive_loss + (1 - positive_weight) * negative_loss


def reduce_losses(losses: Tensor, labels: Tensor, reduction: str) -> Tensor:
    are_all_valid = is_known_in_range(labels, 0)
    losses = losses if are_all_valid else losses.masked_fill(labels < 0, 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.mean() if are_all_valid else losses.sum() / (labels >= 0).sum().clamp_min(1)


def reduce_weighted_losses(losses: Tensor, weights: LossWeights, reduction: str, has_class_weights: bool) -> Tensor:
    """Reduces `losses` [K, B], which `has_class_weights` says include the class weights already.

    As in `F.cross_entropy`, the mean divides by the sum of the samples' class weights.
    """
    is_valid = weights.labels >= 0
    label_weights = (is_valid if weights.label_weights is None else weights.label_weights).to(losses.dtype)
    combined_weights = label_weights
    if weights.class_weights is not None:
        combined_weights = label_weights * weights.class_weights.to(losses.device)[weights.labels]
    losses = (losses * (label_weights if has_class_weights else combined_weights)).sum(0)
    if weights.sample_weights is not None:
        losses = losses * weights.sample_weights.to(losses.dtype).masked_fill(~is_valid[0], 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if weights.class_weights is None:
        return losses.sum() / is_valid[0].sum().clamp_min(1)
    total_weight = (combined_weights.sum(0) / label_weights.sum(0).clamp_min(1e-30)).sum().detach()
    return losses.sum() / total_weight.masked_fill(total_weight == 0, 1)
