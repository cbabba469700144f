"""Reads the 1:1 protocol of IJB-B and IJB-C, as distributed by insightface. A template is a set of images.

meta/ijbc_template_pair_label.txt    1 11065 1          two templates, and 1 if they show the same person
meta/ijbc_face_tid_mid.txt           1.jpg 1 69544      an image, its template, and its photo or video ("media")
meta/ijbc_name_5pts_score.txt        1.jpg x y ... 0.99 an image, five landmarks, and the face detector's confidence
loose_crop/1.jpg
"""

import contextlib
import logging
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import sparse

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.cells import NUMBER_PATTERN
from fastloss.cli.readers.column_names import IMAGE_NAMES
from fastloss.cli.readers.csv_parser import Row
from fastloss.cli.readers.datasets import PairDataset, compute_fold_order
from fastloss.cli.readers.dialect import Dialect
from fastloss.cli.readers.file_search import ImageFinder, is_visible
from fastloss.cli.readers.image_columns import find_columns_with_image_suffix, resolve_image_files
from fastloss.cli.readers.images import ImageFiles, Shape, decode_image, has_image_suffix, resize_image
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.pair_labels import PAIR_LABELS, check_pair_labels, split_pair_labels
from fastloss.cli.readers.tables import Table
from fastloss.cli.readers.text_tables import read_table

_TEMPLATE_LIST_NAME, _LANDMARK_LIST_NAME, _IMAGE_DIRECTORY_NAME = "tid_mid", "5pts_score", "loose_crop"
_NUM_DETECTION_LINES = 20
ALIGNED_SIZE = 112
# The eyes, the nose and the corners of the mouth in ArcFace's aligned crop, as x + iy.
ALIGNED_LANDMARKS = np.array(
    [38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j]
)
logger = logging.getLogger(__name__)


class TemplateProtocol(NamedTuple):
    table: Table  # the template list, with one row per image
    image_column: str
    pooling: sparse.csr_array  # [num_templates, num_images]
    pair_indices: np.ndarray  # [num_pairs, 2], of templates
    is_genuine: np.ndarray
    landmarks: np.ndarray | None  # [num_images, 5], as x + iy


class AlignedFaces(ImageFiles):
    """Faces that are mapped to `ALIGNED_LANDMARKS` by the least-squares similarity transform of their landmarks."""

    def __init__(self, paths: Sequence[str], landmarks: np.ndarray) -> None:
        super().__init__(paths)
        self.landmarks = landmarks

    def load_pixels(self, index: int, shape: Shape) -> np.ndarray:
        with wrap_read_errors(self.get_name(index), "an image with five landmarks"):
            # In Pillow's coordinates, pixel centers are at half-integers.
            source, target = self.landmarks[index] + (0.5 + 0.5j), ALIGNED_LANDMARKS + (0.5 + 0.5j)
            centered = source - source.mean()
            scale = np.vdot(centered, centered) / np.vdot(centered, target)  # the rotation and scale of the inverse
            offset = source.mean() - scale * target.mean()
            matrix = (scale.real, -scale.imag, offset.real, scale.imag, scale.real, offset.imag)
            image = decode_image(self.read_bytes(index)).convert("RGB")
            size = (ALIGNED_SIZE, ALIGNED_SIZE)
            return resize_image(image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR), shape)

    def get_default_shape(self) -> Shape:
        return Shape(ALIGNED_SIZE, ALIGNED_SIZE, 3)


def is_template_list(path: Path) -> bool:
    return _TEMPLATE_LIST_NAME in path.name.lower()


def reject_template_list(path: Path, options: DataOptions) -> None:
    """Raise `InputError` if the labels would be detected in a template list, which has no identities."""
    if is_template_list(path) and options.label_column is None:
        raise InputError(
            f"{path} lists templates, and a person can have several; pass the list of template pairs as --pairs, "
            "or treat the templates as classes with --label 'column 2'"
        )


def _find_metadata_file(reference: Path, directories: Sequence[Path], name_part: str) -> Path | None:
    """Return the file with `name_part` in its name that belongs to the same dataset (ijbb, ijbc) as `reference`."""

    def get_dataset_name(path: Path) -> str | None:
        return match[1] if (match := re.search(r"ijb[_-]?([abc])", path.name.lower())) else None

    for directory in filter(Path.is_dir, directories):
        paths = [
            path
            for path in sorted(directory.glob(f"*{name_part}*", case_sensitive=False))
            if is_visible(path.name) and len({get_dataset_name(path), get_dataset_name(reference)} - {None}) < 2
        ]
        if len(paths) > 1:
            raise InputError(f"both {paths[0]} and {paths[1]} could belong to {reference}; see --templates")
        if paths:
            return paths[0]
    return None


def find_template_list(pair_path: Path, root: Path | None, options: DataOptions) -> Path | None:
    """Return the template list if `pair_path` lists pairs of templates, or None if it lists pairs of samples."""
    with wrap_read_errors(pair_path, "a pair list in UTF-8"), pair_path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, _NUM_DETECTION_LINES))
    rows = [re.findall(r'[^\s,;|"]+', line) for line in lines]
    has_images = any(has_image_suffix(word) for words in rows for word in words)
    # A line of LFW's list also has two numbers, but starts with a name.
    has_id_pairs = any(
        len(words) > 2 and all(NUMBER_PATTERN.fullmatch(word) or word.lower() in PAIR_LABELS for word in words[:3])
        for words in rows
    )
    if has_images or not has_id_pairs:
        return None
    directories = [pair_path.parent, pair_path.parent / "meta", *([root.parent / "meta", root.parent] if root else [])]
    template_path = options.templates or _find_metadata_file(pair_path, directories, _TEMPLATE_LIST_NAME)
    context = " ".join([pair_path.name, *lines, root.name if root else ""]).lower()
    if template_path is None and re.search(rf"template|(?<![a-z])tid|ijb|{_IMAGE_DIRECTORY_NAME}", context):
        raise InputError(
            f"{pair_path} seems to list pairs of templates; pass the list of their images, "
            "such as ijbc_face_tid_mid.txt, as --templates"
        )
    return template_path


def _starts_with_number_row(rows: list[Row]) -> bool:
    return any(map(NUMBER_PATTERN.fullmatch, rows[0].cells))


def _read_id_pairs(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the template IDs of each pair, [num_pairs, 2], and whether it is genuine."""
    # IJB-C has 15.7 million pairs, too many for a table of strings, so the published format is parsed by NumPy.
    with contextlib.suppress(ValueError):
        rows = np.loadtxt(path, np.int32, ndmin=2, encoding="utf-8-sig")
        if rows.shape[1] == 3 and np.isin(rows[:, 2], (0, 1)).all():
            check_pair_labels(is_genuine := rows[:, 2] == 1, path)
            return rows[:, :2], is_genuine
    text_table = read_table(path, Dialect(), _starts_with_number_row)
    logger.info(text_table.parse_summary)
    table, is_genuine = split_pair_labels(text_table)
    if len(columns := list(filter(table.is_numeric, table.columns))) != 2:
        raise InputError(f"{path} has {len(columns)} column(s) of template IDs; expected 2")
    return np.column_stack([_parse_ids(table, column) for column in columns]), is_genuine


def _parse_ids(table: Table, column: str) -> np.ndarray:
    values = table.parse_numbers(column)
    if not (is_integer := values == np.floor(values)).all():
        raise table.make_cell_error(column, int(is_integer.argmin()), "expected an integer ID")
    return values.astype(np.int64)


def _read_template_list(path: Path) -> tuple[Table, str, np.ndarray, np.ndarray]:
    """Return the table, its image column, and each image's template ID and media ID."""
    table = read_table(path, Dialect(), _starts_with_number_row)
    image_columns = [*table.match_columns(IMAGE_NAMES), *find_columns_with_image_suffix(table), *table.columns]
    template_columns = table.match_columns(["templateid", "template", "tid", "column2"])
    media_columns = table.match_columns(["mediaid", "media", "mid", "sightingid", "column3"])
    if not (template_columns and media_columns) or image_columns[0] in (template_columns[0], media_columns[0]):
        raise InputError(f"{path} must have the columns image, template_id and media_id, in that order if unnamed")
    return table, image_columns[0], _parse_ids(table, template_columns[0]), _parse_ids(table, media_columns[0])


def _read_detections(path: Path, image_names: Sequence[str]) -> np.ndarray:
    """Return [num_images, 11]: the coordinates of five landmarks, and the confidence."""
    with wrap_read_errors(path, "a list of image names, each with five landmarks and a confidence"):
        names = np.loadtxt(path, object, usecols=0, ndmin=1, encoding="utf-8-sig")
        values = np.loadtxt(path, usecols=range(1, 12), ndmin=2, encoding="utf-8-sig")
        row_by_name = {name: row_index for row_index, name in enumerate(names)}
        if missing := [name for name in image_names if name not in row_by_name]:
            raise ValueError(f"it does not list {missing[0]}")
    return values[[row_by_name[name] for name in image_names]]


def read_template_protocol(pair_path: Path, template_path: Path) -> TemplateProtocol:
    """A template is the sum over its media of their mean embedding, so that a video counts as much as a photo."""
    table, image_column, template_ids, media_ids = _read_template_list(template_path)
    unique_ids, template_indices = np.unique(template_ids, return_inverse=True)
    _, media_indices, media_sizes = np.unique(
        np.column_stack([template_indices, media_ids]), axis=0, return_inverse=True, return_counts=True
    )
    weights, landmarks = 1 / media_sizes[media_indices.ravel()], None
    if landmark_path := _find_metadata_file(template_path, [template_path.parent], _LANDMARK_LIST_NAME):
        detections = _read_detections(landmark_path, table.columns[image_column])
        weights, landmarks = weights * detections[:, 10], detections[:, 0:10:2] + 1j * detections[:, 1:10:2]
        logger.info(f"{landmark_path}: images are weighted by the face detector's confidence.")
    pooling = sparse.csr_array((weights, (template_indices, np.arange(len(table)))))

    id_pairs, is_genuine = _read_id_pairs(pair_path)
    pair_indices = np.searchsorted(unique_ids[:-1], id_pairs).astype(np.int32)
    if len(unknown_ids := id_pairs[unique_ids[pair_indices] != id_pairs]):
        raise InputError(f"{pair_path} has the template {unknown_ids[0]}, which {template_path} does not list")
    logger.info(
        f"{pair_path}: {len(id_pairs):,} pairs of the {len(unique_ids):,} templates in {template_path} "
        f"({len(table):,} images)."
    )
    return TemplateProtocol(table, image_column, pooling, pair_indices, is_genuine, landmarks)


def read_template_pairs(pair_path: Path, template_path: Path, root: Path | None) -> PairDataset:
    """Read the protocol with its images. Those in loose_crop/ are aligned if their landmarks are listed."""
    protocol = read_template_protocol(pair_path, template_path)
    parent = root or pair_path.parent
    candidates = [parent / _IMAGE_DIRECTORY_NAME, *([] if root else [parent.resolve().parent / _IMAGE_DIRECTORY_NAME])]
    root = next(filter(Path.is_dir, candidates), parent)
    images = resolve_image_files(protocol.table, protocol.image_column, ImageFinder(root, "--pairs-root"))
    if protocol.landmarks is not None and root.absolute().name == _IMAGE_DIRECTORY_NAME:
        logger.info(f"{root}: faces are aligned by their five landmarks.")
        images = AlignedFaces(images.paths, protocol.landmarks)
    order = compute_fold_order(protocol.is_genuine)
    return PairDataset(
        str(pair_path), images, protocol.pair_indices[order], protocol.is_genuine[order], protocol.pooling
    )
