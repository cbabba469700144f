"""Tests of merging chains of duplicate classes."""

import numpy as np
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.arrays import ImageArray
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.review.corrections import compute_corrections
from fastloss.cli.review.decisions import Decisions
from fastloss.cli.review.findings import DuplicatePair


def merge_classes(**merged_names):
    dataset = IdentityDataset.from_class_names(ImageArray(np.zeros((6, 1, 1, 1), np.uint8), "x"), np.array([*"abbccc"]))
    merges = {DuplicatePair(*pair, pair[1], 0.9): name for pair, name in merged_names.items()}
    return compute_corrections(dataset, Decisions({}, merges)).merged_names


def test_compute_corrections_merges_chain_into_class_that_is_never_replaced():
    assert merge_classes(ab="a", bc="b") == {"b": "a", "c": "a"}


def test_compute_corrections_prefers_largest_class():
    assert merge_classes(ab="b", ac="c") == merge_classes(ab="b", bc="c", ac="a") == {"a": "c", "b": "c"}


def test_compute_corrections_raises_if_chain_merges_rejected_pair():
    with pytest.raises(InputError, match="'a', 'c' is rejected, but accepted pairs merge both into 'c'"):
        merge_classes(ab="b", bc="c", ac=None)
