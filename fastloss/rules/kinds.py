"""The rule classes. A rule refers to attributes by name or column index, and "~name" negates an attribute."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

Attribute = str | int
Group = Iterable[Attribute] | Attribute

_GROUP_FIELDS = ("conditions", "group")
_TRUNCATING_REPR = reprlib.Repr()
_TRUNCATING_REPR.maxlist, _TRUNCATING_REPR.maxstring = 12, 80


def format_value(value: object) -> str:
    """Return a repr of `value` that is truncated for use in an error message."""
    return _TRUNCATING_REPR.repr(value)


@dataclass(frozen=True, repr=False)
class Rule:
    """The base class of all rules.

    An attribute is a name or a column index, and "~name" or "~3" is its negation. A group is a list of attributes, or
    a single attribute. Every rule accepts the keyword `support`, which `Rules.discover` sets to the number of rows in
    which the rule applied and was satisfied.
    """

    support: int | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        for name in filter(self.__dict__.__contains__, _GROUP_FIELDS):
            group: Any = getattr(self, name)
            group = group.tolist() if hasattr(group, "tolist") else group
            members = tuple(group) if isinstance(group, Iterable) and not isinstance(group, str) else (group,)
            object.__setattr__(self, name, members)

    def __repr__(self) -> str:
        arguments = []
        for name in (rule_field.name for rule_field in fields(self) if rule_field.name != "support"):
            value = getattr(self, name)
            if name != "unless":
                arguments.append(format_value(list(value) if name in _GROUP_FIELDS else value))
            elif value is not None:
                arguments.append(f"unless={format_value(value)}")
        support = "" if self.support is None else f", support={self.support}"
        return f"{type(self).__name__}({', '.join(arguments)}{support})"


@dataclass(frozen=True, repr=False)
class Excludes(Rule):
    """`attribute` and a member of `group` are never both true.

    Attributes are names or column indices, and "~name" is a negation. See `Rule` for `support`.
    """

    attribute: Attribute
    group: Group


@dataclass(frozen=True, repr=False)
class Requires(Rule):
    """If `attribute` is true, so is at least one of `group`.

    Attributes are names or column indices, and "~name" is a negation. See `Rule` for `support`.
    """

    attribute: Attribute
    group: Group


@dataclass(frozen=True, repr=False)
class AtMostOne(Rule):
    """At most one of `group` is true.

    Attributes are names or column indices, and "~name" is a negation. See `Rule` for `support`.
    """

    group: Group


@dataclass(frozen=True, repr=False)
class AtLeastOne(Rule):
    """At least one of `group` is true, except in rows where the attribute `unless` is true.

    Attributes are names or column indices, and "~name" is a negation. See `Rule` for `support`.
    """

    group: Group
    unless: Attribute | None = None


@dataclass(frozen=True, repr=False)
class ExactlyOne(Rule):
    """Exactly one of `group` is true. Equivalent to `AtLeastOne` and `AtMostOne` together.

    Attributes are names or column indices, and "~name" is a negation. See `Rule` for `support`.
    """

    group: Group


@dataclass(frozen=True, repr=False)
class AtMost(Rule):
    """At most `k` of `group` are true.

    Attributes are names or column indices, and "~name" is a negation. See `Rule` for `support`.
    """

    k: int
    group: Group


@dataclass(frozen=True, repr=False)
class Implies(Rule):
    """If all of `conditions` are true, so is at least one of `group`.

    Attributes are names or column indices, and "~name" is a negation. See `Rule` for `support`.
    """

    conditions: Group
    group: Group
