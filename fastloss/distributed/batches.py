"""Concatenates the ranks' batches, which may differ in size."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastloss.distributed.collectives import all_gather_cpu_tensor, all_gather_tensor, check_ranks_agree
from fastloss.torch_internals import disable_compile


@disable_compile
def _gather_batch_sizes(group: Any, batch_size: int, describe_setup: Callable[[], dict[str, str]]) -> list[int]:
    description = describe_setup()
    message = torch.tensor([batch_size, zlib.crc32(repr(description).encode())], device="cpu")
    batch_sizes, checksums = all_gather_cpu_tensor(message, group).T.tolist()
    if len(set(checksums)) > 1:
        check_ranks_agree(group, description)
    return batch_sizes


class BatchExchange:
    """The batch sizes of all ranks in one call. Raises on every rank unless they agree on `describe_setup()`."""

    def __init__(self, group: Any, batch_size: int, describe_setup: Callable[[], dict[str, str]] = dict) -> None:
        self.group, self.batch_sizes = group, _gather_batch_sizes(group, batch_size, describe_setup)
        rank = dist.get_rank(group)
        self.local_range = sum(self.batch_sizes[:rank]), sum(self.batch_sizes[: rank + 1])

    def all_gather(self, values: Tensor) -> Tensor:
        """Concatenates every rank's `values` along their first dimension, which is the batch."""
        if min(self.batch_sizes) == max(self.batch_sizes):
            return all_gather_tensor(values, self.group).flatten(0, 1)
        padded = values.new_zeros(max(self.batch_sizes), *values.shape[1:])
        padded[: values.shape[0]] = values
        parts = zip(all_gather_tensor(padded, self.group), self.batch_sizes, strict=True)
        return torch.cat([part[:batch_size] for part, batch_size in parts])

    def select_local(self, values: Tensor) -> Tensor:
        """This rank's part of `values`, whose last dimension has all ranks' samples."""
        start, stop = self.local_range
        return values[..., start:stop].contiguous()


class AllGatherEmbeddings(torch.autograd.Function):
    """All ranks' embeddings. Their gradient is summed over the shards, times the world size, by which DDP divides."""

    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, exchange: BatchExchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.all_gather(embeddings).to(torch.promote_types(embeddings.dtype, torch.float32), copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        exchange, total = ctx.exchange, gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=exchange.group)
        return total[slice(*exchange.local_range)] * len(exchange.batch_sizes), None


class SelectLocalLosses(torch.autograd.Function):
    """This rank's part of the losses that every rank computed. Each shard needs the gradients of all of them."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, exchange: BatchExchange) -> Tensor:
        ctx.exchange = exchange
        return losses[slice(*exchange.local_range)].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.all_gather(gradient), None
