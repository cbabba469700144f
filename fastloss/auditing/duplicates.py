"""Detect duplicate classes: one identity that appears under several labels.

Two classes are duplicates if their means pass two tests in the PLDA model's basis. The first is that one identity is
more probable than two unrelated ones. Similar classes pass that too, so the second is that sampling error explains the
distance between the means. All distances here are squared.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.auditing.centers import build_search_head
from fastloss.auditing.plda import PLDA
from fastloss.auditing.reductions import compute_robust_moments

NUM_NEIGHBORS = 6  # nearest classes that are candidate duplicates of each class
DUPLICATE_RATE, MIN_DUPLICATE_COUNT = 0.007, 0.1  # the prior number of duplicate pairs: per class, and in addition
MAX_PRIOR_SIZE = 30  # a class's prior of having a duplicate is proportional to its size, up to this size
# The sampling error that the second test allows, in standard deviations. The larger value applies to distances below
# SMALL_DISTANCE_FRACTION of the typical distance from a class to its nearest neighbor.
ERROR_NUM_STDS, SMALL_DISTANCE_FRACTION = (2, 5), 0.125
NEGLIGIBLE_DISTANCE = 1.0  # in within-class variances; samples hardly tell closer classes apart
# A pair that fails the second test by a tolerance is listed but not merged. The tolerance is this fraction of the mean
# sampling error, or the distance this many robust standard deviations below the typical one, on a log scale.
TOLERANCE_ERROR_FRACTION, TOLERANCE_NUM_STDS = 0.5, 10
CHUNK_SIZE = 1024  # classes that are compared with their neighbors at once


class _Columns(NamedTuple):
    pairs: Tensor
    cosines: Tensor


class Duplicates(_Columns):
    """Pairs of classes that are probably one identity. It unpacks to `pairs` and `cosines`.

    Attributes:
        pairs: [P, 2], the classes.
        cosines: [P], the cosines of their centers, in descending order.
        sizes: [P, 2], their sample counts. It is None in a report that release 0.2.0 saved.
    """

    sizes: Tensor | None = None


def _find_neighbors(model: PLDA, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pairs [C, K, 2] of each of `classes` and its neighbors, and the distances between their means."""
    keys = model.means[classes] * model.gains.sqrt()
    neighbors = build_search_head(keys).predict(keys, min(NUM_NEIGHBORS + 1, len(classes)))[1]
    chunks = zip(keys.split(CHUNK_SIZE), neighbors.split(CHUNK_SIZE), strict=True)
    distances = torch.cat([(keys[chunk] - queries[:, None]).square().sum(2) for queries, chunk in chunks])
    pairs = torch.stack([classes[:, None].expand_as(neighbors), classes[neighbors]], 2)
    return pairs, distances.masked_fill_(pairs[..., 0] == pairs[..., 1], torch.inf)


def _estimate_sampling_errors(model: PLDA, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of the distance between the means of `pairs`, if each is one class."""
    variances = model.gains * model.within_variances
    means = (model.spreads / model.counts)[pairs].sum(-1) * variances.sum()
    # Real classes differ in shape, so the simulated errors often vary more than those of one Gaussian would.
    gaussian_variance = 2 * F.normalize(variances, p=1, dim=0).square().sum()
    deviations = model.errors.square() @ model.gains / variances.sum().clamp_min(1e-9) - 1
    simulated_variance = torch.cat([deviations.square(), gaussian_variance.expand(5)]).mean()
    return means, means * simulated_variance.maximum(gaussian_variance).sqrt()


def _estimate_distance_bounds(nearest_distances: Tensor) -> tuple[float, float]:
    """Return a distance that is small among `nearest_distances`, and one that is also an extreme outlier."""
    median, robust_std = compute_robust_moments(nearest_distances.clamp_min(1e-6).log())
    small_distance = SMALL_DISTANCE_FRACTION * math.exp(median)
    return small_distance, min(small_distance, math.exp(median - TOLERANCE_NUM_STDS * robust_std))


def _compute_pair_llrs(model: PLDA, pairs: Tensor, offset_variances: Tensor | float) -> Tensor:
    """Return the LLR of one identity for `pairs` [P, 2], if each label's mean differs from it by a random offset."""
    psi, (means_a, means_b) = model.psi, model.means[pairs.T]
    variances_a, variances_b = 1 / model.counts[pairs.T, None] + offset_variances
    gains = psi / (psi + variances_a)
    same_variances, unrelated_variances = gains * variances_a + variances_b, psi + variances_b
    terms = means_b.square() / unrelated_variances - (means_b - gains * means_a).square() / same_variances
    return (terms + (unrelated_variances / same_variances).log()).sum(1) / 2


def _compute_pair_log_odds(model: PLDA, pairs: Tensor, tolerance: float) -> Tensor:
    """Return the log odds that `pairs` are one identity, whose labels have equal means or differ by `tolerance` / 2."""
    offset_variances = model.psi * tolerance / (4 * model.psi @ model.gains)
    llrs = [
        _compute_pair_llrs(model, chunk, 0).maximum(_compute_pair_llrs(model, chunk, offset_variances))
        for chunk in pairs.split(CHUNK_SIZE)
    ]
    class_priors = F.normalize(model.counts.clamp_max(MAX_PRIOR_SIZE), p=1, dim=0)
    prior_count = DUPLICATE_RATE * len(class_priors) + MIN_DUPLICATE_COUNT
    return torch.cat(llrs) + class_priors[pairs].log().sum(1) + math.log(prior_count)


def find_duplicate_pairs(model: PLDA, is_candidate: Tensor) -> tuple[Tensor, Tensor]:
    """Return the duplicates [P, 2] among the classes in `is_candidate`, and those of them that should be merged.

    A pair that needs the tolerance is not merged. If its classes are only similar, flips between them are still found.
    """
    classes = is_candidate.nonzero()[:, 0]
    if len(classes) < 2:
        return classes.new_empty(0, 2), classes.new_empty(0, 2)
    pairs, distances = _find_neighbors(model, classes)
    errors, error_stds = _estimate_sampling_errors(model, pairs)
    distances -= errors
    small_distance, tolerance = _estimate_distance_bounds(distances.amin(1))
    limits = (ERROR_NUM_STDS[0] * error_stds).clamp_min(small_distance).minimum(ERROR_NUM_STDS[1] * error_stds)
    limits.clamp_min_(NEGLIGIBLE_DISTANCE * (model.psi @ model.gains) / model.psi.sum())
    is_close = distances <= limits + (TOLERANCE_ERROR_FRACTION * errors).clamp_min(tolerance)
    pairs, pair_ids = pairs[is_close].sort(1).values.unique(dim=0, return_inverse=True)
    should_merge = pair_ids[(distances <= limits)[is_close]].bincount(minlength=len(pairs)) > 0
    is_duplicate = _compute_pair_log_odds(model, pairs, tolerance) > 0
    return pairs[is_duplicate], pairs[is_duplicate & should_merge]


def assign_identity_ids(pairs: Tensor, class_sizes: Tensor) -> Tensor:
    """Map each class to the largest class that a chain of duplicate `pairs` connects it to."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T.cpu().numpy())), shape=2 * (len(class_sizes),))
    components = connected_components(graph, directed=False)[1]
    order = class_sizes.argsort(descending=True, stable=True).cpu().numpy()
    largest_classes = order[np.unique(components[order], return_index=True)[1]]
    return torch.from_numpy(largest_classes[components]).to(pairs.device)
