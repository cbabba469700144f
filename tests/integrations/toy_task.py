"""A small classification task for the trainers: one Gaussian cluster per class."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

NUM_CLASSES, NUM_FEATURES, EMBEDDING_SIZE, NUM_SAMPLES = 7, 10, 8, 96


def make_dataset(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(NUM_SAMPLES) % NUM_CLASSES
    means = torch.randn(NUM_CLASSES, NUM_FEATURES, generator=generator)[labels]
    return TensorDataset((means + 0.3 * torch.randn(NUM_SAMPLES, NUM_FEATURES, generator=generator)).to(dtype), labels)


def build_backbone():
    """Reseeds the global generator, so that every call returns the same weights."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(NUM_FEATURES, 16), nn.Tanh(), nn.Linear(16, EMBEDDING_SIZE))


def make_centers():
    return torch.randn(NUM_CLASSES, EMBEDDING_SIZE, generator=torch.Generator().manual_seed(1))


def initialize_centers(head):
    """Copies this rank's rows of `make_centers()` into `head`, so that the weight is independent of the world size."""
    with torch.no_grad():
        head.weight.copy_(make_centers()[head.shard.start : head.shard.stop])
    return head
