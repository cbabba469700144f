"""Direct implementations of the rules and the LCP loss from their definitions, and generators of test inputs."""

import itertools
import math

import torch
from hypothesis import strategies as st

from fastloss.rules import AtLeastOne, AtMost, AtMostOne, ExactlyOne, Excludes, Implies, Requires, Rules


def get_column(name):
    return int(name.removeprefix("~"))


def get_value(row, name):
    return 1 - row[get_column(name)] if name.startswith("~") else row[get_column(name)]


def get_truth(row, name):
    """Return the literal's truth value from 0 to 1. A missing label gives 0 for both an attribute and its negation."""
    return 0 if math.isnan(get_value(row, name)) else get_value(row, name)


def negate_literal(name):
    return name[1:] if name.startswith("~") else "~" + name


def get_limit(rule):
    """Return the maximum number of true members that `rule` allows."""
    return rule.k if isinstance(rule, AtMost) else 1 if isinstance(rule, AtMostOne | ExactlyOne) else math.inf


def list_excluded_pairs(rule):
    if isinstance(rule, Excludes):
        return [(rule.attribute, b) for b in rule.group]
    return list(itertools.combinations(rule.group, 2)) if get_limit(rule) == 1 else []


def compute_activation(rule, row):
    """Return the truth value of the condition under which `rule` requires a true member."""
    if isinstance(rule, Requires | Implies):
        return math.prod(get_truth(row, name) for name in getattr(rule, "conditions", None) or [rule.attribute])
    if isinstance(rule, AtLeastOne) and rule.unless is not None:
        return get_truth(row, negate_literal(rule.unless))
    return isinstance(rule, AtLeastOne | ExactlyOne)


def is_missing_member(rule, row):
    return compute_activation(rule, row) and not any(get_value(row, name) for name in rule.group)


def is_incomplete(rule, row):
    return isinstance(rule, AtLeastOne | ExactlyOne) and is_missing_member(rule, row)


def is_violated(rule, row):
    if is_missing_member(rule, row) or sum(get_value(row, name) for name in rule.group) > get_limit(rule):
        return True
    return any(get_value(row, a) and get_value(row, b) for a, b in list_excluded_pairs(rule))


def list_all_rows(num_attributes):
    return list(itertools.product((0, 1), repeat=num_attributes))


def list_valid_rows(num_attributes, rules):
    return [row for row in list_all_rows(num_attributes) if not any(is_violated(rule, row) for rule in rules)]


def _compute_dependency_loss(z):
    """Return -log(1 - prod(1 - p_j)), by log1p near 0, and otherwise as a sum over the first true member."""
    log_false = -torch.logaddexp(z, torch.zeros_like(z))
    if log_false.sum() < -1:
        return -torch.log1p(-log_false.sum().exp())
    return -(z + log_false.cumsum(0)).logsumexp(0)


def compute_row_loss(z, target, rules, lam, alpha, beta, weight, pos_weight, focal_gamma):
    def get_logit(name):
        return -z[get_column(name)] if name.startswith("~") else z[get_column(name)]

    def softplus(x):
        return torch.logaddexp(x, torch.zeros_like(x))

    bce = 0 * z.sum()
    for k in range(len(target)):
        for name, class_weight in ((f"{k}", pos_weight[k]), (f"~{k}", 1)):
            focal_weight = (-focal_gamma * softplus(get_logit(name))).exp()
            bce += get_truth(target, name) * weight[k] * class_weight * focal_weight * softplus(-get_logit(name))
    pairs = {ordered for rule in rules for a, b in list_excluded_pairs(rule) for ordered in ((a, b), (b, a))}
    exclusion_weights = [(get_truth(target, a), b) for a, b in sorted(pairs)]
    for group, k in {(frozenset(rule.group), rule.k) for rule in rules if isinstance(rule, AtMost) and rule.k != 1}:
        exclusion_weights += [(max(0, sum(get_truth(target, a) for a in group - {b}) - k + 1), b) for b in group]
    E = sum(
        exclusion_weight * get_truth(target, negate_literal(b)) * softplus(get_logit(b))
        for exclusion_weight, b in exclusion_weights
    )
    D = sum(
        compute_activation(rule, target)
        * (1 - math.prod(1 - get_truth(target, name) for name in rule.group))
        * _compute_dependency_loss(torch.stack([get_logit(name) for name in rule.group]))
        for rule in rules
        if compute_activation(rule, target)
    )
    return ((1 - lam) * bce + lam * (alpha * E + beta * D)) / len(target)


@st.composite
def rule_sets(draw, satisfiable=True, allow_negation=True):
    """Generate (num_attributes, rules). If `satisfiable`, keep only the rules that one random row satisfies."""
    num_attributes = draw(st.integers(1, 8))
    names = st.sampled_from([sign + str(k) for sign in ("", "~")[: 1 + allow_negation] for k in range(num_attributes)])
    groups = st.lists(names, min_size=1, max_size=5, unique=True)
    rule_strategy = st.one_of(
        st.builds(Excludes, names, groups),
        st.builds(Requires, names, groups),
        st.builds(AtMostOne, groups),
        st.builds(AtLeastOne, groups, st.none() | names),
        st.builds(ExactlyOne, groups),
        st.builds(AtMost, st.integers(0, 3), groups),
        st.builds(Implies, st.lists(names, min_size=1, max_size=3, unique=True), groups),
    )
    rules = draw(st.lists(rule_strategy, min_size=0 if satisfiable else 4, max_size=12))
    row = draw(st.sampled_from(list_all_rows(num_attributes)))
    return num_attributes, [rule for rule in rules if not (satisfiable and is_violated(rule, row))]


def make_logits(seed, *shape):
    """Return rows of moderate logits, of extreme logits whose probability products round to 0 or 1, and of both."""
    generator = torch.Generator().manual_seed(seed)
    z = torch.randn(shape, generator=generator)
    z *= torch.tensor([1.0, 3, 20, 60, 1e4])[torch.randint(5, shape, generator=generator)]
    z[::4] = 2 * torch.randn(z[::4].shape, generator=generator)
    z[1::8] = torch.randn(z[1::8].shape, generator=generator) - 9990
    return z.clamp(-1e4, 1e4)


def make_mixed_rules():
    """Rules with interleaved components for every decoder but the integer solver, and an attribute in no rule."""
    diamond = [Requires(3, [0]), Requires(6, [0]), Requires(9, [3]), Requires(9, [6])]
    tree = [Requires(4, [1]), Requires(7, [1]), AtMostOne([4, 7]), Requires(1, [4, 7])]
    tables = [AtLeastOne([2, "~5"], unless=8), Excludes(2, [8]), Excludes(10, [11]), AtLeastOne([10, 11])]
    return Rules(13, diamond + tree + tables)
