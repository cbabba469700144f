"""Image decoding, and indexed collections of images."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fastloss.cli.errors import InputError, wrap_read_errors

# Some of these formats need a Pillow plugin. They are listed so that such a file is reported instead of skipped.
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
MAX_DEFAULT_SIZE = 112  # limit on the longer side of the default shape, in pixels


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_image_file(path: Path) -> bool:
    """Check the suffix of `path`, or the file's header if it has no suffix."""
    if path.suffix:
        return has_image_suffix(path.name)
    try:
        Image.open(path).close()
    except OSError:
        return False
    return True


def decode_image(data: bytes) -> Image.Image:
    """Decode `data` to 8 bits per channel, apply its EXIF orientation, and composite transparency over white."""
    try:
        image: Image.Image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    except UnidentifiedImageError:
        raise ValueError(f"Pillow does not recognize the format of its {len(data)} bytes") from None
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # 16-bit pixels, which convert() would clip instead of scaling
        return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def resize_image(image: Image.Image, shape: Shape) -> np.ndarray:
    """Resize `image`, and convert it to a uint8 array [height, width, channels]."""
    image = image.convert("L" if shape.channels == 1 else "RGB")
    return np.array(image.resize((shape.width, shape.height), Image.Resampling.BILINEAR)).reshape(shape)


class ImageSource(ABC):
    """An indexed collection of images."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_name(self, index: int) -> str:
        """Return the name that identifies the image in messages and reports, such as its path."""

    @abstractmethod
    def load_pixels(self, index: int, shape: Shape) -> np.ndarray:
        """Return the image as uint8 [height, width, channels]."""

    @abstractmethod
    def get_default_shape(self) -> Shape: ...


class EncodedImageSource(ImageSource):
    """Images that are stored in a file format such as JPEG or PNG."""

    @abstractmethod
    def read_bytes(self, index: int) -> bytes: ...

    def load_pixels(self, index: int, shape: Shape) -> np.ndarray:
        with wrap_read_errors(self.get_name(index), "an image"):
            return resize_image(decode_image(self.read_bytes(index)), shape)

    def get_default_shape(self) -> Shape:
        """Return the size of the first readable image, scaled down to fit `MAX_DEFAULT_SIZE`, with 3 channels."""
        errors = []
        for index in range(min(len(self), 100)):
            try:
                with wrap_read_errors(self.get_name(index), "an image"):
                    width, height = decode_image(self.read_bytes(index)).size
            except InputError as error:
                errors.append(error)
                continue
            scale = min(1.0, MAX_DEFAULT_SIZE / max(height, width))
            return Shape(max(1, round(height * scale)), max(1, round(width * scale)), 3)
        raise errors[0]


class ImageFiles(EncodedImageSource):
    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def get_name(self, index: int) -> str:
        return self.paths[index]

    def read_bytes(self, index: int) -> bytes:
        return Path(self.paths[index]).read_bytes()
