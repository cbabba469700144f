"""Runs groups of the checks of `fastloss check` on a GPU without a timeout, and a check of sharding on two ranks.

python -m benchmarks.smoke_test parity timing
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator

import torch

from benchmarks import two_ranks
from fastloss.cli.diagnostics import checks
from fastloss.cli.diagnostics.checks import Check


def _check_two_ranks(backend: str, device: torch.device) -> str:
    return checks.compare_results(*two_ranks.train_sharded_and_unsharded(backend, device), 1e-4)


def build_distributed_checks(device: torch.device) -> Iterator[Check]:
    for backend in ("gloo", "nccl") if device.type == "cuda" else ("gloo",):
        yield f"two ranks on one device over {backend}", functools.partial(_check_two_ranks, backend, device)


CHECK_GROUPS: dict[str, Callable[[torch.device], Iterator[Check]]] = {
    "parity": checks.build_parity_checks,
    "timing": checks.build_eager_timing_checks,
    "compiled-timing": checks.build_compiled_timing_checks,
    "more-parity": checks.build_extended_parity_checks,
    "row-losses": checks.build_row_loss_checks,
    "nccl": build_distributed_checks,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="+", choices=CHECK_GROUPS)
    groups = parser.parse_args().groups
    torch.manual_seed(0)
    passed = [checks.run_checks(CHECK_GROUPS[name](torch.device("cuda", 0))) for name in groups]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
