"""Merges the tile statistics of a chunk into the results of the forward pass, with one program for each row.

    lse = log(sum of exp(s H(c)) over all negatives but the nearest)

The program recomputes the tile with the maximum cosine, to find the nearest negative and to exclude it from the sum
without cancellation. It rescales all tiles to one `exp_offset`, which never decreases from chunk to chunk, so that the
later matmuls need no scaling in their inner loops. Then it merges the chunk into the results of the earlier chunks.
"""

import triton
import triton.language as tl

from fastloss.ops.margin_softmax.triton.common import (
    CHUNK_EXP_OFFSET,
    CHUNK_NEAREST_CENTER,
    CHUNK_NEAREST_COSINE,
    INF,
    LOG2E,
    compute_lse_grad,
    get_center_indices,
    load_mining_threshold,
    load_normalized_center,
    log_add_exp,
    round_to_dtype,
    transform_negative_logits,
)
from fastloss.ops.margin_softmax.triton.launch import Kernel, Launcher
from fastloss.ops.margin_softmax.triton.logits import compute_exponentials
from fastloss.ops.margin_softmax.triton.plan import Chunk, LaunchPlan


@triton.jit
def _find_argmax(values):
    """Return the index of the first maximum. NaN counts as +inf, so that it propagates to the results."""
    return tl.argmax(tl.where(values != values, INF, values), 0)


@triton.jit
def _compute_tile_cosines(
    x_row_ptr,
    w_tile_ptr,
    NUM_SUB_CENTERS: tl.constexpr,
    D_PADDED: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Return the cosines of one row with the classes of a tile, and the nearest sub-center of each class."""
    max_cosines, sub_centers = tl.full((BLOCK_C,), -INF, tl.float32), tl.zeros((BLOCK_C,), tl.int32)
    for sub_center in range(NUM_SUB_CENTERS):
        acc = tl.zeros((BLOCK_C, BLOCK_K), tl.float32)
        w_ptrs = w_tile_ptr + (sub_center * BLOCK_C + tl.arange(0, BLOCK_C))[:, None] * D_PADDED
        for k in range(0, D_PADDED, BLOCK_K):
            offs_k = k + tl.arange(0, BLOCK_K)[None, :]
            acc += tl.load(w_ptrs + offs_k).to(tl.float32) * tl.load(x_row_ptr + offs_k).to(tl.float32)
        cosines = tl.sum(acc, 1)
        sub_centers = tl.where(cosines > max_cosines, sub_center, sub_centers)
        max_cosines = tl.maximum(max_cosines, cosines, propagate_nan=tl.PropagateNan.ALL)
    return max_cosines, sub_centers


@triton.jit
def _rescale_exponentials(
    exp_row_ptr,
    tile_offsets_ptr,
    exp_offset,
    num_tiles,
    batch_size,
    NUM_SUB_CENTERS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_PLANES: tl.constexpr,
):
    """Convert one row of `exp` from the offset of each tile to `exp_offset`."""
    for plane_start in range(0, num_tiles * NUM_SUB_CENTERS, BLOCK_PLANES):
        planes = plane_start + tl.arange(0, BLOCK_PLANES)[:, None]
        tile_offsets = tl.load(tile_offsets_ptr + planes // NUM_SUB_CENTERS, planes < num_tiles * NUM_SUB_CENTERS, INF)
        delta = tl.minimum(tile_offsets - exp_offset, 0.0)
        ptrs = exp_row_ptr + planes.to(tl.int64) * batch_size * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        tl.store(ptrs, tl.load(ptrs, delta < 0).to(tl.float32) * tl.exp2(delta), delta < 0)


@Kernel
@triton.jit(
    do_not_specialize=["batch_size", "chunk_start", "chunk_size", "accumulate"],
    do_not_specialize_on_alignment=["lse_ptr", "nearest_cosine_ptr", "nearest_center_ptr"],
)
def merge_tile_stats_kernel(
    x_compute_ptr,  # this and the next ten are as in `logits_kernel`
    w_ptr,
    sampled_classes_ptr,
    label_indices_ptr,
    w_normalized_ptr,
    exp_ptr,
    tile_stats_ptr,
    num_rows_ptr,
    batch_size,
    chunk_start,
    chunk_size,
    accumulate,  # 1 if the outputs hold the results of earlier chunks
    x_normalized_ptr,  # [B, D] in float32
    chunk_stats_ptr,  # out: [CHUNK_STATS, B], or None
    lse_ptr,  # in/out: [B]; None if the chunk is recomputed for the weight gradient
    nearest_cosine_ptr,  # in/out: [B]; None with `lse_ptr`
    nearest_center_ptr,  # in/out: [B]; None with `lse_ptr`
    exp_offsets_ptr,  # in/out: [2, B], `exp_offset` after and before this chunk
    grad_x_ptr,  # in/out: [B, D], the part of d lse / d x from classes that were the nearest of a chunk; or None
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
    SUM_LOGITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    MAX_TILES: tl.constexpr,  # in a chunk
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    row, num_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(chunk_size, BLOCK_C)
    if num_rows_ptr is not None:  # noqa: SIM102  (only this condition is a compile-time one)
        if row >= tl.load(num_rows_ptr):
            return
    scale, mining_threshold = tl.load(scale_ptr), load_mining_threshold(mining_threshold_ptr, row)
    tile_stats_ptr += row * (3 * num_tiles)
    offs_tile = tl.arange(0, MAX_TILES)
    tile = _find_argmax(tl.load(tile_stats_ptr + offs_tile, offs_tile < num_tiles, -INF))

    # Recompute that tile without its nearest class.
    offs_c = tile * BLOCK_C + tl.arange(0, BLOCK_C)
    w_tile_ptr = w_normalized_ptr + tile.to(tl.int64) * (NUM_SUB_CENTERS * BLOCK_C * D_PADDED)
    cosines, sub_centers = _compute_tile_cosines(
        x_compute_ptr + row * D_PADDED, w_tile_ptr, NUM_SUB_CENTERS, D_PADDED, BLOCK_C, BLOCK_K
    )
    is_negative = (offs_c < chunk_size) & (chunk_start + offs_c != tl.load(label_indices_ptr + row))
    cosines = tl.where(is_negative, cosines, -INF)
    is_nearest = tl.arange(0, BLOCK_C) == _find_argmax(cosines)
    nearest_mask = is_nearest & (cosines != -INF)
    centers = get_center_indices(sampled_classes_ptr, chunk_start, chunk_size, offs_c, sub_centers, NUM_SUB_CENTERS)
    center = tl.max(tl.where(nearest_mask, centers, -1))
    exp, _, tile_offset, exp_sum, _ = compute_exponentials(
        tl.where(is_nearest, -INF, cosines)[None, :],
        scale * LOG2E,
        mining_threshold,
        transform_parameters_ptr,
        interclass_threshold,
        TRANSFORM,
        SUM_LOGITS,
        w_normalized_ptr.dtype.element_ty == tl.float16,
    )
    tile_offset, exp_sum = tl.sum(tile_offset), tl.sum(exp_sum)

    # Rescale all tiles to one offset.
    other_mask = (offs_tile < num_tiles) & (offs_tile != tile)
    other_offsets = tl.load(tile_stats_ptr + num_tiles + offs_tile, other_mask, -INF)
    old_offset = tl.load(exp_offsets_ptr + row, accumulate != 0, -INF)
    exp_offset = tl.maximum(tl.maximum(tl.max(other_offsets), tile_offset), old_offset)
    exp_sum *= tl.exp2(tile_offset - exp_offset)
    other_sums = tl.load(tile_stats_ptr + 2 * num_tiles + offs_tile, other_mask, 0.0)
    exp_sum += tl.sum(other_sums * tl.exp2(other_offsets - exp_offset))
    if exp_ptr is not None:
        if tl.min(tl.where(other_mask, other_offsets, exp_offset)) < exp_offset:
            _rescale_exponentials(
                exp_ptr + row * BLOCK_C,
                tile_stats_ptr + num_tiles,
                exp_offset,
                num_tiles,
                batch_size,
                NUM_SUB_CENTERS,
                BLOCK_C,
                32,
            )
        tl.debug_barrier()
        for sub_center in range(NUM_SUB_CENTERS):
            plane = (tile * NUM_SUB_CENTERS + sub_center).to(tl.int64)
            exp_ptrs = exp_ptr + (plane * batch_size + row) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
            plane_exp = tl.where(sub_centers[None, :] == sub_center, exp * tl.exp2(tile_offset - exp_offset), 0.0)
            tl.store(exp_ptrs, round_to_dtype(plane_exp, exp_ptr, PRECISION))

    # Compute the cosine of the chunk's nearest class in float32.
    offs_d = tl.arange(0, BLOCK_D)
    x_offsets, d_mask = row * D + offs_d, offs_d < D
    x = tl.load(x_normalized_ptr + x_offsets, d_mask, 0.0)
    cosine = tl.sum(x * load_normalized_center(w_ptr, center, offs_d, D, stride_wc, stride_wd))
    cosine = tl.where(exp_sum != exp_sum, exp_sum, tl.where(center < 0, -INF, cosine))  # `tl.max` drops NaN
    if chunk_stats_ptr is not None:
        tl.store(chunk_stats_ptr + CHUNK_NEAREST_CENTER * batch_size + row, center.to(tl.float32, bitcast=True))
        tl.store(chunk_stats_ptr + CHUNK_NEAREST_COSINE * batch_size + row, cosine)
        tl.store(
            chunk_stats_ptr + CHUNK_EXP_OFFSET * batch_size + row,
            tl.where((exp_sum == 0) & (not SUM_LOGITS), -INF, exp_offset),
        )

    # Of this chunk's nearest class and the nearest so far, the runner-up is added to the sum.
    if lse_ptr is not None:
        old_lse = tl.load(lse_ptr + row, accumulate != 0, 0.0 if SUM_LOGITS else -INF)
        old_cosine = tl.load(nearest_cosine_ptr + row, accumulate != 0, -INF)
        old_center = tl.load(nearest_center_ptr + row, accumulate != 0, -1)
        is_nearer = (cosine > old_cosine) | (cosine != cosine)
        runner_up = tl.where(is_nearer, old_center, center)
        value, slope, _ = transform_negative_logits(
            tl.where(is_nearer, old_cosine, cosine),
            mining_threshold,
            transform_parameters_ptr,
            interclass_threshold,
            TRANSFORM,
        )
        if SUM_LOGITS:
            new_lse = old_lse + exp_sum + tl.where(runner_up < 0, 0.0, scale * value)
        else:
            new_lse = log_add_exp(log_add_exp(old_lse, scale * value), (exp_offset + tl.log2(exp_sum)) / LOG2E)
        if grad_x_ptr is not None:
            grad_x = tl.load(grad_x_ptr + x_offsets, d_mask & (accumulate != 0), 0.0)
            grad_x *= compute_lse_grad(old_lse, new_lse, SUM_LOGITS)
            coefficient = compute_lse_grad(scale * value, new_lse, SUM_LOGITS) * slope
            grad_x += coefficient * load_normalized_center(w_ptr, runner_up, offs_d, D, stride_wc, stride_wd)
            tl.store(grad_x_ptr + x_offsets, grad_x, d_mask)
        tl.debug_barrier()
        tl.store(lse_ptr + row, new_lse)
        tl.store(nearest_cosine_ptr + row, tl.where(is_nearer, cosine, old_cosine))
        tl.store(nearest_center_ptr + row, tl.where(is_nearer, center, old_center))
        tl.store(exp_offsets_ptr + row, exp_offset)
        tl.store(exp_offsets_ptr + batch_size + row, old_offset)


def bind_merge_tile_stats_kernel(plan: LaunchPlan, chunk: Chunk, accumulate: bool) -> Launcher:
    key, config = plan.key, plan.config
    return merge_tile_stats_kernel.bind(
        key.device,
        (key.batch_size,),
        batch_size=key.batch_size,
        chunk_start=chunk.start,
        chunk_size=chunk.size,
        accumulate=int(accumulate),
        TRANSFORM=key.transform,
        SUM_LOGITS=key.sum_logits,
        PRECISION=config.precision,
        BLOCK_C=config.block_c,
        MAX_TILES=config.max_chunk_size // config.block_c,
        BLOCK_K=config.d_alignment // 2,
        **plan.get_weight_constexprs(),
    )
