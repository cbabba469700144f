"""Reads the labels that mark a pair as genuine (one identity) or as an impostor pair."""

import numpy as np

from fastloss.cli.errors import InputError
from fastloss.cli.readers.cells import normalize_cell
from fastloss.cli.readers.tables import Table

# Maps each accepted label of a pair to True for a genuine pair, and to False for an impostor pair.
PAIR_LABELS = dict.fromkeys(("1", "+1", "true", "yes", "same", "match", "genuine", "target", "tgt"), True)
PAIR_LABELS |= dict.fromkeys(("0", "-1", "false", "no", "different", "diff", "mismatch"), False)
PAIR_LABELS |= dict.fromkeys(("impostor", "imposter", "imp", "nontarget", "non-target"), False)
_EXPECTED_LABELS = "expected 1 or 0, true or false, or target or nontarget"


def check_pair_labels(is_genuine: np.ndarray, name: object) -> None:
    if is_genuine.all() or not is_genuine.any():
        raise InputError(
            f"{name} needs both genuine and impostor pairs, "
            f"but {is_genuine.sum()} of its {len(is_genuine)} pairs are genuine"
        )


def split_pair_labels(table: Table) -> tuple[Table, np.ndarray]:
    """Detect the label column among others, such as a fold. Return the other columns, and the labels as booleans."""
    columns = {}
    for name, cells in table.columns.items():
        values = {cell: PAIR_LABELS.get(normalize_cell(cell)) for cell in set(cells)}
        labels = [values[cell] for cell in cells]
        if 2 * labels.count(None) <= len(labels):
            columns[name] = labels
    if not columns:
        raise InputError(f"{table.path} has no column of labels; {_EXPECTED_LABELS}")
    column = min(columns, key=lambda name: (columns[name].count(None), len(set(columns[name])) < 2))
    if None in columns[column]:
        raise table.make_cell_error(column, columns[column].index(None), _EXPECTED_LABELS)
    if (count := len({tuple(labels) for labels in columns.values() if set(labels) == {False, True}})) > 1:
        raise InputError(f"{table.path} has {count} columns that could be the label; keep only one")
    check_pair_labels(is_genuine := np.array(columns[column]), table.path)
    return table.drop_columns([column]), is_genuine
