"""Convert a label hierarchy to rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from fastloss.rules.constraints import parse_attribute_names, parse_literal
from fastloss.rules.inputs import is_pandas
from fastloss.rules.kinds import AtLeastOne, AtMostOne, Requires, Rule, format_value

_NO_PARENT_STRINGS = ("None", "-1", "nan", "<NA>")  # `str` of the values that mark a root
_VIRTUAL_ROOT = -1  # the parent of all roots


def _parse_parents(entry: Any, column_by_name: dict[str, int]) -> list[int]:
    """Return the distinct columns of one label's parents. `entry` is a parent or an iterable of parents."""
    parents = entry if isinstance(entry, Iterable) and not isinstance(entry, str) else [entry]
    # In a pandas column, a root's parent is NaN, which turns the other indices into floats.
    parents = [int(parent) if isinstance(parent, float) and parent.is_integer() else parent for parent in parents]
    literals = [
        parse_literal(parent, column_by_name)
        for parent in parents
        if isinstance(parent, str) or str(parent) not in _NO_PARENT_STRINGS
    ]
    if any(literal & 1 for literal in literals):
        raise ValueError(f"a parent cannot be negated, got {format_value(entry)}")
    return list(dict.fromkeys(literal >> 1 for literal in literals))


def build_hierarchy_rules(
    parents: Any, names: Sequence[str] | None, exclusive: bool, complete: bool
) -> tuple[tuple[str, ...], list[Rule]]:
    """Return the label names and the rules for `Rules.from_hierarchy`."""
    if is_pandas(parents, "Series"):  # indexed by name, or in column order
        parents = parents.to_dict() if parents.index.inferred_type == "string" else parents
    if isinstance(parents, Mapping):
        label_names = parse_attribute_names(list(parents) if names is None else names)
        if mismatched := list(set(parents) ^ set(label_names)):
            raise ValueError(f"parents and names must list the same labels, but differ in {format_value(mismatched)}")
        entries = [parents[name] for name in label_names]
    else:
        entries = parents.tolist() if hasattr(parents, "tolist") else list(parents)
        label_names = parse_attribute_names(len(entries) if names is None else names)
        if len(label_names) != len(entries):
            raise ValueError(f"parents has {len(entries)} entries, but names has {len(label_names)}")
    column_by_name = {name: column for column, name in enumerate(label_names)}
    parents_by_child = {}
    for child, entry in enumerate(entries):
        try:
            parents_by_child[child] = _parse_parents(entry, column_by_name)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the parent of {label_names[child]!r}: {error}") from None
    try:
        TopologicalSorter(parents_by_child).prepare()
    except CycleError as error:
        cycle = [label_names[column] for column in error.args[1]]
        raise ValueError(f"the hierarchy has a cycle: {format_value(cycle)}") from None

    rules: list[Rule] = [Requires(child, [parent]) for child in parents_by_child for parent in parents_by_child[child]]
    children_by_parent = defaultdict(list)
    for child in parents_by_child:
        for parent in parents_by_child[child] or [_VIRTUAL_ROOT]:
            children_by_parent[parent].append(child)
    for parent, children in children_by_parent.items():
        if exclusive and len(children) > 1:
            rules.append(AtMostOne(children))
        if complete:
            rules.append(AtLeastOne(children) if parent == _VIRTUAL_ROOT else Requires(parent, children))
    return label_names, rules
