"""The custom ops, and the heads under `torch.compile` and in CUDA graphs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss.nn.replay import forbid_replay
from fastloss.ops.margin_softmax import custom_ops
from fastloss.ops.margin_softmax.args import ForwardResult, GradientRecord, RequestedOutputs
from fastloss.ops.margin_softmax.lazy_gradient import LazyGradient, enable_deferred_gradient
from fastloss.ops.margin_softmax.sampling import sample_classes_op
from tests.heads import (
    FUSED_BACKENDS,
    assert_close,
    assert_same_state,
    compute_relative_error,
    compute_results,
    copy_state,
    make_batch,
)
from tests.ops.margin_softmax.forward_args import make_forward_args

HEAD_FACTORIES = {
    "arcface": lambda **options: fastloss.MarginSoftmaxLoss(90, 24, **options),
    "sampled": lambda **options: fastloss.MarginSoftmaxLoss(
        90,
        24,
        sample_rate=0.1,
        label_smoothing=0.1,
        margin=fastloss.AdaFace(),
        mining=fastloss.CurricularFace(),
        **options,
    ),
    "repface": lambda **options: fastloss.RepFaceLoss(90, 24, num_samples=20, protect_classes=False, **options),
}
CORRECTING_TOP1_RATE = 0.215  # high enough for RepFace to begin correcting


@pytest.fixture(autouse=True)
def _forbid_recompilation():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


@pytest.mark.parametrize(
    ("head_name", "backend", "compiler"),
    [("arcface", "triton", "aot_eager"), ("sampled", "auto", "aot_eager"), ("repface", "auto", "inductor")],
)
def test_compile_reuses_graph_across_batch_size_scale_margin_and_stage(device, head_name, backend, compiler):
    head = HEAD_FACTORIES[head_name](backend=backend, device=device)
    eager_head = copy.deepcopy(head)
    head.compile(fullgraph=True, dynamic=True, backend=compiler)
    for step, batch_size in enumerate([6, 11, 5]):
        embeddings, labels = make_batch(head, batch_size)
        indices = torch.randint(20, (batch_size,), device=device)
        for module in (head, eager_head):
            module.scale, module.margin.m = 30.0 + step, 0.3 + step / 10
            if head_name == "repface" and step == 1:
                module.share.fill_(CORRECTING_TOP1_RATE)
        actual = compute_results(head, embeddings, labels, indices=indices)
        assert_close(actual, compute_results(eager_head, embeddings, labels, indices=indices))
        torch.testing.assert_close(head.stats.nearest_class, eager_head.stats.nearest_class)
    assert head_name != "repface" or head.stats.correcting
    assert_same_state(copy_state(head), copy_state(eager_head), 1e-5)


def test_compiled_stateful_head_raises_on_checkpoint_replay(device):
    head = fastloss.MarginSoftmaxLoss(90, 24, sample_rate=0.2, device=device)
    head.compile(fullgraph=True, backend="aot_eager")
    embeddings, labels = make_batch(head, 6)
    with pytest.raises(RuntimeError, match="checkpoint the backbone alone"):
        checkpoint(head, embeddings.requires_grad_(), labels, use_reentrant=False).backward()
    assert head.calls == 1


def test_compiled_functional_matches_module_under_autocast(device):
    head = HEAD_FACTORIES["arcface"](device=device)
    embeddings, labels = make_batch(head, 6)
    compiled_loss = torch.compile(fastloss.margin_softmax_loss, fullgraph=True, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = compiled_loss(embeddings, head.weight, labels), head(embeddings, labels)
    assert_close(*([loss, *torch.autograd.grad(loss, head.weight)] for loss in (actual, expected)), 1e-3)


def test_compiled_head_with_fused_optimizer_matches_torch_optim(device):
    head = HEAD_FACTORIES["arcface"](device=device)
    eager_head, initial_weight = copy.deepcopy(head), head.weight.detach().clone()
    runs = [
        (torch.compile(head, fullgraph=True), fastloss.optim.SGD(head, 1e-4)),
        (eager_head, torch.optim.SGD(eager_head.parameters(), 1e-4)),
    ]
    for _ in range(2):
        batches = [make_batch(eager_head, 6), make_batch(eager_head, 6)]
        for module, optimizer in runs:
            optimizer.zero_grad()
            for embeddings, labels in batches:
                module(embeddings.requires_grad_(), labels).backward()
            optimizer.step()
    assert isinstance(head.weight.grad, LazyGradient) and head.weight.grad.state.dense is None
    assert compute_relative_error(head.weight - initial_weight, eager_head.weight - initial_weight) < 1e-4


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_custom_ops_pass_opcheck(backend, device):
    x, labels = F.normalize(torch.randn(3, 16, device=device)), torch.arange(3, device=device)
    weight = torch.randn(12, 16, device=device)
    args = make_forward_args(x, x.clone(), labels, weight, backend, scale=8.0, max_workspace=2**26)

    torch.library.opcheck(custom_ops.forward_op, (*args, *RequestedOutputs(grad_x=True, center_sum=True)))
    # The padding of `exp_cache` is uninitialized, which rules out the checks that compare two runs.
    for op in (custom_ops.forward_op, custom_ops.deferred_forward_op):
        requested = RequestedOutputs(grad_x=True, exp_cache=True)
        torch.library.opcheck(op, (*args, *requested), test_utils=("test_schema", "test_faketensor"))
    torch.library.opcheck(custom_ops.top_classes_op, tuple(args), {"k": 2})
    for mask in (None, labels == labels[0]):
        torch.library.opcheck(custom_ops.nearest_negatives_op, (*args, mask))

    result = ForwardResult(*custom_ops.forward_op(*args, *RequestedOutputs(exp_cache=True)))
    center_indices, stat_grads = torch.stack([labels, result.nearest_center]), torch.randn(4, 3, device=device)
    record = GradientRecord(args, result.lse, result.exp_cache, result.checksums, center_indices, stat_grads)
    record_fields = (*args, *record[1:])
    torch.library.opcheck(custom_ops.weight_gradient_op, record_fields)
    deferred_grad_id, _ = enable_deferred_gradient(torch.nn.Parameter(weight))
    torch.library.opcheck(custom_ops.defer_gradient_op, (*record_fields, None), {"deferred_grad_id": deferred_grad_id})

    seed, calls = labels[1].clone(), labels[2].clone()
    torch.library.opcheck(forbid_replay, (calls.clone(),))
    torch.library.opcheck(sample_classes_op, (seed, calls, labels, 12, 5))


@pytest.mark.gpu
@pytest.mark.parametrize("head_name", HEAD_FACTORIES)
def test_cuda_graph_replay_uses_current_settings_and_stage(device, head_name):
    head = HEAD_FACTORIES[head_name](device=device)
    eager_head = copy.deepcopy(head)
    optimizers = {
        module: fastloss.optim.SGD(module, torch.tensor(1e-4, device=device), momentum=0.9)
        for module in (head, eager_head)
    }
    embeddings, labels = make_batch(head, 8)
    indices = torch.arange(8, device=device)

    def run_step(module):
        optimizers[module].zero_grad()
        loss = module(embeddings, labels, indices=indices)
        loss.backward()
        optimizers[module].step()
        return loss.detach()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step(head)
    torch.cuda.synchronize()
    run_step(eager_head)
    with torch.cuda.graph(graph):
        captured_loss = run_step(head)
    for step in range(3):
        for static_input, new_input in zip((embeddings, labels), make_batch(head, 8), strict=True):
            static_input.copy_(new_input)
        for module in (head, eager_head):
            module.scale, module.margin.m = 30.0 + step, 0.3 + step / 10
            optimizers[module].param_groups[0]["lr"].mul_(0.5)
            if head_name == "repface" and step == 1:
                module.share.fill_(CORRECTING_TOP1_RATE)
        graph.replay()
        assert torch.equal(captured_loss, run_step(eager_head))
    assert_same_state(copy_state(head), copy_state(eager_head))
