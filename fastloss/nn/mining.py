"""Hard-negative mining. Each class defines H, which turns a negative's cosine c into its logit, scale * H(c).

A negative is hard if c is above g, the label's cosine with its margin.
"""

import math

from torch import Tensor

from fastloss.checks import check_int
from fastloss.nn.margins import BatchStatistics
from fastloss.nn.stateful import Setting, Stateful


class MVSoftmax(Stateful):
    """H = t c + t - 1 where c > g (Wang et al. 2020).

    Args:
        t: how much the hard negatives' logits rise, from 1 (not at all) to 8.
    """

    t = Setting(1, 8)
    _t: Tensor

    def __init__(self, t: float = 1.1) -> None:
        super().__init__()
        self.t = t


class CurricularFace(Stateful):
    """H = c (t + c) where c > g, with t a running average of the labels' cosines (Huang et al. 2020)."""

    t: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_state("t", 0.0)

    def observe_batch(self, batch: BatchStatistics) -> Tensor:
        return batch.update_average(self.t, batch.compute_mean(batch.target_cosines))


class InterTopK(Stateful):
    """H = cos(theta - m) for each sample's k nearest negatives: the inter-top-k penalty (Zhao et al. 2022).

    Args:
        k: the number of negatives of each sample that get the penalty, up to 32.
        m: the angle to subtract from theirs, in radians.
    """

    m = Setting(0, math.pi / 2)
    _m: Tensor

    def __init__(self, k: int = 5, m: float = 0.06) -> None:
        super().__init__()
        self.k, self.m = check_int("k", k, 1, 32), m

    def extra_repr(self) -> str:
        return f"k={self.k}, {super().extra_repr()}"


Mining = MVSoftmax | CurricularFace | InterTopK
