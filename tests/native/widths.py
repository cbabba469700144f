"""Builds the margin softmax kernels at other CPUs' vector widths, in a form that the host can run."""

import dataclasses
import platform
from pathlib import Path

import pytest
import torch

from fastloss.native import build, library, softmax_library

WIDTHS = ["16 bytes", "avx2", "avx512's width and bf16"]
NON_HOST_WIDTHS = [width for width in WIDTHS if width != torch.backends.cpu.get_cpu_capability().lower()]
EMULATION_FLAGS = ("-DFL_VECTOR_BYTES=64", "-D__AVX512BF16__", f"-I{Path(__file__).parent / 'emulator' / 'avx512'}")


def get_target(width):
    if width == "16 bytes":
        return build.get_softmax_target("default")
    if platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("needs AVX2")
    base = build.get_softmax_target("avx2")
    return base if width == "avx2" else dataclasses.replace(base, flags=(*base.flags, "-O1", *EMULATION_FLAGS))


def patch_library(width, monkeypatch):
    """Makes the native backend run at `width`."""
    loaded = library.open_library(build.get_softmax_target() if width == "this machine" else get_target(width))
    monkeypatch.setattr(softmax_library.LOADER, "try_load", lambda: loaded)
