"""pytest-benchmark suite: `pytest benchmarks/test_softmax.py --benchmark-group-by=param:size,param:step`."""

import pytest
import torch

from benchmarks import compare, peers
from benchmarks.workload import Workload, measure_peak_bytes, parse_size

HAS_GPU = torch.cuda.is_available()
CASE_NAMES = [compare.ARCFACE_CASE, compare.REPFACE_CASE, "eager", "torch.compile", "pytorch-metric-learning"]


@pytest.mark.parametrize("case_name", CASE_NAMES)
@pytest.mark.parametrize("step", [False, True], ids=["loss", "step"])
@pytest.mark.parametrize("size", ["85742x128", "1000000x1024" if HAS_GPU else "50000x1024"])
def test_head_speed(benchmark, size, step, case_name):
    workload = Workload(*parse_size(size), "bf16" if HAS_GPU else "fp32", "cuda" if HAS_GPU else "cpu")
    all_peers = peers.find_peers(workload.num_classes, workload.device, workload.dtype)
    selected_peers = {name: peer for name, peer in all_peers.items() if name == case_name}
    for name, peer in selected_peers.items():
        compare.check_peer(workload, name, peer)
    case = compare.build_cases(workload, selected_peers, step, sampled=False)[case_name]
    synchronize = torch.get_device_module(workload.device).synchronize
    benchmark.pedantic(lambda: (case(), synchronize()), rounds=30 if HAS_GPU else 3, warmup_rounds=2)
    benchmark.extra_info["peak MiB"] = measure_peak_bytes(case, workload.device) / 2**20
