"""The default list of `suspects()` requires evidence from other samples."""

import pytest
import torch
import torch.distributed as dist

import fastloss
from fastloss.distributed import get_shard_range
from fastloss.ops.repface.args import FLIP_RATE, NEGATIVE_COSINE, TOP1_COSINE, UNIFORM_NOISE_RATE
from tests.ranks import run_ranks

# The number of top-1 samples of each class.
SUPPORTS = [40, 3, 1, 1, 1, 0, 2, 1]
# The other samples: label, nearest class, its score, running gap, and whether the default list has the sample.
RECORDS = [
    (1, 2, 0.8, 0.3, True),  # the label's class has support
    (2, 0, 0.8, 0.4, True),  # the suggested class has support
    (3, 4, 0.8, 0.9, False),  # either sample of class 3 could be the wrong one
    (4, 0, 0.4, 0.9, False),  # the same, because the sample is not near class 0
    (5, 0, 0.8, 0.9, False),  # the only sample of its class
    (0, 1, 0.8, 0.3, False),  # a large class needs a larger gap
    (0, 1, 0.8, 0.7, True),
]


def build_head(group=None):
    top1_labels = torch.arange(len(SUPPORTS)).repeat_interleave(torch.tensor(SUPPORTS)).tolist()
    records = torch.tensor([record[:4] for record in RECORDS] + [(y, y, 0.8, -0.3) for y in top1_labels])
    head = fastloss.RepFaceLoss(len(SUPPORTS), 4, num_samples=len(records), process_group=group)
    labels, classes, scores, gaps = records[slice(*get_shard_range(len(records), *head.shard[-2:]))].T
    head.bank_labels[:], head.bank_classes[:, 0], head.bank_scores[:, 0] = labels, classes, scores
    head.bank_doubts[:] = gaps
    head.averages[:, 1] = 1  # the denominators
    for index, value in {TOP1_COSINE: 0.8, NEGATIVE_COSINE: 0.4, UNIFORM_NOISE_RATE: 0.2, FLIP_RATE: 0.2}.items():
        head.averages[:, 0, index] = value
    return head


def check_default_list(group=None):
    head = build_head(group)
    suspects = head.suspects()
    assert sorted(suspects.indices.tolist()) == [index for index, record in enumerate(RECORDS) if record[4]]
    assert suspects.suggested.tolist() == [1, 0, 2]
    # All samples of classes 0 and 1 are evaluated, and the listed one of class 2.
    assert suspects.coverage == pytest.approx((42 + 4 + 1) / head.num_samples)


def test_suspects_lists_only_samples_with_support():
    check_default_list()


def test_suspects_counts_support_over_all_ranks():
    run_ranks(2, lambda: check_default_list(dist.group.WORLD))


def test_suspects_with_min_score_lists_every_larger_gap():
    suspects = build_head().suspects(0.35)
    assert sorted(suspects.indices.tolist()) == [1, 2, 3, 4, 6] and suspects.coverage == 1
