"""1:1 verification, of a trial list or of all pairs of embeddings.

All pairs are too many to sort, so their cosines are counted in narrow bins. The counts give exact points of the ROC
curve, and bound the curve between them. Where a metric's bound exceeds `MAX_RATE_ERROR`, the pairs are counted again in
float64, with those bins subdivided.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastloss.arrays import TensorLike, convert_to_tensor
from fastloss.checks import check_float, check_values
from fastloss.metrics.histogram import Bins, count_pairs
from fastloss.metrics.inputs import TIE_TOLERANCE, Device, Rates, encode_labels, parse_device, parse_rates
from fastloss.metrics.roc import AcceptCounts, VerificationResult, compute_dcf, count_accepts
from fastloss.ops.cosines import EmbeddingMatrix

MAX_RATE_ERROR = 9e-4
NUM_BINS = 2**18
MIN_BIN_WIDTH = 10 * TIE_TOLERANCE
MAX_SORTED_PAIRS = 2**19  # sorting this many is as fast as processing the bins
MAX_PASSES = 3
NUM_PROBE_ROWS = 256
MIN_SIGNAL_TO_NOISE = 2000  # the ratio of the cosines' standard deviation to their rounding error that permits float32


def _parse_p_target(p_target: float) -> float:
    if not 0 < check_float("p_target", p_target) < 1:
        raise ValueError(f"p_target must be in (0, 1), got {p_target}")
    return float(p_target)


def _parse_vector(name: str, values: Any) -> Tensor:
    vector = convert_to_tensor(name, np.asarray(values) if isinstance(values, list | tuple) else values).detach().cpu()
    if vector.ndim == 0 or vector.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have the shape [pairs], got {list(vector.shape)}")
    return vector.flatten()


def _check_pair_counts(name: str, genuine_count: int, pair_count: int) -> None:
    if not 0 < genuine_count < pair_count:
        raise ValueError(
            f"{name} must give at least one genuine pair and one impostor pair, got {genuine_count} genuine and "
            f"{pair_count - genuine_count} impostor pairs"
        )


def evaluate_pairs(
    scores: TensorLike, is_same: TensorLike, *, far: Rates = (1e-3, 1e-4), p_target: float = 0.01
) -> VerificationResult:
    """Evaluates a trial list exactly.

    Args:
        scores: [P], finite scores on any scale. A larger score means more similar.
        is_same: [P], true or 1 for a genuine pair, and false or 0 for an impostor pair.
        far: the false accept rates at which to report the true accept rate.
        p_target: the prior probability of a genuine pair, for `min_dcf`.
    """
    far, p_target = parse_rates("far", far), _parse_p_target(p_target)
    scores, is_same = _parse_vector("scores", scores), _parse_vector("is_same", is_same)
    if len(scores) != len(is_same):
        raise ValueError(f"scores and is_same must have the same length, got {len(scores)} and {len(is_same)}")
    check_values("scores", scores, scores.isfinite(), "finite")
    check_values("is_same", is_same, (is_same == 0) | (is_same == 1), "0, 1 or a bool")
    scores, is_same = scores if scores.is_floating_point() else scores.double(), is_same.bool()
    _check_pair_counts("is_same", int(is_same.sum()), len(is_same))
    return count_accepts(scores[is_same], scores[~is_same]).compute_metrics(far, p_target)


def _plan_first_pass(embeddings: EmbeddingMatrix, device: torch.device) -> tuple[Bins, torch.dtype]:
    """Chooses the bins and the dtype from a sample of the cosines. A poor choice costs another pass, not accuracy."""
    indices = torch.from_numpy(np.random.default_rng(0).permutation(len(embeddings))[:NUM_PROBE_ROWS])
    x = embeddings.read_normalized(indices, device, torch.float64)
    cosines = x @ x.T
    float32_cosines = torch.mm(x.float(), x.float().T, out=torch.empty_like(cosines, dtype=torch.float32))
    error = (float32_cosines - cosines).abs().max().item()  # includes that of TF32, if the user enabled it
    is_float32 = cosines.std().item() > MIN_SIGNAL_TO_NOISE * error
    lowest = cosines.min().item()
    span = max((1 - lowest) * np.sqrt(2), NUM_BINS * max(error if is_float32 else 0, MIN_BIN_WIDTH))
    start = lowest - (span - (1 - lowest)) * np.pi / 4  # irrational factors keep the edges off common ties, such as 0
    return Bins(start, span / NUM_BINS, NUM_BINS), torch.float32 if is_float32 else torch.float64


def _merge_histograms(all_bins: list[Bins], histograms: list[np.ndarray]) -> AcceptCounts:
    """Returns the counts at every bin edge. Cosines never reach the two outermost thresholds."""
    edges = np.concatenate([[-1.001, 1.001], *(bins.compute_inner_edges() for bins in all_bins)]).clip(-1.001, 1.001)
    totals = histograms[0].sum(1, keepdims=True)
    counts = np.concatenate([totals, 0 * totals, *(totals - each.cumsum(1)[:, :-1] for each in histograms)], 1)
    order = np.argsort(-edges, kind="stable")
    return AcceptCounts(edges[order], *np.maximum.accumulate(counts[:, order], 1))


def _subdivide_uncertain_bins(counts: AcceptCounts, far: list[float], p_target: float) -> list[Bins]:
    """Returns finer bins around each operating point whose metric may be wrong by more than `MAX_RATE_ERROR`."""
    # Bin i is between the thresholds i and i + 1. Its range includes its neighbors, to allow for rounding errors.
    indices = np.arange(len(counts.far))
    upper, lower = (indices - 1).clip(0), (indices + 2).clip(max=indices[-1])
    tar_ranges, far_ranges = (rates[lower] - rates[upper] for rates in (counts.tar, counts.far))
    errors = {index: tar_ranges[index] for index in counts.find_far_indices(far).tolist()}
    eer_index = counts.find_eer_index()
    errors.setdefault(eer_index, min(tar_ranges[eer_index], far_ranges[eer_index]))
    dcf_bounds = compute_dcf(counts.far[:-1], counts.tar[1:], p_target)
    dcf_index = int(dcf_bounds.argmin())
    dcf_error = compute_dcf(counts.far, counts.tar, p_target).min() - dcf_bounds[dcf_index]
    errors[dcf_index] = max(errors.get(dcf_index, 0), dcf_error)
    subdivisions = []
    for index, error in errors.items():
        start, stop = counts.thresholds[[lower[index], upper[index]]].tolist()
        size = min(NUM_BINS, int((stop - start) / MIN_BIN_WIDTH))
        if error > MAX_RATE_ERROR and size > 8:  # narrower bins hold tied cosines
            subdivisions.append(Bins(start, (stop - start) / size, size))
    return subdivisions


def _merge_equal_counts(counts: AcceptCounts) -> AcceptCounts:
    """Replaces each run of thresholds that accept the same pairs with its midpoint."""
    starts = np.flatnonzero(np.diff(counts.genuine + counts.impostor, prepend=-1))
    stops = np.append(starts[1:], len(counts.thresholds))
    midpoints = (counts.thresholds[starts] + counts.thresholds[stops - 1]) / 2
    return AcceptCounts(midpoints, counts.genuine[starts], counts.impostor[starts])


def evaluate_verification(
    embeddings: TensorLike,
    labels: TensorLike,
    *,
    far: Rates = (1e-3, 1e-4),
    p_target: float = 0.01,
    device: Device = None,
    progress: bool | None = None,
) -> VerificationResult:
    """Evaluates the cosines of all N (N - 1) / 2 pairs. `eer` and `tar` are within 0.001 of their exact values.

    Args:
        embeddings: [N, embedding_size].
        labels: [N], numbers or strings. A pair with equal labels is genuine.
        far: the false accept rates at which to report the true accept rate.
        p_target: the prior probability of a genuine pair, for `min_dcf`.
        device: the device of the matmuls. It defaults to that of `embeddings`.
        progress: whether to show a progress bar. By default, a terminal or a notebook shows one.
    """
    far, p_target = parse_rates("far", far), _parse_p_target(p_target)
    matrix = EmbeddingMatrix("embeddings", embeddings)
    labels, device = encode_labels("labels", labels, matrix, {}), parse_device(device, matrix)
    class_sizes, pair_count = labels.bincount(), len(labels) * (len(labels) - 1) // 2
    _check_pair_counts("labels", int((class_sizes * (class_sizes - 1)).sum()) // 2, pair_count)
    if pair_count <= MAX_SORTED_PAIRS:
        x = matrix.read_normalized(torch.arange(len(labels)), device, torch.float64)
        rows, columns = torch.triu_indices(len(x), len(x), 1)
        scores, is_same = (x @ x.T).cpu()[rows, columns], labels[rows] == labels[columns]
        return count_accepts(scores[is_same], scores[~is_same], TIE_TOLERANCE).compute_metrics(far, p_target)
    bins, dtype = _plan_first_pass(matrix, device)
    all_bins = [bins]
    for _ in range(MAX_PASSES):
        counts = _merge_histograms(all_bins, count_pairs(matrix, labels, all_bins, device, dtype, progress))
        if not (subdivisions := _subdivide_uncertain_bins(counts, far, p_target)):
            break
        all_bins, dtype = all_bins + subdivisions, torch.float64
    return _merge_equal_counts(counts).compute_metrics(far, p_target)
