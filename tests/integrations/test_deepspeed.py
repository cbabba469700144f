"""Heads under DeepSpeed ZeRO-3, on the CPU. DeepSpeed is not in the `test` extra."""

import contextlib
import copy
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fastloss
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs deepspeed")

NUM_CLASSES, EMBEDDING_SIZE, BATCH_SIZE, LEARNING_RATE = 11, 8, 4, 1e-4
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH_SIZE,
    "gradient_clipping": 0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 1000,
        "stage3_prefetch_bucket_size": 1000,
    },
}


def check_head(deepspeed, head_type, partitions_in_constructor):
    with deepspeed.zero.Init(config_dict_or_path=CONFIG) if partitions_in_constructor else contextlib.nullcontext():
        head = head_type(NUM_CLASSES, EMBEDDING_SIZE)
    with deepspeed.zero.GatheredParameters([head.weight]):
        state = copy.deepcopy(head.state_dict())
    head.imprint(torch.ones(1, EMBEDDING_SIZE), torch.tensor([-100]))  # before there is an optimizer
    optimizer = torch.optim.SGD(head.parameters(), LEARNING_RATE)
    engine = deepspeed.initialize(model=head, optimizer=optimizer, config=CONFIG)[0]
    expected = head_type(NUM_CLASSES, EMBEDDING_SIZE)
    expected.load_state_dict(state)
    expected.is_standalone = True
    expected_optimizer = torch.optim.SGD(expected.parameters(), LEARNING_RATE)
    global_batch_size = BATCH_SIZE * dist.get_world_size()
    embeddings, labels = torch.randn(global_batch_size, EMBEDDING_SIZE), torch.arange(global_batch_size) % 5
    local_rows = torch.arange(global_batch_size).split(BATCH_SIZE)[dist.get_rank()]

    def step_and_compare():
        engine.backward(engine(embeddings[local_rows], labels[local_rows]))
        engine.step()
        expected_optimizer.zero_grad()
        expected(embeddings, labels).backward()
        expected_optimizer.step()
        torch.testing.assert_close(head.predict(embeddings, 3), expected.predict(embeddings, 3))
        assert head.weight.numel() == 0

    step_and_compare()
    head.imprint(embeddings[local_rows], labels[local_rows])
    expected.imprint(embeddings, labels)
    cosines = F.normalize(embeddings) @ F.normalize(expected.weight.detach()).T
    torch.testing.assert_close(head.classifier()(embeddings), cosines)
    step_and_compare()
    with pytest.raises(TypeError, match="ZeRO-3"):
        head.remap_classes(torch.arange(NUM_CLASSES), NUM_CLASSES)
    engine.destroy()


def test_zero3_matches_single_process():
    def run_rank():
        rank, world_size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world_size)
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # use gloo; that operator takes minutes to build
        deepspeed.init_distributed("gloo")
        check_head(deepspeed, fastloss.MarginSoftmaxLoss, partitions_in_constructor=False)
        check_head(deepspeed, fastloss.RepFaceLoss, partitions_in_constructor=True)

    run_ranks(2, run_rank)
