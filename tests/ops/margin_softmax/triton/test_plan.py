"""Cached plans and launchers must give the results of new plans that launch through Triton's dispatch."""

import collections
import ctypes
from types import SimpleNamespace

import pytest
import torch

import fastloss
from fastloss.ops.margin_softmax.args import CURRICULAR_FACE
from fastloss.ops.margin_softmax.triton import config, launch, plan
from fastloss.ops.margin_softmax.triton.launch import Launcher
from tests.heads import make_batch
from tests.ops.margin_softmax.forward_args import make_forward_args

CASES = {
    "fused": {"mining": fastloss.MVSoftmax(), "interclass_threshold": 0.9, "compute_dtype": torch.bfloat16},
    "repface": {"num_samples": 2, "correction_start": 0},
    "sampled_torch_optim": {"sample_rate": 0.5},
    "label_smoothing": {"label_smoothing": 0.1},
}


def dispatch_to_interpreter(launcher, /, **arguments):
    """Run the kernel, and return a stub of a compiled kernel, which takes raw addresses as it would on a GPU."""
    jit_function = launcher.kernel.jit_function
    jit_function[launcher.grid](**launcher.static_arguments, **arguments)
    dtypes = [getattr(arguments.get(name), "dtype", None) for name in launcher.kernel.parameter_indices]

    def to_argument(value, dtype):
        return value if dtype is None else torch.frombuffer((ctypes.c_char * 8).from_address(value), dtype=dtype)

    def run(*values):
        jit_function[values[:3]](*[to_argument(*pair) for pair in zip(values[9:], dtypes, strict=True)])

    return SimpleNamespace(run=run, function=0, packed_metadata=None)


@pytest.fixture
def compiled_kernels(monkeypatch):
    """Replace the cache of each launcher with an entry of this dict, so that no stub outlives the test."""
    caches = collections.defaultdict(dict)
    cache_property = property(caches.__getitem__, lambda self, value: vars(self).update(compiled_kernels=value))
    monkeypatch.setattr(Launcher, "compiled_kernels", cache_property, raising=False)
    if not torch.cuda.is_available():
        monkeypatch.setattr(Launcher, "dispatch", dispatch_to_interpreter)
        monkeypatch.setattr(launch, "get_current_stream", lambda device_index: 0)
    return caches


@pytest.mark.usefixtures("h100")  # with its tiles, a small head uses cuBLAS
@pytest.mark.parametrize("case", CASES)
def test_step_with_warm_caches_matches_cold_caches(device, case, compiled_kernels, monkeypatch):
    results, cached_launches, get_stream = [], [], launch.get_current_stream
    monkeypatch.setattr(launch, "get_current_stream", lambda index: cached_launches.append(index) or get_stream(index))
    for clear_caches in (True, False):
        torch.manual_seed(0)
        head_type = fastloss.RepFaceLoss if case == "repface" else fastloss.MarginSoftmaxLoss
        head = head_type(12, 16, backend="triton", device=device, **CASES[case])
        is_fused = "torch_optim" not in case
        optimizer = fastloss.optim.SGD(head, 0.1, 0.9) if is_fused else torch.optim.SGD(head.parameters(), 0.1)
        for step in range(3):
            if clear_caches:
                plan._plans.clear()
                compiled_kernels.clear()
            cached_launches.clear()
            optimizer.param_groups[0].update(lr=1e-4 * (1 + step), momentum=0.9 - step / 10)
            embeddings, labels = make_batch(head, 2)
            head.scale, head.margin.m = 10 + step, step / 10
            (loss := head(embeddings.requires_grad_(), labels, indices=torch.arange(2))).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((loss, embeddings.grad, head.state_dict(), head.stats.nearest_class))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(cached_launches) >= 6  # the Triton launches of one step


def make_args(batch_size=4, dtype=torch.float32, **fields):
    x, labels = torch.zeros(batch_size, 16), torch.zeros(batch_size, dtype=torch.int64)
    return make_forward_args(x, x.to(dtype), labels, torch.zeros(12, 16), "triton")._replace(**fields)


@pytest.mark.usefixtures("h100")
def test_get_launch_plan_distinguishes_each_key_field(monkeypatch):
    default_plan = plan.get_launch_plan(make_args(), None)
    assert plan.get_launch_plan(make_args(), None) is default_plan
    assert plan.get_launch_plan(make_args(), 0) is not default_plan
    for options in (
        {"batch_size": 5},
        {"dtype": torch.bfloat16},
        {"weight": torch.zeros(13, 16)},
        {"weight": torch.zeros(16, 12).T},
        {"sub_centers": 2},
        {"sampled_classes": torch.arange(6)},
        {"max_workspace": 2**29},
        {"is_workspace_strict": False},
        {"transform": CURRICULAR_FACE},
        {"interclass_threshold": 0.4},
        {"sum_logits": True},
    ):
        assert plan.get_launch_plan(make_args(**options), None) is not default_plan, options
    for name, value in (("get_cuda_matmul_precision", lambda: "tf32"), ("_tuning_revision", -1)):
        with monkeypatch.context() as patch:
            patch.setattr(config, name, value)
            assert plan.get_launch_plan(make_args(), None) is not default_plan, name


@pytest.mark.usefixtures("h100")
def test_get_launch_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setattr(plan, "CACHE_SIZE", 3)
    for batch_size in range(1, 10):
        plan.get_launch_plan(make_args(batch_size), None)
        assert len(plan._plans) <= 3


@pytest.mark.usefixtures("h100")
def test_apply_overrides_reads_saved_keys():
    default = config.select_config(torch.device("meta"), torch.bfloat16, 128, 512, 10**6)
    saved = {
        "library_product": True,
        "scan": [64, 128, 32, 8, 2, 1, 8192],
        "grad_x": [64, 64, 32, 4, 5, 2, 4096],
        "gradient": [64, 32, 16, 4, 3, 2, 4096],
    }
    actual = config.apply_overrides(default, saved)
    assert [actual.use_cublas, list(actual.logits), list(actual.grad_x), list(actual.grad_weight)] == [*saved.values()]
