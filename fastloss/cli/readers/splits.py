"""Dataset transforms: synthetic label noise, subsampling and held-out splits."""

from dataclasses import replace

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.datasets import IdentityDataset

MAX_EVAL_IMAGES = 6000  # Verification scores all pairs, which is 18 million at this size.
MAX_EVAL_IMAGES_PER_CLASS = MAX_EVAL_IMAGES // 60


def flip_labels(dataset: IdentityDataset, fraction: float, seed: int) -> IdentityDataset:
    """Assign a random other class to `fraction` of the samples."""
    rng = np.random.default_rng(seed)
    labels, num_classes = dataset.labels.copy(), len(dataset.class_names)
    indices = rng.choice(len(dataset), round(fraction * len(dataset)), replace=False)
    labels[indices] = (labels[indices] + rng.integers(1, num_classes, len(indices))) % num_classes
    return replace(dataset, labels=labels)


def limit_eval_set(dataset: IdentityDataset) -> IdentityDataset:
    """Reduce a dataset larger than `MAX_EVAL_IMAGES` to its first classes, up to `MAX_EVAL_IMAGES_PER_CLASS` each."""
    if len(dataset) <= MAX_EVAL_IMAGES:
        return dataset
    order = dataset.labels.argsort(kind="stable")
    index_in_class = np.arange(len(dataset)) - np.searchsorted(dataset.labels[order], dataset.labels[order])
    return dataset.select_samples(order[index_in_class < MAX_EVAL_IMAGES_PER_CLASS][:MAX_EVAL_IMAGES])


def hold_out_classes(
    dataset: IdentityDataset, class_names: np.ndarray | None = None
) -> tuple[IdentityDataset, IdentityDataset]:
    """Split `dataset` by class into a training set and an evaluation set.

    By default, a deterministic tenth of the classes with at least two images is held out: at least 2, at most 300.
    `class_names` selects the classes that a previous run held out instead, because it was trained on all the others.
    """
    if class_names is not None:
        if (class_mask := np.isin(dataset.class_names.astype(str), class_names)).sum() < 2:
            raise InputError(
                "the dataset has fewer than two of the previous run's held-out classes; pass --eval or --pairs"
            )
        eval_mask = class_mask[dataset.labels]
    else:
        eligible_classes = np.flatnonzero(np.bincount(dataset.labels) > 1)
        if len(eligible_classes) < 4:
            raise InputError(
                f"only {len(eligible_classes)} classes have two or more images, too few to hold some out; "
                "pass --eval or --pairs"
            )
        num_held_out = np.clip(len(eligible_classes) // 10, 2, 300)
        held_out_classes = np.random.default_rng(0).choice(eligible_classes, num_held_out, replace=False)
        eval_mask = np.isin(dataset.labels, held_out_classes)
    return dataset.select_samples(~eval_mask), dataset.select_samples(eval_mask)
