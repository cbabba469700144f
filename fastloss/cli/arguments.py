"""Argument types for argparse."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch


def parse_device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(str(error).splitlines()[0]) from None


def _make_number_parser(number_type: type, expected: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        try:
            value = number_type(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and is_valid(value)):
            raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")
        return value

    return parse_number


parse_positive_int = _make_number_parser(int, "an integer >= 1", lambda value: value >= 1)
parse_non_negative_int = _make_number_parser(int, "an integer >= 0", lambda value: 0 <= value < 2**63)
parse_positive_float = _make_number_parser(float, "a number > 0", lambda value: value > 0)
parse_non_negative_float = _make_number_parser(float, "a number >= 0", lambda value: value >= 0)
parse_fraction = _make_number_parser(float, "a fraction in [0, 1), such as 0.2", lambda value: 0 <= value < 1)
parse_sample_rate = _make_number_parser(float, "a fraction in (0, 1]", lambda value: 0 < value <= 1)
parse_probability = _make_number_parser(float, "a probability in (0, 1)", lambda value: 0 < value < 1)


def name_paths(paths: Sequence[Path]) -> dict[str, Path]:
    """Key each path by its file name, or by the whole path if an earlier one has that file name."""
    named_paths: dict[str, Path] = {}
    for path in paths:
        named_paths[str(path) if path.name in named_paths else path.name] = path
    return named_paths
