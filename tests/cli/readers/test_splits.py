"""Tests of label flipping, held-out splits and subsampling."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastloss.cli.errors import InputError
from fastloss.cli.readers.arrays import ImageArray
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.splits import flip_labels, hold_out_classes, limit_eval_set


def build_dataset(labels):
    images = ImageArray(np.zeros((len(labels), 1, 1, 1), np.uint8), "x")
    return IdentityDataset.from_class_names(images, np.asarray(labels))


@given(st.integers(2, 9), st.floats(0, 0.99), st.integers(0, 9))
def test_flip_labels_changes_exact_fraction(num_classes, fraction, seed):
    dataset = build_dataset(np.arange(50) % num_classes)
    flipped = flip_labels(dataset, fraction, seed)
    assert (flipped.labels != np.arange(50) % num_classes).sum() == round(50 * fraction)
    assert np.array_equal(dataset.labels, np.arange(50) % num_classes)
    assert np.array_equal(flipped.labels, flip_labels(dataset, fraction, seed).labels)
    assert set(flipped.labels) <= set(range(num_classes))


def test_hold_out_classes_returns_disjoint_classes_with_genuine_pairs():
    names = np.concatenate([np.repeat(np.arange(30), 2), np.arange(30, 300)])
    train_set, eval_set = hold_out_classes(build_dataset(names))
    assert np.bincount(eval_set.labels).tolist() == [2, 2, 2]
    assert not set(train_set.class_names) & set(eval_set.class_names)
    assert sorted([*train_set.image_indices, *eval_set.image_indices]) == list(range(len(names)))
    assert np.array_equal(train_set.class_names[train_set.labels], names[train_set.image_indices])


def test_hold_out_classes_rejects_too_few_classes():
    with pytest.raises(InputError, match="pass --eval or --pairs"):
        hold_out_classes(build_dataset([0, 0, 1, 1, 2, 2]))


def test_limit_eval_set_caps_images_per_class():
    dataset = limit_eval_set(build_dataset(np.concatenate([np.zeros(7000, int), np.repeat(np.arange(1, 400), 20)])))
    assert np.bincount(dataset.labels).tolist() == [100] + [20] * 295
