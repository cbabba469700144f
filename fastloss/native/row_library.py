"""The CPU library of the LCP and ordinal losses and of rule decoding, and the availability of their kernels."""

import itertools

import torch

from fastloss.native import cuda, row_kernels
from fastloss.native.build import get_cpu_target
from fastloss.native.library import LibraryLoader, try_load_kernels
from fastloss.torch_internals import assume_constant_result

LOADER = LibraryLoader(get_cpu_target())
_FEATURE = "rules and ordinal losses"


@assume_constant_result
def is_available() -> bool:
    """Returns whether the CPU library loads. Warns once if it does not."""
    return not isinstance(LOADER.try_load(), str) or try_load_kernels(_FEATURE, torch.device("cpu"), LOADER.load)


@assume_constant_result
def load_cuda_kernels(device: torch.device, entry_point: str, is_float64: bool, reduces: bool, backward: bool) -> bool:
    """Loads every kernel that a call may launch, because its backward pass cannot fall back. Returns success."""

    def load_kernels() -> None:
        names = row_kernels.get_kernel_names(entry_point, is_float64)
        for name in itertools.compress(names, (True, reduces, backward)):
            cuda.get_kernel(device, row_kernels.SOURCE, name)

    return try_load_kernels(_FEATURE, device, load_kernels)
