"""The class centers that the audit starts from, and the top-k search over them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastloss.auditing.reader import EmbeddingReader
from fastloss.auditing.reductions import sum_by_index
from fastloss.distributed import BatchExchange
from fastloss.nn.margin_softmax import MarginSoftmaxLoss

MAX_HEAD_COUNT = 1000.0  # the most samples that a head's center is equivalent to
MIN_RESIDUAL_RATIO = 0.85  # a head's distance from the sample means, as a fraction of their sampling error
MIN_DOF_FRACTION = 0.2  # the within-class degrees of freedom per sample that are needed to evaluate a head
EMPTY_COUNT = 2.0**-20  # the count of a head's class that has no samples, if the head's centers are not used
SPREAD_PRIOR_COUNT = 5  # weight of the global spread in that of each class, in samples


class ClassCenters(NamedTuple):
    means: Tensor  # [C, D], in the space of the normalized embeddings
    counts: Tensor  # [C], the total weight of the samples in each mean
    spreads: Tensor  # [C], the variance of each class's samples, relative to the average
    uses_head: bool  # whether the means include a head's centers, so that a class needs no samples to have one


def build_search_head(centers: Tensor) -> MarginSoftmaxLoss:
    """Build a head whose `predict` runs the fused top-k search over `centers`."""
    head = MarginSoftmaxLoss(len(centers), centers.shape[1], device="meta")
    head.to_empty(device=centers.device).weight = nn.Parameter(centers, requires_grad=False)  # no copy
    return head


class _ClassSums(NamedTuple):
    embeddings: Tensor  # [C, D]
    weights: Tensor  # [C]
    squared_weights: Tensor  # [C]


def _sum_classes(reader: EmbeddingReader, weights: Tensor) -> _ClassSums:
    num_classes = len(reader.class_ids)
    sums = weights.new_zeros(num_classes, reader.embedding_size)
    for samples, x in reader.read_batches():
        # Summing each batch separately bounds the float32 rounding error in large classes.
        classes, class_indices = reader.labels[samples].unique(return_inverse=True)
        sums[classes] += torch.zeros_like(x[: len(classes)]).index_add_(0, class_indices, x * weights[samples, None])
    return _ClassSums(sums, *(sum_by_index(values, reader.labels, num_classes) for values in (weights, weights**2)))


def _estimate_head_count(sums: _ClassSums, head_means: Tensor, within_variance: Tensor) -> float:
    """Return the number of samples whose mean would be as accurate as `head_means`, or 0 if they are not evidence."""
    is_present = sums.weights > 0
    squared_residuals = (
        sums.embeddings.addcmul(head_means, sums.weights[:, None], value=-1).square_().sum(1)[is_present]
    )
    weights, sampling_errors = sums.weights[is_present], within_variance * sums.squared_weights[is_present]
    # Centers that are closer to the sample means than the true means are have memorized these samples and labels.
    if (squared_residuals / sampling_errors).mean() < MIN_RESIDUAL_RATIO:
        return 0.0
    error_variance = ((squared_residuals - sampling_errors) / weights).sum() / weights.sum()
    if error_variance > head_means[0].square().sum():  # the head explains less than half of a class's mean
        return 0.0
    return (within_variance / error_variance.clamp_min(1e-12)).clamp_max(MAX_HEAD_COUNT).item()


def compute_class_centers(reader: EmbeddingReader, weights: Tensor, head_centers: Tensor | None) -> ClassCenters:
    """Average each class's samples with `weights` [N], and its entry of `head_centers` as a prior."""
    sums = _sum_classes(reader, weights)
    means, counts, has_peers = sums.embeddings, sums.weights, reader.class_sizes > 1
    scatters = (counts - means.norm(dim=1).square() / counts).clamp_min(0).where(has_peers, 0)  # samples have norm 1
    dofs = (counts - sums.squared_weights / counts).clamp_min(0).where(has_peers, 0)
    within_variance = scatters.sum() / dofs.sum()
    spreads = ((scatters / within_variance).nan_to_num(0) + SPREAD_PRIOR_COUNT) / (dofs + SPREAD_PRIOR_COUNT)
    head_count = 0.0
    if head_centers is not None:
        head_means = head_centers * (torch.linalg.vecdot(means, head_centers).sum() / counts.sum()).clamp(0, 1)
        head_count = MAX_HEAD_COUNT  # where most samples are alone in their class, the head is all there is to go by
        if dofs.sum() > MIN_DOF_FRACTION * counts.sum():
            head_count = _estimate_head_count(sums, head_means, within_variance.clamp_min(1e-6))
        means.add_(head_means, alpha=head_count)
    counts = (counts + head_count).clamp_min(EMPTY_COUNT)
    return ClassCenters(means.div_(counts[:, None]), counts, spreads, head_count > 0)


def _gather_weight(head: MarginSoftmaxLoss) -> Tensor:
    head.ensure_initialized()
    weight = head.weight.detach()
    if hasattr(weight, "full_tensor"):  # a DTensor, sharded by FSDP
        weight = weight.full_tensor()
    if head.shard.world_size > 1:
        weight = BatchExchange(head.shard.group, len(weight)).all_gather(weight)
    if not all(extreme.isfinite() for extreme in weight.aminmax()):
        raise ValueError("head.weight is not finite")
    return weight


def load_head_centers(reader: EmbeddingReader, head: MarginSoftmaxLoss) -> Tensor:
    """Return each class's sub-center that is nearest to most of its samples. Collective for a sharded head."""
    weight = _gather_weight(head).to(reader.device).unflatten(0, (head.num_classes, -1))
    sub_centers = torch.zeros_like(reader.labels)
    if weight.shape[1] > 1:
        for samples, x in reader.read_batches():
            centers = F.normalize(weight[reader.labels[samples]].float(), dim=2)
            sub_centers[samples] = torch.linalg.vecdot(centers, x[:, None]).argmax(1)
    counts = (reader.labels * weight.shape[1] + sub_centers).bincount(minlength=weight.shape[:2].numel())
    return F.normalize(weight[torch.arange(head.num_classes), counts.view(weight.shape[:2]).argmax(1)].float())
