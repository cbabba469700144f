"""The heads that the benchmark compares."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastloss

METHODS = ("plain", "repface", "oracle", "fixed", "boundaryface", "subcentres")
TUNED_METHODS = {"tuned": "plain", "tuned-oracle": "oracle"}  # the method that each runs at every point of TUNING_GRID
TUNING_GRID = ((64.0, 0.5), (30.0, 0.2), (16.0, 0.2), (16.0, 0.5))  # scale, margin


class BoundaryFace(fastloss.MarginSoftmaxLoss):
    """Wu and Gong 2022. After `warmup_steps` calls, a sample inside another class's margin is relabeled to that class,
    and a sample outside its own class's margin adds pi times the margin violation to the loss.
    """

    def __init__(self, num_classes: int, embedding_size: int, *, warmup_steps: int, **options: Any) -> None:
        super().__init__(num_classes, embedding_size, **options)
        self.remaining_warmup_steps = warmup_steps

    def _compute_cosines(self, embeddings: Tensor, classes: Tensor) -> Tensor:
        return F.cosine_similarity(embeddings, self.weight[classes])

    def forward(self, embeddings: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.remaining_warmup_steps:
            self.remaining_warmup_steps -= 1
            return super().forward(embeddings, labels)
        top_cosines, top_classes = self.predict(embeddings, 2)
        is_relabeled = self.margin(top_cosines[:, 0]) > self._compute_cosines(embeddings, labels)
        labels = torch.where(is_relabeled, top_classes[:, 0], labels)
        nearest_negatives = torch.where(top_classes[:, 0] == labels, top_classes[:, 1], top_classes[:, 0])
        negative_cosines = self._compute_cosines(embeddings, nearest_negatives)
        violations = negative_cosines - self.margin(self._compute_cosines(embeddings, labels))
        return super().forward(embeddings, labels) + math.pi * violations.relu().mean()


def build_head(
    method: str, num_classes: int, embedding_size: int, num_samples: int, step_count: int, **options: Any
) -> fastloss.MarginSoftmaxLoss:
    """Return the head for `method`: the margin softmax for `plain` and `oracle`, RepFace with its defaults for
    `repface`, and RepFace with `adaptive=False` for `fixed`.
    """
    match method:
        case "repface":
            return fastloss.RepFaceLoss(num_classes, embedding_size, num_samples=num_samples, **options)
        case "fixed":
            return fastloss.RepFaceLoss(num_classes, embedding_size, num_samples=num_samples, adaptive=False, **options)
        case "boundaryface":  # the paper starts label correction after 7 of 30 epochs
            return BoundaryFace(num_classes, embedding_size, warmup_steps=step_count * 7 // 30, **options)
        case _:
            sub_centers = 3 if method == "subcentres" else 1
            return fastloss.MarginSoftmaxLoss(num_classes, embedding_size, sub_centers=sub_centers, **options)
