"""Before backend="auto" first uses a set of GPU kernels, it compares them with PyTorch code on a small problem.

A pass is cached on disk as a marker file, keyed by the GPU, the library versions and the sources. A failure is not
cached, because its cause may be temporary.
"""

import concurrent.futures
import contextlib
import functools
import hashlib
import importlib.util
import platform
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastloss.files import get_cache_directory

Results = dict[str, Tensor]
PACKAGE_DIRECTORY = Path(__file__).parent
SOURCE_SUFFIXES = {".py", ".h", ".cpp", ".cu"}
_check_lock = threading.Lock()  # one check at a time, since each changes process-wide modes
_passed_markers: set[Path] = set()  # so that no check repeats in a process whose cache directory is read-only


@functools.cache
def describe_environment(device: torch.device) -> str:
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else "not installed"
    return (
        f"{device_name}, CUDA {torch.version.cuda}, PyTorch {torch.__version__}, Triton {triton}, {platform.machine()}"
    )


@functools.cache
def hash_sources(directory: Path) -> str:
    """A hash of the contents of the source files in `directory` and its subdirectories."""
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*")):
        if path.suffix in SOURCE_SUFFIXES and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def describe_mismatch(actual: Results, expected: Results, tolerance: float) -> str | None:
    errors = {
        name: ((actual[name].double() - value.double()).norm() / value.double().norm().clamp_min(1e-12)).item()
        for name, value in expected.items()
    }
    mismatches = [f"{name} by {error:.2g}" for name, error in errors.items() if not error <= tolerance]
    return f"results differ: {', '.join(mismatches)} (relative tolerance: {tolerance:g})" if mismatches else None


@contextlib.contextmanager
def _use_default_modes() -> Iterator[None]:
    """Suspends the process-wide modes under which a check could fail although its kernels are correct.

    The TF32 setting stays, because it selects the kernels.
    """
    modes: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = [
        (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0),
    ]
    if torch.cuda.is_initialized():
        modes.append((torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode, 0))
    with torch.autograd.set_detect_anomaly(False), contextlib.ExitStack() as stack:
        for get_mode, set_mode, default in modes:
            if (previous := get_mode()) != default:
                stack.callback(set_mode, previous)
                set_mode(default)
        yield


def run_check(device: torch.device, subject: str, compare: Callable[[], str | None]) -> str | None:
    """Returns None if the kernels that `subject` describes pass `compare`, or have a cached pass; else a report."""
    title = f"{describe_environment(device)}\n{subject}"
    marker = get_cache_directory() / "checks" / hashlib.sha256(title.encode()).hexdigest()[:32]
    if marker in _passed_markers or marker.exists():
        return None

    def run_comparison() -> str | None:
        try:
            # The caller may be autograd's thread for this device, in a hook or a checkpoint's recomputation. It is
            # blocked until the check ends, so the check's backward passes must run on the check's own thread.
            with (
                torch.autograd.set_multithreading_enabled(False),
                torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
            ):
                return compare()
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return f"the kernels did not run:\n{traceback.format_exc(limit=-3)[-2000:]}"

    # A new thread has none of the caller's thread-local modes: no_grad, autocast, checkpoint hooks or a default device.
    with _check_lock, _use_default_modes(), concurrent.futures.ThreadPoolExecutor(1) as executor:
        if device.type == "cuda":  # the check's thread may not be on the caller's stream
            torch.cuda.synchronize(device)
        if (reason := executor.submit(run_comparison).result()) is not None:
            return f"{title}\n{reason}"
    _passed_markers.add(marker)
    with contextlib.suppress(OSError):  # then the next process checks again
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return None


def warn_failure(report: str) -> None:
    warnings.warn(
        "fastloss's kernels failed their self-check on this GPU, so it falls back to slower PyTorch code. "
        f"Please paste this into a bug report:\n{report}",
        stacklevel=2,
    )
