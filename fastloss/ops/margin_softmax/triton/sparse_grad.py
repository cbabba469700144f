"""Prepares a chunk for the weight gradient. With G = d loss / d cosine, the gradient of the normalized center j is

    u_j = sum_i G_ij x_i = unscale (exp.T @ x_scaled)_j + sparse_grad[sparse_index[j]]

Most of G is `exp` times a factor for each row, and `x_scaled` is x times that factor. The other entries of G are
sparse: each row's `center_indices`, and the chunk's nearest center, which `exp` excludes. There is one program for each
such entry. The first entry of each center sums all entries of that center, in float32 and in a fixed order.
"""

import triton
import triton.language as tl

from fastloss.ops.margin_softmax.triton.common import (
    CHUNK_EXP_OFFSET,
    CHUNK_NEAREST_CENTER,
    CHUNK_NEAREST_COSINE,
    LOG2E,
    LSE,
    TARGET,
    compute_lse_grad,
    get_center_indices,
    load_mining_threshold,
    round_to_dtype,
    transform_negative_logits,
)
from fastloss.ops.margin_softmax.triton.launch import Kernel, Launcher
from fastloss.ops.margin_softmax.triton.plan import Chunk, LaunchPlan


@triton.jit
def _load_entry_centers(entries, center_indices_ptr, chunk_stats_ptr, batch_size, CENTERS_PER_ROW: tl.constexpr):
    """Return the center of each entry, or -1. Entries index `center_indices`, and then the chunk's nearest centers."""
    rows = entries % batch_size
    chunk_mask = (entries >= CENTERS_PER_ROW * batch_size) & (entries < (CENTERS_PER_ROW + 1) * batch_size)
    nearest = tl.load(chunk_stats_ptr + CHUNK_NEAREST_CENTER * batch_size + rows, chunk_mask, 0.0)
    center = nearest.to(tl.int32, bitcast=True)
    # The nearest center of all chunks already has an entry, in the second row of `center_indices`.
    center = tl.where(
        chunk_mask & (center != tl.load(center_indices_ptr + batch_size + rows, chunk_mask, 0)), center, -1
    )
    indexed_center = tl.load(center_indices_ptr + entries, entries < CENTERS_PER_ROW * batch_size, -1).to(tl.int32)
    return tl.where(chunk_mask, center, indexed_center)


@triton.jit
def _compute_row_factors(rows, stat_grads_ptr, chunk_stats_ptr, lse_ptr, scale, batch_size, SUM_LOGITS: tl.constexpr):
    """Return G / exp for `rows`."""
    exp_offset = tl.load(chunk_stats_ptr + CHUNK_EXP_OFFSET * batch_size + rows)
    scaled_grad = tl.load(stat_grads_ptr + LSE * batch_size + rows) * scale
    return scaled_grad * compute_lse_grad(exp_offset / LOG2E, tl.load(lse_ptr + rows), SUM_LOGITS)


@Kernel
@triton.jit(do_not_specialize=["batch_size", "chunk_start", "chunk_size"], do_not_specialize_on_alignment=["lse_ptr"])
def sparse_grad_kernel(
    x_normalized_ptr,  # [B, D]
    sampled_classes_ptr,  # [sampled classes], or None
    center_indices_ptr,  # [CENTERS_PER_ROW, B], the centers of the cosines in the row statistics
    stat_grads_ptr,  # [TARGET + CENTERS_PER_ROW, B], the gradient of the row statistics
    chunk_stats_ptr,  # [CHUNK_STATS, B]
    lse_ptr,  # [B]
    x_scaled_ptr,  # out: [B, D_PADDED] in the compute dtype
    unscale_ptr,  # out: [], undoes the scaling that keeps `x_scaled` in the range of float16
    sparse_index_ptr,  # out: [centers], the row of `sparse_grad` for each center that has one
    sparse_grad_ptr,  # out: [(CENTERS_PER_ROW + 1) * B, D_PADDED]
    batch_size,
    chunk_start,
    chunk_size,
    scale_ptr,  # this and the next four define s H(c; g): see common.py
    mining_threshold_ptr,
    transform_parameters_ptr,
    interclass_threshold,
    TRANSFORM: tl.constexpr,
    D: tl.constexpr,
    NUM_SUB_CENTERS: tl.constexpr,
    D_PADDED: tl.constexpr,
    SUM_LOGITS: tl.constexpr,
    PRECISION: tl.constexpr,
    CENTERS_PER_ROW: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_SEARCH: tl.constexpr,  # the number of entries to search at once
    BLOCK_SUM: tl.constexpr,  # the number of entries to sum at once
):
    entry, offs_d, scale = tl.program_id(0), tl.arange(0, BLOCK_D), tl.load(scale_ptr)
    if entry < batch_size:
        range_scale = 1.0
        if x_scaled_ptr.dtype.element_ty == tl.float16:  # scale the largest factor to 2^14, for any loss scale
            max_factors = tl.full((BLOCK_SEARCH,), 1e-30, tl.float32)
            for row_start in range(0, batch_size, BLOCK_SEARCH):
                clamped_rows = tl.minimum(row_start + tl.arange(0, BLOCK_SEARCH), batch_size - 1)
                factors = _compute_row_factors(
                    clamped_rows, stat_grads_ptr, chunk_stats_ptr, lse_ptr, scale, batch_size, SUM_LOGITS
                )
                max_factors = tl.maximum(max_factors, tl.abs(factors))
            range_scale = 16384 / tl.max(max_factors)
        x = tl.load(x_normalized_ptr + entry.to(tl.int64) * D + offs_d, offs_d < D, 0.0)
        factor = _compute_row_factors(entry, stat_grads_ptr, chunk_stats_ptr, lse_ptr, scale, batch_size, SUM_LOGITS)
        x *= factor * range_scale
        x_scaled_ptrs = x_scaled_ptr + entry.to(tl.int64) * D_PADDED + offs_d
        tl.store(x_scaled_ptrs, round_to_dtype(x, x_scaled_ptr, PRECISION), offs_d < D_PADDED)
        tl.store(unscale_ptr, 1 / range_scale, entry == 0)

    center = _load_entry_centers(entry, center_indices_ptr, chunk_stats_ptr, batch_size, CENTERS_PER_ROW)
    first_center = get_center_indices(sampled_classes_ptr, chunk_start, chunk_size, chunk_size * 0, 0, NUM_SUB_CENTERS)
    last_center = get_center_indices(
        sampled_classes_ptr, chunk_start, chunk_size, chunk_size - 1, NUM_SUB_CENTERS - 1, NUM_SUB_CENTERS
    )
    if (center < first_center) | (center > last_center):
        return
    num_entries = (CENTERS_PER_ROW + 1) * batch_size
    acc, position, is_first = tl.zeros((BLOCK_D,), tl.float32), entry * 0, entry >= 0
    while is_first & (position < num_entries):
        window = position + tl.arange(0, BLOCK_SEARCH)
        window_centers = _load_entry_centers(window, center_indices_ptr, chunk_stats_ptr, batch_size, CENTERS_PER_ROW)
        match = tl.min(tl.where(window_centers == center, window, num_entries))
        is_first = match >= entry
        position += BLOCK_SEARCH
        if is_first & (match < num_entries):
            entries = match + tl.arange(0, BLOCK_SUM)
            centers = _load_entry_centers(entries, center_indices_ptr, chunk_stats_ptr, batch_size, CENTERS_PER_ROW)
            is_match, rows = centers == center, entries % batch_size
            value, slope, _ = transform_negative_logits(
                tl.load(chunk_stats_ptr + CHUNK_NEAREST_COSINE * batch_size + rows),
                load_mining_threshold(mining_threshold_ptr, rows),
                transform_parameters_ptr,
                interclass_threshold,
                TRANSFORM,
            )
            nearest_grad = tl.load(stat_grads_ptr + LSE * batch_size + rows) * scale * slope
            nearest_grad *= compute_lse_grad(scale * value, tl.load(lse_ptr + rows), SUM_LOGITS)
            is_stat = entries < CENTERS_PER_ROW * batch_size
            stat_grad = tl.load(stat_grads_ptr + TARGET * batch_size + entries, is_stat, 0.0)
            coefficients = tl.where(is_match, tl.where(is_stat, stat_grad, nearest_grad), 0.0)
            x_ptrs = x_normalized_ptr + rows[:, None].to(tl.int64) * D + offs_d[None, :]
            acc += tl.sum(coefficients[:, None] * tl.load(x_ptrs, is_match[:, None] & (offs_d < D), 0.0), 0)
            position = match + BLOCK_SUM
    if is_first:
        tl.store(sparse_index_ptr + center, entry)
        tl.store(sparse_grad_ptr + entry.to(tl.int64) * D_PADDED + offs_d, acc, offs_d < D_PADDED)


def bind_sparse_grad_kernel(plan: LaunchPlan, chunk: Chunk, centers_per_row: int) -> Launcher:
    key, config = plan.key, plan.config
    return sparse_grad_kernel.bind(
        key.device,
        ((centers_per_row + 1) * key.batch_size,),
        batch_size=key.batch_size,
        chunk_start=chunk.start,
        chunk_size=chunk.size,
        TRANSFORM=key.transform,
        D=plan.embedding_size,
        NUM_SUB_CENTERS=key.num_sub_centers,
        D_PADDED=config.d_padded,
        SUM_LOGITS=key.sum_logits,
        PRECISION=config.precision,
        CENTERS_PER_ROW=centers_per_row,
        BLOCK_D=plan.block_d,
        BLOCK_SEARCH=8 * config.block_c,
        BLOCK_SUM=min(16, 4096 // plan.block_d),
        maxnreg=168,
    )
