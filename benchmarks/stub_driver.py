"""Runs Triton's real compiler and launcher for an H100 on CPU tensors, against a stub driver that launches nothing.

    python -m benchmarks.stub_driver

checks that the driver receives the same bytes from a cached `Launcher` as from Triton's dispatch, for a few steps.
"""

import argparse
import collections
import ctypes
import functools
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import fastloss
from fastloss.native import cuda
from fastloss.ops.margin_softmax import backends
from fastloss.ops.margin_softmax.triton import config
from fastloss.ops.margin_softmax.triton.launch import Launcher

STREAM = 0x5EED
LaunchCallback = ctypes.CFUNCTYPE(
    None,
    ctypes.c_uint64,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_uint,
    ctypes.c_uint64,
    ctypes.POINTER(ctypes.c_void_p),
)


@contextmanager
def use_stub_driver() -> Iterator[ctypes.CDLL]:
    """Load and yield the stub libcuda. The process must have no GPU, and must not use Triton's interpreter.

    `cuda.get_kernel` maps the CPU to device 0. The current stream of device i is `STREAM + i`.
    """
    get_kernel, first_gpu = cuda.get_kernel, torch.device("cuda", 0)

    @functools.cache
    def get_stub_kernel(device: torch.device, source: str, name: str) -> cuda.Kernel:
        return get_kernel(first_gpu if device.type == "cpu" else device, source, name)

    with tempfile.TemporaryDirectory() as directory:
        headers, path = Path(triton.__file__).parent / "backends/nvidia/include", Path(directory, "libcuda.so.1")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}", source, "-o", path], check=True
        )
        torch.cuda.is_available()  # PyTorch must look for a driver before it could find this one
        library = ctypes.CDLL(str(path))
        with (
            mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=directory),
            mock.patch.object(config, "get_device_properties", lambda device: config.DeviceProperties(90, 132)),
            mock.patch.object(backends, "_check_triton", lambda device: None),
            mock.patch.object(cuda, "get_kernel", get_stub_kernel),
            mock.patch.object(cuda, "get_compute_capability", lambda index: 90),
            mock.patch.object(cuda, "get_raw_cuda_stream", lambda index: STREAM + index),
        ):
            driver = CudaDriver()
            driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: STREAM
            driver.get_device_capability = lambda device: (9, 0)
            triton.runtime.driver.set_active(driver)
            yield library


def _run_steps() -> None:
    """Launch every kernel. The hyperparameters are NumPy floats, which a scheduler can produce."""
    labels = torch.zeros(32, dtype=torch.int64)
    options: dict[str, Any] = {"backend": "triton", "compute_dtype": torch.bfloat16}
    repface = fastloss.RepFaceLoss(20_000, 192, num_samples=100, sample_rate=0.9, **options)
    sampled = fastloss.MarginSoftmaxLoss(5000, 192, **options)
    numpy_floats: Any = np.array([0.1, 0.9], np.float32)
    lr, momentum = numpy_floats
    for head, optimizer in (
        (repface, fastloss.optim.AdamW(repface, lr, (momentum, momentum), state_dtype=torch.bfloat16)),
        (sampled, fastloss.optim.SGD(sampled, lr, momentum)),
    ):
        head(torch.randn(32, 192, requires_grad=True), labels, indices=labels).backward()
        optimizer.step()


def compare_launches() -> dict[str, int]:
    """Return the number of launches that were compared for each kernel."""
    driver_calls: list[tuple[Any, ...]] = []
    parameter_sizes: dict[int, list[int]] = {}  # in bytes, for each function handle
    counts: dict[str, int] = collections.Counter()
    launch = Launcher.__call__

    def record_launch(function: int, shape: Any, shared_bytes: int, stream: int, parameters: Any) -> None:
        sizes = parameter_sizes.get(function, ())
        values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes)]
        driver_calls.append((stream, function, shape[:4], shared_bytes, values))

    def launch_and_compare(self: Launcher, /, **arguments: Any) -> None:
        compiled = self.dispatch(**arguments)
        declaration = compiled.asm["ptx"].split(".entry")[1].split(")")[0]
        parameter_bits = re.findall(r"\.param \.[a-z](\d+)", declaration)
        parameter_sizes[compiled.function] = [int(bits) // 8 for bits in parameter_bits]
        reversed_arguments = dict(reversed(arguments.items()))  # the order must not matter
        launch(self, **reversed_arguments)
        driver_calls.clear()
        self.dispatch(**arguments)
        with mock.patch.object(self, "dispatch", None):  # this launch must use the cache
            launch(self, **reversed_arguments)
        expected, *actual = driver_calls
        if actual != [expected] or expected[0] != STREAM or not expected[-1]:
            raise SystemExit(f"{compiled.name}: the driver received {actual}, expected {expected}")
        counts[compiled.name] += 1

    with use_stub_driver() as library, mock.patch.object(Launcher, "__call__", launch_and_compare):
        library.set_launch_callback(callback := LaunchCallback(record_launch))
        _run_steps()
        library.set_launch_callback(None)
        del callback
    return counts


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print(json.dumps(compare_launches()))


if __name__ == "__main__":
    main()
