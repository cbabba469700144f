"""Saving and resuming across world sizes, and the checkpoints that a save or a load must reject."""

import copy
import errno
import json
import os
import pickle
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastloss
from fastloss import checkpoint
from fastloss.checkpoint import CheckpointError, sharded_tensors
from tests.disks import limit_file_size
from tests.ranks import run_ranks

NUM_CLASSES, EMBEDDING_SIZE, NUM_SAMPLES, BATCH_SIZE = 11, 6, 23, 13  # none is divisible by 2 or 3
OPTIMIZERS = {
    "sgd": lambda net, head: [torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.01, momentum=0.9)],
    "adamw": lambda net, head: [torch.optim.AdamW([{"params": head.parameters()}, {"params": net.parameters()}])],
    "fused": lambda net, head: [torch.optim.SGD(net.parameters(), lr=0.01), fastloss.optim.AdamW(head, lr=0.01)],
}


class Trainer:
    def __init__(
        self, optimizer="sgd", seed=0, num_classes=NUM_CLASSES, embedding_size=EMBEDDING_SIZE, sharded=True, **options
    ):
        torch.manual_seed(seed)
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.net = nn.Linear(4, embedding_size, dtype=torch.float64)
        self.model = DistributedDataParallel(self.net) if self.world_size > 1 else self.net
        options = {"num_samples": NUM_SAMPLES, "correction_start": 2, "protect_classes": False, "scale": 8.0} | options
        group = dist.group.WORLD if self.world_size > 1 and sharded else None
        self.head = fastloss.RepFaceLoss(
            num_classes, embedding_size, process_group=group, dtype=torch.float64, **options
        )
        self.optimizers = OPTIMIZERS[optimizer](self.net, self.head)

    def train(self, steps):
        losses = []
        inputs = torch.randn(NUM_SAMPLES, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        for step in steps:
            batch = torch.randperm(NUM_SAMPLES, generator=torch.Generator().manual_seed(step))[:BATCH_SIZE]
            indices = batch.tensor_split(self.world_size)[self.rank]
            loss = self.head(self.model(inputs[indices]), indices % self.head.shard.num_classes, indices=indices)
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def save(self, path):
        checkpoint.save(path, self.head, self.optimizers, extra={"net": self.net.state_dict()})

    def load(self, path):
        self.net.load_state_dict(checkpoint.load(path, self.head, self.optimizers)["net"])
        return self

    def copy_state(self):
        """A copy of this rank's tensors."""
        head = {key: value for key, value in self.head.state_dict().items() if isinstance(value, torch.Tensor)}
        return copy.deepcopy([head, self.net.state_dict(), [o.state_dict()["state"] for o in self.optimizers]])

    def train_and_collect(self, steps):
        losses, suspects = self.train(steps), self.head.suspects()
        columns = suspects.indices, suspects.suggested, suspects.score
        return {"losses": losses, "suspects": columns, "net": self.net.state_dict()}, self.head.weight.detach()


def merge_results(results):
    return results[0][0] | {"weight": torch.cat([weight for _, weight in results])}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("optimizer", "options", "save_step"),
    [("sgd", {}, 4), ("sgd", {}, 1), ("adamw", {"sub_centers": 2}, 4), ("fused", {"margin": fastloss.AdaFace()}, 4)],
)
def test_load_from_two_ranks_resumes_on_any_world_size(tmp_path, optimizer, options, save_step):
    def run_uninterrupted():
        trainer = Trainer(optimizer, **options)
        trainer.train(range(save_step))
        trainer.save(tmp_path)
        return trainer.train_and_collect(range(save_step, 7))

    def run_resumed():
        return (
            Trainer(optimizer, seed=1, **copy.deepcopy(options)).load(tmp_path).train_and_collect(range(save_step, 7))
        )

    expected = merge_results(run_ranks(2, run_uninterrupted))
    assert len(expected["suspects"][0]) > 0
    assert_same(merge_results(run_ranks(2, run_resumed)), expected)
    torch.testing.assert_close(merge_results(run_ranks(3, run_resumed)), expected)
    torch.testing.assert_close(merge_results([run_resumed()]), expected)


def test_load_from_one_rank_in_small_chunks_resumes_on_three(tmp_path, monkeypatch):
    monkeypatch.setattr(sharded_tensors, "CHUNK_BYTES", 3 * EMBEDDING_SIZE * 8)
    trainer = Trainer()
    trainer.train(range(4))
    trainer.save(tmp_path)
    results = run_ranks(3, lambda: Trainer(seed=1).load(tmp_path).train_and_collect(range(4, 6)))
    torch.testing.assert_close(merge_results(results), merge_results([trainer.train_and_collect(range(4, 6))]))


def test_save_writes_each_chunk_once(tmp_path, monkeypatch):
    head = fastloss.MarginSoftmaxLoss(4000, 64)
    monkeypatch.setattr(sharded_tensors, "CHUNK_BYTES", head.weight.nbytes // 10)
    checkpoint.save(tmp_path, head)
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) < 1.1 * head.weight.nbytes


def test_save_rejects_unshardable_optimizer_state(tmp_path):
    def run_rank():
        trainer = Trainer()
        trainer.optimizers = [torch.optim.Adafactor(trainer.head.parameters())]
        trainer.train(range(1))
        with pytest.raises(CheckpointError, match="'col_var' does not have one row per class"):
            trainer.save(tmp_path)

    run_ranks(2, run_rank)


def test_save_unsharded_head_on_two_ranks(tmp_path):
    def run_rank():
        head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)
        checkpoint.save(tmp_path, head)
        other = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)
        checkpoint.load(tmp_path, other)
        return head.weight, other.weight

    for saved, loaded in run_ranks(2, run_rank):
        assert_same(loaded, saved)


@pytest.fixture
def saved_checkpoint(tmp_path):
    trainer = Trainer()
    trainer.train(range(4))
    trainer.save(tmp_path / "checkpoint")
    return tmp_path / "checkpoint", trainer


def assert_load_fails(path, message, trainer=None):
    trainer = trainer or Trainer(seed=1)
    trainer.train(range(1))
    before = trainer.copy_state()
    with pytest.raises(CheckpointError, match=message):
        trainer.load(path)
    assert_same(trainer.copy_state(), before)


def test_save_before_first_step_and_load_without_optimizers(tmp_path):
    trainer, other = Trainer(), Trainer(seed=1)
    assert not checkpoint.exists(tmp_path)
    trainer.save(tmp_path)
    assert checkpoint.exists(tmp_path)
    checkpoint.load(tmp_path, other.head)
    assert_same(other.copy_state()[0], trainer.copy_state()[0])
    assert Trainer(seed=2).load(tmp_path).train(range(3)) == trainer.train(range(3))


def test_load_weight_into_different_head_class(saved_checkpoint):
    path, trainer = saved_checkpoint
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)
    with pytest.raises(CheckpointError, match=r"another kind of head.*load_weight"):
        checkpoint.load(path, head)
    checkpoint.load_weight(path, head)
    assert_same(head.weight, trainer.head.weight.float())


def test_read_extra_without_head(saved_checkpoint):
    path, trainer = saved_checkpoint
    assert_same(checkpoint.read_extra(path), {"net": trainer.net.state_dict()})


@pytest.mark.parametrize("function_name", ["torch.save", "json.dumps", "zlib.crc32", "os.fsync", "os.replace"])
def test_save_interrupted_keeps_previous_save(saved_checkpoint, monkeypatch, function_name):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    path, trainer = saved_checkpoint
    before = trainer.copy_state()
    trainer.train(range(4, 5))
    with monkeypatch.context() as patch:
        patch.setattr(function_name, interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.save(path)
    assert_same(Trainer(seed=1).load(path).copy_state(), before)
    assert len(list(path.glob("save-*"))) == 1

    (path / "save-notes").mkdir()
    (path / f"save-{'0' * 32}").mkdir()  # left by a killed process
    trainer.save(path)
    assert_same(Trainer(seed=1).load(path).copy_state(), trainer.copy_state())
    assert len(list(path.glob("[!.]*"))) == 3  # the manifest, one save, and the user's own directory


def test_save_full_disk_on_one_rank_raises_on_all(saved_checkpoint):
    path, trainer = saved_checkpoint

    def run_rank():
        other = Trainer(seed=1)
        with pytest.raises(CheckpointError, match="too large"), limit_file_size(10 if dist.get_rank() else 1 << 20):
            other.save(path)

    run_ranks(2, run_rank)
    assert_same(Trainer(seed=1).load(path).copy_state(), trainer.copy_state())


def test_save_full_disk_at_each_write_keeps_previous_save(saved_checkpoint, monkeypatch):
    path, trainer = saved_checkpoint
    before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    other, fsync_calls = Trainer(seed=1), []

    def assert_fails(cause):
        with pytest.raises(CheckpointError, match=cause):
            other.save(path)
        assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == before
        assert len(list(path.glob("save-*"))) == 1

    for size in (0, 100, 1000):
        with limit_file_size(size):
            assert_fails("too large")

    def fsync(_):  # a file system with delayed writes reports a full disk here
        fsync_calls.append(None)
        if len(fsync_calls) == failing_call:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    for failing_call in range(1, 7):  # three files, two directories and the manifest  # noqa: B007
        fsync_calls.clear()
        assert_fails("No space left")
    assert_same(Trainer(seed=1).load(path).copy_state(), trainer.copy_state())


def test_save_converts_numpy_scalars(tmp_path):
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    cosine = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 * np.cos(step))
    steps = torch.optim.lr_scheduler.MultiStepLR(optimizer, np.array([3, 5]))
    extra = {"cosine": cosine.state_dict(), "steps": steps.state_dict(), "best": (np.float32(0.5), np.array(True))}
    checkpoint.save(tmp_path, head, optimizer, extra=extra)
    assert isinstance(optimizer.param_groups[0]["lr"], np.float64)  # the optimizer is unchanged
    optimizer.param_groups[0]["lr"] = 0
    assert checkpoint.load(tmp_path, head, optimizer) == extra
    assert optimizer.param_groups[0]["lr"] == 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_save_noncontiguous_half_precision_weight(tmp_path, dtype):
    head, other = (fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE, dtype=dtype) for _ in range(2))
    head.weight.data = head.weight.data.T.contiguous().T
    checkpoint.save(tmp_path, head)
    checkpoint.load(tmp_path, other)
    assert_same(other.weight, head.weight)


def test_save_rejects_unloadable_extra(saved_checkpoint):
    path, trainer = saved_checkpoint
    with pytest.raises(CheckpointError, match=r"would not load with weights_only.*numpy"):
        checkpoint.save(path, trainer.head, extra={"best": np.ones(2)})
    assert_same(Trainer(seed=1).load(path).copy_state(), trainer.copy_state())


@pytest.mark.parametrize("name", ["rows-0.bin", "rows.json", "common.pt"])
def test_load_names_missing_or_corrupt_file(saved_checkpoint, name):
    path, _ = saved_checkpoint
    (file,) = path.glob(f"save-*/{name}")
    contents = file.read_bytes()
    file.write_bytes(contents[:-1])
    assert_load_fails(path, f"{name} is corrupt: it has {len(contents) - 1} of {len(contents)} bytes")
    file.write_bytes(contents[:99] + bytes([contents[99] ^ 1]) + contents[100:])
    assert_load_fails(path, f"{name} is corrupt: its CRC-32 is")
    file.unlink()
    assert_load_fails(path, f"{name} is missing")


def test_load_missing_shard_raises_on_all_ranks(tmp_path):
    run_ranks(2, lambda: Trainer().save(tmp_path))
    next(tmp_path.glob("save-*/rows-1.bin")).unlink()
    assert_load_fails(tmp_path, "rows-1.bin is missing")
    run_ranks(3, assert_load_fails, tmp_path, "rows-1.bin is missing")


def test_save_rejects_different_paths_across_ranks(tmp_path):
    def run_rank():
        with pytest.raises(CheckpointError, match="same path on a shared disk"):
            Trainer().save(tmp_path / str(dist.get_rank()))

    run_ranks(2, run_rank)
    assert not checkpoint.exists(tmp_path / "0")


def test_save_and_load_reject_newer_or_unknown_manifest(saved_checkpoint, tmp_path):
    path, trainer = saved_checkpoint
    assert_load_fails(path / "absent", "absent: it has no manifest.json")
    newer = json.dumps(json.loads((path / "manifest.json").read_text()) | {"version": 3})
    for directory, text, message in [
        (path, newer, "version 3, but this release reads up to version 2"),
        (tmp_path, "[]", "not written by"),
    ]:
        (directory / "manifest.json").write_text(text)
        assert_load_fails(directory, message)
        with pytest.raises(CheckpointError, match=message):
            trainer.save(directory)
        assert (directory / "manifest.json").read_text() == text
    assert len(list(path.glob("save-*/*"))) == 3


@pytest.mark.parametrize(
    "corrupt_data",
    [
        lambda data: data[:40],
        lambda data: bytes(len(data)),
        lambda data: b"",
        lambda data: data.replace(b'"save"', b'"sav"'),
        lambda data: data.replace(b"save-", b"../save-"),
        lambda data: data.replace(b"crc32", b"crc33"),
    ],
)
def test_save_replaces_corrupt_manifest(saved_checkpoint, corrupt_data):
    path, trainer = saved_checkpoint
    (path / "manifest.json").write_bytes(corrupt_data((path / "manifest.json").read_bytes()))
    assert_load_fails(path, "manifest.json is corrupt")
    with pytest.raises(CheckpointError), limit_file_size(10):
        trainer.save(path)
    assert len(list(path.glob("save-*/*"))) == 3  # kept, so that the manifest can be repaired
    trainer.save(path)
    assert_same(Trainer(seed=1).load(path).copy_state(), trainer.copy_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 12}, "it has 11 classes, but the head has 12"),
        ({"embedding_size": 7}, r"'weight' has the shape \[11, 6\], but the head's has \[11, 7\]"),
        ({"sub_centers": 2}, r"the head's has \[22, 6\]"),
        ({"num_samples": 30}, r"has the shape \[23.*the head's has \[30"),
        ({"margin": fastloss.AdaFace()}, "only this head has 'margin"),
        ({"optimizer": "adamw"}, r"holds the optimizers \['SGD'\], but \['AdamW'\] were given"),
    ],
)
def test_load_rejects_mismatched_head(saved_checkpoint, options, message):
    assert_load_fails(saved_checkpoint[0], message, Trainer(**options))


def test_load_rejects_mismatched_optimizer(saved_checkpoint):
    trainer = Trainer()
    trainer.optimizers = [torch.optim.SGD(trainer.head.parameters(), lr=0.1)]
    assert_load_fails(saved_checkpoint[0], r"groups have \[3\] parameters, but this one's have \[1\]", trainer)
    trainer.optimizers = [torch.optim.SGD([*trainer.head.parameters(), *trainer.net.parameters()], lr=0.1)]
    assert_load_fails(saved_checkpoint[0], r"parameter 0 was \[6, 4\], but this one's is weight", trainer)


def test_load_format1_fixture_resumes_training():
    """Release 0.1.0 saved it with `Trainer`, on two ranks after four steps. Never regenerate it."""
    directory = Path(__file__).parent / "format1"
    expected = json.loads((directory / "losses.json").read_text())
    assert Trainer(seed=1, adaptive=False).load(directory).train(range(4, 7)) == pytest.approx(expected, rel=1e-6)


def test_load_format2_fixture_restores_same_state_as_its_release():
    """Release 0.2.0 saved it in the same way, and loaded it into format2-state.pt. Its adaptive rule was different."""
    trainer = Trainer(seed=1).load(Path(__file__).parent / "format2")
    expected = torch.load(Path(__file__).with_name("format2-state.pt"))
    torch.testing.assert_close(trainer.copy_state(), expected, rtol=0, atol=0)
    assert torch.tensor(trainer.train(range(4, 7))).isfinite().all()


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_load_fixture_on_three_ranks(name):
    directory = Path(__file__).parent / name
    shards = run_ranks(3, lambda: Trainer(seed=1).load(directory).head.weight.detach())
    assert_same(torch.cat(shards), Trainer(seed=1).load(directory).head.weight.detach())


@pytest.mark.parametrize("function", [open, torch.save])
def test_load_format1_executes_no_code(tmp_path, function):
    class MaliciousObject:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"), "w") if function is open else (1, str(tmp_path / "ran"))

    path = shutil.copytree(Path(__file__).parent / "format1", tmp_path / "checkpoint")
    manifest, data = json.loads((path / "manifest.json").read_text()), pickle.dumps(MaliciousObject())
    (path / manifest["save"] / ".metadata").write_bytes(data)
    manifest["files"][".metadata"] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    (path / "manifest.json").write_text(json.dumps(manifest))
    assert_load_fails(path, "cannot load")
    assert not (tmp_path / "ran").exists()
