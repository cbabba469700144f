"""Open-set 1:N identification, in which some queries are not enrolled in the gallery."""

import math
from dataclasses import dataclass

import torch

from fastloss.arrays import TensorLike
from fastloss.metrics.inputs import (
    TIE_TOLERANCE,
    Device,
    Rates,
    create_progress_bar,
    parse_device,
    parse_gallery,
    parse_rates,
)
from fastloss.metrics.roc import count_accepts
from fastloss.ops.cosines import iterate_cosine_blocks


@dataclass(frozen=True)
class IdentificationResult:
    """The metrics of open-set identification. A query is accepted if its top cosine is greater than the threshold.

    Attributes:
        tpir: for each `fpir`, the fraction of mated queries that are accepted and whose nearest gallery row has their
            label. A tie with a row of another label is an error.
        thresholds: for each `fpir`, the lowest threshold that accepts at most that fraction of the impostor queries.
        num_mated_queries: the number of queries whose label is in the gallery.
        num_impostor_queries: the number of other queries.
    """

    tpir: tuple[float, ...]
    thresholds: tuple[float, ...]
    num_mated_queries: int
    num_impostor_queries: int


def evaluate_identification(
    queries: TensorLike,
    query_labels: TensorLike,
    gallery: TensorLike,
    gallery_labels: TensorLike,
    *,
    fpir: Rates = (0.01, 0.1),
    device: Device = None,
    progress: bool | None = None,
) -> IdentificationResult:
    """Computes the true positive identification rate (TPIR) at rank 1, from float64 cosines.

    Args:
        queries: [Q, embedding_size].
        query_labels: [Q], numbers or strings. A query whose label is not in `gallery_labels` is an impostor.
        gallery: [G, embedding_size].
        gallery_labels: [G]. A label may have several rows.
        fpir: the false positive identification rates at which to report the TPIR.
        device: the device of the matmuls. It defaults to that of the embeddings.
        progress: whether to show a progress bar. By default, a terminal or a notebook shows one.
    """
    fpir = parse_rates("fpir", fpir)
    data = parse_gallery(queries, query_labels, gallery, gallery_labels)
    device, is_mated = parse_device(device, data.queries, data.gallery), data.class_sizes[data.query_labels] > 0
    if is_mated.all():
        raise ValueError(
            "every query label occurs in gallery_labels, so there are no impostor queries; "
            "use evaluate_retrieval for closed-set identification"
        )
    query_indices, gallery_indices = torch.arange(len(data.queries)), torch.arange(len(data.gallery))
    query_labels, gallery_labels = data.query_labels.to(device), data.gallery_labels.to(device)
    top, top_non_match = torch.full((2, len(query_indices)), -math.inf, dtype=torch.float64, device=device)
    blocks = iterate_cosine_blocks(data.queries, query_indices, data.gallery, gallery_indices, device, torch.float64)
    with create_progress_bar("identification", len(query_indices) * len(gallery_indices), progress) as progress_bar:
        for rows, columns, cosines in blocks:
            top[rows].clamp_min_(cosines.amax(1))
            cosines.masked_fill_(query_labels[rows, None] == gallery_labels[columns], -math.inf)
            top_non_match[rows].clamp_min_(cosines.amax(1))
            progress_bar.update(cosines.numel())
    counts = count_accepts(top[top - TIE_TOLERANCE > top_non_match], top[~is_mated], TIE_TOLERANCE)
    indices, mated_count = counts.find_far_indices(fpir), int(is_mated.sum())
    return IdentificationResult(
        tpir=tuple((counts.genuine[indices] / mated_count).tolist()),
        thresholds=tuple(counts.thresholds[indices].tolist()),
        num_mated_queries=mated_count,
        num_impostor_queries=len(is_mated) - mated_count,
    )
