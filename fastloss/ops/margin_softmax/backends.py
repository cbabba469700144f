"""The interface of a backend, the choice between the backends, and the device context in which they run."""

import functools
import importlib
import importlib.util
import sys
import warnings
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from fastloss.native.softmax_library import get_softmax_build_error
from fastloss.ops.margin_softmax import chunked, cpu
from fastloss.ops.margin_softmax.args import (
    ForwardArgs,
    ForwardResult,
    GradientRecord,
    RequestedOutputs,
)
from fastloss.ops.margin_softmax.per_sample import PreparedBatch
from fastloss.ops.margin_softmax.update import OptimizerStep
from fastloss.ops.margin_softmax.workspace import ChunkPlan
from fastloss.torch_internals import assume_constant_result

BACKEND_NAMES = ("chunked", "native", "triton")  # beside the dense "reference", which needs no backward of its own
MAX_WEIGHT_ROWS = 2**31 - 2**20  # on one rank: the kernels use 32-bit row indices
MAX_TRITON_EMBEDDING_SIZE = 4096  # the kernels hold whole rows in registers
AMX_CAPABILITIES = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}


class Backend(Protocol):
    """A module with the functions whose cost grows with the number of classes."""

    def plan_chunks(self, args: ForwardArgs, cache_bytes: int) -> ChunkPlan:
        """Divides the classes into chunks. Raises `ValueError` if the user's `max_workspace` is too small."""

    def compute_forward(
        self, args: ForwardArgs, requested: RequestedOutputs, out: PreparedBatch | None = None
    ) -> ForwardResult:
        """Runs the forward pass over the classes: see args.py. It also stores its statistics in any `out`."""

    def find_top_classes(self, args: ForwardArgs, k: int) -> tuple[Tensor, Tensor]:
        """Each sample's `k` largest cosines in descending order, and their classes; fewer if fewer are visited."""

    def find_nearest_negatives(self, args: ForwardArgs, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each sample's nearest negative cosine and its class; -inf and -1 if it has none, or is not in `mask`."""

    def compute_weight_gradient(
        self, record: GradientRecord, start: int, stop: int, out: Tensor | OptimizerStep, is_packed: bool = False
    ) -> None:
        """Computes the gradient of the visited classes from `start`, the start of a chunk, to `stop`.

        If `out` is an `OptimizerStep`, the gradient is applied to the weight. Otherwise it is written to the rows of
        `out` that match those of the weight, or to consecutive rows from 0 if `is_packed`.
        """

    def apply_update(
        self, step: OptimizerStep, weight: Tensor, start: int, stop: int, gradient: Tensor | None, mask: Tensor | None
    ) -> None:
        """Updates `weight[start:stop]` where `mask` is true. It may overwrite `gradient`, for which None means zero."""


def get_backend(name: str) -> Backend:
    match name:
        case "native":
            return cpu
        case "triton":
            import fastloss.ops.margin_softmax.triton.backend as triton_backend  # Triton is optional

            return triton_backend
        case _:
            return chunked


@functools.cache
def _check_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    triton = importlib.import_module("triton")
    if device.type == "cuda":
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return f"it needs an NVIDIA GPU of compute capability 8.0 or more, got {torch.cuda.get_device_name(device)}"
        try:  # Triton builds its launcher with the system's C compiler, and asserts that libcuda exists
            triton.runtime.driver.active.get_current_target()
        except Exception as error:
            warnings.warn(f"fastloss cannot start Triton, and 'auto' will use a slower backend: {error}", stacklevel=1)
            return f"Triton cannot start: {error}"
    elif device.type != "meta" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
        return f"it needs CUDA tensors, or CPU tensors under TRITON_INTERPRET=1, got tensors on {device}"
    return None


@assume_constant_result
def _get_setup_error(name: str, device: torch.device) -> str | None:
    if name == "triton":
        return _check_triton(device)
    if device.type != "cpu":
        return f"it needs CPU tensors, got tensors on {device}"
    return get_softmax_build_error()


def get_unsupported_reason(name: str, weight: Tensor, compute_dtype: torch.dtype) -> str | None:
    """Why the backend `name` cannot run with `weight` and `compute_dtype`, or None if it can."""
    if name not in ("native", "triton"):
        return None
    if torch.float64 in (compute_dtype, weight.dtype):
        return "it takes float16, bfloat16 and float32, got float64"
    if weight.shape[0] > MAX_WEIGHT_ROWS:
        return f"it takes weights of up to {MAX_WEIGHT_ROWS} rows, got {weight.shape[0]}"
    if name == "triton" and weight.shape[1] > MAX_TRITON_EMBEDDING_SIZE:
        return f"it takes an embedding_size of up to {MAX_TRITON_EMBEDDING_SIZE}, got {weight.shape[1]}"
    return _get_setup_error(name, weight.device)


@functools.cache
def _has_matrix_accelerator(dtype: torch.dtype) -> bool:
    """Whether PyTorch's matmuls use hardware that the native kernels do not: Intel's AMX, or Apple's."""
    if sys.platform == "darwin":
        return True
    return dtype in AMX_CAPABILITIES and bool(torch.cpu.get_capabilities().get(AMX_CAPABILITIES[dtype]))


@functools.cache
def _warn_build_failure(message: str) -> None:
    warnings.warn(f"fastloss is using its slower chunked backend for the heads: {message}", stacklevel=1)


@assume_constant_result
def _is_native_preferred(compute_dtype: torch.dtype) -> bool:
    if _has_matrix_accelerator(compute_dtype):
        return False
    if (message := get_softmax_build_error()) is not None:
        _warn_build_failure(message)
    return True


def select_backend(name: str, weight: Tensor, embeddings_dtype: torch.dtype, compute_dtype: torch.dtype) -> str:
    """Resolves "auto" to the fastest backend that can run. Raises `ValueError` if a named backend cannot."""
    if embeddings_dtype == torch.float64:  # the statistics then have that dtype, whatever the matmuls use
        compute_dtype = embeddings_dtype
    if name != "auto":
        if (reason := get_unsupported_reason(name, weight, compute_dtype)) is not None:
            raise ValueError(f"backend={name!r} cannot run: {reason}")
        return name
    if weight.is_cuda:
        name = "triton"
    elif weight.is_cpu and torch.float64 not in (compute_dtype, weight.dtype) and _is_native_preferred(compute_dtype):
        name = "native"
    else:
        return "chunked"
    return name if get_unsupported_reason(name, weight, compute_dtype) is None else "chunked"


class _AutocastDisabled:
    """`torch.autocast(enabled=False)` without its checks, which cost a small step several percent."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type

    def __enter__(self) -> None:
        torch.set_autocast_enabled(self.device_type, False)

    def __exit__(self, *_: object) -> None:
        torch.set_autocast_enabled(self.device_type, True)


def device_guard(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` current, because Triton launches there, and disables autocast, because each dtype is explicit."""
    device_type = device.type
    has_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if torch.compiler.is_compiling():
        return torch.autocast(device_type, enabled=False) if has_autocast else nullcontext()
    if device_type != "cuda" or device.index == torch.cuda.current_device():
        return _AutocastDisabled(device_type) if has_autocast else nullcontext()
    stack = ExitStack()
    stack.enter_context(torch.cuda.device(device))
    stack.enter_context(torch.autocast("cuda", enabled=False))
    return stack
