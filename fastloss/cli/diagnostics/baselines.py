"""Dense ArcFace in plain PyTorch, as functions (embeddings, weight, labels) -> loss."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SCALE, MARGIN = 64.0, 0.5


def _apply_arcface_margin(cosine: Tensor) -> Tensor:
    sine = (1 - cosine * cosine).clamp_min(1e-12).sqrt()
    return torch.where(
        cosine > -math.cos(MARGIN),
        cosine * math.cos(MARGIN) - sine * math.sin(MARGIN),
        cosine - MARGIN * math.sin(MARGIN),
    )


def compute_eager_loss(embeddings: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Dense ArcFace as insightface computes it: in place, with the margin applied only to the target cosines."""
    cosines = F.linear(F.normalize(embeddings), F.normalize(weight)).float().clamp(-1, 1)
    targets = torch.arange(len(labels), device=labels.device), labels
    cosines[targets] = _apply_arcface_margin(cosines[targets])
    return F.cross_entropy(cosines.mul_(SCALE), labels)


def compute_fusible_loss(embeddings: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Dense ArcFace with no gather or scatter, so that the compiler can fuse all of its elementwise work."""
    cosines = F.linear(F.normalize(embeddings), F.normalize(weight)).float()
    is_target = labels[:, None] == torch.arange(len(weight), device=labels.device)
    return F.cross_entropy(SCALE * torch.where(is_target, _apply_arcface_margin(cosines), cosines), labels)
