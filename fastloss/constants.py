"""Read-only arrays that are copied to each device once, in eager and in compiled code."""

import hashlib
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastloss.torch_internals import assume_constant_result, disable_functorch


class Constant:
    """An array and its device copies. Create it with `constant`, which returns one object for equal arrays."""

    def __init__(self, array: np.ndarray, key: str) -> None:
        self.array, self.key = array, key

    def on(self, device: torch.device) -> Tensor:
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return torch.from_numpy(self.array).to(device)  # a fake tensor, which must not be cached
        name = f"on_{device.type}_{device.index}"
        if torch.compiler.is_compiling() or name not in self.__dict__:
            _copy_to_device(self.key, name, device)
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return constant, (self.array,)


_constants: weakref.WeakValueDictionary[str, Constant] = weakref.WeakValueDictionary()


def constant(array: np.ndarray) -> Constant:
    array = np.array(array, order="C")
    key = f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    return _constants.setdefault(key, Constant(array, key))


@assume_constant_result
def _copy_to_device(key: str, name: str, device: torch.device) -> None:
    """Runs outside a compiled graph, which then takes the copy as an input."""
    owner = _constants[key]
    if name not in owner.__dict__:
        with torch.inference_mode(False), disable_functorch():  # or a later training step could not use it
            setattr(owner, name, torch.from_numpy(owner.array).to(device, non_blocking=True))
