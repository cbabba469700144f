"""OR-CNN, CORAL and CORN losses on integer ranks."""

from typing import ClassVar

from torch import Tensor, nn

from fastloss.arrays import TensorLike
from fastloss.checks import FLOATS, INTEGERS, check_int, check_tensor
from fastloss.native.autograd import compute_fused_loss
from fastloss.native.options import check_options, register_weights
from fastloss.ordinal.inputs import Weights, check_logits, check_weights, flatten_targets, has_label_column
from fastloss.ordinal.ranks import predict, probabilities
from fastloss.ordinal.reference import compute_ordinal_reference

_UNUSED_FLOAT_OPTIONS = (0.0, 0.0, 0.0, 0.0)  # the native ordinal kernel reads none of them


def _compute_loss(
    logits: Tensor, labels: Tensor, weights: Weights, ignore_index: int, reduction: str, backend: str, conditional: bool
) -> Tensor:
    check_options(reduction, backend)
    check_tensor("logits", logits, FLOATS)
    check_tensor("labels", labels, INTEGERS, logits.device)
    if labels.ndim != 1:
        if not has_label_column(logits, labels):
            loss = _compute_loss(
                *flatten_targets(logits, labels, weights), ignore_index, reduction, backend, conditional
            )
            return loss.view(labels.shape) if reduction == "none" else loss
        labels = labels[:, 0]
    check_logits(logits)
    if labels.shape[0] != logits.shape[0]:
        raise ValueError(f"labels must be [N] = [{logits.shape[0]}], one rank for each row, got {list(labels.shape)}")
    ignore_index = check_int("ignore_index", ignore_index, -(2**63))
    if weights[0] is not None or weights[1] is not None or weights[2] is not None or weights[3] is not None:
        check_weights(logits, weights)

    def compute_reference(z: Tensor) -> Tensor:
        return compute_ordinal_reference(z, labels, *weights, ignore_index, reduction, conditional)

    options = ("fastloss_compute_ordinal", reduction, (ignore_index, int(conditional)), _UNUSED_FLOAT_OPTIONS)
    return compute_fused_loss(backend, options, compute_reference, logits, labels, weights)


def ordinal_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    task_weights: Tensor | None = None,
    sample_weights: Tensor | None = None,
    class_weights: Tensor | None = None,
    cost: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Compute the OR-CNN and CORAL loss: the binary cross-entropy of "rank > t", summed over the tasks t.

    Args:
        logits: [..., K-1], or [..., K-1, 2] with the scores of "rank <= t" and "rank > t".
        labels: [...] integer ranks from 0 to K-1: [N], or for example [N, M] for M targets in each sample.
        task_weights: [K-1]; multiplies each task's term.
        sample_weights: [N], or the shape of `labels`; multiplies each row's loss.
        class_weights: [K]; multiplies each row's loss by its rank's weight.
        cost: [K, K]; multiplies task t of a row of rank y by |cost[y, t] - cost[y, t+1]|.
        ignore_index: rows with this label contribute no loss or gradient.
        reduction: "mean" divides by the number of labels that are not ignored; "sum"; "none" has the labels' shape.
        backend: "native", "reference", or "auto" to use "native" where it is supported and "reference" otherwise.
    """
    weights = (task_weights, sample_weights, class_weights, cost)
    return _compute_loss(logits, labels, weights, ignore_index, reduction, backend, conditional=False)


def corn_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    task_weights: Tensor | None = None,
    sample_weights: Tensor | None = None,
    class_weights: Tensor | None = None,
    cost: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Compute the CORN loss: `ordinal_loss` restricted to the tasks t <= y, where y is the row's label.

    The logits are conditional on "rank >= t", so convert them to ranks with `CornLoss.predict`.

    Args:
        logits: [..., K-1], or [..., K-1, 2] with the scores of "rank <= t" and "rank > t".
        labels: [...] integer ranks from 0 to K-1: [N], or for example [N, M] for M targets in each sample.
        task_weights: [K-1]; multiplies each task's term.
        sample_weights: [N], or the shape of `labels`; multiplies each row's loss.
        class_weights: [K]; multiplies each row's loss by its rank's weight.
        cost: [K, K]; multiplies task t of a row of rank y by |cost[y, t] - cost[y, t+1]|.
        ignore_index: rows with this label contribute no loss or gradient.
        reduction: "mean" divides by the number of tasks summed over all rows; "sum"; "none" has the labels' shape.
        backend: "native", "reference", or "auto" to use "native" where it is supported and "reference" otherwise.
    """
    weights = (task_weights, sample_weights, class_weights, cost)
    return _compute_loss(logits, labels, weights, ignore_index, reduction, backend, conditional=True)


class _OrdinalLossBase(nn.Module):
    conditional: ClassVar[bool]
    task_weights: Tensor | None
    class_weights: Tensor | None
    cost: Tensor | None

    def __init__(
        self,
        *,
        task_weights: Tensor | None = None,
        class_weights: Tensor | None = None,
        cost: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_options(reduction, backend)
        self.ignore_index, self.reduction, self.backend = ignore_index, reduction, backend
        register_weights(self, task_weights=task_weights, class_weights=class_weights, cost=cost)

    def forward(self, logits: Tensor, labels: Tensor, sample_weights: Tensor | None = None) -> Tensor:
        weights = (self.task_weights, sample_weights, self.class_weights, self.cost)
        return _compute_loss(logits, labels, weights, self.ignore_index, self.reduction, self.backend, self.conditional)

    @classmethod
    def predict(cls, logits: TensorLike) -> Tensor:
        """Return ranks [N] for `logits` [N, K-1] or [N, K-1, 2] trained with this loss. A row with NaN gives -1."""
        return predict(logits, cls.conditional)

    @classmethod
    def probabilities(cls, logits: TensorLike) -> Tensor:
        """Return each rank's probability [N, K] for `logits` [N, K-1] or [N, K-1, 2] trained with this loss."""
        return probabilities(logits, cls.conditional)

    def extra_repr(self) -> str:
        return f"ignore_index={self.ignore_index}, reduction={self.reduction!r}, backend={self.backend!r}"


class OrdinalLoss(_OrdinalLossBase):
    """The OR-CNN and CORAL loss, as a module. `predict` and `probabilities` decode logits trained with it.

    Call it with logits [..., K-1] or [..., K-1, 2], integer ranks [...] from 0 to K-1, and optionally `sample_weights`.

    Args:
        task_weights: [K-1]; multiplies each task's term.
        class_weights: [K]; multiplies each row's loss by its rank's weight.
        cost: [K, K]; multiplies task t of a row of rank y by |cost[y, t] - cost[y, t+1]|.
        ignore_index: rows with this label contribute no loss or gradient.
        reduction: "mean" divides by the number of labels that are not ignored; "sum"; "none" has the labels' shape.
        backend: "native", "reference", or "auto" to use "native" where it is supported and "reference" otherwise.
    """

    conditional = False


class CornLoss(_OrdinalLossBase):
    """The CORN loss, as a module. `predict` and `probabilities` decode logits trained with it.

    Call it with logits [..., K-1] or [..., K-1, 2], integer ranks [...] from 0 to K-1, and optionally `sample_weights`.

    Args:
        task_weights: [K-1]; multiplies each task's term.
        class_weights: [K]; multiplies each row's loss by its rank's weight.
        cost: [K, K]; multiplies task t of a row of rank y by |cost[y, t] - cost[y, t+1]|.
        ignore_index: rows with this label contribute no loss or gradient.
        reduction: "mean" divides by the number of tasks summed over all rows; "sum"; "none" has the labels' shape.
        backend: "native", "reference", or "auto" to use "native" where it is supported and "reference" otherwise.
    """

    conditional = True
