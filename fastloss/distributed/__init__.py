"""Classes sharded over a process group, and the collective operations that the heads need."""

from fastloss.distributed.batches import AllGatherEmbeddings, BatchExchange, SelectLocalLosses
from fastloss.distributed.collectives import all_gather_objects, check_ranks_agree
from fastloss.distributed.shard import Shard, get_shard_range

__all__ = [
    "AllGatherEmbeddings",
    "BatchExchange",
    "SelectLocalLosses",
    "Shard",
    "all_gather_objects",
    "check_ranks_agree",
    "get_shard_range",
]
