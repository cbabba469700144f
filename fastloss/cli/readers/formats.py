"""Reads datasets and pair lists. The path determines the format."""

import logging
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.arrays import read_npz
from fastloss.cli.readers.bin_pairs import read_bin_pairs
from fastloss.cli.readers.binary_tables import BINARY_SUFFIXES
from fastloss.cli.readers.column_names import SPLIT_NAMES
from fastloss.cli.readers.datasets import EmbeddingDataset, IdentityDataset, PairDataset, RetrievalDataset
from fastloss.cli.readers.embedding_tables import read_embedding_dataset
from fastloss.cli.readers.embeddings import find_embedding_fields
from fastloss.cli.readers.image_directories import read_image_directory
from fastloss.cli.readers.label_lists import read_label_list
from fastloss.cli.readers.labels import report_placeholder_classes
from fastloss.cli.readers.npz import open_npz
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.pair_lists import read_pair_list
from fastloss.cli.readers.recordio import read_recordio
from fastloss.cli.readers.reid import SplitDirectories, find_split_directories
from fastloss.cli.readers.templates import find_template_list, read_template_pairs

_TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", "", ".parquet", ".pq")
_RETRIEVAL_SPLITS = ("query", "gallery")
_DEFAULT_OPTIONS = DataOptions()
logger = logging.getLogger(__name__)


def _check_exists(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist")


def _find_split_directories(path: Path, options: DataOptions) -> SplitDirectories | None:
    return find_split_directories(path) if path.is_dir() and options.class_depth is None else None


def _read_images(path: Path, options: DataOptions) -> tuple[IdentityDataset, IdentityDataset | None]:
    if (path / "train.rec").exists():
        path = path / "train.rec"
    if splits := _find_split_directories(path, options):
        if splits.train is None:
            raise InputError(f"{path} has queries and a gallery, but no training set; pass one of its directories")
        logger.info(f"{path} has the layout of Market-1501; its training set is {splits.train}.")
        path = splits.train
    if path.is_dir():
        return read_image_directory(path, options), None
    match path.suffix.lower():
        case ".npz":
            return read_npz(path, options)
        case ".rec":
            return read_recordio(path, options), None
        case suffix if suffix in _TABLE_SUFFIXES:
            return read_label_list(path, options), None
    raise InputError(
        f"{path} is not an image directory, a .txt, .csv or Parquet table, an .npz file or a RecordIO .rec file"
    )


def _read_splits(dataset: IdentityDataset | EmbeddingDataset) -> np.ndarray:
    """Return the lowercase value of the split column for each sample, or an empty array if there is no such column."""
    if dataset.source is None or not (columns := dataset.source.table.match_columns(SPLIT_NAMES)):
        return np.array([], dtype=str)
    return np.char.lower(np.array(dataset.source.table.columns[columns[0]])[dataset.row_indices])


def _report_contents(dataset: IdentityDataset | EmbeddingDataset, path: Path) -> None:
    if len(split_names := np.unique(_read_splits(dataset))) > 1:
        logger.warning(f"{path}: the rows of the splits {', '.join(split_names[:5])} are read as one dataset")
    report_placeholder_classes(dataset.labels, dataset.class_names, path)


def read_identities(
    path: Path, options: DataOptions = _DEFAULT_OPTIONS
) -> tuple[IdentityDataset, IdentityDataset | None]:
    """Return the labeled training images at `path`, and the evaluation set that is bundled with them, if any."""
    _check_exists(path)
    dataset, eval_set = _read_images(path, options)
    splits = _read_splits(dataset)
    if np.isin(_RETRIEVAL_SPLITS, splits).all() and not (is_held_out := np.isin(splits, _RETRIEVAL_SPLITS)).all():
        logger.info(f"{path}: {is_held_out.sum():,} query and gallery rows are not in the training set.")
        dataset = dataset.select_samples(~is_held_out)
    _report_contents(dataset, path)
    return dataset, eval_set


def has_embeddings(path: Path, options: DataOptions = _DEFAULT_OPTIONS) -> bool:
    _check_exists(path)
    if options.embeddings is not None:
        return True
    is_binary_table = path.is_file() and path.suffix.lower() in BINARY_SUFFIXES
    return is_binary_table and bool(options.embedding_column or find_embedding_fields(path))


def _read_all_rows(path: Path, options: DataOptions) -> IdentityDataset | EmbeddingDataset:
    return read_embedding_dataset(path, options) if has_embeddings(path, options) else _read_images(path, options)[0]


def read_dataset(path: Path, options: DataOptions = _DEFAULT_OPTIONS) -> IdentityDataset | EmbeddingDataset:
    """Return the labeled embeddings at `path` if there are any, else the labeled images."""
    dataset = _read_all_rows(path, options)
    _report_contents(dataset, path)
    return dataset


def _may_have_split_column(path: Path) -> bool:
    """Check the header of a table, so that a large table without splits is not read twice."""
    with wrap_read_errors(path, "a table"):
        match BINARY_SUFFIXES.get(path.suffix.lower()):
            case ".npz":
                with open_npz(path) as arrays:
                    header = " ".join(arrays.stored_names).encode()
            case ".parquet":
                header = " ".join(pq.read_schema(path).names).encode()
            case _:
                with path.open("rb") as file:
                    header = file.read(4096)
    return bool(re.search(rf"\b({'|'.join(SPLIT_NAMES)})\b".encode(), header, re.IGNORECASE))


def read_retrieval(path: Path, options: DataOptions = _DEFAULT_OPTIONS) -> RetrievalDataset | None:
    """Return the queries and the gallery at `path`, or None if it does not define them."""
    _check_exists(path)
    if path.is_dir():
        directories = None if options.embeddings else _find_split_directories(path, options)
        if directories is None or directories.query is None or directories.gallery is None:
            return None
        options = options.adapt_to_other_file()
        return RetrievalDataset.from_datasets(
            read_image_directory(directories.query, options),
            read_image_directory(directories.gallery, options, keep_distractors=True),
        )
    if not _may_have_split_column(path):
        return None
    dataset = _read_all_rows(path, options)
    if not np.isin(_RETRIEVAL_SPLITS, splits := _read_splits(dataset)).all():
        return None
    queries, gallery = (dataset.select_samples(splits == name) for name in _RETRIEVAL_SPLITS)
    return RetrievalDataset.from_datasets(queries, gallery)


def read_pairs(path: Path, root: Path | None = None, options: DataOptions | None = None) -> PairDataset:
    """Read a pair list or an insightface .bin file. `root` is the directory of the list's images."""
    if path.suffix.lower() == ".bin":
        return read_bin_pairs(path)
    if template_path := find_template_list(path, root, options or _DEFAULT_OPTIONS):
        return read_template_pairs(path, template_path, root)
    return read_pair_list(path, root)
