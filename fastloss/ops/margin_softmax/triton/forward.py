"""The forward pass on the host: allocates the outputs and scratch memory, and launches the kernels for each chunk."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.ops.margin_softmax.args import (
    ForwardArgs,
    ForwardResult,
    RequestedOutputs,
    find_sampled_indices,
    get_center_classes,
)
from fastloss.ops.margin_softmax.checksums import get_coefficients
from fastloss.ops.margin_softmax.per_sample import LSE, NEAREST, TARGET, PreparedBatch
from fastloss.ops.margin_softmax.triton.common import get_negative_logit_arguments
from fastloss.ops.margin_softmax.triton.grad_x import bind_grad_x_kernel, bind_split_k_reduce_kernel
from fastloss.ops.margin_softmax.triton.launch import CACHE_SIZE, Launcher
from fastloss.ops.margin_softmax.triton.logits import bind_logits_kernel
from fastloss.ops.margin_softmax.triton.merge import bind_merge_tile_stats_kernel
from fastloss.ops.margin_softmax.triton.plan import Chunk, LaunchPlan, get_launch_plan
from fastloss.ops.margin_softmax.workspace import NUM_CHUNK_STATS


class LogitsLaunchers(NamedTuple):
    logits: Launcher
    merge_tile_stats: Launcher


def bind_logits_launchers(plan: LaunchPlan, chunk: Chunk, accumulate: bool) -> LogitsLaunchers:
    return LogitsLaunchers(bind_logits_kernel(plan, chunk), bind_merge_tile_stats_kernel(plan, chunk, accumulate))


def get_cached_chunk(plan: LaunchPlan, exp_cache: Tensor, cache_offset: int) -> tuple[Tensor, Tensor]:
    """Return views of `exp_cache` that start at a chunk's statistics and at its exponentials."""
    chunk_stats = (exp_cache[cache_offset:] if cache_offset else exp_cache).view(torch.float32)
    return chunk_stats, exp_cache[cache_offset + plan.chunk_plan.stats_bytes :].view(plan.key.compute_dtype)


class ChunkWorkspace:
    """The inputs and scratch memory of `logits_kernel` and `merge_tile_stats_kernel`, for all chunks of one call."""

    def __init__(self, plan: LaunchPlan, args: ForwardArgs, num_rows: Tensor | None = None) -> None:
        self.plan, self.num_rows = plan, num_rows
        self.x_normalized, x_compute = args.x_normalized, args.x_compute
        self.weight, self.sampled_classes = args.weight, args.sampled_classes
        self.label_indices = find_sampled_indices(args, args.labels, args.class_start)
        self.negative_logit_arguments = get_negative_logit_arguments(args)
        # The kernels need `x_compute` padded, and rounded if the matmuls use TF32.
        if padding := plan.config.d_padded - x_compute.shape[1]:
            x_compute = F.pad(x_compute, (0, padding))
        if plan.config.precision == "tf32":  # Veltkamp splitting rounds to nearest; the matmul would truncate
            x_scaled = x_compute * (2**13 + 1)
            x_compute = x_scaled - (x_scaled - x_compute)
        self.x_compute = x_compute
        self.w_normalized = x_compute.new_empty(plan.max_chunk_centers, plan.config.d_padded)
        self.tile_stats = self.x_normalized.new_empty(plan.key.batch_size, 3, plan.max_chunk_tiles)
        self.exp_offsets = self.x_normalized.new_empty(2, plan.key.batch_size)

    @functools.cached_property
    def uncached_chunk(self) -> tuple[Tensor, Tensor]:
        """Buffers for the statistics and exponentials of a chunk that is not in `exp_cache`."""
        batch_size = self.plan.key.batch_size
        chunk_stats = self.x_normalized.new_empty(NUM_CHUNK_STATS, batch_size)
        return chunk_stats, self.x_compute.new_empty(self.plan.max_chunk_centers * batch_size)

    def compute_chunk(
        self,
        launchers: LogitsLaunchers,
        chunk_stats: Tensor | None,
        exp: Tensor | None,
        lse: Tensor | None = None,
        nearest_cosine: Tensor | None = None,
        nearest_center: Tensor | None = None,
        grad_x: Tensor | None = None,
        checksums: Tensor | None = None,
        tile_bias_grads: Tensor | None = None,
    ) -> None:
        """Compute one chunk's logits, and write the outputs that are not None."""
        launchers.logits(
            x_compute_ptr=self.x_compute,
            w_ptr=self.weight,
            sampled_classes_ptr=self.sampled_classes,
            label_indices_ptr=self.label_indices,
            w_normalized_ptr=self.w_normalized,
            exp_ptr=exp,
            tile_stats_ptr=self.tile_stats,
            tile_bias_grads_ptr=tile_bias_grads,
            checksums_ptr=checksums,
            coefficients_ptr=None if checksums is None else get_coefficients(self.weight.shape[1], self.weight.device),
            num_rows_ptr=self.num_rows,
            **self.negative_logit_arguments,
        )
        launchers.merge_tile_stats(
            x_compute_ptr=self.x_compute,
            w_ptr=self.weight,
            sampled_classes_ptr=self.sampled_classes,
            label_indices_ptr=self.label_indices,
            w_normalized_ptr=self.w_normalized,
            exp_ptr=exp,
            tile_stats_ptr=self.tile_stats,
            num_rows_ptr=self.num_rows,
            x_normalized_ptr=self.x_normalized,
            chunk_stats_ptr=chunk_stats,
            lse_ptr=lse,
            nearest_cosine_ptr=nearest_cosine,
            nearest_center_ptr=nearest_center,
            exp_offsets_ptr=self.exp_offsets,
            grad_x_ptr=grad_x,
            **self.negative_logit_arguments,
        )


@functools.lru_cache(CACHE_SIZE)
def _bind_launchers(plan: LaunchPlan) -> tuple[list[tuple[Chunk, LogitsLaunchers, Launcher]], Launcher]:
    """Return the launchers of each chunk, and the launcher of the final reduction."""
    chunk_launchers = [
        (chunk, bind_logits_launchers(plan, chunk, accumulate=chunk.start > 0), bind_grad_x_kernel(plan, chunk))
        for chunk in plan.split_into_chunks(0, plan.key.num_sampled_classes)
    ]
    return chunk_launchers, bind_split_k_reduce_kernel(plan)


def compute_forward(args: ForwardArgs, requested: RequestedOutputs, out: PreparedBatch | None = None) -> ForwardResult:
    """Run the forward pass. If `out` is given, the per-row results are views of its statistics and center indices."""
    needs_grad_x, needs_center_sum, needs_checksums = requested.grad_x, requested.center_sum, requested.checksums
    plan = get_launch_plan(args, None if requested.exp_cache else 0)
    key, config, workspace = plan.key, plan.config, ChunkWorkspace(plan, args)
    x, batch_size = workspace.x_normalized, key.batch_size
    if out is None:
        lse, nearest_cosine = x.new_empty(batch_size), x.new_empty(batch_size)
        nearest_center = x.new_empty(batch_size, dtype=torch.int64)
    else:
        lse, nearest_cosine, nearest_center = (
            out.row_stats[LSE],
            out.row_stats[NEAREST],
            out.center_indices[NEAREST - TARGET],
        )
    exp_cache = x.new_empty(plan.exp_cache_bytes, dtype=torch.uint8)
    grad_x = torch.empty_like(x) if needs_grad_x else x.new_empty(0)
    partial = x.new_empty(plan.grad_x_grid[1], batch_size, config.d_padded) if needs_grad_x else None
    center_sum = x.new_zeros(plan.embedding_size) if needs_center_sum else x.new_empty(0)
    checksums = x.new_empty(key.num_sampled_classes * key.num_sub_centers if needs_checksums else 0)
    bias_grad = tile_bias_grads = None
    if requested.bias_grad:
        bias_grad, tile_bias_grads = x.new_zeros(batch_size), x.new_empty(plan.max_chunk_tiles, batch_size)

    chunk_launchers, launch_split_k_reduce = _bind_launchers(plan)
    for chunk, logits_launchers, launch_grad_x in chunk_launchers:
        chunk_stats = exp = None
        if chunk.cache_offset is not None:
            chunk_stats, exp = get_cached_chunk(plan, exp_cache, chunk.cache_offset)
        elif needs_grad_x:
            chunk_stats, exp = workspace.uncached_chunk
        workspace.compute_chunk(
            logits_launchers,
            chunk_stats,
            exp,
            lse,
            nearest_cosine,
            nearest_center,
            grad_x if needs_grad_x else None,
            checksums if needs_checksums else None,
            tile_bias_grads,
        )
        if bias_grad is not None and tile_bias_grads is not None:
            bias_grad += tile_bias_grads[: chunk.num_tiles].sum(0)
        if needs_grad_x:
            launch_grad_x(
                exp_ptr=exp,
                w_normalized_ptr=workspace.w_normalized,
                exp_offsets_ptr=workspace.exp_offsets,
                partial_ptr=partial,
            )
        if needs_center_sum:
            planes = workspace.w_normalized[: chunk.num_centers].view(-1, config.block_c, config.d_padded)
            center_sum += planes.sum(1, dtype=torch.float32).sum(0)[: plan.embedding_size]
    if needs_grad_x:
        launch_split_k_reduce(
            partial_ptr=partial,
            exp_offsets_ptr=workspace.exp_offsets,
            lse_ptr=lse,
            scale_ptr=args.scale,
            grad_x_ptr=grad_x,
        )
    return ForwardResult(
        lse, nearest_cosine, nearest_center, grad_x, center_sum, exp_cache, checksums, bias_grad=bias_grad
    )


def find_nearest_negatives(args: ForwardArgs, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The samples in `mask` are moved to the front, and the kernels read their count on the device."""
    order = num_rows = None
    if mask is not None:
        order, num_rows = mask.argsort(descending=True), mask.sum(dtype=torch.int32)
        args = args.select_samples(order)
    plan = get_launch_plan(args, 0)
    workspace, lse = ChunkWorkspace(plan, args, num_rows), args.x_normalized.new_empty(plan.key.batch_size)
    cosines, centers = torch.full_like(lse, -math.inf), torch.full_like(args.labels, -1)
    for _, logits_launchers, _ in _bind_launchers(plan)[0]:
        workspace.compute_chunk(logits_launchers, None, None, lse, cosines, centers)
    if order is not None:
        cosines, centers = cosines.index_copy(0, order, cosines), centers.index_copy(0, order, centers)
    return cosines, get_center_classes(args, centers)
