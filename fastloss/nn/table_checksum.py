"""A checksum that is saved with a head's tables, as `table_stamp`, and detects that they have been averaged.

Checkpoint averaging and an EMA over `state_dict()` average every tensor, which corrupts the class indices in a memory
bank. The checksum holds small integers and their squares, which even bf16 represents exactly. The average of two
different checksums does not have that form, because a mean of squares exceeds the squared mean.
"""

import torch
from torch import Tensor

KEY = "table_stamp"  # in the state dict
SHAPE = (2, 16)  # 8 hexadecimal digits each of `num_classes` and `calls`, and their squares


def compute_checksum(num_classes: int, calls: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, device=calls.device)
    digits = (torch.stack([torch.full_like(calls, num_classes), calls])[:, None] >> shifts & 15).flatten().float()
    return torch.stack([digits, digits * digits])


def is_valid(checksum: Tensor) -> Tensor:
    """Whether the tables come from one head at one step. A new head's checksum of zeros is valid."""
    digits, squares = checksum.float()
    return ((digits == digits.round()) & (squares == digits * digits)).all()


def has_different_num_classes(checksum: Tensor, num_classes: int) -> bool:
    actual = checksum[0, :8].float().round().cpu()
    expected = compute_checksum(num_classes, torch.tensor(0, device="cpu"))[0, :8]
    return bool(actual.any()) and not torch.equal(actual, expected)
