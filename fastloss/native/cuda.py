"""Compiles csrc's CUDA kernels with NVRTC, caches their cubins on disk, and launches them through the driver API.

A kernel takes one struct by value. cuda-bindings is imported on first use, because only Linux installs have it.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fastloss.files import get_cache_directory, write_atomic
from fastloss.native import build
from fastloss.native.build import BuildError
from fastloss.torch_internals import get_raw_cuda_stream

NVRTC_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")


def _unwrap_result(result: tuple[Any, ...]) -> Any:
    """Returns the output of a cuda-bindings call, which returns (status, output), or raises for a nonzero status."""
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


@contextlib.contextmanager
def _raise_as_build_error(message: str) -> Iterator[None]:
    try:
        yield
    except BuildError:
        raise
    except (ImportError, OSError, RuntimeError) as error:  # cuda-bindings raises RuntimeError for a missing library
        raise BuildError(f"{message}: {error}") from error


@functools.cache
def get_nvrtc_version() -> tuple[int, int]:
    with _raise_as_build_error(
        f"cannot load NVRTC (install cuda-bindings with the major version of PyTorch's CUDA, {torch.version.cuda})"
    ):
        from cuda.bindings import nvrtc

        status, major, minor = nvrtc.nvrtcVersion()
        return _unwrap_result((status, (major, minor)))


def get_compute_capability(device_index: int) -> int:
    major, minor = torch.cuda.get_device_capability(device_index)
    return 10 * major + minor


def run_nvrtc(source: str, instantiation: str | None, options: tuple[str, ...]) -> tuple[bytes, bytes, str]:
    """Returns the cubin, the mangled name of `instantiation` (empty for None), and the compiler's log."""
    from cuda.bindings import nvrtc

    path = build.SOURCE_DIRECTORY / source
    program = _unwrap_result(nvrtc.nvrtcCreateProgram(path.read_bytes(), os.fsencode(path), 0, [], []))
    try:
        if instantiation:
            _unwrap_result(nvrtc.nvrtcAddNameExpression(program, instantiation.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log_buffer = bytearray(_unwrap_result(nvrtc.nvrtcGetProgramLogSize(program)))
        _unwrap_result(nvrtc.nvrtcGetProgramLog(program, log_buffer))
        log = log_buffer.rstrip(b"\0").decode(errors="replace")
        if status:
            raise BuildError(f"compiling {instantiation or source} failed with {status.name}:\n{log[:4000]}")
        cubin = bytearray(_unwrap_result(nvrtc.nvrtcGetCUBINSize(program)))
        _unwrap_result(nvrtc.nvrtcGetCUBIN(program, cubin))
        symbol = _unwrap_result(nvrtc.nvrtcGetLoweredName(program, instantiation.encode())) if instantiation else b""
        return bytes(cubin), symbol, log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build_cubin(source: str, instantiation: str | None, architecture: int) -> Path:
    """Returns the path of the cubin with `instantiation` and every extern "C" kernel of `source`. Compiles it once.

    The mangled name of `instantiation` is in the adjacent ".symbol" file.
    """
    options = (*NVRTC_OPTIONS, f"--gpu-architecture=sm_{architecture}")
    digest = build.compute_digest(source, (instantiation, options, get_nvrtc_version()))
    path = get_cache_directory() / f"cuda-sm{architecture}-{digest}.cubin"

    def write_cubin() -> None:
        cubin, symbol, _ = run_nvrtc(source, instantiation, options)
        write_atomic(path.with_suffix(".symbol"), symbol)  # first, because the cubin marks the entry as complete
        write_atomic(path, cubin)

    with _raise_as_build_error(f"cannot compile {instantiation or source}"):
        return build.build_once(path, write_cubin)


def compile_kernel(source: str, name: str, architecture: int) -> Path:
    """Returns the path of the cached cubin that holds a kernel, for a compute capability such as 90. Needs no GPU.

    `source` is relative to csrc. `name` is a template instantiation, which gets its own cubin, or an extern "C" name.
    NVRTC cannot omit an extern "C" kernel, so those of one source share a cubin.
    """
    if not name.isidentifier():
        return build_cubin(source, name, architecture)
    path = build_cubin(source, None, architecture)
    if f".text.{name}\0".encode() not in path.read_bytes():
        raise BuildError(f'{path} has no extern "C" kernel {name} of {source}')
    return path


class Kernel:
    """A kernel loaded into a device's primary context, which is the context that PyTorch uses."""

    def __init__(self, driver: ModuleType, device_index: int, name: str, cubin_path: Path) -> None:
        self.name, self._driver, self._device_index = name, driver, device_index
        symbol = name.encode() if name.isidentifier() else cubin_path.with_suffix(".symbol").read_bytes()
        _unwrap_result(driver.cuInit(0))
        device = _unwrap_result(driver.cuDeviceGet(device_index))
        self._context = _unwrap_result(driver.cuDevicePrimaryCtxRetain(device))
        with contextlib.ExitStack() as stack:
            _unwrap_result(driver.cuCtxPushCurrent(self._context))
            stack.callback(driver.cuCtxPopCurrent)
            # Loading allocates device memory, which a stream capture prohibits except in the relaxed mode.
            relaxed_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            previous_mode = _unwrap_result(driver.cuThreadExchangeStreamCaptureMode(relaxed_mode))
            stack.callback(driver.cuThreadExchangeStreamCaptureMode, previous_mode)
            module = _unwrap_result(driver.cuModuleLoad(os.fsencode(cubin_path)))
            self._function = _unwrap_result(driver.cuModuleGetFunction(module, symbol))

    def launch(self, num_blocks: int, block_size: int, shared_bytes: int, argument: bytes) -> None:
        """Launches on the device's current stream. `argument` holds the kernel's struct parameter."""
        driver, stream = self._driver, get_raw_cuda_stream(self._device_index)
        parameters = ctypes.c_char_p(argument)  # its buffer is an array of one pointer
        # The thread may have no current context, as a new autograd thread does, or that of another device.
        _unwrap_result(driver.cuCtxPushCurrent(self._context))
        try:
            (status,) = driver.cuLaunchKernel(
                self._function, num_blocks, 1, 1, block_size, 1, 1, shared_bytes, stream, parameters, 0
            )
        finally:
            driver.cuCtxPopCurrent()
        if status:
            raise RuntimeError(
                f"launching {self.name} with num_blocks={num_blocks}, block_size={block_size} and "
                f"shared_bytes={shared_bytes} failed with {status.name}"
            )


@functools.cache
def get_kernel(device: torch.device, source: str, name: str) -> Kernel:
    """Compiles and loads a kernel, as named for `compile_kernel`. Raises `BuildError` if either step fails."""
    if device.type != "cuda" or torch.version.hip:
        raise BuildError(f"CUDA kernels run on NVIDIA GPUs, not on {device}")
    if device.index is None:
        raise ValueError(f"device must have an index, as a tensor's device does; got {device}")
    path = compile_kernel(source, name, get_compute_capability(device.index))
    with _raise_as_build_error(f"cannot load {path} (delete it to compile it again)"):
        from cuda.bindings import driver

        return Kernel(driver, device.index, name, path)
