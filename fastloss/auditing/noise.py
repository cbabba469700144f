"""Turn log-likelihood ratios (LLRs) into calibrated probabilities that labels are wrong.

Each explanation in `priors.py` has a likelihood ratio (LR), relative to a sample of an unknown class.

    explanation     LR
    correct         that of the labeled class
    outlier         a constant of at most 1
    random flip     the mean over the other classes, weighted by their priors
    pair flip       that of the pair's other class

Embeddings are not Gaussian, so a class's LR is exp(scale * LLR + offset). The scale, the offset and the outliers'
constant are those under which the embeddings best predict the given labels, wrong ones included.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.auditing.evidence import Evidence
from fastloss.auditing.priors import CORRECT, MAX_LOG_ODDS, OUTLIER, LabelPriors
from fastloss.auditing.reductions import subsample_indices, sum_by_index
from fastloss.suspects import DROP

NUM_PAIRS = 2  # the nearest other classes of a sample that can explain it as a pair flip
CALIBRATION_COUNT, EM_STEP_COUNT = 2, 5  # calibrations per fit, and EM steps before and after each one
MAX_CALIBRATION_SAMPLES = 16384
# The calibration's parameters, and their Gaussian prior. The last one changes the log odds of a random flip: that rate
# trades off against the scale, so optimizing the two in turn would converge slowly.
LOG_SCALE, OFFSET, OUTLIER_OFFSET, FLIP_SHIFT = range(4)
CALIBRATION_MEANS, CALIBRATION_STDS = np.array([-0.3, 0.0, -4.0, 0.0]), np.array([0.7, 2.0, 3.0, 1.0])
MIN_SCALE_FRACTION = 0.5  # of the scale that is estimated without the labels, or of 1 if that is smaller
NEGLIGIBLE_LOG_SCALE = -15.0
CHUNK_SIZE = 16384  # samples whose evidence is reduced at once


class Posterior(NamedTuple):
    log_odds: Tensor  # [N], that the label is wrong
    suggested: Tensor  # [N], the class that has most of that probability, or DROP
    information: float  # the sum of log P(label | embedding) - log P(label), in nats


class NoiseModel:
    """Fits the `LabelPriors` and the calibration to `evidence`."""

    def __init__(self, evidence: Evidence, labels: Tensor, num_classes: int, uses_head: bool) -> None:
        self.evidence = evidence
        self.priors = LabelPriors(labels, num_classes, evidence.classes[:, :NUM_PAIRS], uses_head)
        self.calibration = evidence.llrs.new_tensor(CALIBRATION_MEANS)
        # The log odds that another sample of each sample's class is labeled correctly.
        self.peer_log_odds = torch.where((self.priors.sizes > 1) | uses_head, MAX_LOG_ODDS, -MAX_LOG_ODDS)

    def _compute_outlier_log_ratio(self, calibration: Tensor) -> Tensor:
        """The labels determine only the product of the outliers' rate and their LR, so that product is calibrated."""
        return (calibration[OFFSET] + calibration[OUTLIER_OFFSET] - math.log(self.priors.outlier_rate)).clamp_max(0)

    def _compute_log_ratios(self, samples: Tensor | slice, calibration: Tensor) -> Tensor:
        """Return the calibrated log LR of each explanation of `samples`."""
        priors, evidence, peer_log_odds = self.priors, self.evidence.select(samples), self.peer_log_odds[samples]
        scale, offset = calibration[LOG_SCALE].exp(), calibration[OFFSET]
        # If all other samples of the class are mislabeled, nothing is known about it, and its LR is 1.
        correct = scale * evidence.label_llrs + offset + F.logsigmoid(peer_log_odds)
        correct = correct.logaddexp(F.logsigmoid(-peer_log_odds))
        outlier = self._compute_outlier_log_ratio(calibration).expand_as(correct)
        others = evidence.sum_likelihoods(priors.class_priors, scale) + offset
        others = others.logaddexp(priors.new_class_prior.log()) - priors.other_priors[priors.labels[samples]].log()
        pairs = scale * evidence.llrs[:, :NUM_PAIRS] + offset
        return torch.cat([torch.stack([correct, outlier, others], 1), pairs], 1)

    def _split_samples(self) -> list[slice]:
        return [slice(start, start + CHUNK_SIZE) for start in range(0, len(self.peer_log_odds), CHUNK_SIZE)]

    def _compute_all_log_ratios(self) -> Tensor:
        return torch.cat([self._compute_log_ratios(chunk, self.calibration) for chunk in self._split_samples()])

    def _compute_information(self, samples: Tensor | slice, calibration: Tensor) -> Tensor:
        """Return the sum of log P(label | embedding) - log P(label) over `samples`."""
        log_ratios = self._compute_log_ratios(samples, calibration)
        labeled = log_ratios + self.priors.compute_log_values(samples, calibration[FLIP_SHIFT])
        unlabeled = log_ratios[:, :3] + self.priors.compute_unlabeled_log_values(samples)
        return (labeled.logsumexp(1) - unlabeled.logsumexp(1)).sum()

    def _estimate_total_information(self) -> float:
        """The sum is biased where few random classes stand for a long tail. At a scale near 0, it is only that bias."""
        uninformed = self.calibration.clone()
        uninformed[LOG_SCALE] = NEGLIGIBLE_LOG_SCALE
        information, bias = (
            sum(self._compute_information(chunk, calibration).item() for chunk in self._split_samples())
            for calibration in (self.calibration, uninformed)
        )
        return information - max(bias, 0)

    def _calibrate(self) -> None:
        """Maximize the likelihood of the labels given the embeddings."""
        from scipy.optimize import minimize  # slow to import

        samples = subsample_indices(torch.ones_like(self.peer_log_odds, dtype=torch.bool), MAX_CALIBRATION_SAMPLES)

        @torch.enable_grad()
        def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            calibration = self.calibration.new_tensor(values, requires_grad=True)
            information = self._compute_information(samples, calibration)
            (gradient,) = torch.autograd.grad(information, calibration)
            deviations = (values - CALIBRATION_MEANS) / CALIBRATION_STDS
            loss = deviations @ deviations / 2 - information.item()
            return loss / len(samples), (deviations / CALIBRATION_STDS - gradient.cpu().numpy()) / len(samples)

        bounds = np.stack([CALIBRATION_MEANS - 10 * CALIBRATION_STDS, CALIBRATION_MEANS + 5 * CALIBRATION_STDS], 1)
        # If all classes are equally far apart, a small scale explains random flips as well as their true rate does.
        min_scale = MIN_SCALE_FRACTION * min(self.evidence.select(samples).estimate_scale(), 1)
        bounds[LOG_SCALE, 0] = math.log(max(min_scale, 1e-3))
        result = minimize(compute_loss, self.calibration.tolist(), jac=True, bounds=bounds, tol=1e-5)
        self.calibration = self.calibration.new_tensor(result.x)
        self.priors.values = self.priors.compute_log_values(slice(None), self.calibration[FLIP_SHIFT]).exp()
        self.calibration[FLIP_SHIFT] = 0

    def _update_peer_log_odds(self, log_ratios: Tensor) -> None:
        labels, sizes = self.priors.labels, self.priors.sizes
        # In a class of two, the peer is judged without its own class, which consists of the sample in question.
        log_odds = self.priors.compute_log_odds(log_ratios) + log_ratios[:, CORRECT] * (sizes == 2)
        log_wrong = F.logsigmoid(log_odds).clamp_min(-MAX_LOG_ODDS)
        log_all_wrong = sum_by_index(log_wrong, labels, self.priors.num_classes)[labels] - log_wrong
        log_all_wrong = log_all_wrong.clamp(-MAX_LOG_ODDS, -1e-5)
        self.peer_log_odds = torch.where(sizes > 1, (-log_all_wrong.expm1()).log() - log_all_wrong, -MAX_LOG_ODDS)

    def _run_em(self) -> None:
        log_ratios = self._compute_all_log_ratios()
        for _ in range(EM_STEP_COUNT):
            self.priors.update(log_ratios)
            log_ratios[:, OUTLIER] = self._compute_outlier_log_ratio(self.calibration)
        if not self.priors.uses_head:
            self._update_peer_log_odds(log_ratios)

    def fit(self) -> Posterior:
        self._run_em()
        for _ in range(CALIBRATION_COUNT):
            self._calibrate()
            self._run_em()
        log_ratios = self._compute_all_log_ratios()
        log_odds = self.priors.compute_log_odds(log_ratios)
        flip_probabilities, best = self.priors.compute_posteriors(log_ratios)[1].max(1, keepdim=True)
        is_match = flip_probabilities[:, 0] > log_odds.sigmoid() / 2
        # The labels hardly distinguish outliers from random flips, so a match must also beat an unknown class.
        is_match &= self.evidence.llrs.gather(1, best)[:, 0] > 0
        suggested = self.evidence.classes.gather(1, best)[:, 0].long().masked_fill(~is_match, DROP)
        return Posterior(log_odds, suggested, self._estimate_total_information())
