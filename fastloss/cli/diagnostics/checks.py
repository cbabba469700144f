"""Short checks that the kernels work on a device. Each prints one line, and a failure does not stop the others."""

import copy
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

import fastloss
from fastloss import self_check
from fastloss.cli.diagnostics import baselines
from fastloss.cli.diagnostics.timing import time_interleaved
from fastloss.native.build import BuildError
from fastloss.ops.margin_softmax.backends import get_unsupported_reason

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SGD_OPTIONS: dict[str, Any] = {"lr": 1e-6, "momentum": 0.9, "weight_decay": 5e-4}
TIMED_EMBEDDING_SIZE = 512
LARGE_TIMING_BYTES = 30 * 2**30  # free GPU memory that the dense baseline needs for a million classes, with headroom

type Check = tuple[str, Callable[[], str]]  # a name, and a function that returns the result or raises


def compare_results(actual: dict[str, Any], expected: dict[str, Any], tolerance: float) -> str:
    if (reason := self_check.describe_mismatch(actual, expected, tolerance)) is not None:
        raise AssertionError(reason)
    return f"within {tolerance:g} of float64"


def get_kernel_backend(device: torch.device) -> str:
    return "triton" if device.type == "cuda" else "native"


def check_head_kernels(device: torch.device) -> str:
    """Builds or starts the heads' kernels."""
    backend = get_kernel_backend(device)
    if (reason := get_unsupported_reason(backend, torch.empty(1, 1, device=device), torch.float32)) is not None:
        raise BuildError(f"backend={backend!r} cannot run: {reason}")
    return f"backend={backend!r} is available"


def check_head_parity(
    device: torch.device,
    dtype: torch.dtype,
    batch_size: int,
    num_classes: int,
    head_type: Any = fastloss.MarginSoftmaxLoss,
    **options: Any,
) -> str:
    """Compares fused SGD steps on the kernels with `torch.optim.SGD` steps on the float64 reference."""
    check_head_kernels(device)
    embedding_size, backend = 200, get_kernel_backend(device)
    head = head_type(
        num_classes, embedding_size, scale=16.0, compute_dtype=dtype, backend=backend, device=device, **options
    )
    reference = copy.deepcopy(head).double()
    reference.backend, reference.compute_dtype = "reference", None
    labels = torch.randint(num_classes, (batch_size,), device=device)
    noise = torch.randn(batch_size, embedding_size, device=device)
    inputs = 100 * head.weight.detach()[labels * head.sub_centers] + noise
    results = []
    for module, optimizer in (
        (head, fastloss.optim.SGD(head, 0.0, 0.9)),
        (reference, torch.optim.SGD([reference.weight], 0.0, 0.9)),
    ):
        embeddings = inputs.to(module.weight.dtype, copy=True).requires_grad_()
        for _ in range(3):  # the later steps use the cached launch plan
            (loss := module(embeddings, labels, indices=torch.arange(batch_size))).backward()
            optimizer.step()
            optimizer.zero_grad()
        momentum = optimizer.state[module.weight]["momentum_buffer"]
        results.append({"loss": loss.detach(), "embedding gradient": embeddings.grad, "momentum": momentum})
    return compare_results(results[0], results[1], 1e-4 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps)


def build_parity_checks(device: torch.device) -> Iterator[Check]:
    yield "the heads' kernels", functools.partial(check_head_kernels, device)
    for name, dtype in (HALF_DTYPES | {"float32": torch.float32}).items():
        yield f"ArcFace, {name}", functools.partial(check_head_parity, device, dtype, 129, 20_011)


def build_extended_parity_checks(device: torch.device) -> Iterator[Check]:
    for name, dtype in HALF_DTYPES.items():
        check = functools.partial(check_head_parity, device, dtype)
        yield f"large batch, {name}", functools.partial(check, 801, 20_011)
        yield f"small sampled head, {name}", functools.partial(check, 33, 751, sub_centers=2, sample_rate=0.5)
        options = {"num_samples": 129, "correction_start": 1}
        yield f"RepFace, {name}", functools.partial(check, 129, 20_011, fastloss.RepFaceLoss, **options)


def _check_row_loss_parity(compute_loss: Callable[..., torch.Tensor], logits: torch.Tensor) -> str:
    results = []
    for backend, inputs in (("native", logits.clone()), ("reference", logits.double())):
        loss = compute_loss(inputs.requires_grad_(), backend=backend)
        results.append({"loss": loss.detach(), "gradient": torch.autograd.grad(loss, inputs)[0]})
    return compare_results(results[0], results[1], max(1e-4, torch.finfo(logits.dtype).eps))


def build_row_loss_checks(device: torch.device) -> Iterator[Check]:
    logits, labels = torch.randn(301, 22, device=device), torch.randint(23, (301,), device=device)
    losses = {
        "LCP": functools.partial(fastloss.lcp_loss, targets=(logits > 1).float(), rules=fastloss.rules.Rules.fh37k()),
        "CORAL": functools.partial(fastloss.ordinal_loss, labels=labels),
        "CORN": functools.partial(fastloss.corn_loss, labels=labels),
    }
    for name, compute_loss in losses.items():
        for dtype in (torch.float32, *HALF_DTYPES.values()):
            yield f"{name}, {dtype}", functools.partial(_check_row_loss_parity, compute_loss, logits.to(dtype))


def time_step(
    device: torch.device, dtype: torch.dtype, num_classes: int, batch_size: int, dense_loss: Callable[..., torch.Tensor]
) -> str:
    """Times a default head with the fused SGD against `dense_loss` with `torch.optim.SGD`, on the same weight."""
    head = fastloss.MarginSoftmaxLoss(num_classes, TIMED_EMBEDDING_SIZE, device=device)
    dense_weight = torch.nn.Parameter(head.weight.detach())
    embeddings = torch.randn(batch_size, TIMED_EMBEDDING_SIZE, dtype=dtype, device=device, requires_grad=True)
    labels = torch.randint(num_classes, (batch_size,), device=device)

    def run_step(compute_loss: Callable[..., torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = compute_loss(embeddings, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        embeddings.grad = None

    cases: dict[str, Callable[[], object]] = {
        "fastloss": functools.partial(run_step, head, fastloss.optim.SGD(head, **SGD_OPTIONS)),
        "dense": functools.partial(
            run_step,
            lambda x, y: dense_loss(x, dense_weight, y),
            torch.optim.SGD([dense_weight], fused=True, **SGD_OPTIONS),
        ),
    }
    fastloss_ms, dense_ms = (timing.median * 1e3 for timing in time_interleaved(cases, device).values())
    return f"{fastloss_ms:.2f} ms against {dense_ms:.2f} ms: {dense_ms / fastloss_ms:.2f} times as fast"


def _build_timing_check(device: torch.device, name: str, get_dense_loss: Callable[[], Any]) -> Check:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # so that an earlier check's memory counts as free
        has_memory = torch.cuda.mem_get_info(device)[0] > LARGE_TIMING_BYTES
        dtype, num_classes, batch_size = torch.bfloat16, 1_000_000 if has_memory else 100_000, 512
    else:
        dtype, num_classes, batch_size = torch.float32, 50_000, 256
    title = f"whole step at C={num_classes:,}, B={batch_size}, {dtype}, against {name}"
    return title, lambda: time_step(device, dtype, num_classes, batch_size, get_dense_loss())


def build_eager_timing_checks(device: torch.device) -> Iterator[Check]:
    yield _build_timing_check(device, "eager", lambda: baselines.compute_eager_loss)


def build_compiled_timing_checks(device: torch.device) -> Iterator[Check]:
    yield _build_timing_check(
        device, "torch.compile", lambda: torch.compile(baselines.compute_fusible_loss, dynamic=False)
    )


def run_checks(checks: Iterable[Check], timeout_seconds: float = math.inf) -> bool:
    """Prints the result of each check, and returns whether none failed. No check starts after `timeout_seconds`."""
    all_passed, deadline = True, time.perf_counter() + timeout_seconds
    for name, check in checks:
        start = time.perf_counter()
        try:
            result = check() if start < deadline else f"skipped: past the timeout of {timeout_seconds:g} s"
        except torch.OutOfMemoryError:
            result = "skipped: out of GPU memory"
        except BuildError as error:
            result, all_passed = f"FAILED: {error}", False
        except Exception:
            result, all_passed = f"FAILED\n{traceback.format_exc(limit=-4)}", False
        print(f"{name} [{time.perf_counter() - start:.0f} s]: {result}", flush=True)
    return all_passed
