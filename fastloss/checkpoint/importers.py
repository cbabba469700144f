"""Imports heads that other libraries saved."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from fastloss.checkpoint.optimizers import check_group_sizes, find_weight_index, get_parameters, list_row_state_names
from fastloss.checkpoint.ranks import CheckpointError, RankGroup
from fastloss.checkpoint.safe_loading import Source, flatten_tensors, load_safely
from fastloss.nn.margins import AdaFace

# The names of a rank's file in each version of insightface's trainer, newest first.
RANK_FILE_PATTERNS = (r"checkpoint_gpu_(\d+)\.pt", r"softmax_fc_gpu_(\d+)\.pt", r"rank[:_](\d+)_softmax_weight\.pt")


def _find_matrix(tensors: dict[str, torch.Tensor], keys: Iterable[str]) -> tuple[str, str]:
    """Returns the first of `keys` that is the name of a matrix or its suffix, and the full name of that matrix."""
    for key in keys:
        matches = [key] if key in tensors else [name for name in tensors if name.endswith(f".{key}")]
        if matches := [name for name in matches if tensors[name].ndim == 2]:
            break
    if not matches:
        matrices = [name for name, tensor in tensors.items() if tensor.ndim == 2][-5:]
        expected = " or ".join(map(repr, keys))
        raise CheckpointError(f"it has no matrix named {expected}; its last matrices are {matrices}; pass one as key=")
    if len(matches) > 1:
        raise CheckpointError(f"it has several matrices named {key!r}: {matches[:5]}; pass one as key=")
    return key, matches[0]


def _select_local_rows(shards: list[torch.Tensor], head: Any, hint: str = "") -> torch.Tensor:
    """Returns this rank's rows of `torch.cat(shards)`, after checking the shape and that the rows are finite."""
    (row_start, expected_rows), expected_size = head.get_sharded_layout()["weight"], head.weight.shape[1]
    row_count, sizes = sum(map(len, shards)), {shard.shape[1] for shard in shards}
    if (row_count, sizes) != (expected_rows, {expected_size}):
        raise CheckpointError(
            f"it holds {row_count} centers of size {' and '.join(map(str, sorted(sizes)))}, "
            f"but the head has {expected_rows} of size {expected_size}{hint}"
        )
    slices = []
    for shard in shards:
        slices.append(shard[max(row_start, 0) : max(row_start + len(head.weight), 0)])
        row_start -= len(shard)
    local_rows = torch.cat(slices)
    if not local_rows.isfinite().all():
        raise CheckpointError("it holds NaN or infinite values; the run may have diverged")
    return local_rows


def _import_weight(source: Source, head: Any, is_transposed: dict[str, bool]) -> dict[str, torch.Tensor]:
    """Sets the head's weight, and returns all tensors of the saved module that contains it.

    `is_transposed` maps each key to try to whether that weight is [D, C].
    """

    def read_weight() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        saved = load_safely(source)
        tensors = {next(iter(is_transposed)): saved} if isinstance(saved, torch.Tensor) else flatten_tensors(saved)
        key, weight_name = _find_matrix(tensors, is_transposed)
        prefix = weight_name[: weight_name.rfind(".") + 1]
        module_state = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        weight = tensors[weight_name].T if is_transposed[key] else tensors[weight_name]
        return _select_local_rows([weight], head), module_state

    source_name = "the state dict" if isinstance(source, Mapping) else source
    weight, module_state = RankGroup.from_head(head).run_on_all(read_weight, f"cannot import {source_name}")
    head.load_state_dict({"weight": weight})
    return module_state


def import_metric_learning(source: Source, head: Any, *, key: str | None = None) -> None:
    """Loads the weight of a pytorch-metric-learning loss: `weight` [C, D], or `W` [D, C] before its version 3.

    Args:
        source: a state dict, or a `torch.save` file that contains one at any depth.
        head: the head to load into, of the same sizes. Every rank must make this call, and loads its own classes.
        key: the weight's name in `source`, or a suffix of that name.
    """
    keys = ("W", "weight") if key is None else (key,)
    _import_weight(source, head, {name: not name.endswith("weight") for name in keys})


def import_wespeaker(source: Source, head: Any, *, key: str = "projection.weight") -> None:
    """Loads the [C, D] weight of a wespeaker model's projection layer.

    Args:
        source: a state dict, or a `torch.save` file that contains one at any depth.
        head: the head to load into, of the same sizes. Every rank must make this call, and loads its own classes.
        key: the weight's name in `source`, or a suffix of that name.
    """
    _import_weight(source, head, {key: False})


def import_adaface(source: Source, head: Any, *, key: str = "kernel") -> None:
    """Loads the [D, C] weight of an AdaFace head from a state dict or a Lightning checkpoint.

    If `head.margin` is `AdaFace`, it also loads the running mean and standard deviation of the norms.

    Args:
        source: a state dict, or a `torch.save` file that contains one at any depth.
        head: the head to load into, of the same sizes. Every rank must make this call, and loads its own classes.
        key: the weight's name in `source`, or a suffix of that name.
    """
    module_state = _import_weight(source, head, {key: True})
    for saved_name, name in (("batch_mean", "mean"), ("batch_std", "std")):
        if saved_name in module_state and isinstance(head.margin, AdaFace):
            getattr(head.margin, name).fill_(module_state[saved_name].item())


def _list_rank_files(directory: Path) -> list[Path]:
    names = os.listdir(directory)
    for pattern in RANK_FILE_PATTERNS:
        files = {int(match[1]): directory / name for name in names if (match := re.fullmatch(pattern, name))}
        if files:
            if missing_ranks := [rank for rank in range(len(files)) if rank not in files]:
                raise CheckpointError(f"the file of rank {missing_ranks[0]} is missing")
            return [files[rank] for rank in range(len(files))]
    raise CheckpointError("it has no checkpoint_gpu_0.pt; insightface saves its head only with config.save_all_states")


def _reshard_optimizer_state(checkpoints: list[Any], optimizer: torch.optim.Optimizer, head: Any) -> dict[str, Any]:
    """Returns rank 0's optimizer state dict, with this rank's rows of the weight's state."""
    if not all("state_optimizer" in checkpoint for checkpoint in checkpoints):
        raise CheckpointError("these files hold no optimizer state; pass optimizer=None")
    states = [checkpoint["state_optimizer"] for checkpoint in checkpoints]
    check_group_sizes(states[0], optimizer)
    weight_index = len(get_parameters(optimizer)) - 1
    if find_weight_index(optimizer, head) != weight_index:
        raise CheckpointError("head.weight must be the optimizer's last parameter, as it is in insightface")
    weight_state = dict(states[0]["state"].get(weight_index, {}))
    for name in list_row_state_names(weight_state, len(checkpoints[0]["state_dict_softmax_fc"]["weight"])):
        shards = [state["state"][weight_index][name] for state in states]
        weight_state[name] = _select_local_rows(shards, head, f" (in the {name})")
    return states[0] | {"state": states[0]["state"] | {weight_index: weight_state}}


def import_insightface(
    folder: str | os.PathLike[str], head: Any, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Any]:
    """Loads a head that insightface saved on any number of ranks.

    Args:
        folder: insightface's output directory, with a checkpoint_gpu_*.pt for each of its ranks.
        head: the head to load into, of the same sizes. Every rank must make this call, and loads its own classes.
        optimizer: receives the saved state. It must have the same parameter groups as in insightface's trainer.

    Returns:
        The other entries of rank 0's file, such as `epoch` and `state_dict_backbone`.
    """

    def read_files() -> tuple[torch.Tensor, dict[str, Any] | None, dict[str, Any]]:
        files = _list_rank_files(Path(folder))
        checkpoints = [saved if isinstance(saved, Mapping) else {"weight": saved} for saved in map(load_safely, files)]
        steps = [checkpoint.get("global_step") for checkpoint in checkpoints]
        if len(set(steps)) > 1:
            raise CheckpointError(f"its files are from different steps, {steps}; the save may have been interrupted")
        shards: list[Any] = [saved.get("state_dict_softmax_fc", saved).get("weight") for saved in checkpoints]
        for file, shard in zip(files, shards, strict=True):
            if not isinstance(shard, torch.Tensor) or shard.ndim != 2:
                raise CheckpointError(f"{file} contains no weight matrix of a head")
        weight = _select_local_rows(shards, head, f"; are the {len(files)} files those of all ranks?")
        consumed_keys = "weight", "state_dict_softmax_fc", "state_optimizer"
        extra = {key: value for key, value in checkpoints[0].items() if key not in consumed_keys}
        state = None if optimizer is None else _reshard_optimizer_state(checkpoints, optimizer, head)
        return weight, *copy.deepcopy((state, extra))  # they are memory-mapped, and a trainer may overwrite the files

    weight, state, extra = RankGroup.from_head(head).run_on_all(read_files, f"cannot import {folder}")
    head.load_state_dict({"weight": weight})
    if optimizer is not None and state is not None:
        optimizer.load_state_dict(state)
    return extra
