"""Ordinal regression: OR-CNN, CORAL and CORN."""

from fastloss.ordinal.layer import CoralLayer
from fastloss.ordinal.loss import CornLoss, OrdinalLoss, corn_loss, ordinal_loss
from fastloss.ordinal.ranks import predict, probabilities, task_weights, to_ranks
from fastloss.ordinal.scores import Metrics, inconsistency, metrics

__all__ = [
    "CoralLayer",
    "CornLoss",
    "Metrics",
    "OrdinalLoss",
    "corn_loss",
    "inconsistency",
    "metrics",
    "ordinal_loss",
    "predict",
    "probabilities",
    "task_weights",
    "to_ranks",
]

# Pickles record `__module__`. Public paths keep them loadable when the internal modules change. Releases up to 0.2.0
# recorded the modules layer, loss and scores, so these classes must also stay importable from there.
CoralLayer.__module__ = CornLoss.__module__ = OrdinalLoss.__module__ = "fastloss"
Metrics.__module__ = __name__
