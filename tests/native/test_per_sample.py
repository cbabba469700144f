"""The heads' per-sample kernels against their PyTorch equivalent, on the CPU driver and the emulated CUDA driver."""

import re
from unittest import mock

import pytest
import torch

import fastloss
from fastloss.native import build, per_sample
from fastloss.nn import margins, step
from fastloss.ops.repface import args as repface_args
from fastloss.ops.repface import bank
from tests.heads import MARGINS, assert_close, assert_same_state, compute_results, copy_head, make_batch, spread_centers
from tests.native.cuda_emulator import emulate_kernels


@pytest.fixture(params=["cpu", "emulated_cuda"], autouse=True)
def driver(request, monkeypatch):
    if request.param == "emulated_cuda":
        emulate_kernels(monkeypatch)
        monkeypatch.setattr(per_sample, "launch_on_cpu", per_sample.launch_on_gpu)
    return request.param


def assert_matches_pytorch(head, batch_size, call_count=2, make_keywords=dict):
    """Both paths share the native backend's B x C kernels, so their cosines differ only by rounding."""
    for _ in range(call_count):
        expected_head = copy_head(head, "native", head.weight.dtype)
        embeddings, labels = make_batch(head, batch_size)
        labels[1::7], keywords = -100, make_keywords()
        with mock.patch.object(step, "are_kernels_available", return_value=False):
            expected = compute_results(expected_head, embeddings, labels, **keywords)
        assert_close(compute_results(head, embeddings, labels, **keywords), expected)
        assert_same_state(head.state_dict(), expected_head.state_dict(), tolerance=1e-4)


@pytest.mark.parametrize("margin_name", MARGINS)
@pytest.mark.parametrize("options", [{}, {"mining": fastloss.MVSoftmax(), "sub_centers": 2}], ids=["plain", "mining"])
def test_margins_match_pytorch(margin_name, options):
    head = fastloss.MarginSoftmaxLoss(12, 21, margin=MARGINS[margin_name](), backend="native", **options)
    assert_matches_pytorch(head, 9)


@pytest.mark.parametrize(
    "options",
    [
        {"sample_rate": 0.5},
        {"label_smoothing": 0.1},
        {"class_weights": torch.linspace(0.5, 2, 300)},
        {"reduction": "none"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_match_pytorch_with_several_tasks(options):
    assert_matches_pytorch(fastloss.MarginSoftmaxLoss(300, 140, backend="native", **options), 131, call_count=1)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("batch_size", [1, 131])
def test_repface_matches_pytorch(adaptive, batch_size):
    """The batch of 131 takes two tasks, and repeats sample indices."""
    options = {"adaptive": adaptive, "correction_start": 1, "protect_classes": False, "mining": None}
    head = spread_centers(fastloss.RepFaceLoss(24, 12, num_samples=200, backend="native", **options))
    assert_matches_pytorch(head, batch_size, 3, lambda: {"indices": torch.randint(200, (batch_size,))})


@pytest.mark.parametrize(("label", "index", "name"), [(12, 0, "labels"), (-1, 0, "labels"), (0, 5, "indices")])
def test_invalid_input_raises_and_keeps_state(driver, label, index, name):
    head = fastloss.RepFaceLoss(12, 8, num_samples=5, backend="native")
    expected_state = copy_head(head, "native", torch.float32).state_dict()
    with (
        pytest.raises(ValueError, match=name) if driver == "cpu" else pytest.raises(RuntimeError, match="out of range")
    ):
        head(torch.randn(2, 8), torch.tensor([3, label]), indices=torch.tensor([1, index]))
    assert_same_state(head.state_dict(), expected_state)


@pytest.mark.parametrize("driver", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("header", "module"), [("repface_rule.h", repface_args), ("repface.h", bank), ("margins.h", margins)]
)
def test_constants_match_python(header, module):
    source = (build.SOURCE_DIRECTORY / "per_sample" / header).read_text()
    declarations = " ".join(re.findall(r"^constexpr .*", source, re.MULTILINE))
    actual = {
        re.sub(r"(?<=.)(?=[A-Z])", "_", name).upper(): float(value)
        for name, value in re.findall(r"\bk(?!Pi\b)(\w+) = ([-\d.e]+)", declarations)
    }
    assert actual
    assert actual == {name: getattr(module, name) for name in actual}
