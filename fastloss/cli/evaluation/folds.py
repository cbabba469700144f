"""LFW's 10-fold accuracy. A pair is accepted if its score is greater than the threshold."""

import numpy as np

from fastloss.cli.readers.datasets import NUM_FOLDS


def compute_fold_accuracies(scores: np.ndarray, is_genuine: np.ndarray) -> np.ndarray:
    """Evaluate each of 10 consecutive folds at the best threshold of the other folds."""
    unique_scores, score_indices = np.unique(scores, return_inverse=True)
    gains = np.where(is_genuine, -1, 1)  # the change in the number of correct decisions from rejecting each pair
    total_counts, total_gains = np.bincount(score_indices), np.bincount(score_indices, gains)
    accuracies = []
    for fold in np.array_split(np.arange(len(scores)), min(NUM_FOLDS, len(scores))):
        is_in_others = total_counts > np.bincount(score_indices[fold], minlength=len(unique_scores))
        other_gains = total_gains - np.bincount(score_indices[fold], gains[fold], len(unique_scores))
        num_rejected = np.append(0, other_gains[is_in_others].cumsum()).argmax()
        bounds = np.concatenate([[-np.inf], unique_scores[is_in_others], [np.inf]])
        threshold = bounds[num_rejected : num_rejected + 2].mean()
        accuracies.append(((scores[fold] > threshold) == is_genuine[fold]).mean())
    return np.array(accuracies)
