"""Runs the parity checks and the benchmarks on a GPU, and writes the results with the GPU model and software versions.

    python -m benchmarks.gpu_check [STAGE ...] [--output runs/gpu] [--data data]

The first stage, `quick`, checks parity and takes one timing against the baselines within three minutes. Each stage
streams its output and is killed at its timeout. A failed stage does not stop the later ones, but sets exit status 1.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.timing import describe_platform

TEST_DIRECTORIES = [f"tests/{name}" for name in ("nn", "ops", "distributed", "optim", "native", "rules", "ordinal")]
# These tests use only the CPU, such as offline compilation and the build of csrc.
CPU_ONLY_TESTS = [
    "tests/ops/margin_softmax/triton/test_compiled_kernels.py",
    "tests/native/test_build.py",
    "tests/native/test_cuda_build.py",
    "tests/native/test_sanitizers.py",
    "tests/native/test_softmax_sweep.py",
    "tests/ops/margin_softmax/test_cpu.py",
]
LARGE_TEST_MARKER = "exclusive_gpu"


class Stage(NamedTuple):
    timeout_seconds: int
    command: list[str]


def build_stages(output_directory: Path, data_directory: Path = Path("data")) -> dict[str, Stage]:
    python, worker_count = [sys.executable, "-m"], str(min(8, os.cpu_count() or 1))
    pytest = [*python, "pytest", "-v", "--tb=short"]
    parallel_tests = [*pytest, "-n", worker_count, "-m", f"not {LARGE_TEST_MARKER}", *TEST_DIRECTORIES]
    parallel_tests += [f"--ignore={path}" for path in CPU_ONLY_TESTS]
    smoke_test = [*python, "benchmarks.smoke_test"]
    # Without the caching allocator, each tensor has its own bounds.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]

    def build_compare_stage(size: str) -> Stage:
        output_path = output_directory / f"compare-{size}"
        return Stage(280, [*python, "benchmarks.compare", "--sizes", size, "--output", str(output_path)])

    return {
        "quick": Stage(170, [*smoke_test, "parity", "timing", "compiled-timing"]),
        "parity": Stage(540, parallel_tests),
        "large": Stage(240, [*pytest, "-m", LARGE_TEST_MARKER, *TEST_DIRECTORIES]),
        "nccl": Stage(180, [*smoke_test, "nccl"]),
        **{f"compare-{size}": build_compare_stage(size) for size in ("1000000x1024", "1000000x128", "100000x512")},
        "accuracy": Stage(240, [*python, "benchmarks.accuracy.check", str(data_directory), "--device", "cuda"]),
        "sweep": Stage(480, [*python, "benchmarks.sweep", "modes", "options", "sizes"]),
        "row-losses": Stage(240, [*python, "benchmarks.row_losses", "--device", "cuda"]),
        "sanitizer": Stage(480, [*sanitizer, *smoke_test, "parity", "more-parity", "row-losses"]),
    }


def run_stage(stage: Stage, log_path: Path, title: str) -> str:
    """Streams the stage's output to stdout and `log_path`, and returns its status."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(
        stage.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment, process_group=0
    )
    assert process.stdout is not None
    timer = threading.Timer(stage.timeout_seconds, os.killpg, (process.pid, signal.SIGKILL))
    timer.start()
    try:
        with log_path.open("w", buffering=1) as log:
            print(title, file=log)
            for line in process.stdout:
                log.write(line)
                if "PASSED" not in line and not line.startswith("tests/") and line.strip():
                    print(line, end="", flush=True)
        exit_code = process.wait()
    finally:
        timer.cancel()
        if process.poll() is None:  # interrupted
            os.killpg(process.pid, signal.SIGKILL)
    return {0: "passed", -signal.SIGKILL: f"timed out after {stage.timeout_seconds} s"}.get(exit_code, "failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"of {', '.join(build_stages(Path()))}; all by default"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"))
    data_help = "the directory with speechocean762.npz and lfw.npz, for the accuracy stage; default: %(default)s"
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIRECTORY", help=data_help)
    arguments = parser.parse_args()
    stages = build_stages(arguments.output, arguments.data)
    if unknown := set(arguments.stages) - set(stages):
        parser.error(f"unknown stage {', '.join(unknown)}")
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no CUDA device")
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(title := describe_platform("cuda"), flush=True)
    statuses = {}
    for name in arguments.stages or stages:
        print(f"== {name}", flush=True)
        statuses[name] = run_stage(stages[name], arguments.output / f"{name}.txt", title)
        print(f"== {name} {statuses[name]}", flush=True)
    print("; ".join(f"{name} {status}" for name, status in statuses.items()))
    sys.exit(any(status != "passed" for status in statuses.values()))


if __name__ == "__main__":
    main()
