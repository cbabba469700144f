"""All-gathers of tensors and objects. Those of CPU data use a gloo side group, so that no host waits for its GPU."""

import pickle
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastloss.torch_internals import get_group_timeout

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def all_gather_tensor(tensor: Tensor, group: Any) -> Tensor:
    """Every rank's `tensor`, as [world_size, ...]."""
    out = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(out.unbind()), tensor.contiguous(), group=group)
    return out


def _supports_cpu(group: Any) -> bool:
    return "cpu:" in dist.get_backend_config(group)


def _create_side_group(group: Any) -> Any:
    """A gloo backend with the ranks, rank order and timeout of `group`.

    It is not registered with `torch.distributed`. `new_group` would change, on the members of `group` alone, the state
    from which PyTorch names later groups, and the user's next `new_group` would hang.
    """
    ranks_checksum = zlib.crc32(repr(dist.get_process_group_ranks(group)).encode())
    store = dist.PrefixStore(f"fastloss/{ranks_checksum}", group.get_group_store())
    # A destroyed group leaves its addresses in the store, and a later group can get the same name.
    generation = (store.add("member_count", 1) - 1) // group.size()
    store = dist.PrefixStore(str(generation), store)
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), get_group_timeout(group))


def all_gather_cpu_tensor(tensor: Tensor, group: Any) -> Tensor:
    """`all_gather_tensor` for a CPU tensor. It does not wait for the device, as a collective over NCCL would."""
    if group not in _side_groups:  # the value must not be `group`, or the entry would keep its key alive
        _side_groups[group] = None if _supports_cpu(group) else _create_side_group(group)
    if (side_group := _side_groups[group]) is None:
        return all_gather_tensor(tensor, group)
    out = tensor.new_empty(group.size(), *tensor.shape)
    side_group.allgather([list(out.unbind())], [tensor]).wait()  # `dist.all_gather` expects a registered group
    return out


def all_gather_objects(group: Any, value: Any) -> list[Any]:
    """Every rank's `value`, in the rank order of `group`."""
    payload = pickle.dumps(value)
    byte_counts = all_gather_cpu_tensor(torch.tensor([len(payload)], device="cpu"), group)
    padded = torch.frombuffer(bytearray(payload.ljust(int(byte_counts.max()))), dtype=torch.uint8)
    return [pickle.loads(row.tobytes()) for row in all_gather_cpu_tensor(padded, group).numpy()]  # it ignores padding


def check_ranks_agree(group: Any, description: dict[str, str]) -> None:
    """Raises on every rank unless all give the same `description` of their head."""
    descriptions = all_gather_objects(group, description)
    for name in dict.fromkeys(name for description in descriptions for name in description):
        if len(set(values := [description.get(name) for description in descriptions])) > 1:
            by_rank = ", ".join(f"{value} on rank {rank}" for rank, value in enumerate(values))
            raise ValueError(f"every rank must build and set up the head alike, but {name} is {by_rank}")
