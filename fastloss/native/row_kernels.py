"""Selects the LCP and ordinal kernels of csrc/cuda.cu, and computes their launch geometry."""

import functools
import struct

import torch
from torch import Tensor

from fastloss.native import cuda
from fastloss.native.integers import ceil_div

SOURCE = "cuda.cu"
BLOCK_SIZE = 256  # kBlockSize
MAX_BLOCKS = 2048
_COLUMNS_PER_THREAD = 4  # the maximum, until a group is the whole block
_MAX_SHARED_BYTES = 47 * 1024  # the 48 KB of every GPU, minus reduce_group_sum's use
_MAX_GLOBAL_SCRATCH_BYTES = 32 << 20  # scratch too large for shared memory should fit in L2
LOSS_TYPES = {"fastloss_compute_lcp": "LcpLoss", "fastloss_compute_ordinal": "OrdinalLoss"}

_pack_geometry = struct.Struct("2qQ").pack  # the fields of RowKernelArgs after LossArgs


@functools.cache
def get_kernel_names(entry_point: str, is_float64: bool) -> tuple[str, str, str]:
    """Returns the names of the forward kernel, the kernel that reduces its partial sums, and the backward kernel."""
    real = "double" if is_float64 else "float"
    prefix = f"fastloss::row_loss_kernel<fastloss::{LOSS_TYPES[entry_point]}, {real}"
    return f"{prefix}, false>", f"fastloss::reduce_partials_kernel<{real}>", f"{prefix}, true>"


def list_kernel_names() -> list[str]:
    groups = (get_kernel_names(entry_point, is_float64) for entry_point in LOSS_TYPES for is_float64 in (False, True))
    return sorted({name for group in groups for name in group})


@functools.lru_cache(1024)
def _compute_group_size(num_columns: int, row_bytes: int) -> int:
    """Returns the number of threads per row, given the bytes of scratch memory per row."""
    group_size = 1
    while group_size < BLOCK_SIZE and (
        group_size * _COLUMNS_PER_THREAD < num_columns or BLOCK_SIZE // group_size * row_bytes > _MAX_SHARED_BYTES
    ):
        group_size *= 2
    return group_size


def _allocate_scratch(num_bytes: int, device: torch.device) -> Tensor:
    return torch.empty(num_bytes, dtype=torch.uint8, device=device)


def launch_loss(
    entry_point: str, reduction: str, is_backward: bool, logits: Tensor, scratch_size: int, loss_args: bytes
) -> None:
    """Launches one pass. `scratch_size` is in elements per row, and `loss_args` is the packed `LossArgs`."""
    device, shape, is_float64 = logits.device, logits.shape, logits.dtype == torch.float64
    forward_name, reduce_name, backward_name = get_kernel_names(entry_point, is_float64)
    row_bytes = scratch_size * (8 if is_float64 else 4)
    group_size = _compute_group_size(shape[1], row_bytes)
    groups_per_block = BLOCK_SIZE // group_size
    num_blocks = min(ceil_div(shape[0], groups_per_block), MAX_BLOCKS) or 1
    shared_bytes, scratch_address = groups_per_block * row_bytes, 0
    if row_bytes > _MAX_SHARED_BYTES:
        num_blocks = min(_MAX_GLOBAL_SCRATCH_BYTES // row_bytes, num_blocks) or 1
        # The allocator reuses this memory only on the current stream, so it may be freed before the kernel runs.
        scratch = _allocate_scratch(num_blocks * row_bytes, device)
        shared_bytes, scratch_address = 0, scratch.data_ptr()
    argument = loss_args + _pack_geometry(group_size, num_blocks, scratch_address)
    kernel = cuda.get_kernel(device, SOURCE, backward_name if is_backward else forward_name)
    kernel.launch(num_blocks, BLOCK_SIZE, shared_bytes, argument)
    if num_blocks > 1 and not is_backward and reduction != "none":
        cuda.get_kernel(device, SOURCE, reduce_name).launch(1, BLOCK_SIZE, 0, argument)
