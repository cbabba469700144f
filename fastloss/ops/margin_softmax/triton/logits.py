"""The forward matmul, fused with all elementwise work on the logits.

Each program processes one tile of classes. It reads their centers once, writes them to `w_normalized` in the compute
dtype, and multiplies them with the embeddings while they are in L2. For each row and tile it writes

    exp = dH/dc 2^(z - exp_offset)      z = s H(c) log2(e); 0 for the row's label and for all but the nearest sub-center
    tile_stats = the maximum cosine, exp_offset, and the sum of 2^(z - exp_offset)

`exp_offset` keeps `exp` in the range of its dtype at any scale. It is quantized, in bf16 and float32 so coarsely that
the tiles of a row nearly always have the same one. `exp` has one [B, BLOCK_C] plane for each tile and sub-center, and
the rows of `w_normalized` are in the same order.
"""

import triton
import triton.language as tl

from fastloss.native.integers import ceil_div
from fastloss.ops.margin_softmax.triton.common import (
    CIRCLE,
    CURRICULAR_FACE,
    INF,
    LOG2E,
    accumulate_dot,
    compute_checksums,
    compute_inverse_norm,
    get_center_indices,
    load_centers,
    load_mining_threshold,
    round_to_dtype,
    transform_negative_logits,
)
from fastloss.ops.margin_softmax.triton.config import reduce_register_pressure
from fastloss.ops.margin_softmax.triton.launch import Kernel, Launcher
from fastloss.ops.margin_softmax.triton.plan import Chunk, LaunchPlan


@triton.jit
def compute_exponentials(
    cosines,  # [rows, BLOCK_C]; -inf where masked
    scale_log2,  # s log2(e)
    mining_threshold,
    transform_parameters_ptr,
    interclass_threshold,
    TRANSFORM: tl.constexpr,
    SUM_LOGITS: tl.constexpr,
    IS_FP16: tl.constexpr,
):
    """Return `exp`, the three tile statistics, and with SUM_LOGITS the sum of dH/db."""
    max_cosine = tl.max(cosines, 1)
    value, slope, bias_slope = transform_negative_logits(
        cosines, mining_threshold, transform_parameters_ptr, interclass_threshold, TRANSFORM
    )
    if SUM_LOGITS:
        valid_mask = cosines != -INF
        logit_sum = tl.sum(tl.where(valid_mask, value, 0.0), 1) * (scale_log2 / LOG2E)
        bias_grad = tl.sum(tl.where(valid_mask, bias_slope, 0.0), 1)
        return tl.where(valid_mask, slope, 0.0), max_cosine, tl.zeros_like(logit_sum), logit_sum, bias_grad
    else:
        # The largest exponential is in (2^(MAX_EXPONENT - OFFSET_STEP), 2^MAX_EXPONENT].
        MAX_EXPONENT: tl.constexpr = 12.0 if IS_FP16 else 72.0
        OFFSET_STEP: tl.constexpr = 4.0 if IS_FP16 else 96.0
        if TRANSFORM >= CURRICULAR_FACE or interclass_threshold is not None:
            max_value = tl.max(value, 1, keep_dims=True)
        else:  # H is monotonic, so `value` needs no registers yet
            max_value, _, _ = transform_negative_logits(
                max_cosine[:, None], mining_threshold, transform_parameters_ptr, interclass_threshold, TRANSFORM
            )
        exp_offset = tl.ceil((tl.maximum(max_value * scale_log2, -1e9) - MAX_EXPONENT) / OFFSET_STEP) * OFFSET_STEP
        exp = tl.exp2(value * scale_log2 - exp_offset)
        return exp * slope, max_cosine, tl.reshape(exp_offset, max_cosine.shape), tl.sum(exp, 1), 0.0


@triton.jit
def _accumulate_cosines(
    acc,
    x_compute_ptr,
    offs_b,
    w_tile_ptr,
    d_padded,
    D_PADDED: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Return `acc + x_compute[offs_b] @ w_tile.T`."""
    offs_k = tl.arange(0, BLOCK_K)
    x_ptrs = x_compute_ptr + offs_b[:, None] * D_PADDED + offs_k[None, :]
    w_ptrs = w_tile_ptr + tl.arange(0, BLOCK_C)[None, :] * D_PADDED + offs_k[:, None]
    for k in range(0, d_padded, BLOCK_K):
        acc = accumulate_dot(tl.load(x_ptrs + k), tl.load(w_ptrs + k), acc, PRECISION)
    return acc


@triton.jit
def _pack_sub_center(cosines, sub_center, NUM_SUB_CENTERS: tl.constexpr):
    """Encode `sub_center` in the low mantissa bits, so that the maximum carries its argmax in the same register."""
    MASK: tl.constexpr = 1 if NUM_SUB_CENTERS == 2 else 3 if NUM_SUB_CENTERS <= 4 else 7 if NUM_SUB_CENTERS <= 8 else 15
    return (cosines.to(tl.int32, bitcast=True) & -(MASK + 1) | (MASK - sub_center)).to(tl.float32, bitcast=True)


@Kernel
@triton.jit(do_not_specialize=["batch_size", "chunk_start", "chunk_size", "num_splits"])
def logits_kernel(
    x_compute_ptr,  # [B, D_PADDED], the normalized embeddings in the compute dtype
    w_ptr,  # [centers, D]
    sampled_classes_ptr,  # [sampled classes], or None
    label_indices_ptr,  # [B], the index of each label among the sampled classes
    w_normalized_ptr,  # out: [tiles * NUM_SUB_CENTERS * BLOCK_C, D_PADDED]
    exp_ptr,  # out: [tiles * NUM_SUB_CENTERS, B, BLOCK_C], or None
    tile_stats_ptr,  # out: [B, 3, tiles]
    tile_bias_grads_ptr,  # out: [tiles, B], the sum of dH/db; or None
    checksums_ptr,  # out: [sampled classes * NUM_SUB_CENTERS], or None
    coefficients_ptr,  # [D], the coefficients of the checksums, or None
    num_rows_ptr,  # the number of rows to compute, from the first; None for all
    batch_size,
    chunk_start,  # the index of the chunk's first class among the sampled classes
    chunk_size,  # the number of classes in the chunk
    num_splits,  # the number of programs that divide the batch for each tile
    d_padded,  # D_PADDED as a run-time value: the compiler would unroll a constant loop, which costs registers
    scale_ptr,  # this and the next four define s H(c; g): see common.py
    mining_threshold_ptr,
    transform_parameters_ptr,
    interclass_threshold,
    TRANSFORM: tl.constexpr,
    D: tl.constexpr,
    stride_wc: tl.constexpr,
    stride_wd: tl.constexpr,
    NUM_SUB_CENTERS: tl.constexpr,
    D_PADDED: tl.constexpr,
    SUM_LOGITS: tl.constexpr,  # sum the logits instead of their exponentials
    PRECISION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_W: tl.constexpr,  # the number of weight rows to normalize at once
):
    tile, num_tiles = tl.program_id(0) // num_splits, tl.cdiv(chunk_size, BLOCK_C)
    first_row, num_rows = tl.program_id(0) % num_splits * BLOCK_B, batch_size
    if num_rows_ptr is not None:
        num_rows = tl.load(num_rows_ptr)
        if first_row >= num_rows:
            return
    w_normalized_ptr += tile.to(tl.int64) * (NUM_SUB_CENTERS * BLOCK_C * D_PADDED)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    for w_start in range(0, NUM_SUB_CENTERS * BLOCK_C, BLOCK_W):  # all programs of a tile write the same values
        offs_w = w_start + tl.arange(0, BLOCK_W)
        centers = get_center_indices(
            sampled_classes_ptr,
            chunk_start,
            chunk_size,
            tile * BLOCK_C + offs_w % BLOCK_C,
            offs_w // BLOCK_C,
            NUM_SUB_CENTERS,
        )
        w = load_centers(w_ptr, centers[:, None], offs_d, D, stride_wc, stride_wd, "evict_first")
        if checksums_ptr is not None:
            offsets = ((chunk_start + tile * BLOCK_C + offs_w % BLOCK_C) * NUM_SUB_CENTERS + offs_w // BLOCK_C)[:, None]
            checksums = compute_checksums(w, coefficients_ptr, offs_d, D)
            tl.store(checksums_ptr + offsets, checksums, centers[:, None] >= 0)
        w *= compute_inverse_norm(tl.sqrt(tl.sum(w * w, 1)))[:, None]
        w_normalized_ptrs = w_normalized_ptr + offs_w[:, None] * D_PADDED + offs_d
        tl.store(w_normalized_ptrs, round_to_dtype(w, w_normalized_ptr, PRECISION), offs_d < D_PADDED)
    tl.debug_barrier()

    offs_c, scale_log2 = tl.arange(0, BLOCK_C)[None, :], tl.load(scale_ptr) * LOG2E
    for row_start in range(first_row, num_rows, num_splits * BLOCK_B):
        offs_b = row_start + tl.arange(0, BLOCK_B)
        clamped_rows = tl.minimum(offs_b, batch_size - 1)
        label_offset = (tl.load(label_indices_ptr + clamped_rows) - chunk_start).to(tl.int32) - tile * BLOCK_C
        mining_threshold = load_mining_threshold(mining_threshold_ptr, clamped_rows[:, None])
        if NUM_SUB_CENTERS == 1:  # the accumulator starts from the mask, so masking costs nothing after the matmul
            is_masked = (offs_c == label_offset[:, None]) | (offs_c >= chunk_size - tile * BLOCK_C)
            cosines = _accumulate_cosines(
                tl.where(is_masked, -INF, 0.0),
                x_compute_ptr,
                clamped_rows,
                w_normalized_ptr,
                d_padded,
                D_PADDED,
                BLOCK_C,
                BLOCK_K,
                PRECISION,
            )
        else:
            zeros = tl.zeros((BLOCK_B, BLOCK_C), tl.float32)
            cosines = _accumulate_cosines(
                zeros, x_compute_ptr, clamped_rows, w_normalized_ptr, d_padded, D_PADDED, BLOCK_C, BLOCK_K, PRECISION
            )
            cosines = _pack_sub_center(cosines, 0, NUM_SUB_CENTERS)
            for sub_center in tl.range(1, NUM_SUB_CENTERS, disable_licm=True):
                w_tile_ptr = w_normalized_ptr + sub_center * (BLOCK_C * D_PADDED)
                sub_cosines = _accumulate_cosines(
                    zeros, x_compute_ptr, clamped_rows, w_tile_ptr, d_padded, D_PADDED, BLOCK_C, BLOCK_K, PRECISION
                )
                sub_cosines = _pack_sub_center(sub_cosines, sub_center, NUM_SUB_CENTERS)
                cosines = tl.maximum(cosines, sub_cosines, propagate_nan=tl.PropagateNan.ALL)
            if chunk_size - tile * BLOCK_C < BLOCK_C:
                cosines = tl.where(offs_c < chunk_size - tile * BLOCK_C, cosines, -INF)
            cosines = tl.where(offs_c == label_offset[:, None], -INF, cosines)
        exp, max_cosine, exp_offset, exp_sum, bias_grad = compute_exponentials(
            cosines,
            scale_log2,
            mining_threshold,
            transform_parameters_ptr,
            interclass_threshold,
            TRANSFORM,
            SUM_LOGITS,
            w_normalized_ptr.dtype.element_ty == tl.float16,
        )
        stats_ptrs = tile_stats_ptr + offs_b.to(tl.int64) * (3 * num_tiles) + tile
        tl.store(stats_ptrs, max_cosine, offs_b < batch_size)
        tl.store(stats_ptrs + num_tiles, exp_offset, offs_b < batch_size)
        tl.store(stats_ptrs + 2 * num_tiles, exp_sum, offs_b < batch_size)
        if tile_bias_grads_ptr is not None:
            tl.store(tile_bias_grads_ptr + tile.to(tl.int64) * batch_size + offs_b, bias_grad, offs_b < batch_size)
        if exp_ptr is not None:
            exp = round_to_dtype(exp, exp_ptr, PRECISION)
            for sub_center in tl.range(NUM_SUB_CENTERS, disable_licm=True):
                plane_ptr = exp_ptr + (tile * NUM_SUB_CENTERS + sub_center).to(tl.int64) * batch_size * BLOCK_C
                plane_exp = exp
                if NUM_SUB_CENTERS > 1:
                    is_other_sub_center = _pack_sub_center(cosines, sub_center, NUM_SUB_CENTERS) != cosines
                    plane_exp = tl.where(is_other_sub_center, tl.zeros_like(exp), exp)
                exp_ptrs = plane_ptr + offs_b[:, None] * BLOCK_C + offs_c
                tl.store(exp_ptrs, plane_exp, offs_b[:, None] < batch_size, eviction_policy="evict_first")


def bind_logits_kernel(plan: LaunchPlan, chunk: Chunk) -> Launcher:
    key, config = plan.key, plan.config
    keeps_logits = key.transform >= CURRICULAR_FACE.value or key.has_interclass_threshold or key.sum_logits
    matmul = reduce_register_pressure(
        config.logits, keeps_logits, key.num_sub_centers > 1 or key.transform >= CIRCLE.value
    )
    wave_size = config.num_sms * matmul.blocks_per_sm
    num_splits = max(1, min(ceil_div(key.batch_size, matmul.block_m), wave_size // chunk.num_tiles))
    return logits_kernel.bind(
        key.device,
        (chunk.num_tiles * num_splits,),
        batch_size=key.batch_size,
        chunk_start=chunk.start,
        chunk_size=chunk.size,
        num_splits=num_splits,
        d_padded=config.d_padded,
        TRANSFORM=key.transform,
        SUM_LOGITS=key.sum_logits,
        PRECISION=config.precision,
        BLOCK_C=config.block_c,
        BLOCK_B=matmul.block_m,
        BLOCK_K=matmul.block_k,
        BLOCK_W=matmul.get_rows_per_load(plan.block_d),
        **plan.get_weight_constexprs(),
        **matmul.get_compile_options(),
    )
