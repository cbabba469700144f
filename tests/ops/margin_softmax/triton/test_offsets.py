"""Offsets past 2^31, on tensors of that size. Pages that are never accessed use no memory."""

import dataclasses
import importlib
from unittest import mock

import pytest
import torch
from triton.runtime import interpreter

import fastloss
from fastloss.ops.margin_softmax.args import GradientRecord, RequestedOutputs
from fastloss.ops.margin_softmax.backends import get_backend
from fastloss.ops.margin_softmax.triton import backward
from fastloss.ops.margin_softmax.update import OptimizerStep
from tests.heads import FUSED_BACKENDS, assert_close, compute_results
from tests.ops.margin_softmax.forward_args import make_forward_args, prepare_unsharded_batch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a separate test covers large offsets on a GPU")
NUM_CLASSES, EMBEDDING_SIZE = 2**22 + 200, 512


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_sampled_step_accesses_last_weight_rows(backend):
    options = {"sample_rate": 1e-9, "compute_dtype": torch.float32}  # the sample is the batch's classes
    head = fastloss.MarginSoftmaxLoss(
        NUM_CLASSES, EMBEDDING_SIZE, backend=backend, device="meta", dtype=torch.bfloat16, **options
    )
    head.to_empty(device="cpu")
    small_head = fastloss.MarginSoftmaxLoss(8, EMBEDDING_SIZE, backend="reference", dtype=torch.float64)
    head.weight.data[-8:] = small_head.weight.detach()
    small_head.weight.data = head.weight.data[-8:].double()
    embeddings, labels = torch.randn(8, EMBEDDING_SIZE, requires_grad=True), torch.randperm(8)
    *expected, gradient = compute_results(small_head, embeddings.double(), labels)

    optimizer = fastloss.optim.SGD(head, 0.01, momentum=0.9, lazy=True, state_dtype=torch.bfloat16)
    momentum = optimizer.state[head.weight]["momentum_buffer"] = torch.empty_like(head.weight)
    momentum[-8:] = 0
    loss = head(embeddings, labels + NUM_CLASSES - 8)
    loss.backward()
    optimizer.step()
    assert_close([loss, embeddings.grad], expected)
    torch.testing.assert_close(momentum[-8:], gradient.bfloat16())
    torch.testing.assert_close(head.weight[-8:], (small_head.weight - 0.01 * gradient).bfloat16())

    expected_rows = head.weight[-8:].detach() / 2
    decay_step = OptimizerStep(None, None, grad_scale=torch.ones(()), lr=1.0, weight_decay=0.5, beta1=0.0)
    get_backend(backend).apply_update(decay_step, head.weight.detach(), NUM_CLASSES - 8, NUM_CLASSES, None, None)
    assert torch.equal(head.weight[-8:], expected_rows)


@pytest.mark.usefixtures("h100")
def test_kernels_have_no_int32_overflow(monkeypatch, request):
    """One chunk's exponentials exceed 2^31 elements, with the tiles of an H100 and Triton's overflow check.

    Only the first and last programs and iterations run, so the test checks one element: the last row and class.
    """
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=True))

    def get_range_endpoints(*bounds):
        values = range(*(bound.__index__() for bound in bounds))
        return values if len(values) < 4 else [values[0], values[-1]]

    kernel_modules = [
        importlib.import_module(f"fastloss.ops.margin_softmax.triton.{name}")
        for name in ("logits", "merge", "grad_x", "grad_weight", "sparse_grad")
    ]
    for module in (interpreter, *kernel_modules):
        monkeypatch.setattr(module, "range", get_range_endpoints, raising=False)

    batch_size, num_classes, backend = 2**14, 1056 * 128, get_backend("triton")
    weight, embeddings = torch.randn(num_classes, 64), torch.randn(batch_size, 64)
    embeddings[-1] = weight[-1]
    labels = torch.arange(1, batch_size + 1)  # distinct, because one program sums all the rows that have its label
    batch = prepare_unsharded_batch(embeddings, labels, weight, torch.float16)
    args = make_forward_args(
        batch.x_normalized, batch.x_compute, batch.labels, weight, "triton", scale=64.0, max_workspace=2**36
    )
    result = backend.compute_forward(args, RequestedOutputs(grad_x=True, exp_cache=True))
    assert backend.plan_chunks(args, len(result.exp_cache)).num_chunks == 1
    assert (result.nearest_center[-1], result.nearest_cosine[-1].item()) == (num_classes - 1, pytest.approx(1))
    record = GradientRecord(
        args, result.lse, result.exp_cache, result.checksums, batch.center_indices, torch.zeros_like(batch.row_stats)
    )
    # On the CPU, the matmul that replaces cuBLAS would convert all the exponentials to float32, which takes 9 GB.
    matmul_mock = mock.Mock(side_effect=lambda plan, chunk, exp, x_scaled, out: out.zero_())
    monkeypatch.setattr(backward, "_matmul_with_cublas", matmul_mock)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    for allow_fp16_accumulation in (False, True):  # True selects `grad_weight_kernel` instead of cuBLAS
        torch.backends.cuda.matmul.allow_fp16_accumulation = allow_fp16_accumulation
        out = torch.full_like(weight, 7)
        backend.compute_weight_gradient(record, 0, num_classes, out)
        assert (out[-1] != 7).all()
    assert matmul_mock.call_count == 1


@pytest.mark.usefixtures("h100")
def test_select_config_rejects_batch_past_int32_offsets():
    head = fastloss.MarginSoftmaxLoss(10, 512, backend="triton", device="meta", compute_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="at most 4194303 rows"):
        head(torch.empty(2**22, 512, device="meta"), torch.empty(2**22, dtype=torch.int64, device="meta"))
