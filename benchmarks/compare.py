"""Compares the heads with other implementations and with the time of their matmuls alone, on the CPU or a GPU.

    python -m benchmarks.compare --sizes 100000x512 1000000x128 --output runs/compare

It checks that the results agree, then interleaves the timings. It prints tables, and saves them with a plot.
"""

import argparse
import collections
import gc
from pathlib import Path
from typing import NamedTuple

import torch

import fastloss
from benchmarks import peers
from benchmarks.timing import Timing, describe_platform, format_table, profile_kernels, time_interleaved
from benchmarks.workload import PRECISIONS, Case, Workload, measure_peak_bytes, parse_size
from fastloss.files import write_atomic

ARCFACE_CASE, REPFACE_CASE, BOUND_CASE = "fastloss", "fastloss RepFace", "matmul bound"
PART_TITLES = {"loss": "forward and backward", "step": "whole step"}


class Measurement(NamedTuple):
    part: str  # a key of `PART_TITLES`
    case: str
    timing: Timing
    peak_bytes: int | None
    time_ratio: float  # to `ARCFACE_CASE`


def check_peer(workload: Workload, name: str, peer: peers.Peer) -> None:
    """Exits unless the peer's loss and gradients match fastloss's, to the accuracy of the matmuls' dtype."""
    head, results = workload.build_head(), []
    embeddings, weight, labels = workload.embeddings, workload.weight, workload.labels
    loss_scale = 1024 if workload.precision == "fp16" else 1  # the peer's gradients underflow without a GradScaler
    for is_peer in (False, True):
        with workload.autocast(is_peer):
            loss = peer.loss(embeddings, weight, labels) if is_peer else head(embeddings, labels)
        results.append([loss.detach(), *torch.autograd.grad(loss * loss_scale, [embeddings, weight])])
    error = max(
        ((actual.float() - expected).norm() / expected.float().norm()).item()
        for actual, expected in zip(*results, strict=True)
    )
    if not error <= max(1e-4, 16 * torch.finfo(workload.dtype).eps):
        raise SystemExit(f"{name} and fastloss disagree: relative error {error:.2g}")


def build_cases(
    workload: Workload, selected_peers: dict[str, peers.Peer], step: bool, sampled: bool
) -> dict[str, Case]:
    cases = {
        ARCFACE_CASE: workload.build_head_case("fused" if step else None),
        REPFACE_CASE: workload.build_head_case("fused" if step else None, head_type=fastloss.RepFaceLoss),
    }
    if step:
        cases["fastloss, torch.optim.SGD"] = workload.build_head_case("torch")
    for name, peer in selected_peers.items():
        cases[name] = workload.build_peer_case(peer.loss, step)
    if step and sampled:
        cases["fastloss, sampled, lazy"] = workload.build_head_case("lazy", sample_rate=peers.SAMPLE_RATE)
        cases["fastloss RepFace, sampled, lazy"] = workload.build_head_case(
            "lazy", head_type=fastloss.RepFaceLoss, sample_rate=peers.SAMPLE_RATE
        )
        partial_fc = peers.PartialFC(
            workload.weight, workload.momentum, workload.build_torch_sgd, peers.compute_eager_loss
        )
        cases["eager, sampled"] = workload.build_case(partial_fc, partial_fc, is_peer=True)
    return cases


def compute_bound(timings: dict[str, Timing], copy_count: int) -> Timing:
    """The time of the three matmuls in their fastest implementations, or of `copy_count` weight copies if longer."""
    by_operation = collections.defaultdict(list)
    for name, timing in timings.items():
        by_operation[name.partition(":")[0]].append(timing)
    copies = by_operation.pop("copy") * copy_count
    matmuls = [min(candidates, key=lambda timing: timing.median) for candidates in by_operation.values()]
    totals = [(sum(term.median for term in terms), sum(term.spread for term in terms)) for terms in (copies, matmuls)]
    return Timing(*max(totals))


def measure_cases(workload: Workload, arguments: argparse.Namespace) -> list[Measurement]:
    selected_peers = {
        name: peer
        for name, peer in peers.find_peers(workload.num_classes, workload.device, workload.dtype).items()
        if arguments.peers is None or name in arguments.peers
    }
    for name, peer in selected_peers.items():
        if peer.is_arcface:
            check_peer(workload, name, peer)
    measurements = []
    for part in arguments.parts:
        cases = build_cases(workload, selected_peers, part == "step", not arguments.unsampled)
        bound_cases = workload.build_bound_cases()
        timings = time_interleaved(cases | bound_cases, workload.device, arguments.seconds)
        copy_count = 2 if part == "step" else 1  # a step reads and writes both the weight and the momentum
        timings[BOUND_CASE] = compute_bound({name: timings.pop(name) for name in bound_cases}, copy_count)
        for name, timing in timings.items():
            peak_bytes = measure_peak_bytes(cases[name], workload.device) if name in cases else None
            measurements.append(
                Measurement(part, name, timing, peak_bytes, timing.median / timings[ARCFACE_CASE].median)
            )
    return measurements


def format_measurements(measurements: list[Measurement]) -> str:
    rows = []
    for part, case, timing, peak_bytes, time_ratio in measurements:
        milliseconds = f"{timing.median * 1e3:.2f}", f"{timing.spread * 1e3:.2f}"
        peak_mib = "" if peak_bytes is None else f"{peak_bytes / 2**20:.0f}"
        rows.append([PART_TITLES[part], case, *milliseconds, f"{time_ratio:.2f}", peak_mib])
    return format_table(["part", "case", "median ms", "IQR ms", "ratio to fastloss", "peak MiB"], rows)


def plot_results(results: dict[str, list[Measurement]], title: str, path: Path) -> None:
    """Plots the time and memory of the last measured part, in one row of axes for each workload."""
    from matplotlib.figure import Figure

    from fastloss.cli.figures import save_figure

    figure = Figure(figsize=(11, 0.6 + 3 * len(results)), layout="constrained")
    axes = figure.subplots(len(results), 2, sharey="row", squeeze=False)
    for (time_axes, memory_axes), (workload_name, measurements) in zip(axes, results.items(), strict=True):
        part = measurements[-1].part
        rows = [row for row in reversed(measurements) if row.part == part]
        names = [row.case for row in rows]
        colors = [
            "tab:blue" if name.startswith("fastloss") else "black" if name == BOUND_CASE else "darkgray"
            for name in names
        ]
        time_bars = time_axes.barh(names, [row.timing.median * 1e3 for row in rows], color=colors)
        time_axes.bar_label(time_bars, fmt="%.1f", padding=2)
        time_axes.set(title=f"{workload_name}: {PART_TITLES[part]}", xlabel="ms", xmargin=0.18)
        memory_bars = memory_axes.barh(names, [(row.peak_bytes or 0) / 2**30 for row in rows], color=colors)
        memory_axes.bar_label(memory_bars, fmt="%.2f", padding=2)
        memory_axes.set(xlabel="peak GiB beyond the weight and momentum", xmargin=0.18)
    figure.suptitle(title, fontsize=10)
    save_figure(figure, path, 110)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu")
    parser.add_argument(
        "--sizes", nargs="+", default=["1000000x1024" if has_gpu else "100000x512"], help="CxB or CxBxD"
    )
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["bf16", "fp16"] if has_gpu else ["fp32"])
    parser.add_argument("--parts", nargs="+", choices=PART_TITLES, default=list(PART_TITLES))
    parser.add_argument("--peers", nargs="*", help="the baselines, by their names in the table; all by default")
    parser.add_argument("--unsampled", action="store_true", help="skip the cases with class sampling")
    parser.add_argument("--noise-rate", type=float, default=0.1, help="the fraction of wrong labels")
    parser.add_argument("--seconds", type=float, default=1.0, help="time per table; at least three rounds always run")
    parser.add_argument("--output", type=Path, default=Path("runs/compare"), help="writes OUTPUT.md and OUTPUT.png")
    arguments = parser.parse_args()
    title, results = describe_platform(arguments.device), {}
    report = [title]
    print(title)
    for num_classes, batch_size, embedding_size in map(parse_size, arguments.sizes):
        for precision in arguments.precision:
            torch.manual_seed(0)
            torch.compiler.reset()
            name = f"C={num_classes:,}, B={batch_size}, D={embedding_size}, {precision}"
            workload = Workload(
                num_classes, batch_size, embedding_size, precision, arguments.device, arguments.noise_rate
            )
            results[name] = measure_cases(workload, arguments)
            report.append(f"\n## {name}\n\n{format_measurements(results[name])}")
            if workload.device.type == "cuda":
                report[-1] += f"\n\n{profile_kernels(workload.build_head_case('fused'))}"
            print(report[-1], flush=True)
            del workload
            gc.collect()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(arguments.output.with_suffix(".md"), ("\n".join(report) + "\n").encode())
    plot_results(results, title, arguments.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
