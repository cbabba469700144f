"""Tests of merging RepFace's suspects with the audit's."""

from types import SimpleNamespace

import numpy as np
import torch

from fastloss import Suspects
from fastloss.cli.readers.arrays import ImageArray
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.review.repface import RepFaceResult, merge_suspects

# Sample i has the label i // 3.
DATASET = IdentityDataset.from_class_names(ImageArray(np.zeros((18, 1, 1, 1), np.uint8), "x"), np.arange(18) // 3)


def build_suspects(*rows):
    return Suspects(*(torch.tensor(column) for column in zip(*rows, strict=True)))


def merge(training_set, repface_rows, audit_rows):
    duplicates = SimpleNamespace(pairs=torch.tensor([[3, 4]]))
    report = SimpleNamespace(suspects=build_suspects(*audit_rows), duplicates=duplicates)
    merged = merge_suspects(RepFaceResult(training_set, build_suspects(*repface_rows)), DATASET, report)
    return torch.stack(merged[:3], 1).tolist()


def test_merge_suspects_removes_duplicate_classes_and_adds_outliers():
    repface_rows = (3, 1, 2, 0.9), (12, 4, 3, 0.8), (4, 1, 5, 0.3)
    audit_rows = (4, 1, -1, 0.7), (5, 1, 2, 0.6), (0, 0, -1, 0.5)
    assert merge(DATASET, repface_rows, audit_rows) == [[3, 1, 2], [4, 1, 5], [0, 0, -1]]


def test_merge_suspects_maps_training_subset_and_covers_held_out_class():
    repface_rows = (0, 0, 4, 0.9), (3, 1, 0, 0.8)  # samples 3 and 6 of the dataset
    audit_rows = (1, 0, 2, 0.7), (6, 2, 0, 0.6)
    training_set = DATASET.select_samples(DATASET.labels > 0)
    assert merge(training_set, repface_rows, audit_rows) == [[3, 1, 5], [1, 0, 2], [6, 2, 0]]
