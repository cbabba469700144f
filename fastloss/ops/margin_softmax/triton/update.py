"""The optimizer step for weight rows that a kernel holds in registers. It implements ../update.py in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastloss.native.integers import ceil_div
from fastloss.ops.margin_softmax.triton.common import next_power_of_2, round_to_dtype
from fastloss.ops.margin_softmax.triton.launch import Kernel
from fastloss.ops.margin_softmax.update import HALF_FORMATS, HASH_MULTIPLIERS, TENSOR_STRIDE, OptimizerStep

HASH_MULTIPLIER_1, HASH_MULTIPLIER_2 = map(tl.constexpr, HASH_MULTIPLIERS)
KEY_STRIDE = tl.constexpr(TENSOR_STRIDE)
FP16_MANTISSA_BITS, FP16_MIN_EXPONENT = map(tl.constexpr, HALF_FORMATS[torch.float16])
BF16_MANTISSA_BITS, BF16_MIN_EXPONENT = map(tl.constexpr, HALF_FORMATS[torch.bfloat16])

# For a kernel that stores the gradient instead of applying it.
NO_UPDATE_ARGUMENTS: dict[str, Any] = dict.fromkeys(
    (
        "exp_avg_ptr",
        "exp_avg_sq_ptr",
        "mean_square_ptr",
        "grad_scale_ptr",
        "bias_corrections_ptr",
        "rounding_key_ptr",
        "lr_ptr",
        "lr",
        "weight_decay",
        "beta1",
        "beta2",
        "one_minus_beta1",
        "one_minus_beta2",
        "eps",
        "NESTEROV",
    )
)


def get_update_arguments(step: OptimizerStep) -> dict[str, Any]:
    """Return the kernel arguments of `apply_optimizer_step`."""
    lr_tensor, lr = (step.lr, 1.0) if isinstance(step.lr, Tensor) else (None, step.lr)
    return {
        "exp_avg_ptr": step.exp_avg,
        "exp_avg_sq_ptr": step.exp_avg_sq,
        "mean_square_ptr": step.mean_square,
        "grad_scale_ptr": step.grad_scale,
        "bias_corrections_ptr": step.bias_corrections,
        "rounding_key_ptr": step.rounding_key,
        "lr_ptr": lr_tensor,
        "lr": lr,
        "weight_decay": step.weight_decay,
        "beta1": step.beta1,
        "beta2": step.beta2,
        "one_minus_beta1": 1.0 - step.beta1,
        "one_minus_beta2": 1.0 - step.beta2,
        "eps": step.eps,
        "NESTEROV": step.nesterov,
    }


@triton.jit
def _store_rounded(ptr, offsets, values, mask, rounding_key_ptr, TENSOR_INDEX: tl.constexpr):
    """Store the weight (index 0), `exp_avg` (1) or `exp_avg_sq` (2), rounded as by `round_stochastically`."""
    if rounding_key_ptr is not None and ptr.dtype.element_ty != tl.float32:
        IS_FP16: tl.constexpr = ptr.dtype.element_ty == tl.float16
        MANTISSA_BITS: tl.constexpr = FP16_MANTISSA_BITS if IS_FP16 else BF16_MANTISSA_BITS
        MIN_EXPONENT: tl.constexpr = FP16_MIN_EXPONENT if IS_FP16 else BF16_MIN_EXPONENT
        bits = (offsets + (tl.load(rounding_key_ptr) + TENSOR_INDEX * KEY_STRIDE)).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * HASH_MULTIPLIER_1
        bits = (bits ^ (bits >> 15)) * HASH_MULTIPLIER_2
        uniform = (bits >> (9 + MANTISSA_BITS)).to(tl.float32) * 2.0 ** (MANTISSA_BITS - 23)
        exponent_bits = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, (127 + MIN_EXPONENT) << 23)
        ulp_bits = exponent_bits - (MANTISSA_BITS << 23)
        inverse_ulp = (-ulp_bits + (254 << 23)).to(tl.float32, bitcast=True)
        values = tl.floor(values * inverse_ulp + uniform) * ulp_bits.to(tl.float32, bitcast=True)
    tl.store(ptr + offsets, round_to_dtype(values, ptr, "ieee"), mask, eviction_policy="evict_first")


@triton.jit
def load_optimizer_state(ptr, offsets, mask):
    """Separate from `apply_optimizer_step`, so that a kernel can issue the load early."""
    return 0.0 if ptr is None else tl.load(ptr + offsets, mask, 0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def apply_optimizer_step(
    w_ptr,
    rows,  # [n, 1], of the weight
    offsets,  # [n, BLOCK_D], into the weight and the optimizer state
    mask,
    w,  # the old weight at `offsets`
    grad,
    exp_avg,  # the old state at `offsets`
    exp_avg_sq,
    exp_avg_ptr,  # the first moment or momentum buffer, or None
    exp_avg_sq_ptr,  # AdamW's second moment, or None
    mean_square_ptr,  # [rows], Riemannian RMSprop's state, or None
    grad_scale_ptr,  # [], multiplies the gradient, for loss scaling and clipping
    bias_corrections_ptr,  # [2], 1 - beta1^step and 1 - beta2^step; None for SGD
    rounding_key_ptr,  # [], the seed of stochastic rounding, or None
    lr_ptr,  # [], overrides `lr`; or None
    lr,
    weight_decay,
    beta1,  # or the momentum
    beta2,
    one_minus_beta1,  # computed on the host in float64
    one_minus_beta2,
    eps,
    NESTEROV: tl.constexpr,
    D: tl.constexpr,
):
    """Store the new weight and optimizer state."""
    grad *= tl.load(grad_scale_ptr)
    if lr_ptr is not None:
        lr = tl.load(lr_ptr).to(tl.float32)
    if mean_square_ptr is not None:
        row_mask = tl.max(mask.to(tl.int32), 1, keep_dims=True) != 0
        mean_square = beta2 * tl.load(mean_square_ptr + rows, row_mask, 0.0)
        mean_square += one_minus_beta2 / D * tl.sum(grad * grad, 1, keep_dims=True)
        tl.debug_barrier()  # every thread of a row reads its state
        tl.store(mean_square_ptr + rows, mean_square, row_mask)
        weight_square = tl.sum(w * w, 1, keep_dims=True)
        denominator = tl.sqrt(mean_square / tl.load(bias_corrections_ptr + 1)) + eps
        w -= lr * tl.sqrt(weight_square / D) / denominator * grad
        new_square = tl.sum(w * w, 1, keep_dims=True)
        w *= tl.where(new_square == weight_square, 1.0, tl.sqrt(weight_square / tl.maximum(new_square, 1e-37)))
    elif exp_avg_sq_ptr is not None:
        exp_avg += one_minus_beta1 * (grad - exp_avg)
        exp_avg_sq = beta2 * exp_avg_sq + one_minus_beta2 * grad * grad
        _store_rounded(exp_avg_sq_ptr, offsets, exp_avg_sq, mask, rounding_key_ptr, 2)
        numerator = exp_avg / tl.load(bias_corrections_ptr)
        w -= lr * (numerator / (tl.sqrt(exp_avg_sq / tl.load(bias_corrections_ptr + 1)) + eps) + weight_decay * w)
    else:
        direction = grad + weight_decay * w
        if exp_avg_ptr is not None:
            exp_avg = beta1 * exp_avg + direction
            direction = direction + beta1 * exp_avg if NESTEROV else exp_avg
        w -= lr * direction
    if exp_avg_ptr is not None:
        _store_rounded(exp_avg_ptr, offsets, exp_avg, mask, rounding_key_ptr, 1)
    _store_rounded(w_ptr, offsets, w, mask, rounding_key_ptr, 0)


@Kernel
@triton.jit(do_not_specialize=["row_start", "num_rows"])
def optimizer_step_kernel(
    w_ptr,  # in/out: [centers, D]
    grad_ptr,  # [num_rows, D]; None for a zero gradient
    row_mask_ptr,  # [num_rows], the rows to update; None for all
    row_start,  # the first row of the weight to update
    num_rows,
    exp_avg_ptr,  # from here to NESTEROV: see `apply_optimizer_step`
    exp_avg_sq_ptr,
    mean_square_ptr,
    grad_scale_ptr,
    bias_corrections_ptr,
    rounding_key_ptr,
    lr_ptr,
    lr,
    weight_decay,
    beta1,
    beta2,
    one_minus_beta1,
    one_minus_beta2,
    eps,
    NESTEROV: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_W: tl.constexpr,  # the number of rows for each program
):
    offs_w = tl.program_id(0).to(tl.int64) * BLOCK_W + tl.arange(0, BLOCK_W)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    row_mask = offs_w < num_rows if row_mask_ptr is None else tl.load(row_mask_ptr + offs_w, offs_w < num_rows, 0) != 0
    offsets, mask = (row_start + offs_w) * D + offs_d, row_mask & (offs_d < D)
    w = tl.load(w_ptr + offsets, mask, 0.0).to(tl.float32)
    grad = tl.zeros_like(w) if grad_ptr is None else tl.load(grad_ptr + offs_w * D + offs_d, mask, 0.0)
    exp_avg = load_optimizer_state(exp_avg_ptr, offsets, mask)
    exp_avg_sq = load_optimizer_state(exp_avg_sq_ptr, offsets, mask)
    apply_optimizer_step(
        w_ptr,
        row_start + offs_w,
        offsets,
        mask,
        w,
        grad,
        exp_avg,
        exp_avg_sq,
        exp_avg_ptr,
        exp_avg_sq_ptr,
        mean_square_ptr,
        grad_scale_ptr,
        bias_corrections_ptr,
        rounding_key_ptr,
        lr_ptr,
        lr,
        weight_decay,
        beta1,
        beta2,
        one_minus_beta1,
        one_minus_beta2,
        eps,
        NESTEROV,
        D,
    )


def apply_update(
    step: OptimizerStep, weight: Tensor, start: int, stop: int, gradient: Tensor | None, mask: Tensor | None
) -> None:
    """Apply `step` to `weight[start:stop]`, or to those of its rows that `mask` selects."""
    embedding_size = weight.shape[1]
    block_d = next_power_of_2(embedding_size)
    block_w = max(1, 2048 // block_d)
    launch = optimizer_step_kernel.bind(
        weight.device,
        (ceil_div(stop - start, block_w),),
        row_start=start,
        num_rows=stop - start,
        D=embedding_size,
        BLOCK_D=block_d,
        BLOCK_W=block_w,
    )
    launch(w_ptr=weight, grad_ptr=gradient, row_mask_ptr=mask, **get_update_arguments(step))
