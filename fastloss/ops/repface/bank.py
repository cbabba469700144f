"""The memory bank: for each sample, its label, the few classes that it has resembled, and its running gap.

The gap is c_n - c_y, the cosine with the nearest negative less the cosine with the label.
"""

from typing import NamedTuple

import torch
from torch import Tensor

EMPTY = -1
SCORE_UPDATE_RATE = 0.9  # the weight of a class's new score against its old one
MIN_SCORE = 1e-6
BANK_KEYS = ("bank_classes", "bank_scores", "bank_labels", "bank_doubts")  # of the four tables in a state dict


class Bank(NamedTuple):
    """The records of the samples that this rank holds."""

    classes: Tensor  # [samples, slots] int32
    scores: Tensor  # [samples, slots]
    labels: Tensor  # [samples] int32; EMPTY before the first visit
    running_gaps: Tensor  # [samples]
    sample_start: int  # the index of this rank's first sample


def record_samples(
    bank: Bank, indices: Tensor, mask: Tensor, labels: Tensor, top_class: Tensor, score: Tensor, gap: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Records the samples in `mask`; of a repeated index, the last.

    Returns each sample's classes [B, slots], their probabilities, and its running gap, after the update.
    """
    rows = indices - bank.sample_start
    mask = mask & (rows >= 0) & (rows < bank.labels.shape[0])
    rows = rows.masked_fill(~mask, 0)
    # Every sample writes, with no branch. All that share a row write the values of the last one in `mask`.
    sorted_keys, order = (2 * rows + mask).sort(stable=True)
    last = order[torch.searchsorted(sorted_keys, 2 * rows + 1, right=True) - 1]
    write_mask, labels, top_class, score, gap = [values[last] for values in (mask, labels, top_class, score, gap)]
    has_record = bank.labels[rows] == labels
    classes = bank.classes[rows].masked_fill(~has_record[:, None], EMPTY)
    scores = bank.scores[rows].masked_fill(~has_record[:, None], 0)
    is_match = classes == top_class[:, None]
    slot, score = scores.masked_fill(is_match, -1).argmin(1, keepdim=True), score.float()[:, None]
    averaged_score = SCORE_UPDATE_RATE * score + (1 - SCORE_UPDATE_RATE) * scores.gather(1, slot)
    score = torch.where(is_match.any(1, keepdim=True), averaged_score, score)
    classes, scores = classes.scatter(1, slot, top_class[:, None].int()), scores.scatter(1, slot, score)
    running_gaps = torch.where(has_record, (bank.running_gaps[rows] + gap) / 2, gap).float()
    for table, values in zip(bank[:4], (classes, scores, labels.int(), running_gaps), strict=True):
        table[rows] = torch.where(write_mask.view(-1, *[1] * (values.ndim - 1)), values, table[rows])
    is_skipped = ~mask[:, None]
    probabilities = (scores / scores.sum(1, keepdim=True)).masked_fill(is_skipped, 0)
    return classes.masked_fill(is_skipped, EMPTY), probabilities, torch.where(mask, running_gaps, 0)


def remap_classes_(bank: Bank, mapping: Tensor) -> None:
    """Class `old` becomes `mapping[old]`, or is dropped if that is -1. It works in chunks, to bound its memory.

    A record is cleared if its label is dropped, or if it has a positive gap to a class that is dropped or merged with
    its label.
    """
    mapping = torch.cat([mapping, mapping.new_full((1,), EMPTY)]).to(bank.labels)  # so that EMPTY maps to itself
    for classes, scores, labels, running_gaps in zip(*(table.split(2**20) for table in bank[:4]), strict=True):
        best_score, best_slot = scores.masked_fill(classes == labels[:, None], 0).max(1, keepdim=True)
        classes.copy_(mapping[classes])
        labels.copy_(mapping[labels])
        best_negative = classes.gather(1, best_slot)[:, 0]
        is_obsolete = (best_score[:, 0] > 0) & ((best_negative == EMPTY) | (best_negative == labels))
        is_cleared = (labels == EMPTY) | (is_obsolete & (running_gaps > 0))
        for slot in range(classes.shape[1]):  # of slots that now hold one class, the first keeps the best score
            is_duplicate = classes[:, slot + 1 :] == classes[:, slot, None]
            scores[:, slot] = scores.masked_fill(classes != classes[:, slot, None], 0).amax(1)
            classes[:, slot + 1 :].masked_fill_(is_duplicate, EMPTY)
        scores.masked_fill_(classes.masked_fill_(is_cleared[:, None], EMPTY) == EMPTY, 0)
        labels.masked_fill_(is_cleared, EMPTY)
        running_gaps.masked_fill_(is_cleared, 0)
