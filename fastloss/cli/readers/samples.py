"""A dataset of images or feature vectors, and its train/test split."""

from dataclasses import dataclass

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.images import ImageFiles

TRAIN, VALIDATION, TEST = range(3)


@dataclass(frozen=True)
class Samples:
    inputs: np.ndarray | ImageFiles  # features are [N, D], with NaN for missing values
    labels: np.ndarray
    splits: np.ndarray | None = None  # TRAIN, VALIDATION or TEST for each row, if the dataset defines a split
    person_ids: np.ndarray | None = None  # a random split keeps all rows of a person on the same side

    def split_indices(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training rows and of the test rows.

        Uses `splits` if it is set. Otherwise the test set is a random fifth of the people, or else of the rows.
        """
        hint = ""
        if self.splits is None:
            groups = np.arange(len(self.labels)) if self.person_ids is None else self.person_ids
            unique_groups, group_indices = np.unique(groups, return_inverse=True)
            num_groups = len(unique_groups)
            test_mask = np.isin(group_indices, np.random.default_rng(seed).permutation(num_groups)[: num_groups // 5])
            train_mask = ~test_mask
            if self.person_ids is not None:
                hint = f", from {num_groups} people; --person none splits by row instead"
        else:
            train_mask, test_mask = self.splits == TRAIN, self.splits == max(self.splits.max(), VALIDATION)
        if train_mask.sum() < 2 or not test_mask.any():
            raise InputError(f"too few rows: {train_mask.sum()} for training and {test_mask.sum()} for testing{hint}")
        return np.flatnonzero(train_mask), np.flatnonzero(test_mask)

    def describe_split(self) -> str:
        train_indices, test_indices = self.split_indices(0)
        text = f"{len(train_indices):,} training and {len(test_indices):,} test rows"
        if self.person_ids is None:
            return text
        if self.splits is None:
            return f"{text}, split by person ({len(np.unique(self.person_ids)):,} people)"
        overlap = np.isin(self.person_ids[test_indices], self.person_ids[train_indices]).mean()
        return f"{text} in the dataset's own split ({overlap:.0%} of the test rows are of people in the training set)"
