"""Tests each assumption about PyTorch's private API, so that a failure identifies what a new release changed."""

import datetime
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss import torch_internals as internals
from tests.ranks import run_ranks


def test_private_names_only_in_torch_internals():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|from torch\S* import .*\b_\w|\._version\b")
    files = [path for path in Path(fastloss.__file__).parent.rglob("*.py") if path.name != "torch_internals.py"]
    assert [path.name for path in files if private.search(path.read_text())] == []


def test_compile_decorators_and_guard_scalar():
    traced, graphs = [], []
    record_trace = internals.assume_constant_result(lambda: traced.append(True))

    def function(x, rate):
        record_trace()
        return x.new_ones(int(internals.guard_scalar(rate) * 10))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    assert len(compiled(torch.ones(2), 0.5)) == 5
    assert traced
    traced.clear()
    assert len(compiled(torch.ones(2), 0.5)) == 5
    assert not traced
    uncompiled = internals.disable_compile(lambda x: x.sin())
    torch.compile(lambda x: uncompiled(x), backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert not graphs


def test_assert_async_does_not_sync():
    internals.assert_async(torch.tensor(False, device="meta"), "not read on the host")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_async(torch.tensor(False), "the message")


@pytest.mark.gpu
def test_get_raw_cuda_stream_returns_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.get_raw_cuda_stream(torch.cuda.current_device()) == stream.cuda_stream


def test_get_group_timeout_matches_new_group():
    timeout = datetime.timedelta(seconds=2**13)  # exact in float32, through which PyTorch 2.16 returns it

    def run_rank():
        timeouts = []
        for level in (dist.DebugLevel.OFF, dist.DebugLevel.DETAIL):
            dist.set_debug_level(level)
            timeouts.append(internals.get_group_timeout(dist.new_group(timeout=timeout)))
        return timeouts

    assert run_ranks(1, run_rank) == [[timeout, timeout]]


def test_get_cuda_matmul_precision_follows_setting():
    for precision in ("tf32", "ieee", torch.backends.cuda.matmul.fp32_precision):
        torch.backends.cuda.matmul.fp32_precision = precision
        assert internals.get_cuda_matmul_precision() == precision


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_multiply_with_onednn_matches_matmul():
    a, b = torch.randn(3, 5), torch.randn(4, 5)
    torch.testing.assert_close(internals.multiply_with_onednn(a, b), a @ b.T)


def test_get_version_is_shared_with_alias():
    weight = torch.nn.Parameter(torch.ones(2))
    alias = weight.detach()
    weight.data = torch.ones(2)
    torch.autograd.graph.increment_version(weight)
    assert internals.get_version(alias) == internals.get_version(weight) == 1


def test_graph_task_id_and_sequence_numbers():
    events, x = [], torch.ones(2, requires_grad=True)
    number, y = internals.get_next_sequence_number(), x * 2

    def hook(*_):
        internals.queue_backward_callback(lambda: events.append(x.grad is not None))
        events.append((internals.get_graph_task_id(), internals.get_current_node_sequence_number()))

    y.grad_fn.register_hook(hook)
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert internals.get_graph_task_id() == -1 < events[0][0] < events[2][0]
    assert [events[0][1], events[1]] == [number, True]


def test_get_saved_tensors_hooks_differs_per_checkpoint():
    hooks, x = [], torch.ones(2, requires_grad=True)

    def run_segment(x):
        active_hooks = internals.get_saved_tensors_hooks(True)
        hooks.append(None if active_hooks is None else active_hooks[0])
        return x.sin()

    sum(checkpoint(run_segment, x, use_reentrant=reentrant) for reentrant in (False, False, True)).sum().backward()
    assert hooks.count(None) == 2
    assert len(set(hooks)) == 5


def test_register_first_hook_runs_first():
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda grad: grad * 10)
    internals.register_first_hook(x, lambda grad: grad + 1)
    (1 * x).backward()
    assert x.grad == 20


def test_wrapper_subclass_dispatches_foreach_ops():
    events = []

    class RecordingTensor(torch.Tensor):
        __torch_function__ = internals.DISABLED_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            events.append(func.overloadpacket)
            return func(*internals.tree_map_only(RecordingTensor, lambda _: torch.ones(3), args), **kwargs or {})

    def make_gradient(like):
        return internals.make_wrapper_subclass(
            RecordingTensor, like.shape, dtype=like.dtype, device=like.device, storage_size=0
        )

    internals.allow_foreach(RecordingTensor)
    weight, scaler = torch.nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    weight.grad, optimizer = make_gradient(weight), torch.optim.SGD([weight], foreach=True)
    assert weight.grad.untyped_storage().nbytes() == 0
    scaler.scale(torch.ones(()))
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(weight, 1.0)
    optimizer.zero_grad(set_to_none=False)
    torch._foreach_div_([weight.grad], 2)
    foreach = [getattr(internals, f"FOREACH_{name}") for name in ("NORM", "MULTIPLY", "ZERO", "DIVIDE")]
    assert events == [internals.UNSCALE, *foreach]
    internals.set_data(gradient := weight.grad, make_gradient(weight.double()))
    assert gradient.dtype == torch.float64


def test_find_ddp_wrapper_and_hide_from_ddp():
    def run_rank():
        model, active = torch.nn.Sequential(torch.nn.BatchNorm1d(2)), []
        model.register_forward_hook(lambda *_: active.append(internals.get_active_ddp()))
        internals.hide_from_ddp(model, ["0.bias"])
        wrapped = DistributedDataParallel(model)
        wrapped(torch.randn(3, 2))
        assert [*active, internals.get_active_ddp()] == [wrapped, None]
        assert [internals.find_ddp_wrapper(parameter) for parameter in model.parameters()] == [wrapped, None]
        assert wrapped.will_sync_module_buffers()
        internals.hide_from_ddp(wrapped, [name for name, _ in model.named_buffers()])
        assert not wrapped.will_sync_module_buffers()

    run_ranks(1, run_rank)


def test_module_buffers_replicas_and_state_dict_hook():
    model, hook_calls = torch.nn.Sequential(torch.nn.BatchNorm1d(2)), []
    internals.get_buffer_dict(model[0])["running_mean"] = (tensor := torch.ones(2))
    assert model[0].running_mean is tensor
    assert not internals.is_data_parallel_replica(model)
    assert internals.is_data_parallel_replica(model._replicate_for_data_parallel())
    setattr(model, internals.DISTRIBUTED_STATE_DICT_HOOK, lambda: hook_calls.append(True) or {})
    get_model_state_dict(model)
    assert hook_calls


def test_runs_step_hooks_false_for_wrapper():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self):
            pass

        def step(self):
            pass

    assert internals.runs_step_hooks(torch.optim.SGD([torch.ones(1)]))
    assert not internals.runs_step_hooks(Wrapper())


def test_is_transform_active_in_each_transform():
    def record_state(x):
        states.append((internals.is_functorch_active(), internals.is_transform_active()))
        with internals.disable_functorch():
            constant = torch.ones(2) + 1
        assert torch.func.debug_unwrap(constant) is constant
        return x.sum()

    states = []
    record_state(x := torch.ones(2))
    torch.func.grad(record_state)(x)
    torch.func.vmap(record_state)(x)
    with torch.autograd.forward_ad.dual_level():
        record_state(x)
    assert states == [(False, False), (True, True), (True, True), (False, True)]
