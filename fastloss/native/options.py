"""Options common to the LCP and ordinal losses."""

import torch
from torch import Tensor

from fastloss.checks import NUMBERS, REDUCTIONS, check_choice, check_tensor


def check_options(reduction: str, backend: str) -> None:
    check_choice("reduction", reduction, REDUCTIONS)
    check_choice("backend", backend, ("auto", "native", "reference"))


def register_weights(module: torch.nn.Module, **weights: Tensor | None) -> None:
    """Registers optional weights as parameters or buffers of `module`, so that `to` and `state_dict` include them."""
    for name, weight in weights.items():
        if weight is not None:
            check_tensor(name, weight, NUMBERS)
        if isinstance(weight, torch.nn.Parameter):
            module.register_parameter(name, weight)
        else:
            module.register_buffer(name, weight)
