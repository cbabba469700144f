"""The import path of `Duplicates` in an `AuditReport` pickled by release 0.2.0. Only unpickling uses this module."""

from fastloss.auditing.duplicates import Duplicates

__all__ = ["Duplicates"]
