"""Loads other libraries' `torch.save` files without importing or calling any class or function that they name."""

import collections
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastloss.checkpoint.ranks import CheckpointError

Source = str | os.PathLike[str] | Mapping[str, Any]


class _NumpyStub:
    """Replaces a NumPy array, dtype or random generator, and keeps only its constructor arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


def _decode_numpy_scalar(dtype: _NumpyStub, data: bytes) -> Any:
    return np.frombuffer(data, dtype.arguments[0]).item()


def _create_stub(name: str) -> Any:
    """NumPy scalars load as Python scalars. Other objects, such as Lightning's callbacks, load as dictionaries."""
    if name.startswith("numpy."):
        return _decode_numpy_scalar if name.endswith(".scalar") else _NumpyStub
    return type("Stub", (), {"__new__": lambda *_, **__: collections.OrderedDict()})


def load_safely(source: Source) -> Any:
    if isinstance(source, Mapping):
        return source
    path = Path(source)
    if not path.is_file():
        raise CheckpointError(f"{path} is not a file")
    if path.suffix == ".safetensors":
        raise CheckpointError(f"{path} is not from torch.save; pass the result of safetensors.torch.load_file(path)")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_create_stub(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise CheckpointError(
            f"{path} is truncated, is from before PyTorch 1.6, has a non-default pickle_protocol, "
            f"or contains objects that cannot be restored without running code ({type(error).__name__}); if you "
            "trust it, load it yourself and save only its tensors"
        ) from error


def flatten_tensors(tree: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """The tensors in nested mappings, lists and pickled modules, by dotted name."""
    if isinstance(tree, torch.Tensor):
        return {prefix: tree}
    if hasattr(tree, "_parameters"):
        tree = {**tree._parameters, **tree._buffers, **tree._modules}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    branches = (flatten_tensors(value, f"{prefix}.{key}" if prefix else str(key)) for key, value in items)
    return {name: tensor for branch in branches for name, tensor in branch.items()}
