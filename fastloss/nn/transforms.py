"""Calls of a head under `torch.func` transforms and forward-mode AD, which use the reference backend."""

import torch
from torch import Tensor

from fastloss.torch_internals import is_functorch_active


def check_call(is_sharded: bool, state_users: list[str]) -> None:
    """Raises if the call cannot be transformed. `state_users` names the components that would update running state."""
    if is_sharded:
        raise RuntimeError(
            "a head with a process_group cannot run under a torch.func transform or forward-mode AD; "
            "load its checkpoint into a head without process_group"
        )
    if state_users and is_functorch_active():
        raise RuntimeError(
            f"a training call updates running state for {' and '.join(state_users)}, which a torch.func transform "
            "does not allow; call eval() first"
        )


def unwrap_stats(values: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Plain tensors that may outlive the transform, or None under `vmap`, where each slice has its own values."""
    if torch.compiler.is_compiling():
        return None
    unwrapped = {name: torch.func.debug_unwrap(tensor) for name, tensor in values.items()}
    return unwrapped if all(unwrapped[name].ndim == tensor.ndim for name, tensor in values.items()) else None
