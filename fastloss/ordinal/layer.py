"""CORAL's output layer."""

import math

import torch
from torch import Tensor, nn


class CoralLayer(nn.Module):
    """CORAL's output layer, [..., in_features] -> [..., K-1]: one weight vector for all tasks, and one bias per task.

    The biases are initialized in descending order, to the values that make every rank equally likely. They are added
    in their own dtype, so that adjacent tasks do not round to the same logit under autocast.

    Args:
        in_features: the size of the input's last dimension.
        num_classes: K, the number of ranks.
        device: the device of the parameters.
        dtype: the dtype of the parameters.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if in_features < 1 or num_classes < 2:
            raise ValueError(f"expected in_features >= 1 and num_classes >= 2, got {in_features} and {num_classes}")
        self.in_features, self.num_classes = in_features, num_classes
        self.weight = nn.Parameter(torch.empty(1, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(num_classes - 1, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features)
        self.weight.uniform_(-bound, bound)
        exceedance_probabilities = torch.arange(self.num_classes - 1, 0, -1, device=self.bias.device) / self.num_classes
        self.bias.copy_(exceedance_probabilities.logit())

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight) + self.bias

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, num_classes={self.num_classes}"
