"""`Rules`: a validated set of rules over named attributes."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor

from fastloss.checks import check_float, check_values
from fastloss.rules.compensation import Compensator
from fastloss.rules.constraints import parse_attribute_names, resolve_rules
from fastloss.rules.decoding import Decoder
from fastloss.rules.discovery import convert_to_rule, discover_constraints
from fastloss.rules.files import read_rule_file, write_rule_file
from fastloss.rules.hierarchy import build_hierarchy_rules
from fastloss.rules.inequalities import build_system, encode_constraint
from fastloss.rules.inputs import Matrix, check_logits, is_eager_cpu, is_pandas, parse_binary_labels, parse_matrix
from fastloss.rules.kinds import Rule
from fastloss.rules.loss_tables import LossTables
from fastloss.rules.presets import CELEBA_NAMES, CELEBA_RULES, FH37K_NAMES, FH37K_RULES
from fastloss.rules.scores import Metrics, RuleEvaluator
from fastloss.rules.solver import find_minimal_conflict, is_satisfiable


class Rules:
    """A set of logical rules that defines the valid combinations of K binary attributes.

    Methods accept labels or logits [N, K] as a tensor, a NumPy array or a pandas DataFrame, and return tensors. A
    DataFrame's columns are matched by name, so their order does not matter and extra columns are ignored.

    Args:
        attributes: the K names in column order, or the count K.
        rules: Excludes, Requires, Implies, AtMostOne, AtMost, AtLeastOne and ExactlyOne rules.

    Raises:
        ValueError: if a rule names an unknown attribute, or no row can satisfy all the rules.
    """

    def __init__(self, attributes: Iterable[str] | int, rules: Iterable[Rule] = ()) -> None:
        if not isinstance(rules, Iterable):
            raise TypeError(f"rules must be a list of rules, got {rules!r}")
        self._names = parse_attribute_names(attributes)
        self.num_attributes = len(self._names)
        resolved = resolve_rules(self._names, tuple(rules))
        self._rules = tuple(rule for rule, _ in resolved)
        self._constraints = [constraint for _, constraints in resolved for constraint in constraints]
        rule_indices = [index for index, (_, constraints) in enumerate(resolved) for _ in constraints]
        system = build_system(map(encode_constraint, self._constraints), self.num_attributes)
        if not is_satisfiable(system):
            conflict = find_minimal_conflict(system, rule_indices)
            details = "".join(f"\n  rule {index + 1}, {self._rules[index]!r}" for index in conflict)
            raise ValueError(f"these rules contradict each other, so no row can satisfy them:{details}")
        self.loss_tables = LossTables(self._constraints, self.num_attributes)
        self._evaluator = RuleEvaluator(self._constraints, system, rule_indices)
        self._compensator = Compensator(self._constraints, self.num_attributes)
        self._decoder = Decoder(self._constraints, self.num_attributes)

    @property
    def names(self) -> tuple[str, ...]:
        """The attribute names in column order."""
        return self._names

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules in their original order, with column indices replaced by names."""
        return self._rules

    @classmethod
    def fh37k(cls) -> "Rules":
        """Return the rules for the 22 facial hair attributes of FH37K, in that dataset's column order."""
        return cls(FH37K_NAMES, FH37K_RULES)

    @classmethod
    def celeba(cls) -> "Rules":
        """Return Wu et al.'s rules for CelebA's 40 attributes. They describe that dataset's labels, not people."""
        return cls(CELEBA_NAMES, CELEBA_RULES)

    @classmethod
    def from_hierarchy(
        cls,
        parents: Mapping[str, Any] | Sequence[Any] | np.ndarray | Tensor,
        names: Sequence[str] | None = None,
        *,
        exclusive: bool = True,
        complete: bool = True,
    ) -> "Rules":
        """Build rules in which each label requires its parents. By default, a valid row is one root-to-leaf path.

        Args:
            parents: a sequence in column order, or a mapping or pandas Series keyed by name. Each entry is the label's
                parent or list of parents, by name or column index. None, NaN or -1 marks a root.
            names: the label names in column order.
            exclusive: if True, siblings are mutually exclusive, and so are roots.
            complete: if True, a label with children requires one of them, and at least one root must be true.
        """
        return cls(*build_hierarchy_rules(parents, names, exclusive, complete))

    @classmethod
    def discover(
        cls, labels: Matrix, names: Sequence[str] | None = None, *, tolerance: float = 0.001, significance: float = 0.01
    ) -> "Rules":
        """Find the groups, exclusions and requirements that hold in `labels`, and set each rule's `support`.

        Args:
            labels: [N, K] of 0 and 1, with none missing.
            names: the K names. Defaults to a DataFrame's column names, or else to the column indices.
            tolerance: the fraction of the rows where a rule applies that may violate it.
            significance: the accepted probability of reporting a rule among independent attributes.
        """
        if names is None and is_pandas(labels, "DataFrame"):
            names = list(map(str, cast(Any, labels).columns))
        attribute_names = None if names is None else parse_attribute_names(names)
        rows = parse_binary_labels("labels", labels, attribute_names, allow_missing=False)[0].cpu()
        attribute_names = attribute_names or parse_attribute_names(rows.shape[1])
        constraints = discover_constraints(rows.numpy(), tolerance, significance)
        system = build_system(map(encode_constraint, constraints), len(attribute_names))
        active_counts, violation_counts = RuleEvaluator(constraints, system, range(len(constraints))).count_rows(rows)
        return cls(attribute_names, map(convert_to_rule, constraints, (active_counts - violation_counts).tolist()))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Rules":
        """Read the rule file at `path`. A malformed file raises a ValueError that describes the problem."""
        try:
            return cls(*read_rule_file(path))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rules to `path` as TOML, one per line. If the write fails, an existing file is unchanged."""
        write_rule_file(path, self._names, self._rules)

    def check(self, labels: Matrix) -> Tensor:
        """Return the status [N] of each row of `labels`, which is [N, K] of 0 and 1.

        The status is VALID (0) if the row satisfies every rule, INCOMPLETE (1) if it violates an AtLeastOne or
        ExactlyOne by having no true member, and otherwise IMPOSSIBLE (2).
        """
        return self._evaluator.classify_rows(self._parse_rows("labels", labels))

    def violations(self, labels: Matrix) -> Tensor:
        """Return bool [N, len(self.rules)]: the rules violated by each row of `labels`, which is [N, K] of 0 and 1."""
        return self._evaluator.find_violations(self._parse_rows("labels", labels))

    def explain(self, row: Any) -> list[Rule]:
        """Return the rules that `row` violates. It is [K] of 0 and 1, as a tensor, a NumPy array or a pandas Series."""
        if is_pandas(row, "Series"):
            rows = row.to_frame().T
        elif isinstance(row, Tensor | np.ndarray) and row.shape == (self.num_attributes,):
            rows = row[None]
        else:
            raise ValueError(f"row must be a tensor [{self.num_attributes}], got {getattr(row, 'shape', type(row))}")
        violations = self.violations(rows)[0].tolist()
        return [rule for rule, is_violated in zip(self._rules, violations, strict=True) if is_violated]

    def compensate(self, logits: Matrix) -> Tensor:
        """Apply the LCP paper's label compensation to `logits` [N, K], and return bool [N, K].

        This thresholds the logits at 0. Then, in rule order, it sets the most probable member of each AtLeastOne and
        ExactlyOne that has no true member. Unlike `decode`, it does not fix impossible rows, and can create them.
        """
        return self._compensator(self._parse_logits(logits))

    def decode(self, logits: Matrix, time_limit: float = 60.0) -> Tensor:
        """Return the most probable valid rows, bool [N, K]. Each maximizes the sum of its true attributes' logits.

        Args:
            logits: [N, K], without NaN.
            time_limit: the integer solver's timeout for one row, in seconds, or `math.inf` for none. Trees, ontologies
                and small rule sets do not use that solver.

        Raises:
            TimeoutError: if the integer solver exceeds `time_limit`.
        """
        time_limit = math.inf if time_limit == math.inf else check_float("time_limit", time_limit, 0, exclude_low=True)
        return self._decoder(self._parse_logits(logits), time_limit)

    def metrics(self, predictions: Matrix, targets: Matrix) -> Metrics:
        """Score `predictions` against `targets`, both [N, K] of 0 and 1. NaN in `targets` marks a missing label."""
        rows = self._parse_rows("predictions", predictions)
        is_true, is_false = parse_binary_labels("targets", targets, self._names, allow_missing=True)
        if len(rows) != len(is_true):
            raise ValueError(f"predictions has {len(rows)} rows, but targets has {len(is_true)}")
        return self._evaluator.compute_metrics(rows, is_true.to(rows.device), is_false.to(rows.device))

    def _parse_rows(self, name: str, labels: Matrix) -> Tensor:
        return parse_binary_labels(name, labels, self._names, allow_missing=False)[0]

    def _parse_logits(self, values: Matrix) -> Tensor:
        logits = parse_matrix("logits", values, self._names)
        check_logits(logits, self.num_attributes)
        logits = logits.detach()
        if not is_eager_cpu(logits) or math.isnan(logits.sum()):  # the sum is much faster than the mask
            check_values("logits", logits, ~logits.isnan(), "numbers, not NaN")
        return logits

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and (self._names, self._rules) == (other._names, other._rules)

    def __hash__(self) -> int:
        return hash((self._names, self._rules))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._names, self._rules)

    def __repr__(self) -> str:
        return f"<Rules: {len(self._rules)} among {self.num_attributes} attributes>"

    def __str__(self) -> str:
        return "\n".join([repr(self), *(f"  {rule!r}" for rule in self._rules)])
