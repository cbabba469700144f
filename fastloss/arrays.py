"""Convert NumPy and pandas input to tensors."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

type TensorLike = Tensor | ArrayLike


def convert_to_tensor(name: str, values: Any) -> Tensor:
    """Copy a NumPy array or a pandas object to a CPU tensor, with NaN for masked entries. A tensor is unchanged."""
    if isinstance(values, Tensor):
        return values
    if not hasattr(values, "__array__"):
        raise TypeError(f"{name} must be a tensor, a NumPy array or a pandas object, got {type(values).__name__}")
    array = np.asanyarray(values)
    if array.dtype == object:  # as for a DataFrame with nullable columns; infer the dtype from the elements
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, got the dtype {array.dtype}")
    if np.ma.is_masked(array) or array.dtype.itemsize > 8:
        array = np.ma.filled(array.astype(np.float64), np.nan)
    elif array.dtype.kind == "u" and array.dtype.itemsize > 1:  # PyTorch has few operators for these dtypes
        array = array.astype(np.int64 if (array <= np.iinfo(np.int64).max).all() else np.float64)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _parse_label(name: str, value: Any) -> int | str | None:
    """Return None for a missing label: None, NaN, an empty string, or `pandas.NA`, which compares to `NA`."""
    if isinstance(value, str | bytes):
        return (value.decode() if isinstance(value, bytes) else str(value)) or None
    value = value.item() if isinstance(value, Tensor | np.generic) else value
    if value is None or (value == value) is not True:
        return None
    if not isinstance(value, int | float) or value % 1 != 0 or abs(value) >= 2**63:
        raise TypeError(f"{name} must be all integers or all strings, got {value!r}")
    return math.trunc(value)


def encode_labels(name: str, labels: Any, missing_label: int) -> tuple[Tensor, list[str] | None]:
    """Convert integer or string labels to an integer tensor of the same shape, with `missing_label` for missing ones.

    Integers keep their values. Strings become indices into their sorted distinct values, which are also returned.
    """
    if isinstance(labels, Tensor):
        return labels, None
    array = np.asanyarray(labels, None if hasattr(labels, "__array__") else object)
    if np.can_cast(array.dtype, np.int64) and not np.ma.is_masked(array):
        return convert_to_tensor(name, array).long(), None
    # `astype(object)` keeps the integers of a nullable pandas column exact, which NumPy's conversion to float does not.
    array = np.asanyarray(labels.astype(object) if hasattr(labels, "astype") else array)
    values = [_parse_label(name, value) for value in array.ravel().tolist()]
    class_names = sorted({value for value in values if isinstance(value, str)})
    if class_names and (number := next((value for value in values if isinstance(value, int)), None)) is not None:
        raise TypeError(f"{name} must be all integers or all strings, got {class_names[0]!r} and {number}")
    codes: dict[Any, int] = {None: missing_label} | {class_name: index for index, class_name in enumerate(class_names)}
    encoded = np.array([codes.get(value, value) for value in values], np.int64)
    return torch.from_numpy(encoded.reshape(array.shape)), class_names or None
