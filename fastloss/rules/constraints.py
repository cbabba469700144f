"""Validate rules and convert them to constraints, the normalized form that the rest of this package uses.

A constraint refers to attributes by literal. A literal is 2 * column, plus 1 if the attribute is negated. Thus
`literal >> 1` is its column, `literal & 1` is its negation flag, and `literal ^ 1` is its negation.
"""

import difflib
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastloss.checks import check_int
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

MAX_ATTRIBUTES = 1 << 20
_RULE_KINDS = (Excludes, Requires, Implies, AtMostOne, AtMost, AtLeastOne, ExactlyOne)


class Constraint(NamedTuple):
    """A rule over literals. ExactlyOne becomes an AtLeastOne and an AtMostOne, and Implies becomes a Requires."""

    kind: type[Rule]  # Excludes, AtMostOne, AtMost, Requires or AtLeastOne
    conditions: tuple[int, ...]  # it applies if all these literals are true; for AtLeastOne, the negation of `unless`
    members: tuple[int, ...]
    limit: int = 1  # the maximum number of true members, for AtMost and AtMostOne

    @property
    def literals(self) -> tuple[int, ...]:
        return self.conditions + self.members

    @property
    def has_negation(self) -> bool:
        return any(literal & 1 for literal in self.literals)

    @property
    def is_dependency(self) -> bool:
        """Whether it requires a member to be true. The other constraints are exclusions."""
        return self.kind in (Requires, AtLeastOne)

    @property
    def is_edge(self) -> bool:
        """Whether it says only that one attribute requires another."""
        return self.is_dependency and len(self.conditions) == len(self.members) == 1 and not self.has_negation


def are_default_names(names: Sequence[str]) -> bool:
    """Return whether `names` is "0", "1", "2" and so on."""
    return all(name == str(column) for column, name in enumerate(names))


def parse_attribute_names(attributes: Any) -> tuple[str, ...]:
    """Validate a list of names, or convert a count to the default names "0", "1", "2" and so on."""
    attributes = attributes.tolist() if hasattr(attributes, "tolist") else attributes
    if isinstance(attributes, str | bool | set | frozenset) or not isinstance(attributes, int | Iterable):
        raise TypeError(f"attributes must be a list of names or a count, got {format_value(attributes)}")
    names = () if isinstance(attributes, int) else tuple(attributes)
    num_attributes = attributes if isinstance(attributes, int) else len(names)
    if not 1 <= num_attributes <= MAX_ATTRIBUTES:
        raise ValueError(f"there must be 1 to {MAX_ATTRIBUTES:,} attributes, got {num_attributes:,}")
    if not names:
        return tuple(map(str, range(num_attributes)))
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"attribute names must be strings, got {format_value(name)}")
        if not name or name.startswith("~"):
            raise ValueError(f'an attribute name must not be empty or start with "~", got {format_value(name)}')
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"attribute names must be unique, but these are repeated: {format_value(repeated)}")
    return tuple(map(str, names))


def parse_literal(attribute: Any, column_by_name: dict[str, int]) -> int:
    """Convert a name, a column index, "~name" or "~index" to a literal."""
    if isinstance(attribute, str):
        is_negated = attribute.startswith("~")
        name = attribute.removeprefix("~")
        if name in column_by_name:
            return 2 * column_by_name[name] + is_negated
        if is_negated and name.isdecimal():
            return parse_literal(int(name), column_by_name) + 1
        name_by_lowercase = {known_name.lower(): known_name for known_name in column_by_name}
        if matches := difflib.get_close_matches(name.lower()[:80], list(name_by_lowercase)[:10_000], n=1):
            hint = f"did you mean {name_by_lowercase[matches[0]]!r}?"
        else:
            hint = f"the names are {format_value(list(column_by_name))}"
        raise ValueError(f"unknown attribute {format_value(name)}; {hint}")
    if isinstance(attribute, bool) or not hasattr(attribute, "__index__"):
        raise TypeError(f"an attribute must be a name or a column index, got {format_value(attribute)}")
    column = operator.index(attribute)
    if not 0 <= column < len(column_by_name):
        hint = f'; to negate column {~column}, write "~{~column}"' if column < 0 else ""
        raise ValueError(f"column {column} is not in 0..{len(column_by_name) - 1}{hint}")
    return 2 * column


def _resolve_rule(rule: Any, names: Sequence[str], column_by_name: dict[str, int]) -> tuple[Rule, list[Constraint]]:
    def parse_group(field_name: str) -> tuple[int, ...]:
        group = getattr(rule, field_name)
        if not (literals := tuple(dict.fromkeys(parse_literal(attribute, column_by_name) for attribute in group))):
            raise ValueError(f"{field_name} is empty")
        return literals

    def format_literal(literal: int) -> str:
        return "~" * (literal & 1) + names[literal >> 1]

    kind = type(rule)
    if kind not in _RULE_KINDS:
        kind_names = [rule_kind.__name__ for rule_kind in _RULE_KINDS]
        raise TypeError(f"expected {', '.join(kind_names[:-1])} or {kind_names[-1]}")
    members = parse_group("group")
    normalized_fields: dict[str, Any] = {"group": list(map(format_literal, members))}
    if kind in (Excludes, Requires):
        condition = parse_literal(rule.attribute, column_by_name)
        constraints = [Constraint(kind, (condition,), members)]
        normalized_fields["attribute"] = format_literal(condition)
    elif kind is Implies:
        conditions = parse_group("conditions")
        constraints = [Constraint(Requires, conditions, members)]
        normalized_fields["conditions"] = list(map(format_literal, conditions))
    elif kind is AtMost:
        normalized_fields["k"] = k = check_int("k", rule.k, 0)
        constraints = [Constraint(AtMostOne if k == 1 else AtMost, (), members, min(k, len(members)))]
    elif kind is AtLeastOne and rule.unless is not None:
        unless = parse_literal(rule.unless, column_by_name)
        constraints = [Constraint(kind, (unless ^ 1,), members)]
        normalized_fields["unless"] = format_literal(unless)
    elif kind is ExactlyOne:
        constraints = [Constraint(AtLeastOne, (), members), Constraint(AtMostOne, (), members)]
    else:
        constraints = [Constraint(kind, (), members)]
    return replace(rule, **normalized_fields), constraints


def resolve_rules(names: Sequence[str], rules: Sequence[Rule]) -> list[tuple[Rule, list[Constraint]]]:
    """For each rule, return a copy that refers to attributes by name, and the equivalent constraints."""
    column_by_name = {name: column for column, name in enumerate(names)}
    resolved = []
    for rule_number, rule in enumerate(rules, 1):
        try:
            resolved.append(_resolve_rule(rule, names, column_by_name))
        except (TypeError, ValueError) as error:
            raise type(error)(f"rule {rule_number}, {rule!r}: {error}") from None
    return resolved
