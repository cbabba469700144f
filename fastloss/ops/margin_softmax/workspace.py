"""Divides the workspace between the cache of exponentials and the scratch memory of one chunk of classes.

The weight gradient needs the forward pass's exponentials again. The forward pass caches as many chunks as fit, each
with a few statistics for every sample, and the weight gradient recomputes the others.
"""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastloss.ops.margin_softmax.args import ForwardArgs
from fastloss.torch_internals import assume_constant_result

# A chunk's statistics: its nearest center and that cosine. The other exponentials sum to SUM * 2^OFFSET.
NEAREST_CENTER, NEAREST_COSINE, OFFSET, SUM = range(NUM_CHUNK_STATS := 4)
GIB = 2**30
MAX_TILE_SIZE, MIN_CHUNK_SIZE = 256, 64  # in classes, over all backends
MIN_POOLED_BYTES = 2**24  # malloc itself reuses smaller buffers
# For each weight's storage, the last freed buffer of each name.
buffer_pool: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[str, Tensor]] = weakref.WeakKeyDictionary()


class ChunkPlan(NamedTuple):
    chunk_size: int  # in classes, a power of two
    num_chunks: int
    num_cached_chunks: int
    stats_bytes: int  # of one chunk
    exp_bytes: int  # of one chunk

    def get_cache_slot(self, exp_cache: Tensor, chunk_start: int) -> Tensor | None:
        """The bytes of the chunk that starts at `chunk_start`, statistics first; None if it is not cached."""
        index, slot_bytes = chunk_start // self.chunk_size, self.stats_bytes + self.exp_bytes
        if index >= self.num_cached_chunks:
            return None
        return exp_cache if self.num_chunks == 1 else exp_cache[index * slot_bytes : (index + 1) * slot_bytes]


@assume_constant_result
def _get_gpu_workspace(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory // 16


def get_default_workspace(weight: Tensor) -> int:
    """Enough bytes to cache a million classes' exponentials, but few beside a weight that fills the device."""
    weight_bytes = weight.numel() * weight.element_size()
    limit = _get_gpu_workspace(weight.device) if weight.is_cuda else 4 * GIB
    return min(limit, max(8 * GIB - weight_bytes, weight_bytes // 8))


def get_cache_bytes(args: ForwardArgs) -> Any:
    """The size of `ForwardResult.exp_cache`. It does not branch on the batch size, which may be symbolic."""
    padded_classes = (args.num_sampled_classes + MAX_TILE_SIZE - 1) // MAX_TILE_SIZE * MAX_TILE_SIZE
    exp_bytes = padded_classes * args.sub_centers * args.x_compute.element_size()
    stats_bytes = (padded_classes // MIN_CHUNK_SIZE) * NUM_CHUNK_STATS * args.x_normalized.element_size()
    total_bytes = (args.x_normalized.shape[0] + 3) * (exp_bytes + stats_bytes)
    return torch.sym_min(total_bytes, args.max_workspace // 2048 * 1024)


def fit_chunks(
    args: ForwardArgs, cache_bytes: int, tile_size: int, max_chunk_size: int, bytes_per_class: int, fixed_bytes: int
) -> ChunkPlan:
    """Plans the largest chunks that fit in half of the workspace, given a backend's need for scratch memory."""
    batch_size, num_classes = args.x_normalized.shape[0], args.num_sampled_classes
    available_bytes = args.max_workspace // 2 - fixed_bytes
    if not args.is_workspace_strict:  # smaller chunks would leave the device idle
        min_chunk_size = max(tile_size, max_chunk_size // 16 // args.sub_centers)
        available_bytes = max(available_bytes, bytes_per_class * min_chunk_size)
    elif available_bytes < tile_size * bytes_per_class:
        raise ValueError(
            f"max_workspace must be at least {2 * (fixed_bytes + tile_size * bytes_per_class)} bytes for a batch of "
            f"{batch_size} samples, got {args.max_workspace}"
        )
    chunk_size = min(max_chunk_size, 1 << (available_bytes // bytes_per_class).bit_length() - 1)
    num_chunks = -(-num_classes // chunk_size)
    exp_bytes_per_class = batch_size * args.sub_centers * args.x_compute.element_size()
    stats_bytes = NUM_CHUNK_STATS * (-(-batch_size // 4) * 4) * args.x_normalized.element_size()
    exp_bytes = chunk_size * exp_bytes_per_class
    total_bytes = num_chunks * stats_bytes + -(-num_classes // tile_size) * tile_size * exp_bytes_per_class
    num_cached_chunks = num_chunks if cache_bytes >= total_bytes else cache_bytes // (stats_bytes + exp_bytes)
    return ChunkPlan(chunk_size, num_chunks, num_cached_chunks, stats_bytes, exp_bytes)


def allocate_buffer(weight: Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor on the device of `weight`. Large CPU buffers are pooled: page faults cost a fifth of a step."""
    num_bytes = math.prod(shape) * dtype.itemsize
    if not weight.is_cpu or num_bytes < MIN_POOLED_BYTES:
        return torch.empty(shape, dtype=dtype, device=weight.device)
    pool = buffer_pool.setdefault(weight.untyped_storage(), {})
    buffer = pool.pop(name, None)
    if buffer is None or buffer.numel() < num_bytes:
        del buffer
        buffer = torch.empty(num_bytes, dtype=torch.uint8, device="cpu")
    view: np.ndarray = buffer.numpy()[:num_bytes]  # lives exactly as long as the storage that is made from it
    weakref.finalize(view, pool.__setitem__, name, buffer).atexit = False
    return weight.new_empty(0, dtype=dtype).set_(torch.from_numpy(view).untyped_storage()).resize_(shape)
