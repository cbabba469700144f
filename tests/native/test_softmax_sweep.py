"""softmax_sweep.cpp under the sanitizers at each vector width, and on an emulated Arm processor."""

import functools
import math
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from fastloss.native import build
from tests.native import widths
from tests.native.test_sanitizers import SANITIZER_FLAGS, find_runtime_library

TOLERANCES = {"full": 1e-4, "half": 2e-2, "bf16": math.inf}  # in bf16, another negative may be the nearest
# Allocations are filled with NaN, so that a read of uninitialized memory changes a result.
NAN_FILL_ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=100000000"}
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@functools.cache
def run_sweep(compiler, flags, *emulator):
    """Compiles and runs the sweep. Returns each result's name, precision, norm and projection."""
    source, flags = Path(__file__).with_name("softmax_sweep.cpp"), [flag for flag in flags if flag != "-shared"]
    with tempfile.TemporaryDirectory() as directory:
        for command in (
            [*compiler, *flags, f"-I{build.SOURCE_DIRECTORY}", source, "-o", f"{directory}/sweep"],
            [*emulator, f"{directory}/sweep"],
        ):
            result = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | NAN_FILL_ENVIRONMENT, timeout=600
            )
            assert result.returncode == 0, result.stderr[:4000]
    return [
        (name, precision, *map(float, digest))
        for name, precision, *digest in map(str.split, result.stdout.splitlines())
    ]


def run_sanitized_sweep(width):
    find_runtime_library("libasan.so")  # skips the test if there is none
    return run_sweep(tuple(build.find_cxx()), widths.get_target(width).flags + SANITIZER_FLAGS)


def assert_digests_close(actual, expected):
    assert len(expected) > 100
    for (name, precision, *digest), (_, _, norm, projection) in zip(actual, expected, strict=True):
        assert all(map(math.isfinite, digest)), name
        assert math.dist(digest, (norm, projection)) <= TOLERANCES[precision] * (norm + 1e-3), (name, precision)


@pytest.mark.parametrize("width", widths.WIDTHS)
def test_softmax_sweep_passes_sanitizers_and_matches_across_widths(width):
    assert_digests_close(run_sanitized_sweep(width), run_sanitized_sweep(widths.WIDTHS[0]))


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)), reason=f"needs {ARM_COMPILER} and {ARM_EMULATOR}"
)
def test_softmax_sweep_on_arm_matches_host():
    actual = run_sweep((ARM_COMPILER,), (*build.get_softmax_target("default").flags, "-static"), ARM_EMULATOR)
    assert_digests_close(actual, run_sanitized_sweep(widths.WIDTHS[0]))
