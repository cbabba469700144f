"""Reads images and labels from a NumPy .npz file."""

from pathlib import Path

import numpy as np
from PIL import Image

from fastloss.cli.errors import InputError
from fastloss.cli.readers.binary_tables import read_npz_table
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.images import ImageSource, Shape, resize_image
from fastloss.cli.readers.labels import select_array_labels
from fastloss.cli.readers.npz import NpzArchive, open_npz
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.sources import LabelSource

TRAIN_KEYS = (("x_train", "y_train"), ("x", "y"), ("images", "labels"))
EVAL_KEYS = (("x_eval", "y_eval"), ("x_test", "y_test"), ("x_val", "y_val"))


class ImageArray(ImageSource):
    def __init__(self, array: np.ndarray, array_name: str) -> None:
        self.array = array  # uint8 [N, height, width, channels]
        self.array_name = array_name

    def __len__(self) -> int:
        return len(self.array)

    def get_name(self, index: int) -> str:
        return f"{self.array_name}[{index}]"

    def load_pixels(self, index: int, shape: Shape) -> np.ndarray:
        image = self.array[index]
        if image.shape == shape:
            return image
        return resize_image(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), shape)

    def get_default_shape(self) -> Shape:
        return Shape(*self.array.shape[1:])


def _convert_images(array: np.ndarray, name: str) -> np.ndarray:
    """Validate `array`, and convert it to uint8 [N, H, W, C]."""
    original_shape = array.shape
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[3] not in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in (1, 3) or not array.size:
        raise InputError(
            f"{name} has shape {original_shape}; expected [N, H, W], or [N, H, W, C] or [N, C, H, W] with C = 1 or 3"
        )
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} has dtype {array.dtype}; expected numeric pixels")
    min_value, max_value = array.min(), array.max()
    if not (min_value >= 0 and max_value <= 255):
        raise InputError(
            f"{name} has values from {min_value} to {max_value}; expected pixels from 0 to 255, or from 0 to 1"
        )
    # Pixels in [0, 1] can slightly exceed 1 after resampling.
    return np.rint(array * np.float32(255 if max_value < 2 else 1)).clip(max=255).astype(np.uint8)


def find_image_key(arrays: NpzArchive) -> str | None:
    """Return the name of the array of training images, if there is one."""
    return next((key for key, _ in TRAIN_KEYS if key in arrays and len(arrays.read_header(key)[0]) > 2), None)


def read_image_array(arrays: NpzArchive, key: str) -> ImageArray:
    array_name = arrays.get_qualified_name(key)
    return ImageArray(_convert_images(arrays[key], array_name), array_name)


def _read_dataset(arrays: NpzArchive, image_key: str, label_key: str, options: DataOptions) -> IdentityDataset:
    if label_key not in arrays:
        raise InputError(f"{arrays.path} has the array {arrays.stored_names[image_key]} but no {label_key}")
    images, labels = read_image_array(arrays, image_key), arrays[label_key]
    array_name = arrays.get_qualified_name(label_key)
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise InputError(
            f"{array_name} has shape {labels.shape}; expected one label for each of the {len(images)} images"
        )
    row_indices, class_names = select_array_labels(labels.ravel(), options, array_name)
    source = LabelSource(read_npz_table(arrays, image_key), arrays.stored_names[label_key])
    return IdentityDataset.from_class_names(images, class_names, row_indices, source)


def read_npz(path: Path, options: DataOptions) -> tuple[IdentityDataset, IdentityDataset | None]:
    """Return the training set, and the evaluation set if the file has one."""
    with open_npz(path) as arrays:
        train_keys, eval_keys = (
            next((keys for keys in choices if keys[0] in arrays), None) for choices in (TRAIN_KEYS, EVAL_KEYS)
        )
        if train_keys is None:
            expected = ", or ".join(" and ".join(key_pair) for key_pair in TRAIN_KEYS)
            raise InputError(f"{path} has the arrays {arrays.file.files}; expected {expected}")
        image_key, label_key = train_keys
        if options.label_column and (options.is_primary_file or options.label_column.lower() in arrays):
            label_key = options.label_column.lower()
        train_set = _read_dataset(arrays, image_key, label_key, options)
        if eval_keys is None:
            return train_set, None
        return train_set, _read_dataset(arrays, *eval_keys, options.adapt_to_other_file())
