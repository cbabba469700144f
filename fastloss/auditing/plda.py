"""The two-covariance (PLDA) model of the embeddings, and its log-likelihood ratios.

In the model's basis, a class's true mean is drawn from N(0, diag(psi)), and a sample is that mean plus N(0, I).
Given n samples with mean m, the class predicts a new sample with

    mean = n psi m / (1 + n psi)        variance = 1 + psi / (1 + n psi)

A sample's log-likelihood ratio (LLR) for a class compares that prediction with the one for n = 0, an unknown class.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.auditing.centers import EMPTY_COUNT, ClassCenters, build_search_head
from fastloss.auditing.reader import EmbeddingReader
from fastloss.auditing.reductions import subsample_indices, sum_by_index

MAX_COVARIANCE_SAMPLES = 65536
WITHIN_PRIOR_COUNT = 15.0  # weight of the isotropic prior of the within-class covariance, in samples per dimension
BETWEEN_PRIOR_COUNT = 0.25  # the same for the between-class variances, in classes per dimension
MIN_ERROR_DOF = 3  # the smallest classes in which the sampling error is simulated
SMOOTHING_COUNT = 40  # dimensions share their between-class variance until there are this many samples per estimate
MIN_WITHIN_VARIANCE = 1e-3  # as a fraction of the between-class variance
MIN_BETWEEN_VARIANCE = 0.01  # as a fraction of the within-class variance
MIN_DIRECTION_COUNT = 3  # the samples' worth of variance that a direction needs to be whitened fully
MIN_REDUCIBLE_SIZE = 64  # the smallest embedding size at which the search omits two dimensions
GATHER_SIZE = 2**18  # elements of the class tables that are gathered at once on a CPU, to stay in cache


class _Residuals(NamedTuple):
    """Statistics of the samples' differences from their class means."""

    covariance: Tensor  # [D, D], in float64 on the CPU
    dof: float  # its degrees of freedom
    errors: Tensor  # [C', D], a simulated sampling error of each large enough class, scaled to that of one sample


def _collect_residuals(reader: EmbeddingReader, centers: ClassCenters, weights: Tensor) -> _Residuals:
    dofs = weights * (1 - weights / centers.counts[reader.labels])
    subsample, generator = subsample_indices(dofs > 0, MAX_COVARIANCE_SAMPLES), torch.Generator().manual_seed(0)
    signs = torch.randint(2, (len(reader),), generator=generator, device="cpu").to(weights) * 2 - 1
    scatter, errors = weights.new_zeros(2 * (reader.embedding_size,)), torch.zeros_like(centers.means)
    for samples, x in reader.read_batches(subsample):
        labels = reader.labels[samples]
        residuals = (x - centers.means[labels]) * weights[samples, None].sqrt()
        scatter.addmm_(residuals.T, residuals)
        errors.index_add_(0, labels, residuals * signs[samples, None])
    class_dofs = sum_by_index(dofs[subsample], reader.labels[subsample], len(errors))
    dof, is_large = class_dofs.sum().item() + 1e-6, class_dofs >= MIN_ERROR_DOF
    errors = errors[is_large] / (class_dofs * centers.spreads)[is_large, None].sqrt()
    return _Residuals(scatter.cpu().double() / dof, dof, errors)


def _estimate_between_covariance(centers: ClassCenters, class_weights: Tensor, within: Tensor) -> Tensor:
    """Return the covariance of the true class means: that of the sample means, minus their sampling error."""
    class_weights = F.normalize(class_weights * (centers.counts > EMPTY_COUNT), p=1, dim=0)
    means = centers.means - class_weights @ centers.means
    dof_fractions = class_weights * (1 - class_weights)
    covariance = ((means.T * class_weights) @ means).cpu().double()
    covariance -= within * (dof_fractions / centers.counts).sum().item()
    return covariance / dof_fractions.sum().clamp_min(1e-6).item()


def _regularize_psi(psi: Tensor, is_spanned: Tensor, dof: float, class_count: float) -> Tensor:
    """Average `psi` over adjacent dimensions if the samples are few, and over all of them if the classes are few."""
    values, rank = psi[is_spanned], int(is_spanned.sum())
    if rank > 0:
        radius = min(int(SMOOTHING_COUNT * rank / (2 * max(dof, 1))), rank)
        values = F.avg_pool1d(values[None], 2 * radius + 1, 1, radius, count_include_pad=False)[0]
        values = values.lerp(values.mean(), 1 / (1 + class_count / (BETWEEN_PRIOR_COUNT * rank)))
    return torch.zeros_like(psi).masked_scatter_(is_spanned, values.clamp_min(MIN_BETWEEN_VARIANCE)).clamp_min(1e-9)


class PLDA:
    """The model fitted to `centers`, with `weights` [N] for the samples.

    A basis that is fitted freely to few samples makes any labels look correct. So the within-class covariance is
    shrunk, and the axes are the principal components of all samples, which hardly depend on the labels.

    Attributes:
        psi: [D], the between-class variances.
        gains: [D], weights for distances, which suppress the dimensions in which the classes do not differ.
        within_variances: [D], as measured. They differ from 1 because of the shrinkage.
        means: [C, D], the classes' sample means in the model's basis.
        errors: [C', D], simulated sampling errors of class means, scaled to that of one sample.
    """

    def __init__(self, reader: EmbeddingReader, centers: ClassCenters, weights: Tensor) -> None:
        self.counts, self.spreads, self.weights, self.labels = centers.counts, centers.spreads, weights, reader.labels
        size, class_weights = reader.embedding_size, centers.counts.clamp_max(1)  # a large class counts only once
        within, dof, errors = _collect_residuals(reader, centers, weights)
        between = _estimate_between_covariance(centers, class_weights, within)
        total = within + _estimate_between_covariance(centers, centers.counts, within)

        identity = torch.eye(size, dtype=torch.float64, device="cpu")
        prior_dof = WITHIN_PRIOR_COUNT * size * (1 + 4 * size / dof)  # grows as whitening would start to overfit
        shrinkage = prior_dof / (prior_dof + dof)
        min_variance = MIN_WITHIN_VARIANCE * between.diagonal().mean().clamp_min(1e-9)
        shrunk = within.lerp(within.diagonal().mean() * identity, shrinkage) + min_variance * identity
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk), identity, upper=False).T
        basis = whitening @ torch.linalg.eigh(whitening.T @ total @ whitening).eigenvectors

        within, between = (torch.linalg.vecdot(matrix @ basis, basis, dim=0) for matrix in (within, between))
        # Undo the shrinkage in the directions of largest variance, unless a few samples could cause that variance.
        scales = (within / max(1, MIN_DIRECTION_COUNT * size / dof)).square().minimum(within).clamp_min(1)
        psi = _regularize_psi(between / scales, between + within > 1e-4, dof, class_weights.sum().item())
        self.psi, self.within_variances, self.basis = (
            values.to(reader.device, torch.float32) for values in (psi, within / scales, basis / scales.sqrt())
        )
        self.gains = self.psi / (1 + self.psi)
        self.origin = class_weights @ centers.means / class_weights.sum()
        self.means, self.errors = self.project(centers.means), errors @ self.basis

    def project(self, x: Tensor) -> Tensor:
        """Map normalized embeddings to the model's basis."""
        return (x - self.origin) @ self.basis


class ClassPredictor:
    """Each class's distribution of new samples under `model`. Classes with equal `identity_ids` pool their samples."""

    def __init__(self, model: PLDA, identity_ids: Tensor) -> None:
        self.model, self.psi, self.identity_ids = model, model.psi, identity_ids
        self.counts = sum_by_index(model.counts, identity_ids, len(identity_ids))[identity_ids]
        sums = torch.zeros_like(model.means).index_add_(0, identity_ids, model.means * model.counts[:, None])
        self.sums = sums[identity_ids]
        self.predicted_means, self.precisions = self._predict(self.sums, self.counts)
        self.log_determinants = self.precisions.log().sum(1)

    def _predict(self, sums: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the precision of a new sample of each class that has these `sums` and `counts`."""
        mean_variances = self.psi / (1 + counts[:, None] * self.psi)
        return sums * mean_variances, 1 / (1 + mean_variances)

    def _compute_llr(self, z: Tensor, squared_distances: Tensor, log_determinants: Tensor) -> Tensor:
        """Return the LLRs [B, K] of `z`, given its Mahalanobis distances and the log determinants of the precisions."""
        unknown_distances = z.square() @ (1 / (1 + self.psi[:, None]))
        return (log_determinants + self.psi.log1p().sum() + unknown_distances - squared_distances) / 2

    def score_labels(self, z: Tensor, samples: Tensor) -> Tensor:
        """Return the LLR of each of `samples` for its labeled class, which excludes the sample itself."""
        labels, weights = self.model.labels[samples], self.model.weights[samples]
        sums, counts = self.sums[labels] - weights[:, None] * z, self.counts[labels] - weights
        means, precisions = self._predict(sums, counts.clamp_min(0))
        squared_distances = means.sub_(z).square_().mul_(precisions).sum(1, keepdim=True)
        return self._compute_llr(z, squared_distances, precisions.log().sum(1, keepdim=True))[:, 0]

    def score_classes(self, z: Tensor, classes: Tensor) -> Tensor:
        """Return the LLRs of `z` [B, D] for `classes` [B, K], to which the samples did not contribute."""
        chunk_size = max(1, GATHER_SIZE // (classes.shape[1] * z.shape[1])) if z.is_cpu else len(z)
        squared_distances = []
        for z_chunk, chunk in zip(z.split(chunk_size), classes.split(chunk_size), strict=True):
            differences = F.embedding(chunk, self.predicted_means).sub_(z_chunk[:, None])
            squared_distances.append(differences.square_().mul_(F.embedding(chunk, self.precisions)).sum(2))
        return self._compute_llr(z, torch.cat(squared_distances), self.log_determinants[classes])


class ClassSearch:
    """Finds the classes with the largest LLR + `biases`, approximately, with the fused top-k search.

    For a Gaussian, that sum is z . (precision mean) plus a term that depends little on z. One extra dimension holds
    that term's expected value. Another gives all keys the same norm, so that cosines rank like inner products.
    """

    def __init__(self, predictor: ClassPredictor, biases: Tensor) -> None:
        keys = predictor.predicted_means * predictor.precisions
        quadratic_terms = torch.linalg.vecdot(keys, predictor.predicted_means) + predictor.precisions @ (
            1 + predictor.psi
        )
        biases = biases + (predictor.log_determinants - quadratic_terms) / 2
        self.bias_scale = (1 + predictor.psi).sum().sqrt().item()  # the typical norm of z
        # The kernels are fastest at the usual embedding sizes, so the two least informative dimensions make room.
        self.dimensions = predictor.psi.argsort(stable=True)[2 if len(predictor.psi) >= MIN_REDUCIBLE_SIZE else 0 :]
        keys = torch.cat([keys[:, self.dimensions], (biases - biases.mean())[:, None] / self.bias_scale], 1)
        squared_norms = keys.square().sum(1, keepdim=True)
        self.head = build_search_head(torch.cat([keys, (squared_norms.max() - squared_norms).sqrt()], 1))

    def find_classes(self, z: Tensor, k: int) -> Tensor:
        return self.head.predict(F.pad(F.pad(z[:, self.dimensions], (0, 1), value=self.bias_scale), (0, 1)), k)[1]
