"""The suspects in the memory bank, and the evidence that the default list requires."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.distributed import Shard
from fastloss.ops.repface.args import FIXED_TAU, LARGE_CLASS_RATIO, MAX_SIZE_SHIFT, MIN_SUPPORT, SIZE_SLOPE
from fastloss.ops.repface.bank import EMPTY, Bank
from fastloss.suspects import DROP, Suspects


class SuspectThresholds(NamedTuple):
    min_gap: float = FIXED_TAU  # the running gap above which a sample is listed
    min_cosine: float = 0.0  # the score above which a class is suggested
    unit: float | None = None  # u. If it is set, a sample is listed only if other samples support the decision.


def _count_labels(labels: Tensor, shard: Shard) -> Tensor:
    """[num_classes]: the number of occurrences of each class in `labels`, over all ranks."""
    counts = torch.zeros(shard.num_classes, dtype=torch.int64, device=labels.device)
    return shard.all_reduce_(counts.index_add_(0, labels, counts.new_ones(()).expand(len(labels))))


def find_suspects(bank: Bank, shard: Shard, thresholds: SuspectThresholds) -> tuple[Suspects, int]:
    """Returns this rank's suspects in the order of their indices, and the number of samples evaluated on all ranks."""
    is_recorded = bank.labels != EMPTY
    rows = (is_recorded & (bank.running_gaps > thresholds.min_gap)).nonzero()[:, 0]
    labels, classes, gaps = bank.labels[rows].long(), bank.classes[rows].long(), bank.running_gaps[rows]
    best_score, best_slot = bank.scores[rows].masked_fill(classes == labels[:, None], 0).max(1)
    best_classes = classes.gather(1, best_slot[:, None])[:, 0]
    suggested = best_classes.masked_fill(best_score <= max(thresholds.min_cosine, 0), DROP)
    suspects = Suspects(rows + bank.sample_start, labels, suggested, gaps)
    if thresholds.unit is None:
        return suspects, int(shard.all_reduce_(is_recorded.sum()))

    # The center of a class with one top-1 sample is that sample, whose own label may be the wrong one.
    sizes = _count_labels(bank.labels[is_recorded], shard)
    supports = _count_labels(bank.labels[is_recorded & (bank.running_gaps <= 0)], shard)
    has_label_support = supports[labels] >= MIN_SUPPORT
    has_negative_support = (suggested != DROP) & (supports[suggested] >= MIN_SUPPORT) & (sizes[labels] > 1)
    # A flip is equally likely to reach any class, so a large class has a smaller fraction of wrong labels.
    relative_sizes = sizes[labels] * sizes.count_nonzero() / sizes.sum()
    shifts = (SIZE_SLOPE * (relative_sizes / LARGE_CLASS_RATIO).log()).clamp(0, MAX_SIZE_SHIFT)
    is_listed = (has_label_support | has_negative_support) & (gaps > thresholds.min_gap + thresholds.unit * shifts)
    # A top-1 sample does not count as its own support.
    supported_count = (sizes - supports * (supports == MIN_SUPPORT))[supports >= MIN_SUPPORT].sum()
    evaluated_count = supported_count + shard.all_reduce_((is_listed & ~has_label_support).sum())
    return Suspects._make(column[is_listed] for column in suspects), int(evaluated_count)
