"""Argument validation, and the dtypes that the losses accept."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fastloss.torch_internals import assert_async, is_functorch_active

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
NUMBERS = (*FLOATS, *INTEGERS, torch.bool)
REDUCTIONS = ("mean", "sum", "none")


def get_accumulation_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype of norms, sums and the loss."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def check_float(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, exclude_low: bool = False
) -> float:
    """Returns `value` if it is a finite number in [low, high], or in (low, high] if `exclude_low`."""
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    result = float(value)
    if not (low <= result <= high and -math.inf < result < math.inf) or (exclude_low and result == low):
        bracket = "(" if exclude_low else "["
        raise ValueError(f"{name} must be a finite number in {bracket}{low:g}, {high:g}], got {value}")
    return result


def check_int(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    """Returns `value` if it is an integer in [low, high]."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not low <= value <= high:
        limit = f"at least {low}" if value < low else f"at most {high}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return int(value)


def check_choice(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def check_tensor(name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        expected = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} has dtype {value.dtype}; expected one of {expected}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, the device of the other inputs")


def assert_values(name: str, values: Tensor, is_valid: Tensor, expected: str) -> None:
    assert_async(is_valid.all(), f"{name} must be {expected}")


def check_values(name: str, values: Tensor, is_valid: Tensor, expected: str) -> None:
    """Raises on the CPU, naming the first invalid value. Elsewhere, and in compiled code, it asserts without a sync."""
    if is_functorch_active():
        if torch.compiler.is_compiling():  # assertions have no batching rule, and the compiler cannot unwrap
            return
        all_valid = torch.func.debug_unwrap(is_valid)
        if all_valid.ndim != is_valid.ndim:  # under vmap, check all slices at once
            if values.is_cpu and not all_valid.all():
                raise ValueError(f"{name} must be {expected}, in every slice of the vmap")
            return assert_values(name, values, all_valid, expected)
    if torch.compiler.is_compiling() or not values.is_cpu:
        assert_values(name, values, is_valid, expected)
    elif not is_valid.all():
        index = (~is_valid).nonzero()[0].tolist()
        raise ValueError(f"{name}{index} is {values[tuple(index)].item()}, but {name} must be {expected}")


def check_range(name: str, values: Tensor, limit: int, is_ignored: Tensor) -> None:
    check_values(name, values, ((values >= 0) & (values < limit)) | is_ignored, f"in [0, {limit})")


def select_transform_backend(backend: str) -> str:
    """The backend for a call under a transform. The kernels have no batching or forward-mode rules."""
    if backend not in ("auto", "reference"):
        raise ValueError(
            f"backend={backend!r} cannot run under a torch.func transform or forward-mode AD; "
            "use backend='auto' or backend='reference'"
        )
    return "reference"
