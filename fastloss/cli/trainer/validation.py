"""Evaluates a backbone after each epoch, on identities that are not in the training set."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from fastloss import metrics
from fastloss.cli.errors import InputError
from fastloss.cli.evaluation.folds import compute_fold_accuracies
from fastloss.cli.progress import track_progress
from fastloss.cli.readers.datasets import IdentityDataset, PairDataset, RetrievalDataset, compute_pair_scores
from fastloss.cli.readers.images import ImageSource, Shape
from fastloss.cli.readers.splits import limit_eval_set
from fastloss.cli.trainer.encoder import Encoder

NUM_SAMPLED_PAIRS = 3000  # number of genuine pairs, and of impostor pairs, as in LFW

type ValidationSet = IdentityDataset | PairDataset | RetrievalDataset[IdentityDataset]


class Validator(ABC):
    """Computes fractions in [0, 1], whose keys are part of the keys in history.json."""

    titles: dict[str, str]  # of the metrics to print, by key; the last one is also plotted

    @abstractmethod
    def evaluate_encoder(self, encoder: Encoder) -> dict[str, float]: ...

    def format_metric(self, values: dict[str, float], key: str) -> str:
        return f"{values[key]:.2%}" + (f" +- {values['deviation']:.2%}" if key == "accuracy" else "")


def _check_images(images: ImageSource, indices: np.ndarray, shape: Shape) -> None:
    """Fail on an unreadable image now, not after the first epoch."""
    for index in track_progress(indices.tolist(), "checking images", len(indices)):
        images.load_pixels(index, shape)


def _summarize_verification(tar: float, scores: np.ndarray, is_genuine: np.ndarray) -> dict[str, float]:
    accuracies = compute_fold_accuracies(scores, is_genuine)
    return {"accuracy": float(accuracies.mean()), "deviation": float(accuracies.std()), "true_accepts": tar}


class PairListValidator(Validator):
    def __init__(self, dataset: PairDataset, shape: Shape, far: float) -> None:
        _check_images(dataset.images, np.arange(len(dataset.images)), shape)
        self.dataset, self.far = dataset, far
        self.titles = {"accuracy": "accuracy", "true_accepts": f"TAR at FAR {far:g}"}

    def evaluate_encoder(self, encoder: Encoder) -> dict[str, float]:
        scores = self.dataset.compute_scores(encoder.embed_images(self.dataset.images))
        (tar,) = metrics.evaluate_pairs(scores, self.dataset.is_genuine, far=[self.far]).tar
        return _summarize_verification(tar, scores, self.dataset.is_genuine)


class AllPairsValidator(Validator):
    """Uses all pairs for the true accept rate, and a fixed sample with equally many of each kind for the accuracy."""

    def __init__(self, name: str, dataset: IdentityDataset, shape: Shape, far: float) -> None:
        dataset = limit_eval_set(dataset)
        if not 1 < len(dataset.class_names) < len(dataset):
            raise InputError(f"{name} needs at least two classes, one of them with at least two images")
        _check_images(dataset.images, dataset.image_indices, shape)
        self.dataset, self.far = dataset, far
        self.titles = {"accuracy": "accuracy", "true_accepts": f"TAR at FAR {far:g}"}
        is_same_class, rng = dataset.labels[:, None] == dataset.labels, np.random.default_rng(0)
        flat_indices = [np.flatnonzero(np.triu(mask, 1)) for mask in (is_same_class, ~is_same_class)]
        num_pairs = min(NUM_SAMPLED_PAIRS, *map(len, flat_indices))
        sampled = np.stack([rng.choice(indices, num_pairs, replace=False) for indices in flat_indices], 1).ravel()
        self.pair_indices = np.stack(np.divmod(sampled, len(dataset)), 1)
        self.is_genuine = np.tile([True, False], num_pairs)

    def evaluate_encoder(self, encoder: Encoder) -> dict[str, float]:
        embeddings, device = (
            encoder.embed_images(self.dataset.images, self.dataset.image_indices),
            encoder.runtime.device,
        )
        (tar,) = metrics.evaluate_verification(embeddings, self.dataset.labels, far=[self.far], device=device).tar
        return _summarize_verification(tar, compute_pair_scores(embeddings, self.pair_indices), self.is_genuine)


class RetrievalValidator(Validator):
    def __init__(self, name: str, dataset: RetrievalDataset[IdentityDataset], shape: Shape) -> None:
        self.queries, self.gallery = dataset.queries, dataset.gallery
        self.titles = {"rank_1": "rank-1", "mean_average_precision": "mAP"}
        try:  # The labels and the cameras alone determine whether any query has a match.
            self._evaluate_embeddings(np.ones((len(self.queries), 1)), np.ones((len(self.gallery), 1)), None)
        except ValueError as error:
            raise InputError(f"the {name} cannot be evaluated: {error}") from error
        for split in (self.queries, self.gallery):
            _check_images(split.images, split.image_indices, shape)

    def _evaluate_embeddings(
        self, queries: np.ndarray, gallery: np.ndarray, device: torch.device | None
    ) -> metrics.RetrievalResult:
        has_cameras = self.queries.cameras is not None and self.gallery.cameras is not None
        return metrics.evaluate_retrieval(
            queries,
            self.queries.labels,
            gallery,
            self.gallery.labels,
            ranks=[1],
            query_cameras=self.queries.cameras if has_cameras else None,
            gallery_cameras=self.gallery.cameras if has_cameras else None,
            device=device,
        )

    def evaluate_encoder(self, encoder: Encoder) -> dict[str, float]:
        queries, gallery = (encoder.embed_images(s.images, s.image_indices) for s in (self.queries, self.gallery))
        result = self._evaluate_embeddings(queries, gallery, encoder.runtime.device)
        return {"rank_1": result.cmc[0], "mean_average_precision": result.mean_average_precision}


def build_validator(name: str, dataset: ValidationSet, shape: Shape, far: float) -> Validator:
    if isinstance(dataset, RetrievalDataset):
        return RetrievalValidator(name, dataset, shape)
    if isinstance(dataset, PairDataset):
        return PairListValidator(dataset, shape, far)
    return AllPairsValidator(name, dataset, shape, far)
