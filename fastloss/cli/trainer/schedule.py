"""The learning rate schedule."""

import math

WARMUP_FRACTION = 0.1  # of the total number of steps


def compute_one_cycle_lr(peak_lr: float, progress: float) -> float:
    """Return the learning rate at `progress` in [0, 1]: cosine warmup from `peak_lr` / 25, then cosine decay to 0."""
    if progress < WARMUP_FRACTION:
        return peak_lr * (1 - 0.48 * (1 + math.cos(math.pi * progress / WARMUP_FRACTION)))
    return peak_lr * (1 + math.cos(math.pi * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))) / 2
