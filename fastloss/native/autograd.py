"""Autograd support for the LCP and ordinal kernels, and dispatch between a kernel and its reference.

Eager calls use an autograd Function. Dispatching a custom operator costs several times a small batch's arithmetic, so
the operators are used only for compiled code and tensor subclasses. The backward pass recomputes from the logits, so no
intermediate of their size is saved, and any loss scale is applied before the gradient is rounded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastloss import self_check
from fastloss.checks import select_transform_backend
from fastloss.native import calls, cuda
from fastloss.native.build import SOURCE_DIRECTORY
from fastloss.native.row_library import is_available, load_cuda_kernels
from fastloss.torch_internals import is_transform_active

Reference = Callable[[Tensor], Tensor]  # the loss as a function of the logits
ExtraInputs = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
SELF_CHECK_DEVICE_TYPE = "cuda"
_self_check_results: dict[tuple[Any, ...], bool] = {}


class _FusedLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, constants: tuple[calls.KernelOptions, Reference, tuple[Tensor | None, ...]]
    ) -> Tensor:
        ctx.options, ctx.reference, other_inputs = constants
        is_cuda = calls.get_device_type(logits) == calls.CUDA_DEVICE_TYPE
        inputs: calls.Inputs = (logits, *other_inputs)
        ctx.workspace = workspace = calls.allocate_workspace(logits) if is_cuda else calls.HostWorkspace()
        try:
            loss = calls.run_forward(constants[0], workspace, inputs)
        except calls.InvalidTargetError as error:
            kernel_error = error
        else:
            ctx.save_for_backward(*inputs)
            return loss
        ctx.reference(logits)  # raises an error that reports the invalid value
        raise kernel_error

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            return torch.autograd.grad(ctx.reference(saved[0]), saved[0], grad_output, create_graph=True)[0], None
        return calls.run_backward(ctx.options, grad_output, ctx.workspace, saved), None


_OPTIONS_SCHEMA = "str kernel, str reduction, int[] int_options, float[] float_options"
_INPUTS_SCHEMA = "Tensor logits, Tensor targets, Tensor? extra0, Tensor? extra1, Tensor? extra2, Tensor? extra3"
torch.library.define("fastloss::row_loss", f"({_OPTIONS_SCHEMA}, {_INPUTS_SCHEMA}) -> (Tensor, Tensor)")
torch.library.define(
    "fastloss::row_gradient", f"({_OPTIONS_SCHEMA}, Tensor grad_output, Tensor workspace, {_INPUTS_SCHEMA}) -> Tensor"
)


@torch.library.impl("fastloss::row_loss", ("cpu", "cuda"))
def _compute_row_loss(*arguments: Any) -> tuple[Tensor, Tensor]:
    workspace = calls.allocate_workspace(arguments[4])
    return calls.run_forward(arguments[:4], workspace, arguments[4:]), workspace


@torch.library.impl("fastloss::row_gradient", ("cpu", "cuda"))
def _compute_row_gradient(*arguments: Any) -> Tensor:
    return calls.run_backward(arguments[:4], arguments[4], arguments[5], arguments[6:])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[:4]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[4:])


def _compute_backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradient = torch.ops.fastloss.row_gradient(*ctx.options, grad_output, *ctx.saved_tensors)
    return *[None] * 4, gradient, *[None] * 5


@torch.library.register_fake("fastloss::row_loss")
def _allocate_row_loss_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    return calls.allocate_loss(arguments[4], arguments[1]), calls.allocate_workspace(arguments[4])


torch.library.register_fake("fastloss::row_gradient", lambda *arguments: calls.allocate_gradient(arguments[6]))
torch.library.register_autograd("fastloss::row_loss", _compute_backward, setup_context=_setup_context)


def _passes_self_check(
    options: calls.KernelOptions, reference: Reference, logits: Tensor, other_inputs: tuple[Tensor | None, ...]
) -> bool:
    """Returns whether the kernel matches the reference on this GPU. Runs once for each row shape and dtype."""
    if (logits.device,) in _self_check_results:  # one failure disables the kernels on this device
        return False
    key = logits.device, *options[:2], logits.dtype, logits.shape[1:]
    if key in _self_check_results or self_check.is_capturing(logits.device) or not logits.numel():
        return True

    def compare_with_reference() -> str | None:
        random_logits = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(
            logits.device, logits.dtype
        )
        results = []
        for loss in (lambda leaf: _FusedLossFunction.apply(leaf, (options, reference, other_inputs)), reference):
            value = loss(leaf := random_logits.clone().requires_grad_())
            # A mean's gradient over many rows would underflow in fp16.
            grad_output = torch.full_like(value, min(len(leaf), 2**12) if options[1] == "mean" else 1)
            results.append(
                {"the loss": value.detach(), "the gradient": torch.autograd.grad(value, leaf, grad_output)[0]}
            )
        return self_check.describe_mismatch(results[0], results[1], 0.02)

    if any(other is not None and other.is_inference() for other in other_inputs):  # autograd could not save it
        return True
    nvrtc_version = cuda.get_nvrtc_version() if logits.is_cuda else None
    subject = f"{key[1:]} {self_check.hash_sources(SOURCE_DIRECTORY)}, NVRTC {nvrtc_version}"
    if (report := self_check.run_check(logits.device, subject, compare_with_reference)) is None:
        return _self_check_results.setdefault(key, True)
    reference(logits)  # raises if the failure was caused by invalid input
    self_check.warn_failure(report)
    return _self_check_results.setdefault((logits.device,), False)


def _has_kernels(options: calls.KernelOptions, logits: Tensor, device_type: str) -> bool:
    if device_type != calls.CUDA_DEVICE_TYPE:
        return device_type == "cpu" and is_available()
    needs_backward = logits.requires_grad and torch.is_grad_enabled()
    is_float64 = logits.dtype == torch.float64
    return load_cuda_kernels(logits.device, options[0], is_float64, options[1] != "none", needs_backward)


def compute_fused_loss(
    backend: str,
    options: calls.KernelOptions,
    reference: Reference,
    logits: Tensor,
    targets: Tensor,
    extra_inputs: ExtraInputs,
) -> Tensor:
    """Runs the kernel that `options` names, or `reference`, depending on `backend`."""
    if is_transform_active():
        backend = select_transform_backend(backend)
    device_type = calls.get_device_type(logits)
    if backend == "reference" or (backend == "auto" and not _has_kernels(options, logits, device_type)):
        return reference(logits)
    for extra in extra_inputs:
        if extra is not None and extra.requires_grad and torch.is_grad_enabled():
            if backend == "auto":
                return reference(logits)
            raise ValueError('backend="native" differentiates only the logits, but a weight or cost requires grad')
    if torch.compiler.is_compiling() or type(logits) not in (Tensor, torch.nn.Parameter):
        return torch.ops.fastloss.row_loss(*options, logits, targets, *extra_inputs)[0]
    needs_self_check = backend == "auto" and device_type == SELF_CHECK_DEVICE_TYPE
    if needs_self_check and not _passes_self_check(options, reference, logits, (targets, *extra_inputs)):
        return reference(logits)
    return _FusedLossFunction.apply(logits, (options, reference, (targets, *extra_inputs)))
