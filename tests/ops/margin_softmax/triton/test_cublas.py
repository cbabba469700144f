"""The weight gradient with a cuBLAS matmul, which small heads and large batches use, with the tiles of an H100."""

import pytest
import torch

import fastloss
from fastloss.ops.margin_softmax.triton import config
from tests.heads import (
    assert_close,
    compute_relative_error,
    compute_results,
    copy_head,
    ignore_near_thresholds,
    make_batch,
)


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"label_smoothing": 0.1}), (torch.float16, {"sub_centers": 2}), (torch.bfloat16, {})],
    ids=str,
)
def test_weight_gradient_with_cublas_matches_reference(device, dtype, options):
    assert config.select_config(device, dtype, 5, 70, 37).use_cublas
    head = fastloss.MarginSoftmaxLoss(37, 70, scale=16, compute_dtype=dtype, backend="triton", device=device, **options)
    embeddings, labels = make_batch(head, 5)
    labels = ignore_near_thresholds(head, embeddings, labels, 1e-3)
    expected = compute_results(copy_head(head), embeddings.double(), labels)[2]
    reference_grad = compute_results(copy_head(head, dtype=torch.float32), embeddings, labels)[2]
    reference_error = compute_relative_error(reference_grad, expected)
    optimizer = fastloss.optim.SGD(head, 0.1, momentum=0.9)
    head(embeddings, labels).backward()
    dense_grad = (head.weight.grad * 1).clone()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[head.weight]["momentum_buffer"], dense_grad)
    assert compute_relative_error(dense_grad, expected) <= (
        1e-4 if dtype == torch.float32 else 2 * reference_error + torch.finfo(dtype).eps
    )


@pytest.mark.usefixtures("h100")
def test_weight_gradient_avoids_cublas_under_fp16_accumulation(device, monkeypatch):
    head = fastloss.MarginSoftmaxLoss(37, 70, scale=16, compute_dtype=torch.float16, backend="triton", device=device)
    inputs = make_batch(head, 5)
    expected = compute_results(head, *inputs)
    monkeypatch.delattr(torch, "bmm")
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert_close(compute_results(head, *inputs), expected)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
