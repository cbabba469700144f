"""Checks that a head in a job of several ranks is either sharded, or replicated by DDP or FSDP."""

import inspect
import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fastloss import torch_internals
from fastloss.distributed import Shard
from fastloss.nn.centers import ClassCenters


def get_setup_key(weight: Tensor) -> tuple[int, int, bool]:
    """The head checks its distributed setup once for each value of this key."""
    return id(torch_internals.get_active_ddp()), id(weight), weight.requires_grad


def resolve_replica_group(head: ClassCenters, declared_group: Any) -> Any:
    """Returns the process group of an unsharded head's replicas, or None. Raises if the setup is invalid."""
    shard, wrapper = head.shard, torch_internals.find_ddp_wrapper(head.weight)
    if shard.world_size > 1 and wrapper is not None:
        raise RuntimeError(
            "this head is sharded, but DistributedDataParallel wraps it, which overwrites and averages the shards. "
            "Wrap only the backbone, or call fastloss.exclude_from_ddp(model) before wrapping the model"
        )
    if wrapper is not None:  # all replicas compute the same state, so DDP need not broadcast it at every step
        torch_internals.hide_from_ddp(wrapper, _list_tensor_names(wrapper.module, [head], include_weight=False))
    group = declared_group if wrapper is None else wrapper.process_group
    if shard.group is None and group is None and head.weight.requires_grad:
        raise RuntimeError(
            f"this job has {dist.get_world_size()} ranks, but nothing keeps their copies of this head synchronized. "
            "Shard it with process_group=torch.distributed.group.WORLD, or wrap it in DistributedDataParallel; if "
            "something else averages its gradient over a group, set head.replica_group to that group"
        )
    return group if shard.group is None and group is not None and dist.get_world_size(group) > 1 else None


def get_fsdp_group(weight: Any, shard: Shard) -> Any:
    """Returns the data-parallel group of a weight that `fully_shard` has made a DTensor, or None if it is unknown."""
    if shard.world_size > 1:
        raise RuntimeError(
            "this head is already sharded, and FSDP would treat the ranks' different classes as replicas. "
            "Build it without process_group, or pass ignored_params={head.weight} to fully_shard"
        )
    mesh = weight.device_mesh
    if mesh.ndim == 1:
        return mesh.get_group()
    return dist.group.WORLD if mesh.size() == dist.get_world_size() else None


def is_inside_transformers_trainer() -> bool:
    """Searches the call stack, because transformers' `Trainer` sets no attribute on the modules that it trains."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    frame = inspect.currentframe() if trainer_class else None
    while frame is not None and not isinstance(frame.f_locals.get("self"), trainer_class):
        frame = frame.f_back
    return frame is not None


def _list_tensor_names(model: nn.Module, heads: list[ClassCenters], include_weight: bool) -> list[str]:
    """The qualified names in `model` of the state of `heads`."""
    return [
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ClassCenters) and module in heads
        for key in [*module.named_state(), *(["weight"] if include_weight else [])]
    ]


def exclude_from_ddp(model: nn.Module) -> nn.Module:
    """Makes DistributedDataParallel ignore the sharded heads in `model`.

    Args:
        model: a module that contains heads built with `process_group`. Call this before wrapping it.

    Returns:
        `model`.
    """
    heads = [
        module for module in model.modules() if isinstance(module, ClassCenters) and module.shard.group is not None
    ]
    names = _list_tensor_names(model, heads, include_weight=True)
    # In some of its checks, DDP names a parameter of the root module with a leading dot.
    torch_internals.hide_from_ddp(model, [*names, *(f".{name}" for name in names if "." not in name)])
    return model
