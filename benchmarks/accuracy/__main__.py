"""Compare RepFace with the default and the tuned margin softmax, oracles and other methods, under synthetic noise.

    python -m benchmarks.accuracy DATA --tasks voices lfw --device cuda

DATA is the directory with the tasks' data files: see docs/benchmarks.md. Each finished run is appended to a file in
--output, so the command can be interrupted and resumed; use a new output directory after changing the code. The
tuned methods use the best of a grid of scales and margins, which the table prints as SCALE/MARGIN.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import statistics
import sys
from pathlib import Path

import torch

from benchmarks.accuracy.devices import add_device_option, read_clock, require_device
from benchmarks.accuracy.methods import METHODS, TUNED_METHODS, TUNING_GRID
from benchmarks.accuracy.noise import NOISES, get_oracle_noise, parse_noise
from benchmarks.accuracy.tasks import TASKS, exit_on_data_error
from benchmarks.accuracy.training import VARIANTS, Metrics, run_experiment
from benchmarks.timing import describe_platform, format_table

DETECTION_METRICS = ("wrong", "noise_rate", "listed", "precision", "recall", "coverage")  # of RepFace runs only

type GridPoint = tuple[float, float]  # scale, margin
type Case = tuple[str, str, str]  # task name, variant name, noise


def _format_grid_point(grid_point: GridPoint) -> str:
    return "{:g}/{:g}".format(*grid_point)


class ResultCache:
    """The metrics of the runs on one device type. Each run is computed once and appended to a JSON Lines file."""

    def __init__(self, data_directory: Path, output_directory: Path, device: torch.device, read_only: bool) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self.path, self.device, self.read_only = output_directory / "runs.jsonl", device, read_only
        self.load_task = functools.cache(lambda name: TASKS[name](data_directory, output_directory))
        lines = self.path.read_text(encoding="utf-8").splitlines() if self.path.exists() else []
        self.entries = {
            tuple(entry["run"]): entry for entry in map(json.loads, lines) if entry.get("device", "cpu") == device.type
        }

    def get_metrics(
        self, task_name: str, variant_name: str, noise: str, method: str, seed: int, grid_point: GridPoint | None = None
    ) -> Metrics | None:
        """Return the run's metrics, training on a cache miss. With `read_only`, a miss returns None."""
        variant = VARIANTS[variant_name]
        if grid_point is not None:
            variant = dataclasses.replace(variant, scale=grid_point[0], margin=grid_point[1])
            variant_name += f"@{_format_grid_point(grid_point)}"
        if method == "oracle":
            noise = get_oracle_noise(noise)
            method = "plain" if noise == "clean" else method
        key = task_name, variant_name, noise, method, seed
        if key not in self.entries and not self.read_only:
            with exit_on_data_error():
                task = self.load_task(task_name)
            start_time = read_clock(self.device)
            metrics = run_experiment(task, variant, noise, method, seed, self.device)
            seconds = round(read_clock(self.device) - start_time, 1)
            self.entries[key] = {"run": key, "device": self.device.type, "seconds": seconds, **metrics}
            with self.path.open("a", encoding="utf-8") as file:
                print(json.dumps(self.entries[key]), file=file)
            print(*key, f"{metrics['score']:.1f} in {seconds} s", file=sys.stderr)
        return self.entries.get(key)


def _format_mean(runs: list[Metrics], metric_name: str) -> str:
    values = [metrics[metric_name] for metrics in runs if metric_name in metrics]
    return f"{statistics.mean(values):.1f}" if values else ""


def _format_score(runs: list[Metrics], seed_count: int) -> str:
    """Format the mean score, followed by the run count in parentheses if that is less than `seed_count`."""
    return _format_mean(runs, "score") + (f" ({len(runs)})" if 0 < len(runs) < seed_count else "")


def _format_max_recall_drop(plain_runs: list[Metrics], repface_runs: list[Metrics]) -> str:
    """Format the largest per-class recall drop from the plain head to RepFace, averaged over their common seeds."""
    recall_pairs = [
        (plain["recalls"], repface["recalls"])
        for plain, repface in zip(plain_runs, repface_runs, strict=False)
        if "recalls" in plain
    ]
    return f"{torch.tensor(recall_pairs).mean(0).diff(dim=0).neg().max():.1f}" if recall_pairs else ""


def _collect_runs(
    cache: ResultCache, case: Case, method: str, seed_count: int
) -> tuple[list[Metrics], GridPoint | None]:
    """Return the metrics of each seed, and for a tuned method the grid point with the best test score for seed 0."""
    grid_point = None
    if method in TUNED_METHODS:
        method = TUNED_METHODS[method]
        grid_runs = {point: cache.get_metrics(*case, method, 0, point) for point in TUNING_GRID}
        scores = {point: run["score"] for point, run in grid_runs.items() if run and not math.isnan(run["score"])}
        grid_point = max(scores, key=scores.__getitem__, default=TUNING_GRID[0])
    runs = [cache.get_metrics(*case, method, seed, grid_point) for seed in range(seed_count)]
    return [metrics for metrics in runs if metrics], grid_point


def build_table(cache: ResultCache, options: argparse.Namespace) -> str:
    """Return a Markdown table of the metrics' means over the seeds."""
    rows = []
    for case in itertools.product(options.tasks, options.variants, options.noises):
        runs, scores = {}, []
        for method in options.methods:
            runs[method], grid_point = _collect_runs(cache, case, method, options.seeds)
            suffix = f" at {_format_grid_point(grid_point)}" if grid_point and runs[method] else ""
            scores.append(_format_score(runs[method], options.seeds) + suffix)
        repface_runs = runs.get("repface", [])
        detection = [_format_mean(repface_runs, name) for name in DETECTION_METRICS]
        if any(scores):
            rows.append([*case, *scores, *detection, _format_max_recall_drop(runs.get("plain", []), repface_runs)])
    return format_table(["task", "variant", "noise", *options.methods, *DETECTION_METRICS, "most recall lost"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the data directory; the synthetic tasks do not read it")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    parser.add_argument("--noises", nargs="+", default=NOISES, help="default: %(default)s")
    methods = [*METHODS, *TUNED_METHODS]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs", "accuracy"))
    parser.add_argument("--finished", action="store_true", help="print the cached runs without training")
    add_device_option(parser)
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {options.seeds}")
    try:
        for noise in options.noises:
            parse_noise(noise)
    except ValueError as error:
        parser.error(f"--noises: {error}")
    require_device(options.device)
    torch.set_flush_denormal(True)
    print(build_table(ResultCache(options.data, options.output, options.device, options.finished), options))
    print(f"\nPercent. {describe_platform(options.device)}")


if __name__ == "__main__":
    main()
