"""Under DDP and FSDP, training either matches a single process or raises on every rank."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fastloss
from tests.integrations.stateful_head import EMBEDDING_SIZE, NUM_CLASSES, build_head, make_data
from tests.ranks import run_ranks


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE).double()
        centers = torch.randn(NUM_CLASSES, EMBEDDING_SIZE)
        self.head = build_head(dtype=torch.float64, **options)
        self.head.weight.data.copy_(centers[self.head.shard.start : self.head.shard.stop])

    def forward(self, inputs, labels, indices):
        return self.head(self.backbone(inputs), labels, indices=indices)


def train_model(model, optimizers=None, norm_type=2.0, use_global_batch=False):
    """Returns the gradient norm of each step."""
    (inputs, labels), norms = make_data(), []
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), 0.1)]
    for batch in torch.arange(96).split(24):
        indices = batch if use_global_batch else batch.chunk(dist.get_world_size())[dist.get_rank()]
        model.zero_grad()
        model(inputs[indices].double(), labels[indices], indices).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm_type))
        for optimizer in optimizers:
            optimizer.step()
    return norms


def train_single_process(norm_type=2.0):
    model = Model()
    model.head.replica_group = dist.new_subgroups(1)[0]
    return model, train_model(model, norm_type=norm_type, use_global_batch=True)


def test_clip_grad_norm_with_sharded_head_and_ddp_backbone():
    def run_rank():
        for fused, norm_type in [(False, 2.0), (True, 2.0), (False, torch.inf), (True, 1.0)]:
            expected, expected_norms = train_single_process(norm_type)
            model = Model(process_group=dist.group.WORLD)
            torch_sgd = torch.optim.SGD((model.backbone if fused else model).parameters(), 0.1)
            optimizers = [torch_sgd, fastloss.optim.SGD(model.head, 0.1)] if fused else [torch_sgd]
            actual_norms = train_model(DistributedDataParallel(fastloss.exclude_from_ddp(model)), optimizers, norm_type)
            local_classes = slice(model.head.shard.start, model.head.shard.stop)
            torch.testing.assert_close(actual_norms, expected_norms)
            torch.testing.assert_close(model.backbone.weight, expected.backbone.weight)
            torch.testing.assert_close(model.head.weight, expected.head.weight[local_classes])

    run_ranks(3, run_rank)


def test_ddp_with_fused_sgd_matches_single_process_without_buffer_sync():
    def run_rank():
        expected, model = train_single_process()[0], Model()
        ddp_model = DistributedDataParallel(model)
        train_model(ddp_model, [torch.optim.SGD(model.backbone.parameters(), 0.1), fastloss.optim.SGD(model.head, 0.1)])
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        assert not ddp_model.will_sync_module_buffers()

    run_ranks(2, run_rank)


def test_fsdp_matches_single_process_and_rejects_misuse():
    def run_rank():
        mesh, expected = init_device_mesh("cpu", (2,)), train_single_process()[0]
        for wrap_head_separately in (False, True):
            model = Model()
            if wrap_head_separately:
                fully_shard(model.head, mesh=mesh)
            train_model(fully_shard(model, mesh=mesh))
            state = get_model_state_dict(model)
            full_state = {
                key: value.full_tensor() if "bias" in key or "weight" in key else value for key, value in state.items()
            }
            torch.testing.assert_close(full_state, expected.state_dict())
            torch.testing.assert_close(
                *(module.head.predict(make_data()[0].double(), 2) for module in (model, expected))
            )
        with torch.device("meta"):
            loaded = Model()
        set_model_state_dict(fully_shard(loaded, mesh=mesh).to_empty(device="cpu"), state)
        torch.testing.assert_close(loaded.head.suspects(-2), expected.head.suspects(-2))
        actual_norms = [norm.full_tensor() for norm in train_model(loaded)]
        torch.testing.assert_close(actual_norms, train_model(expected, use_global_batch=True))

        with pytest.raises(RuntimeError, match="ignored_params"):
            fully_shard(Model(process_group=dist.group.WORLD), mesh=mesh)
        with pytest.raises(TypeError, match="inside FSDP"):
            fastloss.optim.SGD(model.head, 0.1)
        model = Model(process_group=dist.group.WORLD)
        fully_shard(model, mesh=mesh, ignored_params={model.head.weight})
        inputs, labels = make_data()
        model(inputs.double(), labels, torch.arange(100)).backward()
        with pytest.raises(RuntimeError, match=r"fastloss\.checkpoint"):
            get_model_state_dict(model)

    run_ranks(2, run_rank)


def test_mismatched_options_raise_on_all_ranks():
    def run_rank():
        rank, group, batch = dist.get_rank(), dist.group.WORLD, make_data()
        for name, values in {
            "num_classes": [10, 12],
            "num_samples": [100, 101],
            "scale": [20.0, 30.0],
            "margin": [fastloss.ArcFace(0.5), fastloss.ArcFace(0.4)],
            "sample_rate": [1.0, 0.5],
        }.items():
            with pytest.raises(ValueError, match=f"{name} is .* on rank 0, .* on rank 1"):
                build_head(process_group=group, **{name: values[rank]})(*batch)
        with pytest.raises(ValueError, match="scale is"):
            DistributedDataParallel(build_head(scale=20.0 + rank))(*batch)
        head = build_head(process_group=group)
        head(*batch)
        copy.deepcopy(head)(*batch)
        if rank == 1:
            head.weight = nn.Parameter(torch.randn(4, EMBEDDING_SIZE))
        with pytest.raises(ValueError, match=r"\[4, 16\] instead of \[5, 16\] on rank 1"):
            head(*batch)

    run_ranks(2, run_rank)
