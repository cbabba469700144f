"""The arguments and results of a backend's functions.

The forward pass visits the classes in chunks. For each sample it finds the nearest negative class, and computes the
log-sum-exp (LSE) of the other negatives' logits. The nearest negative is left out of the sum, not subtracted from it,
because RepFace replaces that largest term. The pass also multiplies each chunk's exponentials with its centers, so the
gradient of the embeddings needs no second pass.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.ops.margin_softmax.per_sample import LSE, NEAREST, TARGET, PreparedBatch

NUM_TENSOR_ARGS = 8
IDENTITY, MV_SOFTMAX, CURRICULAR_FACE, CIRCLE, SPHEREFACE2 = range(5)  # the values of `ForwardArgs.transform`
MIN_POWER_BASE = 1e-30  # of (c + 1) / 2, whose logarithm must be finite


class ForwardArgs(NamedTuple):
    """The inputs of one forward pass. The first `NUM_TENSOR_ARGS` fields are tensors or None.

    A negative's logit is `scale` times H(cosine): see `transform_negative_logits`. The scalar tensors are copies, so a
    setting that changes before the backward pass does not affect them.
    """

    x_normalized: Tensor  # [B, D]
    x_compute: Tensor  # [B, D], `x_normalized` in the dtype of the matmuls
    labels: Tensor  # [B], the class to exclude from each sample's negatives, or -1
    weight: Tensor  # [classes on this rank * sub_centers, D]
    scale: Tensor
    sampled_classes: Tensor | None  # ascending rank-local class indices; None visits all classes
    mining_threshold: Tensor | None  # [B]; +inf disables mining for a sample, and None for all
    transform_parameters: Tensor | None  # None for IDENTITY
    backend: str
    sub_centers: int
    class_start: int  # the global index of this rank's first class
    max_workspace: int  # bytes
    is_workspace_strict: bool  # the user set `max_workspace`; a large batch may exceed the default
    transform: int = IDENTITY  # the kind of H
    interclass_threshold: float | None = None
    sum_logits: bool = False  # compute the sum of the logits instead of their LSE, for label smoothing and SphereFace2

    @property
    def num_sampled_classes(self) -> int:
        """The number of classes to visit."""
        if self.sampled_classes is None:
            return self.weight.shape[0] // self.sub_centers
        return self.sampled_classes.shape[0]

    def select_samples(self, indices: Tensor) -> "ForwardArgs":
        """The arguments of a search for the samples at `indices`. A search transforms no logits."""
        return self._replace(
            x_normalized=self.x_normalized[indices],
            x_compute=self.x_compute[indices],
            labels=self.labels[indices],
            mining_threshold=None,
            transform_parameters=None,
            transform=IDENTITY,
        )


class RequestedOutputs(NamedTuple):
    """The optional fields of `ForwardResult` to compute."""

    grad_x: bool = False
    exp_cache: bool = False
    center_sum: bool = False
    checksums: bool = False
    logit_sum: bool = False  # on the native backend only
    bias_grad: bool = False  # for SPHEREFACE2 only


class ForwardResult(NamedTuple):
    """The outputs of one forward pass. A field that was not requested is empty or None."""

    lse: Tensor  # [B], over all negatives but the nearest
    nearest_cosine: Tensor  # [B]; -inf for a sample with no negative
    nearest_center: Tensor  # [B], the nearest negative's row of `weight`, or -1
    grad_x: Tensor  # [B, D], d lse / d x_normalized
    center_sum: Tensor  # [D], the sum of the normalized centers
    exp_cache: Tensor  # bytes that the weight gradient reuses: see workspace.py
    checksums: Tensor  # [num_sampled_classes * sub_centers]: see checksums.py
    logit_sum: Tensor | None = None  # [B], the value of `lse` under `ForwardArgs.sum_logits`
    logit_sum_grad_x: Tensor | None = None  # the same for `grad_x`
    bias_grad: Tensor | None = None  # [B], the sum of dH/db over all negatives, including the nearest


class GradientRecord(NamedTuple):
    """What a backward pass leaves for the weight gradient: O(BD) numbers, the cache and the checksums."""

    args: ForwardArgs
    lse: Tensor
    exp_cache: Tensor
    checksums: Tensor  # empty unless the gradient is deferred to a fused optimizer
    center_indices: Tensor  # [P, B], as in `PreparedBatch`
    stat_grads: Tensor  # [2 + P, B], the gradient of `PreparedBatch.row_stats`
    center_sum_grad: Tensor | None = None  # [D]
    logit_sum_grad: Tensor | None = None  # [B]

    def multiply_by(self, factor: Tensor | float) -> "GradientRecord":
        return self._replace(
            stat_grads=self.stat_grads * factor,
            center_sum_grad=None if self.center_sum_grad is None else self.center_sum_grad * factor,
            logit_sum_grad=None if self.logit_sum_grad is None else self.logit_sum_grad * factor,
        )

    def drop_cache(self) -> "GradientRecord":
        return self._replace(exp_cache=self.exp_cache.new_empty(0))


def allocate_result(
    args: ForwardArgs, requested: RequestedOutputs, exp_cache: Tensor, out: PreparedBatch | None = None
) -> ForwardResult:
    """Given `out`, the first three results are views of it."""
    x, (batch_size, embedding_size) = args.x_normalized, args.x_normalized.shape
    gradient_shape = (batch_size, embedding_size) if requested.grad_x else (0,)
    return ForwardResult(
        lse=x.new_empty(batch_size) if out is None else out.row_stats[LSE],
        nearest_cosine=x.new_empty(batch_size) if out is None else out.row_stats[NEAREST],
        nearest_center=args.labels.new_empty(batch_size) if out is None else out.center_indices[NEAREST - TARGET],
        grad_x=x.new_empty(gradient_shape),
        center_sum=x.new_empty(embedding_size if requested.center_sum else 0),
        exp_cache=exp_cache,
        checksums=x.new_empty(args.num_sampled_classes * args.sub_centers if requested.checksums else 0),
        logit_sum=x.new_empty(batch_size) if requested.logit_sum else None,
        logit_sum_grad_x=x.new_empty(gradient_shape) if requested.logit_sum else None,
        bias_grad=x.new_empty(batch_size) if requested.bias_grad else None,
    )


def store_result(result: ForwardResult, out: PreparedBatch) -> None:
    out.row_stats[LSE], out.row_stats[NEAREST] = result.lse, result.nearest_cosine
    out.center_indices[NEAREST - TARGET] = result.nearest_center


def find_sampled_indices(args: ForwardArgs, classes: Tensor, class_start: int = 0) -> Tensor:
    """Maps `classes - class_start` to indices into the visited classes. An unvisited class maps to one out of range."""
    classes, sampled_classes = classes - class_start if class_start else classes, args.sampled_classes
    if sampled_classes is None:
        return classes
    indices = torch.searchsorted(sampled_classes, classes.contiguous()).clamp_max_(sampled_classes.shape[0] - 1)
    return indices.masked_fill_(sampled_classes[indices] != classes, -1)


def get_center_classes(args: ForwardArgs, center_indices: Tensor) -> Tensor:
    """Maps rows of `args.weight` to global class indices. -1 maps to -1."""
    if args.sub_centers == 1 and args.class_start == 0:
        return center_indices
    return torch.where(center_indices < 0, -1, center_indices // args.sub_centers + args.class_start)


def search_masked_samples(
    search: Callable[[ForwardArgs], tuple[Tensor, Tensor]], args: ForwardArgs, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The cosines and classes that `search` finds for the samples in `mask`; -inf and -1 for the others."""
    if mask is None:
        return search(args)
    if not mask.is_cpu or torch.compiler.is_compiling():  # the number of samples must not reach the host
        cosines, classes = search(args)
        return cosines.masked_fill(~mask, -math.inf), classes.masked_fill(~mask, -1)
    cosines, classes = args.x_normalized.new_full(mask.shape, -math.inf), torch.full_like(args.labels, -1)
    if len(indices := mask.nonzero()[:, 0]):
        cosines[indices], classes[indices] = search(args.select_samples(indices))
    return cosines, classes


class NegativeLogits(NamedTuple):
    values: Tensor  # H(c)
    slopes: Tensor | None  # dH/dc; None if H(c) = c
    bias_slopes: Tensor | None = None  # dH/db, for SPHEREFACE2


def transform_negative_logits(args: ForwardArgs, cosines: Tensor, batch_dim: int = 0) -> NegativeLogits:
    """H for `cosines` [B, n], or [n, B] if `batch_dim` is 1. It is c where none of these applies:

    transform        parameters  H
    MV_SOFTMAX       t           t c + t - 1, where c > mining_threshold
    CURRICULAR_FACE  t           c (t + c), where c > mining_threshold
    CIRCLE           m           relu(c + m) (c - m), with no gradient through the relu
    SPHEREFACE2      a, b, t     softplus(a ((c + 1) / 2)^t + b)
    any                          0, where c > interclass_threshold
    """
    values, slopes, threshold, parameters = cosines, None, args.mining_threshold, args.transform_parameters
    if parameters is not None and args.transform == SPHEREFACE2:
        (a, b, t), base = parameters.unbind(), ((cosines + 1) / 2).clamp_min(MIN_POWER_BASE)
        factor = a * ((t - 1) * base.log()).exp()
        logits = torch.addcmul(b, factor, base)
        probabilities = logits.sigmoid()
        return NegativeLogits(F.softplus(logits, threshold=40), probabilities * factor * (t / 2), probabilities)
    if parameters is not None and args.transform == CIRCLE:
        slopes = (cosines.detach() + parameters).relu_()
        values = slopes * (cosines - parameters)
    elif parameters is not None and threshold is not None:
        is_hard = (cosines > (threshold if batch_dim else threshold[:, None])).to(cosines.dtype)
        if args.transform == CURRICULAR_FACE:
            gain = (cosines + (parameters - 1)).mul_(is_hard).add_(1)
            values, slopes = cosines * gain, torch.addcmul(gain, is_hard, cosines)
        else:
            gain = is_hard.mul_(parameters - 1)
            slopes = gain + 1
            values = torch.addcmul(gain, cosines, slopes)
    if args.interclass_threshold is not None:
        mask = (cosines <= args.interclass_threshold).to(cosines.dtype)
        values, slopes = values * mask, mask if slopes is None else slopes * mask
    return NegativeLogits(values, slopes)


def compute_probabilities(logits: Tensor, lse: Tensor) -> Tensor:
    """exp(logits - lse), the derivative of `lse` by `logits`; 0 if the sum under `lse` is empty."""
    return (logits - lse.nan_to_num(math.nan, neginf=math.inf)).exp_()
