"""The audit's model is right across class sizes, kinds of noise and shapes of embeddings."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastloss

LONG_TAIL = [max(1, int(150 / rank**0.9)) for rank in range(1, 400)]


def draw_embeddings(class_sizes, embedding_size=64, std=1.0, seed=0):
    """Return embeddings around Gaussian centers, their classes, the centers, and the generator for further draws."""
    generator = torch.Generator().manual_seed(seed)
    classes = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    centers = torch.randn(len(class_sizes), embedding_size, generator=generator)
    embeddings = centers[classes] + std * torch.randn(len(classes), embedding_size, generator=generator)
    return embeddings, classes, centers, generator


def flip_labels(classes, rate, generator):
    num_classes = int(classes.max()) + 1
    others = (classes + torch.randint(1, num_classes, classes.shape, generator=generator)) % num_classes
    return torch.where(torch.rand(len(classes), generator=generator) < rate, others, classes)


def assert_detected(report, is_wrong, min_precision=0.95, min_recall=0.95):
    is_hit = is_wrong[report.suspects.indices]
    assert is_hit.float().mean() >= min_precision and is_hit.sum() >= min_recall * is_wrong.sum()


def make_head(centers):
    head = fastloss.MarginSoftmaxLoss(*centers.shape)
    head.weight.data.copy_(centers)
    return head


@pytest.mark.parametrize(
    ("class_sizes", "std"),
    [([1900, 100], 1), ([1] * 500 + [20] * 30, 1), (LONG_TAIL, 1), (LONG_TAIL, 3), ([30] * 50, 5)],
    ids=["dominant", "singletons", "long-tail", "weak-long-tail", "weak"],
)
def test_audit_accepts_clean_labels(class_sizes, std):
    embeddings, labels, *_ = draw_embeddings(class_sizes, std=std)
    report = fastloss.audit(embeddings, labels)
    assert report.warning is None and report.noise_rate < 0.02
    assert len(report.suspects.indices) < 0.005 * len(labels) and len(report.duplicates.pairs) <= 2


@pytest.mark.parametrize(
    ("class_sizes", "embedding_size", "std", "rate"),
    [
        ([1900, 100], 64, 1, 0.1),
        ([6000] + [30] * 10, 32, 0.7, 0.1),  # two thirds of each small class come from the large one
        ([3] * 400, 64, 1, 0.1),
        ([100] * 30, 64, 1, 0.8),
        ([100] * 4, 4, 0.15, 0.1),
        ([15] * 8, 256, 1.5, 0.15),
    ],
    ids=["two-classes", "dominant", "triples", "mostly-wrong", "low-dimensional", "more-dimensions-than-samples"],
)
def test_audit_detects_random_flips(class_sizes, embedding_size, std, rate):
    embeddings, classes, _, generator = draw_embeddings(class_sizes, embedding_size, std)
    labels = flip_labels(classes, rate, generator)
    report = fastloss.audit(embeddings, labels)
    assert_detected(report, labels != classes)
    assert report.noise_rate == pytest.approx((labels != classes).float().mean().item(), abs=0.05)


def test_audit_detects_flips_in_long_tail():
    embeddings, classes, _, generator = draw_embeddings(LONG_TAIL)
    labels = flip_labels(classes, 0.15, generator)
    assert_detected(fastloss.audit(embeddings, labels), labels != classes, 0.9, 0.65)


def test_audit_detects_flips_under_anisotropic_noise():
    embeddings, classes, _, generator = draw_embeddings([30] * 50)
    embeddings += 3 * torch.randn(len(classes), 4, generator=generator) @ torch.randn(4, 64, generator=generator) + 10
    labels = flip_labels(classes, 0.15, generator)
    assert_detected(fastloss.audit(embeddings, labels), labels != classes)


def test_audit_detects_flips_between_similar_classes():
    embeddings, classes, centers, generator = draw_embeddings([40] * 40)
    embeddings += (centers[classes & ~1] - centers[classes]) * 0.55  # the cosine between siblings is about 0.77
    labels = torch.where(torch.rand(len(classes), generator=generator) < 0.2, classes ^ 1, classes)
    report = fastloss.audit(embeddings, labels)
    assert_detected(report, labels != classes, 0.9, 0.75)
    assert len(report.duplicates.pairs) == 0
    assert (report.suspects.suggested == report.suspects.labels ^ 1).float().mean() > 0.95


def test_audit_probabilities_are_calibrated():
    embeddings, classes, _, generator = draw_embeddings([60] * 100, 32, std=1.8)
    labels = flip_labels(classes, 0.3, generator)
    probabilities = fastloss.audit(embeddings, labels).noise_probabilities
    for low, high in (0, 0.2), (0.2, 0.5), (0.5, 0.8), (0.8, 1):
        mask = (probabilities > low) & (probabilities <= high)
        assert mask.sum() > 100
        assert (labels != classes)[mask].float().mean().item() == pytest.approx(
            probabilities[mask].mean().item(), abs=0.1
        )


def test_audit_does_not_choose_between_two_disagreeing_samples():
    embeddings, labels, _, generator = draw_embeddings([2] * 100 + [20] * 20, std=0.5)
    embeddings[0:20:2] = torch.randn(10, 64, generator=generator)
    report = fastloss.audit(embeddings, labels)
    assert len(report.suspects.indices) == 0 and report.noise_probabilities[:20].min() > 0.25


def test_audit_judges_singleton_only_by_match_with_larger_class():
    embeddings, labels, *_ = draw_embeddings([20] * 20 + [1] * 20, std=0.5)
    embeddings[-1] = embeddings[:20].mean(0)
    report = fastloss.audit(embeddings, labels)
    assert (report.suspects.indices.tolist(), report.suspects.suggested.tolist()) == ([419], [0])
    assert report.noise_probabilities.isnan().nonzero()[:, 0].tolist() == list(range(400, 419))
    assert report.suspects.coverage == 401 / 420 and len(report.duplicates.pairs) == 0


@pytest.mark.parametrize(("class_size", "offset_std"), [(20, 0.3), (1000, 0.05)])
def test_audit_detects_duplicates_whose_means_differ(class_size, offset_std):
    embeddings, labels, _, generator = draw_embeddings([2 * class_size] * 2 + [20] * 30)
    is_moved = (labels < 2) & (torch.arange(len(labels)) % 2 == 0)
    embeddings[is_moved] += offset_std * torch.randn(64, generator=generator)
    report = fastloss.audit(embeddings, labels + 32 * is_moved)
    assert sorted(report.duplicates.pairs.tolist()) == [[0, 32], [1, 33]] and len(report.suspects.indices) == 0
    assert (report.duplicates.sizes == class_size).all()


@pytest.mark.parametrize(
    ("class_sizes", "embedding_size"), [([30] * 30, 64), (LONG_TAIL, 64), ([10] * 8, 256), ([300] * 2, 2)]
)
def test_audit_warns_about_uninformative_embeddings(class_sizes, embedding_size):
    embeddings, labels, *_ = draw_embeddings(class_sizes, embedding_size, std=1e3)
    with pytest.warns(UserWarning, match="too weak to judge"):
        report = fastloss.audit(embeddings, labels)
    assert "too weak" in report.warning and math.isnan(report.noise_rate) and report.noise_probabilities.isnan().all()
    assert len(report.suspects.indices) == len(report.duplicates.pairs) == report.suspects.coverage == 0


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_audit_warns_about_constant_embeddings(value):
    with pytest.warns(UserWarning, match="too weak to judge"):
        assert fastloss.audit(torch.full((60, 8), value), torch.arange(60) % 3).scores.isfinite().all()


def test_audit_warns_if_all_classes_are_singletons():
    with pytest.warns(UserWarning, match="only one sample"):
        report = fastloss.audit(*draw_embeddings([1] * 30)[:2])
    assert report.noise_probabilities.isnan().all() and report.scores.isfinite().all()


@pytest.mark.parametrize("row_count", [20, 200])
def test_audit_head_judges_one_sample_per_class(row_count):
    embeddings, labels, centers, _ = draw_embeddings([1] * 200, std=0.7)
    labels[:2] = torch.tensor([150, 151])
    report = fastloss.audit(embeddings[:row_count], labels[:row_count], make_head(centers))
    assert sorted(report.suspects.suggested.tolist()) == [0, 1] and report.suspects.coverage == 1


@pytest.mark.parametrize("kind", ["memorized", "untrained"])
def test_audit_ignores_head_that_is_not_evidence(kind):
    embeddings, classes, centers, generator = draw_embeddings(LONG_TAIL)
    labels = flip_labels(classes, 0.1, generator)
    memorized = torch.zeros_like(centers).index_add_(0, labels, F.normalize(embeddings))
    head = make_head(memorized if kind == "memorized" else torch.randn(centers.shape, generator=generator))
    assert_detected(fastloss.audit(embeddings, labels, head), labels != classes, 0.9, 0.65)
