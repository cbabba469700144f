"""Score each sample against its label and a few other classes, so that no N x C matrix is needed."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.auditing.plda import ClassPredictor, ClassSearch
from fastloss.auditing.reader import EmbeddingReader
from fastloss.auditing.reductions import compute_robust_moments

NUM_NEAREST = 8  # the classes that the search finds for each sample
NUM_RANDOM = 3  # the random classes that estimate the total likelihood of all the remaining ones
EXCLUDED_LLR = -1e12  # finite, so that its gradient by the scale is not NaN


class Evidence(NamedTuple):
    """Uncalibrated log-likelihood ratios (LLRs).

    Attributes:
        label_llrs: [N], for the labeled class.
        classes: [N, K + NUM_RANDOM], the nearest classes by descending LLR, and then the random ones. Duplicate
            classes are represented by their identity ID.
        llrs: their LLRs, or EXCLUDED_LLR for the labeled class and for a class that is repeated.
    """

    label_llrs: Tensor
    classes: Tensor
    llrs: Tensor

    def select(self, samples: Tensor | slice) -> "Evidence":
        return Evidence._make(field[samples] for field in self)

    def estimate_scale(self) -> float:
        """Estimate the factor that calibrates the LLRs without the labels, from the range of each sample's LLRs.

        The difference of two calibrated Gaussian LLRs has a variance of twice its mean.
        """
        llrs = self.llrs.where(self.llrs > EXCLUDED_LLR, self.label_llrs[:, None])
        ranges = llrs.amax(1).maximum(self.label_llrs) - llrs.amin(1).minimum(self.label_llrs)
        median, robust_std = compute_robust_moments(ranges)
        return 2 * median / max(robust_std**2, 1e-12)

    def sum_likelihoods(self, class_priors: Tensor, scale: Tensor) -> Tensor:
        """Estimate the log of the sum of prior * exp(scale * LLR) over all classes but the labeled one."""
        priors = class_priors[self.classes]
        priors[:, -NUM_RANDOM:] *= len(class_priors) / NUM_RANDOM
        return (priors.log_() + scale * self.llrs).logsumexp(1)


class Candidates:
    """The classes that each sample is scored against. They are kept between iterations, since the search is slow."""

    def __init__(self, reader: EmbeddingReader) -> None:
        num_classes, generator = len(reader.class_ids), torch.Generator().manual_seed(0)
        self.reader, self.k = reader, min(NUM_NEAREST, num_classes)
        shape = len(reader), self.k + NUM_RANDOM
        classes = torch.randint(num_classes, shape, generator=generator, dtype=torch.int32, device="cpu")
        self.classes = classes.to(reader.device)

    def collect_evidence(self, predictor: ClassPredictor, search_mask: Tensor | None) -> Evidence:
        """Score the candidates, after searching for the nearest classes of the samples in `search_mask`."""
        reader, k, identity_ids = self.reader, self.k, predictor.identity_ids
        search = None if search_mask is None else ClassSearch(predictor, (reader.class_sizes + 0.1).log())
        llrs = torch.empty_like(self.classes, dtype=torch.float32)
        evidence = Evidence(llrs.new_empty(len(reader)), torch.empty_like(self.classes), llrs)
        for samples, x in reader.read_batches():
            z = predictor.model.project(x)
            if search is not None and search_mask is not None and (mask := search_mask[samples]).any():
                self.classes[samples[mask], :k] = search.find_classes(z[mask], k).int()
            classes = identity_ids[self.classes[samples]]
            is_repeated = (classes[:, :, None] == classes[:, None, :k]).tril(-1).any(2)
            is_excluded = is_repeated | (classes == identity_ids[reader.labels[samples, None]])
            llrs = predictor.score_classes(z, classes).masked_fill_(is_excluded, EXCLUDED_LLR)
            llrs[:, :k], order = llrs[:, :k].sort(dim=1, descending=True, stable=True)
            classes[:, :k] = classes.gather(1, order)
            evidence.classes[samples], evidence.llrs[samples] = classes.int(), llrs
            evidence.label_llrs[samples] = predictor.score_labels(z, samples)
        return evidence
