"""Runs each step of a save or load collectively, so that an error on one rank is raised on all, and none hangs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fastloss.ops.margin_softmax.backends import device_guard


class CheckpointError(ValueError):
    """A checkpoint cannot be written, is incomplete or corrupt, or does not match the head."""


class RankGroup(NamedTuple):
    """The processes that save or load together."""

    group: dist.ProcessGroup | None
    rank: int
    world_size: int
    device: torch.device = torch.device("cpu")  # NCCL sends objects through the current device, which is set to this

    @classmethod
    def from_head(cls, head: Any) -> "RankGroup":
        """The process group of a sharded head, or all ranks for an unsharded one."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls(None, 0, 1)
        group = dist.group.WORLD if head.shard.group is None else head.shard.group
        return cls(group, dist.get_rank(group), dist.get_world_size(group), head.weight.device)

    def all_gather[T](self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            with device_guard(self.device):
                dist.all_gather_object(values, value, self.group)
        return values

    def run_on_all[T](self, function: Callable[[], T], error_prefix: str) -> T:
        """Returns this rank's `function()`. If it raises on any rank, all raise a `CheckpointError`."""
        result: Any = None
        cause, reason = None, None
        try:
            result = function()
        except Exception as error:
            cause = error
            reason = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        for message in filter(None, self.all_gather(reason)):
            raise CheckpointError(f"{error_prefix}: {message}") from cause
        return result

    def run_on_rank_zero[T](self, function: Callable[[], T], error_prefix: str) -> T:
        """Like `run_on_all`, but only rank 0 calls `function`, and all ranks return its result."""
        result: Any = self.run_on_all(lambda: function() if self.rank == 0 else None, error_prefix)
        return self.all_gather(result)[0]
