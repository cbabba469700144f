"""Turns decisions into the rows to relabel and to drop."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from fastloss.cli.errors import InputError
from fastloss.cli.review.decisions import Decisions
from fastloss.cli.review.findings import Dataset, DuplicatePair


class Corrections(NamedTuple):
    new_labels: dict[int, str]  # by row index; only the labels that change
    dropped_rows: set[int]
    merged_names: dict[str, str]  # the new name of each class that is merged into another


def _resolve_merges(merges: Mapping[DuplicatePair, str | None], class_sizes: Mapping[str, int]) -> dict[str, str]:
    """Merge each group of classes that the accepted pairs connect.

    The group takes a name that no decision replaces, if there is one, and among those that of the largest class.
    """
    groups, replaced_names = DisjointSet(), set()
    for pair, merged_name in merges.items():
        if merged_name is not None:
            groups.add(pair.label)
            groups.add(pair.twin)
            groups.merge(pair.label, pair.twin)
            replaced_names |= {pair.label, pair.twin} - {merged_name}
    merged_names: dict[str, str] = {}
    for group in groups.subsets():
        kept_name = min(group, key=lambda name: (name in replaced_names, -class_sizes[name], name))
        merged_names |= dict.fromkeys(group - {kept_name}, kept_name)
    for pair, merged_name in merges.items():
        if merged_name is None and merged_names.get(pair.label, pair.label) == merged_names.get(pair.twin, pair.twin):
            raise InputError(
                f"the pair {pair.label!r}, {pair.twin!r} is rejected, but accepted pairs merge both into "
                f"{merged_names.get(pair.label, pair.label)!r}; accept it, or reject one of those"
            )
    return merged_names


def compute_corrections(dataset: Dataset, decisions: Decisions) -> Corrections:
    """Apply the decisions on the samples, then merge the classes, so that a relabeled sample follows its new class."""
    names = list(map(str, dataset.class_names.tolist()))
    class_sizes = dict(zip(names, np.bincount(dataset.labels, minlength=len(names)).tolist(), strict=True))
    merged_names = _resolve_merges(decisions.merged_names, class_sizes)
    # After `train --flip-labels`, a suspect's label differs from the file's. A rejection leaves the file's label.
    decided_labels = {suspect.row_index: name for suspect, name in decisions.labels.items() if name != suspect.label}
    new_labels, dropped_rows = {}, set()
    for row_index, label in zip(dataset.row_indices.tolist(), dataset.labels.tolist(), strict=True):
        if (name := decided_labels.get(row_index, names[label])) is None:
            dropped_rows.add(row_index)
        elif (name := merged_names.get(name, name)) != names[label]:
            new_labels[row_index] = name
    return Corrections(new_labels, dropped_rows, merged_names)
