"""Tests of reading insightface's pickled verification sets."""

import os
import pickle
import struct

import numpy as np
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.formats import read_pairs
from fastloss.cli.readers.images import Shape
from tests.cli.dataset_files import encode_png, generate_images, write_file

IMAGES, _ = generate_images(4, 1)
ENCODED_IMAGES = [encode_png(image) for image in IMAGES]


def assert_reads_reference_pairs(tmp_path, data):
    pairs = read_pairs(write_file(tmp_path / "lfw.bin", data))
    assert (pairs.image_indices.tolist(), pairs.is_genuine.tolist()) == ([[0, 1], [2, 3]], [True, False])
    assert np.array_equal([pairs.images.load_pixels(index, Shape(8, 8, 3)) for index in range(4)], IMAGES)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "contents",
    [
        (ENCODED_IMAGES, [True, False]),
        [ENCODED_IMAGES, np.array([1, 0])],
        (tuple(map(bytearray, ENCODED_IMAGES)), (True, False)),
        ([np.frombuffer(image, np.uint8)[:, None].copy() for image in ENCODED_IMAGES], list(np.array([True, False]))),
    ],
)
def test_read_bin_pairs_accepts_format_variant(tmp_path, contents, protocol):
    assert_reads_reference_pairs(tmp_path, pickle.dumps(contents, protocol))


def test_read_bin_pairs_reads_python_2_pickle(tmp_path):
    strings = b"".join(pickle.BINSTRING + struct.pack("<i", len(image)) + image for image in ENCODED_IMAGES)
    assert_reads_reference_pairs(tmp_path, b"\x80\x02](" + strings + b"e](\x88\x89e\x86.")


def test_read_bin_pairs_does_not_execute_code(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(InputError, match=r"lfw\.bin.*references \w+\.mkdir, which is not allowed"):
        assert_reads_reference_pairs(tmp_path, pickle.dumps(([MkdirOnUnpickle()], [])))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps((ENCODED_IMAGES, [True, False]))[:500], "truncated"),
        (b"", "Ran out of input"),
        (ENCODED_IMAGES[0], "PNG.*not a pickle"),
        (b"<!DOCTYPE html>", "DOCTYPE.*a failed download"),
        (pickle.dumps({"weight": 1}), "expected a list of images"),
        (pickle.dumps((ENCODED_IMAGES[:3], [True, False])), "3 images for 2 pairs"),
        (pickle.dumps((ENCODED_IMAGES, [3, 0])), "values other than true and false"),
        (pickle.dumps((ENCODED_IMAGES, np.array([1, 0], object))), "array of unsupported dtype"),
        (pickle.dumps(([*ENCODED_IMAGES[:3], b"?"], [True, False])), ":3 cannot be read as an image"),
    ],
)
def test_read_bin_pairs_rejects_invalid_file(tmp_path, data, message):
    with pytest.raises(InputError, match=rf"lfw\.bin.*{message}"):
        assert_reads_reference_pairs(tmp_path, data)
