"""Matches the images of a dataset with those of a saved run by name, wherever the dataset's root is."""

import os
from pathlib import Path

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.names import FILE_NAME, RunNames, compute_index_mapping


def _remove_common_prefix(names: np.ndarray, separator: str = "") -> np.ndarray:
    """Remove the prefix that all `names` share, up to its last `separator` if one is given."""
    name_list = names.tolist()
    first, last = min(name_list), max(name_list)
    length = next((index for index, character in enumerate(first) if character != last[index]), len(first))
    if separator:
        length = first.rfind(separator, 0, length) + 1
    return np.array([name[length:] for name in name_list])


def check_same_images(run_directory: Path, names: RunNames) -> None:
    """Raise `InputError` unless each sample has the image that it had in the run, because RepFace stores indices."""
    if not (run_directory / FILE_NAME).exists():  # The run is new, or from release 0.1.0.
        return
    saved_images = RunNames.load(run_directory).images
    differing_indices = np.flatnonzero(_remove_common_prefix(saved_images) != _remove_common_prefix(names.images))
    if len(differing_indices):
        index = differing_indices[0]
        raise InputError(
            f"the run in {run_directory} cannot resume with different images: sample {index} was "
            f"{saved_images[index]}, not {names.images[index]}; use --from to continue on a changed dataset"
        )


def compute_image_mapping(old_names: np.ndarray, new_names: np.ndarray) -> np.ndarray:
    """Return the index in `new_names` of each of `old_names`, or -1.

    A directory's images are named relative to it, but a table's with their root, as after `fastloss apply`.
    """
    relative_names = (_remove_common_prefix(names, os.sep) for names in (old_names, new_names))
    mappings = compute_index_mapping(old_names, new_names), compute_index_mapping(*relative_names)
    return max(mappings, key=lambda mapping: (mapping >= 0).sum())
