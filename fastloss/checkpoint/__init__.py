"""Checkpoints of a head and its optimizers that load on any number of ranks, and importers for other formats."""

from fastloss.checkpoint import migration
from fastloss.checkpoint.importers import import_adaface, import_insightface, import_metric_learning, import_wespeaker
from fastloss.checkpoint.manifest import exists
from fastloss.checkpoint.ranks import CheckpointError
from fastloss.checkpoint.state import load, load_weight, read_extra, save

__all__ = [
    "CheckpointError",
    "exists",
    "import_adaface",
    "import_insightface",
    "import_metric_learning",
    "import_wespeaker",
    "load",
    "load_weight",
    "migration",
    "read_extra",
    "save",
]
