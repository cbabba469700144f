"""Edge cases of `MarginSoftmaxLoss`: degenerate inputs, option changes, prediction and class sampling."""

import copy
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastloss
from fastloss.ops.margin_softmax import kernels
from fastloss.ops.margin_softmax.args import RequestedOutputs
from fastloss.ops.margin_softmax.backends import get_backend
from fastloss.ops.margin_softmax.sampling import sample_classes
from fastloss.ops.rng import RngState
from tests.heads import (
    ALL_BACKENDS,
    FUSED_BACKENDS,
    MARGINS,
    assert_close,
    compute_relative_error,
    compute_results,
    copy_head,
    make_batch,
)


def build_head(device, backend, num_classes=40, **options):
    return fastloss.MarginSoftmaxLoss(num_classes, 24, backend=backend, device=device, **options)


def spy_on_forward_pass(monkeypatch, backend):
    """Returns a mock that records the eager calls of the backend's `compute_forward`."""
    module = get_backend(backend)
    monkeypatch.setattr(module, "compute_forward", spy := mock.Mock(wraps=module.compute_forward))
    return spy


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_zero_vectors_have_zero_cosine_and_gradient(backend, device):
    head = build_head(device, backend, scale=8.0)
    embeddings, labels = make_batch(head, 6)
    embeddings[0], head.weight.data[labels[1]], head.weight.data[39] = 0, 0, 0
    actual = compute_results(head, embeddings, labels)
    assert not torch.cat([head.stats.target_cosine[:2], actual[1][0], actual[2][labels[1]], actual[2][39]]).any()
    assert_close(actual, compute_results(copy_head(head), embeddings.double(), labels))


@pytest.mark.parametrize(
    ("backend", "margin"), [*(("chunked", name) for name in MARGINS), ("triton", "arc"), ("reference", "arc")]
)
def test_backward_is_finite_at_cosine_of_plus_or_minus_one(backend, device, margin):
    head = build_head(device, backend, margin=MARGINS[margin]())
    head.weight.data[:2] = torch.eye(2, 24)
    embeddings = head.weight.detach()[:4] * torch.tensor([[1.0], [-1], [3], [-3]], device=device)
    assert all(tensor.isfinite().all() for tensor in compute_results(head, embeddings, torch.arange(4, device=device)))


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_nan_center_propagates_to_loss_and_predict(backend, device):
    head = build_head(device, backend, 100)
    head.weight.data[77, 3] = torch.nan
    assert head(torch.randn(3, 24, device=device), torch.arange(3, device=device)).isnan()
    assert (head.predict(torch.randn(6, 24, device=device))[1] == -1).all()


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_forward_with_inplace_margin_and_numpy_options(backend, device):
    class InplaceMargin(fastloss.Margin):
        def forward(self, cosine):
            return cosine.sub_(0.35)

    options = {"ignore_index": np.int64(-1), "sub_centers": np.int64(2), "interclass_threshold": np.float32(0.75)}
    head = build_head(device, backend, margin=InplaceMargin(), mining=fastloss.MVSoftmax(), **options)
    reference, (embeddings, labels) = copy_head(head), make_batch(head, 5)
    reference.margin = fastloss.CosFace(0.35)
    assert_close(compute_results(head, embeddings, labels), compute_results(reference, embeddings.double(), labels))
    torch.testing.assert_close(head.stats.target_cosine, reference.stats.target_cosine, check_dtype=False)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_backward_uses_settings_of_its_forward_call(backend, device):
    head = build_head(device, backend, mining=fastloss.MVSoftmax())
    batches, gradients = [make_batch(head, 5), make_batch(head, 5)], []
    for module in (head, copy_head(head)):
        first_loss = module(batches[0][0].to(module.weight.dtype), batches[0][1])
        module.scale, module.margin.m, module.mining.t = 20, 0.2, 1.3
        loss = first_loss + module(batches[1][0].to(module.weight.dtype), batches[1][1])
        module.scale = 5
        loss /= 2
        gradients.append([torch.autograd.grad(loss, module.weight, retain_graph=True)[0] for _ in range(2)])
    assert torch.equal(*gradients[0])
    assert_close(*gradients)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_forward_does_not_modify_inputs_under_autocast(backend, device):
    head = fastloss.RepFaceLoss(40, 24, num_samples=9, correction_start=0, backend=backend, device=device)
    embeddings, labels = make_batch(head, 5)
    labels[1] = -100
    inputs = embeddings.bfloat16(), labels, torch.arange(5, device=device), head.weight
    expected = [tensor.detach().clone() for tensor in inputs]
    with torch.autocast(device.type, torch.bfloat16):
        compute_results(head, *inputs[:2], indices=inputs[2])
    torch.testing.assert_close([*inputs[:3], head.weight], expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_results_are_bitwise_reproducible(backend, device):
    head = build_head(device, backend, 5)
    batch = make_batch(head, 40)
    assert all(map(torch.equal, compute_results(head, *batch), compute_results(head, *batch)))


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("frozen", ["weight", "embeddings"])
def test_backward_skips_gradient_of_frozen_input(backend, device, frozen, monkeypatch):
    head = build_head(device, backend)
    embeddings, labels = make_batch(head, 5)
    expected = compute_results(head, embeddings, labels)
    head.weight.requires_grad_(frozen != "weight")
    spy = spy_on_forward_pass(monkeypatch, backend)
    loss = head(embeddings.requires_grad_(frozen == "weight"), labels)
    assert spy.call_args.args[1] == RequestedOutputs(grad_x=frozen == "weight", exp_cache=frozen != "weight")
    if frozen == "weight":
        monkeypatch.setattr(get_backend(backend), "compute_weight_gradient", None)
    loss.backward()
    assert torch.equal(*((embeddings.grad, expected[1]) if frozen == "weight" else (head.weight.grad, expected[2])))


def test_backend_change_takes_effect_in_next_call(device, monkeypatch):
    spies = {backend: spy_on_forward_pass(monkeypatch, backend) for backend in FUSED_BACKENDS}
    head = build_head(device, "chunked")
    batch = make_batch(head, 5)
    for backend in [*ALL_BACKENDS, "chunked"]:
        head.backend = backend
        head(*batch)
        assert [name for name, spy in spies.items() if spy.called] == ([] if backend == "reference" else [backend])
        for spy in spies.values():
            spy.reset_mock()
    head.backend = "cuda"
    with pytest.raises(ValueError, match="backend must be"):
        head(*batch)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_forward_accepts_cpu_column_of_small_integer_labels(device, dtype):
    head = build_head(device, "auto", 200)
    embeddings, labels = torch.randn(2, 24, device=device), torch.tensor([156, 3], device=device)
    assert torch.equal(head(embeddings, labels.to("cpu", dtype)[:, None]), head(embeddings, labels))


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("ignore_index", [0, 41, -1])
def test_forward_with_custom_ignore_index(backend, device, ignore_index):
    head = build_head(device, backend, ignore_index=ignore_index)
    embeddings, labels = torch.randn(3, 24, device=device), torch.tensor([5, ignore_index, 39], device=device)
    torch.testing.assert_close(head(embeddings, labels), head(embeddings[::2], labels[::2]))


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(("k", "sub_centers"), [(1, 1), (1, 2), (5, 2), (70, 1)])
def test_predict_matches_topk(backend, device, k, sub_centers):
    head = build_head(device, backend, 70, sub_centers=sub_centers, sample_rate=0.1)
    embeddings = torch.randn(5, 24, device=device)
    embeddings[4, 0] = torch.nan
    cosines, classes = head.predict(embeddings, k)
    expected = (F.normalize(embeddings[:4]) @ F.normalize(head.weight).T).unflatten(1, (70, -1)).amax(2).topk(k)
    torch.testing.assert_close((cosines[:4], classes[:4]), tuple(expected))
    assert (classes[4] == -1).all()
    assert head.predict(embeddings[:0], k)[1].shape == (0, k)


@pytest.mark.parametrize("k", [1, 3])
def test_predict_over_many_chunks(device, k, monkeypatch):
    head = build_head(device, "chunked", 9000, max_workspace=2**21)
    embeddings = torch.randn(5, 24, device=device)
    monkeypatch.setattr("fastloss.nn.margin_softmax.PREDICT_BATCH_SIZE", 2)
    expected = (F.normalize(embeddings) @ F.normalize(head.weight).T).topk(k)
    torch.testing.assert_close(head.predict(embeddings, k), tuple(expected))


def test_functional_matches_module(device):
    options = {"margin": fastloss.CosFace(0.2), "scale": 30.0, "mining": fastloss.MVSoftmax(), "sub_centers": 2}
    head = build_head(device, "auto", **copy.deepcopy(options))
    embeddings, labels = make_batch(head, 9)
    assert torch.equal(
        fastloss.margin_softmax_loss(embeddings, head.weight, labels, **options), head(embeddings, labels)
    )


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(("sample_rate", "expected_count"), [(0.1, 11), (0.01, 6)])
def test_sample_rate_sets_class_count_and_includes_labels(backend, device, sample_rate, expected_count):
    head = build_head(device, backend, 101, sample_rate=sample_rate, scale=4.0)
    embeddings, labels = torch.randn(6, 24, device=device), torch.tensor([0, 100, 100, -100, 50, 51], device=device)
    first_mask, second_mask = (compute_results(head, embeddings, labels)[2].any(1) for _ in range(2))
    assert first_mask.sum() == second_mask.sum() == expected_count
    assert first_mask[[0, 50, 51, 100]].all()
    assert not torch.equal(first_mask, second_mask)
    assert compute_results(head.eval(), embeddings, labels)[2].any(1).all()


@pytest.mark.parametrize(
    ("num_classes", "sample_size", "num_required"), [(2, 2, 3), (23, 9, 9), (40, 40, 1), (1500, 700, 30)]
)
def test_sample_classes_kernel_matches_pytorch(device, num_classes, sample_size, num_required):
    rng = RngState(torch.randint(2**62, (), device=device), torch.tensor(5, device=device))
    required_classes = torch.randperm(num_classes + 2, device=device)[:num_required] - 1
    arguments = rng, required_classes, num_classes, sample_size
    assert torch.equal(sample_classes(*arguments, kernels.draw_optional_mask), sample_classes(*arguments))


def test_sample_classes_is_uniform_over_optional_classes():
    required_classes, seed = torch.tensor([3, 4, 5, 3, -1]), torch.tensor(7)
    samples = [sample_classes(RngState(seed, torch.tensor(call)), required_classes, 23, 9) for call in range(3000)]
    counts = torch.cat(samples).bincount()
    assert counts[3:6].tolist() == [3000] * 3
    assert (torch.cat([counts[:3], counts[6:]]) - 900).abs().max() < 100  # four standard deviations


def test_meta_head_materializes_and_pickles():
    head = fastloss.RepFaceLoss(40, 24, num_samples=9, scale=20.0, device="meta").to_empty(device="cpu")
    head.reset_parameters()
    batch = make_batch(head, 5)
    head(*batch)
    assert torch.equal(pickle.loads(pickle.dumps(head))(*batch), head(*batch))
    assigned_head = fastloss.RepFaceLoss(40, 24, num_samples=9, scale=20.0, device="meta")
    assigned_head.load_state_dict(copy.deepcopy(head.state_dict()), assign=True)
    assert torch.equal(assigned_head(*batch), head(*batch))
    assert head.weight.std().item() == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("options", [{}, {"sample_rate": 0.2, "margin": fastloss.AdaFace()}], ids=["plain", "sampled"])
def test_step_does_not_synchronize_with_host(device, options):
    device = device if device.type == "cuda" else "meta"
    head = fastloss.RepFaceLoss(300, 24, num_samples=50, device=device, **copy.deepcopy(options))
    optimizer = fastloss.optim.AdamW(head, 0.1)
    embeddings, labels = torch.randn(5, 24, device=device, requires_grad=True), torch.arange(5, device=device)
    if device != "meta":
        torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            head(embeddings, labels, indices=labels).backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        assert head.stats.accuracy.shape == head.predict(embeddings)[0][0, 0].shape == ()
    finally:
        if device != "meta":
            torch.cuda.set_sync_debug_mode("default")


def test_training_without_triton_installed():
    program = """if True:
        import sys; sys.modules["triton"] = None
        import torch, fastloss
        head = fastloss.RepFaceLoss(10, 4)
        head(torch.randn(3, 4), torch.arange(3)).backward()
        print(bool(head.weight.grad.any()))
        head.backend = "triton"
        head(torch.randn(3, 4), torch.arange(3))"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "True\n"
    assert "Triton is not installed" in result.stderr


@pytest.mark.gpu
@pytest.mark.exclusive_gpu
def test_step_with_more_than_int32_max_weight_elements(device):
    """Only the last `num_nonzero` centers are nonzero, so a small head with those centers is the reference."""
    num_classes, num_nonzero = 2**22 + 1000, 2000
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of free GPU memory")
    head = fastloss.MarginSoftmaxLoss(
        num_classes, 512, device=device, compute_dtype=torch.bfloat16, max_workspace=12 * 2**30
    )
    head.weight.data[:-num_nonzero] = 0  # each adds exp(0), which is negligible next to a sample's nearest classes
    small_head = fastloss.MarginSoftmaxLoss(num_nonzero, 512, device=device, compute_dtype=torch.bfloat16)
    small_head.weight.data = head.weight.data[-num_nonzero:].clone()
    small_labels = torch.randint(num_nonzero, (600,), device=device)
    labels = small_labels + num_classes - num_nonzero
    embeddings = small_head.weight.detach()[small_labels.roll(1)] + small_head.weight.detach()[small_labels.roll(2)]
    actual = compute_results(head, embeddings, labels)
    actual[2] = actual[2][-num_nonzero:].clone()  # frees the full gradient
    expected = compute_results(copy_head(small_head), embeddings.double(), small_labels)
    dense = compute_results(copy_head(small_head, dtype=torch.float32), embeddings, small_labels)
    for actual_value, dense_value, expected_value in zip(actual, dense, expected, strict=True):
        tolerance = 2 * compute_relative_error(dense_value, expected_value) + torch.finfo(torch.bfloat16).eps
        assert compute_relative_error(actual_value, expected_value) <= tolerance
    optimizer = fastloss.optim.SGD(head, 0.1, momentum=0.9)
    head(embeddings, labels).backward()
    optimizer.step()
    torch.testing.assert_close(head.weight[-num_nonzero:], small_head.weight - 0.1 * actual[2])


@pytest.mark.gpu
def test_label_out_of_range_triggers_device_assert():
    program = """if True:
        import torch, fastloss
        print(fastloss.MarginSoftmaxLoss(9, 8).cuda()(torch.ones(1, 8).cuda(), torch.tensor([9]).cuda()))"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "a label is out of range" in result.stderr + result.stdout
