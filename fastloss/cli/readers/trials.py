"""Scores a trial list against precomputed embeddings.

id10270-x6uYqmx31kE-00001 id10270-8jEAjG6SegY-00008 target       Kaldi
1 id10270/x6uYqmx31kE/00001.wav id10270/8jEAjG6SegY/00008.wav    VoxCeleb
"""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastloss.cli.errors import InputError
from fastloss.cli.readers.csv_parser import Row
from fastloss.cli.readers.datasets import compute_pair_scores
from fastloss.cli.readers.dialect import Dialect
from fastloss.cli.readers.embedding_tables import check_finite_embeddings, find_class_column, read_embedding_table
from fastloss.cli.readers.images import IMAGE_SUFFIXES
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.pair_labels import split_pair_labels
from fastloss.cli.readers.tables import Table
from fastloss.cli.readers.templates import find_template_list, is_template_list, read_template_protocol
from fastloss.cli.readers.text_tables import read_table

_MEDIA_SUFFIXES = IMAGE_SUFFIXES | {".wav", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".sph"}
_NUM_PATH_COMPONENTS = 3  # SPEAKER/VIDEO/UTTERANCE
_NUM_DETECTION_ROWS = 5
logger = logging.getLogger(__name__)


class ScoredTrials(NamedTuple):
    scores: np.ndarray  # float32 [num_trials], cosines
    is_genuine: np.ndarray  # bool [num_trials]


def _split_sample_name(name: str) -> list[str]:
    """Return the last path components of `name`, without an audio or image suffix."""
    stem, dot, suffix = name.rpartition(".")
    name = stem if dot + suffix.lower() in _MEDIA_SUFFIXES else name
    return name.replace("\\", "/").split("/")[-_NUM_PATH_COMPONENTS:]


class _SampleIndex:
    """Finds rows by the names in `column`. "a/b/1.wav" also matches "/data/a/b/1.wav" and Kaldi's "a-b-1"."""

    def __init__(self, table: Table, column: str) -> None:
        self.column = column
        self.rows_by_name, self.rows_by_suffix = defaultdict(list), defaultdict(list)
        for row_index, cell in enumerate(table.columns[column]):
            self.rows_by_name[cell].append(row_index)
            parts = _split_sample_name(cell)
            for start in range(len(parts)):
                self.rows_by_suffix["-".join(parts[start:])].append(row_index)

    def find_rows(self, name: str) -> list[int]:
        return self.rows_by_name.get(name) or self.rows_by_suffix.get("-".join(_split_sample_name(name)), [])


def _build_sample_index(table: Table, example_names: Sequence[str], options: DataOptions, path: Path) -> _SampleIndex:
    """Index the column of `table` that contains `example_names`, which are from the file at `path`."""
    if options.id_column is not None:
        return _SampleIndex(table, table.require_column(options.id_column))
    indexes_by_rows: dict[tuple[tuple[int, ...], ...], _SampleIndex] = {}
    for column in table.columns:
        if 2 * table.count_values(column) > len(table):
            index = _SampleIndex(table, column)
            if any(rows := tuple(tuple(index.find_rows(name)) for name in example_names)):
                indexes_by_rows.setdefault(rows, index)
    match list(indexes_by_rows.values()):
        case [index]:
            return index
        case [first, second, *_]:
            raise InputError(
                f"{table.path}: both {first.column!r} and {second.column!r} contain names of {path}; "
                "select one with --id-column"
            )
    raise InputError(f"no column of {table.path} contains the names of {path}, such as {example_names[0]!r}")


def _read_trial_table(path: Path, samples: Table) -> tuple[Table, np.ndarray]:
    """Return the columns of the trial list other than the label, and whether each trial is genuine."""

    def is_headerless(rows: list[Row]) -> bool:
        """A header such as "utt1 utt2 target" has no number, no path and no sample name."""
        return not all(
            re.fullmatch(r"([^\d/]+[012]?)?", cell)
            and not any(cell in cells for cells in samples.columns.values() if cell)
            for cell in rows[0].cells
        )

    table = read_table(path, Dialect(), is_headerless)
    logger.info(table.parse_summary)
    return split_pair_labels(table)


def _match_samples(
    names: Table, columns: Sequence[str], index: _SampleIndex, samples: Table, options: DataOptions
) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the index of each name in `columns`, [rows, columns], and the rows of `samples` that each one pools.

    A name that is not a sample can be a class. It then stands for the class's samples that `names` does not list.
    """
    cells = [names.columns[column] for column in columns]
    rows_by_name = {name: index.find_rows(name) for name in dict.fromkeys(name for column in cells for name in column)}

    def make_error(name: str, reason: str) -> InputError:
        column = next(column for column in columns if name in names.columns[column])
        return names.make_cell_error(column, names.columns[column].index(name), reason)

    for name, rows in rows_by_name.items():
        if len(rows) > 1:
            locations = " and ".join(map(samples.describe_row, rows[:2]))
            raise make_error(name, f"it matches both {locations} of {samples.path}")
    if unmatched := [name for name, rows in rows_by_name.items() if not rows]:
        unlisted_rows, listed_rows = defaultdict(list), {rows[0] for rows in rows_by_name.values() if rows}
        with contextlib.suppress(InputError):  # The table needs no labels.
            for row_index, label in enumerate(samples.columns[find_class_column(samples, options)]):
                if row_index not in listed_rows:
                    unlisted_rows[label].append(row_index)
        for name in unmatched:
            if name not in unlisted_rows:
                raise make_error(name, f"{samples.path} has no such sample, and no enrollment samples of such a class")
            rows_by_name[name] = unlisted_rows[name]
        logger.info(f"{names.path}: {len(unmatched):,} classes are enrolled with their samples that no trial names.")
    indices = {name: name_index for name_index, name in enumerate(rows_by_name)}
    row_indices = np.concatenate(list(rows_by_name.values()))
    offsets = np.cumsum([0, *map(len, rows_by_name.values())])
    pooling = sparse.csr_array((np.ones(len(row_indices)), row_indices, offsets), (len(indices), len(samples)))
    return np.array([[indices[name] for name in column] for column in cells]).T, pooling


def _find_name_columns(trials: Table, index: _SampleIndex, samples: Table) -> list[str]:
    columns = list(trials.columns)
    if len(columns) > 2:  # There are other columns, such as a score or a channel.
        first_cells = {name: trials.columns[name][:_NUM_DETECTION_ROWS] for name in columns}
        columns = [name for name in columns if any(map(index.find_rows, first_cells[name]))]
    if len(columns) != 2:
        raise InputError(f"{trials.path} has {len(columns)} column(s) of the names in {samples.path}; expected 2")
    return columns


def score_trials(trial_path: Path, data_path: Path, options: DataOptions) -> ScoredTrials:
    """Score the trials at `trial_path`, whose names refer to the rows of the embedding table at `data_path`."""
    samples, embeddings = read_embedding_table(data_path, options)
    if is_template_list(data_path) and options.templates is None:
        options = replace(options, templates=data_path)
    if template_path := find_template_list(trial_path, None, options):
        protocol = read_template_protocol(trial_path, template_path)
        pair_indices, is_genuine, pooling = protocol.pair_indices, protocol.is_genuine, protocol.pooling
        if not template_path.samefile(data_path):
            example_names = protocol.table.columns[protocol.image_column][:_NUM_DETECTION_ROWS]
            index = _build_sample_index(samples, example_names, options, template_path)
            image_indices, selection = _match_samples(protocol.table, [protocol.image_column], index, samples, options)
            pooling = pooling @ selection[image_indices[:, 0]]
    else:
        trials, is_genuine = _read_trial_table(trial_path, samples)
        example_names = [name for cells in trials.columns.values() for name in cells[:_NUM_DETECTION_ROWS]]
        index = _build_sample_index(samples, example_names, options, trial_path)
        columns = _find_name_columns(trials, index, samples)
        pair_indices, pooling = _match_samples(trials, columns, index, samples, options)
        logger.info(f"The trials are matched to the column {index.column!r} of {data_path}.")
    check_finite_embeddings(samples, embeddings, pooling.indices)
    return ScoredTrials(compute_pair_scores(embeddings, pair_indices, pooling), is_genuine)
