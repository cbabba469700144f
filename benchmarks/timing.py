"""The timer of `fastloss check`, a kernel profile, and the format of the benchmarks' tables."""

from collections.abc import Callable, Iterable, Sequence

import torch

from fastloss.cli.diagnostics.timing import Timing, describe_platform, time_interleaved

__all__ = ["Timing", "describe_platform", "format_table", "profile_kernels", "time_interleaved"]


def profile_kernels(case: Callable[[], object], repeat_count: int = 3, row_count: int = 8) -> str:
    """A table of the GPU kernels that take the most time in one call of `case`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeat_count):
            case()
        torch.cuda.synchronize()
    events = [event for event in profile.key_averages() if event.device_time_total]
    events.sort(key=lambda event: -event.device_time_total)
    totals = [(event.key[:40], event.count, event.device_time_total) for event in events[:row_count]]
    totals.append(("total", sum(event.count for event in events), sum(event.device_time_total for event in events)))
    rows = ([name, count // repeat_count, f"{time / repeat_count / 1e3:.3f}"] for name, count, time in totals)
    return format_table(["kernel", "launches", "ms"], rows)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Formats `header` and `rows` as a Markdown table."""
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
