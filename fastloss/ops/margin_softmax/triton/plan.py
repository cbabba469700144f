"""The launch plan: the tiles, chunks and buffer sizes of the forward pass and the weight gradient.

Computing a plan takes several times the host time of its launches, so plans are cached by `PlanKey`.
"""

from typing import Any, NamedTuple

import torch

from fastloss.native.integers import ceil_div
from fastloss.ops.margin_softmax.args import ForwardArgs
from fastloss.ops.margin_softmax.triton.common import next_power_of_2
from fastloss.ops.margin_softmax.triton.config import Config, get_global_settings, select_config
from fastloss.ops.margin_softmax.triton.launch import CACHE_SIZE
from fastloss.ops.margin_softmax.workspace import fit_chunks, get_cache_bytes


class PlanKey(NamedTuple):
    """All that determines the tiles, chunks, grids and constexprs."""

    device: torch.device
    global_settings: tuple[Any, ...]  # device properties, TF32 setting and tuning revision
    compute_dtype: torch.dtype
    batch_size: int
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]
    num_sub_centers: int
    num_sampled_classes: int  # all local classes if there is no sampling
    workspace_bytes: int
    is_workspace_strict: bool
    exp_cache_bytes: int | None  # None for as many as the workspace allows
    transform: int
    has_interclass_threshold: bool
    sum_logits: bool


class Chunk(NamedTuple):
    start: int  # the index of its first class among the sampled classes
    size: int  # its number of classes
    num_tiles: int
    num_centers: int  # padded to whole tiles
    cache_offset: int | None  # in bytes into `exp_cache`; None if the weight gradient must recompute the chunk


class LaunchPlan:
    """Hashed by identity, so that it is a cheap key for the caches of its launchers."""

    def __init__(self, key: PlanKey, args: ForwardArgs) -> None:
        """`args` is only passed to `fit_chunks`, which must read nothing from it that is not in `key`."""
        self.key = key
        self.embedding_size = key.weight_shape[1]
        self.config = config = select_config(
            key.device, key.compute_dtype, key.batch_size, self.embedding_size, key.num_sampled_classes
        )
        self.block_d = next_power_of_2(config.d_padded)
        # The unprojected weight gradient needs the range of float32, and no more precision than its inputs have.
        self.grad_w_dtype = torch.bfloat16 if key.compute_dtype == torch.bfloat16 else torch.float32
        self.exp_cache_bytes = get_cache_bytes(args) if key.exp_cache_bytes is None else key.exp_cache_bytes
        self.chunk_plan = fit_chunks(
            args, self.exp_cache_bytes, config.block_c, config.max_chunk_size, *self._estimate_scratch_bytes()
        )
        self.max_chunk_tiles = ceil_div(min(self.chunk_plan.chunk_size, key.num_sampled_classes), config.block_c)
        self.max_chunk_centers = self.max_chunk_tiles * config.block_c * key.num_sub_centers
        self.grad_x_grid = _get_grad_x_grid(config, key.batch_size, self.max_chunk_centers)
        self.num_grad_weight_programs = _count_grad_weight_programs(config, self.max_chunk_centers)

    def _estimate_scratch_bytes(self) -> tuple[int, int]:
        """Return the scratch memory for each class in a chunk, and the scratch memory that is independent of them."""
        key, config, batch_size = self.key, self.config, self.key.batch_size
        num_centers = ceil_div(key.num_sampled_classes, config.block_c) * config.block_c * key.num_sub_centers
        forward_rows = _get_grad_x_grid(config, batch_size, num_centers)[1] * batch_size
        backward_rows = 8 * batch_size
        bytes_per_center = key.compute_dtype.itemsize * (batch_size + config.d_padded)
        bytes_per_center += 8 * self.embedding_size  # two chunks of the gradient, for accumulation and clipping
        if config.use_cublas:
            bytes_per_center += config.d_padded * self.grad_w_dtype.itemsize
        else:
            backward_rows += _count_grad_weight_programs(config, num_centers) * config.grad_weight.block_m
        bytes_per_class = key.num_sub_centers * bytes_per_center + ceil_div(16 * batch_size, config.block_c)
        fixed_bytes = 4 * config.d_padded * (max(forward_rows, backward_rows) + 4 * batch_size)
        return bytes_per_class, fixed_bytes + 4 * key.weight_shape[0]

    def split_into_chunks(self, start: int, stop: int) -> list[Chunk]:
        """Split the sampled classes from `start`, a multiple of the chunk size, to `stop`."""
        plan, block_c, chunks = self.chunk_plan, self.config.block_c, []
        for chunk_start in range(start, stop, plan.chunk_size):
            index, chunk_size = chunk_start // plan.chunk_size, min(plan.chunk_size, stop - chunk_start)
            num_tiles = ceil_div(chunk_size, block_c)
            num_centers = num_tiles * block_c * self.key.num_sub_centers
            cache_offset = index * (plan.stats_bytes + plan.exp_bytes) if index < plan.num_cached_chunks else None
            chunks.append(Chunk(chunk_start, chunk_size, num_tiles, num_centers, cache_offset))
        return chunks

    def get_weight_constexprs(self) -> dict[str, int]:
        """Return the constexprs that describe the weight."""
        return {
            "D": self.embedding_size,
            "stride_wc": self.key.weight_strides[0],
            "stride_wd": self.key.weight_strides[1],
            "NUM_SUB_CENTERS": self.key.num_sub_centers,
            "D_PADDED": self.config.d_padded,
            "BLOCK_D": self.block_d,
        }


def _get_grad_x_grid(config: Config, batch_size: int, num_centers: int) -> tuple[int, int]:
    """Return the number of output tiles of `grad_x_kernel`, and the split-K factor that fills the GPU."""
    matmul = config.grad_x
    num_tiles = ceil_div(batch_size, matmul.block_m) * ceil_div(config.d_padded, matmul.block_n)
    wave_size = config.num_sms * matmul.blocks_per_sm
    max_splits = max(1, min(num_centers // (4 * matmul.block_k), 4 * wave_size // num_tiles))
    if max_splits * num_tiles <= wave_size:
        return num_tiles, max_splits
    candidates = (max(1, num_waves * wave_size // num_tiles) for num_waves in (1, 2, 3, 4))
    return num_tiles, min(candidates, key=lambda splits: ceil_div(splits * num_tiles, wave_size) * (1 / splits + 0.002))


def _count_grad_weight_programs(config: Config, num_centers: int) -> int:
    return min(ceil_div(num_centers, config.grad_weight.block_m), config.num_sms * config.grad_weight.blocks_per_sm)


_plans: dict[PlanKey, LaunchPlan] = {}


def get_launch_plan(args: ForwardArgs, exp_cache_bytes: int | None) -> LaunchPlan:
    weight = args.weight
    device = weight.device
    key = PlanKey(
        device,
        get_global_settings(device),
        args.x_compute.dtype,
        args.x_normalized.shape[0],
        weight.shape,
        weight.stride(),
        args.sub_centers,
        args.num_sampled_classes,
        args.max_workspace,
        args.is_workspace_strict,
        exp_cache_bytes,
        args.transform,
        args.interclass_threshold is not None,
        args.sum_logits,
    )
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= CACHE_SIZE:
            _plans.clear()
        _plans[key] = plan = LaunchPlan(key, args)
    return plan
