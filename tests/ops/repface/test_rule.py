"""The adaptive rule's behavior: it learns under label noise, is neutral without noise, and reports the wrong labels."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastloss
from fastloss.ops.repface.args import (
    FLAGGED_RATE,
    FLIP_RATE,
    NEGATIVE_COSINE,
    SIMILAR_NOISE_RATE,
    TOP1_COSINE,
    UNIFORM_NOISE_RATE,
)
from tests.heads import FUSED_BACKENDS, compute_results, copy_state, make_batch

NUM_CLASSES, EMBEDDING_SIZE, NUM_SAMPLES = 40, 48, 1200


def make_dataset(flip_rate=0.0, outlier_rate=0.0):
    """Return the centers, the embeddings, the noisy labels, and the true classes, which are -1 for outliers."""
    centers = F.normalize(torch.randn(NUM_CLASSES, EMBEDDING_SIZE))
    true_classes, draws = torch.arange(NUM_SAMPLES) % NUM_CLASSES, torch.rand(NUM_SAMPLES)
    wrong_classes = (true_classes + torch.randint(1, NUM_CLASSES, true_classes.shape)) % NUM_CLASSES
    labels = torch.where(draws < flip_rate, wrong_classes, true_classes)
    is_outlier = draws > 1 - outlier_rate
    embeddings = centers[true_classes] * ~is_outlier[:, None] + 0.08 * torch.randn(NUM_SAMPLES, EMBEDDING_SIZE)
    # Make each outlier orthogonal to its label's center, so that none is near it by chance.
    outlier_centers = centers[labels] * is_outlier[:, None]
    embeddings -= (embeddings * outlier_centers).sum(1, keepdim=True) * outlier_centers
    return centers, embeddings, labels, true_classes.masked_fill(is_outlier, -1)


def make_head(**options):
    return fastloss.RepFaceLoss(NUM_CLASSES, EMBEDDING_SIZE, num_samples=NUM_SAMPLES, backend="chunked", **options)


def set_estimates(head, estimates):
    head.averages[:, 1] = 1  # the denominators
    for index, value in estimates.items():
        head.averages[:, 0, index] = value


def train_head(head, embeddings, labels, epoch_count=8):
    """Train `head` on fixed embeddings, and return `stats.progress` after each step."""
    optimizer, progress = torch.optim.Adam(head.parameters(), 0.003), []
    for indices in torch.cat([torch.randperm(NUM_SAMPLES) for _ in range(epoch_count)]).split(100):
        optimizer.zero_grad()
        head(embeddings[indices], labels[indices], indices=indices).backward()
        optimizer.step()
        progress.append(head.stats.progress.item())
    return progress


@pytest.mark.parametrize(("flip_rate", "outlier_rate"), [(0, 0), (0.4, 0), (0.2, 0.1)])
def test_rule_estimates_noise_rate_and_distinguishes_flips_from_outliers(flip_rate, outlier_rate):
    centers, embeddings, labels, true_classes = make_dataset(flip_rate, outlier_rate)
    head, is_wrong = make_head(), labels != true_classes
    if outlier_rate:  # a large norm slows the centers, which would otherwise memorize so few outliers
        head.weight.data.copy_(10 * centers)
    progress = train_head(head, embeddings, labels, 12)
    assert progress[0] == 0 and progress[-1] == 1 and progress == sorted(progress)
    assert head.stats.noise_rate.item() == pytest.approx(is_wrong.float().mean().item(), abs=0.05)
    indices, _, suggested, _ = suspects = head.suspects()
    assert suspects.coverage == 1 and (~is_wrong[indices]).sum() < 0.005 * NUM_SAMPLES
    assert (suggested == true_classes[indices]).sum() >= 0.93 * is_wrong.sum()


def test_loss_converges_to_margin_softmax_on_clean_labels():
    _, embeddings, labels, _ = make_dataset()
    head = make_head()
    train_head(head, embeddings, labels)
    expected = fastloss.margin_softmax_loss(embeddings, head.weight, labels, backend="chunked")
    torch.testing.assert_close(head(embeddings, labels, indices=torch.arange(NUM_SAMPLES)), expected)


def test_progress_reaches_one_under_heavy_noise_without_correction():
    centers, embeddings, labels, _ = make_dataset(flip_rate=0.4)
    head = make_head(correction_start=None, alpha=-2)
    head.weight.data.copy_(centers)
    assert train_head(head, embeddings, labels, 14)[-1] == 1 and not head.stats.correcting


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_progress_takes_minimum_step_while_agreement_is_low(backend, device):
    head = fastloss.RepFaceLoss(20, 24, backend=backend, device=device)
    head.share.fill_(0.5)
    for _ in range(3):
        head(*make_batch(head, 12, 1))  # all labels are random
    assert head.progress.item() == pytest.approx(3e-4)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(
    ("scale", "progress", "expected_scale"),
    [(64, 0, 2 * math.log(20)), (64, 0.5, 32 + math.log(20)), (5, 0, 5), (30, 1, 30)],
)
def test_schedule_warms_up_scale_without_exceeding_it(backend, device, scale, progress, expected_scale):
    options = {"margin": fastloss.CosFace(0.4), "scale": scale, "tau": 2}  # no gap exceeds this tau
    head = fastloss.RepFaceLoss(20, 24, backend=backend, device=device, **options)
    head.progress.fill_(progress)
    embeddings, labels = make_batch(head, 6)
    margin = fastloss.CosFace(0.16 + 0.24 * progress)
    plain_loss = fastloss.margin_softmax_loss(
        embeddings, head.weight, labels, margin=margin, scale=expected_scale, backend="chunked"
    )
    torch.testing.assert_close(head(embeddings, labels), plain_loss * scale / expected_scale)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(
    ("margin", "expected_progress"),
    [
        (fastloss.ArcFace(), 0.2),
        (fastloss.ArcFace(0.2), 1),
        (fastloss.CosFace(0), 1),
        (fastloss.SphereFace(), 0.2),
        (fastloss.ArcFace(torch.full((20,), 0.5)), 0.2),
        (fastloss.MagFace(), 0.2),
    ],
)
def test_progress_follows_top1_gap_relative_to_margin(backend, device, margin, expected_progress):
    head = fastloss.RepFaceLoss(20, 24, margin=copy.deepcopy(margin), backend=backend, device=device)
    head.share.fill_(0.5)
    set_estimates(head, {TOP1_COSINE: 0.8, NEGATIVE_COSINE: 0.65})
    head(*make_batch(head, 6))
    assert head.progress.item() == pytest.approx(expected_progress, abs=1e-5)


def compute_sample_weights(estimates, coefficients, device, **options):
    """Return the weights of samples of class 0, whose embeddings have `coefficients` for the first centers."""
    options |= {"scale": 8, "reduction": "none", "device": device}
    head = fastloss.RepFaceLoss(200, 400, correction_start=0, **options)
    head.weight.data.copy_(torch.eye(200, 400))
    set_estimates(head, {TOP1_COSINE: 0.8} | estimates)
    embeddings = F.pad(torch.tensor(coefficients, device=device), (0, 398))
    embeddings[:, -1] = (1 - embeddings.square().sum(1)).sqrt()  # orthogonal to every center
    labels = torch.zeros(len(embeddings), dtype=torch.int64, device=device)
    plain_losses = fastloss.margin_softmax_loss(
        embeddings, head.weight, labels, margin=fastloss.CosFace(0), scale=8, reduction="none", backend="chunked"
    )
    head.margin, head.beta = fastloss.CosFace(0), 1.0
    return (head(embeddings, labels) / plain_losses).tolist()


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(("noise_rate", "expected_weight"), [(0.6, 0.15), (0.2, 1 - 0.85 * 0.255)])
def test_rule_downweights_flagged_sample_of_protected_class_only_if_far_from_center(
    backend, device, noise_rate, expected_weight
):
    weights = compute_sample_weights(
        {UNIFORM_NOISE_RATE: noise_rate}, [[0.0, 0.9], [0.5, 0.8]], device, tau=0.1, backend=backend
    )
    assert weights == pytest.approx([expected_weight, 1], abs=1e-3)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(
    ("estimates", "expected_weight"),
    [({}, 1), ({FLAGGED_RATE: 0.175}, 0.5), ({UNIFORM_NOISE_RATE: 0.3}, 0), ({FLIP_RATE: 0.1}, 0)],
    ids=["low_noise", "medium_noise", "high_noise", "flips"],
)
def test_rule_keeps_sample_near_no_class_only_under_low_noise(backend, device, estimates, expected_weight):
    estimates = {UNIFORM_NOISE_RATE: 0.08} | estimates
    weights = compute_sample_weights(
        estimates, [[-0.3, 0.5], [-0.3, 0.9]], device, protect_classes=False, backend=backend
    )
    assert weights == pytest.approx([expected_weight, 0], abs=1e-3)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(
    ("similar_noise_rate", "negative_cosine", "expected_kept"),
    [(0.2, 0.68, False), (0.2, 0.2, True), (0.02, 0.68, True)],
    ids=["close_classes_frequent_flips", "separated_classes", "rare_flips"],
)
def test_rule_drops_sample_with_small_gap_only_if_classes_are_close_and_often_flipped(
    backend, device, similar_noise_rate, negative_cosine, expected_kept
):
    head = fastloss.RepFaceLoss(200, 200, correction_start=0, protect_classes=False, backend=backend, device=device)
    head.progress.fill_(1)
    head.weight.data.copy_(torch.eye(200))
    estimates = {TOP1_COSINE: 0.8, NEGATIVE_COSINE: negative_cosine, SIMILAR_NOISE_RATE: similar_noise_rate}
    set_estimates(head, estimates | {FLIP_RATE: 0.2})
    embeddings = torch.tensor([[0.63, 0.76]], device=device) @ head.weight.detach()[:2]
    head(embeddings, torch.zeros(1, device=device).long())
    assert head.stats.kept.tolist() == [expected_kept]


@pytest.mark.parametrize("stage", ["cleaning", "correcting"])
def test_state_dict_of_release_0_1_0_resumes_in_same_stage_at_full_margin(stage):
    """Release 0.1.0 wrote the fixture: a state dict, the next batch and its loss. Do not regenerate it.

    That loss has the chunked backend's rounding error, which is 6e-6 of it at the batch's cosine of 0.9998.
    """
    saved = torch.load(Path(__file__).parent / "release-0.1.0.pt")[stage]
    fixed_head = fastloss.RepFaceLoss(8, 4, num_samples=12, adaptive=False, backend="chunked")
    head = fastloss.RepFaceLoss(8, 4, num_samples=12)
    for module in (fixed_head, head):
        module.load_state_dict(saved["state"])
    loaded_state = copy_state(head)
    for name, expected in saved["state"].items():
        assert torch.equal(loaded_state[name], expected.to(loaded_state[name])), name
    batch = {"embeddings": saved["embeddings"], "labels": saved["labels"], "indices": saved["indices"]}
    torch.testing.assert_close(compute_results(fixed_head, **batch)[0], saved["loss"])
    if stage == "correcting":
        assert head.suspects().indices.tolist() == saved["suspects"] != []
    for _ in range(2):
        head(**batch)
        assert head.stats.progress == 1 and head.stats.correcting == (stage == "correcting")
