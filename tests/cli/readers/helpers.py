"""A small reference dataset, and assertions for testing the dataset readers."""

import numpy as np
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.formats import read_identities
from fastloss.cli.readers.images import Shape
from fastloss.cli.readers.options import DataOptions
from tests.cli.dataset_files import generate_images

IMAGES, LABELS = generate_images(3, 2)
SHAPE = Shape(8, 8, 3)


def load_all_pixels(dataset, shape=SHAPE):
    return np.stack([dataset.images.load_pixels(index, shape) for index in dataset.image_indices])


def assert_reads_reference_dataset(path, **options):
    """Assert that the dataset at `path` has `IMAGES` and `LABELS`, and return it."""
    dataset, _ = read_identities(path, DataOptions(**options))
    assert dataset.images.get_default_shape() == SHAPE
    assert np.array_equal(dataset.labels, LABELS)
    assert np.array_equal(load_all_pixels(dataset), IMAGES)
    return dataset


def assert_read_fails(path, message):
    with pytest.raises(InputError, match=message):
        load_all_pixels(read_identities(path)[0])
