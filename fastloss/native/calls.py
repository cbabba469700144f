"""Launches the LCP and ordinal kernels: allocates their outputs, and packs the `LossArgs` of csrc/loss_args.h."""

import ctypes
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from fastloss.checks import get_accumulation_dtype
from fastloss.native import row_kernels
from fastloss.native.build import BuildError
from fastloss.native.row_library import LOADER

DTYPE_CODES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.int64: 4,
    torch.int32: 5,
    torch.int16: 6,
    torch.int8: 7,
    torch.uint8: 8,
    torch.bool: 8,
}
REDUCTION_CODES = {"none": 0, "sum": 1, "mean": 2}
CUDA_DEVICE_TYPE = "cuda"  # tests set it to "cpu" to run the CUDA path on CPU tensors
_INVALID_TARGET_STATUS = -1
_WORKSPACE_SIZE = 1 + 2 * row_kernels.MAX_BLOCKS  # the scale of the mean, then two partial sums per CUDA block

# Up to `logits`. Kernels read only the data and stride of `loss`, the data of `workspace`, and the data and dtype of
# `grad_logits`, so the other fields are zero padding.
_pack_header = struct.Struct("8q4d q8xq16x q32x 2q24x").pack
_pack_tensor = [struct.Struct(f"{2 + ndim}q{8 * (3 - ndim)}x").pack for ndim in range(4)]
_NULL_TENSOR = bytes(40)

# The entry point's name, the reduction, and the two int_options and four float_options that its header reads.
KernelOptions = tuple[str, str, Sequence[int], Sequence[float]]
Inputs = tuple[Tensor, *tuple[Tensor | None, ...]]  # the logits, the targets and four extra inputs


class InvalidTargetError(ValueError):
    """A CPU kernel read a target that is out of range."""


class HostWorkspace(ctypes.c_double):
    """The workspace of a CPU kernel, which needs only the scale of the mean. A tensor is slower to allocate."""

    def data_ptr(self) -> int:
        return ctypes.addressof(self)


Workspace = Tensor | HostWorkspace


def get_device_type(tensor: Tensor) -> str:
    """A faster `tensor.device.type`, which formats a string on each call."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def _launch_kernel(
    options: KernelOptions, loss: Tensor, workspace: Workspace, gradient: Tensor | None, inputs: Inputs
) -> None:
    """Runs the forward pass if `gradient` is None. Otherwise `loss` holds the gradient with respect to the loss."""
    kernel, reduction, int_options, float_options = options
    logits = inputs[0]
    shape, scratch_size = logits.shape, 0
    if kernel == "fastloss_compute_lcp":  # the layout in LcpLoss::compute_row
        num_sets, num_clauses = int_options
        scratch_size = 4 * shape[1] + 1 + num_sets + 2 * num_clauses
    loss_args = _pack_header(
        shape[0],
        shape[1],
        len(shape),
        REDUCTION_CODES[reduction],
        torch.get_num_threads(),
        scratch_size,
        *int_options,
        *float_options,
        loss.data_ptr(),
        loss.stride(0) if reduction == "none" else 0,
        workspace.data_ptr(),
        0 if gradient is None else gradient.data_ptr(),
        DTYPE_CODES[logits.dtype],
    )
    for tensor in inputs:
        if tensor is None:
            loss_args += _NULL_TENSOR
        else:
            strides = tensor.stride()
            loss_args += _pack_tensor[len(strides)](tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *strides)
    if (device_type := get_device_type(logits)) == CUDA_DEVICE_TYPE:
        row_kernels.launch_loss(kernel, reduction, gradient is not None, logits, scratch_size, loss_args)
    elif device_type != "cpu":
        raise BuildError(f"fastloss's native kernels run on the CPU and on NVIDIA GPUs, not on {logits.device}")
    elif getattr(LOADER.load(), kernel)(loss_args) == _INVALID_TARGET_STATUS:
        raise InvalidTargetError(
            "a target is out of range: ordinal labels must be in 0..K-1, and LCP targets in 0..1 or NaN"
        )


def allocate_loss(logits: Tensor, reduction: str) -> Tensor:
    return logits.new_empty(logits.shape[0] if reduction == "none" else (), dtype=get_accumulation_dtype(logits.dtype))


def allocate_workspace(logits: Tensor) -> Tensor:
    return logits.new_empty(_WORKSPACE_SIZE, dtype=torch.float64)


def allocate_gradient(logits: Tensor) -> Tensor:
    return torch.empty_like(logits, memory_format=torch.contiguous_format)


def run_forward(options: KernelOptions, workspace: Workspace, inputs: Inputs) -> Tensor:
    """Returns the loss, and writes `workspace` for `run_backward`."""
    loss = allocate_loss(inputs[0], options[1])
    _launch_kernel(options, loss, workspace, None, inputs)
    return loss


def run_backward(options: KernelOptions, grad_output: Tensor, workspace: Workspace, inputs: Inputs) -> Tensor:
    gradient = allocate_gradient(inputs[0])
    if gradient.numel():
        _launch_kernel(options, grad_output, workspace, gradient, inputs)
    return gradient
