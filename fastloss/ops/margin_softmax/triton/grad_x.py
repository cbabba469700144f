"""The derivative of the log-sum-exp with respect to the normalized embeddings, as a split-K matmul.

    grad_x = s 2^exp_offset / e^lse (exp @ w_normalized)

The output is small and the reduction is long, so the programs split the classes. Each split keeps a float32 partial sum
from chunk to chunk, and `split_k_reduce_kernel` adds the partial sums in a fixed order.
"""

import triton
import triton.language as tl

from fastloss.ops.margin_softmax.triton.common import LOG2E, accumulate_dot, compute_lse_grad
from fastloss.ops.margin_softmax.triton.launch import Kernel, Launcher
from fastloss.ops.margin_softmax.triton.plan import Chunk, LaunchPlan


@Kernel
@triton.jit(do_not_specialize=["batch_size", "num_k_blocks", "accumulate"])
def grad_x_kernel(
    exp_ptr,  # [planes, B, BLOCK_C]
    w_normalized_ptr,  # [planes * BLOCK_C, D_PADDED]
    exp_offsets_ptr,  # [2, B], `exp_offset` after and before this chunk
    partial_ptr,  # in/out: [splits, B, D_PADDED]
    batch_size,
    num_k_blocks,  # planes * BLOCK_C / BLOCK_K
    accumulate,  # 1 if `partial_ptr` holds the sums of earlier chunks
    D_PADDED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_N: tl.constexpr,  # the width of an output tile along D
    BLOCK_K: tl.constexpr,
):
    NUM_N_BLOCKS: tl.constexpr = (D_PADDED + BLOCK_N - 1) // BLOCK_N
    offs_b = tl.program_id(0) // NUM_N_BLOCKS * BLOCK_B + tl.arange(0, BLOCK_B)[:, None]
    offs_d = tl.program_id(0) % NUM_N_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    split, blocks_per_split = tl.program_id(1), tl.cdiv(num_k_blocks, tl.num_programs(1))
    clamped_rows = tl.minimum(offs_b, batch_size - 1)
    exp_ptrs = exp_ptr + clamped_rows * BLOCK_C + tl.arange(0, BLOCK_K)[None, :]
    w_ptrs = w_normalized_ptr + tl.arange(0, BLOCK_K)[:, None] * D_PADDED + offs_d
    partial_ptr += split.to(tl.int64) * batch_size * D_PADDED
    mask = (offs_b < batch_size) & (offs_d < D_PADDED)
    acc = tl.zeros((BLOCK_B, BLOCK_N), tl.float32)
    if accumulate:
        rescale = tl.exp2(
            tl.load(exp_offsets_ptr + batch_size + clamped_rows) - tl.load(exp_offsets_ptr + clamped_rows)
        )
        acc = tl.load(partial_ptr + (clamped_rows * D_PADDED + offs_d), offs_d < D_PADDED, 0.0) * rescale
    for k_block in range(
        split * blocks_per_split, tl.minimum(split * blocks_per_split + blocks_per_split, num_k_blocks)
    ):
        k = tl.cast(k_block, tl.int64) * BLOCK_K
        exp = tl.load(exp_ptrs + (k // BLOCK_C * batch_size * BLOCK_C + tl.multiple_of(k % BLOCK_C, BLOCK_K)))
        if D_PADDED % BLOCK_N == 0:
            w = tl.load(w_ptrs + k * D_PADDED)
        else:
            w = tl.load(w_ptrs + k * D_PADDED, offs_d < D_PADDED, 0.0)
        acc = accumulate_dot(exp, w, acc, PRECISION)
    tl.store(partial_ptr + (offs_b * D_PADDED + offs_d), acc, mask)


def bind_grad_x_kernel(plan: LaunchPlan, chunk: Chunk) -> Launcher:
    config, matmul = plan.config, plan.config.grad_x
    return grad_x_kernel.bind(
        plan.key.device,
        plan.grad_x_grid,
        batch_size=plan.key.batch_size,
        num_k_blocks=chunk.num_centers // matmul.block_k,
        accumulate=int(chunk.start > 0),
        D_PADDED=config.d_padded,
        PRECISION=config.precision,
        BLOCK_C=config.block_c,
        BLOCK_B=matmul.block_m,
        BLOCK_N=matmul.block_n,
        BLOCK_K=matmul.block_k,
        **matmul.get_compile_options(),
    )


@Kernel
@triton.jit(do_not_specialize=["batch_size", "num_splits"], do_not_specialize_on_alignment=["lse_ptr"])
def split_k_reduce_kernel(
    partial_ptr,  # [splits, B, D_PADDED]
    exp_offsets_ptr,  # [B], the final `exp_offset`
    lse_ptr,  # [B]
    scale_ptr,  # [], s
    grad_x_ptr,  # in/out: [B, D]; holds the part that `merge_tile_stats_kernel` wrote
    batch_size,
    num_splits,
    D: tl.constexpr,
    D_PADDED: tl.constexpr,
    SUM_LOGITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
):
    row, offs_d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    acc = tl.zeros((BLOCK_SPLITS, BLOCK_D), tl.float32)
    for split_start in range(0, num_splits, BLOCK_SPLITS):
        splits = split_start + tl.arange(0, BLOCK_SPLITS)[:, None].to(tl.int64)
        partial_ptrs = partial_ptr + (splits * batch_size + row) * D_PADDED + offs_d[None, :]
        acc += tl.load(partial_ptrs, (splits < num_splits) & (offs_d < D), 0.0)
    total = tl.sum(acc, 0)
    factor = compute_lse_grad(tl.load(exp_offsets_ptr + row) / LOG2E, tl.load(lse_ptr + row), SUM_LOGITS)
    total = tl.where(total == 0, 0.0, total * factor)
    grad_x_ptrs = grad_x_ptr + row * D + offs_d
    tl.store(grad_x_ptrs, (total + tl.load(grad_x_ptrs, offs_d < D)) * tl.load(scale_ptr), offs_d < D)


def bind_split_k_reduce_kernel(plan: LaunchPlan) -> Launcher:
    key = plan.key
    return split_k_reduce_kernel.bind(
        key.device,
        (key.batch_size,),
        batch_size=key.batch_size,
        num_splits=plan.grad_x_grid[1],
        D=plan.embedding_size,
        D_PADDED=plan.config.d_padded,
        SUM_LOGITS=key.sum_logits,
        BLOCK_D=plan.block_d,
        BLOCK_SPLITS=max(1, 4096 // plan.block_d),
    )
