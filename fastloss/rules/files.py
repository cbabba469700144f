"""Read and write rule files: TOML with a format version. Every release must read all earlier versions.

Version 2 adds ExactlyOne, AtMost and Implies to version 1, so one parser reads both.
"""

import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastloss.files import write_atomic
from fastloss.rules.constraints import are_default_names
from fastloss.rules.kinds import (
    AtLeastOne,
    AtMost,
    AtMostOne,
    ExactlyOne,
    Excludes,
    Implies,
    Requires,
    Rule,
    format_value,
)

FORMAT_VERSION = 2

# Each entry is a rule class, and a mapping from the keys in the file to the fields of that class.
_SCHEMAS: list[tuple[type[Rule], dict[str, str]]] = [
    (Excludes, {"if": "attribute", "excludes": "group"}),
    (Requires, {"if": "attribute", "requires": "group"}),
    (Implies, {"if_all": "conditions", "requires": "group"}),
    (AtMostOne, {"at_most_one": "group"}),
    (AtMost, {"at_most": "k", "of": "group"}),
    (AtLeastOne, {"at_least_one": "group"}),
    (AtLeastOne, {"at_least_one": "group", "unless": "unless"}),
    (ExactlyOne, {"exactly_one": "group"}),
]


def _encode_value(value: object) -> str:
    # JSON is valid TOML here, except that TOML also requires U+007F to be escaped.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _encode_rule(rule: Rule) -> str:
    values = {
        key: getattr(rule, field) for kind, schema in _SCHEMAS if kind is type(rule) for key, field in schema.items()
    }
    values["support"] = rule.support
    pairs = (f"{key} = {_encode_value(value)}" for key, value in values.items() if value is not None)
    return "{ " + ", ".join(pairs) + " }"


def _encode_array(encoded_items: Sequence[str]) -> str:
    return "[\n" + "".join(f"    {item},\n" for item in encoded_items) + "]"


def write_rule_file(path: str | os.PathLike[str], names: Sequence[str], rules: Sequence[Rule]) -> None:
    attributes = len(names) if are_default_names(names) else _encode_array([_encode_value(name) for name in names])
    encoded_rules = _encode_array([_encode_rule(rule) for rule in rules])
    text = f"version = {FORMAT_VERSION}\n\nattributes = {attributes}\n\nrules = {encoded_rules}\n"
    write_atomic(path, text.encode())


def _parse_rule(entry: Any, rule_number: int) -> Rule:
    if isinstance(entry, dict):
        support = entry.get("support")
        if support is not None and (type(support) is not int or support < 0):
            raise ValueError(f"rule {rule_number}: support must be a non-negative integer, got {format_value(support)}")
        keys = entry.keys() - {"support"}
        for kind, schema in _SCHEMAS:
            if keys == schema.keys() and not any(isinstance(value, dict) for value in entry.values()):
                return kind(**{field: entry[key] for key, field in schema.items()}, support=support)
    key_sets = ", ".join(f"{{{', '.join(schema)}}}" for _, schema in _SCHEMAS)
    raise ValueError(
        f"rule {rule_number} is {format_value(entry)}, but a rule's keys must be one of {key_sets}, "
        "with a list for each group"
    )


def read_rule_file(path: str | os.PathLike[str]) -> tuple[Any, list[Rule]]:
    """Return the file's attributes and rules. `Rules` validates them against each other."""
    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a rule file must be valid TOML in UTF-8: {error}") from None
    version = document.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"the format version is {version}, but this release reads versions up to {FORMAT_VERSION}; upgrade fastloss"
        )
    if document.keys() != {"version", "attributes", "rules"}:
        raise ValueError(f"expected the keys version, attributes and rules, got {format_value(list(document))}")
    if type(version) is not int or version < 1:
        raise ValueError(f"version must be 1 or {FORMAT_VERSION}, got {format_value(version)}")
    for key, allowed_types in (("attributes", (list, int)), ("rules", (list,))):
        if type(document[key]) not in allowed_types:
            raise ValueError(f"{key} must be a list, got {format_value(document[key])}")
    rules = [_parse_rule(entry, rule_number) for rule_number, entry in enumerate(document["rules"], 1)]
    return document["attributes"], rules
