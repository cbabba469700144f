"""Mean average precision and the cumulative match characteristic (CMC), over the whole ranking of a gallery.

A match's rank is the number of gallery rows that score at least as high, so the gallery is never sorted. For a batch of
queries, the matches' cosines are computed first. One pass over the gallery then counts the non-matches above each.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastloss.arrays import TensorLike
from fastloss.checks import check_int
from fastloss.metrics.inputs import (
    TIE_TOLERANCE,
    Device,
    LabeledGallery,
    convert_to_list,
    create_progress_bar,
    encode_labels,
    parse_device,
    parse_gallery,
)
from fastloss.ops.cosines import iterate_cosine_blocks

MAX_BATCH_MATCHES = 2**22  # a batch's number of queries, times the size of its largest class
MATCH_BATCH_SIZE = 128  # queries that are multiplied with the gallery rows of all their classes


@dataclass(frozen=True)
class RetrievalResult:
    """The metrics of retrieval, as means over the queries that have a match. Tied rows all take their last rank.

    Attributes:
        mean_average_precision: the mean of each query's average precision over the whole ranking.
        cmc: for each rank, the fraction of queries that have a match at that rank or a better one.
        num_queries: the number of queries that have a match.
    """

    mean_average_precision: float
    cmc: tuple[float, ...]
    num_queries: int


def _parse_cameras(data: LabeledGallery, query_cameras: Any, gallery_cameras: Any) -> tuple[Tensor, Tensor]:
    """Returns the keys of the queries and of the gallery. A match whose key equals the query's is excluded."""
    codes: dict[Any, int] = {}
    if data.gallery is data.queries:
        if gallery_cameras is not None:
            raise ValueError("gallery_cameras needs gallery; without a gallery, pass only query_cameras")
        if query_cameras is None:
            return (torch.arange(len(data.queries)),) * 2
        return (encode_labels("query_cameras", query_cameras, data.queries, codes),) * 2
    if (query_cameras is None) != (gallery_cameras is None):
        raise ValueError("query_cameras and gallery_cameras must be given together")
    if query_cameras is None:
        return torch.zeros_like(data.query_labels), torch.ones_like(data.gallery_labels)
    query_keys = encode_labels("query_cameras", query_cameras, data.queries, codes)
    gallery_keys = encode_labels("gallery_cameras", gallery_cameras, data.gallery, codes)
    if len({isinstance(camera, str | bytes) for camera in codes}) > 1:
        raise TypeError("query_cameras and gallery_cameras must both hold strings or both hold numbers")
    return query_keys, gallery_keys


def _split_queries(data: LabeledGallery) -> Iterator[Tensor]:
    """Yields the indices of the queries whose label is in the gallery, by descending class size and then by label."""
    order = data.query_labels.argsort(stable=True)
    class_sizes, size_order = data.class_sizes[data.query_labels[order]].sort(descending=True, stable=True)
    order, start = order[size_order][class_sizes > 0], 0
    while start < len(order):
        stop = start + max(1, MAX_BATCH_MATCHES // int(class_sizes[start]))
        yield order[start:stop]
        start = stop


def _compute_match_cosines(
    data: LabeledGallery, keys: tuple[Tensor, Tensor], query_indices: Tensor, device: torch.device
) -> Tensor:
    """Returns each query's cosines with its matches in ascending order, padded with infinity."""
    width = int(data.class_sizes[data.query_labels[query_indices[0]]])
    matches = torch.full((len(query_indices), width), math.inf, dtype=torch.float64, device=device)
    gallery_order, class_starts = (
        data.gallery_labels.argsort(stable=True),
        data.class_sizes.cumsum(0) - data.class_sizes,
    )
    for indices, out in zip(query_indices.split(MATCH_BATCH_SIZE), matches.split(MATCH_BATCH_SIZE), strict=True):
        classes = data.query_labels[indices].unique()
        class_sizes = data.class_sizes[classes]
        column_labels = classes.repeat_interleave(class_sizes)
        offsets = torch.arange(len(column_labels)) - torch.searchsorted(column_labels, column_labels)  # in the class
        gallery_indices = gallery_order[class_starts[column_labels] + offsets]
        labels, query_keys, gallery_keys = data.query_labels[indices], keys[0][indices], keys[1][gallery_indices]
        blocks = iterate_cosine_blocks(data.queries, indices, data.gallery, gallery_indices, device, torch.float64)
        for rows, columns, cosines in blocks:
            is_match = (labels[rows, None] == column_labels[columns]) & (
                query_keys[rows, None] != gallery_keys[columns]
            )
            row, column = is_match.nonzero(as_tuple=True)
            out[rows][row, offsets[columns][column]] = cosines[row, column]
    return matches.sort().values


def _count_higher_non_matches(
    data: LabeledGallery, query_indices: Tensor, thresholds: Tensor, on_block: Callable[[int], object]
) -> Tensor:
    """For each of a query's ascending `thresholds`, counts the non-matches whose cosine is at least that."""
    device = thresholds.device
    query_labels, gallery_labels = data.query_labels[query_indices].to(device), data.gallery_labels.to(device)
    counts = torch.zeros(len(thresholds), thresholds.shape[1] + 1, dtype=torch.int64, device=device)
    gallery_indices = torch.arange(len(data.gallery))
    blocks = iterate_cosine_blocks(data.queries, query_indices, data.gallery, gallery_indices, device, torch.float64)
    for rows, columns, cosines in blocks:
        on_block(cosines.numel())
        # With a good model, most rows of a block are below all of the query's matches.
        is_active = cosines.amax(1) >= thresholds[rows, 0]
        active: Tensor | slice = is_active.nonzero()[:, 0]
        if 2 * int(is_active.sum()) > len(is_active) or thresholds.shape[1] > cosines.shape[1]:
            active = slice(None)  # copying the active rows would cost more than it saves
        bins = torch.searchsorted(thresholds[rows][active], cosines[active], right=True)
        is_non_match = query_labels[rows][active, None] != gallery_labels[columns]
        counts[rows][active] = counts[rows][active].scatter_add_(1, bins, is_non_match.long())
    return counts.sum(1, keepdim=True) - counts.cumsum(1)[:, :-1]


def evaluate_retrieval(
    queries: TensorLike,
    query_labels: TensorLike,
    gallery: TensorLike | None = None,
    gallery_labels: TensorLike | None = None,
    *,
    ranks: int | Iterable[int] = (1, 5, 10),
    query_cameras: TensorLike | None = None,
    gallery_cameras: TensorLike | None = None,
    device: Device = None,
    progress: bool | None = None,
) -> RetrievalResult:
    """Ranks the gallery by its float64 cosine with each query. A query with no match is left out.

    Args:
        queries: [Q, embedding_size].
        query_labels: [Q], numbers or strings. A gallery row with the query's label is a match.
        gallery: [G, embedding_size]. Without it, each query searches the other queries.
        gallery_labels: [G].
        ranks: the ranks at which to report the CMC, from 1.
        query_cameras: [Q]. A query's matches from its own camera are removed from its ranking, as in Market-1501.
        gallery_cameras: [G].
        device: the device of the matmuls. It defaults to that of the embeddings.
        progress: whether to show a progress bar. By default, a terminal or a notebook shows one.
    """
    ranks = [check_int("ranks", rank, 1) for rank in convert_to_list(ranks)]
    if (gallery is None) != (gallery_labels is None):
        raise ValueError("gallery and gallery_labels must be given together")
    data = parse_gallery(queries, query_labels, gallery, gallery_labels)
    keys, device = (
        _parse_cameras(data, query_cameras, gallery_cameras),
        parse_device(device, data.queries, data.gallery),
    )
    batches, average_precisions, first_ranks = list(_split_queries(data)), [], []
    with create_progress_bar("retrieval", sum(map(len, batches)) * len(data.gallery), progress) as progress_bar:
        for query_indices in batches:
            matches = _compute_match_cosines(data, keys, query_indices, device)
            has_match = matches[:, 0].isfinite()
            matches, query_indices = matches[has_match], query_indices[has_match.cpu()]
            thresholds, match_counts = matches - TIE_TOLERANCE, matches.isfinite().sum(1, keepdim=True)
            non_matches_above = _count_higher_non_matches(data, query_indices, thresholds, progress_bar.update)
            matches_above = (match_counts - torch.searchsorted(matches, thresholds)).double()  # 0 for the padding
            precisions = matches_above / (matches_above + non_matches_above).clamp_min_(1)
            average_precisions.append(precisions.sum(1) / match_counts[:, 0])
            first_ranks.append(non_matches_above.gather(1, match_counts - 1)[:, 0] + 1)
    first_rank = torch.cat(first_ranks)
    if len(first_rank) == 0:
        reason = "every label occurs once" if query_cameras is None else "no label occurs in two cameras"
        raise ValueError(f"no query has a match, because {reason}")
    cmc = tuple(int((first_rank <= rank).sum()) / len(first_rank) for rank in ranks)
    return RetrievalResult(torch.cat(average_precisions).mean().item(), cmc, len(first_rank))
