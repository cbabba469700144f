"""An audit's results in the terms of the user's data: row indices and class names."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastloss import AuditReport, Suspects
from fastloss.cli.readers.datasets import EmbeddingDataset, IdentityDataset

type Dataset = IdentityDataset | EmbeddingDataset

NUM_TYPICAL_SAMPLES = 3  # for each class


class Suspect(NamedTuple):
    row_index: int
    label: str
    suggested: str | None  # None for an outlier
    score: float
    probability: float | None  # that the label is wrong; None if unknown


class DuplicatePair(NamedTuple):
    label: str
    twin: str
    suggested: str  # the name of the merged class: that of the larger one
    cosine: float


class ClassSummary(NamedTuple):
    size: int
    suspect_count: int
    suggested_count: int  # suspects of other classes that would be relabeled to this one
    duplicate_count: int
    typical_rows: list[int]  # the most typical first; never a suspect


@dataclass(frozen=True)
class Findings:
    dataset: Dataset
    suspects: list[Suspect]  # the most suspect first
    duplicates: list[DuplicatePair]
    classes: dict[str, ClassSummary]  # by name, in descending order of suspect count
    noise_rate: float | None = None  # None without an audit, or if it has a warning
    warning: str | None = None  # why the audit could not judge the labels

    def get_sample_name(self, row_index: int) -> str:
        """Return the image's name or the sample's ID, or an empty string if it has neither."""
        images, source = self.dataset.images, self.dataset.source
        if images is not None:
            return images.get_name(row_index)
        column = source and (source.id_column or source.image_column)
        return source.table.columns[column][row_index] if source and column else ""


def _select_typical_rows(dataset: Dataset, suspects: Suspects, report: AuditReport | None) -> list[list[int]]:
    """Return the rows with the lowest noise scores in each class, without the suspects and the unreadable images."""
    scores = np.zeros(len(dataset)) if report is None else report.scores.numpy()
    is_candidate = scores != -np.inf
    is_candidate[suspects.indices.numpy()] = False
    if report is not None:
        is_candidate[report.suspects.indices.numpy()] = False
        if report.noise_probabilities is not None:
            is_candidate[report.noise_probabilities.numpy() > 0.5] = False
    indices = np.flatnonzero(is_candidate)
    indices = indices[np.lexsort((scores[indices], dataset.labels[indices]))]
    labels = dataset.labels[indices]
    indices = indices[np.arange(len(indices)) - np.searchsorted(labels, labels) < NUM_TYPICAL_SAMPLES]
    typical_rows: list[list[int]] = [[] for _ in dataset.class_names]
    for label, row_index in zip(dataset.labels[indices].tolist(), dataset.row_indices[indices].tolist(), strict=True):
        typical_rows[label].append(row_index)
    return typical_rows


def collect_findings(dataset: Dataset, suspects: Suspects, report: AuditReport | None) -> Findings:
    """`suspects` and `report` have the sample indices and labels of `dataset`, and are on the CPU."""
    names = list(map(str, dataset.class_names.tolist()))
    sizes = np.bincount(dataset.labels, minlength=len(names)).tolist()
    # The audit's probabilities do not apply to RepFace's suspects, whose labels the backbone may have memorized.
    probabilities = {}
    if report is not None and report.noise_probabilities is not None:
        indices = report.suspects.indices
        entries = zip(indices.tolist(), report.noise_probabilities[indices].tolist(), strict=True)
        probabilities = {index: probability for index, probability in entries if not math.isnan(probability)}
    named_suspects = [
        Suspect(
            int(dataset.row_indices[index]),
            names[label],
            None if suggested < 0 else names[suggested],
            score,
            probabilities.get(index),
        )
        for index, label, suggested, score in zip(*(column.tolist() for column in suspects), strict=True)
    ]
    pairs = [] if report is None else zip(*(column.tolist() for column in report.duplicates), strict=True)
    duplicates = [
        DuplicatePair(names[label], names[twin], names[twin if sizes[twin] > sizes[label] else label], cosine)
        for (label, twin), cosine in pairs
    ]
    suspect_counts = Counter(suspect.label for suspect in named_suspects)
    suggested_counts = Counter(suspect.suggested for suspect in named_suspects)
    duplicate_counts = Counter(name for pair in duplicates for name in (pair.label, pair.twin))
    classes = {
        name: ClassSummary(size, suspect_counts[name], suggested_counts[name], duplicate_counts[name], typical_rows)
        for name, size, typical_rows in zip(names, sizes, _select_typical_rows(dataset, suspects, report), strict=True)
    }
    classes = dict(sorted(classes.items(), key=lambda entry: -entry[1].suspect_count))
    if report is None:
        return Findings(dataset, named_suspects, duplicates, classes)
    noise_rate = None if report.warning else report.noise_rate
    return Findings(dataset, named_suspects, duplicates, classes, noise_rate, report.warning)
