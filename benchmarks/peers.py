"""The baselines: other implementations of a large head, each a function (embeddings, weight, labels) -> loss."""

import importlib.util
import math
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.cli.diagnostics.baselines import MARGIN, SCALE, compute_eager_loss, compute_fusible_loss

SAMPLE_RATE = 0.1
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Peer(NamedTuple):
    loss: Loss
    is_arcface: bool  # False for plain cross-entropy, which has no margin or normalization and so does less work


class PartialFC:
    """Class sampling as in insightface: gather rows of the weight and momentum, update them, and scatter them back."""

    def __init__(
        self, weight: Tensor, momentum: Tensor, build_optimizer: Callable[[Tensor], torch.optim.Optimizer], loss: Loss
    ) -> None:
        self.weight, self.momentum, self.loss = weight.detach(), momentum, loss
        self.sampled_weight = torch.nn.Parameter(self.weight[: math.ceil(SAMPLE_RATE * len(weight))].clone())
        self.optimizer, self.sampled_classes = build_optimizer(self.sampled_weight), torch.empty(0)

    def __call__(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        priority = torch.rand(len(self.weight), device=labels.device).index_fill_(0, labels, 2)
        sample_count = max(len(self.sampled_weight), len(labels))
        self.sampled_classes = priority.topk(sample_count, sorted=False).indices.sort().values
        self.sampled_weight.data = self.weight.index_select(0, self.sampled_classes)
        return self.loss(embeddings, self.sampled_weight, torch.searchsorted(self.sampled_classes, labels))

    def step(self) -> None:
        state = self.optimizer.state[self.sampled_weight]
        state["momentum_buffer"] = self.momentum.index_select(0, self.sampled_classes)
        self.optimizer.step()
        self.weight.index_copy_(0, self.sampled_classes, self.sampled_weight.detach())
        self.momentum.index_copy_(0, self.sampled_classes, state.pop("momentum_buffer"))

    def zero_grad(self) -> None:
        self.sampled_weight.grad = None


def _build_metric_learning_loss(num_classes: int) -> Loss:
    from pytorch_metric_learning.losses import ArcFaceLoss

    module = ArcFaceLoss(num_classes=2, embedding_size=1, margin=MARGIN, scale=SCALE)
    module.num_classes = num_classes
    return lambda x, weight, labels: torch.func.functional_call(module, {"weight": weight}, (x, labels))


def find_peers(num_classes: int, device: torch.device, dtype: torch.dtype) -> dict[str, Peer]:
    """The peers that are installed and run on this device. `dtype` is that of the matmuls."""
    peers = {
        "eager": Peer(compute_eager_loss, is_arcface=True),
        "torch.compile": Peer(torch.compile(compute_fusible_loss, dynamic=False), is_arcface=True),
    }
    if importlib.util.find_spec("pytorch_metric_learning") and not version("pytorch-metric-learning").startswith("2."):
        peers["pytorch-metric-learning"] = Peer(_build_metric_learning_loss(num_classes), is_arcface=True)
    if linear_cross_entropy := getattr(F, "linear_cross_entropy", None):
        options = vars(torch.nn)["LinearCrossEntropyOptions"]()
        peers["F.linear_cross_entropy"] = Peer(
            lambda x, w, y: linear_cross_entropy(x.to(dtype), w.to(dtype), y, options=options), is_arcface=False
        )
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        peers["Liger"] = Peer(lambda x, w, y: liger(w.to(dtype), x.to(dtype), y), is_arcface=False)
    if device.type == "cuda" and dtype != torch.float32 and importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy as cut_loss

        peers["Cut Cross-Entropy"] = Peer(lambda x, w, y: cut_loss(x.to(dtype), w.to(dtype), y), is_arcface=False)
    return peers
