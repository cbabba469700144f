"""Device functions that several kernels use. They implement the formulas of ../per_sample.py and ../args.py.

All kernels name sizes alike: B is the batch size, C the number of classes and D the embedding size. `BLOCK_D` is the
power of two that covers a whole row. A center is a row of the weight, and a class has `NUM_SUB_CENTERS` consecutive
centers. The weight's strides, `stride_wc` and `stride_wd`, are constexprs so that loads are vectorized.

The logit of a negative class is s H(c; g), where c is its cosine. These arguments define it:

    scale_ptr                 [], s
    mining_threshold_ptr      [B], g; None without mining
    transform_parameters_ptr  the parameters of H; None for IDENTITY
    interclass_threshold      H is 0 for a cosine above it; or None
    TRANSFORM                 the kind of H: see ../args.py
"""

import math
from typing import Any

import triton
import triton.language as tl

from fastloss.ops.margin_softmax import args as forward_args
from fastloss.ops.margin_softmax import per_sample, workspace
from fastloss.ops.margin_softmax.args import ForwardArgs

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LSE, TARGET, NEAREST = map(tl.constexpr, (per_sample.LSE, per_sample.TARGET, per_sample.NEAREST))
EPSILON = tl.constexpr(per_sample.EPSILON)
CURRICULAR_FACE, CIRCLE, SPHEREFACE2 = map(
    tl.constexpr, (forward_args.CURRICULAR_FACE, forward_args.CIRCLE, forward_args.SPHEREFACE2)
)
MIN_POWER_BASE = tl.constexpr(forward_args.MIN_POWER_BASE)
INF = tl.constexpr(math.inf)
LOG2E = tl.constexpr(math.log2(math.e))
CHUNK_NEAREST_CENTER, CHUNK_NEAREST_COSINE, CHUNK_EXP_OFFSET = map(
    tl.constexpr, (workspace.NEAREST_CENTER, workspace.NEAREST_COSINE, workspace.OFFSET)
)

if INTERPRETED:
    from fastloss.ops.margin_softmax.triton.interpreter import patch_comparison_dtype

    patch_comparison_dtype()


def next_power_of_2(n: int) -> int:
    """`triton.next_power_of_2` takes microseconds per call on the host."""
    return 1 << (n - 1).bit_length()


def get_negative_logit_arguments(args: ForwardArgs) -> dict[str, Any]:
    """Return the kernel arguments that define s H(c; g), except the static `TRANSFORM`."""
    return {
        "scale_ptr": args.scale,
        "mining_threshold_ptr": args.mining_threshold,
        "transform_parameters_ptr": args.transform_parameters,
        "interclass_threshold": args.interclass_threshold,
    }


@triton.jit
def round_to_dtype(values, ptr, PRECISION: tl.constexpr):
    """Round to nearest for a store to `ptr`. Otherwise TF32 matmuls and the interpreter's bf16 cast would truncate."""
    if PRECISION == "tf32":
        values = _round_mantissa(values, 13)
    if INTERPRETED and ptr.dtype.element_ty == tl.bfloat16:
        values = _round_mantissa(values, 16)
    return values.to(ptr.dtype.element_ty)


@triton.jit
def _round_mantissa(values, DROPPED_BITS: tl.constexpr):
    bits = values.to(tl.int32, bitcast=True)
    bits = (bits + ((1 << (DROPPED_BITS - 1)) - 1) + ((bits >> DROPPED_BITS) & 1)) & -(1 << DROPPED_BITS)
    return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)


@triton.jit
def accumulate_dot(a, b, acc, PRECISION: tl.constexpr):
    if INTERPRETED:  # the interpreter's bf16 matmul is incorrect
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def compute_inverse_norm(norms):
    return tl.where(norms == 0, 0.0, 1 / tl.where(norms < EPSILON, EPSILON, norms))


@triton.jit
def load_centers(
    w_ptr,
    centers,
    offs_d,
    D: tl.constexpr,
    stride_wc: tl.constexpr,
    stride_wd: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
):
    """Load `weight[centers, offs_d]` as float32. A negative index gives zeros."""
    ptrs = w_ptr + centers.to(tl.int64) * stride_wc + offs_d.to(tl.int64) * stride_wd
    return tl.load(ptrs, (centers >= 0) & (offs_d < D), 0.0, eviction_policy=EVICTION_POLICY).to(tl.float32)


@triton.jit
def compute_checksums(w, coefficients_ptr, offs_d, D: tl.constexpr):
    """Return the checksums [n, 1] of the float32 weight rows `w` [n, BLOCK_D]: see checksums.py."""
    return tl.sum(w * tl.load(coefficients_ptr + offs_d, offs_d < D, 0.0), 1, keep_dims=True)


@triton.jit
def load_normalized_center(w_ptr, center, offs_d, D: tl.constexpr, stride_wc: tl.constexpr, stride_wd: tl.constexpr):
    w = load_centers(w_ptr, center, offs_d, D, stride_wc, stride_wd, "")
    return w * compute_inverse_norm(tl.sqrt(tl.sum(w * w)))


@triton.jit
def get_center_indices(sampled_classes_ptr, chunk_start, chunk_size, offs_c, sub_center, NUM_SUB_CENTERS: tl.constexpr):
    """Map offsets within a chunk to rows of the weight. Offsets past `chunk_size` map to -1."""
    if sampled_classes_ptr is None:
        classes = chunk_start + offs_c
    else:
        classes = tl.load(sampled_classes_ptr + chunk_start + offs_c, offs_c < chunk_size, 0).to(tl.int32)
    return tl.where(offs_c < chunk_size, classes * NUM_SUB_CENTERS + sub_center, -1)


@triton.jit
def load_mining_threshold(mining_threshold_ptr, offs_b):
    return INF if mining_threshold_ptr is None else tl.load(mining_threshold_ptr + offs_b)


@triton.jit
def transform_negative_logits(
    cosines, mining_threshold, transform_parameters_ptr, interclass_threshold, TRANSFORM: tl.constexpr
):
    """Return H(c; g), dH/dc and dH/db. H(-inf) is -inf, except for SPHEREFACE2, whose logits are only summed."""
    value, slope, bias_slope = cosines, 1.0, 0.0
    if TRANSFORM == SPHEREFACE2:
        a, b, t = (
            tl.load(transform_parameters_ptr),
            tl.load(transform_parameters_ptr + 1),
            tl.load(transform_parameters_ptr + 2),
        )
        base = tl.maximum(0.5 * cosines + 0.5, MIN_POWER_BASE, propagate_nan=tl.PropagateNan.ALL)
        factor = a * tl.exp2((t - 1) * tl.log2(base))
        logit = factor * base + b
        value = log_add_exp(logit, tl.zeros_like(logit))
        bias_slope = tl.exp(tl.minimum(logit, 0.0)) / (1 + tl.exp(-tl.abs(logit)))
        slope = bias_slope * factor * (0.5 * t)
    elif TRANSFORM == CIRCLE:
        m = tl.load(transform_parameters_ptr)
        slope = tl.where(cosines < -m, 0.0, cosines + m)
        value = tl.where(cosines == -INF, cosines, slope * (cosines - m))
    elif transform_parameters_ptr is not None:
        is_hard, t = cosines > mining_threshold, tl.load(transform_parameters_ptr)
        if TRANSFORM == CURRICULAR_FACE:
            value, slope = tl.where(is_hard, cosines * (t + cosines), cosines), tl.where(is_hard, t + 2 * cosines, 1.0)
        else:
            value, slope = tl.where(is_hard, t * cosines + (t - 1), cosines), tl.where(is_hard, t, 1.0)
    if interclass_threshold is not None:
        value = tl.where(cosines > interclass_threshold, 0.0, value)
        slope = tl.where(cosines > interclass_threshold, 0.0, slope)
    return value, slope, bias_slope


@triton.jit
def compute_lse_grad(logit, lse, SUM_LOGITS: tl.constexpr):
    """Return d lse / d logit. With `SUM_LOGITS`, `lse` is the plain sum of the logits."""
    return 1.0 if SUM_LOGITS else tl.exp(logit - tl.where(lse == -INF, INF, lse))


@triton.jit
def log_add_exp(a, b):
    maximum = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    ratio = tl.exp(tl.minimum(a, b) - tl.where(maximum == -INF, 0.0, maximum))
    series = ratio * (1 - ratio * (0.5 - ratio * (1 / 3 - ratio / 4)))  # log1p(ratio), for where 1 + ratio would round
    return maximum + tl.where(ratio < 0.02, series, tl.log(1 + ratio))
