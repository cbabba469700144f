"""Tests of image decoding."""

import io

import numpy as np
import pytest
from PIL import Image

from fastloss.cli.readers.images import Shape, decode_image, resize_image
from tests.cli.dataset_files import encode_png, generate_images

IMAGE = generate_images(3, 2)[0][0]
SHAPE = Shape(8, 8, 3)


def test_decode_image_applies_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise.
    assert np.array_equal(resize_image(decode_image(encode_png(np.rot90(IMAGE), exif=exif)), SHAPE), IMAGE)


def test_decode_image_scales_16_bit_pixels():
    expected = IMAGE[..., :1]
    data = encode_png(expected[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(resize_image(decode_image(data), Shape(8, 8, 1)), expected)


def test_decode_image_composites_transparency_over_white():
    rgba = np.zeros((8, 8, 4), np.uint8)
    rgba[2, :, 3] = 255
    assert resize_image(decode_image(encode_png(rgba)), SHAPE)[:4, 0, 0].tolist() == [255, 255, 0, 255]


@pytest.mark.parametrize(("mode", "file_format"), [("P", "GIF"), ("CMYK", "JPEG"), ("RGB", "WEBP"), ("RGB", "BMP")])
def test_decode_image_supports_color_mode(mode, file_format):
    stream = io.BytesIO()
    Image.new("RGB", (20, 30), (204, 51, 0)).convert(mode).save(stream, file_format)
    assert np.abs(resize_image(decode_image(stream.getvalue()), SHAPE) - np.array([204, 51, 0])).max() <= 2
