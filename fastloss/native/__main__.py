"""Builds the native kernels ahead of time: python -m fastloss.native"""

import argparse
import itertools
import sys

import torch

from fastloss.native import build, row_kernels
from fastloss.native.build import INSTRUCTION_SETS, BuildError, build_library, get_cpu_targets
from fastloss.native.cuda import build_cubin, get_compute_capability


def list_cubins() -> list[tuple[str, str | None]]:
    """Returns the source and the template instantiation of each cubin. Other sources have only extern "C" kernels."""
    sources = (path.relative_to(build.SOURCE_DIRECTORY).as_posix() for path in build.SOURCE_DIRECTORY.rglob("*.cu"))
    return [
        (source, instantiation)
        for source in sorted(sources)
        for instantiation in (row_kernels.list_kernel_names() if source == row_kernels.SOURCE else [None])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fastloss.native", description="Builds the native kernels.")
    parser.add_argument(
        "--cpu", nargs="+", choices=list(INSTRUCTION_SETS), default=[None], help="default: this machine's"
    )
    parser.add_argument(
        "--cuda", nargs="*", type=int, metavar="ARCH", help="such as 80 90; default: this machine's GPUs'"
    )
    args = parser.parse_args()
    architectures = args.cuda
    if architectures is None:
        architectures = sorted({get_compute_capability(index) for index in range(torch.cuda.device_count())})
    try:
        for target in itertools.chain(*map(get_cpu_targets, args.cpu)):
            print(build_library(target))
        for architecture, (source, instantiation) in itertools.product(architectures, list_cubins()):
            print(build_cubin(source, instantiation, architecture))
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
