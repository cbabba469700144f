"""The values of one call of the loss, which each stage of the call reads and extends."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from fastloss.distributed import BatchExchange, Shard
from fastloss.ops.margin_softmax.args import ForwardArgs, ForwardResult
from fastloss.ops.margin_softmax.per_sample import PreparedBatch

ADDITIVE, ADAFACE, ELASTICFACE, SPHEREFACE, MAGFACE = range(5)  # the kinds of `KernelMargin`


class MarginRows(NamedTuple):
    """What a margin may read besides the cosine: one value for each sample."""

    classes: Tensor  # the class whose cosine gets the margin; -1 for an ignored sample
    norms: Tensor  # of the embeddings, with gradient
    batch_values: Tensor | None  # the result of `Margin.observe_batch`


class KernelMargin(NamedTuple):
    """A built-in margin, as the kernels take it. An ADDITIVE one is ArcFace(angle) - cosine."""

    kind: int
    angle: Tensor | None = None  # a scalar, [C], or None for 0; the `m` of AdaFace and SphereFace
    cosine: Tensor | None = None  # a scalar, [C], or None for 0


class MarginFunction(Protocol):
    """The part of `fastloss.Margin` that the loss calls."""

    def target(self, cosine: Tensor, rows: MarginRows) -> Tensor: ...

    def compute_penalty(self, norms: Tensor) -> Tensor | None: ...

    def get_kernel_margin(self, like: Tensor) -> KernelMargin | None: ...


class LossWeights(NamedTuple):
    """The labels and weights of a call that has any weights. Each sample's label of largest weight comes first."""

    labels: Tensor  # [K, B]; -1 if ignored
    label_weights: Tensor | None  # [K, B]
    sample_weights: Tensor | None  # [B]
    class_weights: Tensor | None  # [C]


class LabelCorrection(NamedTuple):
    """RepFace's targets. With k = relabel_fraction, a sample's target is

        (1 - k - soft_fraction) e_y + k e_n + soft_fraction p

    e_y and e_n are one-hot at the label and the nearest negative. p gives `soft_probabilities` to `soft_classes`, and
    the remainder to the label. Without `soft_classes`, p = e_n.
    """

    sample_weights: Tensor  # [B], multiplies each loss; 0 drops the sample, which still counts in the mean
    relabel_fraction: Tensor  # [B]; the same fraction of the margin moves to the nearest negative
    soft_fraction: Tensor  # [B]
    soft_classes: Tensor | None = None  # [slots, B] int64; -1 in an empty slot
    soft_probabilities: Tensor | None = None  # [slots, B]; 0 in an empty slot, and in one that holds the label


class BinaryLoss(NamedTuple):
    """SphereFace2's settings. With z = scale T(c_y) + bias, a sample's loss is

    positive_weight softplus(-z) + (1 - positive_weight) (the sum of H over the negatives)
    """

    scale: Tensor
    bias: Tensor  # with its gradient
    positive_weight: Tensor
    m: Tensor  # these two define T and H
    t: Tensor


class TopNegatives(NamedTuple):
    """The classes that get the inter-top-k penalty."""

    classes: Tensor  # [k, B], each sample's nearest negatives; -1 if it has fewer
    angle: Tensor


@dataclass
class ForwardContext:
    """One call of the loss. For a sharded head, its B samples are those of all ranks."""

    embeddings: Tensor  # these two carry the gradients
    weight: Tensor
    batch: PreparedBatch
    args: ForwardArgs
    shard: Shard
    exchange: BatchExchange | None  # between the shards
    local_range: tuple[int, int] | None  # of this rank's samples, unless the batch has no others
    use_kernels: bool  # whether kernels.py does the per-sample work, and not PyTorch
    margin: MarginFunction
    label_smoothing: float
    loss_weights: LossWeights | None = None
    shares_forward: bool = False  # one forward pass covers all of `loss_weights.labels`
    num_soft_classes: int | None = None  # of each sample, in `correction`
    learned_scale: Tensor | None = None  # the scale with its gradient
    deferred_grad_id: int | None = None  # set if a fused optimizer computes the weight gradient: see lazy_gradient.py

    # Set before the forward pass.
    binary_loss: BinaryLoss | None = None  # replaces the cross-entropy
    margin_batch_values: Tensor | None = None
    margin_strength: Tensor | None = None  # the margin becomes c + margin_strength (T(c) - c)
    is_mining: Tensor | None = None  # a boolean scalar that turns mining off; None leaves it on
    num_sampled_classes: int = 0  # on all shards

    # Set by the forward pass.
    result: ForwardResult = None  # type: ignore[assignment]  # over this rank's classes
    nearest_class: Tensor = None  # type: ignore[assignment]  # [B], over all shards
    shard_jacobian: Tensor | None = None  # see shard_merge.py
    top_negatives: TopNegatives | None = None
    correction: LabelCorrection | None = None
