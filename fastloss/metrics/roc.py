"""Verification metrics from the numbers of accepted pairs. A pair is accepted if its score exceeds the threshold."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NUM_PLOT_RATES = 500


class RocCurve(NamedTuple):
    """Points of the ROC curve from (0, 0) to (1, 1), dense enough for linear, logarithmic and DET axes."""

    far: np.ndarray
    tar: np.ndarray
    thresholds: np.ndarray


@dataclass(frozen=True)
class VerificationResult:
    """The metrics of 1:1 verification. A pair is accepted if its score is greater than the threshold.

    Attributes:
        eer: the equal error rate, where the linearly interpolated ROC curve has FAR = 1 - TAR.
        min_dcf: the minimum of p_target (1 - TAR) + (1 - p_target) FAR, divided by min(p_target, 1 - p_target).
        tar: for each `far`, the largest true accept rate whose false accept rate is at most `far`.
        thresholds: for each `far`, the threshold that gives `tar`.
        roc: the curve, for plotting.
        num_genuine_pairs: the number of pairs with equal labels.
        num_impostor_pairs: the number of other pairs.
    """

    eer: float
    min_dcf: float
    tar: tuple[float, ...]
    thresholds: tuple[float, ...]
    roc: RocCurve = field(repr=False, compare=False)
    num_genuine_pairs: int
    num_impostor_pairs: int


class AcceptCounts:
    """The numbers of accepted pairs at descending thresholds, from accepting none to accepting all."""

    def __init__(self, thresholds: np.ndarray, genuine: np.ndarray, impostor: np.ndarray) -> None:
        self.thresholds, self.genuine, self.impostor = thresholds, genuine, impostor
        self.tar, self.far = genuine / max(genuine[-1], 1), impostor / impostor[-1]

    def find_far_indices(self, rates: list[float]) -> np.ndarray:
        """Returns the index of the lowest threshold whose FAR is at most each rate."""
        return np.searchsorted(self.far, rates, side="right") - 1

    def find_eer_index(self) -> int:
        """Returns the last index with FAR < 1 - TAR."""
        return int(np.searchsorted(self.far + self.tar, 1)) - 1

    def compute_eer(self) -> float:
        segment = slice(index := self.find_eer_index(), index + 2)
        return float(np.interp(1, self.far[segment] + self.tar[segment], self.far[segment]))

    def sample_curve(self) -> RocCurve:
        """Keeps both ends of each segment in which an error rate passes a linear or logarithmic grid point."""
        rates = np.concatenate([np.linspace(0, 1, NUM_PLOT_RATES), np.geomspace(1e-12, 1, NUM_PLOT_RATES)])
        indices = np.concatenate([np.searchsorted(self.far, rates, side="right"), np.searchsorted(self.tar, 1 - rates)])
        indices = np.unique(np.concatenate([indices - 1, indices]).clip(0, len(self.far) - 1))
        return RocCurve(self.far[indices], self.tar[indices], self.thresholds[indices])

    def compute_metrics(self, far: list[float], p_target: float) -> VerificationResult:
        indices = self.find_far_indices(far)
        return VerificationResult(
            eer=self.compute_eer(),
            min_dcf=float(compute_dcf(self.far, self.tar, p_target).min()),
            tar=tuple(self.tar[indices].tolist()),
            thresholds=tuple(self.thresholds[indices].tolist()),
            roc=self.sample_curve(),
            num_genuine_pairs=int(self.genuine[-1]),
            num_impostor_pairs=int(self.impostor[-1]),
        )


def compute_dcf(far: np.ndarray, tar: np.ndarray, p_target: float) -> np.ndarray:
    """Returns the detection cost with unit error costs, relative to that of the best constant decision."""
    return (p_target * (1 - tar) + (1 - p_target) * far) / min(p_target, 1 - p_target)


def count_accepts(genuine_scores: Tensor, impostor_scores: Tensor, tie_tolerance: float = 0) -> AcceptCounts:
    """Counts exactly, with a threshold midway between each two adjacent scores, rounded to the scores' dtype."""
    dtype = genuine_scores.dtype
    sorted_scores = [np.sort(scores.cpu().double().numpy()) for scores in (genuine_scores, impostor_scores)]
    values = np.concatenate(sorted_scores)
    values.sort(kind="stable")  # merges the two runs
    has_gap = values[1:] > values[:-1] + tie_tolerance
    below, above = values[:-1][has_gap], values[1:][has_gap]
    minimums = np.append(values[0], above)  # of each run of tied scores
    genuine, impostor = (np.append(0, len(each) - np.searchsorted(each, minimums)[::-1]) for each in sorted_scores)
    midpoints = torch.from_numpy(below / 2 + above / 2).to(dtype).double().numpy()
    midpoints = np.where(midpoints < above, midpoints, below)
    extremes = torch.tensor([values[0] - tie_tolerance, values[-1] + tie_tolerance], dtype=dtype)
    lowest, highest = extremes.nextafter(torch.tensor([-np.inf, np.inf], dtype=dtype)).tolist()
    return AcceptCounts(np.concatenate([[highest], midpoints[::-1], [lowest]]), genuine, impostor)
