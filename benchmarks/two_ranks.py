"""Trains a sharded head on two ranks on the same device, and compares it with an unsharded float64 head."""

import copy
import datetime
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import fastloss
from fastloss.self_check import Results

NUM_CLASSES, EMBEDDING_SIZE, STEP_COUNT = 1001, 64, 3
BATCH_SIZES = [3, 5]  # of each rank
TIMEOUT = datetime.timedelta(seconds=100)
# The ranks connect over the loopback interface and no other transport.
LOOPBACK_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}

type Batch = tuple[Tensor, Tensor]


def build_head(device: torch.device, group: Any = None) -> fastloss.RepFaceLoss:
    options: dict[str, Any] = {"num_samples": sum(BATCH_SIZES), "correction_start": 1, "protect_classes": False}
    backend = "triton" if device.type == "cuda" else "auto"
    return fastloss.RepFaceLoss(
        NUM_CLASSES, EMBEDDING_SIZE, scale=16.0, process_group=group, backend=backend, device=device, **options
    )


def train_head(
    head: fastloss.RepFaceLoss, optimizer: torch.optim.Optimizer, batches: list[Batch], rows: slice
) -> Results:
    """Takes a clipped step on `rows` of each batch."""
    results = {}
    for step, (all_embeddings, all_labels) in enumerate(batches, 1):
        embeddings = all_embeddings[rows].to(head.weight, copy=True).requires_grad_()
        loss = head(embeddings, all_labels[rows], indices=torch.arange(len(all_labels))[rows])
        loss.backward()
        assert embeddings.grad is not None
        results[f"loss {step}"] = loss.detach()
        results[f"embedding gradient {step}"] = embeddings.grad / head.shard.world_size  # as DDP's averaging does
        results[f"gradient norm {step}"] = torch.nn.utils.clip_grad_norm_([head.weight], 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return results


def run_rank(rank: int, backend: str, device: torch.device, directory: Path, batches: list[Batch]) -> None:
    # NCCL rejects two ranks on one GPU unless they appear to be on different hosts.
    os.environ.update(LOOPBACK_ENVIRONMENT, NCCL_HOSTID=f"fastloss-rank-{rank}")
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    dist.init_process_group(backend, (directory / "store").as_uri(), TIMEOUT, world_size=len(BATCH_SIZES), rank=rank)
    head = build_head(device, dist.group.WORLD)
    optimizer = fastloss.optim.SGD(head, 0.01, 0.9)
    fastloss.checkpoint.load(directory / "initial", head)
    results = train_head(head, optimizer, batches, slice(sum(BATCH_SIZES[:rank]), sum(BATCH_SIZES[: rank + 1])))
    results["predicted cosines"] = head.predict(batches[0][0].split(BATCH_SIZES)[rank].to(device), 3)[0]
    torch.save(results, directory / f"rank-{rank}.pt")
    fastloss.checkpoint.save(directory / "final", head, optimizer)
    dist.destroy_process_group()


def train_sharded_and_unsharded(backend: str, device: torch.device) -> tuple[Results, Results]:
    """The results of the two ranks over `backend`, and those of the unsharded reference."""
    head, batches = build_head(device), []
    initial_weight = head.weight.detach().cpu().clone()
    for _ in range(STEP_COUNT):
        classes = torch.randint(NUM_CLASSES, (sum(BATCH_SIZES),))
        embeddings = 100 * initial_weight[classes] + torch.randn(len(classes), EMBEDDING_SIZE)
        batches.append((embeddings, torch.where(torch.arange(len(classes)) % 4 == 3, classes.roll(1), classes)))
    reference = copy.deepcopy(head).double()
    reference.backend = "reference"
    optimizers = {module: torch.optim.SGD([module.weight], 0.01, 0.9) for module in (head, reference)}
    expected = train_head(reference, optimizers[reference], batches, slice(None))
    expected["predicted cosines"] = reference.predict(batches[0][0].to(reference.weight), 3)[0]

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        fastloss.checkpoint.save(directory / "initial", head)
        spawn(run_rank, (backend, device, directory, batches), nprocs=len(BATCH_SIZES))
        fastloss.checkpoint.load(directory / "final", head, optimizers[head])
        by_rank = [torch.load(directory / f"rank-{rank}.pt") for rank in range(len(BATCH_SIZES))]
    actual = {}
    for key, value in expected.items():  # a scalar is the same on each rank, and rows are split
        actual[key] = (torch.cat if value.ndim else torch.stack)([results[key] for results in by_rank])
        expected[key] = value.expand_as(actual[key])
    for results, module in ((actual, head), (expected, reference)):
        results["weight change"] = module.weight.detach() - initial_weight.to(device)
        results["momentum"] = optimizers[module].state[module.weight]["momentum_buffer"]
        results["bank_doubts"] = module.bank_doubts
    return actual, expected
