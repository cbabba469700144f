"""The functional form of the margin softmax loss."""

from typing import Any

import torch
from torch import Tensor

from fastloss.checks import NUMBERS, check_float, check_tensor, check_values, select_transform_backend
from fastloss.distributed import BatchExchange, Shard
from fastloss.nn import self_test, step, transforms
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.nn.margins import ArcFace, Margin
from fastloss.nn.mining import Mining
from fastloss.nn.replay import is_replaying
from fastloss.nn.stateful import Stateful, check_length
from fastloss.nn.validation import Options, check_matrix, parse_embeddings, parse_labels, parse_weights
from fastloss.ops.margin_softmax.backends import device_guard, select_backend
from fastloss.ops.rng import RngState, draw_seed
from fastloss.torch_internals import assert_async, is_transform_active

_DEFAULT_MARGIN = ArcFace(0.5)  # private, so never modified


def margin_softmax_loss(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    margin: Margin = _DEFAULT_MARGIN,
    scale: float | Tensor = 64.0,
    mining: Mining | None = None,
    sub_centers: int = 1,
    sample_rate: float = 1.0,
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    sample_weights: Tensor | None = None,
    label_weights: Tensor | None = None,
    interclass_threshold: float | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    compute_dtype: torch.dtype | None = None,
    max_workspace: int | None = None,
    process_group: Any = None,
    backend: str = "auto",
) -> Tensor:
    """The functional form of `MarginSoftmaxLoss`, for class centers that the caller owns.

    It is a training call unless `margin` is in eval(). Random draws are seeded from PyTorch's generator.

    Args:
        embeddings: [B, D] or [B, 1, D].
        weight: the centers, [classes * sub_centers, D]; with `process_group`, those of this rank's classes.
        labels: [B] or [B, 1], of any integer dtype.
        scale: the factor from cosines to logits: a number, or a 0-dimensional tensor, which may require grad.
        sample_weights, label_weights: as in a call of `MarginSoftmaxLoss`.
        margin, mining, sub_centers, sample_rate, label_smoothing, class_weights, interclass_threshold, reduction,
            ignore_index, compute_dtype, max_workspace, process_group, backend: as for `MarginSoftmaxLoss`.
    """
    check_matrix("weight", weight, "[classes * sub_centers, embedding_size]")
    embeddings = parse_embeddings(embeddings, weight)
    options = Options(
        margin=margin,
        mining=mining,
        sub_centers=sub_centers,
        sample_rate=sample_rate,
        label_smoothing=label_smoothing,
        interclass_threshold=interclass_threshold,
        reduction=reduction,
        ignore_index=ignore_index,
        compute_dtype=compute_dtype,
        max_workspace=max_workspace,
        backend=backend,
    ).validate(process_group is not None)
    shard = _infer_shard(weight, options.sub_centers, process_group)
    if is_transformed := is_transform_active():
        transforms.check_call(shard.world_size > 1, _list_state_users(margin, mining))
        options = options._replace(backend=select_transform_backend(options.backend))
    exchange = BatchExchange(shard.group, len(embeddings)) if shard.world_size > 1 else None
    if class_weights is not None:
        check_tensor("class_weights", class_weights, NUMBERS)
        check_length("class_weights", class_weights, shard.num_classes)
        class_weights = parse_weights("class_weights", class_weights, weight[:1, 0].expand(shard.num_classes))
    targets = parse_labels(
        embeddings, labels, label_weights, sample_weights, class_weights, exchange, options, shard.num_classes
    )
    if isinstance(scale, Tensor):
        if scale.ndim != 0:
            raise ValueError(f"scale must be a number or a 0-dimensional tensor, got {scale!r}")
        if is_transformed:
            check_values("scale", scale, (scale > 0) & scale.isfinite(), "finite and above 0")
            scale = scale.to(weight.device, non_blocking=scale.is_cpu)
        elif scale.is_cpu and not torch.compiler.is_compiling():
            check_float("scale", scale.item(), 0, exclude_low=True)
        else:
            assert_async(scale > 0, "scale must be above 0")
    else:
        scale = torch.full((), check_float("scale", scale, 0, exclude_low=True), dtype=torch.float64)
    if is_replaying() and _list_state_users(margin, mining):
        raise RuntimeError(
            "activation checkpointing would update the state of margin or mining twice; use MarginSoftmaxLoss"
        )
    compute_dtype = options.get_compute_dtype(embeddings, weight)
    if torch.compiler.is_compiling():
        backend = select_backend(options.backend, weight, embeddings.dtype, compute_dtype)
    else:
        batch_size = len(embeddings) if exchange is None else sum(exchange.batch_sizes)
        dtypes = embeddings.dtype, compute_dtype
        backend = self_test.resolve_backend(options, shard, weight, batch_size, dtypes, MarginSoftmaxLoss)
    seed = None
    if margin.training and (sample_rate < 1 or type(margin).observe_batch is not Margin.observe_batch):
        seed = shard.all_gather(draw_seed(weight.device))[0]
    with device_guard(weight.device):
        context = step.prepare_context(
            options, backend, shard, exchange, scale, embeddings, weight, targets, compute_dtype
        )
        training = None
        if margin.training:
            seed = context.batch.labels if seed is None else seed  # a placeholder, which nothing reads
            training = step.begin_training(context, RngState(seed, seed))
        step.run_forward(context, options, training)
        return step.compute_loss(context, options)


def _list_state_users(*modules: Stateful | None) -> list[str]:
    """The type names of the `modules` that have running state and are in training mode."""
    return [
        type(module).__name__
        for module in modules
        if module is not None and module.training and len(module.state_specs) > len(module.get_per_class_names())
    ]


def _infer_shard(weight: Tensor, sub_centers: int, group: Any) -> Shard:
    num_classes = num_local_classes = weight.shape[0] // sub_centers
    if group is not None:
        num_classes = int(Shard.from_group(2**62, group).all_reduce_(torch.full((), num_classes, device=weight.device)))
    if weight.shape[0] % sub_centers or num_classes < 2:
        raise ValueError(f"weight must have {sub_centers} rows for each of 2 or more classes, got {weight.shape[0]}")
    shard = Shard.from_group(num_classes, group)
    if (expected := shard.stop - shard.start) != num_local_classes:
        raise ValueError(
            f"weight must hold {expected} of the {num_classes} classes on this rank, got {num_local_classes}"
        )
    return shard
