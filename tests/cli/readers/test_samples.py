"""Tests of the train/test split."""

import numpy as np
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.samples import Samples

ZEROS = np.zeros(30)


def test_split_indices_groups_by_person():
    train_indices, test_indices = Samples(ZEROS, ZEROS, person_ids=np.arange(30) // 3).split_indices(0)
    assert (len(train_indices), len(test_indices)) == (24, 6)
    assert not set(train_indices // 3) & set(test_indices // 3)


def test_split_indices_uses_predefined_split():
    samples = Samples(ZEROS, ZEROS, splits=np.array([0, 1, 2, 0]))
    assert [indices.tolist() for indices in samples.split_indices(0)] == [[0, 3], [2]]


def test_split_indices_rejects_empty_test_set():
    with pytest.raises(InputError, match="0 for testing"):
        Samples(ZEROS, ZEROS, splits=ZEROS).split_indices(0)
