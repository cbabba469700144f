"""The dataset types that the readers return: labeled images, labeled embeddings, and evaluation protocols."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from fastloss.cli.readers.cells import encode_labels
from fastloss.cli.readers.images import ImageSource
from fastloss.cli.readers.pair_labels import check_pair_labels
from fastloss.cli.readers.sources import LabelSource

NUM_FOLDS = 10  # of a pair list, as in LFW
_PAIRS_PER_CHUNK = 4096


def _renumber_classes(labels: np.ndarray, class_names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `labels` and `class_names` without the classes that have no sample."""
    kept_classes, labels = np.unique(labels, return_inverse=True)
    return labels, class_names[kept_classes]


@dataclass(frozen=True)
class IdentityDataset:
    """Labeled images. Sample i is image `image_indices[i]`, and its class is `class_names[labels[i]]`."""

    images: ImageSource
    image_indices: np.ndarray
    labels: np.ndarray
    class_names: np.ndarray
    source: LabelSource | None = None
    cameras: np.ndarray | None = None  # int64, one for each sample

    @classmethod
    def from_class_names(
        cls,
        images: ImageSource,
        sample_class_names: np.ndarray,
        image_indices: np.ndarray | None = None,
        source: LabelSource | None = None,
        cameras: np.ndarray | None = None,
    ) -> Self:
        if image_indices is None:
            image_indices = np.arange(len(images))
        return cls(images, image_indices, *encode_labels(sample_class_names), source, cameras)

    @property
    def row_indices(self) -> np.ndarray:
        """The row of each sample in `source.table`."""
        return self.image_indices

    def __len__(self) -> int:
        return len(self.image_indices)

    def select_samples(self, selection: np.ndarray) -> Self:
        """Return the subset given by `selection`, a mask or an index array, with its classes renumbered from 0."""
        return type(self)(
            self.images,
            self.image_indices[selection],
            *_renumber_classes(self.labels[selection], self.class_names),
            self.source,
            None if self.cameras is None else self.cameras[selection],
        )


@dataclass(frozen=True)
class EmbeddingDataset:
    """Labeled embeddings. Sample i is `embeddings[i]`, and has the index `row_indices[i]` in `source` and `images`."""

    embeddings: np.ndarray
    row_indices: np.ndarray
    labels: np.ndarray
    class_names: np.ndarray
    source: LabelSource
    cameras: np.ndarray | None = None
    images: ImageSource | None = None

    def __len__(self) -> int:
        return len(self.row_indices)

    def select_samples(self, selection: np.ndarray) -> Self:
        """Return the subset given by `selection`, a mask or an index array, with its classes renumbered from 0."""
        return type(self)(
            self.embeddings[selection],
            self.row_indices[selection],
            *_renumber_classes(self.labels[selection], self.class_names),
            self.source,
            None if self.cameras is None else self.cameras[selection],
            self.images,
        )


@dataclass(frozen=True)
class RetrievalDataset[Dataset: (IdentityDataset, EmbeddingDataset)]:
    """Queries and a gallery that have the same `class_names`, so that their labels are comparable."""

    queries: Dataset
    gallery: Dataset

    @classmethod
    def from_datasets(cls, queries: Dataset, gallery: Dataset) -> Self:
        """Renumber the classes of two datasets, which are matched by name."""
        query_names, gallery_names = queries.class_names.astype(str), gallery.class_names.astype(str)
        class_names = np.union1d(query_names, gallery_names)
        query_labels = np.searchsorted(class_names, query_names)[queries.labels]
        gallery_labels = np.searchsorted(class_names, gallery_names)[gallery.labels]
        return cls(
            replace(queries, labels=query_labels, class_names=class_names),
            replace(gallery, labels=gallery_labels, class_names=class_names),
        )


def compute_fold_order(is_genuine: np.ndarray) -> np.ndarray:
    """Return a permutation of the pairs: stratified by fold if the list is sorted by label, else the identity."""
    if np.count_nonzero(np.diff(is_genuine)) != 1:
        return np.arange(len(is_genuine))
    counts = (is_genuine == is_genuine[0]).sum(), (is_genuine != is_genuine[0]).sum()
    return np.concatenate([np.arange(count) * NUM_FOLDS // count for count in counts]).argsort(kind="stable")


def _compute_inverse_norms(vectors: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(np.einsum("nd,nd->n", vectors, vectors)).clip(min=1e-12)


def compute_pair_scores(
    embeddings: np.ndarray, pair_indices: np.ndarray, pooling: sparse.csr_array | None = None
) -> np.ndarray:
    """Return the cosine of each pair of embeddings in `pair_indices`, [P, 2].

    With `pooling`, [T, N], the pairs are of T templates, each a weighted sum of the N normalized embeddings.
    """
    vectors = np.asarray(embeddings, dtype=np.float32)
    if pooling is not None:
        vectors = (pooling * _compute_inverse_norms(vectors)).astype(np.float32).tocsr() @ vectors
    inverse_norms, scores = _compute_inverse_norms(vectors), np.empty(len(pair_indices), np.float32)
    for start in range(0, len(scores), _PAIRS_PER_CHUNK):
        first, second = pair_indices[start : start + _PAIRS_PER_CHUNK].T
        dot_products = np.einsum("pd,pd->p", vectors[first], vectors[second])
        scores[start : start + _PAIRS_PER_CHUNK] = dot_products * inverse_norms[first] * inverse_norms[second]
    return scores


@dataclass(frozen=True)
class PairDataset:
    """Verification pairs. A genuine pair has two images of the same identity; the others are impostor pairs."""

    name: str
    images: ImageSource
    image_indices: np.ndarray  # [num_pairs, 2]; indices of templates if `pooling` is set
    is_genuine: np.ndarray  # bool [num_pairs]
    pooling: sparse.csr_array | None = None  # [num_templates, num_images], the weight of each image in each template

    def __post_init__(self) -> None:
        check_pair_labels(self.is_genuine, self.name)

    def compute_scores(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the cosine of each pair, given one embedding for each of `images`."""
        return compute_pair_scores(embeddings, self.image_indices, self.pooling)
