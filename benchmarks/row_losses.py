"""Benchmark the LCP and ordinal losses, and rule decoding: python -m benchmarks.row_losses --device cuda"""

import argparse
import functools
from collections.abc import Iterable

import torch

from benchmarks.row_cases import RULE_SETS, LossCase, get_rule_set, make_lcp_case, make_ordinal_case
from benchmarks.timing import describe_platform, format_table, time_interleaved

LCP_SHAPES = [("FH37K", 256), ("FH37K", 65_536)]
EXTRA_LCP_SHAPES = [("tree of 96", 1024), ("tree of 4,000", 256)]
ORDINAL_SHAPES = [(name, row_count, 100) for name in ("CORAL", "CORN") for row_count in (256, 32_768)]
EXTRA_ORDINAL_SHAPES = [("OR-CNN", 256, 100), ("OR-CNN", 32_768, 100), ("CORAL", 64, 5), ("CORAL", 262_144, 5)]
EXTRA_ORDINAL_SHAPES += [("CORAL", 200, 61), ("OR-CNN", 200, 61)]


def benchmark_losses(cases: Iterable[tuple[str, LossCase]], baselines: list[str], options: argparse.Namespace) -> str:
    rows, compiled = [], ["torch.compile"] * options.compile
    for label, case in cases:
        steps = {name: case.build_step(name) for name in [*case.losses, *compiled]}
        timings = time_interleaved(steps, options.device, seconds=options.seconds)
        fastloss_timing = timings["fastloss"]
        cells = {
            name: f"{timing.median * 1e6:,.0f} ({timing.median / fastloss_timing.median:.1f}x)"
            for name, timing in timings.items()
        }
        fastloss_cell = f"{fastloss_timing.median * 1e6:,.0f} ± {fastloss_timing.spread / 2 * 1e6:,.0f}"
        rows.append(
            [label, f"{len(case.logits):,}", fastloss_cell, *(cells.get(name, "-") for name in baselines + compiled)]
        )
    return format_table(["loss", "N", "fastloss", *baselines, *compiled], rows)


def benchmark_decoding(options: argparse.Namespace) -> str:
    rows = []
    for name in RULE_SETS:
        rules = get_rule_set(name)
        logits = 2 * torch.randn(2_200_000 // rules.num_attributes, rules.num_attributes, device=options.device)
        rising_means = torch.linspace(-3, 3, rules.num_attributes, device=options.device)  # deep labels score highest
        cases = {
            "decode": functools.partial(rules.decode, logits),
            "decode, mean -3": functools.partial(rules.decode, logits - 3),
            "decode, rising mean": functools.partial(rules.decode, logits + rising_means),
            "compensate": functools.partial(rules.compensate, logits),
            "check": functools.partial(rules.check, logits > 0),
        }
        timings = time_interleaved(dict(cases), options.device, seconds=options.seconds)
        build_seconds = time_interleaved({name: RULE_SETS[name]}, "cpu", seconds=0)[name].median
        throughputs = (f"{len(logits) / timing.median:,.0f}" for timing in timings.values())
        rows.append([name, f"{len(logits):,}", *throughputs, f"{1000 * build_seconds:,.0f}"])
    return format_table(["rules", "N", *cases, "build, ms"], rows)


def main() -> None:
    sections = ["lcp", "ordinal", "decode"]
    parser = argparse.ArgumentParser(description="Times the LCP and ordinal losses against their baselines.")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--more", action="store_true", help="add other rule sets, layouts and numbers of ranks")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="skip torch.compile")
    parser.add_argument("--seconds", type=float, default=1.0, help="measurement time for each table row")
    options = parser.parse_args()
    device = options.device

    print(describe_platform(device))
    caption = "forward and backward in float32, median microseconds (and the ratio to fastloss)"
    if "lcp" in options.only:
        print(f"\nLCP, {caption}.\n")
        lcp_shapes = LCP_SHAPES + EXTRA_LCP_SHAPES * options.more
        cases = ((name, make_lcp_case(name, N, device)) for name, N in lcp_shapes)
        print(benchmark_losses(cases, ["PyTorch"], options), flush=True)
    if "ordinal" in options.only:
        print(f"\nOrdinal, {caption}. The peer is coral-pytorch if installed, or F.cross_entropy for OR-CNN.\n")
        ordinal_shapes = ORDINAL_SHAPES + EXTRA_ORDINAL_SHAPES * options.more
        cases = ((f"{name}, K={K}", make_ordinal_case(name, N, K, device)) for name, N, K in ordinal_shapes)
        print(benchmark_losses(cases, ["peer", "PyTorch"], options), flush=True)
    if "decode" in options.only:
        print(f"\nRows per second, for normal logits with deviation 2.\n\n{benchmark_decoding(options)}")


if __name__ == "__main__":
    main()
