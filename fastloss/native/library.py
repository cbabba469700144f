"""Loads the CPU libraries, and records which kernels are unavailable on a device."""

import ctypes
import functools
import warnings
from collections.abc import Callable

import torch

from fastloss.native.build import BuildError, Target, build_library

_disabled_features: set[tuple[str, torch.device]] = set()


def open_library(target: Target) -> ctypes.CDLL:
    path = build_library(target)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load {path} (delete it to build it again): {error}") from error


class LibraryLoader:
    """Builds and opens the library of `target` on first use. `try_load` caches the library, or the error message."""

    def __init__(self, target: Target) -> None:
        self.target, self.try_load = target, functools.cache(self._try_open)

    def _try_open(self) -> ctypes.CDLL | str:
        try:
            return open_library(self.target)
        except BuildError as error:
            return str(error)

    def load(self) -> ctypes.CDLL:
        if isinstance(library := self.try_load(), str):
            raise BuildError(f"fastloss's native backend is not available: {library}")
        return library


def try_load_kernels(feature: str, device: torch.device, load_kernels: Callable[[], object]) -> bool:
    """Returns whether `load_kernels` succeeds. The first `BuildError` warns, and disables `feature` on `device`."""
    if (feature, device) in _disabled_features:
        return False
    try:
        load_kernels()
    except BuildError as error:
        _disabled_features.add((feature, device))
        warnings.warn(f"fastloss is using slower PyTorch code for {feature}: {error}", stacklevel=1)
        return False
    return True
