"""Loads pickled heads, margins and minings from releases 0.1.0 and 0.2.0, whose modules have since moved.

    torch.load(path, weights_only=False, pickle_module=fastloss.checkpoint.migration)

This module only resolves the old class names. Each class's `__setstate__` converts its state: see nn/pickling.py. Like
`pickle`, it can run arbitrary code from the file.
"""

import pickle
from typing import IO, Any, Self

REMOVED_PACKAGES = ("fastloss.softmax.", "fastloss.repface.")
STATS_CLASS_NAMES = ("Stats", "RepFaceStats")  # they described only the last call, in a different format


class _Placeholder(tuple[Any, ...]):
    """Replaces an instance of an internal class. It keeps the fields of a named tuple."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith(REMOVED_PACKAGES):
            return super().find_class(module, name)
        if name in super().find_class("fastloss", "__all__") and name not in STATS_CLASS_NAMES:
            return super().find_class("fastloss", name)
        return _Placeholder


def load(file: IO[bytes], **options: Any) -> Any:
    """Like `pickle.load`."""
    return Unpickler(file, **options).load()
