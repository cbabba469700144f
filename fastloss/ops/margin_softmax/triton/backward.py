"""The weight gradient on the host: allocates scratch memory, and launches the kernels for each chunk."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.ops.margin_softmax.args import GradientRecord
from fastloss.ops.margin_softmax.checksums import MODIFIED_WEIGHT_MESSAGE, get_coefficients
from fastloss.ops.margin_softmax.triton.common import get_negative_logit_arguments
from fastloss.ops.margin_softmax.triton.forward import (
    ChunkWorkspace,
    LogitsLaunchers,
    bind_logits_launchers,
    get_cached_chunk,
)
from fastloss.ops.margin_softmax.triton.grad_weight import bind_grad_weight_kernel, bind_weight_update_kernel
from fastloss.ops.margin_softmax.triton.launch import CACHE_SIZE, Launcher
from fastloss.ops.margin_softmax.triton.plan import Chunk, LaunchPlan, get_launch_plan
from fastloss.ops.margin_softmax.triton.sparse_grad import bind_sparse_grad_kernel
from fastloss.ops.margin_softmax.triton.update import NO_UPDATE_ARGUMENTS, get_update_arguments
from fastloss.ops.margin_softmax.update import OptimizerStep
from fastloss.torch_internals import assert_async


class _ChunkLaunchers(NamedTuple):
    chunk: Chunk
    recompute: LogitsLaunchers
    sparse_grad: Launcher
    grad_weight: Launcher  # `weight_update_kernel` after cuBLAS, otherwise `grad_weight_kernel`


@functools.lru_cache(CACHE_SIZE)
def _bind_launchers(
    plan: LaunchPlan, start: int, stop: int, out_start: int | None, centers_per_row: int, use_cublas: bool
) -> list[_ChunkLaunchers]:
    bind_grad_weight = bind_weight_update_kernel if use_cublas else bind_grad_weight_kernel
    return [
        _ChunkLaunchers(
            chunk,
            bind_logits_launchers(plan, chunk, accumulate=False),
            bind_sparse_grad_kernel(plan, chunk, centers_per_row),
            bind_grad_weight(plan, chunk, out_start),
        )
        for chunk in plan.split_into_chunks(start, stop)
    ]


def _matmul_with_cublas(plan: LaunchPlan, chunk: Chunk, exp: Tensor, x_scaled: Tensor, out: Tensor) -> None:
    """Write `exp[plane].T @ x_scaled` for each plane of the chunk to the first rows of `out`."""
    batch_size, block_c, d_padded = plan.key.batch_size, plan.config.block_c, plan.config.d_padded
    num_planes = chunk.num_centers // block_c
    # One `as_strided` takes a third of the host time of a slice, a view and a transpose.
    exp = exp.as_strided((num_planes, block_c, batch_size), (batch_size * block_c, 1, block_c))
    x_scaled = x_scaled.as_strided((num_planes, batch_size, d_padded), (0, d_padded, 1))
    out = out.as_strided((num_planes, block_c, d_padded), (block_c * d_padded, d_padded, 1))
    if exp.dtype == out.dtype:
        torch.bmm(exp, x_scaled, out=out)
    elif exp.is_cuda:  # PyTorch supports `out_dtype` only on GPUs
        torch.bmm(exp, x_scaled, out_dtype=out.dtype, out=out)
    else:
        torch.bmm(exp.to(out.dtype), x_scaled.to(out.dtype), out=out)


def compute_weight_gradient(
    record: GradientRecord, start: int, stop: int, out: Tensor | OptimizerStep, is_packed: bool = False
) -> None:
    """See `Backend.compute_weight_gradient`. A row with a checksum mismatch is skipped, and fails an assertion."""
    args, center_indices, stat_grads = record.args, record.center_indices, record.stat_grads
    x, weight, sampled_classes = args.x_normalized, args.weight, args.sampled_classes
    plan = get_launch_plan(args, record.exp_cache.shape[0])
    key, config, centers_per_row = plan.key, plan.config, center_indices.shape[0]
    # With `allow_fp16_accumulation`, cuBLAS has no float32 output for float16 inputs.
    use_cublas = config.use_cublas and not (
        key.compute_dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    )

    x_scaled = x.new_empty(key.batch_size, config.d_padded, dtype=key.compute_dtype)
    unscale = x.new_empty(())
    sparse_index = x.new_full((key.weight_shape[0],), -1, dtype=torch.int32)
    sparse_grad = x.new_empty((centers_per_row + 1) * key.batch_size, config.d_padded)
    num_rows = plan.max_chunk_centers if use_cublas else plan.num_grad_weight_programs * config.grad_weight.block_m
    dense_grad = x.new_empty(num_rows, config.d_padded, dtype=plan.grad_w_dtype)
    checksums = coefficients = unmodified = workspace = None
    if record.checksums.numel():
        checksums, coefficients = record.checksums, get_coefficients(weight.shape[1], weight.device)
        unmodified = x.new_ones((), dtype=torch.int32)
    epilogue_arguments = {
        "dense_grad_ptr": dense_grad,
        "unscale_ptr": unscale,
        "sparse_index_ptr": sparse_index,
        "sparse_grad_ptr": sparse_grad,
        "center_sum_grad_ptr": record.center_sum_grad,
        "w_ptr": weight,
        "sampled_classes_ptr": sampled_classes,
        "out_ptr": out if isinstance(out, Tensor) else None,
        "checksums_ptr": checksums,
        "coefficients_ptr": coefficients,
        "unmodified_ptr": unmodified,
        **(NO_UPDATE_ARGUMENTS if isinstance(out, Tensor) else get_update_arguments(out)),
    }

    for launchers in _bind_launchers(plan, start, stop, start if is_packed else None, centers_per_row, use_cublas):
        if launchers.chunk.cache_offset is None:
            workspace = workspace or ChunkWorkspace(plan, args)
            chunk_stats, exp = workspace.uncached_chunk
            workspace.compute_chunk(launchers.recompute, chunk_stats, exp)
        else:
            chunk_stats, exp = get_cached_chunk(plan, record.exp_cache, launchers.chunk.cache_offset)
        launchers.sparse_grad(
            x_normalized_ptr=x,
            sampled_classes_ptr=sampled_classes,
            center_indices_ptr=center_indices,
            stat_grads_ptr=stat_grads,
            chunk_stats_ptr=chunk_stats,
            lse_ptr=record.lse,
            x_scaled_ptr=x_scaled,
            unscale_ptr=unscale,
            sparse_index_ptr=sparse_index,
            sparse_grad_ptr=sparse_grad,
            **get_negative_logit_arguments(args),
        )
        if use_cublas:
            _matmul_with_cublas(plan, launchers.chunk, exp, x_scaled, dense_grad)
            launchers.grad_weight(**epilogue_arguments)
        else:
            launchers.grad_weight(exp_ptr=exp, x_scaled_ptr=x_scaled, **epilogue_arguments)
    if unmodified is not None:
        assert_async(unmodified, MODIFIED_WEIGHT_MESSAGE)
