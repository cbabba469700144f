"""Reorders, merges, drops and adds the rows of tensors that have one row for each class or sample."""

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastloss.checks import INTEGERS, check_tensor, check_values
from fastloss.distributed import Shard, get_shard_range
from fastloss.nn.stateful import Stateful

CHUNK_ELEMENTS = 2**22  # the most elements that are broadcast and copied at once


class IndexMapping:
    """A validated mapping from old indices to new ones, in which -1 drops an index."""

    def __init__(self, mapping: Any, old_count: int, new_count: int, shard: Shard, device: torch.device) -> None:
        try:
            mapping = torch.as_tensor(mapping)
        except (RuntimeError, TypeError, ValueError) as error:
            raise TypeError(
                f"mapping must be a tensor, array or list of integers, got {type(mapping).__name__}"
            ) from error
        check_tensor("mapping", mapping, INTEGERS)
        if mapping.shape != (old_count,):
            raise ValueError(
                f"mapping must have shape [{old_count}], one entry for each old index, got {list(mapping.shape)}"
            )
        mapping = mapping.cpu().long()
        check_values("mapping", mapping, (mapping >= -1) & (mapping < new_count), f"-1 or in [0, {new_count})")
        self.new_indices, self.new_count, self.shard = mapping.to(device), new_count, shard
        # For each new index, the number of old indices that map to it.
        self.source_counts = torch.bincount(self.new_indices + 1, minlength=new_count + 1)[1:]

    def adds_indices(self) -> bool:
        """Whether some new index has no old one."""
        return not self.source_counts.all()

    def get_weight_mapping(self, sub_centers: int) -> "IndexMapping":
        """The sub-centers of two classes do not correspond, so they are not averaged."""
        return self if sub_centers == 1 else self.remove_merges()

    def remove_merges(self) -> "IndexMapping":
        """Returns a mapping that keeps only the lowest of the old indices that map to the same new index."""
        old_indices = torch.arange(len(self.new_indices), device=self.new_indices.device)
        lowest_indices = old_indices.new_empty(self.new_count + 1).scatter_reduce_(
            0, self.new_indices + 1, old_indices, "amin", include_self=False
        )
        mapping = self.new_indices.masked_fill(lowest_indices[self.new_indices + 1] != old_indices, -1)
        return IndexMapping(mapping, len(mapping), self.new_count, self.shard, mapping.device)

    def _iterate_chunks(self, old: Tensor, world_size: int) -> Iterator[tuple[int, Tensor]]:
        """Yields (first old index, rows) for each chunk of the full tensor. A chunk's owner broadcasts it."""
        chunk_size, device = max(1, CHUNK_ELEMENTS // math.prod(old.shape[1:])), self.new_indices.device
        for rank in range(world_size):
            start, stop = get_shard_range(len(self.new_indices), rank, world_size)
            for chunk_start in range(start, stop, chunk_size):
                row_count = min(chunk_size, stop - chunk_start)
                if world_size == 1 or rank == self.shard.rank:
                    chunk = old.narrow(0, chunk_start - start, row_count).to(device).contiguous()
                else:
                    chunk = old.new_empty(row_count, *old.shape[1:], device=device)
                if world_size > 1:
                    dist.broadcast(chunk, group_src=rank, group=self.shard.group)
                yield chunk_start, chunk

    def remap_rows(
        self,
        old: Tensor,
        initial: float | Tensor | Callable[[Tensor], object],
        rows_per_index: int = 1,
        is_sharded: bool = True,
    ) -> Tensor:
        """Returns this rank's rows of the remapped tensor. Rows that merge are averaged.

        `initial` fills the added rows. It is a number, a tensor of the result's shape, or an in-place initializer.
        """
        rank, world_size = (self.shard.rank, self.shard.world_size) if is_sharded else (0, 1)
        start, stop = get_shard_range(self.new_count, rank, world_size)
        old = old.unflatten(0, (-1, rows_per_index))
        new = old.new_empty(stop - start, *old.shape[1:])
        source_counts = self.source_counts[start:stop].to(old.device).view(-1, *[1] * (new.ndim - 1))
        if isinstance(initial, Tensor):
            new.copy_(initial.view_as(new))
        elif callable(initial):
            initial(new)
        else:
            new.fill_(initial)
        new.masked_fill_(source_counts > 0, 0)
        for chunk_start, chunk in self._iterate_chunks(old, world_size):
            indices = self.new_indices[chunk_start : chunk_start + len(chunk)] - start
            is_local = (indices >= 0) & (indices < len(new))
            indices, chunk = indices[is_local].to(old.device), chunk[is_local].to(old.device)
            if chunk.is_floating_point():
                chunk.div_(source_counts[indices])
            new.index_put_((indices,), chunk, accumulate=True)
        return new.flatten(0, 1)


def check_submodules(head: nn.Module, num_classes: int, keys: Container[str] | None = None) -> None:
    """Raises if a custom margin has a per-class tensor, which a remap would miss. Checks only `keys`, if given."""
    for path, module in head.named_modules():
        if module is head:
            continue
        remapped_names = module.get_per_class_names() if isinstance(module, Stateful) else []
        values = vars(module) | dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        for name, value in values.items():
            if name in remapped_names or (keys is not None and f"{path}.{name}" not in keys):
                continue
            if isinstance(value, Tensor) and value.shape[:1] == (num_classes,):
                raise ValueError(
                    f"head.{path}.{name} has a value for each class, and cannot be remapped; assign a built-in margin "
                    "before the remap, and afterwards a custom one with the values for the new classes"
                )
