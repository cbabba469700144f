"""Validates the options of a margin softmax, and the tensors of a call."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.checks import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    REDUCTIONS,
    check_choice,
    check_float,
    check_int,
    check_range,
    check_tensor,
    check_values,
)
from fastloss.distributed import BatchExchange
from fastloss.nn.margins import Margin
from fastloss.nn.mining import CurricularFace, Mining
from fastloss.ops.margin_softmax.backends import BACKEND_NAMES
from fastloss.ops.margin_softmax.context import LossWeights

LABEL_DTYPES = (*INTEGERS, torch.uint16, torch.uint32, torch.uint64)
MAX_LABELS_PER_SAMPLE = 8


class Options(NamedTuple):
    margin: Margin
    mining: Mining | None
    sub_centers: int
    sample_rate: float
    label_smoothing: float
    interclass_threshold: float | None
    reduction: str
    ignore_index: int
    compute_dtype: torch.dtype | None
    max_workspace: int | None
    backend: str

    def validate(self, is_sharded: bool) -> "Options":
        """Returns the same options, with Python numbers in place of NumPy's."""
        if not isinstance(self.margin, Margin):
            raise TypeError(f"margin must be a fastloss.Margin, such as ArcFace(0.5), got {self.margin!r}")
        if self.mining is not None and not isinstance(self.mining, Mining):
            raise TypeError(f"mining must be MVSoftmax(), CurricularFace(), InterTopK() or None, got {self.mining!r}")
        if self.mining is not None and self.margin.transforms_negatives:
            raise ValueError(
                f"mining must be None, because {self.margin!r} transforms the negatives, got {self.mining!r}"
            )
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("compute_dtype", self.compute_dtype, (None, *FLOATS))
        if is_sharded:
            check_choice("backend with a process_group", self.backend, ("auto", *BACKEND_NAMES))
        else:
            check_choice("backend", self.backend, ("auto", *BACKEND_NAMES, "reference"))
        threshold, max_workspace = self.interclass_threshold, self.max_workspace
        if threshold is not None:
            threshold = check_float("interclass_threshold", threshold, 0, 1, exclude_low=True)
        return self._replace(
            sub_centers=check_int("sub_centers", self.sub_centers, 1, 16),
            sample_rate=check_float("sample_rate", self.sample_rate, 0, 1, exclude_low=True),
            label_smoothing=check_float("label_smoothing", self.label_smoothing, 0, 1),
            interclass_threshold=threshold,
            ignore_index=check_int("ignore_index", self.ignore_index, -(2**63)),
            max_workspace=None if max_workspace is None else check_int("max_workspace", max_workspace, 1),
        )

    def get_compute_dtype(self, embeddings: Tensor, weight: Tensor) -> torch.dtype:
        """The dtype of the matmuls."""
        if self.compute_dtype is not None:
            return self.compute_dtype
        dtype, device_type = torch.promote_types(embeddings.dtype, weight.dtype), weight.device.type
        if dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
        return dtype

    def list_batch_observers(self) -> list[str]:
        """The class names of the margin and the mining, if they define `observe_batch`."""
        names = [] if type(self.margin).observe_batch is Margin.observe_batch else [type(self.margin).__name__]
        return [*names, "CurricularFace"] if isinstance(self.mining, CurricularFace) else names


def check_matrix(name: str, tensor: Any, expected_shape: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
        actual = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(f"{name} must be a floating-point tensor, got {actual}")
    if tensor.ndim != 2 or tensor.shape[1] == 0:
        raise ValueError(f"{name} must have shape {expected_shape}, got {list(tensor.shape)}")


def parse_embeddings(embeddings: Any, weight: Tensor) -> Tensor:
    """Checks `embeddings`, [B, D] or SpeechBrain's [B, 1, D], and returns them as [B, D]."""
    if isinstance(embeddings, Tensor) and embeddings.ndim == 3 and embeddings.shape[1] == 1:
        embeddings = embeddings.squeeze(1)
    check_matrix("embeddings", embeddings, "[batch, embedding_size] or [batch, 1, embedding_size]")
    if embeddings.shape[1] != weight.shape[1]:
        raise ValueError(f"embeddings must have shape [batch, {weight.shape[1]}], got {list(embeddings.shape)}")
    if embeddings.device != weight.device:
        raise ValueError(f"embeddings must be on the weight's device, {weight.device}, got {embeddings.device}")
    return embeddings


def parse_int_vector(name: str, values: Any, embeddings: Tensor) -> Tensor:
    """Checks that `values` has one integer for each of `embeddings`, and returns it as int64 [B] on their device."""
    if not isinstance(values, Tensor) or values.dtype not in LABEL_DTYPES:
        raise TypeError(f"{name} must be an integer tensor, got {getattr(values, 'dtype', type(values).__name__)}")
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or values.shape[0] != embeddings.shape[0]:
        raise ValueError(f"{name} must have shape [{embeddings.shape[0]}], like the batch, got {list(values.shape)}")
    if values.is_cpu and not embeddings.is_cpu:  # pytorch-metric-learning's trainers leave the labels on the CPU
        values = values.to(embeddings.device, non_blocking=True)
    if values.device != embeddings.device:
        raise ValueError(f"{name} must be on the embeddings' device, {embeddings.device}, got {values.device}")
    return values if values.dtype == torch.int64 else values.long()


def parse_weights(name: str, weights: Any, like: Tensor) -> Tensor:
    """Checks that `weights` has the shape of `like`, and returns it as floats on that device."""
    check_tensor(name, weights, NUMBERS)
    if weights.shape != like.shape:
        raise ValueError(f"{name} must have shape {list(like.shape)}, got {list(weights.shape)}")
    weights = weights if weights.is_floating_point() else weights.float()
    check_values(name, weights, (weights >= 0) & (weights < torch.inf), "finite and not negative")
    return weights.to(like.device, non_blocking=weights.is_cpu)


def _parse_mixed_labels(labels: Any, embeddings: Tensor) -> Tensor:
    if not isinstance(labels, Tensor) or labels.ndim != 2 or not 1 <= labels.shape[1] <= MAX_LABELS_PER_SAMPLE:
        actual = list(labels.shape) if isinstance(labels, Tensor) else type(labels).__name__
        raise ValueError(
            f"with label_weights, labels must be a tensor [batch, K] with K up to {MAX_LABELS_PER_SAMPLE}, got {actual}"
        )
    return torch.stack([parse_int_vector("labels", column, embeddings) for column in labels.unbind(1)], 1)


def _gather_shards(values: Tensor, exchange: BatchExchange | None, padding: int) -> Tensor:
    """The `values` of all shards' samples. An empty batch gets one sample, filled with `padding`."""
    if exchange is not None:
        if values.requires_grad:
            raise ValueError("a sharded head gives label_weights and sample_weights no gradient; detach them")
        values = exchange.all_gather(values.double() if values.is_floating_point() else values)
    return values if len(values) else F.pad(values, (0, 0) * (values.ndim - 1) + (0, 1), value=padding)


def parse_labels(
    embeddings: Tensor,
    labels: Tensor,
    label_weights: Tensor | None,
    sample_weights: Tensor | None,
    class_weights: Tensor | None,
    exchange: BatchExchange | None,
    options: Options,
    num_classes: int,
) -> Tensor | LossWeights:
    """Returns this rank's labels [B]; or, if the call has any weights, the labels and weights of all shards."""
    if options.margin.state_specs:
        options.margin.check_num_classes(num_classes)
    if label_weights is None:
        labels = parse_int_vector("labels", labels, embeddings)
        if sample_weights is None and class_weights is None:
            return labels
        labels = labels[:, None]
    else:
        labels = _parse_mixed_labels(labels, embeddings)
        label_weights = parse_weights("label_weights", label_weights, labels)
    if sample_weights is not None:
        sample_weights = _gather_shards(parse_weights("sample_weights", sample_weights, labels[:, 0]), exchange, 0)
    labels = _gather_shards(labels, exchange, options.ignore_index)
    is_ignored = labels == options.ignore_index
    check_range("labels", labels, num_classes, is_ignored)
    labels = labels.masked_fill(is_ignored, -1)
    if label_weights is not None:
        label_weights = _gather_shards(label_weights, exchange, 0)
        order = label_weights.masked_fill(is_ignored, -1).argsort(dim=1, descending=True, stable=True)
        labels, label_weights = labels.gather(1, order), label_weights.masked_fill(is_ignored, 0).gather(1, order).T
    return LossWeights(labels.T.contiguous(), label_weights, sample_weights, class_weights)
