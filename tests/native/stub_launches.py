"""Runs the real compile, load and launch path on CPU tensors, against the stub driver of benchmarks/stub_driver.c."""

import contextlib
import ctypes
import functools
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

ROOT_DIRECTORY = Path(__file__).parents[2]


class Launch(NamedTuple):
    symbol: str  # mangled, for a template instantiation; empty for a Triton kernel
    device_index: int
    stream: int
    grid: tuple[int, int, int]
    block_size: int
    shared_bytes: int
    argument: bytes  # as many bytes as the cubin declares; empty for a Triton kernel


class _FunctionHandle(ctypes.Structure):
    _fields_ = [("context", ctypes.c_size_t), ("path", ctypes.c_char_p), ("name", ctypes.c_char_p)]


def read_parameter_size(cubin, symbol):
    """Returns the size in bytes of a kernel's parameters: EIATTR_CBANK_PARAM_SIZE in its .nv.info ELF section."""
    table_offset, entry_size, section_count, names_index = struct.unpack_from("<Q10x3H", cubin, 0x28)
    sections = [struct.unpack_from("<I20x2Q", cubin, table_offset + i * entry_size) for i in range(section_count)]
    for name_offset, offset, size in sections:
        if cubin.startswith(b".nv.info." + symbol + b"\0", sections[names_index][1] + name_offset):
            attribute = re.match(rb"(?s)(?:....)*?\x03\x19(..)", cubin[offset : offset + size])
            return int.from_bytes(attribute[1], "little")
    raise KeyError(symbol)


@contextlib.contextmanager
def install_stub_driver():
    """Yields the stub library, and a list that receives each `Launch`. Use it under `run_in_subprocess`."""
    from benchmarks.stub_driver import LaunchCallback, use_stub_driver

    launches = []

    @LaunchCallback
    def record_launch(function, shape, shared_bytes, stream, parameters):
        handle = _FunctionHandle.from_address(function)
        symbol, argument = "", b""
        if handle.path:
            size = read_parameter_size(Path(os.fsdecode(handle.path)).read_bytes(), handle.name)
            symbol, argument = handle.name.decode(), ctypes.string_at(parameters[0], size)
        launches.append(Launch(symbol, handle.context - 1, stream, tuple(shape[:3]), shape[3], shared_bytes, argument))

    with use_stub_driver() as library:
        library.set_launch_callback(record_launch)
        try:
            yield library, launches
        finally:
            library.set_launch_callback(None)


def run_in_subprocess(test):
    """Decorates a test without parameters to run in a new process, because the stub driver cannot be unloaded."""

    @functools.wraps(test)
    def run_test():
        if sys.platform != "linux" or torch.cuda.is_available():
            pytest.skip("the stub driver needs Linux and no real driver")
        module = ".".join(Path(test.__code__.co_filename).relative_to(ROOT_DIRECTORY).with_suffix("").parts)
        result = subprocess.run(
            [
                sys.executable,
                "-Xfaulthandler",
                "-c",
                f"from {module} import {test.__name__} as test; test.__wrapped__()",
            ],
            env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
            cwd=ROOT_DIRECTORY,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr[-4000:]

    return run_test
