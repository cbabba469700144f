"""Tests retrieval against scikit-learn, torchmetrics and pytorch-metric-learning."""

import numpy as np
import pytest
import torch
from pytorch_metric_learning.evaluation import AccuracyCalculator
from sklearn.metrics import average_precision_score
from torchmetrics.retrieval import RetrievalHitRate, RetrievalMAP

from fastloss.metrics import RetrievalResult, evaluate_retrieval, retrieval
from tests.metrics.embedding_sets import compute_cosines, make_binary_codes, make_embeddings

RANKS = (5, 1, 2, 10_000)


@pytest.fixture(autouse=True)
def _use_small_batches(monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_BATCH_MATCHES", 1500)
    monkeypatch.setattr(retrieval, "MATCH_BATCH_SIZE", 9)


def assert_matches_sklearn(result, cosines, is_match, is_excluded):
    precisions, first_ranks = [], []
    for scores, matches, is_kept in zip(cosines, is_match, ~is_excluded, strict=True):
        scores, matches = scores[is_kept], matches[is_kept]
        if matches.any():
            precisions.append(average_precision_score(matches, scores))
            first_ranks.append(1 + (scores[~matches] >= scores[matches].max()).sum())
    assert result.mean_average_precision == pytest.approx(np.mean(precisions), abs=1e-12)
    assert result.cmc == tuple(np.mean(np.array(first_ranks) <= rank) for rank in RANKS)
    assert result.num_queries == len(precisions)


def make_dataset(name):
    if name == "binary_codes":
        return make_binary_codes(300, 30)
    embeddings, labels = make_embeddings(300, 80, noise=0.5 if name == "accurate" else 1.5)
    if name == "crowded":
        embeddings += 300
    return embeddings, np.where(labels < 60, 0, labels) if name == "huge_class" else labels


@pytest.mark.parametrize("has_cameras", [False, True])
@pytest.mark.parametrize("name", ["accurate", "inaccurate", "crowded", "huge_class", "binary_codes"])
def test_evaluate_retrieval_matches_sklearn(name, has_cameras, device):
    embeddings, labels = make_dataset(name)
    cameras, is_match = np.arange(300) % 3, labels[:80, None] == labels[80:]
    options = {"query_cameras": cameras[:80], "gallery_cameras": cameras[80:]} if has_cameras else {}
    result = evaluate_retrieval(
        embeddings[:80], labels[:80], embeddings[80:], labels[80:], ranks=RANKS, device=device, **options
    )
    is_excluded = is_match & (cameras[:80, None] == cameras[80:]) & has_cameras
    assert_matches_sklearn(result, compute_cosines(embeddings[:80], embeddings[80:]), is_match, is_excluded)


@pytest.mark.parametrize("cameras", [None, np.array(["a", "b", "c"] * 50)])
def test_evaluate_retrieval_without_gallery_excludes_query(cameras):
    embeddings, labels = make_embeddings(150, 50)
    is_match = labels[:, None] == labels
    is_excluded = np.eye(150, dtype=bool) if cameras is None else is_match & (cameras[:, None] == cameras)
    result = evaluate_retrieval(embeddings, labels, ranks=RANKS, query_cameras=cameras)
    assert_matches_sklearn(result, compute_cosines(embeddings, embeddings), is_match, is_excluded)


def test_evaluate_retrieval_matches_torchmetrics():
    embeddings, labels = make_embeddings(250, 60)
    result = evaluate_retrieval(embeddings[:50], labels[:50], embeddings[50:], labels[50:], ranks=5)
    scores = torch.from_numpy(compute_cosines(embeddings[:50], embeddings[50:]) + 2)  # it ignores negative scores
    arguments = scores, torch.from_numpy(labels[:50, None] == labels[50:]), torch.arange(50)[:, None].expand(50, 200)
    assert result.mean_average_precision == pytest.approx(RetrievalMAP("skip")(*arguments).item(), abs=1e-6)
    assert result.cmc[0] == pytest.approx(RetrievalHitRate("skip", top_k=5)(*arguments).item(), abs=1e-6)


def test_evaluate_retrieval_matches_pytorch_metric_learning():
    embeddings, labels = map(torch.from_numpy, make_embeddings(200, 60))
    names = ("mean_average_precision", "precision_at_1")
    calculator = AccuracyCalculator(names)
    expected = calculator.get_accuracy(torch.nn.functional.normalize(embeddings), labels)
    result = evaluate_retrieval(embeddings, labels)
    assert [result.mean_average_precision, result.cmc[0]] == pytest.approx([expected[name] for name in names], abs=1e-6)


def test_evaluate_retrieval_ranks_tied_duplicates_last():
    gallery, labels = torch.randn(101, 300), torch.arange(101)
    result = evaluate_retrieval(gallery + 0.1 * torch.randn(101, 300), labels, gallery.repeat(2, 1), torch.arange(202))
    assert result == RetrievalResult(0.5, (0, 1, 1), 101)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gallery": torch.eye(3)}, "gallery and gallery_labels must be given together"),
        ({"gallery": torch.eye(3), "gallery_labels": ["0", "1", "2"]}, "is 0, and gallery_labels.0. is '0'"),
        ({"gallery": torch.eye(3), "gallery_labels": [0, 0, 1], "query_cameras": [0, 1, 2]}, "given together"),
        ({"gallery": torch.eye(2), "gallery_labels": [0, 1]}, "same embedding_size, got 3 and 2"),
        ({"gallery": torch.empty(0, 3), "gallery_labels": []}, "gallery is empty"),
        ({"queries": torch.empty(0, 3), "query_labels": []}, "queries is empty"),
        ({"gallery_cameras": [0, 1, 2]}, "gallery_cameras needs gallery"),
        ({"query_cameras": [0, 0, 1]}, "no label occurs in two cameras"),
        ({"query_labels": [0, 1, 2]}, "every label occurs once"),
        ({"ranks": [0]}, "ranks must be at least 1"),
    ],
)
def test_evaluate_retrieval_rejects_invalid_input(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_retrieval(**{"queries": torch.eye(3), "query_labels": [0, 0, 1]} | options)


def test_evaluate_retrieval_rejects_cameras_of_different_types():
    with pytest.raises(TypeError, match="both hold strings"):
        evaluate_retrieval([[1.0]], [0], [[1.0]], [0], query_cameras=[1], gallery_cameras=["1"])
