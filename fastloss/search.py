"""Exact nearest-neighbor search by cosine, on the heads' top-k kernels."""

import torch
from torch import Tensor

from fastloss.arrays import TensorLike
from fastloss.checks import FLOATS, check_int, get_accumulation_dtype
from fastloss.ops.cosines import EmbeddingMatrix, check_gallery, select_device
from fastloss.ops.margin_softmax.args import ForwardArgs
from fastloss.ops.margin_softmax.backends import device_guard, get_backend, select_backend

QUERY_BATCH_SIZE = 2048
MAX_VIEW_ELEMENTS = 2**28  # of a gallery chunk that is read in place; it stays in the page cache for all queries
MAX_COPY_ELEMENTS = 2**24  # of a gallery chunk that must be converted, or copied to the device
MAX_WORKSPACE = 2**29


def _find_top_rows(x_normalized: Tensor, chunk: Tensor, chunk_start: int, k: int) -> tuple[Tensor, Tensor]:
    """Searches `chunk` as the weight of a head whose first class is `chunk_start`."""
    args = ForwardArgs(
        x_normalized=x_normalized,
        x_compute=x_normalized,
        labels=torch.full((len(x_normalized),), -1, device=chunk.device),
        weight=chunk,
        scale=x_normalized.new_ones(()),
        sampled_classes=None,
        mining_threshold=None,
        transform_parameters=None,
        backend=select_backend("auto", chunk, x_normalized.dtype, x_normalized.dtype) if chunk.is_cpu else "chunked",
        sub_centers=1,
        class_start=chunk_start,
        max_workspace=MAX_WORKSPACE,
        is_workspace_strict=False,
    )
    cosines, indices = get_backend(args.backend).find_top_classes(args, k)
    if (is_nan := cosines.isnan()).any():  # NaN ranks highest, so validation needs no pass of its own
        raise ValueError(f"gallery[{indices[is_nan][0]}] contains NaN or infinity, or its norm overflows")
    return cosines, indices


def search_gallery(queries: TensorLike, gallery: TensorLike, k: int) -> tuple[Tensor, Tensor]:
    """Finds the `k` gallery rows with the largest cosine to each query, without a queries x gallery matrix.

    Args:
        queries: [Q, embedding_size].
        gallery: [G, embedding_size]. A memory map may be larger than the memory; it is read once.
        k: the number of results for each query, from 1 to G.

    Returns:
        The cosines [Q, k] in descending order, and their row indices in `gallery`. They are on the device of the
        first input that is not on the CPU. The cosines are float64 if an input is, and float32 otherwise.
    """
    query_matrix, gallery_matrix = EmbeddingMatrix("queries", queries), EmbeddingMatrix("gallery", gallery)
    check_gallery(query_matrix, gallery_matrix)
    query_count, gallery_size = len(query_matrix), len(gallery_matrix)
    if (k := check_int("k", k, 1)) > gallery_size:
        raise ValueError(f"k must be at most the gallery size, {gallery_size}, got {k}")
    device = select_device(query_matrix, gallery_matrix)
    dtype = get_accumulation_dtype(query_matrix.dtype, gallery_matrix.dtype)
    view = gallery_matrix.view_as_tensor()
    max_elements = MAX_VIEW_ELEMENTS if view is not None and view.device == device else MAX_COPY_ELEMENTS
    chunk_size = max(k, max_elements // gallery_matrix.embedding_size)
    top_cosines = torch.empty(query_count, k, dtype=dtype, device=device)
    top_indices = torch.empty(query_count, k, dtype=torch.int64, device=device)
    with device_guard(device):
        for start in range(0, gallery_size if query_count else 0, chunk_size):
            stop = min(start + chunk_size, gallery_size)
            chunk = (gallery_matrix.read_rows(slice(start, stop)) if view is None else view[start:stop]).to(device)
            chunk = chunk if chunk.dtype in FLOATS else chunk.to(dtype)
            for batch_start in range(0, query_count, QUERY_BATCH_SIZE):
                batch = slice(batch_start, min(batch_start + QUERY_BATCH_SIZE, query_count))
                x_normalized = query_matrix.read_normalized(torch.arange(batch.start, batch.stop), device, dtype)
                cosines, indices = _find_top_rows(x_normalized, chunk, start, k)
                if start > 0:
                    cosines, order = torch.cat([top_cosines[batch], cosines], 1).sort(descending=True, stable=True)
                    indices = torch.cat([top_indices[batch], indices], 1).gather(1, order)
                top_cosines[batch], top_indices[batch] = cosines[:, :k], indices[:, :k]
    return top_cosines, top_indices
