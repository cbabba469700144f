"""Tests of the 10-fold accuracy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

from fastloss.cli.evaluation.folds import compute_fold_accuracies


@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=2, max_size=60))
def test_compute_fold_accuracies_matches_exhaustive_search(pairs):
    scores, is_genuine = map(np.array, zip(*pairs, strict=True))
    expected = []
    for others, fold in KFold(min(10, len(pairs))).split(scores):
        values = np.unique(scores[others])
        thresholds = [-np.inf, *(values[1:] + values[:-1]) / 2, np.inf]
        best = max(thresholds, key=lambda threshold: ((scores > threshold) == is_genuine)[others].sum())
        expected.append(((scores > best) == is_genuine)[fold].mean())
    assert compute_fold_accuracies(scores, is_genuine).tolist() == expected


def test_compute_fold_accuracies_uses_threshold_of_other_folds():
    is_genuine = np.tile([True, False], 10)
    scores = np.where(is_genuine, 0.8, 0.2)
    scores[:2] = 0.3, 0.25  # This fold is separable, but not by the other folds' threshold of 0.5.
    scores[2:4] = 0.9, 0.95
    assert compute_fold_accuracies(scores, is_genuine).tolist() == [0.5, 0.5] + [1] * 8
