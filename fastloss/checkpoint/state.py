"""Saves and loads a head, its optimizers and the trainer's other state.

Each rank writes its rows of the sharded tensors to its own file. Everything else is the same on all ranks and goes into
common.pt, whose "split" entries record the shape and dtype of each sharded tensor.
"""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from fastloss.checkpoint.common import COMMON_FILE, read_common, write_common
from fastloss.checkpoint.mappings import CheckpointRemapper
from fastloss.checkpoint.optimizers import check_group_sizes, find_weight_index, get_parameters, list_row_state_names
from fastloss.checkpoint.ranks import CheckpointError, RankGroup
from fastloss.checkpoint.reading import SaveReader, read_save
from fastloss.checkpoint.sharded_tensors import TensorShard, check_shards, read_shards, write_shards
from fastloss.checkpoint.writing import create_save
from fastloss.distributed import get_shard_range
from fastloss.nn import table_checksum
from fastloss.nn.centers import SHARD_RANGE_KEY


def _list_optimizers(optimizers: Optimizer | Iterable[Optimizer]) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _list_parameter_shapes(optimizer: Optimizer, head: Any) -> list[Any]:
    """The head's weight is listed as "weight", because its shape depends on the number of ranks."""
    parameters = get_parameters(optimizer).values()
    return ["weight" if parameter is head.weight else list(parameter.shape) for parameter in parameters]


def _get_full_shape(head: Any, key: str, tensor: torch.Tensor) -> list[int]:
    layout = head.get_sharded_layout()
    return [layout[key][1], *tensor.shape[1:]] if key in layout else list(tensor.shape)


def save(
    path: str | os.PathLike[str], head: Any, optimizers: Optimizer | Iterable[Optimizer] = (), *, extra: Any = None
) -> None:
    """Saves the head and the optimizers in the directory `path`, and atomically replaces any previous save there.

    Every rank must call this. If another job is saving to the same directory, it waits for that job to finish.

    Args:
        path: a directory on a shared disk, the same for all ranks. It is created if it does not exist.
        head: a `MarginSoftmaxLoss` or `RepFaceLoss`, sharded or not.
        optimizers: one optimizer or a list. They may hold other parameters besides the head's.
        extra: tensors and built-in Python values, such as the backbone's state dict and the epoch. Rank 0's value is
            saved, with NumPy scalars converted to Python scalars.

    Raises:
        CheckpointError: on all ranks, with the cause. The previous save is unchanged.
    """
    ranks, error_prefix = RankGroup.from_head(head), f"cannot save the checkpoint {path}"
    shards: dict[str, TensorShard] = {}

    def add_shard(key: str, tensor: torch.Tensor, layout_key: str) -> dict[str, Any]:
        """Returns the record that replaces `tensor` in common.pt."""
        shards[key] = TensorShard(tensor.detach(), *head.get_sharded_layout()[layout_key])
        return {"key": key, "shape": list(shards[key].full_shape), "dtype": tensor.dtype}

    def collect_optimizer_state(index: int, optimizer: Optimizer) -> dict[str, Any]:
        state, weight_index = optimizer.state_dict(), find_weight_index(optimizer, head)
        weight_state, records = dict(state["state"].get(weight_index, {})), {}
        for name in list_row_state_names(weight_state, len(head.weight)):
            records[name] = add_shard(f"optimizer.{index}.{name}", weight_state.pop(name), "weight")
        for name, value in weight_state.items():
            if head.shard.world_size > 1 and isinstance(value, torch.Tensor) and value.numel() > 1:
                raise CheckpointError(
                    f"the optimizer's {name!r} does not have one row per class, so its shards cannot be concatenated"
                )
        if weight_index in state["state"]:
            state = state | {"state": state["state"] | {weight_index: weight_state}}
        shapes = _list_parameter_shapes(optimizer, head)
        return {"kind": type(optimizer).__name__, "shapes": shapes, "state": state, "split": records}

    def collect_state() -> dict[str, Any]:
        state = {key: value for key, value in head.state_dict().items() if key != SHARD_RANGE_KEY}
        return {
            "num_classes": head.shard.num_classes,
            "split": {key: add_shard(f"head.{key}", state.pop(key), key) for key in head.get_sharded_layout()},
            "head": state,
            "optimizers": [collect_optimizer_state(*pair) for pair in enumerate(_list_optimizers(optimizers))],
            "extra": extra,
        }

    common = ranks.run_on_all(collect_state, error_prefix)
    with create_save(Path(path), ranks, error_prefix) as writer:
        ranks.run_on_rank_zero(lambda: write_common(common, writer), error_prefix)
        write_shards(shards, writer, ranks, error_prefix)


def _check_head(common: dict[str, Any], head: Any, weight_only: bool) -> None:
    if common["num_classes"] != head.shard.num_classes:
        raise CheckpointError(f"it has {common['num_classes']} classes, but the head has {head.shard.num_classes}")
    saved_shapes = {key: record["shape"] for key, record in common["split"].items()}
    saved_shapes |= {key: list(getattr(value, "shape", ())) for key, value in common["head"].items()}
    head_shapes = {
        key: _get_full_shape(head, key, value) if isinstance(value, torch.Tensor) else []
        for key, value in head.state_dict().items()
        if key != SHARD_RANGE_KEY and (key in saved_shapes or key not in head.get_optional_keys())
    }
    hint = "; use load_weight() to load only the class centers"
    for key in ["weight"] if weight_only else ["weight", *sorted(saved_shapes.keys() | head_shapes.keys())]:
        if key not in saved_shapes or key not in head_shapes:
            owner = "the checkpoint" if key in saved_shapes else "this head"
            raise CheckpointError(f"it is from another kind of head: only {owner} has {key!r}{hint}")
        if saved_shapes[key] != head_shapes[key]:
            message = f"its {key!r} has the shape {saved_shapes[key]}, but the head's has {head_shapes[key]}"
            raise CheckpointError(message if key == "weight" else message + hint)


def _check_optimizers(records: list[dict[str, Any]], optimizers: list[Optimizer], head: Any) -> None:
    saved_names, names = [record["kind"] for record in records], [type(optimizer).__name__ for optimizer in optimizers]
    if optimizers and saved_names != names:
        raise CheckpointError(f"it holds the optimizers {saved_names}, but {names} were given")
    for record, optimizer in zip(records, optimizers, strict=False):
        check_group_sizes(record["state"], optimizer)
        shapes = zip(record["shapes"], _list_parameter_shapes(optimizer, head), strict=True)
        for index, (saved_shape, shape) in enumerate(shapes):
            if saved_shape != shape:
                raise CheckpointError(
                    f"the saved optimizer's parameter {index} was {saved_shape}, but this one's is {shape}"
                )


def _load_checkpoint(
    path: Path,
    head: Any,
    optimizers: list[Optimizer],
    weight_only: bool,
    class_mapping: Any,
    sample_mapping: Any = None,
) -> Any:
    """Verifies and validates everything first, so that a failed load changes nothing.

    Then the head's sharded tensors are read in place if possible, so that no second copy of them exists.
    """
    ranks, error_prefix = RankGroup.from_head(head), f"cannot load the checkpoint {path}"
    shards: dict[str, TensorShard] = {}
    in_place_shards: dict[str, TensorShard] = {}
    remapper = CheckpointRemapper(head, class_mapping, sample_mapping)
    head_state = head.state_dict()

    def allocate_shard(record: dict[str, Any], layout_key: str) -> torch.Tensor:
        total_rows, rows_per_index = record["shape"][0], head.sub_centers if layout_key == "weight" else 1
        index_range = get_shard_range(total_rows // rows_per_index, head.shard.rank, head.shard.world_size)
        start, stop = (rows_per_index * index for index in index_range)
        tensor = torch.empty(stop - start, *record["shape"][1:], dtype=record["dtype"], device="cpu")
        shards[record["key"]] = TensorShard(tensor, start, total_rows)
        return tensor

    def get_destination(key: str, common: dict[str, Any], reader: SaveReader) -> torch.Tensor:
        record, tensor, checksum = common["split"][key], head_state[key], common["head"].get(table_checksum.KEY)
        is_remapped = class_mapping is not None or sample_mapping is not None
        # `load_state_dict` may keep the head's tables in place of averaged ones.
        may_be_discarded = key in head.get_tables() and (checksum is None or not table_checksum.is_valid(checksum))
        is_plain = type(tensor) is torch.Tensor and not tensor.is_meta and not tensor.is_inference()
        if is_remapped or may_be_discarded or not is_plain or reader.manifest.version == 1:
            return allocate_shard(record, key)
        row_start, total_rows = head.get_sharded_layout()[key]
        in_place_shards[record["key"]] = TensorShard(tensor, row_start, total_rows, record["dtype"])
        return tensor

    def read_state(reader: SaveReader) -> tuple[dict[str, Any], dict[str, Any]]:
        shards.clear()
        in_place_shards.clear()
        common, weight_states = read_common(reader), []
        _check_head(remapper.predict_metadata(common), head, weight_only)
        _check_optimizers(common["optimizers"], optimizers, head)
        for saved, optimizer in zip(common["optimizers"], optimizers, strict=False):
            weight_state = saved["state"]["state"].get(find_weight_index(optimizer, head), {})
            weight_state.update({name: allocate_shard(record, "weight") for name, record in saved["split"].items()})
            weight_states.append((optimizer, weight_state))
        if weight_only:  # other parameters, such as a learned scale, keep their values
            state = {key: head_state[key] for key, _ in head.named_parameters()}
            state["weight"] = get_destination("weight", common, reader)
        else:
            state = {key: value for key, value in head_state.items() if key == SHARD_RANGE_KEY} | common["head"]
            state |= {key: get_destination(key, common, reader) for key in common["split"]}
        check_shards(in_place_shards, reader)
        read_shards(shards, reader)
        remapper.check_state(state, weight_states)
        return common, state

    common, state = read_save(
        path, ranks, error_prefix, read_state, restore=functools.partial(read_shards, in_place_shards)
    )
    shards.clear()  # so that each tensor is freed as soon as its remapped version replaces it
    remapper.remap_state(state, weight_only)
    head.load_state_dict(state)
    for saved, optimizer in zip(common["optimizers"], optimizers, strict=False):
        optimizer.load_state_dict(saved["state"])
    return common["extra"]


def load(
    path: str | os.PathLike[str],
    head: Any,
    optimizers: Optimizer | Iterable[Optimizer] = (),
    *,
    class_mapping: Any = None,
    sample_mapping: Any = None,
) -> Any:
    """Restores the head and the optimizers from a save by any number of ranks, and returns its `extra`.

    Every rank must call this. It executes no code from the checkpoint, and is safe while another job saves to `path`.

    Args:
        path: the directory that was passed to `save`.
        head: a head of the same kind and sizes as the saved one. It may be sharded over another number of ranks.
        optimizers: optimizers like the saved ones, in the same order. Omit them to restore only the head.
        class_mapping: for a head with different classes, the new index of each saved class, as in `remap_classes`. A
            new class keeps the per-class margin and class weight that it has in `head`.
        sample_mapping: the new index of each sample in RepFace's memory bank, as in `remap_samples`.

    Raises:
        CheckpointError: on all ranks, if the checkpoint is incomplete, corrupt or from a different head. The head and
            the optimizers are unchanged.
    """
    return _load_checkpoint(Path(path), head, _list_optimizers(optimizers), False, class_mapping, sample_mapping)


def load_weight(path: str | os.PathLike[str], head: Any, *, class_mapping: Any = None) -> Any:
    """Like `load`, but restores only the class centers, so that the head may be of another kind. Returns `extra`.

    Args:
        path: the directory that was passed to `save`.
        head: any head with the saved `num_classes`, `sub_centers` and `embedding_size`.
        class_mapping: as for `load`.
    """
    return _load_checkpoint(Path(path), head, [], True, class_mapping)


def read_extra(path: str | os.PathLike[str]) -> Any:
    """Returns the `extra` of the checkpoint in the directory `path`. It needs no head and no other rank."""
    error_prefix = f"cannot load the checkpoint {path}"
    return read_save(Path(path), RankGroup(None, 0, 1), error_prefix, read_common, COMMON_FILE)["extra"]
