"""Check that RepFace outperforms ArcFace on real voices and faces with 40% flipped labels.

    python -m benchmarks.accuracy.check DATA --device cuda

DATA is the directory with speechocean762.npz and lfw.npz: see docs/benchmarks.md. The baseline is ArcFace with scale 30
and margin 0.2, which is far stronger in these short runs than with its defaults. This is a regression check: the
benchmark's grid search finds a still stronger baseline. No result is cached. The exit status is 1 if a metric is not
finite, or if RepFace's TAR does not exceed the baseline's by the task's minimum gain.
"""

import argparse
import math
import time
from pathlib import Path

import torch

from benchmarks.accuracy.devices import add_device_option, require_device
from benchmarks.accuracy.tasks import TASKS, Task, exit_on_data_error
from benchmarks.accuracy.training import Metrics, Variant, run_experiment
from benchmarks.timing import describe_platform

NOISE = "flip40"
MIN_TAR_GAINS = {"voices": 10.0, "lfw": 3.0}  # in percentage points
RUNS = {"RepFace": (Variant(), "repface"), "tuned ArcFace": (Variant(margin=0.2, scale=30.0), "plain")}


def find_failures(results: dict[str, Metrics], min_gain: float) -> list[str]:
    """Return a message for each failed condition. `results` has the metrics of each of `RUNS`."""
    failures = [
        f"{metric_name} of {run_name} is {value}"
        for run_name, metrics in results.items()
        for metric_name, value in metrics.items()
        if isinstance(value, float) and not math.isfinite(value)
    ]
    if (gain := results["RepFace"]["score"] - results["tuned ArcFace"]["score"]) < min_gain:
        failures.append(f"RepFace's TAR gain over tuned ArcFace is {gain:.1f} points, expected at least {min_gain:g}")
    return failures


def check_task(task_name: str, task: Task, seed: int, device: torch.device) -> list[str]:
    """Train each of `RUNS` on `task`, print its result, and return the failure messages."""
    results = {}
    for run_name, (variant, method) in RUNS.items():
        start_time = time.perf_counter()
        results[run_name] = metrics = run_experiment(task, variant, NOISE, method, seed, device)
        print(
            f"{task_name}, {NOISE}, {run_name}: TAR {metrics['score']:.1f}% at FAR {task.far:g}, "
            f"backend {metrics['backend']}, {time.perf_counter() - start_time:.1f} s",
            flush=True,
        )
    return [f"{task_name}: {failure}" for failure in find_failures(results, MIN_TAR_GAINS[task_name])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--tasks", nargs="+", choices=MIN_TAR_GAINS, default=list(MIN_TAR_GAINS))
    parser.add_argument("--seed", type=int, default=0)
    add_device_option(parser)
    options = parser.parse_args()
    with exit_on_data_error():  # load every file before training, to fail early
        tasks = {name: TASKS[name](options.data, options.data) for name in options.tasks}
    require_device(options.device)
    torch.set_flush_denormal(True)
    print(describe_platform(options.device), flush=True)
    failures = [
        failure for name, task in tasks.items() for failure in check_task(name, task, options.seed, options.device)
    ]
    if failures:
        raise SystemExit("\n".join(f"FAILED {failure}" for failure in failures))
    print("passed")


if __name__ == "__main__":
    main()
