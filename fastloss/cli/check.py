"""Checks the kernels against a float64 reference and times them against plain PyTorch, on this machine's GPU or CPU.
The report is meant to be pasted into a bug. The exit status is 1 if a check fails."""

import argparse
import importlib.metadata
import itertools
import platform
import sys

import torch

from fastloss import self_check
from fastloss.cli.arguments import parse_device, parse_positive_float
from fastloss.cli.diagnostics import checks
from fastloss.cli.diagnostics.timing import describe_platform
from fastloss.cli.errors import UsageError
from fastloss.native.build import SOURCE_DIRECTORY

CHECK_GROUPS = (  # in order of importance, because the timeout skips the last ones
    checks.build_parity_checks,
    checks.build_row_loss_checks,
    checks.build_eager_timing_checks,
    checks.build_extended_parity_checks,
    checks.build_compiled_timing_checks,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=parse_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:N (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=parse_positive_float,
        default=120,
        metavar="SECONDS",
        help="skip the checks that have not started by then (default: %(default)s)",
    )


def _describe_installation() -> str:
    try:
        version = importlib.metadata.version("fastloss")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    hashes = (self_check.hash_sources(directory) for directory in (self_check.PACKAGE_DIRECTORY, SOURCE_DIRECTORY))
    return f"fastloss {version}, sources {' '.join(hashes)}, {platform.platform()}"


def run(args: argparse.Namespace) -> None:
    device = args.device
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"--device {device}: the kernels run on cpu and cuda")
    print(_describe_installation(), describe_platform(device), sep="\n")
    print("The first run compiles the kernels, which can take a minute.\n", flush=True)
    torch.manual_seed(0)
    if not checks.run_checks(itertools.chain.from_iterable(build(device) for build in CHECK_GROUPS), args.timeout):
        sys.exit("\nSome checks failed. Please paste this report into a bug.")
    print("\nNo check failed.")
