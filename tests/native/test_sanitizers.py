"""The CPU drivers under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastloss.native import build

SANITIZER_FLAGS = ("-O0", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


def find_runtime_library(name):
    """Returns the path of a compiler runtime library to preload, because Python is not built with the sanitizer."""
    result = subprocess.run([*build.find_cxx(), f"-print-file-name={name}"], capture_output=True, text=True)
    if sys.platform != "linux" or not os.path.isabs(result.stdout):
        pytest.skip(f"needs Linux and GCC's {name}")
    return result.stdout.strip()


@pytest.mark.parametrize(("kernels", "source"), [("row_losses", "cpu.cpp"), ("per_sample", "per_sample/cpu.h")])
def test_cpu_driver_passes_sanitizers(kernels, source, tmp_path, monkeypatch):
    preload = " ".join(map(find_runtime_library, ("libasan.so", "libstdc++.so")))
    build.build_library(build.get_softmax_target())  # so that the sanitized process does not compile it
    with monkeypatch.context() as context:
        context.setenv("FASTLOSS_CACHE", str(tmp_path))
        flags = (*build.get_cpu_target().flags, *SANITIZER_FLAGS, "-xc++")
        library = build.build_library(build.Target("sanitized", source, flags))
    result = subprocess.run(
        [sys.executable, "-m", "tests.native.sanitizer_sweep", kernels, library],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[:4000]
