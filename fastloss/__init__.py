"""Fused Triton and CUDA loss kernels for PyTorch."""

from fastloss import checkpoint, metrics, optim, ordinal, rules
from fastloss.auditing import AuditReport, audit
from fastloss.data import IndexedDataset
from fastloss.nn.functional import margin_softmax_loss
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.nn.margins import (
    AdaFace,
    ArcFace,
    Circle,
    CombinedMargin,
    CosFace,
    ElasticFace,
    MagFace,
    Margin,
    SphereFace,
)
from fastloss.nn.mining import CurricularFace, InterTopK, MVSoftmax
from fastloss.nn.parallelism import exclude_from_ddp
from fastloss.nn.repface import RepFaceLoss
from fastloss.nn.sphereface2 import SphereFace2Loss
from fastloss.nn.stats import RepFaceStats, Stats
from fastloss.ordinal import CoralLayer, CornLoss, OrdinalLoss, corn_loss, ordinal_loss
from fastloss.rules import LCPLoss, lcp_loss
from fastloss.search import search_gallery
from fastloss.suspects import Suspects

__all__ = [
    "AdaFace",
    "ArcFace",
    "AuditReport",
    "Circle",
    "CombinedMargin",
    "CoralLayer",
    "CornLoss",
    "CosFace",
    "CurricularFace",
    "ElasticFace",
    "IndexedDataset",
    "InterTopK",
    "LCPLoss",
    "MVSoftmax",
    "MagFace",
    "Margin",
    "MarginSoftmaxLoss",
    "OrdinalLoss",
    "RepFaceLoss",
    "RepFaceStats",
    "SphereFace",
    "SphereFace2Loss",
    "Stats",
    "Suspects",
    "audit",
    "checkpoint",
    "corn_loss",
    "exclude_from_ddp",
    "lcp_loss",
    "margin_softmax_loss",
    "metrics",
    "optim",
    "ordinal",
    "ordinal_loss",
    "rules",
    "search_gallery",
]

# Pickles record `__module__`. Public paths keep them loadable when the internal modules change.
for _name in __all__:
    if getattr(globals()[_name], "__module__", "").startswith("fastloss.nn."):
        globals()[_name].__module__ = __name__
