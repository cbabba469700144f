"""The fused optimizers against those of `torch.optim`."""

import copy
import gc
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import fastloss
from tests.heads import FUSED_BACKENDS, compute_relative_error, make_batch

ALGORITHMS = {
    "sgd": ("SGD", {"lr": 1e-4}),
    "momentum": ("SGD", {"lr": 1e-4, "momentum": 0.9, "weight_decay": 5.0}),
    "nesterov": ("SGD", {"lr": 1e-4, "momentum": 0.9, "nesterov": True}),
    "adamw": ("AdamW", {"lr": 1e-3, "weight_decay": 0.5, "eps": 1e-4}),
}
MAX_GRAD_NORM = 20.0


class Run(NamedTuple):
    head: fastloss.MarginSoftmaxLoss
    optimizer: torch.optim.Optimizer

    def get_momentum_buffer(self):
        return self.optimizer.state[self.head.weight]["momentum_buffer"]


def make_runs(
    device,
    backend="chunked",
    algorithm="momentum",
    num_classes=70,
    head_type=fastloss.MarginSoftmaxLoss,
    lazy=False,
    **options,
):
    """Return a head with a fused optimizer, and a copy of the head with the equivalent `torch.optim` optimizer."""
    head = head_type(num_classes, 24, scale=16.0, backend=backend, device=device, **options)
    reference_head, (class_name, settings) = copy.deepcopy(head), ALGORITHMS[algorithm]
    return (
        Run(head, getattr(fastloss.optim, class_name)(head, lazy=lazy, **settings)),
        Run(reference_head, getattr(torch.optim, class_name)(reference_head.parameters(), **settings)),
    )


def train_and_compare(
    runs,
    step_count,
    pass_count=1,
    run_step=lambda head, optimizer: optimizer.step(),
    scale_loss=lambda head, loss: loss,
):
    """Train both runs on the same batches, with `pass_count` backward passes per step, and compare the updates."""
    fused, reference = runs
    initial_weight = fused.head.weight.detach().clone()
    for _ in range(step_count):
        batches = [make_batch(reference.head, 5 + index) for index in range(pass_count)]
        for head, optimizer in runs:
            optimizer.zero_grad()
            for batch in batches:
                scale_loss(head, head(*batch)).backward()
            run_step(head, optimizer)
    assert not step_count or fused.head.weight.grad.state.dense is None
    assert compute_relative_error(fused.head.weight - initial_weight, reference.head.weight - initial_weight) < 2e-5


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_step_matches_torch_optim_with_scheduler(backend, device, algorithm):
    runs, lr = make_runs(device, backend, algorithm), ALGORITHMS[algorithm][1]["lr"]
    schedulers = {
        optimizer: torch.optim.lr_scheduler.OneCycleLR(
            optimizer, lr, total_steps=51, div_factor=2, cycle_momentum=algorithm != "sgd"
        )
        for _, optimizer in runs
    }

    def run_step(head, optimizer):
        optimizer.step()
        schedulers[optimizer].step()

    train_and_compare(runs, 3 if backend == "triton" and device.type == "cpu" else 50, run_step=run_step)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(
    ("pass_count", "options"),
    [
        pytest.param(2, {"algorithm": "adamw"}, id="accumulated_adamw"),
        pytest.param(1, {"sample_rate": 0.3, "sub_centers": 2}, id="sampled_sub_centers"),
        pytest.param(2, {"sample_rate": 0.3}, id="accumulated_sampled"),
        pytest.param(2, {"label_smoothing": 0.1}, id="accumulated_smoothing"),
        pytest.param(1, {"label_smoothing": 0.1, "mining": fastloss.MVSoftmax()}, id="smoothing_mining"),
        pytest.param(
            1, {"head_type": fastloss.RepFaceLoss, "correction_start": 1, "protect_classes": False}, id="repface"
        ),
    ],
)
def test_step_matches_torch_optim_with_clipping(backend, device, pass_count, options):
    norms = []

    def clip_and_step(head, optimizer):
        norms.append(clip_grad_norm_(head.parameters(), MAX_GRAD_NORM))
        optimizer.step()

    train_and_compare(make_runs(device, backend, **copy.deepcopy(options)), 2, pass_count, clip_and_step)
    torch.testing.assert_close(norms[::2], norms[1::2])
    assert min(norms) > MAX_GRAD_NORM


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_step_rounds_bfloat16_weight_once(backend, device):
    fused, reference = runs = make_runs(device, backend, sample_rate=0.5, dtype=torch.bfloat16)
    reference.head.float().compute_dtype = torch.bfloat16
    embeddings, labels = make_batch(fused.head, 5)
    for head, optimizer in runs:
        head(embeddings.bfloat16(), labels).backward()
        optimizer.step()
    torch.testing.assert_close(fused.head.weight, reference.head.weight.bfloat16(), rtol=2**-7, atol=0)
    torch.testing.assert_close(fused.get_momentum_buffer().bfloat16(), reference.get_momentum_buffer().bfloat16())


def test_step_matches_torch_optim_with_accumulation_over_many_chunks(device):
    train_and_compare(make_runs(device, num_classes=9000, max_workspace=2**18), step_count=2, pass_count=2)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("pass_count", [1, 2])
def test_lazy_step_skips_unsampled_rows(backend, device, pass_count):
    fused, reference = runs = make_runs(device, backend, lazy=True, sample_rate=0.2)
    momentum = torch.zeros_like(fused.head.weight)
    for _ in range(2):
        reference.head.weight.data.copy_(fused.head.weight)
        batches = [make_batch(fused.head, 4) for _ in range(pass_count)]
        for head, optimizer in runs:
            optimizer.zero_grad()
            for batch in batches:
                head(*batch).backward()
        fused.optimizer.step()
        weight, gradient = reference.head.weight.detach(), reference.head.weight.grad
        is_sampled = gradient.any(1, keepdim=True)
        momentum = torch.where(is_sampled, 0.9 * momentum + gradient + 5 * weight, momentum)
        torch.testing.assert_close(fused.get_momentum_buffer(), momentum)
        torch.testing.assert_close(fused.head.weight, weight - 1e-4 * momentum * is_sampled, rtol=0, atol=1e-8)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(("algorithm", "clip", "sample_rate"), [("momentum", False, 0.5), ("adamw", True, 1)])
def test_grad_scaler_skips_steps_that_overflow(backend, device, algorithm, clip, sample_rate):
    runs = make_runs(device, backend, algorithm, num_classes=30, sample_rate=sample_rate)
    scalers = {head: torch.amp.GradScaler(device.type, growth_interval=2) for head, _ in runs}
    overflows = iter([True, True, False, False, True, True, False, False])  # for each step, then for each run

    def scale_loss(head, loss):
        return scalers[head].scale(loss * (torch.inf if next(overflows) else 1))

    def run_step(head, optimizer):
        if clip:
            scalers[head].unscale_(optimizer)
            clip_grad_norm_(head.parameters(), MAX_GRAD_NORM)
        scalers[head].step(optimizer)
        scalers[head].update()

    train_and_compare(runs, 4, run_step=run_step, scale_loss=scale_loss)
    assert [scaler.get_scale() for scaler in scalers.values()] == [16384.0] * 2


def test_clip_grad_norm_does_not_scale_later_backward_pass(device):
    batch = torch.randn(5, 24, device=device), torch.arange(5, device=device)

    def run_step(head, optimizer):
        clip_grad_norm_(head.parameters(), MAX_GRAD_NORM)
        head(*batch).backward()
        optimizer.step()

    train_and_compare(make_runs(device, label_smoothing=0.1), 2, run_step=run_step)


def test_clip_grad_norm_with_backbone_matches_torch_optim(device):
    results = []
    initial_backbone, inputs = torch.nn.Linear(6, 24, device=device), torch.randn(5, 6, device=device)
    for run in make_runs(device):
        backbone = copy.deepcopy(initial_backbone)
        run.head(backbone(inputs), torch.arange(5, device=device)).backward()
        total_norm = clip_grad_norm_([*backbone.parameters(), *run.head.parameters()], 1.0)
        run.optimizer.step()
        results.append((total_norm, backbone.weight.grad, run.get_momentum_buffer()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("algorithm", ["momentum", "adamw"])
def test_state_dict_is_interchangeable_with_torch_optim(device, algorithm):
    fused, reference = runs = make_runs(device, algorithm=algorithm)
    train_and_compare(runs, 2)
    fused_state, reference_state = (copy.deepcopy(optimizer.state_dict()) for _, optimizer in runs)
    assert fused_state["param_groups"] == reference_state["param_groups"]
    assert fused.head.state_dict().keys() == reference.head.state_dict().keys()
    resumed_runs = make_runs(device, algorithm=algorithm)
    for (head, optimizer), state in zip(resumed_runs, (reference_state, fused_state), strict=True):
        head.load_state_dict(fused.head.state_dict())
        optimizer.load_state_dict(state)
    train_and_compare((fused, resumed_runs[1]), 0)
    train_and_compare(resumed_runs, 2)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("receiver", ["optimizer", "head"])
def test_zero_grad_discards_earlier_backward_pass(device, receiver, set_to_none):
    fused, reference = runs = make_runs(device)
    (discarded_embeddings, discarded_labels), batch = make_batch(fused.head, 4), make_batch(fused.head, 4)
    for head, optimizer in runs:
        (head(discarded_embeddings, discarded_labels) * torch.nan).backward()
        (head if receiver == "head" else optimizer).zero_grad(set_to_none)
        # `autograd.grad` must not accumulate into `weight.grad`.
        torch.autograd.grad(head(discarded_embeddings.requires_grad_(), discarded_labels), discarded_embeddings)
        head(*batch).backward()
        optimizer.step()
    torch.testing.assert_close(fused.head.weight, reference.head.weight, rtol=0, atol=1e-8)


def test_grad_is_dense_after_optimizer_deletion(device):
    head = make_runs(device)[0].head
    gc.collect()
    head(*make_batch(head, 4)).backward()
    assert type(head.weight.grad) is torch.Tensor
    assert head.weight.grad.any()


def test_step_matches_torch_optim_with_nested_backward_pass(device):
    fused, reference = runs = make_runs(device)
    first_batch, (embeddings, labels), last_batch = (make_batch(fused.head, 4) for _ in range(3))
    for head, optimizer in runs:
        loss = head(*first_batch) + checkpoint(head, embeddings.requires_grad_(), labels, use_reentrant=True)
        (loss + head(*last_batch)).backward()
        optimizer.step()
    torch.testing.assert_close(fused.head.weight, reference.head.weight, rtol=0, atol=1e-8)


# Each case is a function that runs after one backward pass, and the message of the error that it must raise.
INVALID_USES = {
    "step_twice": (lambda head, optimizer: (optimizer.step(), optimizer.step()), "zero_grad"),
    "backward_without_zero_grad": (
        lambda head, optimizer: (optimizer.step(), head(*make_batch(head, 2)).backward()),
        "zero_grad",
    ),
    "read_grad_after_step": (lambda head, optimizer: (optimizer.step(), head.weight.grad.norm()), "before step"),
    "modify_weight": (lambda head, optimizer: (head.reset_parameters(), optimizer.step()), "changed in place"),
    "second_optimizer": (
        lambda head, optimizer: (torch.optim.SGD(head.parameters(), 1).step(), optimizer.step()),
        "no other optimizer",
    ),
    "float16_state": (lambda head, optimizer: fastloss.optim.SGD(head, 1, state_dtype=torch.float16), "state_dtype"),
    "add_param_group": (lambda head, optimizer: optimizer.add_param_group({"params": [torch.ones(1)]}), "weight alone"),
    "dampening": (
        lambda head, optimizer: (optimizer.param_groups[0].update(dampening=0.1), optimizer.step()),
        "dampening",
    ),
    "parameters_instead_of_head": (lambda head, optimizer: fastloss.optim.SGD(head.parameters(), 1), "head must be"),
    "negative_lr": (lambda head, optimizer: fastloss.optim.AdamW(head, -1), "lr must be"),
}


@pytest.mark.parametrize(("use_optimizer", "message"), INVALID_USES.values(), ids=INVALID_USES)
def test_optimizer_raises_on_invalid_use(device, use_optimizer, message):
    head, optimizer = make_runs(device)[0]
    head(*make_batch(head, 4)).backward()
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        use_optimizer(head, optimizer)
