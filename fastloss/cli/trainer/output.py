"""Creates and locks a run's output directory, so that no run overwrites another."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.review.output import FILE_NAMES
from fastloss.cli.trainer.config import HEAD_NAMES, SETTINGS_FILE_NAME
from fastloss.files import write_atomic

AUDIT_FILE_NAMES = (*FILE_NAMES, "suspects.png", "outliers.png", "duplicates.png")
OPTIONAL_SETTINGS = ("scale", "margin", "riemannian_lr")  # absent from the runs of 0.1.0 and 0.2.0
OUTPUT_NAMES = ("curves.png", "history.json", *AUDIT_FILE_NAMES, *HEAD_NAMES)


def write_json(path: Path, value: object) -> None:
    write_atomic(path, json.dumps(value, indent=2).encode())


def write_weights(path: Path, module: torch.nn.Module) -> None:
    stream = io.BytesIO()
    torch.save(module.state_dict(), stream)
    write_atomic(path, stream.getvalue())


def read_settings(directory: Path) -> dict[str, Any] | None:
    """Return the settings of the run in `directory`, or None if it has no run."""
    path = directory / SETTINGS_FILE_NAME
    if not path.is_file() or b'"labels_checksum"' not in path.read_bytes():
        return None
    with wrap_read_errors(path, "a run's settings"):
        return dict(json.loads(path.read_text(encoding="utf-8")))


def create_run_directory(name: str) -> Path:
    """Create the first of runs/NAME, runs/NAME-2 and so on that does not exist."""
    Path("runs").mkdir(exist_ok=True)
    number = 1
    while True:
        directory = Path("runs", name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):  # mkdir is atomic, so concurrent runs get different directories.
            directory.mkdir()
            return directory
        number += 1


def _write_or_check_settings(directory: Path, settings: dict[str, Any], resume: bool) -> None:
    """Write settings.json for a new run, or check that `settings` match those of the resumed run."""
    path = directory / SETTINGS_FILE_NAME
    saved_settings = read_settings(directory)
    has_run = saved_settings is not None
    if resume and saved_settings is not None:
        differences = [
            f"{key} was {saved_value}, not {settings.get(key)}"
            for key, saved_value in (dict.fromkeys(OPTIONAL_SETTINGS) | saved_settings).items()
            if saved_value != settings.get(key)
        ]
        if differences:
            raise InputError(f"the run in {directory} cannot resume with different settings: {'; '.join(differences)}")
    elif any((directory / name).exists() for name in OUTPUT_NAMES) or (path.exists() and not has_run):
        if has_run:
            raise InputError(f"{directory} already contains a run; pass --resume, or choose another --output")
        raise InputError(f"{directory} contains other files that a run would overwrite; choose another --output")
    else:
        write_json(path, settings)


@contextmanager
def lock_run_directory(
    directory: Path | None, default_name: str, settings: dict[str, Any], resume: bool
) -> Iterator[Path]:
    """Lock and yield `directory`, or a new directory named after `default_name` if it is None.

    The operating system releases the lock if the process dies.
    """
    directory = directory or create_run_directory(default_name)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another run is writing to {directory}; wait for it, or choose another --output") from None
    with lock:
        _write_or_check_settings(directory, settings, resume)
        yield directory
