"""Tests of validation, with a backbone whose embeddings are the normalized pixels."""

import numpy as np
import pytest
from torch import nn

from fastloss.cli.readers.arrays import ImageArray
from fastloss.cli.readers.datasets import IdentityDataset, PairDataset
from fastloss.cli.readers.images import Shape
from fastloss.cli.trainer.backbones import PixelNormalizer
from fastloss.cli.trainer.encoder import Encoder
from fastloss.cli.trainer.runtime import Runtime
from fastloss.cli.trainer.validation import build_validator
from tests.cli.dataset_files import generate_images


def evaluate_pixel_backbone(dataset, mirror=False):
    """Return the accuracy, its standard deviation and the true accept rate."""
    encoder = Encoder(nn.Sequential(PixelNormalizer(), nn.Flatten()), Shape(8, 8, 3), mirror, Runtime())
    return tuple(build_validator("dataset", dataset, encoder.shape, far=0).evaluate_encoder(encoder).values())


def test_evaluate_encoder_on_identity_dataset():
    images, labels = generate_images(6, 3)
    assert evaluate_pixel_backbone(IdentityDataset.from_class_names(ImageArray(images, "x"), labels)) == (1, 0, 1)


def test_evaluate_encoder_on_pair_dataset():
    images, _ = generate_images(6, 3)
    anchors = (0, 1, 3, 4, 6, 7, 9, 10, 12, 13)
    image_indices = np.array([[anchor, anchor + offset] for anchor in anchors for offset in (1, 3)])
    image_indices[0] = 0, 17  # One of the ten genuine pairs is mislabeled.
    pairs = PairDataset("list", ImageArray(images, "x"), image_indices, np.tile([True, False], 10))
    assert evaluate_pixel_backbone(pairs) == pytest.approx((0.95, 0.15, 0.9))


def test_evaluate_encoder_with_mirror_is_invariant_to_horizontal_flip():
    images, _ = generate_images(4, 1)
    images_with_flips = ImageArray(np.concatenate([images, images[:, :, ::-1]]), "x")
    dataset = IdentityDataset.from_class_names(images_with_flips, np.arange(8) % 4)
    assert evaluate_pixel_backbone(dataset, mirror=True)[-1] == 1
    assert evaluate_pixel_backbone(dataset)[-1] < 1
