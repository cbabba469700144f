"""Loss weights that balance each attribute's positive and negative labels, as in BCE-MOON."""

import torch
from torch import Tensor

from fastloss.rules.inputs import Matrix, parse_binary_labels


def moon_weights(labels: Matrix) -> tuple[Tensor, Tensor]:
    """Return (weight, pos_weight) for BCE-MOON, each [K], from training `labels` [N, K] of 0, 1 or NaN (missing).

    An attribute's minority value gets weight 1, and its majority value gets n_minority / n_majority. A value that never
    occurs is counted once, so that the attribute's weight is not 0.
    """
    masks = parse_binary_labels("labels", labels, None, allow_missing=True)
    positive_counts, negative_counts = (mask.sum(0).clamp(min=1) for mask in masks)
    return torch.minimum(positive_counts, negative_counts) / negative_counts, negative_counts / positive_counts
