"""Compiles csrc into a cache of shared libraries, one for each instruction set.

A library's name is a digest of its sources and flags. It is built in a temporary directory and renamed atomically.
A file lock keeps concurrent ranks from building it twice, and is released if the process that holds it is killed.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fastloss.files import get_cache_directory

_PACKAGE_DIRECTORY = Path(__file__).parent
SOURCE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "csrc" if (_PACKAGE_DIRECTORY / "csrc").is_dir() else _PACKAGE_DIRECTORY.parents[1] / "csrc"
)  # a wheel, or a checkout

INSTRUCTION_SETS = {
    "avx512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"),
    "avx2": ("-mavx2", "-mfma"),
    "default": (),
}


class BuildError(RuntimeError):
    """The native kernels could not be built or loaded."""


def compute_digest(source: str, settings: object, include_directories: Sequence[Path] = ()) -> str:
    """Hashes `settings`, `source` (relative to csrc), and every header that it includes, except the system's."""
    digest = hashlib.sha256(repr(settings).encode())
    files = [(SOURCE_DIRECTORY / source).resolve()]
    for file in files:  # grows as headers are found
        digest.update(text := file.read_bytes())
        for name in re.findall(rb'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
            candidates = (directory / os.fsdecode(name) for directory in (file.parent, *include_directories))
            header = next((candidate.resolve() for candidate in candidates if candidate.is_file()), None)
            if header and header not in files:
                files.append(header)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Target:
    """A shared library to build: its source file and compiler flags."""

    name: str
    source: str
    flags: tuple[str, ...]

    def get_path(self) -> Path:
        settings = self.flags, sys.platform, platform.machine(), platform.libc_ver()
        include_directories = [Path(flag[2:]) for flag in self.flags if flag.startswith("-I")]
        return get_cache_directory() / f"{self.name}-{compute_digest(self.source, settings, include_directories)}.so"


def get_cpu_target(instruction_set: str | None = None) -> Target:
    """Returns the target of the LCP and ordinal losses. `instruction_set` defaults to the one that PyTorch uses."""
    instruction_set = instruction_set or torch.backends.cpu.get_cpu_capability().lower()
    if instruction_set not in INSTRUCTION_SETS:
        instruction_set = "default"
    openmp_flags = () if sys.platform == "darwin" else ("-fopenmp",)  # Apple's compiler has no OpenMP
    flags = ("-std=c++17", "-O2", "-ffp-contract=fast", "-Wno-psabi", "-shared", "-fPIC", *openmp_flags)
    return Target(f"cpu-{instruction_set}", "cpu.cpp", flags + INSTRUCTION_SETS[instruction_set])


def get_softmax_target(instruction_set: str | None = None, bf16: bool | None = None) -> Target:
    """Returns the margin softmax target. `bf16` enables AVX512_BF16, and defaults to whether this CPU has it."""
    base = get_cpu_target(instruction_set)
    name, flags = base.name.replace("cpu", "softmax"), (*base.flags, "-fno-math-errno", "-fvisibility=hidden")
    if base.name == "cpu-avx512" and (torch.cpu.get_capabilities().get("avx512_bf16") if bf16 is None else bf16):
        name, flags = f"{name}-bf16", (*flags, "-mavx512bf16")
    return Target(name, "softmax/softmax.cpp", flags)


def get_histogram_target(instruction_set: str | None = None) -> Target:
    """Returns the target of all-pairs verification."""
    base = get_cpu_target(instruction_set)
    return Target(base.name.replace("cpu", "histogram"), "histogram.cpp", (*base.flags, "-fno-trapping-math"))


def get_cpu_targets(instruction_set: str | None = None) -> list[Target]:
    """Returns every target that a CPU with `instruction_set` may need or, by default, those that this CPU needs."""
    softmax_targets = (
        [get_softmax_target()]
        if instruction_set is None
        else [get_softmax_target(instruction_set, bf16) for bf16 in (False, True)]
    )
    return [get_cpu_target(instruction_set), *dict.fromkeys(softmax_targets), get_histogram_target(instruction_set)]


def find_cxx() -> list[str]:
    cxx_command = shlex.split(os.environ.get("CXX", ""))
    for command in [cxx_command] if cxx_command else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(
        f"found no C++ compiler ({cxx_command[0] if cxx_command else 'c++, g++, clang++'}); install one or set CXX"
    )


def _compile_target(target: Target, compiler: list[str], directory: Path) -> Path:
    import ninja

    command = shlex.join([*compiler, *target.flags, str(SOURCE_DIRECTORY / target.source), "-o", "library.so"])
    ninja_file = f"rule compile\n  command = {ninja.escape(command)}\nbuild library.so: compile\n"
    (directory / "build.ninja").write_bytes(os.fsencode(ninja_file))
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    result = subprocess.run([program], cwd=directory, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(f"compiling {target.source} failed:\n{(result.stdout + result.stderr)[-4000:]}")
    return directory / "library.so"


def build_once(path: Path, write_file: Callable[[], None]) -> Path:
    """Returns `path`. If it does not exist, one process calls `write_file` to create it atomically, and others wait."""
    try:
        if path.exists():
            return path
        from filelock import FileLock

        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_file()
    except OSError as error:
        raise BuildError(
            f"cannot build in {path.parent} (set FASTLOSS_CACHE to use another directory): {error}"
        ) from error
    return path


def build_library(target: Target) -> Path:
    """Returns the path of the target's library, and compiles it if it is not cached."""
    path = target.get_path()

    def write_library() -> None:
        for stale_directory in path.parent.glob(f"{path.stem}.build-*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{path.stem}.build-", dir=path.parent) as directory:
            _compile_target(target, find_cxx(), Path(directory)).replace(path)

    return build_once(path, write_library)
