"""Kernel launches and backend selection on a GPU, tested with stubs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fastloss
from fastloss.ops.margin_softmax.args import RequestedOutputs
from fastloss.ops.margin_softmax.backends import device_guard, select_backend
from fastloss.ops.margin_softmax.triton import forward, launch
from fastloss.ops.margin_softmax.triton.launch import Kernel, Launcher
from tests.ops.margin_softmax.forward_args import make_forward_args, prepare_unsharded_batch


def test_launcher_matches_triton_dispatch_at_driver():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", "benchmarks.stub_driver"], Path(__file__).parents[4]
    result = subprocess.run(
        command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, cwd=root, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout).keys() > {
        "logits_kernel",
        "grad_weight_kernel",
        "optimizer_step_kernel",
    }


def test_launcher_reuses_compiled_kernel_only_for_same_signature(monkeypatch):
    monkeypatch.setattr(launch, "get_current_stream", lambda device_index: 0)
    dispatched = []

    class StubJitFunction:
        fn = staticmethod(lambda x_ptr, count, lr, extra_ptr, BLOCK: None)

        def __getitem__(self, grid):
            return lambda **arguments: dispatched.append(arguments) or mock.Mock()

    kernel, x = Kernel(StubJitFunction()), torch.zeros(8)
    static_arguments, arguments = {"BLOCK": 16, "num_warps": 4}, {"x_ptr": x, "count": 5, "lr": 0.1, "extra_ptr": None}
    same_signature = [{}, {"x_ptr": torch.zeros(8), "lr": 0.2}]
    new_signature = [
        {"x_ptr": x[1:]},
        {"x_ptr": x.half()},
        {"count": 1},
        {"count": True},
        {"lr": None},
        {"extra_ptr": x},
    ]
    for change in same_signature + new_signature:
        kernel.bind(x.device, (3,), **static_arguments)(**arguments | change)
    assert len(dispatched) == 1 + len(new_signature)
    dispatched.clear()
    for change in ({"BLOCK": 32}, {"num_warps": 8}):
        kernel.bind(x.device, (3,), **static_arguments | change)(**arguments)
    kernel.bind(torch.device("cuda", 1), (3,), **static_arguments)(**arguments)
    assert len(dispatched) == 3


def test_device_guard_sets_and_restores_current_device(monkeypatch):
    current = [0]

    def exchange_device(index):
        previous, current[0] = current[0], index
        return previous

    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange_device)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange_device)
    with device_guard(torch.device("cuda", 1)):
        assert current == [1]
    assert current == [0]


def test_select_backend_returns_chunked_on_gpu_without_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    weight = mock.Mock(is_cuda=True, is_cpu=False, device=torch.device("cuda", 99), dtype=torch.float32, shape=(10, 8))
    assert select_backend("auto", weight, torch.float32, torch.float32) == "chunked"
    with pytest.raises(ValueError, match="or more, got Tesla T4"):
        select_backend("triton", weight, torch.float32, torch.float32)


def test_select_backend_warns_and_falls_back_if_triton_cannot_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    broken = mock.Mock(**{"active.get_current_target.side_effect": AssertionError("libcuda.so cannot found!")})
    monkeypatch.setattr("triton.runtime.driver", broken)
    weight = mock.Mock(is_cuda=True, is_cpu=False, device=torch.device("cuda", 98), dtype=torch.float32, shape=(10, 8))
    with pytest.warns(UserWarning, match="libcuda"):
        assert select_backend("auto", weight, torch.float32, torch.float32) == "chunked"


@pytest.mark.usefixtures("h100")
def test_compute_forward_rounds_input_to_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", mock.Mock(fp32_precision="tf32"))
    monkeypatch.setattr(Launcher, "__call__", launch_mock := mock.Mock())
    weight = torch.randn(10, 64)
    batch = prepare_unsharded_batch(torch.randn(9, 64), torch.arange(9), weight, torch.float32)
    args = make_forward_args(batch.x_normalized, batch.x_compute, batch.labels, weight, "triton")
    forward.compute_forward(args, RequestedOutputs())
    x_compute = launch_mock.call_args_list[0].kwargs["x_compute_ptr"]
    assert not (x_compute.view(torch.int32) & (2**13 - 1)).any()
    torch.testing.assert_close(x_compute, batch.x_normalized, rtol=2**-11, atol=0)


def test_head_state_follows_weight_device():
    head = fastloss.RepFaceLoss(10, 4, device="meta")
    head.margin = fastloss.AdaFace()
    assert all(tensor.is_meta for tensor in head.state_dict().values())
    head.weight = torch.nn.Parameter(torch.randn(10, 4))
    assert head(torch.randn(2, 4), torch.arange(2)).isfinite()
    assert all(tensor.is_cpu for tensor in head.state_dict().values())
    with pytest.raises(RuntimeError, match=r"does not support nn\.DataParallel"):
        replica = head._replicate_for_data_parallel()
        replica.weight = head.weight * 1
        replica(torch.randn(2, 4), torch.arange(2))
