"""Alternate between the model of the embeddings and the model of the labels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.auditing.centers import compute_class_centers, load_head_centers
from fastloss.auditing.duplicates import assign_identity_ids, find_duplicate_pairs
from fastloss.auditing.evidence import Candidates
from fastloss.auditing.noise import NoiseModel, Posterior
from fastloss.auditing.plda import PLDA, ClassPredictor
from fastloss.auditing.reader import EmbeddingReader
from fastloss.auditing.reductions import sum_by_index
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.suspects import DROP

MAX_ITERATION_COUNT = 6
# The iterations continue while the expected number of wrong labels grows by more than a fraction of itself, or, in one
# class, by more than a fraction of the class size plus a count. Later iterations mostly add difficult correct samples.
MIN_TOTAL_GROWTH, MIN_CLASS_GROWTH, MIN_CLASS_GROWTH_COUNT = 0.1, 0.01, 10
# A sample's weight in its class is 1/2 at these log odds of a wrong label. At 0, a difficult sample would lose its
# weight, look worse for that in the next iteration, and be listed.
HALF_WEIGHT_LOG_ODDS = 3.0
LARGE_GROUP_FRACTION, LARGE_GROUP_COUNT = 0.3, 5  # a large group exceeds this fraction of its class, plus this count
MIN_WEIGHT = 1e-3  # positive, so that a class with only suspects still has a mean
SEARCH_LOG_ODDS = -4.0  # above these log odds, the second iteration searches for a sample's nearest classes again


class Fit(NamedTuple):
    posterior: Posterior
    pairs: Tensor  # [P, 2], the duplicate classes
    pair_cosines: Tensor  # [P]
    has_center: Tensor  # [C], whether a class has a center that its samples can be compared with


def get_max_pass_count(head: MarginSoftmaxLoss | None) -> int:
    """Return the largest number of full passes over the embeddings that `fit_models` makes."""
    return 2 * MAX_ITERATION_COUNT + 1 + (head is not None and head.sub_centers > 1)


def _compute_weights(reader: EmbeddingReader, posterior: Posterior) -> Tensor:
    """Return each sample's weight in the mean of its class."""
    labels, log_odds, num_classes = reader.labels, posterior.log_odds, len(reader.class_ids)
    # A group is the probably wrong samples that have the same label and the same suggestion.
    members = ((log_odds > 0) & (posterior.suggested != DROP)).nonzero()[:, 0]
    keys = labels[members] * num_classes + posterior.suggested[members]
    _, group_ids, group_sizes = keys.unique(return_inverse=True, return_counts=True)
    group_sizes = torch.zeros_like(labels).index_put_((members,), group_sizes[group_ids])
    # A large group pulls the mean toward itself, so that it never looks wrong enough to lose its weight.
    is_large = group_sizes > LARGE_GROUP_FRACTION * reader.class_sizes[labels] + LARGE_GROUP_COUNT
    weights = (HALF_WEIGHT_LOG_ODDS * ~is_large - log_odds).sigmoid().clamp_min(MIN_WEIGHT)
    # A class with no clearly correct sample may be a duplicate that went undetected, whose samples all look like flips
    # from the other class. Its largest group keeps its weight, so that the next iteration can detect it.
    is_empty = labels[log_odds < -HALF_WEIGHT_LOG_ODDS].bincount(minlength=num_classes) == 0
    largest_sizes = torch.full_like(reader.class_sizes, 2).scatter_reduce_(0, labels, group_sizes, "amax")
    return weights.masked_fill_(is_empty[labels] & (group_sizes == largest_sizes[labels]), 1)


def _has_converged(wrong_counts: Tensor, previous_counts: Tensor, class_sizes: Tensor) -> bool:
    growths = wrong_counts - previous_counts
    if (growths > MIN_CLASS_GROWTH * class_sizes + MIN_CLASS_GROWTH_COUNT).any():
        return False
    return bool(
        growths.sum() < MIN_TOTAL_GROWTH * previous_counts.sum() or (growths <= MIN_CLASS_GROWTH * class_sizes).all()
    )


def fit_models(reader: EmbeddingReader, head: MarginSoftmaxLoss | None) -> Fit:
    weights, candidates = torch.ones(len(reader), device=reader.device), Candidates(reader)
    head_centers = None if head is None else load_head_centers(reader, head)
    search_mask: Tensor | None = weights > 0
    wrong_counts = weights.new_zeros(len(reader.class_ids))
    for iteration in range(MAX_ITERATION_COUNT):
        centers = compute_class_centers(reader, weights, head_centers)
        model = PLDA(reader, centers, weights)
        uses_head = centers.uses_head
        # A single sample that matches another class is reported as a suspect, and not as a duplicate class.
        has_center = (reader.class_sizes > 1) | uses_head
        pairs, merged_pairs = find_duplicate_pairs(model, has_center)
        identity_ids = assign_identity_ids(merged_pairs, reader.class_sizes)
        evidence = candidates.collect_evidence(ClassPredictor(model, identity_ids), search_mask)
        del centers, model  # free each table before the next one is allocated
        posterior = NoiseModel(evidence, identity_ids[reader.labels], len(identity_ids), uses_head).fit()
        del evidence
        weights, previous_counts = _compute_weights(reader, posterior), wrong_counts
        wrong_counts = sum_by_index(posterior.log_odds.sigmoid(), reader.labels, len(identity_ids))
        if _has_converged(wrong_counts, previous_counts, reader.class_sizes):
            break
        search_mask = posterior.log_odds > SEARCH_LOG_ODDS if iteration == 0 else None
    pair_cosines = weights.new_empty(0)
    if len(pairs):
        pair_cosines = F.cosine_similarity(*compute_class_centers(reader, weights, head_centers).means[pairs.T])
    return Fit(posterior, pairs, pair_cosines, has_center)
