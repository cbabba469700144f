"""Logical rules over binary attributes: validation, the LCP loss, and decoding of predictions that satisfy them."""

from fastloss.rules.kinds import AtLeastOne, AtMost, AtMostOne, ExactlyOne, Excludes, Implies, Requires, Rule
from fastloss.rules.loss import LCPLoss, lcp_loss
from fastloss.rules.moon import moon_weights
from fastloss.rules.ruleset import Rules
from fastloss.rules.scores import IMPOSSIBLE, INCOMPLETE, VALID, Metrics

__all__ = [
    "IMPOSSIBLE",
    "INCOMPLETE",
    "VALID",
    "AtLeastOne",
    "AtMost",
    "AtMostOne",
    "ExactlyOne",
    "Excludes",
    "Implies",
    "LCPLoss",
    "Metrics",
    "Requires",
    "Rule",
    "Rules",
    "lcp_loss",
    "moon_weights",
]

# Pickles record `__module__`. Public paths keep them loadable when the internal modules change. Releases up to 0.2.0
# recorded the modules kinds, loss, ruleset and scores, so these classes must also stay importable from there.
LCPLoss.__module__ = "fastloss"
for _class in (AtLeastOne, AtMost, AtMostOne, ExactlyOne, Excludes, Implies, Metrics, Requires, Rule, Rules):
    _class.__module__ = __name__
