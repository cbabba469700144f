"""Detect mislabeled samples, outliers and duplicate classes from embeddings, without training."""

from fastloss.auditing.duplicates import Duplicates
from fastloss.auditing.report import AuditReport, audit

__all__ = ["AuditReport", "Duplicates", "audit"]

# Pickles record `__module__`. Public paths keep them loadable when the internal modules change.
AuditReport.__module__ = "fastloss"
Duplicates.__module__ = __name__
