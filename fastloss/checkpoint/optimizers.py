"""Locates a head's weight and its state in an optimizer's state dict."""

from typing import Any

import torch

from fastloss.checkpoint.ranks import CheckpointError


def get_parameters(optimizer: torch.optim.Optimizer) -> dict[int, torch.Tensor]:
    """The parameters by their index in the optimizer's state dict."""
    groups = zip(optimizer.state_dict()["param_groups"], optimizer.param_groups, strict=True)
    return dict(pair for saved, live in groups for pair in zip(saved["params"], live["params"], strict=False))


def find_weight_index(optimizer: torch.optim.Optimizer, head: Any) -> int | None:
    return next((index for index, parameter in get_parameters(optimizer).items() if parameter is head.weight), None)


def list_row_state_names(state: dict[str, Any], row_count: int) -> list[str]:
    """The entries of a weight's optimizer state that have one row for each row of the weight, unlike `step`."""
    return [
        name for name, value in state.items() if isinstance(value, torch.Tensor) and value.shape[:1] == (row_count,)
    ]


def check_group_sizes(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    """Raises if `optimizer.load_state_dict(saved)` would, so that a load can fail before it changes the head."""
    saved_sizes, sizes = (
        [len(group["params"]) for group in state["param_groups"]] for state in (saved, optimizer.state_dict())
    )
    if saved_sizes != sizes:
        raise CheckpointError(
            f"the saved optimizer's groups have {saved_sizes} parameters, but this one's have {sizes}"
        )
