import numpy as np
import pytest
import torch

from fastloss.metrics import evaluate_identification
from tests.metrics.embedding_sets import compute_cosines, make_binary_codes, make_embeddings


@pytest.mark.parametrize("make_dataset", [make_embeddings, make_binary_codes])
def test_evaluate_identification_matches_threshold_sweep(make_dataset, device):
    embeddings, labels = make_dataset(600, 40)
    is_enrolled, fpir = (np.arange(600) % 2 == 0) & (labels < 25), (0.1, 0, 0.01, 0.5, 1)
    queries, query_labels = embeddings[~is_enrolled], labels[~is_enrolled]
    gallery, gallery_labels = embeddings[is_enrolled], labels[is_enrolled]
    result = evaluate_identification(queries, query_labels, gallery, gallery_labels, fpir=fpir, device=device)

    cosines, is_match = compute_cosines(queries, gallery), query_labels[:, None] == gallery_labels
    top, is_mated = cosines.max(1), is_match.any(1)
    is_correct = top > np.where(is_match, -2, cosines).max(1)

    def compute_rates(threshold):
        return (top[~is_mated] > threshold).mean(), (is_correct & (top > threshold))[is_mated].mean()

    curve = np.array([compute_rates(threshold) for threshold in [-2, *top]])
    assert (result.num_mated_queries, result.num_impostor_queries) == (is_mated.sum(), (~is_mated).sum())
    assert result.tpir == tuple(curve[curve[:, 0] <= rate, 1].max() for rate in fpir)
    for rate, tpir, threshold in zip(fpir, result.tpir, result.thresholds, strict=True):
        assert compute_rates(threshold)[1] == tpir
        assert compute_rates(threshold)[0] <= rate


def test_evaluate_identification_without_correct_match():
    assert evaluate_identification(torch.eye(2), ["b", "c"], torch.eye(2), ["a", "b"], fpir=1).tpir == (0,)


@pytest.mark.parametrize(("labels", "message"), [([0, 1], "no impostor queries"), ([2, 3], "no query label occurs")])
def test_evaluate_identification_needs_both_kinds_of_query(labels, message):
    with pytest.raises(ValueError, match=message):
        evaluate_identification(torch.eye(2), labels, torch.eye(2), [0, 1])
