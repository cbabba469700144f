"""A typical pytorch-metric-learning training loop, with only the loss replaced."""

import pytest
import torch
from pytorch_metric_learning import losses, miners
from torch.utils.data import DataLoader

import fastloss
from tests.integrations import toy_task
from tests.integrations.toy_task import EMBEDDING_SIZE, NUM_CLASSES


def train_trunk(loss, epochs, loss_optimizer=None, miner=None):
    trunk, dataset = toy_task.build_backbone().double(), toy_task.make_dataset(torch.float64)
    optimizers = (
        torch.optim.SGD(trunk.parameters(), lr=0.01, momentum=0.9),
        loss_optimizer or torch.optim.SGD(loss.parameters(), lr=0.01, momentum=0.9),
    )
    for _ in range(epochs):
        for inputs, labels in DataLoader(dataset, 16, shuffle=True):
            embeddings = trunk(inputs)
            loss(embeddings, labels, miner and miner(embeddings, labels)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return trunk


@pytest.mark.parametrize("fused", [False, True], ids=["torch_sgd", "fused_sgd"])
def test_training_matches_arcface_loss(fused):
    reference = losses.ArcFaceLoss(NUM_CLASSES, EMBEDDING_SIZE, scale=16).double()
    margin = fastloss.ArcFace(float(reference.margin))
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE, margin=margin, scale=16).double()
    fastloss.checkpoint.import_metric_learning(reference.state_dict(), head)
    expected = train_trunk(reference, 3)
    actual = train_trunk(head, 3, fastloss.optim.SGD(head, lr=0.01, momentum=0.9) if fused else None)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    trained_weight = head.weight.detach().clone()
    fastloss.checkpoint.import_metric_learning(reference.state_dict(), head)
    torch.testing.assert_close(trained_weight, head.weight)


def test_repface_fits_training_set():
    head = fastloss.RepFaceLoss(NUM_CLASSES, EMBEDDING_SIZE, scale=16).double()
    trunk = train_trunk(head, 12)
    inputs, labels = toy_task.make_dataset(torch.float64).tensors
    assert head.stats.correcting
    assert torch.equal(head.predict(trunk(inputs))[1][:, 0], labels)


def test_forward_with_miner_output_raises():
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE).double()
    with pytest.raises((TypeError, ValueError), match="indices_tuple"):
        train_trunk(head, 1, miner=miners.MultiSimilarityMiner())
