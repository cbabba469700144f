"""The stages of one call of a head: `prepare_context`, `begin_training`, `run_forward`, `count_call`, `compute_loss`.

They translate the head's options and running state into the arguments of `ops.margin_softmax`.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.distributed import AllGatherEmbeddings, BatchExchange, SelectLocalLosses, Shard, get_shard_range
from fastloss.native.per_sample import are_kernels_available
from fastloss.nn.margins import AdaFace, BatchStatistics, Circle, move_scalar
from fastloss.nn.mining import CurricularFace, InterTopK, MVSoftmax
from fastloss.nn.replay import CallHistory, guard_against_replay
from fastloss.nn.validation import Options
from fastloss.ops.margin_softmax import function, kernels, per_sample, sampling
from fastloss.ops.margin_softmax.args import CIRCLE, CURRICULAR_FACE, MV_SOFTMAX, ForwardArgs
from fastloss.ops.margin_softmax.backends import get_backend
from fastloss.ops.margin_softmax.context import ForwardContext, LossWeights, TopNegatives
from fastloss.ops.margin_softmax.loss import apply_margin, reduce_weighted_losses
from fastloss.ops.margin_softmax.per_sample import NORM, TARGET
from fastloss.ops.margin_softmax.workspace import get_default_workspace
from fastloss.ops.rng import RngState


class TrainingState(NamedTuple):
    """The access of one training call to running state.

    All replicas decide from the same samples, so that their state stays equal. Each decision is stored in `decisions`,
    where an activation checkpoint's replay finds it.
    """

    rng: RngState
    decisions: dict[str, Any]
    replicas: BatchExchange | None  # None without replicas, and in a replay
    labels: Tensor  # these two are of all replicas
    target_cosine: Tensor


def prepare_context(
    options: Options,
    backend: str,
    shard: Shard,
    exchange: BatchExchange | None,
    scale: Tensor,
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor | LossWeights | None,
    compute_dtype: torch.dtype,
    num_soft_classes: int | None = None,
    deferred_grad_id: int | None = None,
) -> ForwardContext:
    """Gathers the shards' batches, normalizes them, and computes the labels' cosines. It changes no state.

    Without `labels`, every class is a negative. `num_soft_classes` is None unless RepFace corrects the labels.
    """
    is_corrected, mining, is_compiling = num_soft_classes is not None, options.mining, torch.compiler.is_compiling()
    if scale.requires_grad and (
        is_corrected
        or options.label_smoothing
        or isinstance(mining, MVSoftmax | CurricularFace)
        or options.margin.transforms_negatives
    ):
        raise ValueError(
            "a learned scale cannot be used with RepFace, label_smoothing, MVSoftmax, CurricularFace, Circle or "
            "SphereFace2"
        )
    has_labels, ignore_index, loss_weights, local_range = labels is not None, options.ignore_index, None, None
    if exchange is not None:
        embeddings, local_range = AllGatherEmbeddings.apply(embeddings, exchange), exchange.local_range
    if isinstance(labels, LossWeights):
        loss_weights, labels, ignore_index = labels, labels.labels[0], -1
    elif labels is None:  # any valid label will do, so that no sample is ignored
        labels, ignore_index = embeddings.new_zeros(len(embeddings), dtype=torch.int64), -1
    elif exchange is not None:
        labels = exchange.all_gather(labels)
    if embeddings.shape[0] == 0:  # padded with one ignored sample
        embeddings, labels, local_range = F.pad(embeddings, (0, 0, 0, 1)), labels.new_full((1,), ignore_index), (0, 0)

    num_extra_classes = (num_soft_classes or 0) + (mining.k if isinstance(mining, InterTopK) else 0)
    shares_forward = False
    if loss_weights is not None and not is_corrected and _can_share_forward(options, backend, loss_weights):
        shares_forward, num_extra_classes = True, len(loss_weights.labels) - 1
    use_kernels = backend in ("native", "triton") and not is_compiling and are_kernels_available(weight.device)
    detached_weight = weight.detach()
    batch = (kernels if use_kernels else per_sample).prepare_batch(
        embeddings.detach(),
        labels,
        detached_weight,
        options.sub_centers,
        shard.start,
        shard.num_classes,
        ignore_index,
        num_extra_classes,
        compute_dtype,
    )
    if exchange is not None:
        shard.all_reduce_(batch.row_stats[TARGET])
    args = ForwardArgs(
        x_normalized=batch.x_normalized,
        x_compute=batch.x_compute,
        labels=batch.labels if has_labels else torch.full_like(batch.labels, -1),
        weight=detached_weight,
        scale=_copy_setting(scale.detach() if scale.requires_grad else scale, batch.x_normalized),
        sampled_classes=None,
        mining_threshold=None,
        transform_parameters=None,
        backend=backend,
        sub_centers=options.sub_centers,
        class_start=shard.start,
        max_workspace=options.max_workspace or get_default_workspace(weight),
        is_workspace_strict=options.max_workspace is not None,
        interclass_threshold=options.interclass_threshold,
    )
    # Rejects too small a workspace before any state changes. In a graph, a plan would fix the batch size.
    if args.is_workspace_strict and backend != "reference" and not is_compiling:
        get_backend(backend).plan_chunks(args, 0)
    return ForwardContext(
        embeddings=embeddings,
        weight=weight,
        batch=batch,
        args=args,
        shard=shard,
        exchange=exchange,
        local_range=local_range,
        use_kernels=use_kernels,
        margin=options.margin,
        label_smoothing=options.label_smoothing,
        loss_weights=loss_weights,
        shares_forward=shares_forward,
        num_soft_classes=num_soft_classes,
        learned_scale=scale.to(batch.x_normalized) if scale.requires_grad else None,
        deferred_grad_id=deferred_grad_id,
        num_sampled_classes=shard.num_classes,
    )


def _can_share_forward(options: Options, backend: str, weights: LossWeights) -> bool:
    """Whether the forward pass of each sample's first label serves the others. With mining, each has its own H."""
    is_plain = (
        options.mining is None and options.interclass_threshold is None and not options.margin.transforms_negatives
    )
    has_weighted_smoothing = options.label_smoothing > 0 and weights.class_weights is not None
    return len(weights.labels) > 1 and backend != "reference" and is_plain and not has_weighted_smoothing


def _copy_setting(setting: Tensor, like: Tensor) -> Tensor:
    """A copy for this call, which a change of the setting before the backward pass does not affect."""
    return move_scalar(setting, like).to(like.dtype, copy=True)


def set_transform(context: ForwardContext, transform: int, parameters: Tensor) -> None:
    """Sets the kind of H, and a copy of its parameters."""
    parameters = _copy_setting(parameters, context.args.x_normalized)
    context.args = context.args._replace(transform=transform, transform_parameters=parameters)


def begin_training(
    context: ForwardContext, rng: RngState, history: CallHistory | None = None, replica_group: Any = None
) -> TrainingState:
    """For a training call that samples classes or uses running state."""
    batch = context.batch
    decisions = {} if history is None or torch.compiler.is_compiling() else history.get_decisions(batch)
    labels, target_cosine = batch.labels, batch.row_stats[TARGET]
    if replica_group is None or decisions:
        return TrainingState(rng, decisions, None, labels, target_cosine)
    replicas = BatchExchange(replica_group, labels.shape[0])
    return TrainingState(rng, decisions, replicas, replicas.all_gather(labels), replicas.all_gather(target_cosine))


def _observe_batch(context: ForwardContext, options: Options, training: TrainingState | None) -> tuple[Any, Any]:
    """Returns the margin's `batch_values` and CurricularFace's t, each of which may be None."""
    margin, mining, norms = options.margin, options.mining, context.batch.row_stats[NORM]
    replicas = None if training is None else training.replicas
    if replicas is not None:
        norms = replicas.all_gather(norms)

    def get_statistics() -> BatchStatistics:
        if training is None:
            return BatchStatistics(
                norms, context.batch.row_stats[TARGET], torch.zeros_like(norms, dtype=torch.bool), None
            )
        mask = per_sample.get_update_mask(training.labels, training.target_cosine)
        return BatchStatistics(norms, training.target_cosine, mask, training.rng)

    batch_values: Tensor | None
    if context.use_kernels and training is not None and type(margin) is AdaFace and margin.mean.device == norms.device:
        batch_values = kernels.observe_adaface(
            training.labels, norms, training.target_cosine, margin._h, margin.mean, margin.std
        )
    else:
        batch_values = margin.observe_batch(get_statistics())
    if replicas is not None and batch_values is not None:
        batch_values = replicas.select_local(batch_values)
    return batch_values, mining.observe_batch(get_statistics()) if isinstance(mining, CurricularFace) else None


def _sample_classes(context: ForwardContext, sample_rate: float, rng: RngState, required_classes: Tensor) -> None:
    shard = context.shard
    ranges = [get_shard_range(shard.num_classes, rank, shard.world_size) for rank in range(shard.world_size)]
    sizes = [sampling.get_sample_size(stop - start, sample_rate, required_classes.numel()) for start, stop in ranges]
    required_classes = required_classes - shard.start if shard.start else required_classes
    arguments = required_classes, shard.stop - shard.start, sizes[shard.rank]
    if torch.compiler.is_compiling():
        sampled_classes = sampling.sample_classes_op(*rng, *arguments)
    else:
        draw_mask = (kernels if context.use_kernels else sampling).draw_optional_mask
        sampled_classes = sampling.sample_classes(rng, *arguments, draw_mask)
    context.args, context.num_sampled_classes = context.args._replace(sampled_classes=sampled_classes), sum(sizes)


def run_forward(
    context: ForwardContext, options: Options, training: TrainingState | None, extra_classes: Tensor | None = None
) -> None:
    """Updates the margin's state, samples the classes, and runs the forward pass over them.

    The sample includes the labels, and `extra_classes` [n, B].
    """
    decisions, mining, curricular_t = {} if training is None else training.decisions, options.mining, None
    if options.list_batch_observers():
        if "observations" not in decisions:
            decisions["observations"] = _observe_batch(context, options, training)
        context.margin_batch_values, curricular_t = decisions["observations"]
    if training is not None and options.sample_rate < 1:
        if "calls" not in decisions:  # the sample itself is too large to keep for every call in the history
            decisions["calls"] = training.rng.calls.clone()
        labels = context.batch.labels[None] if context.loss_weights is None else context.loss_weights.labels
        required_classes = labels if extra_classes is None else torch.cat([labels, extra_classes])
        _sample_classes(context, options.sample_rate, RngState(training.rng.seed, decisions["calls"]), required_classes)
    if isinstance(mining, MVSoftmax):
        set_transform(context, MV_SOFTMAX, mining._t)
    elif curricular_t is not None:
        set_transform(context, CURRICULAR_FACE, curricular_t)
    elif isinstance(options.margin, Circle):
        set_transform(context, CIRCLE, options.margin._m)
    _run_mined_forward(context, options)


def _run_mined_forward(context: ForwardContext, options: Options) -> None:
    """The part of `run_forward` that depends on `context.batch.labels`."""
    if context.args.transform in (MV_SOFTMAX, CURRICULAR_FACE):
        context.args = context.args._replace(mining_threshold=_compute_mining_threshold(context))
    function.run_forward(context)
    if isinstance(mining := options.mining, InterTopK):
        classes = function.find_top_classes(context, mining.k + 1)[1].T
        is_after_label = (classes == context.args.labels).cumsum(0)[:-1] > 0
        angle = _copy_setting(mining._m, context.args.x_normalized)
        context.top_negatives = TopNegatives(
            torch.where(is_after_label, classes[1:], classes[:-1]).contiguous(),
            angle if context.is_mining is None else angle * context.is_mining,
        )


def _compute_mining_threshold(context: ForwardContext) -> Tensor:
    """Each label's cosine with its margin, or +inf while mining is off."""
    batch = context.batch
    if context.use_kernels:
        margin = context.margin.get_kernel_margin(batch.x_normalized)
        if margin is not None:
            return kernels.compute_mining_threshold(context, margin)
    threshold = apply_margin(context, batch.row_stats[TARGET], batch.labels, batch.row_stats[NORM]).detach()
    return threshold if context.is_mining is None else threshold.masked_fill(~context.is_mining, math.inf)


def count_call(context: ForwardContext, training: TrainingState) -> None:
    """Increments the head's `calls`, which advances its random numbers. A replay is not counted."""
    if "is_counted" not in training.decisions:
        training.decisions["is_counted"], ops = True, kernels if context.use_kernels else per_sample
        ops.increment_calls(training.rng.calls, training.labels, training.target_cosine)
        guard_against_replay(training.rng.calls)


def _compute_other_label_losses(context: ForwardContext, options: Options, labels: Tensor) -> Tensor:
    """Reuses `context` for a forward pass with other labels of the same samples."""
    args, num_extra_classes = context.args, options.mining.k if isinstance(options.mining, InterTopK) else 0
    batch = (kernels if context.use_kernels else per_sample).prepare_batch(
        context.embeddings.detach(),
        labels,
        args.weight,
        args.sub_centers,
        args.class_start,
        context.shard.num_classes,
        -1,
        num_extra_classes,
        args.x_compute.dtype,
    )
    context.shard.all_reduce_(batch.row_stats[TARGET])
    context.batch, context.correction = batch, None
    context.args = args._replace(x_normalized=batch.x_normalized, x_compute=batch.x_compute, labels=batch.labels)
    _run_mined_forward(context, options)
    return function.compute_loss(context, "none")


def compute_loss(context: ForwardContext, options: Options) -> Tensor:
    """The reduced loss, or the losses of this rank's samples. It may overwrite the results in `context`."""
    if (weights := context.loss_weights) is None:
        loss = function.compute_loss(context, options.reduction)
    else:
        losses = function.compute_loss(context, "none")
        if not context.shares_forward:
            factor = 1 if context.correction is None else context.correction.sample_weights
            others = [factor * _compute_other_label_losses(context, options, labels) for labels in weights.labels[1:]]
            losses = torch.stack([losses, *others])
        loss = reduce_weighted_losses(losses, weights, options.reduction, options.label_smoothing > 0)
    if options.reduction != "none" or context.local_range is None:
        return loss
    if context.exchange is None or not any(context.exchange.batch_sizes):
        return loss[:0]
    return SelectLocalLosses.apply(loss, context.exchange)
