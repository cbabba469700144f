"""A head's weight under DeepSpeed. ZeRO-3 gathers it for `forward` and `backward` only, and otherwise leaves it empty.

DeepSpeed is optional, and is already imported if it manages the weight.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor


def is_partitioned(weight: Tensor) -> bool:
    """Whether ZeRO-3 manages `weight`."""
    return hasattr(weight, "ds_id")


def get_group(weight: Tensor) -> Any:
    """The process group over which ZeRO-3 partitions `weight` and averages its gradient, or None."""
    return getattr(weight, "ds_process_group", None)


def get_full_shape(weight: Tensor) -> tuple[int, ...]:
    return getattr(weight, "ds_shape", weight.shape)


def gather_weight(weight: Tensor, is_modified: bool = False) -> AbstractContextManager[Any]:
    """Gathers the full `weight` in its context, and keeps rank 0's changes if `is_modified`. All ranks must call it."""
    if not is_partitioned(weight):
        return nullcontext()
    source_rank = dist.get_global_rank(get_group(weight), 0) if is_modified else None
    return sys.modules["deepspeed"].zero.GatheredParameters([weight], modifier_rank=source_rank)


@contextmanager
def edit_master_weights(weight: Tensor) -> Iterator[list[Tensor]]:
    """Yields the float32 copy of `weight` that a ZeRO optimizer steps, if there is one, and stores the changes."""
    utils = sys.modules.get("deepspeed.utils")
    lacks_optimizer = is_partitioned(weight) and not hasattr(weight, "_z3_optimizer")
    if utils is None or lacks_optimizer or (master := utils.safe_get_full_fp32_param(weight)) is None:
        yield []
        return
    yield [master]
    utils.safe_set_full_fp32_param(weight, master)
