"""Interleaved timing, so that a drift in the machine's speed affects all cases equally."""

import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

import torch

BURST_SECONDS = 0.02  # short calls are timed in bursts of this duration, as a training loop would issue them


@dataclass(frozen=True)
class Timing:
    """The median and the interquartile range of the time per call, in seconds."""

    median: float
    spread: float


def _time_calls(case: Callable[[], object], call_count: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        case()
    synchronize()
    return (time.perf_counter() - start) / call_count


def time_interleaved(
    cases: dict[str, Callable[[], object]], device: torch.device | str, seconds: float = 1.0, min_rounds: int = 3
) -> dict[str, Timing]:
    """Warms up each case, then times the cases round-robin for about `seconds` in total."""
    device = torch.device(device)
    call_counts = {}
    for name, case in cases.items():
        call_seconds = _time_calls(case, 1, device)
        if device.type != "cpu" or call_seconds < 0.1:  # the first call may have compiled
            case()
            call_seconds = _time_calls(case, 1, device)
        call_counts[name] = max(
            1 if device.type == "cpu" or call_seconds > 0.03 else 4, int(BURST_SECONDS / call_seconds)
        )
    samples: dict[str, list[float]] = {name: [] for name in cases}
    deadline, round_count = time.perf_counter() + seconds, 0
    while round_count < min_rounds or time.perf_counter() < deadline:
        for name, case in cases.items():
            samples[name].append(_time_calls(case, call_counts[name], device))
        round_count += 1
    quartiles = {name: statistics.quantiles(values, n=4, method="inclusive") for name, values in samples.items()}
    return {name: Timing(median, high - low) for name, (low, median, high) in quartiles.items()}


def describe_platform(device: torch.device | str) -> str:
    """The hardware and software versions, as the title of a table of timings."""
    if torch.device(device).type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    else:
        hardware = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), "
        hardware += f"{torch.get_num_threads()} threads"
    try:
        triton = f", Triton {version('triton')}"
    except PackageNotFoundError:
        triton = ""
    return f"{hardware}, Python {platform.python_version()}, PyTorch {torch.__version__}{triton}"
