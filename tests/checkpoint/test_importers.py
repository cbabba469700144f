"""Importing heads from other libraries' file formats."""

import argparse
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastloss
from fastloss import checkpoint
from fastloss.checkpoint import CheckpointError
from tests.ranks import run_ranks

NUM_CLASSES, EMBEDDING_SIZE = 11, 6
WEIGHT, MOMENTUM = torch.randn(2, NUM_CLASSES, EMBEDDING_SIZE, generator=torch.Generator().manual_seed(0))


def build_insightface_optimizer(backbone, weight):
    return torch.optim.SGD([{"params": backbone.parameters()}, {"params": [weight]}], lr=0.1, momentum=0.9)


def save_as_insightface(directory, world_size):
    backbone = nn.Linear(3, EMBEDDING_SIZE)
    for rank, (rows, momentum) in enumerate(
        zip(WEIGHT.tensor_split(world_size), MOMENTUM.tensor_split(world_size), strict=True)
    ):
        weight = nn.Parameter(rows.clone())
        optimizer = build_insightface_optimizer(backbone, weight)
        optimizer.state[weight]["momentum_buffer"] = momentum.clone()
        optimizer.state[backbone.bias]["momentum_buffer"] = torch.ones(EMBEDDING_SIZE)
        contents = {
            "epoch": 3,
            "global_step": 300,
            "state_dict_backbone": backbone.state_dict(),
            "state_dict_softmax_fc": {"weight": weight.detach()},
            "state_optimizer": optimizer.state_dict(),
        }
        torch.save(contents, directory / f"checkpoint_gpu_{rank}.pt")


def assert_import_fails(importer, source, message, head=None):
    head = head or fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)
    before = head.weight.clone()
    with pytest.raises(CheckpointError, match=message):
        importer(source, head)
    assert torch.equal(head.weight, before)


@pytest.mark.parametrize(("save_world_size", "load_world_size"), [(11, 1), (2, 3), (4, 2)])
def test_import_insightface_reshards(tmp_path, save_world_size, load_world_size):
    def run_rank():
        head = fastloss.RepFaceLoss(NUM_CLASSES, EMBEDDING_SIZE, num_samples=20, process_group=dist.group.WORLD)
        backbone = nn.Linear(3, EMBEDDING_SIZE)
        optimizer = build_insightface_optimizer(backbone, head.weight)
        extra = checkpoint.import_insightface(tmp_path, head, optimizer)
        assert (extra["epoch"], set(extra)) == (3, {"epoch", "global_step", "state_dict_backbone"})
        assert torch.equal(optimizer.state[backbone.bias]["momentum_buffer"], torch.ones(EMBEDDING_SIZE))
        return head.weight, optimizer.state[head.weight]["momentum_buffer"]

    save_as_insightface(tmp_path, save_world_size)
    weights, momenta = zip(*run_ranks(load_world_size, run_rank), strict=True)
    assert torch.equal(torch.cat(weights), WEIGHT)
    assert torch.equal(torch.cat(momenta), MOMENTUM)


@pytest.mark.parametrize("name", ["rank:{}_softmax_weight.pt", "softmax_fc_gpu_{}.pt"])
def test_import_insightface_older_file_names(tmp_path, name):
    for rank, rows in enumerate(WEIGHT.tensor_split(2)):
        contents = rows.clone() if name.startswith("rank") else {"weight": rows.clone()}
        torch.save(contents, tmp_path / name.format(rank))
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)
    checkpoint.import_insightface(tmp_path, head)
    assert torch.equal(head.weight, WEIGHT)
    torch.save(contents, tmp_path / name.format(1), _use_new_zipfile_serialization=False)
    assert_import_fails(checkpoint.import_insightface, tmp_path, "PyTorch 1.6")


def test_import_insightface_rejects_incomplete_save(tmp_path):
    assert_import_fails(checkpoint.import_insightface, tmp_path, "no checkpoint_gpu_0.pt.*save_all_states")
    save_as_insightface(tmp_path, 3)
    middle, last = tmp_path / "checkpoint_gpu_1.pt", tmp_path / "checkpoint_gpu_2.pt"
    torch.save(torch.load(last) | {"global_step": 200}, last)
    assert_import_fails(checkpoint.import_insightface, tmp_path, r"different steps, \[300, 300, 200\]")
    last.write_bytes(last.read_bytes()[:-100])
    assert_import_fails(checkpoint.import_insightface, tmp_path, "checkpoint_gpu_2.pt is truncated")
    last.unlink()
    assert_import_fails(checkpoint.import_insightface, tmp_path, "8 centers of size 6, but the head has 11.*all ranks")
    middle.rename(last)
    assert_import_fails(checkpoint.import_insightface, tmp_path, "the file of rank 1 is missing")


@pytest.mark.parametrize("sub_centers", [1, 3])
def test_import_metric_learning_matches_loss(tmp_path, sub_centers):
    from pytorch_metric_learning import losses

    reference_loss = losses.SubCenterArcFaceLoss(
        num_classes=EMBEDDING_SIZE, embedding_size=EMBEDDING_SIZE, sub_centers=sub_centers
    )  # square
    torch.save(reference_loss.state_dict(), tmp_path / "metric_loss_5.pth")
    head = fastloss.MarginSoftmaxLoss(
        EMBEDDING_SIZE, EMBEDDING_SIZE, margin=fastloss.ArcFace(float(reference_loss.margin)), sub_centers=sub_centers
    )
    checkpoint.import_metric_learning(tmp_path / "metric_loss_5.pth", head)
    embeddings, labels = torch.randn(9, EMBEDDING_SIZE), torch.randint(EMBEDDING_SIZE, (9,))
    torch.testing.assert_close(head(embeddings, labels), reference_loss(embeddings, labels))


@pytest.mark.parametrize(
    ("saved", "key"),
    [
        ({"loss.W": WEIGHT.T, "trunk.weight": -WEIGHT}, None),
        ({"loss.W": WEIGHT.T}, "loss.W"),
        ({"loss.weight": WEIGHT}, None),
        ({"loss.weight": WEIGHT, "trunk.weight": -WEIGHT}, "loss.weight"),
    ],
)
def test_import_metric_learning_weight_layouts(saved, key):
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)
    checkpoint.import_metric_learning(saved, head, key=key)
    assert torch.equal(head.weight, WEIGHT)


def test_import_adaface_from_lightning_checkpoint(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint  # here, so that the ranks of other tests need not import it
    from lightning.pytorch.utilities import AttributeDict

    state = {
        "model.fc.weight": torch.ones(NUM_CLASSES, EMBEDDING_SIZE),
        "head.kernel": WEIGHT.T.clone(),
        "head.t": torch.zeros(1),
    }
    state |= {"head.batch_mean": torch.tensor([23.0]), "head.batch_std": torch.tensor([4.0])}
    metadata = {"callbacks": {ModelCheckpoint: {"best": 1}}, "hyper_parameters": AttributeDict(m=0.4)}
    torch.save({"state_dict": state, "arguments": argparse.Namespace(h=0.3), **metadata}, tmp_path / "last.ckpt")
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE, margin=fastloss.AdaFace())
    checkpoint.import_adaface(tmp_path / "last.ckpt", head)
    assert torch.equal(head.weight, WEIGHT)
    assert (head.margin.mean, head.margin.std) == (23, 4)


def test_import_with_default_and_explicit_key():
    head = fastloss.RepFaceLoss(NUM_CLASSES, EMBEDDING_SIZE)
    checkpoint.import_wespeaker({"seg_1.weight": MOMENTUM, "projection.weight": WEIGHT}, head)
    assert torch.equal(head.weight, WEIGHT)
    state = {"first.weight": WEIGHT.T, "head.weight": MOMENTUM.T}
    checkpoint.import_adaface(state, head, key="head.weight")
    assert torch.equal(head.weight, MOMENTUM)


@pytest.mark.parametrize("layout", ["numpy", "module", "tensor", "list"])
def test_import_wespeaker_file_layouts(tmp_path, layout):
    model = nn.ModuleDict({"projection": nn.Linear(EMBEDDING_SIZE, NUM_CLASSES)})
    model.projection.weight.data = WEIGHT
    extras = {"best": np.float64(0.5), "history": np.ones(3), "random": np.random.get_state(), "in": tmp_path}
    contents = {"numpy": model.state_dict() | extras, "module": model, "tensor": WEIGHT, "list": [model.state_dict()]}
    torch.save(contents[layout], tmp_path / "model.pt")
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)
    checkpoint.import_wespeaker(tmp_path / "model.pt", head)
    assert torch.equal(head.weight, WEIGHT)


def test_import_insightface_converts_numpy_scalars(tmp_path):
    torch.save({"weight": WEIGHT, "epoch": np.int64(3), "lr": np.float32(0.25)}, tmp_path / "softmax_fc_gpu_0.pt")
    assert checkpoint.import_insightface(tmp_path, fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE)) == {
        "epoch": 3,
        "lr": 0.25,
    }


def test_import_rejects_invalid_source(tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert_import_fails(checkpoint.import_adaface, tmp_path / "model.safetensors", "safetensors.torch.load_file")
    assert_import_fails(checkpoint.import_adaface, {"kernel": WEIGHT.T * torch.nan}, "NaN or infinite")
    assert_import_fails(checkpoint.import_adaface, tmp_path / "absent.pt", "absent.pt is not a file")
    assert_import_fails(checkpoint.import_adaface, {"loss.W": WEIGHT.T}, r"no matrix named 'kernel'.*\['loss.W'\]")
    assert_import_fails(checkpoint.import_metric_learning, {"a.W": WEIGHT.T, "b.W": WEIGHT.T}, "several matrices")
    assert_import_fails(
        checkpoint.import_metric_learning, {"W": WEIGHT}, "6 centers of size 11, but the head has 11 of"
    )


def test_import_executes_no_code(tmp_path):
    class MaliciousObject:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"kernel": MaliciousObject()}, tmp_path / "head.pt")
    assert_import_fails(checkpoint.import_adaface, tmp_path / "head.pt", "head.pt")
    assert not (tmp_path / "made").exists()
