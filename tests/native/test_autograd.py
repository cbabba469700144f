"""The fused losses' integration with PyTorch: autograd, autocast, the compiler, devices and streams."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss.rules import AtLeastOne, Excludes, Rules
from tests.native.loss_cases import (
    LOSS_NAMES,
    assert_matches_reference,
    assert_results_close,
    compute_loss_and_grad,
    make_loss_case,
)

parametrize_loss = pytest.mark.parametrize("loss_name", LOSS_NAMES)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@parametrize_loss
def test_fused_loss_is_deterministic_across_thread_counts(loss_name, device):
    logits, loss = make_loss_case(loss_name, 70_001 if device.type == "cuda" else 3001, 35, device)
    assert_matches_reference(loss, logits)
    assert_matches_reference(loss, logits, reduction="none")
    first, original_num_threads = compute_loss_and_grad(loss, logits), torch.get_num_threads()
    try:
        for num_threads in (1, 3):
            torch.set_num_threads(num_threads)
            assert_equal(compute_loss_and_grad(loss, logits), first)
    finally:
        torch.set_num_threads(original_num_threads)


@parametrize_loss
def test_fused_loss_two_forwards_then_two_backwards(loss_name, device):
    (first, first_loss), (second, second_loss) = (
        make_loss_case(loss_name, 40, 9, device),
        make_loss_case(loss_name, 13, 9, device),
    )
    inputs = [tensor for tensor in (first, *first_loss.keywords.values()) if isinstance(tensor, torch.Tensor)]
    before = [tensor.clone() for tensor in inputs]
    total = first_loss(first.requires_grad_()) + second_loss(second.requires_grad_())
    for _ in range(2):
        gradients = torch.autograd.grad(total, (first, second), retain_graph=True)
        assert_equal(
            gradients, (compute_loss_and_grad(first_loss, first)[1], compute_loss_and_grad(second_loss, second)[1])
        )
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)


@parametrize_loss
def test_fused_loss_zero_stride_grad_output(loss_name, device):
    logits, loss = make_loss_case(loss_name, 40, 9, device)
    loss(logits.requires_grad_(), reduction="none").sum().backward()
    assert_equal(logits.grad, compute_loss_and_grad(loss, logits, reduction="sum")[1])


@parametrize_loss
def test_fused_loss_scaling_prevents_float16_underflow(loss_name, device):
    logits, loss = make_loss_case(loss_name, 3000, 9, device, torch.float16)
    assert_matches_reference(lambda z, backend: loss(z, backend=backend) * 65536, logits)


@parametrize_loss
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_fused_loss_above_float16_range(loss_name, backend, device):
    logits, loss = make_loss_case(loss_name, 300, 40, device)
    logits = (logits.sign() * 60_000).half()  # a logit pair's difference also overflows float16
    expected = compute_loss_and_grad(loss, logits.double(), reduction="sum", backend="reference")
    assert expected[0] > 1e6
    assert_results_close(compute_loss_and_grad(loss, logits, reduction="sum", backend=backend), expected, torch.float16)


@parametrize_loss
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_fused_loss_without_labels_is_zero(loss_name, backend, device):
    logits, loss = make_loss_case(loss_name, 20, 9, device)
    name, missing = ("targets", torch.nan) if loss_name == "lcp" else ("labels", -100)
    loss.keywords[name].fill_(missing)
    assert_equal(compute_loss_and_grad(loss, logits, backend=backend), (logits.new_zeros(()), torch.zeros_like(logits)))


@parametrize_loss
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_fused_loss_ignores_default_device(loss_name, backend, device):
    logits, loss = make_loss_case(loss_name, 20, 11, device)
    with torch.device("meta"):
        actual = compute_loss_and_grad(loss, logits, backend=backend)
    assert_results_close(actual, compute_loss_and_grad(loss, logits.double(), backend="reference"))


@parametrize_loss
def test_fused_loss_under_autocast(loss_name, device):
    logits, loss = make_loss_case(loss_name, 20, 8, device, torch.bfloat16)
    expected = compute_loss_and_grad(loss, logits.double(), backend="reference")
    for backend in ("native", "reference"):
        with torch.autocast(device.type, torch.bfloat16):
            actual = compute_loss_and_grad(loss, logits, backend=backend)
        assert_results_close(actual, expected, torch.bfloat16)


@parametrize_loss
def test_fused_loss_second_derivatives(loss_name, device):
    logits, loss = make_loss_case(loss_name, 3, 5, device, torch.float64)
    assert torch.autograd.gradgradcheck(loss, logits.requires_grad_(), fast_mode=True, nondet_tol=1e-12)


@parametrize_loss
def test_fused_loss_with_activation_checkpointing(loss_name, device):
    logits, loss = make_loss_case(loss_name, 20, 8, device)
    assert_equal(
        compute_loss_and_grad(lambda z: checkpoint(lambda x: loss(x * 1), z, use_reentrant=False), logits),
        compute_loss_and_grad(loss, logits),
    )


def test_ordinal_loss_backward_raises_on_modified_labels(device):
    labels = torch.tensor([1, 2], device=device)
    loss = fastloss.ordinal_loss(torch.randn(2, 3, device=device, requires_grad=True), labels)
    labels.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_ordinal_loss_weight_requires_grad(device):
    logits, labels = torch.randn(4, 3, device=device), torch.tensor([0, 1, 2, 3], device=device)
    weights = torch.zeros(4, device=device, requires_grad=True)
    fastloss.ordinal_loss(logits, labels, sample_weights=weights, reduction="sum").backward()
    torch.testing.assert_close(weights.grad, fastloss.ordinal_loss(logits, labels, reduction="none"))
    with pytest.raises(ValueError, match="requires grad"):
        fastloss.ordinal_loss(logits, labels, sample_weights=weights, backend="native")


def test_lcp_loss_trains_after_inference_mode_call(device):
    logits, targets = torch.randn(4, 3, device=device), torch.ones(4, 3, device=device)
    with torch.inference_mode():
        rules = Rules(3, [AtLeastOne([0, "~2"]), Excludes(1, ["~2"])])
        expected = fastloss.lcp_loss(logits, targets, rules)
    assert compute_loss_and_grad(fastloss.lcp_loss, logits, targets=targets, rules=rules)[0] == expected


@parametrize_loss
def test_fused_loss_allocates_only_gradient_at_logits_size(loss_name, device):
    logits, loss = make_loss_case(loss_name, 1000, 50, device)
    input_pointers = {
        tensor.data_ptr() for tensor in (logits, *loss.keywords.values()) if isinstance(tensor, torch.Tensor)
    }
    large_pointers = set()

    class AllocationTracker(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.numel() >= 1000 * 50 // 8:
                large_pointers.add(result.data_ptr())
            return result

    with AllocationTracker():
        loss(logits)
        assert not large_pointers - input_pointers  # no gradient is allocated for logits that do not require grad
        gradient = compute_loss_and_grad(loss, logits)[1]
    assert large_pointers - input_pointers == {gradient.data_ptr()}


@pytest.mark.parametrize("loss_name", ["lcp", "or-cnn"])
def test_fused_loss_compiles_with_inductor(loss_name, device):
    """Compiles before any eager call has copied the rules to the device, then runs at other batch sizes."""
    torch.compiler.reset()
    logits, loss = make_loss_case(loss_name, 30, 13, device)
    compiled = torch.compile(loss, fullgraph=True)
    assert_equal(compute_loss_and_grad(compiled, logits), compute_loss_and_grad(loss, logits))
    for num_rows in (7, 19):
        logits, other = make_loss_case(loss_name, num_rows, 13, device)
        assert_equal(compute_loss_and_grad(compiled, logits, **other.keywords), compute_loss_and_grad(other, logits))


@parametrize_loss
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_fused_loss_traces_without_graph_break(loss_name, backend, device):
    torch.compiler.reset()
    logits, loss = make_loss_case(loss_name, 30, 12, device)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    actual = compute_loss_and_grad(compiled, logits, reduction="none", backend=backend)
    assert_results_close(actual, compute_loss_and_grad(loss, logits.double(), reduction="none", backend="reference"))


def test_lcp_loss_compiled_modules_use_current_options_and_rules(device):
    torch.compiler.reset()
    first, second = (fastloss.LCPLoss(Rules(6, [Excludes(0, [k])])) for k in (4, 5))
    logits, targets = torch.randn(8, 6, device=device), torch.eye(6, device=device)[[0] * 8]

    def compute_both_losses(z):
        return first(z, targets) + 2 * second(z, targets)

    compiled = torch.compile(compute_both_losses, fullgraph=True, backend="aot_eager")
    for first.lam in (0.5, 0.25, 0.75):
        torch.testing.assert_close(
            compute_loss_and_grad(compiled, logits), compute_loss_and_grad(compute_both_losses, logits)
        )


@parametrize_loss
def test_fused_loss_reference_runs_on_meta_device(loss_name):
    logits, loss = make_loss_case(loss_name, 20, 8, "meta")
    value, gradient = compute_loss_and_grad(loss, logits)
    assert (value.shape, gradient.shape, gradient.device.type) == ((), logits.shape, "meta")
    with pytest.raises(RuntimeError, match="not on meta"):
        loss(logits, backend="native")


@pytest.mark.gpu
@parametrize_loss
def test_fused_loss_no_host_sync_on_side_stream_or_cuda_graph(loss_name, device):
    logits, loss = make_loss_case(loss_name, 5000, 22, device)
    expected = compute_loss_and_grad(loss, logits)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            actual = compute_loss_and_grad(loss, logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_equal(actual, expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = compute_loss_and_grad(loss, logits)
    logits.mul_(2)
    graph.replay()
    assert_equal(actual, compute_loss_and_grad(loss, logits))


@pytest.mark.gpu
@parametrize_loss
def test_fused_loss_on_non_current_gpu(loss_name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    logits, loss = make_loss_case(loss_name, 50, 22, "cuda:1")
    assert_matches_reference(loss, logits)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_ordinal_loss_invalid_label_triggers_device_assert():
    code = "fastloss.ordinal_loss(torch.zeros(1, 3).cuda(), torch.tensor([4]).cuda()).item()"
    result = subprocess.run([sys.executable, "-c", f"import torch, fastloss; {code}"], capture_output=True, text=True)
    assert result.returncode
    assert "ordinal labels must be in" in result.stdout + result.stderr
