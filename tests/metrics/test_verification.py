"""Tests verification against scikit-learn and torchmetrics."""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from sklearn.metrics import auc, roc_auc_score, roc_curve
from torchmetrics.functional.classification import binary_eer, binary_sensitivity_at_specificity

from fastloss.metrics import evaluate_pairs, evaluate_verification, histogram, verification
from tests.metrics.embedding_sets import compute_cosines, make_binary_codes, make_embeddings

FAR = (1e-3, 0.1, 0, 1e-5, 1, 0.01)


def list_pairs(embeddings, labels):
    rows, columns = np.triu_indices(len(labels), 1)
    return compute_cosines(embeddings, embeddings)[rows, columns], labels[rows] == labels[columns]


def assert_matches_sklearn(result, scores, is_same, tolerance, p_target=0.01):
    far, tar, _ = roc_curve(is_same, scores, drop_intermediate=False)
    position = np.arange(len(far))
    crossing = brentq(lambda t: np.interp(t, position, far + tar) - 1, 0, position[-1], xtol=1e-14)
    assert result.eer == pytest.approx(np.interp(crossing, position, far), abs=tolerance)
    assert result.tar == pytest.approx([tar[far <= rate].max() for rate in FAR], abs=tolerance)
    costs = (p_target * (1 - tar) + (1 - p_target) * far) / min(p_target, 1 - p_target)
    assert result.min_dcf == pytest.approx(costs.min(), abs=tolerance)
    assert (result.num_genuine_pairs, result.num_impostor_pairs) == (is_same.sum(), (~is_same).sum())
    for rate, threshold, actual in zip(FAR, result.thresholds, result.tar, strict=True):
        assert (scores[is_same] > threshold).mean() == pytest.approx(actual, abs=tolerance)
        assert (scores[~is_same] > threshold).mean() <= rate * (1 + tolerance)


def make_crowded(offset, is_bimodal=False):
    embeddings, labels = make_embeddings(400, 20)
    signs = np.where(labels % 2 & is_bimodal, -1, 1)[:, None]
    return (embeddings + offset * signs).astype(np.float32), labels


def make_huge_class():
    embeddings, labels = make_embeddings(400, 100)
    return embeddings + (labels < 90)[:, None].astype(np.float32), np.where(labels < 90, 0, labels)


def make_zero_rows():
    embeddings, labels = make_embeddings(300, 10)
    embeddings[::3] = 0
    return embeddings, labels


def make_duplicate_rows():
    embeddings, labels = make_binary_codes(150, 20)
    return np.tile(embeddings, (2, 1)), np.concatenate([labels, labels[::-1]])


DATASETS = {
    "typical": lambda: make_embeddings(500, 20),
    "separable": lambda: make_embeddings(200, 10, noise=0.05),
    "chance": lambda: make_embeddings(300, 10, noise=100),
    "few_genuine_pairs": lambda: make_embeddings(300, 3000),
    "few_pairs": lambda: make_embeddings(5, 2),
    "crowded": lambda: make_crowded(10),
    "crowded_beyond_float32": lambda: make_crowded(3000),
    "crowded_in_two_clusters": lambda: make_crowded(3000, is_bimodal=True),
    "collapsed": lambda: (np.ones((100, 24), np.float32), np.arange(100) % 7),
    "huge_class": make_huge_class,
    "binary_codes": lambda: make_binary_codes(300, 10),
    "duplicate_rows": make_duplicate_rows,
    "zero_rows": make_zero_rows,
}


@pytest.fixture
def pass_dtypes(monkeypatch):
    """Selects the histograms at any size, and records the dtype of each pass."""
    dtypes, count_pairs = [], verification.count_pairs
    monkeypatch.setattr(verification, "MAX_SORTED_PAIRS", 0)
    monkeypatch.setattr(verification, "count_pairs", lambda *args: dtypes.append(args[4]) or count_pairs(*args))
    return dtypes


@pytest.mark.parametrize("name", DATASETS)
def test_evaluate_verification_histograms_match_sklearn(name, pass_dtypes, device):
    embeddings, labels = DATASETS[name]()
    result = evaluate_verification(embeddings, labels, far=FAR, device=device)
    assert_matches_sklearn(result, *list_pairs(embeddings, labels), tolerance=1e-3)
    assert pass_dtypes


@pytest.mark.parametrize("name", ["typical", "few_pairs", "collapsed", "binary_codes", "duplicate_rows", "zero_rows"])
def test_evaluate_verification_is_exact_for_small_sets(name, device):
    embeddings, labels = DATASETS[name]()
    result = evaluate_verification(torch.from_numpy(embeddings).to(device), labels, far=FAR, p_target=0.7)
    assert_matches_sklearn(result, *list_pairs(embeddings, labels), tolerance=1e-9, p_target=0.7)


@pytest.mark.parametrize("name", ["few_genuine_pairs", "huge_class"])
def test_evaluate_verification_matches_sklearn_without_kernel(name, pass_dtypes, monkeypatch):
    monkeypatch.setattr(histogram, "try_load_kernels", lambda *_: False)
    embeddings, labels = DATASETS[name]()
    result = evaluate_verification(embeddings, labels, far=FAR)
    assert_matches_sklearn(result, *list_pairs(embeddings, labels), tolerance=1e-3)


def test_evaluate_verification_needs_one_float32_pass(pass_dtypes):
    expected = evaluate_verification(*make_embeddings(800, 10))
    with torch.autocast("cpu"):
        assert evaluate_verification(*make_embeddings(800, 10)) == expected
    assert pass_dtypes == [torch.float32] * 2


def test_evaluate_verification_roc_follows_exact_curve(pass_dtypes):
    embeddings, labels = make_embeddings(400, 20)
    scores, is_same = list_pairs(embeddings, labels)
    far, tar, thresholds = evaluate_verification(embeddings, labels).roc
    assert (far[0], tar[0], far[-1], tar[-1]) == (0, 0, 1, 1) and len(far) <= 4000
    assert auc(far, tar) == pytest.approx(roc_auc_score(is_same, scores), abs=1e-4)
    assert tar[::50] == pytest.approx([(scores[is_same] > each).mean() for each in thresholds[::50]], abs=1e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int64])
@pytest.mark.parametrize("pair_count", [2, 7, 5000])
def test_evaluate_pairs_matches_sklearn(dtype, pair_count):
    is_same = np.arange(pair_count) % 3 == 0
    scores = (10 * (np.random.default_rng(0).normal(size=pair_count) + 2 * is_same) + 100).astype(dtype)
    assert_matches_sklearn(evaluate_pairs(scores, is_same, far=FAR), scores, is_same, tolerance=1e-9)


def test_evaluate_pairs_matches_torchmetrics():
    scores, is_same = map(torch.from_numpy, list_pairs(*make_embeddings(300, 10)))
    result = evaluate_pairs(scores, is_same, far=0.01)
    assert result.eer == pytest.approx(binary_eer(scores, is_same).item(), abs=1e-3)
    assert result.tar[0] == pytest.approx(binary_sensitivity_at_specificity(scores, is_same, 0.99)[0].item(), abs=1e-6)


def test_evaluate_pairs_known_values():
    result = evaluate_pairs([4, 3, 2, 1], [1, 0, 1, 0], far=[0.5, 0.49], p_target=0.5)
    assert (result.eer, result.min_dcf, result.tar, result.thresholds) == (0.5, 0.5, (1, 0.5), (1.5, 3.5))


@pytest.mark.parametrize(
    ("scores", "is_same", "options", "message"),
    [
        ([], [], {}, "0 genuine and 0 impostor"),
        ([1, 2], [1, 1], {}, "2 genuine and 0 impostor"),
        ([1, 2], [1, 0, 1], {}, "same length, got 2 and 3"),
        ([1, np.nan], [1, 0], {}, r"scores\[1\] is nan"),
        ([1, 2], [1, -1], {}, r"is_same\[1\] is -1"),
        (np.eye(2), [1, 0], {}, r"scores must have the shape \[pairs\]"),
        ([1, 2], [1, 0], {"far": [5]}, "far must be"),
        ([1, 2], [1, 0], {"p_target": 1}, "p_target must be"),
    ],
)
def test_evaluate_pairs_rejects_invalid_input(scores, is_same, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_pairs(scores, is_same, **options)


@pytest.mark.parametrize("labels", [[], [0], [0, 1, 2], [5, 5, 5]])
def test_evaluate_verification_needs_both_kinds_of_pair(labels):
    with pytest.raises(ValueError, match="at least one genuine pair and one impostor pair"):
        evaluate_verification(torch.randn(len(labels), 4), labels)
