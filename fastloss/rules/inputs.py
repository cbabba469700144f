"""Convert and validate label matrices and logits, given as tensors, NumPy arrays or pandas DataFrames."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastloss.arrays import convert_to_tensor
from fastloss.checks import FLOATS, NUMBERS, check_tensor, check_values
from fastloss.rules.constraints import are_default_names
from fastloss.rules.kinds import format_value
from fastloss.torch_internals import is_functorch_active

if TYPE_CHECKING:
    import pandas

type Matrix = Tensor | np.ndarray | pandas.DataFrame


def is_pandas(value: object, class_name: str) -> bool:
    """Return whether `value` is a pandas "DataFrame" or "Series", without importing the optional pandas package."""
    return isinstance(value, getattr(sys.modules.get("pandas"), class_name, ()))


def is_eager_cpu(tensor: Tensor) -> bool:
    """Return whether `tensor` has CPU memory that can be read directly, with no tracer or transform to bypass."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_functorch_active()
    return not is_traced and tensor.is_cpu and type(tensor) is Tensor


def _select_columns(name: str, frame: Any, attribute_names: Sequence[str]) -> Any:
    """Select the frame's columns by name, or by position if the columns or the attributes have default names."""
    column_names = [str(column) for column in frame.columns]
    name_counts = Counter(column_names)
    if missing := [attribute for attribute in attribute_names if attribute not in name_counts]:
        is_positional = are_default_names(column_names) or are_default_names(attribute_names)
        if is_positional and len(column_names) == len(attribute_names):
            return frame
        raise ValueError(
            f"{name} has no column for {format_value(missing)}; its columns are {format_value(column_names)}"
        )
    if repeated := [attribute for attribute in attribute_names if name_counts[attribute] > 1]:
        raise ValueError(f"{name} has several columns named {repeated[0]!r}")
    index_by_name = {column_name: index for index, column_name in enumerate(column_names)}
    return frame.iloc[:, [index_by_name[attribute] for attribute in attribute_names]]


def parse_matrix(name: str, values: Any, attribute_names: Sequence[str] | None) -> Tensor:
    """Convert the argument `name` to a tensor [N, K], with one column for each of `attribute_names` if given."""
    if is_pandas(values, "DataFrame"):
        frame = values if attribute_names is None else _select_columns(name, values, attribute_names)
        try:
            values = frame.astype("float64").to_numpy() if frame.dtypes.ne("bool").any() else frame.to_numpy()
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold numbers: {error}") from None
    if isinstance(values, np.ndarray):
        values = convert_to_tensor(name, values)
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, a NumPy array or a DataFrame, got {type(values).__name__}")
    _check_matrix_shape(name, values, None if attribute_names is None else len(attribute_names))
    return values


def _check_matrix_shape(name: str, values: Tensor, num_attributes: int | None) -> None:
    if values.dim() != 2 or (num_attributes is not None and values.shape[1] != num_attributes):
        expected = "K" if num_attributes is None else num_attributes
        raise ValueError(f"{name} must be [N, {expected}], with a column for each attribute, got {list(values.shape)}")


def check_logits(logits: Tensor, num_attributes: int) -> None:
    check_tensor("logits", logits, FLOATS)
    _check_matrix_shape("logits", logits, num_attributes)


def parse_binary_labels(
    name: str, values: Matrix, attribute_names: Sequence[str] | None, allow_missing: bool
) -> tuple[Tensor, Tensor]:
    """Return the masks (labels == 1, labels == 0). Any other value raises, except NaN if `allow_missing`."""
    labels = parse_matrix(name, values, attribute_names)
    check_tensor(name, labels, NUMBERS)
    if labels.dtype == torch.bool:
        return labels, ~labels
    is_true, is_false = labels == 1, labels == 0
    expected = "0, 1, or NaN where a label is missing" if allow_missing else "0 or 1, with none missing"
    is_valid = is_true | is_false | labels.isnan() if allow_missing else is_true | is_false
    check_values(name, labels, is_valid, f"{expected}; convert -1/+1 labels or logits with `{name} > 0`")
    return is_true, is_false


def parse_soft_targets(name: str, targets: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the truth values (t, 1 - t) of each attribute and its negation. Both are 0 for a missing (NaN) target."""
    t = targets.to(dtype)
    expected = f"from 0 to 1, or NaN where a label is missing; convert -1/+1 labels or logits with `{name} > 0`"
    check_values(name, targets, ~((t < 0) | (t > 1)), expected)
    return t.nan_to_num(0), (1 - t).nan_to_num(0)
