"""Validate the audit's embeddings and labels, and read the embeddings in batches."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.arrays import convert_to_tensor, encode_labels
from fastloss.checks import check_range
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.nn.validation import parse_int_vector

BATCH_SIZE = 4096  # embeddings held in memory at once
DEFAULT_IGNORE_INDEX = -100  # used when no head is given


def _parse_embeddings(embeddings: Any, head: MarginSoftmaxLoss | None) -> Tensor | np.ndarray:
    """Return `embeddings` as a tensor or an array [N, D]. A memory map is not copied."""
    if not hasattr(embeddings, "__array__"):
        raise TypeError(
            "embeddings must be a tensor, a NumPy array, a memory map or a pandas object, "
            f"got {type(embeddings).__name__}"
        )
    if not isinstance(embeddings, Tensor) and (embeddings := np.asanyarray(embeddings)).dtype == object:
        embeddings = np.array(embeddings.tolist())  # a column of vectors, or a DataFrame with nullable columns
    if not (embeddings.is_floating_point() if isinstance(embeddings, Tensor) else embeddings.dtype.kind == "f"):
        raise TypeError(f"embeddings must be floating-point, got {embeddings.dtype}")
    if embeddings.ndim != 2 or 0 in embeddings.shape:
        raise ValueError(f"embeddings must have shape [rows, embedding_size], got {list(embeddings.shape)}")
    if head is not None and embeddings.shape[1] != head.embedding_size:
        raise ValueError(f"embeddings must have shape [rows, {head.embedding_size}], got {list(embeddings.shape)}")
    return embeddings


class EmbeddingReader:
    """Reads the normalized embeddings of the samples whose label is not ignored.

    Attributes:
        row_count: the number of rows in `embeddings`, including ignored ones.
        row_indices: the row of each labeled sample in `embeddings`.
        class_ids: the caller's label value for each class.
        class_names: for string labels, the name of each class.
        labels: the class of each labeled sample, as an index into `class_ids`.
        class_sizes: the number of samples of each class.
        on_batch_read: called with the size of each batch of a full pass, after the batch is processed.
    """

    def __init__(self, embeddings: Any, labels: Any, head: MarginSoftmaxLoss | None, device: Any) -> None:
        self.embeddings = _parse_embeddings(embeddings, head)
        self.row_count: int = self.embeddings.shape[0]
        self.embedding_size: int = self.embeddings.shape[1]
        device_source = embeddings if head is None else head.weight
        self.device = torch.device(device or (device_source.device if isinstance(device_source, Tensor) else "cpu"))
        ignore_index = DEFAULT_IGNORE_INDEX if head is None else head.ignore_index
        labels, self.class_names = encode_labels("labels", labels, ignore_index)
        if head is not None and self.class_names is not None:
            raise TypeError("labels must be the head's integer class indices if head is given, got strings")
        labels = parse_int_vector("labels", labels.cpu(), torch.empty(self.row_count, 0, device="cpu"))
        is_ignored = labels == ignore_index
        check_range("labels", labels, torch.iinfo(torch.int64).max if head is None else head.num_classes, is_ignored)
        if is_ignored.all():
            raise ValueError("every label is ignored, so there is nothing to audit")
        self.row_indices = (~is_ignored).nonzero()[:, 0]
        if head is None:
            self.class_ids, self.labels = labels[self.row_indices].to(self.device).unique(return_inverse=True)
            if len(self.class_ids) < 2:
                only_class = (self.class_names or self.class_ids.tolist())[0]
                raise ValueError(f"labels must contain at least two classes, got only class {only_class!r}")
        else:
            self.class_ids = torch.arange(head.num_classes, device=self.device)
            self.labels = labels[self.row_indices].to(self.device)
        self.class_sizes = self.labels.bincount(minlength=len(self.class_ids))
        self.on_batch_read: Callable[[int], object] = lambda batch_size: None

    def __len__(self) -> int:
        return len(self.row_indices)

    def read_batches(self, samples: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of `samples`, which index `labels` and default to all, with their embeddings.

        The embeddings are float32 and L2-normalized. A zero row stays zero.
        """
        for batch in (torch.arange(len(self), device=self.device) if samples is None else samples).split(BATCH_SIZE):
            rows = self.row_indices[batch.cpu()]
            is_tensor = isinstance(self.embeddings, Tensor)
            x = convert_to_tensor("embeddings", self.embeddings[rows if is_tensor else rows.numpy()])
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            max_abs = x.abs().amax(1, keepdim=True)
            if not max_abs.isfinite().all():
                row_index = rows[~max_abs[:, 0].isfinite().cpu()][0]
                raise ValueError(f"embeddings[{row_index}] is not finite; to skip a row, set its label to ignore_index")
            yield batch, F.normalize((x / max_abs.masked_fill(max_abs == 0, 1)).to(self.device, torch.float32))
            if samples is None:
                self.on_batch_read(len(batch))
