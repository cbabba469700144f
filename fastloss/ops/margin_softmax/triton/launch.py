"""Launches compiled kernels without Triton's dispatch, which would take half of the host time of a step.

    launcher = kernel.bind(device, grid, batch_size=batch_size, BLOCK_D=512, num_warps=4)  # cached by these arguments
    launcher(x_ptr=x, mask_ptr=None, lr=0.1)

The first call with each signature goes through Triton's dispatch, which checks the arguments and compiles the kernel.
"""

import functools
import inspect
from typing import Any

import torch
import triton
from torch import Tensor

CACHE_SIZE = 1024  # the maximum number of entries in each cache of plans, launchers or compiled kernels
COMPILE_OPTIONS = {"enable_fp_fusion": True}  # if this is unset, Triton 3.9 warns that its default is changing


def get_current_stream(device_index: int | None) -> int:
    return triton.runtime.driver.active.get_current_stream(device_index)


class Kernel:
    """Decorates a `triton.jit` function. `bind(device, grid, **static_arguments)` returns a cached `Launcher`."""

    def __init__(self, jit_function: Any) -> None:
        self.jit_function = jit_function
        self.parameter_indices = {name: i for i, name in enumerate(inspect.signature(jit_function.fn).parameters)}
        self.bind = functools.lru_cache(CACHE_SIZE, typed=True)(functools.partial(Launcher, self))


class Launcher:
    """A kernel with its grid and static arguments: integers, constexprs, and compile options such as `num_warps`.

    Call it with the remaining arguments by name, while `device` is the current device.
    """

    def __init__(self, kernel: Kernel, device: torch.device, grid: tuple[int, ...], /, **static_arguments: Any) -> None:
        self.kernel = kernel
        self.device_index = device.index
        self.grid = (*grid, 1, 1)[:3]
        self.static_arguments = static_arguments
        self.static_values = [static_arguments.get(name) for name in kernel.parameter_indices]
        self.compiled_kernels: dict[tuple[Any, ...], Any] = {}

    def __call__(self, /, **arguments: Any) -> None:
        values, indices = self.static_values.copy(), self.kernel.parameter_indices
        # All that Triton can specialize on: everything but the values of floats and the high bits of addresses.
        signature: list[Any] = [*arguments]
        for name, value in arguments.items():
            if value is None:
                signature.append(None)
            elif type(value) is float:
                values[indices[name]] = value
                signature.append(float)
            elif isinstance(value, Tensor):
                values[indices[name]] = address = value.data_ptr()
                signature.append(value.dtype)
                signature.append(address % 16)
            else:
                values[indices[name]] = value
                signature.append((type(value), value))
        if (compiled := self.compiled_kernels.get(key := tuple(signature))) is not None:
            stream = get_current_stream(self.device_index)
            # The three Nones are the launch metadata and Triton's two profiling hooks.
            compiled.run(*self.grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *values)
            return
        if len(self.compiled_kernels) >= CACHE_SIZE:
            self.compiled_kernels.clear()
        self.compiled_kernels[key] = self.dispatch(**arguments)

    def dispatch(self, /, **arguments: Any) -> Any:
        """Launch through Triton's dispatch. Return the compiled kernel, or None in the interpreter."""
        return self.kernel.jit_function[self.grid](**self.static_arguments, **arguments, **COMPILE_OPTIONS)
