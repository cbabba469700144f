"""The host time of a training step on the Triton backend, which limits the speed of a small or sampled head.

    python -m benchmarks.host_time [--profile CASE]

It needs no GPU. The tensors are tiny and on the CPU, the host code takes the branches that it takes on a GPU, and
the real launchers call a stub driver. The real driver's launch time is excluded, for eager PyTorch too.
"""

import argparse
import cProfile
import ctypes
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import fastloss
from benchmarks import peers
from benchmarks.stub_driver import LaunchCallback, use_stub_driver
from benchmarks.timing import describe_platform, format_table
from fastloss import checks
from fastloss.native import per_sample

BATCH_SIZE, NUM_CLASSES, EMBEDDING_SIZE = 2, 16, 4
SGD: dict[str, Any] = {"lr": 0.0, "momentum": 0.9, "weight_decay": 5e-4}
Step = Callable[[], None]


def _create_step(loss: Callable[[Tensor, Tensor], Tensor], optimizer: Any) -> Step:
    embeddings, labels = torch.randn(BATCH_SIZE, EMBEDDING_SIZE, requires_grad=True), torch.arange(BATCH_SIZE)

    def step() -> None:
        embeddings.grad = None
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(embeddings, labels)
        value.backward()
        optimizer.step()

    return step


def _create_fastloss_step(head_type: Any = fastloss.MarginSoftmaxLoss, **options: Any) -> Step:
    head, indices = head_type(NUM_CLASSES, EMBEDDING_SIZE, backend="triton", **options), torch.arange(BATCH_SIZE)
    optimizer = fastloss.optim.SGD(head, lazy=head.sample_rate < 1, **SGD)
    if head_type is fastloss.RepFaceLoss:
        return _create_step(lambda x, y: head(x, y, indices=indices), optimizer)
    return _create_step(head, optimizer)


def create_cases() -> dict[str, Step]:
    weight = torch.nn.Parameter(torch.randn(NUM_CLASSES, EMBEDDING_SIZE))
    return {
        "eager": _create_step(
            lambda x, y: peers.compute_eager_loss(x, weight, y), torch.optim.SGD([weight], fused=True, **SGD)
        ),
        "ArcFace": _create_fastloss_step(),
        "RepFace, cleaning": _create_fastloss_step(fastloss.RepFaceLoss, num_samples=100, correction_start=None),
        "RepFace, correcting": _create_fastloss_step(fastloss.RepFaceLoss, num_samples=100, correction_start=0),
        "sampled, lazy": _create_fastloss_step(sample_rate=0.5),
        "AdaFace": _create_fastloss_step(margin=fastloss.AdaFace()),
    }


class _KernelCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "aten" and not func.is_view and "empty" not in func.__name__
        return func(*args, **kwargs or {})


def _count_launches(step: Step, library: ctypes.CDLL) -> tuple[int, int]:
    """Return the number of fastloss's launches and of PyTorch kernels in one step."""
    launched: list[object] = []
    library.set_launch_callback(callback := LaunchCallback(lambda *launch: launched.append(launch)))
    with _KernelCounter() as counter:
        step()
    library.set_launch_callback(None)
    del callback
    return len(launched), counter.count


def _measure_microseconds(steps: dict[str, Step], rounds: int = 40, repeats: int = 20) -> dict[str, float]:
    """Return the CPU time of each step in its fastest round."""
    min_times = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds):
        for name, step in steps.items():
            start = time.process_time()
            for _ in range(repeats):
                step()
            min_times[name] = min(min_times[name], (time.process_time() - start) / repeats * 1e6)
    return min_times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", metavar="CASE", help="a name from the table")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the kernels' outputs are never written
    with (
        use_stub_driver() as library,
        mock.patch.object(per_sample, "launch_on_cpu", per_sample.launch_on_gpu),
        mock.patch.object(checks, "check_values", checks.assert_values),
    ):
        steps = create_cases()
        if arguments.profile:
            (step := steps[arguments.profile])()
            with cProfile.Profile() as profile:
                for _ in range(1000):
                    step()
            profile.print_stats("cumtime")
            return
        times = _measure_microseconds(steps)
        rows = [
            [name, f"{us:.0f}", f"{us / times['eager']:.2f}", *_count_launches(steps[name], library)]
            for name, us in times.items()
        ]
    print(describe_platform("cpu"))
    print(format_table(["step", "us", "time / eager's", "fastloss kernels", "PyTorch kernels"], rows))


if __name__ == "__main__":
    main()
