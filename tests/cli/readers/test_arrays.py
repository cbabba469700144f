"""Tests of reading images and labels from an .npz file."""

import numpy as np
import pytest

from fastloss.cli.readers.formats import read_identities
from tests.cli.dataset_files import write_file
from tests.cli.readers.helpers import (
    IMAGES,
    LABELS,
    assert_read_fails,
    assert_reads_reference_dataset,
    load_all_pixels,
)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES, "y_train": LABELS.astype(np.uint8)},
        {"X": IMAGES.transpose(0, 3, 1, 2), "y": LABELS[:, None] + 1},
        {"images": IMAGES / 255, "labels": LABELS * 1000.0},
        {"x": IMAGES.astype(np.float32), "y": np.array(["ann", "bo", "cy"])[LABELS]},
        {"x": IMAGES.astype(np.int64), "y": np.array([b"a", b"b", "é".encode()])[LABELS]},
    ],
)
def test_read_npz_accepts_format_variant(tmp_path, arrays):
    np.savez(tmp_path / "set.npz", **arrays)
    assert_reads_reference_dataset(tmp_path / "set.npz")


def test_read_npz_scales_unit_range_pixels_that_slightly_exceed_1(tmp_path):
    np.savez(tmp_path / "set.npz", x=[[[0, 0.2], [1, 1.02]]], y=[0])
    assert read_identities(tmp_path / "set.npz")[0].images.array.ravel().tolist() == [0, 51, 255, 255]


def test_read_npz_reads_grayscale_images_and_eval_set(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=IMAGES[..., 0], y=LABELS, x_eval=IMAGES[:2, ..., 1], y_eval=[7, 9])
    train_set, eval_set = read_identities(tmp_path / "a.npz")
    assert train_set.images.get_default_shape() == (8, 8, 1)
    assert eval_set.class_names.tolist() == [7, 9]
    assert np.array_equal(load_all_pixels(eval_set), IMAGES[:2, ..., [1, 1, 1]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": IMAGES}, r"has the arrays \['arr_0'\]; expected x_train and y_train"),
        ({"x": IMAGES}, "has the array x but no y"),
        ({"x": IMAGES.reshape(6, -1), "y": LABELS}, r"set.npz:x has shape \(6, 192\)"),
        ({"x": IMAGES / 127.5 - 1, "y": LABELS}, "expected pixels from 0 to 255"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "expected pixels from 0 to 255"),
        ({"x": IMAGES, "y": np.eye(3)[LABELS]}, "one label for each of the 6 images"),
        ({"x": IMAGES, "y": LABELS - 1}, "image 0 has the label -1"),
        ({"x": IMAGES, "y": LABELS / 2}, "image 2 has the label 0.5"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "set.npz:y cannot be read.*numbers or strings.*Object arrays"),
    ],
)
def test_read_npz_rejects_invalid_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    assert_read_fails(tmp_path / "set.npz", message)


def test_read_npz_rejects_truncated_file(tmp_path):
    np.savez(tmp_path / "set.npz", x=IMAGES, y=LABELS)
    write_file(tmp_path / "truncated.npz", (tmp_path / "set.npz").read_bytes()[:-40])
    assert_read_fails(tmp_path / "truncated.npz", "truncated.npz cannot be read as an .npz file")
