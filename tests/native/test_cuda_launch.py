"""The launch path, from the public losses through cuda-bindings to the stub driver."""

import ctypes
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fastloss
from fastloss.native import calls, cuda
from fastloss.native.build import BuildError
from tests.native.loss_cases import compute_loss_and_grad, make_loss_case
from tests.native.stub_launches import install_stub_driver, run_in_subprocess

REDUCE_KERNEL = "fastloss::reduce_partials_kernel<float>"
ARGUMENT_SIZE = 96 + 9 * 40 + 24  # the header, the tensors and the geometry


def check_context_and_stream(stub, launches):
    from cuda.bindings import driver

    from benchmarks.stub_driver import STREAM

    argument = bytes(i % 251 for i in range(ARGUMENT_SIZE))

    def launch_on_device(index, current_context):
        """Returns the thread's context after the load and the launch."""
        driver.cuCtxSetCurrent(driver.CUcontext(current_context))
        cuda.get_kernel(torch.device("cuda", index), "cuda.cu", REDUCE_KERNEL).launch(7, 64, 128, argument)
        return int(driver.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(1) as thread:
        for index, context in [(0, 0), (0, 1), (1, 1), (1, 0), (0, 2)]:  # device i has context i + 1; 0 is none
            assert thread.submit(launch_on_device, index, context).result() == context
            assert launches.pop()[1:] == (index, STREAM + index, (7, 1, 1), 64, 128, argument)
    kernel = cuda.get_kernel(torch.device("cuda", 0), "cuda.cu", REDUCE_KERNEL)
    for stream in (0, 2**47 - 16):  # the default stream, and a side stream
        with mock.patch.object(cuda, "get_raw_cuda_stream", return_value=stream):
            kernel.launch(1, 32, 0, argument)
        assert launches.pop().stream == stream

    ctypes.c_int.in_dll(stub, "is_capturing").value = 1
    cuda.get_kernel(torch.device("cuda", 2), "cuda.cu", REDUCE_KERNEL).launch(1, 32, 0, argument)
    assert launches.pop().device_index == 2
    global_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert driver.cuThreadExchangeStreamCaptureMode(global_mode)[1] == global_mode  # it was restored
    assert not launches


def check_loss_geometry(launches):
    # (loss, rows, columns): (threads per row, blocks, whether the scratch memory is global)
    for (loss_name, *shape), (group_size, num_blocks, has_global_scratch) in {
        ("coral", 10, 3): (1, 1, False),
        ("coral", 1000, 9): (4, 16, False),
        ("coral", 2100, 600): (256, 2048, False),
        ("lcp", 100, 22): (8, 4, False),
        ("lcp", 5, 4000): (256, 5, True),
    }.items():
        logits, loss = make_loss_case(loss_name, *shape, "cpu")
        gradient = compute_loss_and_grad(loss, logits, backend="native")[1]
        forward, *reductions, backward = launches
        launches.clear()
        for launch, gradient_address in ((forward, 0), (backward, gradient.data_ptr())):
            fields = struct.unpack(f"{ARGUMENT_SIZE // 8}q", launch.argument)
            assert ("LcpLoss" in launch.symbol, "Lb1" in launch.symbol) == (loss_name == "lcp", launch is backward)
            assert (launch.grid, launch.block_size) == ((num_blocks, 1, 1), 256)
            assert (fields[:2], fields[22], fields[27]) == (tuple(shape), gradient_address, logits.data_ptr())
            assert (*fields[-3:-1], fields[-1] != 0) == (group_size, num_blocks, has_global_scratch)
            assert (fields[5] > 4 * shape[1]) == (loss_name == "lcp")
            assert launch.shared_bytes == (0 if has_global_scratch else 256 // group_size * 4 * fields[5])
        assert len(reductions) == (num_blocks > 1)
        for launch in reductions:
            assert "reduce_partials_kernel" in launch.symbol
            assert launch[3:] == ((1, 1, 1), 256, 0, forward.argument)


@run_in_subprocess
def test_launches_reach_driver():
    with install_stub_driver() as (stub, launches), mock.patch.object(calls, "CUDA_DEVICE_TYPE", "cpu"):
        check_context_and_stream(stub, launches)
        check_loss_geometry(launches)


@run_in_subprocess
def test_driver_errors_raise_or_fall_back():
    logits, labels = torch.randn(4, 3), torch.arange(4)
    with install_stub_driver() as (stub, launches), mock.patch.object(calls, "CUDA_DEVICE_TYPE", "cpu"):
        ctypes.c_int.in_dll(stub, "launch_status").value = 701
        with pytest.raises(RuntimeError, match=r"OrdinalLoss.*num_blocks=1.*CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
            fastloss.ordinal_loss(logits, labels, backend="native")
        ctypes.c_int.in_dll(stub, "load_status").value = 209
        with pytest.raises(BuildError, match=r"cannot load .*cubin.*CUDA_ERROR_NO_BINARY_FOR_GPU"):
            fastloss.ordinal_loss(logits.double(), labels, backend="native")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            values = [fastloss.ordinal_loss(logits, labels) for _ in range(2)]
        assert values == [fastloss.ordinal_loss(logits, labels, backend="reference")] * 2
        assert ["CUDA_ERROR_NO_BINARY_FOR_GPU" in str(warning.message) for warning in caught] == [True]
        assert not launches
