"""A head's counter-based random numbers: a hash of (seed, call, purpose, index), equal on every device and rank."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

AUXILIARY_CLASSES, ELASTIC_MARGIN, CLASS_SAMPLING = range(3)  # the purposes
# SplitMix64's constants (Steele, Lea and Flood 2014), as signed integers.
INCREMENT, MULTIPLIER_1, MULTIPLIER_2 = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
CALL_STRIDE = 0x2545F4914F6CDD1D
PURPOSE_STRIDE = 2**40


def draw_seed(device: torch.device | str = "cpu") -> Tensor:
    return torch.randint(2**62, (), device=device)


class RngState(NamedTuple):
    seed: Tensor
    calls: Tensor

    def draw_integers(self, purpose: int, count: int) -> Tensor:
        """`count` integers in [0, 2^63)."""
        # `|` and not `+`, which Inductor would fold with INCREMENT into an index that overflows.
        z = torch.arange(count, device=self.seed.device) | purpose * PURPOSE_STRIDE
        z = torch.add(self.seed, self.calls, alpha=CALL_STRIDE).add(z, alpha=INCREMENT)
        z = (z ^ (z >> 30)) * MULTIPLIER_1
        z = (z ^ (z >> 27)) * MULTIPLIER_2
        return (z ^ (z >> 31)) & (2**63 - 1)

    def draw_normal(self, purpose: int, count: int) -> Tensor:
        uniform = (self.draw_integers(purpose, count) >> 40).float().add(0.5) * 2**-23
        return math.sqrt(2) * torch.erfinv(2 * uniform - 1)
