"""The priors of the ways in which a label can be wrong, and their estimation by EM.

A sample with the label y has one of four explanations.

    explanation     the sample belongs to
    correct         y
    outlier         no class
    random flip     any other class, in proportion to its size
    pair flip       a particular class whose samples are often labeled y

The first three have one rate for each range of class sizes, because a few flips are a large part of a small class.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.auditing.reductions import sum_by_index

CORRECT, OUTLIER, RANDOM_FLIP, PAIR_FLIPS = 0, 1, 2, slice(3, None)  # the columns of the priors and the likelihoods
WRONG = slice(1, None)
INITIAL_RATES, INITIAL_PAIR_RATE = (0.7, 0.02, 0.08), 0.2
RATE_PRIOR_COUNT = 30  # weight of the global rates in those of a range of class sizes, in samples
PAIR_PRIOR_COUNT = 10  # weight of the global pair flip rate in that of one pair, in samples
FULL_PAIR_RATE = 0.1  # below this global rate of pair flips, the rate of each pair is reduced in proportion
MAX_LOG_ODDS = 60.0  # represents certainty without an infinity


class LabelPriors:
    """The priors for `labels` [N], in which duplicate classes have the same value.

    Args:
        pair_classes: [N, J], the classes that can explain each sample as a pair flip.
        uses_head: whether a head gives a center to every class, even one with a single sample.

    Attributes:
        values: [N, 3 + J], the prior of each explanation.
        class_priors: [C], the probability that a sample belongs to each class.
        other_priors: [C], 1 - `class_priors`.
        new_class_prior: the probability that a sample belongs to a class that has no other sample.
        outlier_rate: the mean prior of an outlier.
    """

    def __init__(self, labels: Tensor, num_classes: int, pair_classes: Tensor, uses_head: bool) -> None:
        self.labels, self.num_classes, self.pair_classes, self.uses_head = labels, num_classes, pair_classes, uses_head
        class_sizes = labels.bincount(minlength=num_classes)
        self.sizes = class_sizes[labels].float()
        self.size_bins = torch.bucketize(class_sizes, 2 ** torch.arange(40, device=labels.device))[labels]
        singleton_count, doubleton_count = ((class_sizes == size).sum().item() for size in (1, 2))
        self.discount = 0.0 if uses_head else singleton_count / (singleton_count + 2 * doubleton_count + 1)
        self._update_class_priors(class_sizes.float())

        pair_keys, self.pair_ids = (labels[:, None] * num_classes + pair_classes).unique(return_inverse=True)
        self.pair_count = len(pair_keys)
        # The similarity of a pair (y, t) is the fraction of the other samples of y whose nearest other class is t.
        nearest_counts = self.pair_ids[:, 0].bincount(minlength=self.pair_count).float()[self.pair_ids]
        nearest_counts[:, 0] -= 1
        self.similarities = nearest_counts / self.sizes[:, None]

        rates = self.sizes.new_tensor(INITIAL_RATES).expand(len(labels), -1)
        self.values = torch.cat([rates, INITIAL_PAIR_RATE * self.similarities], 1)
        self.outlier_rate = INITIAL_RATES[OUTLIER]

    def _update_class_priors(self, counts: Tensor) -> None:
        """Estimate the class priors from `counts` [C] by absolute discounting."""
        counts = counts + 0.01
        discounts, total = self.discount * counts.clamp_max(1), counts.sum()
        self.class_priors, self.new_class_prior = (counts - discounts) / total, discounts.sum() / total
        self.other_priors = ((total - counts + discounts) / total).clamp_min(1e-6)

    def compute_log_values(self, samples: Tensor | slice, flip_shift: Tensor) -> Tensor:
        """Return the log of `values[samples]`, with `flip_shift` added to the log odds of a random flip to correct."""
        log_values, shifts = self.values[samples].log(), flip_shift * (self.sizes[samples] > 1)
        correct, flip = log_values[:, CORRECT], log_values[:, RANDOM_FLIP]
        normalizers = correct.logaddexp(flip + shifts) - correct.logaddexp(flip)
        columns = [correct - normalizers, log_values[:, OUTLIER], flip + shifts - normalizers]
        return torch.cat([torch.stack(columns, 1), log_values[:, PAIR_FLIPS]], 1)

    def compute_unlabeled_log_values(self, samples: Tensor | slice) -> Tensor:
        """Return the log priors of the first three explanations of `samples`, if their labels were not known."""
        labels, inlier_rate = self.labels[samples], 1 - self.outlier_rate
        own = inlier_rate * self.class_priors[labels]
        if not self.uses_head:  # leave the sample out of the size of its class
            own *= (1 - 1 / (self.sizes[samples] - self.discount)).clamp_min(0)
        return torch.stack(
            [own, torch.full_like(own, self.outlier_rate), inlier_rate * self.other_priors[labels]], 1
        ).log()

    def compute_log_odds(self, log_ratios: Tensor) -> Tensor:
        """Return the posterior log odds of a wrong label, given the log likelihood ratio of each explanation."""
        log_joints = log_ratios + self.values.log()
        return log_joints[:, WRONG].logsumexp(1) - log_joints[:, CORRECT]

    def _compute_random_pair_priors(self) -> Tensor:
        """Return the prior that each sample is a random flip from each of its `pair_classes`."""
        rates = self.values[:, RANDOM_FLIP] / self.other_priors[self.labels]
        return rates[:, None] * self.class_priors[self.pair_classes]

    def compute_posteriors(self, log_ratios: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posteriors of the explanations, and those of `pair_classes` by either kind of flip."""
        ratios = (log_ratios - log_ratios.amax(1, keepdim=True)).clamp_min_(-MAX_LOG_ODDS).exp_()
        ratios /= torch.linalg.vecdot(ratios, self.values)[:, None]
        flip_priors = self.values[:, PAIR_FLIPS] + self._compute_random_pair_priors()
        return ratios * self.values, (ratios[:, PAIR_FLIPS] * flip_priors).clamp_max(1)

    def _estimate_rates(self, posteriors: Tensor) -> Tensor:
        """Return the rates [N, 3] of the first three explanations, given that a sample is not a pair flip."""
        bin_count = int(self.size_bins.max()) + 1
        counts = torch.stack([sum_by_index(column, self.size_bins, bin_count) for column in posteriors.T[:3]], 1)
        global_rates = F.normalize(counts[0 if self.uses_head else 1 :].sum(0) + 0.25, p=1, dim=0)
        rates = F.normalize(counts + RATE_PRIOR_COUNT * global_rates, p=1, dim=1)
        if not self.uses_head:  # that all singletons are wrong would explain the data as well as that none is
            rates[0, WRONG].clamp_(max=global_rates[WRONG])
            rates[0, CORRECT] = 1 - rates[0, WRONG].sum()
        return rates[self.size_bins]

    def _estimate_pair_rates(self, flips: Tensor, global_rate: Tensor) -> Tensor:
        """Return the prior of a flip from each of `pair_classes`, estimated from the other samples of the pair."""
        sizes = self.sizes[:, None]
        counts = sum_by_index(flips, self.pair_ids, self.pair_count)[self.pair_ids] - flips
        counts = (counts - sizes * self._compute_random_pair_priors()).clamp_min(0)
        # Where pair flips are rare overall, most apparent ones are correct samples that resemble a similar class.
        counts *= (global_rate / FULL_PAIR_RATE).clamp_max(1)
        return (counts + PAIR_PRIOR_COUNT * global_rate * self.similarities) / (sizes - 1 + PAIR_PRIOR_COUNT)

    def update(self, log_ratios: Tensor) -> None:
        """Run one EM step."""
        posteriors, flips = self.compute_posteriors(log_ratios)
        pair_posteriors = posteriors[:, PAIR_FLIPS].sum(1)
        pair_totals = sum_by_index(pair_posteriors, self.labels, self.num_classes)[self.labels] - pair_posteriors
        rates = self._estimate_rates(posteriors) * (1 - pair_totals / (self.sizes + 1)).clamp_min(1e-6)[:, None]
        self.values = torch.cat([rates, self._estimate_pair_rates(flips, pair_posteriors.mean())], 1)
        self.outlier_rate = rates[:, OUTLIER].mean().item()
        correct_counts = sum_by_index(posteriors[:, CORRECT], self.labels, self.num_classes)
        self._update_class_priors(correct_counts + sum_by_index(flips, self.pair_classes.long(), self.num_classes))
