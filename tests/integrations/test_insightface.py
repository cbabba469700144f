"""A training loop like insightface's: DDP on the backbone only, fp16 with GradScaler, clipping and accumulation."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastloss
from tests.integrations import toy_task
from tests.integrations.toy_task import EMBEDDING_SIZE, NUM_CLASSES, NUM_SAMPLES
from tests.ranks import run_ranks

ACCUMULATION_STEPS, CALL_COUNT, BATCH_SIZE = 2, 24, 16
SGD_OPTIONS = {"lr": 0.02, "momentum": 0.9, "weight_decay": 5e-4}


def train_model(head_type, fused=False, sharded=True, loss_scale=256.0, overflow_at=None):
    """Returns the results that must be equal on all ranks, and this rank's part of the head's weight."""
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    module = toy_task.build_backbone()
    backbone = DistributedDataParallel(module, find_unused_parameters=True) if world_size > 1 else module
    options = {"num_samples": NUM_SAMPLES, "correction_start": 8} if head_type is fastloss.RepFaceLoss else {}
    group = dist.group.WORLD if world_size > 1 and sharded else None
    head = head_type(NUM_CLASSES, EMBEDDING_SIZE, scale=16, compute_dtype=torch.float16, process_group=group, **options)
    toy_task.initialize_centers(head).train()
    if fused:
        optimizers = [torch.optim.SGD(backbone.parameters(), **SGD_OPTIONS), fastloss.optim.SGD(head, **SGD_OPTIONS)]
    else:
        optimizers = [
            torch.optim.SGD([{"params": backbone.parameters()}, {"params": head.parameters()}], **SGD_OPTIONS)
        ]
    scaler = torch.amp.GradScaler("cpu", init_scale=loss_scale)

    all_inputs, labels = toy_task.make_dataset().tensors
    losses = []
    for call in range(1, CALL_COUNT + 1):
        indices = ((call * BATCH_SIZE + torch.arange(BATCH_SIZE)) % NUM_SAMPLES).tensor_split(world_size)[rank]
        inputs = all_inputs[indices]
        if call == overflow_at and rank == world_size - 1:
            inputs[0] = torch.inf
        with torch.autocast("cpu", torch.float16):
            embeddings = backbone(inputs)
        loss = head(embeddings.float(), labels[indices], **({"indices": indices} if options else {}))
        scaler.scale(loss / ACCUMULATION_STEPS).backward()
        if call % ACCUMULATION_STEPS == 0:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(backbone.parameters(), 5)
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
        losses.append(loss.item())
    results = {"losses": torch.tensor(losses), "backbone": module.state_dict(), "scale": scaler.get_scale()}
    return results, head.weight.detach()


def compute_arcface_loss(backbone, weight):
    """Measures progress. RepFace's loss cannot, because its margin and sample weights change during training."""
    inputs, labels = toy_task.make_dataset().tensors
    return fastloss.margin_softmax_loss(backbone(inputs), weight, labels, scale=16)


def assert_ranks_match(results, expected):
    """The ranks agree exactly, and match a single process to within a few fp16 rounding errors."""
    (first, _), (second, _) = results
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    actual = first, torch.cat([weight for _, weight in results])
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2, equal_nan=True)


@pytest.mark.parametrize("fused", [False, True], ids=["torch_sgd", "fused_sgd"])
@pytest.mark.parametrize("head_type", [fastloss.MarginSoftmaxLoss, fastloss.RepFaceLoss])
def test_two_ranks_match_single_process(head_type, fused):
    expected = train_model(head_type)
    backbone = toy_task.build_backbone()
    initial_loss = compute_arcface_loss(backbone, toy_task.make_centers())
    backbone.load_state_dict(expected[0]["backbone"])
    assert compute_arcface_loss(backbone, expected[1]) < initial_loss / 3
    assert_ranks_match(run_ranks(2, train_model, head_type, fused), expected)


@pytest.mark.parametrize("fused", [False, True], ids=["torch_sgd", "fused_sgd"])
def test_overflow_on_one_rank_skips_step_on_all_ranks(fused):
    expected = train_model(fastloss.RepFaceLoss, overflow_at=11)
    assert expected[0]["scale"] == 128
    assert expected[0]["losses"].isfinite().tolist() == [call != 11 for call in range(1, CALL_COUNT + 1)]
    assert_ranks_match(run_ranks(2, lambda: train_model(fastloss.RepFaceLoss, fused, overflow_at=11)), expected)


def test_missing_process_group_raises():
    def run_rank():
        with pytest.raises((RuntimeError, ValueError), match="process_group"):
            train_model(fastloss.MarginSoftmaxLoss, sharded=False)

    run_ranks(2, run_rank)
