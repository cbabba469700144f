"""Partial FC (An et al. 2022): a step visits the classes that its batch requires, and random others."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastloss.ops.rng import CLASS_SAMPLING, RngState
from fastloss.torch_internals import guard_scalar


def get_sample_size(num_classes: int, sample_rate: float, num_required: int) -> Any:
    """ceil(sample_rate * num_classes), but at least `num_required`, so that the size is known without a host sync."""
    if torch.compiler.is_compiling():  # a symbolic rate would reach the sizes of tensors
        sample_rate = guard_scalar(sample_rate)
    return min(num_classes, max(2, math.ceil(round(sample_rate * num_classes, 6)), num_required))


def draw_optional_mask(rng: RngState, optional_counts: Tensor, sample_size: int) -> Tensor:
    """Draws the optional classes that fill the sample, as a mask over their ordinals, which count from 1.

    `optional_counts` is the cumulative count of the classes that are not required. Those classes form a circle, which
    is rotated at random and cut into equal strata, and one class is drawn from each. So the classes are distinct and
    equally likely, and nothing is sorted.
    """
    num_classes, num_optional = optional_counts.shape[0], optional_counts[-1].clamp_min(1)
    num_strata = optional_counts[-1] + (sample_size - num_classes)
    draws = rng.draw_integers(CLASS_SAMPLING, sample_size + 1)
    strata = torch.arange(sample_size + 1, device=optional_counts.device)
    edges = strata * num_optional // num_strata.clamp_min(1)
    ordinals = (edges[:-1] + draws[1:] % edges.diff() + draws[0] % num_optional) % num_optional + 1
    mask = ordinals.new_zeros(num_classes + 1, dtype=torch.bool)
    return mask.index_fill_(0, ordinals * (strata[:-1] < num_strata), True)


def sample_classes(
    rng: RngState,
    required_classes: Tensor,
    num_classes: int,
    sample_size: int,
    draw_mask: Callable[[RngState, Tensor, int], Tensor] = draw_optional_mask,
) -> Tensor:
    """Returns `sample_size` ascending classes in [0, num_classes), including all `required_classes` in that range."""
    is_optional = required_classes.new_ones(num_classes + 2, dtype=torch.bool)  # the ends absorb other ranks' classes
    is_optional = is_optional.index_fill_(0, required_classes.flatten().clamp(-1, num_classes) + 1, False)[1:-1]
    optional_counts = is_optional.cumsum(0)
    is_sampled = draw_mask(rng, optional_counts, sample_size)[optional_counts] >= is_optional
    return torch.nonzero_static(is_sampled, size=sample_size).flatten()


@torch.library.custom_op("fastloss::sample_classes", mutates_args=())
def sample_classes_op(seed: Tensor, calls: Tensor, required: Tensor, num_classes: int, sample_size: int) -> Tensor:
    return sample_classes(RngState(seed, calls), required, num_classes, sample_size)


@sample_classes_op.register_fake
def _fake_sample_classes(seed: Tensor, calls: Tensor, required: Tensor, num_classes: int, sample_size: int) -> Tensor:
    return required.new_empty(sample_size)
