"""Synthetic labeled embeddings, and their dense float64 cosines."""

import numpy as np
from sklearn.metrics.pairwise import cosine_similarity


def make_embeddings(row_count, num_classes, noise=1.0, embedding_size=16, seed=0):
    rng = np.random.default_rng(seed)
    centers, labels = rng.normal(size=(num_classes, embedding_size)), rng.integers(num_classes, size=row_count)
    return (centers[labels] + noise * rng.normal(size=(row_count, embedding_size))).astype(np.float32), labels


def make_binary_codes(row_count, num_classes):
    """Returns codes with many equal cosines. Their norm is irrational, so rounding errors break those ties."""
    embeddings, labels = make_embeddings(row_count, num_classes, embedding_size=24)
    return np.sign(embeddings), labels


def compute_cosines(queries, gallery):
    """Cosines of binary codes are computed from exact dot products, which keeps their ties."""
    queries, gallery = queries.astype(np.float64), gallery.astype(np.float64)
    if (np.abs(queries) == 1).all():
        return queries @ gallery.T / queries.shape[1]
    return cosine_similarity(queries, gallery)
