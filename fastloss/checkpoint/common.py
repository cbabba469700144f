"""common.pt, which holds everything that is the same on all ranks. It must load with `weights_only=True`."""

import copy
import io
from typing import Any

import numpy as np
import torch

from fastloss.checkpoint.ranks import CheckpointError
from fastloss.checkpoint.reading import SaveReader
from fastloss.checkpoint.writing import SaveWriter

COMMON_FILE = "common.pt"


def _convert_numpy_scalars(value: Any) -> Any:
    """Converts the NumPy scalars that schedulers and metrics produce, which `weights_only=True` rejects."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return value.item()
    if type(value) in (list, tuple, set):
        return type(value)(map(_convert_numpy_scalars, value))
    if isinstance(value, dict):
        result = copy.copy(value)  # keeps a state dict's type and its `_metadata`
        result.clear()
        for key, item in value.items():
            result[_convert_numpy_scalars(key)] = _convert_numpy_scalars(item)
        return result
    return value


def write_common(common: dict[str, Any], writer: SaveWriter) -> None:
    stream = io.BytesIO()
    torch.save(_convert_numpy_scalars(common), stream)
    writer.write_file(COMMON_FILE, [stream.getvalue()])
    if unsafe_names := torch.serialization.get_unsafe_globals_in_checkpoint(writer.directory / COMMON_FILE):
        raise CheckpointError(
            f"it would not load with weights_only=True, because it contains {sorted(unsafe_names)}; "
            "use only tensors and built-in Python types"
        )


def read_common(reader: SaveReader) -> dict[str, Any]:
    return torch.load(reader.open_file(COMMON_FILE), map_location="cpu", weights_only=True)
