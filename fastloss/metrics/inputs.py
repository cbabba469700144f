"""Parses the arguments that the metrics share."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastloss.checks import check_float
from fastloss.ops.cosines import EmbeddingMatrix, check_gallery, select_device

type Rates = float | Iterable[float]
type Device = torch.device | str | None

# Cosines closer than this are tied. It exceeds the float64 rounding error, which varies with a row's index.
TIE_TOLERANCE = 1e-13


def convert_to_list(values: Any) -> list[Any]:
    """Converts a scalar, a tensor, an array or another iterable to a list of Python values."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) else [values]


def parse_rates(name: str, rates: Rates) -> list[float]:
    return [check_float(name, rate, 0, 1) for rate in convert_to_list(rates)]


def parse_device(device: Device, *matrices: EmbeddingMatrix) -> torch.device:
    """Defaults to the device of the inputs. The CPU replaces MPS, which has no float64."""
    device = select_device(*matrices) if device is None else torch.device(device)
    return torch.device("cpu") if device.type == "mps" else device


def create_progress_bar(description: str, pair_count: int, progress: bool | None) -> tqdm:
    disable = None if progress is None else not progress
    return tqdm(desc=description, total=pair_count, unit="pair", unit_scale=True, leave=False, delay=1, disable=disable)


def encode_labels(name: str, labels: Any, matrix: EmbeddingMatrix, codes: dict[Any, int]) -> Tensor:
    """Maps the label of each row of `matrix` to its index in `codes`, to which new labels are added."""
    array = labels if isinstance(labels, Tensor | np.ndarray) else np.asarray(labels, dtype=object)
    if tuple(array.shape) not in ((len(matrix),), (len(matrix), 1)):
        raise ValueError(
            f"{name} must have the shape [{len(matrix)}], one value for each row of {matrix.name}, "
            f"got {list(array.shape)}"
        )
    values = array.reshape(-1).tolist()
    for index, value in enumerate(values):
        if not isinstance(value, (int, str, bytes, np.bool_, Real)) or value != value:
            raise ValueError(f"{name}[{index}] must be a number or a string, and not missing, got {value!r}")
    return torch.from_numpy(np.array([codes.setdefault(value, len(codes)) for value in values], np.int64))


class LabeledGallery(NamedTuple):
    """Queries and a gallery, whose labels are CPU tensors of class indices."""

    queries: EmbeddingMatrix
    query_labels: Tensor
    gallery: EmbeddingMatrix
    gallery_labels: Tensor
    class_sizes: Tensor  # the number of gallery rows in each class; 0 for a class that only queries have


def parse_gallery(queries: Any, query_labels: Any, gallery: Any, gallery_labels: Any) -> LabeledGallery:
    """If `gallery` is None, the queries are also the gallery."""
    codes: dict[Any, int] = {}
    queries = EmbeddingMatrix("queries", queries)
    if len(queries) == 0:
        raise ValueError("queries is empty")
    query_labels = encode_labels("query_labels", query_labels, queries, codes)
    if gallery is None:
        return LabeledGallery(queries, query_labels, queries, query_labels, query_labels.bincount())
    gallery = EmbeddingMatrix("gallery", gallery)
    check_gallery(queries, gallery)
    gallery_labels = encode_labels("gallery_labels", gallery_labels, gallery, codes)
    class_sizes = gallery_labels.bincount(minlength=len(codes))
    if not class_sizes[query_labels].any():
        names = list(codes)
        raise ValueError(
            f"no query label occurs in gallery_labels; query_labels[0] is {names[query_labels[0]]!r}, and "
            f"gallery_labels[0] is {names[gallery_labels[0]]!r}"
        )
    return LabeledGallery(queries, query_labels, gallery, gallery_labels, class_sizes)
