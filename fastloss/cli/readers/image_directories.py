"""Reads an image directory with one subdirectory per class, or with the identities in the file names."""

import logging
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.file_search import walk_files
from fastloss.cli.readers.images import ImageFiles, has_image_suffix, is_image_file
from fastloss.cli.readers.labels import find_included_rows
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.reid import parse_file_names
from fastloss.cli.readers.sources import list_images

_SPLIT_DIRECTORY_PATTERN = re.compile(
    r"(.*[ _-])?(train(ing|val)?|val(id|idation)?|dev|test(ing)?|eval|query|gallery|probe|index)"
    r"([ _-]?(set|images|data|all))?",
    re.IGNORECASE,
)
RelativePath = tuple[str, ...]  # the components of a path below the dataset's root
logger = logging.getLogger(__name__)


def _find_images(root: Path) -> list[RelativePath]:
    image_paths: list[RelativePath] = []
    other_paths: list[RelativePath] = []
    for parts in walk_files(root):
        is_image = has_image_suffix(parts[-1]) or is_image_file(root.joinpath(*parts))
        (image_paths if is_image else other_paths).append(parts)
    if not image_paths:
        raise InputError(f"{root} contains no images; expected a directory of .jpg or .png files for each class")
    if other_paths:
        example_path = root.joinpath(*other_paths[0])
        logger.warning("Skipping %d files that are not images, such as %s", len(other_paths), example_path)
    return image_paths


def _check_class_directories(root: Path, image_paths: list[RelativePath], depth: int) -> None:
    """Raise `InputError` unless the directories at `depth` are evidently the classes."""
    deepest, names = max(image_paths, key=len), sorted({parts[depth - 1] for parts in image_paths})
    if len(deepest) > 3 and deepest[-4:-1] == tuple(deepest[-1][:3]):
        raise InputError(
            f"the directories of {root.joinpath(*deepest)} are the first characters of its name, not a class; "
            f"pass the table of labels, such as train.csv, with --images {root}"
        )
    if 2 * sum(bool(_SPLIT_DIRECTORY_PATTERN.fullmatch(name)) for name in names) >= len(names):
        raise InputError(
            f"the directories {', '.join(names[:5])} in {root.joinpath(*deepest[: depth - 1])} look like splits, not "
            f"classes; pass one of them or a table of labels, or pass --class-depth {depth} if they are classes"
        )
    if len(deepest) > depth + 1:
        raise InputError(
            f"{root.joinpath(*deepest)} could belong to the class {'/'.join(deepest[:depth])} (--class-depth {depth}) "
            f"or {'/'.join(deepest[:-1])} (--class-depth {len(deepest) - 1}); pass one of these options"
        )


def _read_directory_names(root: Path, image_paths: list[RelativePath], class_depth: int | None) -> np.ndarray:
    """Return each image's class, which is its directory `class_depth` levels below `root`."""
    # Extracting an archive often adds a single parent directory above the class directories.
    common_depth = len(Path(os.path.commonpath([Path(*image_paths[0][:-1]), Path(*image_paths[-1][:-1])])).parts)
    depth = common_depth + 1 if class_depth is None else class_depth
    if len(shallowest := min(image_paths, key=len)) <= depth:
        raise InputError(
            f"{root.joinpath(*shallowest)} is outside the class directories; "
            f"expected two or more classes, as {root.joinpath(*shallowest[: depth - 1], 'CLASS', 'IMAGE')}"
        )
    if class_depth is None:
        _check_class_directories(root, image_paths, depth)
    return np.array(["/".join(parts[min(common_depth, depth - 1) : depth]) for parts in image_paths])


def _check_identities_match_directories(root: Path, identities: np.ndarray, directory_names: np.ndarray) -> None:
    """Raise `InputError` if the directories mix identities, as directories of cameras or of splits do."""
    counts = Counter(zip(directory_names.tolist(), identities.tolist(), strict=True))
    majority_counts = {directory: count for (directory, _), count in reversed(counts.most_common())}
    if 2 * sum(majority_counts.values()) <= len(identities):
        raise InputError(
            f"the file names in {root} start with identities, as in Market-1501, but its directories mix those; "
            "pass the directory of one split, or pass --class-depth if the directories are the classes"
        )


def read_image_directory(root: Path, options: DataOptions, keep_distractors: bool = False) -> IdentityDataset:
    """Read the images under `root`, labeled by their directories, or by their names if there is only one directory.

    `options.class_depth` is optional if the class directories have no subdirectories.
    """
    image_paths = _find_images(root)
    images = ImageFiles([os.path.join(root, *parts) for parts in image_paths])
    fields = parse_file_names(images.paths) if options.class_depth is None else None
    if fields is not None and len({parts[:-1] for parts in image_paths}) == 1:
        class_names = fields.identities
        if (is_unlabeled := class_names == "").any():
            raise InputError(
                f"{images.paths[is_unlabeled.argmax()]} has no identity; expected a name such as 0002_c1s1_01.jpg"
            )
    else:
        class_names = _read_directory_names(root, image_paths, options.class_depth)
        if fields is not None:
            _check_identities_match_directories(root, fields.identities, class_names)
    row_indices, cameras = find_included_rows(class_names, options, root), None
    if fields is not None:
        is_skipped = fields.is_junk if keep_distractors else fields.is_junk | fields.is_distractor
        row_indices = row_indices[~is_skipped[row_indices]]
        if not len(row_indices):
            raise InputError(f"{root} contains only junk and distractor images")
        cameras = fields.cameras[row_indices]
        logger.info(
            f"{root}: the file names give {len(np.unique(cameras))} camera(s) for {len(row_indices):,} images; "
            f"skipped {is_skipped.sum():,} junk{'' if keep_distractors else ' or distractor'} image(s)."
        )
    source = list_images(root, images, class_names)
    return IdentityDataset.from_class_names(images, class_names[row_indices], row_indices, source, cameras)
