import math

import pytest
import torch

from fastloss import CoralLayer, corn_loss, ordinal, ordinal_loss


def test_task_weights_count_absent_rank_once(device):
    labels = torch.tensor([0] * 4 + [2] * 9 + [3] * 16 + [-100], device=device)
    weights = ordinal.task_weights(labels, 4)
    assert weights.device == labels.device
    assert weights.tolist() == pytest.approx([0.2, 0.1, 0.3])


def test_task_weights_one_based_ranks_raise():
    with pytest.raises(ValueError, match=r"labels\[2\] is 3.*from 0 to 2"):
        ordinal.task_weights(torch.tensor([1, 2, 3]), 3)


def test_to_ranks_round_trip(device):
    ages = torch.tensor([40, 15, 18, 40], device=device)
    ranks, levels = ordinal.to_ranks(ages)
    assert ranks.tolist() == [2, 0, 1, 2]
    assert torch.equal(levels[ranks], ages)


def test_predict_known_values(device):
    logits = torch.tensor([[2, 0.5, 0.5], [-1, 3, 0], [math.inf, 9, -math.inf], [1, math.nan, -1]], device=device)
    assert ordinal.predict(logits).tolist() == [3, 1, 2, -1]
    assert ordinal.predict(logits, conditional=True).tolist() == [2, 0, 2, -1]
    assert ordinal.predict(torch.stack([torch.ones_like(logits), logits + 1], 2)).tolist() == [3, 1, 2, -1]


def test_probabilities_known_values(device):
    logits = torch.tensor([[0.8, 0.9, 0.5]], device=device).logit()
    assert ordinal.probabilities(logits)[0].tolist() == pytest.approx([0.2, 0, 0.3, 0.5])
    assert ordinal.probabilities(logits, conditional=True)[0].tolist() == pytest.approx(
        [0.2, 0.08, 0.36, 0.36], rel=1e-5
    )
    assert ordinal.probabilities(torch.tensor([[0, math.nan]], device=device)).isnan().all()


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probabilities_are_nonnegative_and_sum_to_one(conditional, dtype, device):
    logits = (10 * torch.randn(200, 30, device=device)).to(dtype)
    logits[0], logits[1] = math.inf, -math.inf
    p = ordinal.probabilities(logits, conditional)
    assert p.shape == (200, 31) and (p >= 0).all()
    torch.testing.assert_close(p.sum(1), torch.ones(200, device=device))


@pytest.mark.parametrize("conditional", [False, True])
def test_probabilities_precision_for_unlikely_ranks(conditional, device):
    p = ordinal.probabilities(torch.tensor([[40.0, 30.0, -30.0]], device=device), conditional)[0]
    expected = [math.exp(-40), math.exp(-30) - (not conditional) * math.exp(-40), 1, math.exp(-30)]
    assert p.tolist() == pytest.approx(expected, rel=1e-5, abs=0)


def test_corn_loss_equals_negative_log_likelihood(device):
    logits, labels = torch.randn(6, 5, device=device), torch.arange(6, device=device)
    likelihood = ordinal.probabilities(logits, conditional=True).diagonal()
    torch.testing.assert_close(corn_loss(logits, labels, reduction="none"), -likelihood.log())


def test_coral_layer_uniform_initialization_and_training(device):
    layer = CoralLayer(1, 5, device=device)
    assert ordinal.probabilities(layer(torch.zeros(1, 1, device=device)))[0].tolist() == pytest.approx(
        [0.2] * 5, rel=1e-5
    )
    labels = torch.arange(5, device=device)
    features = labels[:, None] - 2.0
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    for _ in range(50):
        optimizer.zero_grad()
        ordinal_loss(layer(features), labels).backward()
        optimizer.step()
    assert torch.equal(ordinal.predict(layer(features)), labels)
    assert ordinal.inconsistency(layer(features)) == 0


def test_coral_layer_logits_strictly_decrease_under_autocast(device):
    with torch.autocast(device.type, torch.bfloat16):
        logits = CoralLayer(4, 200, device=device)(100 * torch.randn(8, 4, device=device))
    assert (logits.diff(dim=1) < 0).all()


def test_metrics_count_absent_ranks_as_distance(device):
    predictions, labels = torch.tensor([[0, 1, 5, 0, 3], [0, 1, 5, 5, -100]], device=device)
    metrics = ordinal.metrics(predictions, labels)
    assert metrics.mean_absolute_error == 1.25
    assert [metrics.cumulative_score(n) for n in (0, 4, 5, 99)] == [0.75, 0.75, 1, 1]
    expected_squared_error = sum((a - b) ** 2 for a in (0, 1, 5, 0) for b in (0, 1, 5, 5)) / 16
    assert metrics.quadratic_kappa == pytest.approx(1 - 25 / 4 / expected_squared_error)


@pytest.mark.parametrize(("low", "high"), [(0, 2), (0, 5), (15, 80)])
def test_metrics_match_scikit_learn(low, high):
    sklearn_metrics = pytest.importorskip("sklearn.metrics")
    predictions, labels = torch.randint(low, high, (2, 60))
    actual = ordinal.metrics(predictions, labels)
    kappa = sklearn_metrics.cohen_kappa_score(labels, predictions, labels=list(range(low, high)), weights="quadratic")
    assert actual.quadratic_kappa == pytest.approx(kappa, abs=1e-12)
    assert actual.mean_absolute_error == pytest.approx(sklearn_metrics.mean_absolute_error(labels, predictions))


def test_metrics_kappa_is_nan_for_single_rank():
    assert math.isnan(ordinal.metrics(torch.tensor([2, 2]), torch.tensor([2, 2])).quadratic_kappa)


def test_metrics_prediction_from_nan_logits_raises():
    with pytest.raises(ValueError, match="NaN logits"):
        ordinal.metrics(ordinal.predict(torch.tensor([[math.nan]])), torch.tensor([0]))


def test_inconsistency_known_value(device):
    assert (
        ordinal.inconsistency(torch.tensor([[1.0, 2, -1], [1, -1, 1], [-2, -1, -3], [1, 1, 1]], device=device)) == 0.25
    )


def test_inconsistency_zero_and_nan_logits(device):
    assert ordinal.inconsistency(torch.tensor([[0.0, 1], [-1, 0], [0, 0], [1, 0]], device=device)) == 0.25
    assert math.isnan(ordinal.inconsistency(torch.tensor([[1, -1], [1, math.nan]], device=device)))


def test_ordinal_functions_ignore_default_device(device):
    logits, labels = torch.randn(4, 3, device=device), torch.tensor([0, 3, 1, 1], device=device)

    def compute_results():
        outputs = [
            decode(logits, conditional)
            for decode in (ordinal.predict, ordinal.probabilities)
            for conditional in (False, True)
        ]
        outputs += [ordinal.task_weights(labels, 4), ordinal.to_ranks(labels), CoralLayer(2, 4, device=device).bias]
        return outputs, ordinal.inconsistency(logits), ordinal.metrics(labels.flip(0), labels).quadratic_kappa

    with torch.device("meta"):
        actual = compute_results()
    torch.testing.assert_close(actual, compute_results())


def test_ordinal_modules_decode_their_own_logits():
    logits = torch.tensor([[0.5, 0.5, 0.5]])  # with CORN, P(rank > t) is 0.62, 0.39 and 0.24
    assert (ordinal.OrdinalLoss().predict(logits).item(), ordinal.CornLoss().predict(logits).item()) == (3, 1)
    p = logits[0, 0].sigmoid().item()
    assert ordinal.OrdinalLoss().probabilities(logits)[0].tolist() == pytest.approx([1 - p, 0, 0, p])
    assert ordinal.CornLoss().probabilities(logits)[0].tolist() == pytest.approx([1 - p, p - p**2, p**2 - p**3, p**3])
