"""`RiemannianRMSprop` against its formula in float64."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_

import fastloss
from fastloss.optim import RiemannianRMSprop
from tests.heads import FUSED_BACKENDS, compute_relative_error, copy_head, make_batch
from tests.ranks import run_ranks

BETA2, EPS = 0.9, 1e-4


def build_head(device="cpu", backend="chunked", num_classes=70, **options):
    return fastloss.MarginSoftmaxLoss(num_classes, 20, scale=8.0, backend=backend, device=device, **options)


def compute_expected_step(weight, gradient, mean_square, step, lr=0.1, sampled_fraction=1):
    """Return the new weight and state."""
    decay = BETA2 ** (1 / sampled_fraction)
    correction = (1 - BETA2**step) * (1 - decay) / (1 - BETA2)
    mean_square = decay * mean_square + (1 - decay) * gradient.square().mean(1, keepdim=True)
    norms = weight.norm(dim=1, keepdim=True)
    direction = gradient / ((mean_square / correction).sqrt() + EPS)
    return F.normalize(weight - lr * norms / weight.shape[1] ** 0.5 * direction) * norms, mean_square


def get_mean_square(optimizer):
    return optimizer.state[optimizer.head.weight]["mean_square"]


def take_steps(optimizer, batches):
    for batch in batches:
        optimizer.head(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(
    ("options", "pass_count", "lazy", "is_dense"),
    [
        pytest.param({}, 1, False, False, id="plain"),
        pytest.param({}, 1, False, True, id="dense_gradient"),
        pytest.param({"sample_rate": 0.5, "sub_centers": 2}, 1, False, False, id="sampled_sub_centers"),
        pytest.param({"sample_rate": 0.5}, 1, True, False, id="lazy"),
        pytest.param({"sample_rate": 0.5}, 2, True, False, id="accumulated_lazy"),
    ],
)
def test_step_matches_formula_with_clipping_and_scheduler(backend, device, options, pass_count, lazy, is_dense):
    head = build_head(device, backend, **options)
    reference, optimizer = copy_head(head), RiemannianRMSprop(head, 0.1, BETA2, EPS, lazy)
    scheduler, mean_square = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), 0
    for step in range(1, 4):
        weight = reference.weight.data.copy_(head.weight).clone()
        for embeddings, labels in (make_batch(head, 5) for _ in range(pass_count)):
            head(embeddings, labels).backward()
            reference(embeddings.double(), labels).backward()
        for module in (head, reference):
            assert clip_grad_norm_(module.parameters(), 1.0) > 1
            if is_dense:  # which also gives the gradient a radial part
                module.weight.grad.add_(module.weight.detach())
        optimizer.step()
        gradient, lr, fraction = reference.weight.grad, 0.2 / 2**step, 1 - 0.5**pass_count if lazy else 1
        expected, new_mean_square = compute_expected_step(weight, gradient, mean_square, step, lr, fraction)
        mean_square = (
            torch.where(gradient.any(1, keepdim=True), new_mean_square, mean_square) if lazy else new_mean_square
        )
        assert compute_relative_error(head.weight - weight, expected - weight) < 1e-4
        assert compute_relative_error(get_mean_square(optimizer), mean_square) < 1e-4
        if options:
            is_unsampled = ~gradient.any(1)
            assert is_unsampled.any() and torch.equal(head.weight[is_unsampled].double(), weight[is_unsampled])
        for each in (optimizer, reference):
            each.zero_grad()
        scheduler.step()


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_step_rounds_bfloat16_weight_without_bias_and_keeps_zero_center(backend, device):
    head = build_head(device, backend, 200, dtype=torch.bfloat16, compute_dtype=torch.float32)
    head.weight.data[-1] = 0
    reference, optimizer = copy_head(head), RiemannianRMSprop(head, 1e-3, BETA2, EPS)  # below bf16's spacing
    embeddings, labels = make_batch(head, 16)
    take_steps(optimizer, [(embeddings, labels)])
    reference(embeddings.double(), labels).backward()
    weight = reference.weight.detach()
    expected_change = compute_expected_step(weight, reference.weight.grad, 0, 1, 1e-3)[0] - weight
    assert ((head.weight.detach() - weight) * expected_change).sum() / expected_change.square().sum() == pytest.approx(
        1, abs=0.3
    )
    assert get_mean_square(optimizer).dtype == torch.float32 and get_mean_square(optimizer).shape == (200, 1)
    assert not head.weight[-1].any()


def test_grad_scaler_unscales_and_skips_overflow(device):
    head = build_head(device)
    expected_optimizer, optimizer = (RiemannianRMSprop(each, eps=1.0) for each in (copy.deepcopy(head), head))
    scaler, batch = torch.amp.GradScaler(device.type), make_batch(head, 5)
    for factor in (torch.inf, 1):
        scaler.scale(head(*batch) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    take_steps(expected_optimizer, [batch])
    torch.testing.assert_close(head.weight, expected_optimizer.head.weight, rtol=0, atol=1e-7)


def test_remap_classes_gives_new_class_mean_state(device):
    head = build_head(device, num_classes=3)
    take_steps(optimizer := RiemannianRMSprop(head), [make_batch(head, 5)])
    old = get_mean_square(optimizer).flatten()
    head.remap_classes([2, 0, 1], 4)
    torch.testing.assert_close(get_mean_square(optimizer).flatten(), torch.cat([old[[1, 2, 0]], old.mean()[None]]))
    take_steps(optimizer, [make_batch(head, 5)])


def test_sharded_steps_match_one_process_and_resume_in_it(tmp_path):
    head = build_head(dtype=torch.bfloat16, compute_dtype=torch.float32)
    state, batches = copy.deepcopy(head.state_dict()), [make_batch(head, 8) for _ in range(2)]

    def run_rank():
        shard = build_head(dtype=torch.bfloat16, compute_dtype=torch.float32, process_group=dist.group.WORLD)
        shard.load_state_dict(state | {"weight": state["weight"][shard.shard.start : shard.shard.stop]})
        optimizer = RiemannianRMSprop(shard, eps=EPS)
        take_steps(optimizer, [[values.chunk(2)[dist.get_rank()] for values in batches[0]]])
        fastloss.checkpoint.save(tmp_path, shard, optimizer)

    run_ranks(2, run_rank)
    expected, actual = (RiemannianRMSprop(each, eps=EPS) for each in (head, copy.deepcopy(head)))
    take_steps(expected, batches[:1])
    fastloss.checkpoint.load(tmp_path, actual.head, actual)
    torch.testing.assert_close(get_mean_square(actual), get_mean_square(expected), rtol=1e-3, atol=0)
    for optimizer in (expected, actual):
        take_steps(optimizer, batches[1:])
    assert compute_relative_error(actual.head.weight, head.weight) < 2**-8


@pytest.mark.parametrize("options", [{"lr": -1}, {"beta2": 1}, {"eps": 0}])
def test_constructor_rejects_invalid_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RiemannianRMSprop(build_head(), **options)
