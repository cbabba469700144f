"""Tests of the synthetic glyph dataset."""

import numpy as np

from fastloss.cli.readers.images import Shape
from fastloss.cli.trainer.glyphs import generate_glyphs
from tests.cli.readers.helpers import load_all_pixels


def test_generate_glyphs_is_deterministic_with_disjoint_eval_classes():
    (train_set, eval_set), (repeated_train_set, _) = generate_glyphs(12, 4, 3), generate_glyphs(12, 4, 3)
    assert (np.bincount(train_set.labels).tolist(), len(eval_set)) == ([3] * 12, 12)
    assert not set(train_set.class_names) & set(eval_set.class_names)
    images = load_all_pixels(train_set, train_set.images.get_default_shape())
    assert np.array_equal(images, load_all_pixels(repeated_train_set, Shape(28, 28, 1)))
    assert (images.reshape(36, -1).max(1) > 128).all()
