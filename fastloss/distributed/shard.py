"""One rank's range of classes."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from fastloss.distributed.collectives import all_gather_tensor


def get_shard_range(total: int, rank: int, world_size: int) -> tuple[int, int]:
    """The contiguous range of `total` items that `rank` holds. The first `total % world_size` ranks hold one more."""
    size, remainder = divmod(total, world_size)
    start = rank * size + min(rank, remainder)
    return start, start + size + (rank < remainder)


class Shard(NamedTuple):
    """The classes from `start` to `stop`, which this rank holds."""

    num_classes: int
    start: int
    stop: int
    group: Any = None
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_group(cls, num_classes: int, group: Any) -> "Shard":
        if group is None:
            return cls(num_classes, 0, num_classes)
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a ProcessGroup that this rank is in, got {type(group).__name__}")
        rank, world_size = dist.get_rank(group), dist.get_world_size(group)
        if num_classes < world_size:
            raise ValueError(f"num_classes must be at least the {world_size} ranks of process_group, got {num_classes}")
        return cls(num_classes, *get_shard_range(num_classes, rank, world_size), group, rank, world_size)

    def __deepcopy__(self, memo: Any) -> "Shard":
        return self  # a copy of the head, such as a weight average, is on the same ranks

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the shards, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every shard's `tensor`, as [world_size, ...]."""
        return all_gather_tensor(tensor, self.group) if self.world_size > 1 else tensor[None]
