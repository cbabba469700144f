"""`weight.grad` under a fused optimizer: a training loop must update the weight as it does with `torch.optim`."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import fastloss
from tests.heads import compute_relative_error, make_batch


class Model(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.head = fastloss.MarginSoftmaxLoss(30, 16, scale=8.0, backend=backend)
        self.backbone = torch.nn.Linear(8, 16)
        self.batch_count = 0

    def compute_loss(self):
        """Return the loss of the next batch. Every model gets the same sequence of batches."""
        generator = torch.Generator().manual_seed(self.batch_count)
        self.batch_count += 1
        inputs, labels = torch.randn(5, 8, generator=generator), torch.randint(30, (5,), generator=generator)
        return self.head(self.backbone(inputs.to(self.backbone.weight)), labels)

    def compute_checkpointed_loss(self):
        inputs, labels = torch.ones(5, 8).to(self.backbone.weight), torch.arange(5, device=self.head.weight.device)
        return checkpoint(self.head, self.backbone(inputs), labels, use_reentrant=False)


def renormalize_weight(model):
    model.head.weight.data = F.normalize(model.head.weight.data)


def discard_nan_batch(model):
    (model.compute_loss() * torch.nan).backward()
    model.zero_grad()
    model.compute_loss().backward()


def run_backward_with_hook(model):
    handle = model.head.weight.register_hook(lambda grad: grad * (torch.arange(30, device=grad.device) >= 15)[:, None])
    model.compute_loss().backward()
    handle.remove()


def run_interleaved_checkpoints(model):
    model.zero_grad()
    losses = [model.compute_checkpointed_loss(), model.compute_checkpointed_loss()]
    for loss in losses:
        loss.backward(retain_graph=True)
    losses[-1].backward()


def zero_grad_and_load_state(model):
    model.zero_grad(set_to_none=False)
    model.load_state_dict(
        {key: value * 2 if key == "head.weight" else value for key, value in model.state_dict().items()}
    )


def assign_grad_data(model):
    model.head.weight.grad.data = model.head.weight.grad.data.clamp(-0.01, 0.01)


def read_grad(model):
    model.head.weight.grad.tolist()
    repr(model.head.weight.grad)
    model.head.weight.grad.norm(dim=1)


def read_grad_in_inference_mode(model):
    with torch.inference_mode():
        model.head.weight.grad.abs().max()
    clip_grad_norm_(model.parameters(), 0.1)


def cast_to_double_and_back(model):
    dtype = model.head.weight.dtype
    model.double().to(dtype)


# Actions between the backward pass and the step, after which the gradient is still lazy.
LAZY_ACTIONS = {
    "backward": lambda model: model.compute_loss().backward(),
    "backward_two_calls": lambda model: (model.compute_loss() + 2 * model.compute_loss()).backward(),
    "backward_with_inputs": lambda model: model.compute_loss().backward(inputs=list(model.parameters())),
    "backward_backbone_only": lambda model: model.compute_loss().backward(inputs=list(model.backbone.parameters())),
    "discard_nan_batch": discard_nan_batch,
    "zero_in_place": lambda model: model.zero_grad(set_to_none=False),
    "zero_and_load_state": zero_grad_and_load_state,
    "interleave_checkpoints": run_interleaved_checkpoints,
    "clip_l2_norm": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "clip_l1_norm_without_foreach": lambda model: clip_grad_norm_(model.parameters(), 0.1, 1.0, foreach=False),
    "clip_inf_norm": lambda model: clip_grad_norm_(model.head.weight, 0.01, torch.inf),
    "divide": lambda model: setattr(model.head.weight, "grad", model.head.weight.grad / 3),
    "multiply_data": lambda model: model.head.weight.grad.data.mul_(torch.tensor(-0.5)),
    "divide_by_norm": lambda model: model.head.weight.grad.div_(model.head.weight.grad.detach().norm() + 1),
    "foreach_divide": lambda model: torch._foreach_div_([parameter.grad for parameter in model.parameters()], 2),
    "renormalize_weight": renormalize_weight,
    "move_to_same_device": lambda model: model.to(model.head.weight.device),
}
MATERIALIZING_ACTIONS = {
    "backward_with_penalty": lambda model: (model.compute_loss() + model.head.weight.abs().sum()).backward(),
    "backward_penalty_only": lambda model: model.head.weight.sum().backward(),
    "backward_with_hook": run_backward_with_hook,
    "clip_value": lambda model: clip_grad_value_(model.parameters(), 0.05),
    "assign_data": assign_grad_data,
    "zero_row": lambda model: model.head.weight.grad[3].zero_(),
    "read": read_grad,
    "read_in_inference_mode": read_grad_in_inference_mode,
    "cast_to_double_and_back": cast_to_double_and_back,
    "deepcopy": lambda model: setattr(model.head.weight, "grad", copy.deepcopy(model.head.weight.grad)),
    "save": lambda model: torch.save(model.head.weight.grad, io.BytesIO()),
}
ACTIONS = LAZY_ACTIONS | MATERIALIZING_ACTIONS


def compute_weight_change(actions, device, backend, dtype, *, is_fused):
    """Train a new model, running `actions` before each step, and return the change of the head's weight."""
    torch.manual_seed(0)
    model = Model(backend).to(device, dtype)
    renormalize_weight(model)
    head, options = model.head, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    initial_weight = head.weight.detach().clone()
    optimizer = fastloss.optim.SGD(head, **options) if is_fused else torch.optim.SGD(head.parameters(), **options)
    for step in range(1 if backend == "triton" else 3):
        for action in ["backward", *actions]:
            ACTIONS[action](model)
        if is_fused and set(actions) <= LAZY_ACTIONS.keys():
            assert head.weight.grad.state.dense is None
        optimizer.step()
        model.zero_grad(set_to_none=step % 2 == 0)
    return head.weight.detach() - initial_weight


def assert_matches_torch_optim(actions, device, backend, dtype, tolerance):
    actual = compute_weight_change(actions, device, backend, dtype, is_fused=True)
    expected = compute_weight_change(actions, device, backend, dtype, is_fused=False)
    assert compute_relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("action", ACTIONS)
def test_step_matches_torch_optim_after_action(device, action):
    assert_matches_torch_optim([action], device, "auto", torch.float32, 1e-4)


@settings(max_examples=40)
@given(actions=st.lists(st.sampled_from(list(ACTIONS)), min_size=2, max_size=5))
def test_step_matches_torch_optim_after_action_sequence(device, actions):
    assert_matches_torch_optim(actions, device, "chunked", torch.float64, 1e-6)


@pytest.mark.parametrize(
    "actions",
    [["renormalize_weight", "clip_l2_norm"], ["divide", "backward_with_penalty"], ["zero_in_place"]],
    ids="-".join,
)
def test_step_matches_torch_optim_on_triton(device, actions):
    assert_matches_torch_optim(actions, device, "triton", torch.float32, 1e-4)


def test_module_to_discards_stale_gradient(device):
    head = fastloss.MarginSoftmaxLoss(30, 16, device=device)
    optimizer = fastloss.optim.SGD(head, 0.1)
    head(*make_batch(head, 4)).backward()
    optimizer.step()
    expected = head.weight.detach().clone().cpu().double()
    assert torch.equal(head.to("cpu", torch.float64).weight, expected)
    assert head.weight.grad is None


def test_cast_gradient_is_stale_after_step(device):
    head = fastloss.MarginSoftmaxLoss(30, 16, device=device)
    optimizer = fastloss.optim.SGD(head, 0.1)
    head(*make_batch(head, 4)).backward()
    assert head.double().weight.grad.dtype == torch.float64
    clip_grad_norm_(head.parameters(), 0.1)
    optimizer.step()
    with pytest.raises(RuntimeError, match="changed in place"):
        optimizer.step()


def test_compiled_clip_and_step_match_torch_optim(device):
    torch.compiler.reset()
    head = fastloss.MarginSoftmaxLoss(30, 16, scale=8.0, device=device)
    reference, batch = copy.deepcopy(head), make_batch(head, 4)

    def clip_and_step(optimizer):
        clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        optimizer.step()

    for module, optimizer, update_weight in (
        (head, fastloss.optim.SGD(head, 0.01, 0.9), torch.compile(clip_and_step, backend="aot_eager")),
        (reference, torch.optim.SGD(reference.parameters(), 0.01, 0.9), clip_and_step),
    ):
        for _ in range(2):
            module(*batch).backward()
            update_weight(optimizer)
            optimizer.zero_grad()
    assert compute_relative_error(head.weight, reference.weight) < 1e-5


def test_compiled_backward_with_hook_and_penalty_matches_eager(device):
    torch.compiler.reset()
    head = fastloss.MarginSoftmaxLoss(30, 16, label_smoothing=0.1, mining=fastloss.MVSoftmax(), device=device)
    reference, batch = copy.deepcopy(head), make_batch(head, 4)
    for module in (head, reference):
        module.weight.register_hook(lambda grad: grad * 3)
    _optimizer = fastloss.optim.SGD(head, 0.1)
    compiled_head = torch.compile(head, fullgraph=True, backend="aot_eager")
    for module in (compiled_head, reference):
        module(*batch).backward()
    assert head.weight.grad.state.dense is None
    for module in (compiled_head, reference):
        (module(*batch) + module.weight.sum()).backward()
    assert compute_relative_error(head.weight.grad, reference.weight.grad) < 1e-5


def test_head_that_references_its_optimizer_is_garbage_collected():
    head = fastloss.RepFaceLoss(30, 16)
    head.optimizer = fastloss.optim.SGD(head, 0.1)
    head(*make_batch(head, 4)).backward()
    refs = [weakref.ref(value) for value in (head, head.optimizer, head.weight)]
    del head
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("calls_per_segment", [[1, 1, 1], [2, 1], [3]], ids=str)
def test_checkpoint_matches_direct_call_with_repeated_batch(device, use_reentrant, calls_per_segment):
    head = fastloss.MarginSoftmaxLoss(100, 16, sample_rate=0.2, margin=fastloss.ElasticFace(), device=device)
    reference, (embeddings, labels) = copy.deepcopy(head), make_batch(head, 4)
    for module, run_segment in ((reference, lambda function, *args, **_: function(*args)), (head, checkpoint)):

        def compute_segment_loss(x, call_count, module=module):
            return sum(module(x, labels) ** (1 + index / 2) for index in range(call_count))

        for _ in range(2):
            x = embeddings.clone().requires_grad_()
            losses = [
                run_segment(compute_segment_loss, x, count, use_reentrant=use_reentrant) for count in calls_per_segment
            ]
            sum(loss * (index + 1) for index, loss in enumerate(losses)).backward()
    assert compute_relative_error(head.weight.grad, reference.weight.grad) < 1e-6
