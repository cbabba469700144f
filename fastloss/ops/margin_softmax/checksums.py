"""Per-row checksums, which detect an in-place edit of `weight.data` between the forward pass and a deferred gradient.

The checksum of a row w is its dot product with fixed pseudo-random coefficients. The forward pass stores it, and the
weight gradient recomputes it while it has the row in registers. The row counts as modified if

    |actual - expected| > TOLERANCE (|w| + |expected| + EPSILON)

The tolerance covers the order of summation, and edits of the size of float32 rounding, which cannot affect the step.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from fastloss.ops.margin_softmax.per_sample import EPSILON
from fastloss.torch_internals import assert_async

TOLERANCE = 1e-5
MODIFIED_WEIGHT_MESSAGE = (
    "head.weight.data was changed in place after the forward pass, and fastloss.optim computes the gradient from the "
    "weight. The changed rows were not updated. Change the weight before the forward pass or after step()"
)


@functools.cache
def get_coefficients(embedding_size: int, device: torch.device) -> Tensor:
    """Float32 [D]. No coefficient is near 0, so every column affects the checksum."""
    values = np.random.default_rng(0).uniform(-1, 1, embedding_size)
    return torch.from_numpy((values + np.copysign(0.5, values)).astype(np.float32)).to(device, non_blocking=True)


def compute_checksums(rows: Tensor) -> Tensor:
    """Elementwise, because the precision of a matmul depends on global flags."""
    return torch.linalg.vecdot(rows, get_coefficients(rows.shape[1], rows.device).to(rows.dtype))


def verify_checksums(rows: Tensor, norms: Tensor, expected: Tensor) -> None:
    """Raises on the CPU, and asserts on other devices, if one of `rows` differs from its `expected` checksum."""
    is_modified = (compute_checksums(rows) - expected).abs() > TOLERANCE * (norms + expected.abs() + EPSILON)
    assert_async(~is_modified.any(), MODIFIED_WEIGHT_MESSAGE)
