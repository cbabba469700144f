"""Validate and reshape the logits, labels and weights of the ordinal losses."""

from torch import Tensor

from fastloss.arrays import TensorLike, convert_to_tensor
from fastloss.checks import FLOATS, NUMBERS, check_tensor

# (task_weights, sample_weights, class_weights, cost)
Weights = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def check_logits(logits: Tensor) -> None:
    check_tensor("logits", logits, FLOATS)
    shape = logits.shape
    if not (len(shape) == 2 or (len(shape) == 3 and shape[2] == 2)) or shape[1] == 0:
        raise ValueError(f"logits must be [N, K-1] or [N, K-1, 2] for K >= 2 ranks, got {list(shape)}")


def parse_logits(logits: TensorLike) -> Tensor:
    """Convert and validate the logits of a function that takes no labels."""
    check_logits(tensor := convert_to_tensor("logits", logits))
    return tensor


def flatten_targets(logits: Tensor, labels: Tensor, weights: Weights) -> tuple[Tensor, Tensor, Weights]:
    """Reshape the inputs to one row for each label. `labels.shape` selects the layout of `logits`."""
    task_shape = logits.shape[labels.ndim :]
    has_pairs = labels.ndim > 0 and len(task_shape) == 2 and task_shape[1] == 2
    if logits.shape[: labels.ndim] != labels.shape or not (len(task_shape) == 1 or has_pairs):
        raise ValueError(
            "logits must be [..., K-1] or [..., K-1, 2] for labels [...], one rank for each row, "
            f"got logits {list(logits.shape)} and labels {list(labels.shape)}"
        )
    task_weights, sample_weights, class_weights, cost = weights
    if sample_weights is not None:
        check_tensor("sample_weights", sample_weights, NUMBERS, logits.device)
        if sample_weights.shape not in (labels.shape, labels.shape[:1]):
            raise ValueError(
                f"sample_weights must be [N] = {list(labels.shape[:1])} or have the shape of labels, "
                f"{list(labels.shape)}, got {list(sample_weights.shape)}"
            )
        aligned_shape = (*sample_weights.shape, *[1] * (labels.ndim - sample_weights.ndim))
        sample_weights = sample_weights.reshape(aligned_shape).expand(labels.shape).flatten()
    weights = task_weights, sample_weights, class_weights, cost
    return logits.reshape(labels.numel(), *task_shape), labels.flatten(), weights


def has_label_column(logits: Tensor, labels: Tensor) -> bool:
    """Return whether `labels` is [N, 1] for logits [N, K-1] or [N, K-1, 2], and is therefore read as [N]."""
    return (logits.ndim == 2 or logits.shape[2:] == (2,)) and labels.shape == (logits.shape[0], 1)


def check_weights(logits: Tensor, weights: Weights) -> None:
    row_count, task_count = logits.shape[:2]
    expected = (
        ("task_weights", "[K-1]", (task_count,)),
        ("sample_weights", "[N]", (row_count,)),
        ("class_weights", "[K]", (task_count + 1,)),
        ("cost", "[K, K]", (task_count + 1, task_count + 1)),
    )
    for weight, (name, symbolic_shape, shape) in zip(weights, expected, strict=True):
        if weight is not None:
            check_tensor(name, weight, NUMBERS, logits.device)
            if weight.shape != shape:
                raise ValueError(
                    f"{name} must be {symbolic_shape} = {list(shape)} for logits {list(logits.shape)}, "
                    f"got {list(weight.shape)}"
                )
