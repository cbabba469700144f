"""Stochastic rounding of 16-bit weights and optimizer state."""

import copy

import pytest
import torch

import fastloss
from fastloss.ops.margin_softmax.update import round_stochastically
from tests.heads import FUSED_BACKENDS, HALF_DTYPES, make_batch


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_round_stochastically_is_unbiased_and_keeps_representable_values(dtype):
    keys, values = torch.arange(2**16, dtype=torch.int32), torch.tensor([-3.0, -1.0, 0.0, 2e-7, 0.01, 1.0]).to(dtype)
    next_values = torch.nextafter(values, values + 1)
    for lower, upper in zip(values.float(), next_values.float(), strict=True):
        assert (round_stochastically(lower.expand(2**16).contiguous(), dtype, keys) == lower).all()
        if upper - lower > 1e-30:
            rounded = round_stochastically((0.75 * lower + 0.25 * upper).expand(2**16).contiguous(), dtype, keys)
            assert set(rounded.float().unique().tolist()) == {lower.item(), upper.item()}
            assert (rounded == upper).float().mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_adamw_with_half_weight_tracks_float32_and_resumes_exactly(device, dtype):
    reference = fastloss.MarginSoftmaxLoss(200, 16, device=device)
    head, resumed_head = copy.deepcopy(reference).to(dtype), copy.deepcopy(reference).to(dtype)
    initial_weight, resume_step = reference.weight.detach().clone(), 98
    optimizers = {
        module: fastloss.optim.AdamW(module, 1e-5, weight_decay=50.0) for module in (reference, head, resumed_head)
    }
    for step in range(100):
        if step == resume_step:
            resumed_head.load_state_dict(head.state_dict())
            optimizers[resumed_head].load_state_dict(copy.deepcopy(optimizers[head].state_dict()))
        embeddings, labels = torch.randn(16, 16, device=device), torch.randint(200, (16,), device=device)
        for module in (reference, head) if step < resume_step else (reference, head, resumed_head):
            module(embeddings, labels).backward()
            optimizers[module].step()
            module.zero_grad()
    assert torch.equal(resumed_head.weight, head.weight)
    actual, expected = (head.weight - initial_weight).flatten(), (reference.weight - initial_weight).flatten()
    assert (actual @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_stochastic_rounding_is_identical_across_backends(backend, device, dtype):
    results = []
    for name in ("chunked", backend):
        torch.manual_seed(0)
        head = fastloss.MarginSoftmaxLoss(40, 24, backend=name, device=device, dtype=dtype)
        optimizer = fastloss.optim.SGD(head, 2**-12, momentum=0.5, weight_decay=1.0, state_dtype=torch.bfloat16)
        (head(*make_batch(head, 2)) * 0).backward()  # with a zero gradient, the update is exact until it is rounded
        initial_weight = head.weight.detach().clone()
        optimizer.step()
        results.append((head.weight, optimizer.state[head.weight]["momentum_buffer"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(head.weight, initial_weight)


def test_adamw_decays_bfloat16_exp_avg_sq():
    head = fastloss.MarginSoftmaxLoss(100, 16)
    optimizer = fastloss.optim.AdamW(head, 0.0, state_dtype=torch.bfloat16)
    head(*make_batch(head, 2)).backward()
    optimizer.step()
    exp_avg_sq = optimizer.state[head.weight]["exp_avg_sq"].fill_(1)
    for _ in range(200):
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    assert exp_avg_sq.dtype == torch.bfloat16
    assert exp_avg_sq.float().mean().item() == pytest.approx(0.999**200, abs=0.005)
