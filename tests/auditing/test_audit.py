"""`fastloss.audit` detects injected label noise, accepts every documented input type, and has no side effects."""

import copy
import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fastloss
from fastloss.auditing import reader
from tests.ranks import run_ranks

NUM_CLASSES, EMBEDDING_SIZE, NUM_DUPLICATES = 40, 96, 3


class NoisyDataset(NamedTuple):
    embeddings: torch.Tensor
    labels: torch.Tensor
    true_labels: torch.Tensor  # -1 for an outlier
    centers: torch.Tensor  # class NUM_CLASSES + i is a duplicate of class i
    is_noisy: torch.Tensor


def make_dataset(flip_rate=0.2, outlier_rate=0.1, num_duplicates=NUM_DUPLICATES, samples_per_class=30, offset=0.0):
    generator = torch.Generator().manual_seed(0)
    centers = F.normalize(torch.randn(NUM_CLASSES, EMBEDDING_SIZE, generator=generator))
    true_labels = torch.arange(NUM_CLASSES).repeat(samples_per_class)
    draws = torch.rand(2, len(true_labels), generator=generator)
    is_flipped, is_outlier = draws[0] < flip_rate, draws[0] > 1 - outlier_rate
    labels = torch.where(
        is_flipped,
        (true_labels + torch.randint(1, NUM_CLASSES, true_labels.shape, generator=generator)) % NUM_CLASSES,
        true_labels,
    )
    labels = torch.where((labels < num_duplicates) & (draws[1] < 0.5), labels + NUM_CLASSES, labels)
    embeddings = centers[true_labels] * ~is_outlier[:, None] + 0.06 * torch.randn(
        len(true_labels), EMBEDDING_SIZE, generator=generator
    )
    embeddings = F.normalize(embeddings) + offset
    centers = torch.cat([centers, centers[:num_duplicates]])
    return NoisyDataset(embeddings, labels, true_labels.masked_fill(is_outlier, -1), centers, is_flipped | is_outlier)


def make_head(centers, sub_centers=1, **options):
    """The last sub-center of each class is the true one. The others are equal, and must not count as duplicates."""
    head = fastloss.MarginSoftmaxLoss(len(centers), EMBEDDING_SIZE, sub_centers=sub_centers, **options)
    weight = torch.ones(len(centers), sub_centers, EMBEDDING_SIZE)
    weight[:, -1] = 3 * centers
    head.weight.data.copy_(weight[head.shard.start : head.shard.stop].flatten(0, 1))
    return head


def assert_noise_detected(report, data):
    indices, labels, suggested, score = report.suspects
    assert data.is_noisy[indices].float().mean() > 0.99 and data.is_noisy[indices].sum() > 0.98 * data.is_noisy.sum()
    assert (torch.where(suggested < 0, -1, suggested % NUM_CLASSES) == data.true_labels[indices]).float().mean() > 0.99
    assert torch.equal(labels, data.labels[indices]) and torch.equal(score, report.scores[indices])
    assert torch.equal(report.noise_probabilities, report.scores.sigmoid())
    assert torch.equal(report.duplicates.sizes, data.labels.bincount()[report.duplicates.pairs])
    assert (score.diff() <= 0).all() and report.suspects.coverage == 1
    assert sorted(report.duplicates.pairs.tolist()) == [[index, NUM_CLASSES + index] for index in range(NUM_DUPLICATES)]
    assert (report.duplicates.cosines.diff() <= 0).all() and report.duplicates.cosines.min() > 0.9
    assert report.noise_rate == pytest.approx(data.is_noisy.float().mean().item(), abs=0.04)


def assert_reports_close(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual.scores, expected.scores, rtol=tolerance, atol=tolerance)
    assert sorted(actual.suspects.indices.tolist()) == sorted(expected.suspects.indices.tolist())
    assert sorted(actual.duplicates.pairs.tolist()) == sorted(expected.duplicates.pairs.tolist())


@pytest.mark.parametrize("options", [{}, {"offset": 0.5}, {"flip_rate": 0.5}], ids=str)
def test_audit_detects_flips_outliers_and_duplicates(options, device):
    data = make_dataset(**options)
    assert_noise_detected(fastloss.audit(data.embeddings.to(device), data.labels), data)


@pytest.mark.parametrize("sub_centers", [1, 3])
def test_audit_does_not_modify_head(sub_centers, device):
    data = make_dataset()
    head = make_head(data.centers, sub_centers, sample_rate=0.1, device=device)
    state_before, rng_state = copy.deepcopy(head.state_dict()), torch.get_rng_state()
    report = fastloss.audit(data.embeddings.requires_grad_(), data.labels, head)
    assert_noise_detected(report, data)
    torch.testing.assert_close(head.state_dict(), state_before, rtol=0, atol=0)
    assert head.training and not report.scores.requires_grad and torch.equal(torch.get_rng_state(), rng_state)


def test_audit_sharded_head_matches_unsharded():
    data = make_dataset()

    def compute_scores():
        head = make_head(data.centers, 2, process_group=dist.group.WORLD)
        return fastloss.audit(data.embeddings, data.labels, head).scores

    for actual in run_ranks(2, compute_scores):
        torch.testing.assert_close(
            actual, fastloss.audit(data.embeddings, data.labels, make_head(data.centers, 2)).scores
        )


@pytest.mark.parametrize("samples_per_class", [2, 3, 30])
def test_audit_clean_data_has_no_suspects(samples_per_class):
    data = make_dataset(0, 0, 0, samples_per_class)
    report = fastloss.audit(data.embeddings, data.labels)
    assert len(report.suspects.indices) == 0 and report.duplicates.pairs.shape == report.duplicates.sizes.shape == (
        0,
        2,
    )
    assert report.scores.isfinite().all() and report.suspects.coverage == 1 and report.noise_rate < 0.005


def test_audit_flip_into_singleton_class_flags_only_flipped_sample():
    data = make_dataset(0, 0, 0)
    keep_mask = (data.labels != 0) | (torch.arange(len(data.labels)) == 0)
    embeddings, labels = data.embeddings[keep_mask], data.labels[keep_mask]
    labels[5] = 0
    suspects = fastloss.audit(embeddings, labels).suspects
    assert (suspects.indices.tolist(), suspects.suggested.tolist()) == ([5], [5])


def test_audit_two_classes():
    data = make_dataset(0, 0, 0)
    embeddings, labels = data.embeddings[data.labels < 2], data.labels[data.labels < 2]
    labels[:3] = 1 - labels[:3]
    report = fastloss.audit(embeddings, labels)
    assert sorted(report.suspects.indices.tolist()) == [0, 1, 2] and len(report.duplicates.pairs) == 0


def test_audit_identity_with_three_labels():
    data = make_dataset(0, 0, 0)
    labels = data.labels.clone()
    labels[data.labels == 7] = torch.tensor([7, 40, 41]).repeat(10)
    report = fastloss.audit(data.embeddings, labels)
    assert sorted(report.duplicates.pairs.tolist()) == [[7, 40], [7, 41], [40, 41]] and report.noise_rate < 1e-3


def test_audit_consistent_across_input_types_and_batch_sizes(tmp_path, monkeypatch):
    data = make_dataset()
    expected, array = fastloss.audit(data.embeddings, data.labels), data.embeddings.numpy()
    np.save(tmp_path / "rows.npy", array.astype(">f8"))
    monkeypatch.setattr(reader, "BATCH_SIZE", 500)
    assert_reports_close(
        fastloss.audit(np.load(tmp_path / "rows.npy", mmap_mode="r"), data.labels.tolist()), expected, 0.02
    )
    expected = fastloss.audit(data.embeddings, data.labels)
    assert_reports_close(
        fastloss.audit(np.asfortranarray(array * 1e25), data.labels.numpy().astype(np.uint8)), expected
    )
    assert_reports_close(fastloss.audit(array.astype(np.float16), data.labels[:, None]), expected, 0.02)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_reports_close(fastloss.audit(data.embeddings.clone(), data.labels.clone()), expected)


def test_audit_pandas_columns_with_string_labels():
    data = make_dataset()
    names = [None, *(f"class {label:02}" for label in data.labels[1:])]
    table = pd.DataFrame({"embedding": list(data.embeddings.numpy()), "name": names}, range(len(names), 0, -1))
    expected = fastloss.audit(data.embeddings, data.labels.index_fill(0, torch.tensor(0), -100))
    assert expected.class_names is None
    for embeddings in table["embedding"], pd.DataFrame(data.embeddings.numpy()):
        report = fastloss.audit(embeddings, table["name"])
        assert_reports_close(report, expected)
        assert report.class_names == sorted(set(names[1:]))
        assert report.noise_probabilities.isnan().nonzero().tolist() == [[0]]


def test_audit_noncontiguous_and_ignored_labels():
    data = make_dataset()
    expected = fastloss.audit(data.embeddings, data.labels)
    embeddings = torch.cat([torch.full((2, EMBEDDING_SIZE), torch.nan), data.embeddings])
    report = fastloss.audit(embeddings, torch.cat([torch.tensor([-100, -100]), data.labels * 10**12]))
    assert torch.equal(report.scores, F.pad(expected.scores, (2, 0), value=-torch.inf))
    assert torch.equal(report.suspects.indices, expected.suspects.indices + 2)
    assert torch.equal(report.suspects.suggested, (expected.suspects.suggested * 10**12).clamp_min(-1))
    assert torch.equal(report.duplicates.pairs, expected.duplicates.pairs * 10**12)
    loaded = pickle.loads(pickle.dumps(report))
    assert loaded.suspects.coverage == len(data.labels) / len(embeddings)
    assert torch.equal(loaded.duplicates.sizes, expected.duplicates.sizes)


def test_audit_drops_zero_embeddings():
    data = make_dataset(0, 0, 0, offset=0.5)
    suspects = fastloss.audit(data.embeddings.index_fill(0, torch.tensor([3]), 0), data.labels).suspects
    assert (suspects.indices.tolist(), suspects.suggested.tolist()) == ([3], [-1])


def test_audit_tensor_sizes_are_linear_in_row_count(monkeypatch):
    class MaxNumelRecorder(TorchDispatchMode):
        max_numel = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.max_numel = max(self.max_numel, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    labels = torch.arange(2000) % 500
    array = (torch.randn(500, 32)[labels] + 0.1 * torch.randn(2000, 32)).numpy()
    monkeypatch.setattr(reader, "BATCH_SIZE", 250)
    with MaxNumelRecorder() as recorder:
        fastloss.audit(array, labels)
    assert recorder.max_numel < 500**2


@pytest.mark.parametrize("with_head", [False, True])
def test_audit_progress_bar_reaches_total(with_head, monkeypatch, capsys):
    data, final_fractions = make_dataset(), []
    monkeypatch.setattr("fastloss.auditing.report.tqdm.close", lambda bar: final_fractions.append(bar.n / bar.total))
    fastloss.audit(data.embeddings, data.labels, make_head(data.centers) if with_head else None, progress=True)
    assert final_fractions[0] == 1 and "audit" in capsys.readouterr().err
    fastloss.audit(data.embeddings, data.labels)
    assert capsys.readouterr().err == ""


EMBEDDINGS, LABELS = torch.eye(4, EMBEDDING_SIZE), torch.tensor([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((EMBEDDINGS.tolist(), LABELS), TypeError, "a tensor, a NumPy array"),
        ((EMBEDDINGS.numpy().astype(np.uint8), LABELS), TypeError, "floating-point"),
        ((EMBEDDINGS[0], LABELS), ValueError, "shape"),
        ((EMBEDDINGS[:0], LABELS[:0]), ValueError, "shape"),
        ((EMBEDDINGS, LABELS[:3]), ValueError, r"labels must have shape \[4\]"),
        ((EMBEDDINGS, ["a", "b", "a", 1]), TypeError, "all integers or all strings"),
        ((EMBEDDINGS, [0, 1, 0, 0.5]), TypeError, "got 0.5"),
        ((EMBEDDINGS, list("aaaa")), ValueError, "only class 'a'"),
        ((EMBEDDINGS, list("abab"), make_head(EMBEDDINGS)), TypeError, "integer class indices"),
        ((EMBEDDINGS, LABELS.float()), TypeError, "integer"),
        ((EMBEDDINGS, LABELS - 1), ValueError, r"labels\[0\] is -1"),
        ((EMBEDDINGS, LABELS * 0), ValueError, "two classes"),
        ((EMBEDDINGS, LABELS * 0 - 100), ValueError, "every label is ignored"),
        ((EMBEDDINGS / torch.tensor([1, 1, 0, 1])[:, None], LABELS), ValueError, r"embeddings\[2\] is not finite"),
        ((EMBEDDINGS, LABELS, torch.nn.Linear(EMBEDDING_SIZE, 2)), TypeError, "head must be"),
        ((EMBEDDINGS, LABELS * 2, make_head(EMBEDDINGS[:2])), ValueError, r"labels\[1\] is 2"),
        ((EMBEDDINGS[:, :5], LABELS, make_head(EMBEDDINGS)), ValueError, rf"\[rows, {EMBEDDING_SIZE}\]"),
        ((EMBEDDINGS, LABELS, make_head(EMBEDDINGS / 0)), ValueError, r"head\.weight is not finite"),
    ],
)
def test_audit_invalid_input_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        fastloss.audit(*arguments)
