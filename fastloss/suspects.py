"""The samples whose labels are probably wrong, as `RepFaceLoss.suspects` and `audit` return them."""

from typing import NamedTuple

from torch import Tensor

DROP = -1  # the suggested label of a sample that matches no class


class _Columns(NamedTuple):
    indices: Tensor
    labels: Tensor
    suggested: Tensor
    score: Tensor


class Suspects(_Columns):
    """Samples whose labels are probably wrong, by descending score. It unpacks to the four tensors.

    Attributes:
        indices: the samples' indices in the dataset.
        labels: their current labels.
        suggested: the class to relabel each one to, or -1 to drop one that matches no class.
        score: larger if the label is more likely wrong. RepFace gives a difference of cosines, and the audit log odds.
        coverage: the fraction of the dataset that there was evidence to evaluate, from 0 to 1.
    """

    coverage = 1.0

    def sort_by_score(self) -> "Suspects":
        order = self.score.argsort(descending=True, stable=True)
        ordered = Suspects._make(column[order] for column in self)
        ordered.coverage = self.coverage
        return ordered


Suspects.__module__ = "fastloss"  # pickles record this path, so use the public one
