"""Every driver against the float64 reference, at shapes around its vector, thread group, chunk and block sizes."""

import dataclasses
import platform
from pathlib import Path

import pytest
import torch

import fastloss
from fastloss.native import build, calls, library, row_kernels
from tests.native.cuda_emulator import emulate_kernels
from tests.native.loss_cases import (
    LOSS_NAMES,
    RTOL,
    assert_matches_reference,
    compute_loss_and_grad,
    copy_with_layout,
    make_loss_case,
    make_rules,
)

SHAPES = [(1, 1), (300, 3), (17, 16), (40, 22), (33, 99), (5, 200), (5, 600)]
HALF_DTYPES = [torch.float16, torch.bfloat16]


def patch_library(monkeypatch, target):
    loaded = library.open_library(target)
    monkeypatch.setattr(calls.LOADER, "try_load", lambda: loaded)


def emulate_cuda(monkeypatch, max_blocks, last_block_only=False):
    emulate_kernels(monkeypatch, last_block_only)
    monkeypatch.setattr(calls, "CUDA_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(row_kernels, "MAX_BLOCKS", max_blocks)
    allocate_scratch = row_kernels._allocate_scratch
    monkeypatch.setattr(row_kernels, "_allocate_scratch", lambda *args: allocate_scratch(*args).fill_(0xFF))  # NaN


@pytest.fixture(params=["this machine", "avx512's width", "avx2", "default", "emulated cuda"])
def device(request, device, monkeypatch):
    """Selects the host's driver, the CPU driver at another vector width, or the CUDA driver emulated on the CPU."""
    if request.param == "this machine":
        return device
    if request.param == "emulated cuda":
        emulate_cuda(monkeypatch, max_blocks=3)
    elif request.param == "avx512's width":
        target = build.get_cpu_target()
        patch_library(monkeypatch, dataclasses.replace(target, flags=(*target.flags, "-O1", "-DFL_VECTOR_BYTES=64")))
    else:
        if request.param == "avx2" and (
            platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT"
        ):
            pytest.skip("needs AVX2")
        patch_library(monkeypatch, build.get_cpu_target(request.param))
    return torch.device("cpu")


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_driver_matches_reference_across_shapes(loss_name, reduction, device):
    for num_rows, num_columns in SHAPES:
        logits, loss = make_loss_case(loss_name, num_rows, num_columns, device)
        assert_matches_reference(loss, logits, reduction=reduction)


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
@pytest.mark.parametrize("dtype", [torch.float64, *HALF_DTYPES])
def test_driver_matches_reference_across_dtypes(loss_name, dtype, device):
    logits, loss = make_loss_case(loss_name, 37, 21, device, dtype)
    assert_matches_reference(loss, logits, reduction="sum")


@pytest.mark.parametrize("num_columns", [1500, 4000])
def test_driver_rows_at_and_above_shared_memory_limit(num_columns, device):
    logits, loss = make_loss_case("lcp", 5, num_columns, device)
    assert_matches_reference(loss, logits, reduction="none")
    assert_matches_reference(loss, logits.double())


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_driver_strided_logits(loss_name, device):
    logits, loss = make_loss_case(loss_name, 35, 19, device)
    nan_buffer = torch.full((70, 60, *logits.shape[2:]), torch.nan, device=device)
    views = [
        nan_buffer[:35, 5:24],
        nan_buffer[::2, :38:2],
        nan_buffer[35:, :57:3],
        nan_buffer[:19, :35].transpose(0, 1),
    ]
    for view in views:
        nan_buffer.fill_(torch.nan)
        assert_matches_reference(loss, view.copy_(logits))
    assert_matches_reference(loss, logits[:1].expand_as(logits))
    assert_matches_reference(loss, logits[:, :1].expand_as(logits))
    assert_matches_reference(loss, logits.movedim(-1, 0).contiguous().movedim(0, -1))


def get_tensor_arguments(loss):
    return {name: tensor for name, tensor in loss.keywords.items() if isinstance(tensor, torch.Tensor)}


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
@pytest.mark.parametrize("layout", ["reversed", "every second", "every third", "one row", "one column"])
def test_driver_strided_targets_weights_and_grad_output(loss_name, layout, device):
    logits, loss = make_loss_case(loss_name, 35, 19, device)
    strided = {name: copy_with_layout(tensor, layout) for name, tensor in get_tensor_arguments(loss).items()}
    grad_output = copy_with_layout(torch.rand(35, device=device), layout)
    results = []
    for convert_layout in (lambda tensor: tensor, torch.Tensor.contiguous):
        value = loss(
            logits.requires_grad_(), **{name: convert_layout(strided[name]) for name in strided}, reduction="none"
        )
        results.append((value, torch.autograd.grad(value, logits, convert_layout(grad_output))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def copy_with_large_stride(tensor, axis):
    """Returns a copy whose last offsets along `axis` exceed 2^31. The memory between elements is never accessed."""
    strides = list(tensor.stride())
    strides[axis] = -(-(2**31) // max(1, tensor.shape[axis] - 2))
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@pytest.mark.parametrize("loss_name", ["lcp", "coral", "or-cnn"])
def test_driver_input_offsets_above_int32(loss_name, device):
    logits, loss = make_loss_case(loss_name, 19, 18, device, torch.bfloat16)
    inputs = {
        name: tensor.to(torch.int8 if name == "labels" else logits.dtype)
        for name, tensor in get_tensor_arguments(loss).items()
    }
    inputs["logits"] = logits
    expected = compute_loss_and_grad(loss, **inputs, reduction="none")
    for name, tensor in inputs.items():
        for axis in range(tensor.dim()):
            actual = compute_loss_and_grad(
                loss, **inputs | {name: copy_with_large_stride(tensor, axis)}, reduction="none"
            )
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("loss_name", ["lcp", "coral", "or-cnn"])
@pytest.mark.parametrize("driver", ["cpu", "emulated cuda", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_driver_gradient_offsets_above_int32(loss_name, driver, monkeypatch, tmp_path_factory):
    """Repeats one row with a stride of 0. On the CPU only the last rows run, so few gradient pages are committed."""
    if driver == "emulated cuda":
        emulate_cuda(monkeypatch, max_blocks=2**31 - 1, last_block_only=True)
    elif driver == "cpu":
        monkeypatch.setenv("FASTLOSS_CACHE", str(tmp_path_factory.getbasetemp()))
        flags = (*build.get_cpu_target().flags, "-O0", f"-I{build.SOURCE_DIRECTORY}")
        patch_library(monkeypatch, build.Target("last-rows", str(Path(__file__).with_name("last_rows.cpp")), flags))
    device = "cuda" if driver == "cuda" else "cpu"
    logits = torch.randn(1, 256, *[2] * (loss_name == "or-cnn"), device=device).bfloat16()

    def compute_last_row_gradient(num_rows, logits, backend):
        repeated = logits.expand(num_rows, *logits.shape[1:]).requires_grad_()
        if loss_name == "lcp":
            loss, other_inputs = fastloss.lcp_loss, ((logits < 1).expand_as(repeated), make_rules(256))
        else:
            loss, other_inputs = fastloss.ordinal_loss, (torch.tensor(100, device=device).expand(num_rows),)
        value = loss(repeated, *other_inputs, reduction="none", backend=backend)
        return torch.autograd.grad(value, repeated, value.new_ones(()).expand(num_rows))[0][-1].double()

    actual = compute_last_row_gradient(2**31 // logits.numel() + 20, logits, "native")
    torch.testing.assert_close(
        actual, compute_last_row_gradient(1, logits.double(), "reference"), rtol=RTOL[logits.dtype], atol=0
    )


@pytest.mark.parametrize("loss_name", LOSS_NAMES)
def test_driver_empty_batch_returns_zero(loss_name, device):
    logits, loss = make_loss_case(loss_name, 0, 7, device)
    for backend in ("native", "reference"):
        for reduction, expected in (("mean", 0.0), ("sum", 0.0), ("none", [])):
            value, gradient = compute_loss_and_grad(loss, logits, reduction=reduction, backend=backend)
            assert value.tolist() == expected
            assert gradient.shape == logits.shape


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_driver_reads_16_bit_values_exactly(dtype, device):
    numbers = torch.arange(-(2**15), 2**15, 1 if dtype == torch.float16 else 3).short().view(dtype)
    logits = numbers[: len(numbers) // 64 * 64].reshape(-1, 64).to(device)
    labels = torch.zeros(len(logits), dtype=torch.long, device=device)
    value, gradient = compute_loss_and_grad(
        fastloss.ordinal_loss, logits, labels=labels, reduction="none", backend="native"
    )
    float32_result = compute_loss_and_grad(
        fastloss.ordinal_loss, logits.float(), labels=labels, reduction="none", backend="native"
    )
    torch.testing.assert_close(
        (value, gradient), (float32_result[0], float32_result[1].to(dtype)), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_driver_16_bit_rounding_matches_pytorch(dtype, device):
    ties = torch.tensor(
        [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25, 65519, 65520, 3.4e38]
    )
    weights = torch.cat([ties, -ties, torch.randn(500) * 2.0 ** torch.randint(-30, 20, (500,))]).to(device)
    logits = torch.full((1, len(weights)), torch.inf, dtype=dtype, device=device)
    labels = torch.zeros(1, dtype=torch.long, device=device)
    gradient = compute_loss_and_grad(
        fastloss.ordinal_loss, logits, labels=labels, task_weights=weights, backend="native"
    )[1]
    assert torch.equal(gradient[0], weights.to(dtype))


@pytest.mark.parametrize("dtype", [*calls.DTYPE_CODES])
def test_driver_accepts_every_target_dtype(dtype, device):
    logits, targets = torch.randn(20, 35, device=device), torch.rand(20, 35, device=device) < 0.5
    expected = compute_loss_and_grad(fastloss.lcp_loss, logits, targets=targets.float(), rules=make_rules(35))
    actual = compute_loss_and_grad(fastloss.lcp_loss, logits, targets=targets.to(dtype), rules=make_rules(35))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
