"""A dataset wrapper that adds each sample's index, which RepFace's memory bank requires."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset


class IndexedDataset(Dataset[Any]):
    """A map-style dataset whose samples also contain their index.

    A tuple or list gets the index as its last item, a mapping gets it under `key`, and any other sample becomes
    `(sample, index)`. Wrap last, after any `Subset` or `ConcatDataset`, so that the indices run from 0 to `len() - 1`::

        dataset = IndexedDataset(ImageFolder(root, transform))
        head = RepFaceLoss(num_classes, 512, num_samples=len(dataset))
        for images, labels, indices in DataLoader(dataset, batch_size=128, shuffle=True):
            loss = head(backbone(images), labels, indices=indices)

    Args:
        dataset: any object with `__getitem__` and `__len__`.
        key: the key of the index in samples that are mappings.
    """

    def __init__(self, dataset: Any, key: str = "indices") -> None:
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        ):
            raise TypeError(
                f"dataset must be map-style, with __getitem__ and __len__, got {type(dataset).__name__}; "
                "an iterable dataset must yield each sample's index itself"
            )
        self.dataset = dataset
        self.key = key

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        index = self._normalize_index(index)
        return self._add_index(self.dataset[index], index)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Fetch a batch for `DataLoader`, with the wrapped dataset's `__getitems__` if it has one."""
        normalized_indices = [self._normalize_index(index) for index in indices]
        fetch_batch = getattr(self.dataset, "__getitems__", None)
        samples = (
            fetch_batch(normalized_indices) if fetch_batch else [self.dataset[index] for index in normalized_indices]
        )
        return [self._add_index(sample, index) for sample, index in zip(samples, normalized_indices, strict=True)]

    def _normalize_index(self, index: int) -> int:
        index, sample_count = operator.index(index), len(self)
        if not -sample_count <= index < sample_count:
            raise IndexError(f"index {index} is out of range for {sample_count} samples")
        return index % sample_count

    def _add_index(self, sample: Any, index: int) -> Any:
        if isinstance(sample, Mapping):
            if self.key in sample:
                raise ValueError(
                    f"the sample already has the key {self.key!r}; pass a different `key` to IndexedDataset"
                )
            return {**sample, self.key: index}
        return (*sample, index) if isinstance(sample, tuple | list) else (sample, index)


IndexedDataset.__module__ = "fastloss"  # pickles record this path, so use the public one
