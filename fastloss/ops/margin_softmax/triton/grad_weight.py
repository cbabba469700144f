"""The weight gradient, fused with its consumer: it is stored, or an optimizer applies it without materializing it.

    u_j = sum_i G_ij x_i            dW_j = (u_j - w_j (w_j . u_j) / |w_j|^2) / |w_j|

The projection needs a whole row u_j, which does not fit in a tensor-core tile. So each program of `grad_weight_kernel`
writes the matmul for a block of centers to its own small scratch buffer, sized to stay in L2, and then processes whole
rows. Programs are not synchronized, so some use the tensor cores while others wait for memory.

With a large batch, those buffers and the exponentials do not fit in L2, and a small head has too few tiles to fill the
GPU. In those cases cuBLAS computes the matmul for the whole chunk, and `weight_update_kernel` processes its rows.
"""

import triton
import triton.language as tl

from fastloss.ops.margin_softmax import checksums
from fastloss.ops.margin_softmax.triton.common import (
    EPSILON,
    accumulate_dot,
    compute_checksums,
    compute_inverse_norm,
    get_center_indices,
    load_centers,
    round_to_dtype,
)
from fastloss.ops.margin_softmax.triton.launch import Kernel, Launcher
from fastloss.ops.margin_softmax.triton.plan import Chunk, LaunchPlan
from fastloss.ops.margin_softmax.triton.update import apply_optimizer_step, load_optimizer_state

CHECKSUM_TOLERANCE = tl.constexpr(checksums.TOLERANCE)


@triton.jit
def _project_and_apply(
    dense_grad_ptrs,  # [rows, 1], the start of each row of exp.T @ x_scaled
    plane,  # tile * NUM_SUB_CENTERS + sub-center
    offs_in_tile,  # [rows, 1]
    unscale_ptr,
    sparse_index_ptr,
    sparse_grad_ptr,
    center_sum_grad_ptr,
    w_ptr,
    sampled_classes_ptr,
    out_ptr,
    chunk_start,
    chunk_size,
    out_start,
    checksums_ptr,
    coefficients_ptr,
    unmodified_ptr,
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
    NESTEROV: tl.constexpr,
    D: tl.constexpr,
    stride_wc: tl.constexpr,
    stride_wd: tl.constexpr,
    NUM_SUB_CENTERS: tl.constexpr,
    D_PADDED: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Compute dW from u for some rows, and store it or apply the optimizer step."""
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs_c = plane // NUM_SUB_CENTERS * BLOCK_C + offs_in_tile
    sub_center = plane % NUM_SUB_CENTERS
    centers = get_center_indices(sampled_classes_ptr, chunk_start, chunk_size, offs_c, sub_center, NUM_SUB_CENTERS)
    mask = (centers >= 0) & (offs_d < D)
    w = load_centers(w_ptr, centers, offs_d, D, stride_wc, stride_wd, "evict_first")
    offsets = centers.to(tl.int64) * D + offs_d
    exp_avg = load_optimizer_state(exp_avg_ptr, offsets, mask)
    exp_avg_sq = load_optimizer_state(exp_avg_sq_ptr, offsets, mask)
    sparse_index = tl.load(sparse_index_ptr + centers, centers >= 0, -1)
    if checksums_ptr is not None:
        expected = tl.load(checksums_ptr + ((chunk_start + offs_c) * NUM_SUB_CENTERS + sub_center), centers >= 0, 0.0)
    # Four elements per thread, as for the float32 rows; otherwise the compiler converts layouts via shared memory.
    u = tl.load(dense_grad_ptrs + tl.max_contiguous(offs_d, [1, 4]), offs_d < D_PADDED, 0.0).to(tl.float32)
    u *= tl.load(unscale_ptr)
    sparse_grad_ptrs = sparse_grad_ptr + sparse_index.to(tl.int64) * D_PADDED + offs_d
    u += tl.load(sparse_grad_ptrs, (sparse_index >= 0) & (offs_d < D_PADDED), 0.0)
    if center_sum_grad_ptr is not None:
        u += tl.load(center_sum_grad_ptr + offs_d, offs_d < D, 0.0)
    norms = tl.sqrt(tl.sum(w * w, 1, keep_dims=True))
    if checksums_ptr is not None:
        difference = tl.abs(compute_checksums(w, coefficients_ptr, offs_d, D) - expected)
        is_modified = difference > (norms + tl.abs(expected) + EPSILON) * CHECKSUM_TOLERANCE
        tl.store(unmodified_ptr + tl.zeros_like(centers), tl.zeros_like(centers), is_modified)
        mask &= ~is_modified
    inverse_norms = compute_inverse_norm(norms)
    radial = tl.where(norms < EPSILON, 0.0, tl.sum(w * u, 1, keep_dims=True) * inverse_norms * inverse_norms)
    grad = (u - radial * w) * inverse_norms
    if out_ptr is None:
        apply_optimizer_step(
            w_ptr,
            centers,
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
    else:
        if out_start is not None:
            offsets = ((chunk_start - out_start + offs_c) * NUM_SUB_CENTERS + sub_center).to(tl.int64) * D + offs_d
        tl.store(out_ptr + offsets, round_to_dtype(grad, out_ptr, "ieee"), mask, eviction_policy="evict_first")


@Kernel
@triton.jit(do_not_specialize=["batch_size", "chunk_start", "chunk_size", "out_start"])
def grad_weight_kernel(
    exp_ptr,  # [planes, B, BLOCK_C]
    x_scaled_ptr,  # this and the next three are the outputs of `sparse_grad_kernel`
    unscale_ptr,
    sparse_index_ptr,
    sparse_grad_ptr,
    center_sum_grad_ptr,  # [D], added to every u_j, for label smoothing; or None
    dense_grad_ptr,  # scratch: [programs * BLOCK_M, D_PADDED]
    w_ptr,  # [centers, D]
    sampled_classes_ptr,  # [sampled classes], or None
    out_ptr,  # out: the gradient; None to apply the optimizer step to `w_ptr`
    batch_size,
    chunk_start,
    chunk_size,
    out_start,  # the index of the sampled class in the first row of `out_ptr`; None if it has the rows of the weight
    checksums_ptr,  # [sampled classes * NUM_SUB_CENTERS] from the forward pass, or None
    coefficients_ptr,  # [D], the coefficients of the checksums, or None
    unmodified_ptr,  # out: [], set to 0 if a checksum does not match; or None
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
    stride_wc: tl.constexpr,
    stride_wd: tl.constexpr,
    NUM_SUB_CENTERS: tl.constexpr,
    D_PADDED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_M: tl.constexpr,  # along the centers
    BLOCK_N: tl.constexpr,  # along D
    BLOCK_K: tl.constexpr,  # along B
    BLOCK_D: tl.constexpr,
    BLOCK_W: tl.constexpr,  # the number of weight rows to project at once
):
    scratch_ptr = dense_grad_ptr + tl.program_id(0).to(tl.int64) * (BLOCK_M * D_PADDED)
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    num_centers = tl.cdiv(chunk_size, BLOCK_C) * (NUM_SUB_CENTERS * BLOCK_C)
    for m_start in tl.range(tl.program_id(0) * BLOCK_M, num_centers, tl.num_programs(0) * BLOCK_M, disable_licm=True):
        plane, start_in_tile = m_start // BLOCK_C, tl.multiple_of(m_start % BLOCK_C, BLOCK_M)
        exp_block_ptr = exp_ptr + (tl.cast(plane, tl.int64) * batch_size * BLOCK_C + start_in_tile)
        for n_start in tl.range(0, D_PADDED, BLOCK_N, disable_licm=True):
            offs_n = n_start + tl.arange(0, BLOCK_N)[None, :]
            n_mask = offs_n < D_PADDED if D_PADDED % BLOCK_N else tl.full((1, BLOCK_N), True, tl.int1)
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for row_start in range(0, batch_size, BLOCK_K):
                offs_b = row_start + tl.arange(0, BLOCK_K)
                exp = tl.load(exp_block_ptr + (offs_b[None, :] * BLOCK_C + offs_m), offs_b[None, :] < batch_size, 0.0)
                x_ptrs = x_scaled_ptr + (offs_b[:, None] * D_PADDED + offs_n)
                x = tl.load(x_ptrs, (offs_b[:, None] < batch_size) & n_mask, 0.0)
                acc = accumulate_dot(exp, x, acc, PRECISION)
            scratch_ptrs = scratch_ptr + (offs_m * D_PADDED + offs_n)
            tl.store(scratch_ptrs, round_to_dtype(acc, scratch_ptr, "ieee"), n_mask, eviction_policy="evict_last")
        tl.debug_barrier()

        for w_start in range(0, BLOCK_M, BLOCK_W):
            offs_w = w_start + tl.arange(0, BLOCK_W)[:, None]
            _project_and_apply(
                scratch_ptr + offs_w * D_PADDED,
                plane,
                start_in_tile + offs_w,
                unscale_ptr,
                sparse_index_ptr,
                sparse_grad_ptr,
                center_sum_grad_ptr,
                w_ptr,
                sampled_classes_ptr,
                out_ptr,
                chunk_start,
                chunk_size,
                out_start,
                checksums_ptr,
                coefficients_ptr,
                unmodified_ptr,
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
                stride_wc,
                stride_wd,
                NUM_SUB_CENTERS,
                D_PADDED,
                BLOCK_C,
                BLOCK_D,
            )
        tl.debug_barrier()


def bind_grad_weight_kernel(plan: LaunchPlan, chunk: Chunk, out_start: int | None) -> Launcher:
    config, matmul = plan.config, plan.config.grad_weight
    return grad_weight_kernel.bind(
        plan.key.device,
        (plan.num_grad_weight_programs,),
        batch_size=plan.key.batch_size,
        chunk_start=chunk.start,
        chunk_size=chunk.size,
        out_start=out_start,
        PRECISION=config.precision,
        BLOCK_C=config.block_c,
        BLOCK_M=matmul.block_m,
        BLOCK_N=matmul.block_n,
        BLOCK_K=matmul.block_k,
        BLOCK_W=matmul.get_rows_per_load(plan.block_d),
        **plan.get_weight_constexprs(),
        **matmul.get_compile_options(),
    )


@Kernel
@triton.jit(do_not_specialize=["chunk_start", "chunk_size", "out_start"])
def weight_update_kernel(
    dense_grad_ptr,  # [planes * BLOCK_C, D_PADDED], exp.T @ x_scaled from cuBLAS
    unscale_ptr,  # this and all other arguments are as in `grad_weight_kernel`
    sparse_index_ptr,
    sparse_grad_ptr,
    center_sum_grad_ptr,
    w_ptr,
    sampled_classes_ptr,
    out_ptr,
    chunk_start,
    chunk_size,
    out_start,
    checksums_ptr,
    coefficients_ptr,
    unmodified_ptr,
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
    NESTEROV: tl.constexpr,
    D: tl.constexpr,
    stride_wc: tl.constexpr,
    stride_wd: tl.constexpr,
    NUM_SUB_CENTERS: tl.constexpr,
    D_PADDED: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_W: tl.constexpr,
):
    w_start, offs_w = tl.program_id(0) * BLOCK_W, tl.arange(0, BLOCK_W)[:, None]
    _project_and_apply(
        dense_grad_ptr + (w_start + offs_w).to(tl.int64) * D_PADDED,
        w_start // BLOCK_C,
        w_start % BLOCK_C + offs_w,
        unscale_ptr,
        sparse_index_ptr,
        sparse_grad_ptr,
        center_sum_grad_ptr,
        w_ptr,
        sampled_classes_ptr,
        out_ptr,
        chunk_start,
        chunk_size,
        out_start,
        checksums_ptr,
        coefficients_ptr,
        unmodified_ptr,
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
        stride_wc,
        stride_wd,
        NUM_SUB_CENTERS,
        D_PADDED,
        BLOCK_C,
        BLOCK_D,
    )


def bind_weight_update_kernel(plan: LaunchPlan, chunk: Chunk, out_start: int | None) -> Launcher:
    block_w = min(16, max(1, 2048 // plan.block_d))
    return weight_update_kernel.bind(
        plan.key.device,
        (chunk.num_centers // block_w,),
        chunk_start=chunk.start,
        chunk_size=chunk.size,
        out_start=out_start,
        BLOCK_C=plan.config.block_c,
        BLOCK_W=block_w,
        **plan.get_weight_constexprs(),
    )
