"""Stores the names of a run's classes and images, so that --from can match them to a modified dataset."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.files import write_atomic

FILE_NAME = "names.npz"


class RunNames(NamedTuple):
    """The field names are the keys in names.npz."""

    classes: np.ndarray  # indexed by label
    images: np.ndarray  # indexed by sample; relative to DATA, so that the dataset can be moved
    held_out: np.ndarray  # the classes that are held out for verification

    @classmethod
    def from_dataset(cls, dataset: IdentityDataset, data_path: Path | None, held_out: np.ndarray) -> "RunNames":
        image_names = [
            dataset.images.get_name(index).removeprefix(str(data_path)) for index in dataset.image_indices.tolist()
        ]
        return cls(dataset.class_names.astype(str), np.array(image_names), held_out.astype(str))

    @classmethod
    def load(cls, run_directory: Path) -> "RunNames":
        path = run_directory / FILE_NAME
        if not path.is_file():
            raise InputError(
                f"{run_directory} has no {FILE_NAME}; "
                "if it contains a run, repeat that run's command with --resume to create the file"
            )
        with wrap_read_errors(path, "a run's class and image names"), np.load(path) as arrays:
            return cls(*(arrays[field] for field in cls._fields))

    def save(self, run_directory: Path) -> None:
        np.savez_compressed(stream := io.BytesIO(), classes=self.classes, images=self.images, held_out=self.held_out)
        write_atomic(run_directory / FILE_NAME, stream.getvalue())


def compute_index_mapping(old_names: np.ndarray, new_names: np.ndarray) -> np.ndarray:
    """Return the index in `new_names` of each of `old_names`, or -1 if it is absent."""
    order = new_names.argsort()
    indices = order[np.searchsorted(new_names, old_names, sorter=order).clip(max=len(new_names) - 1)]
    return np.where(new_names[indices] == old_names, indices, -1)
