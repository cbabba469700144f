"""Runs any CUDA source of csrc on CPU tensors, behind the interface of `fastloss.native.cuda.get_kernel`."""

import ctypes
import functools
import sys
from pathlib import Path

import pytest

from fastloss.native import build, cuda, library

EMULATOR_SOURCE = Path(__file__).parent / "emulator" / "cuda_kernel.cpp"
FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fno-extern-tls-init", "-fvisibility=hidden")


class EmulatedKernel:
    def __init__(self, source, name, last_block_only):
        defines = (f'-DFL_SOURCE="{build.SOURCE_DIRECTORY / source}"', f"-DFL_KERNEL={name}")
        # The target's own digest does not follow `#include FL_SOURCE`.
        target = build.Target(f"emulated-{build.compute_digest(source, ())}", str(EMULATOR_SOURCE), FLAGS + defines)
        self.name, self.last_block_only = name, last_block_only
        self.launch_kernel = library.open_library(target).launch_kernel
        self.launch_kernel.restype = ctypes.c_char_p

    def launch(self, num_blocks, block_size, shared_bytes, argument):
        first_block = num_blocks - 1 if self.last_block_only else 0
        if error := self.launch_kernel(first_block, num_blocks, block_size, shared_bytes, argument, len(argument)):
            raise RuntimeError(f"{self.name}: {error.decode()}")


_get_emulated_kernel = functools.cache(EmulatedKernel)


def emulate_kernels(monkeypatch, last_block_only=False):
    """Replaces `cuda.get_kernel`. A launch raises RuntimeError for a failed assert, a divergent barrier or shuffle, an
    argument of the wrong size, or a write past dynamic shared memory, which must be `fastloss::shared`.

    `last_block_only` is for a grid that is too large to emulate.
    """
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    monkeypatch.setattr(
        cuda, "get_kernel", lambda device, source, name: _get_emulated_kernel(source, name, last_block_only)
    )
