"""Launches the heads' per-sample kernels, those of csrc/per_sample, on the CPU or a GPU."""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from fastloss.native import cuda
from fastloss.native.calls import DTYPE_CODES
from fastloss.native.integers import ceil_div
from fastloss.native.library import try_load_kernels
from fastloss.native.softmax_library import load_softmax_library

CUDA_SOURCE = "per_sample/cuda.cu"
SAMPLES_PER_TASK = 128  # also the CUDA block size
MIN_PARALLEL_ELEMENTS = 2**16  # the minimum `element_count` that amortizes waking other CPU threads
POINTER_DTYPES = {"f": torch.float32, "l": torch.int64, "i": torch.int32, "b": torch.bool}
NULL_VIEW = (0, 0, 0, 0, 0)
KERNELS: list["PerSampleKernel"] = []


def describe_view(tensor: Tensor | None) -> tuple[int, ...]:
    """The fields of a `TensorView`: a tensor of up to two dimensions, with any dtype and strides."""
    if tensor is None:
        return NULL_VIEW
    return (tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *tensor.stride(), 0, 0, 0)[:5]


def count_sample_tasks(num_samples: int) -> int:
    return ceil_div(num_samples, SAMPLES_PER_TASK)


def launch_on_cpu(device: torch.device, name: str, argument: bytes, num_tasks: int, element_count: int) -> bool:
    num_threads = torch.get_num_threads() if element_count >= MIN_PARALLEL_ELEMENTS else 1
    return bool(getattr(load_softmax_library(), name)(argument, num_tasks, num_threads))


def launch_on_gpu(device: torch.device, name: str, argument: bytes, num_tasks: int, element_count: int) -> bool:
    if num_tasks and device.type != "meta":
        cuda.get_kernel(device, CUDA_SOURCE, name).launch(num_tasks, SAMPLES_PER_TASK, 0, argument)
    return True


class PerSampleKernel:
    """A kernel, and the layout of its struct.

    `signature` has a letter for each field: q for int64_t, d for double, v for the five fields of `describe_view`, or a
    key of `POINTER_DTYPES` for a pointer to a contiguous tensor, which may be None. Spaces are ignored.
    """

    def __init__(self, name: str, signature: str) -> None:
        codes = signature.replace(" ", "").replace("v", "q" * len(NULL_VIEW))
        self.name = f"fastloss_{name}"
        self.pack_fields = struct.Struct("".join("d" if code == "d" else "q" for code in codes)).pack
        self.pointers = [(index, POINTER_DTYPES[code]) for index, code in enumerate(codes) if code in POINTER_DTYPES]
        KERNELS.append(self)

    def launch(self, device: torch.device, num_tasks: int, element_count: int, fields: list[Any]) -> bool:
        """Returns False if a CPU kernel finds an invalid input. A GPU kernel asserts instead.

        `element_count` estimates the number of elements that the tasks process together.
        """
        is_cpu, values = device.type == "cpu", fields.copy()  # `fields` keeps temporary tensors alive
        for index, dtype in self.pointers:
            if (tensor := values[index]) is None:
                values[index] = 0
            elif tensor.dtype is dtype and tensor.is_cpu is is_cpu and tensor.is_contiguous():
                values[index] = tensor.data_ptr()
            else:
                raise TypeError(
                    f"{self.name} needs a contiguous {dtype} tensor on {device} as its field {index}, "
                    f"got a {tensor.dtype} tensor on {tensor.device} with strides {tensor.stride()}"
                )
        return (launch_on_cpu if is_cpu else launch_on_gpu)(
            device, self.name, self.pack_fields(*values), num_tasks, element_count
        )


@functools.cache
def are_kernels_available(device: torch.device) -> bool:
    """Builds the kernels for `device`. Warns once if that fails."""

    def load_kernels() -> None:
        if device.type == "cpu":
            load_softmax_library()
        for kernel in KERNELS if device.type == "cuda" else ():
            cuda.get_kernel(device, CUDA_SOURCE, kernel.name)

    return try_load_kernels("the heads' per-sample work", device, load_kernels)
