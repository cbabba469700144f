"""The definition of the loss in dense PyTorch, against which the backends are tested. It is differentiable twice.

The symbols are those of docs/reference.md: c for cosines, z for logits, q for targets, and e for one-hot vectors.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.ops.margin_softmax.args import CIRCLE, CURRICULAR_FACE, MIN_POWER_BASE, ForwardArgs
from fastloss.ops.margin_softmax.context import ForwardContext
from fastloss.ops.margin_softmax.loss import apply_margin
from fastloss.ops.margin_softmax.per_sample import EPSILON, compute_sine


def _normalize_rows(vectors: Tensor) -> tuple[Tensor, Tensor]:
    is_zero = (vectors == 0).all(1, keepdim=True)
    norms = vectors.masked_fill(is_zero, 1).norm(dim=1, keepdim=True)
    return (vectors / norms.clamp_min(EPSILON)).masked_fill(is_zero, 0), norms.masked_fill(is_zero, 0)[:, 0]


def _compute_cosines(args: ForwardArgs, x_normalized: Tensor, weight: Tensor) -> Tensor:
    """[B, visited classes]."""
    centers, dtype = weight.unflatten(0, (-1, args.sub_centers)), args.x_compute.dtype
    centers = (centers if args.sampled_classes is None else centers[args.sampled_classes]).flatten(0, 1)
    centers = _normalize_rows(centers.to(x_normalized.dtype))[0]
    cosines = (x_normalized.to(dtype) @ centers.to(dtype).T).to(x_normalized.dtype)
    return cosines.unflatten(1, (-1, args.sub_centers)).max(2).values


def _make_one_hot(args: ForwardArgs, classes: Tensor) -> Tensor:
    if args.sampled_classes is None:
        return classes[..., None] == torch.arange(args.num_sampled_classes, device=classes.device)
    return classes[..., None] == args.sampled_classes


def _transform_negatives(args: ForwardArgs, c: Tensor, g: Tensor) -> Tensor:
    """H(c; g). An infinite `mining_threshold` turns mining off."""
    h, t = c, args.transform_parameters
    if args.transform == CIRCLE and t is not None:
        h = (c + t).relu().detach() * (c - t)
    elif args.mining_threshold is not None and t is not None:
        is_hard = (c > g) & args.mining_threshold[:, None].isfinite()
        h = torch.where(is_hard, c * (t + c) if args.transform == CURRICULAR_FACE else t * c + t - 1, c)
    return h if args.interclass_threshold is None else h.masked_fill(c > args.interclass_threshold, 0)


def _compute_top_k_penalty(args: ForwardArgs, c: Tensor, e_y: Tensor, k: int, m: Tensor) -> Tensor:
    """cos(theta - m) - c for each sample's k nearest negatives."""
    is_top = torch.zeros_like(c).scatter(1, (c - 3 * e_y).topk(min(k, c.shape[1] - 1)).indices, 1)
    return is_top * (c <= (args.interclass_threshold or 2)) * (c * m.cos() + compute_sine(c) * m.sin() - c)


def _compute_binary_losses(context: ForwardContext, c: Tensor, e_y: Tensor) -> Tensor:
    """SphereFace2: a weighted binary cross-entropy for each class."""
    assert context.binary_loss is not None
    s, b, w, m, t = context.binary_loss
    g = 2 * ((c + 1) / 2).clamp_min(MIN_POWER_BASE) ** t - 1
    positive, negative = F.softplus(-s * (g - m) - b, threshold=40), F.softplus(s * (g + m) + b, threshold=40)
    return (w * e_y * positive + (1 - w) * (1 - e_y) * negative).sum(1)


def compute_sample_losses(context: ForwardContext) -> Tensor:
    args, correction, smoothing = context.args, context.correction, context.label_smoothing
    x, norms = _normalize_rows(context.embeddings.to(args.x_normalized.dtype).masked_fill(args.labels[:, None] < 0, 0))
    c = _compute_cosines(args, x, context.weight)

    def scatter_margin(classes: Tensor) -> Tensor:
        """T(c) in the columns of `classes`, and 0 elsewhere."""
        e = _make_one_hot(args, classes).to(c.dtype)
        return e * apply_margin(context, (c * e).sum(1), classes, norms)[:, None]

    e_y, g_y = _make_one_hot(args, args.labels).to(c.dtype), scatter_margin(args.labels)
    if context.binary_loss is not None:
        return _compute_binary_losses(context, c, e_y)
    h = _transform_negatives(args, c, g_y.sum(1, keepdim=True))
    if (top := context.top_negatives) is not None:
        h = h + _compute_top_k_penalty(args, c, e_y, len(top.classes), top.angle)
    z = g_y + (1 - e_y) * h
    q = (1 - smoothing) * e_y + smoothing / args.num_sampled_classes
    sample_weights = torch.ones_like(norms)
    if correction is not None:
        k, sample_weights = correction.relabel_fraction[:, None], correction.sample_weights
        p = e_n = _make_one_hot(args, context.nearest_class).to(c.dtype)
        z = z + k * (e_y * h - g_y) + k * (scatter_margin(context.nearest_class) - e_n * h)
        if correction.soft_classes is not None and correction.soft_probabilities is not None:
            p = (correction.soft_probabilities[:, :, None] * _make_one_hot(args, correction.soft_classes)).sum(0)
        q = k * e_n + correction.soft_fraction[:, None] * p
        q = q + e_y * (1 - q.sum(1, keepdim=True))
    scale = args.scale if context.learned_scale is None else context.learned_scale
    penalty = context.margin.compute_penalty(norms)
    # Without smoothing, `reduce_weighted_losses` applies the class weights.
    if smoothing and context.loss_weights is not None and context.loss_weights.class_weights is not None:
        class_weights = context.loss_weights.class_weights.to(c)
        q = q * (class_weights if args.sampled_classes is None else class_weights[args.sampled_classes])
        penalty = None if penalty is None else penalty * class_weights[args.labels]
    losses = F.cross_entropy(scale * z, q, reduction="none")
    return sample_weights * (losses if penalty is None else losses + penalty)


def find_nearest_negatives(args: ForwardArgs) -> tuple[Tensor, Tensor]:
    cosines = _compute_cosines(args, args.x_normalized, args.weight)
    cosine, indices = cosines.masked_fill(_make_one_hot(args, args.labels), -math.inf).max(1)
    return cosine, indices if args.sampled_classes is None else args.sampled_classes[indices]


def find_top_classes(args: ForwardArgs, k: int) -> tuple[Tensor, Tensor]:
    cosines, indices = _compute_cosines(args, args.x_normalized, args.weight).topk(k)
    return cosines, indices if args.sampled_classes is None else args.sampled_classes[indices]
