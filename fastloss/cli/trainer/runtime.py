"""The device, precision and distributed state of this process, which runs alone or as one rank under torchrun."""

import argparse
import datetime
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fastloss.cli.arguments import parse_non_negative_int
from fastloss.cli.errors import UsageError

AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def add_runtime_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    group.add_argument(
        "--precision", type=str.lower, choices=AUTOCAST_DTYPES, help="default: bf16 if the GPU supports it, else fp32"
    )
    group.add_argument(
        "--workers",
        type=parse_non_negative_int,
        metavar="N",
        help="number of DataLoader workers (default: 0; up to 8 with a GPU)",
    )


@dataclass(frozen=True)
class Runtime:
    """Execution settings. Unlike `TrainingConfig`, these may change when a run resumes."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"
    num_workers: int = 0
    fused_optimizer: bool = False
    skip_damaged: bool = False
    logged_errors: set[str] = field(default_factory=set, compare=False)  # so that each skipped image is logged once

    @classmethod
    def from_arguments(cls, args: argparse.Namespace, **fields: Any) -> "Runtime":
        """Resolve the options of `add_runtime_arguments`, and make this rank's GPU the current device."""
        if args.device == "cpu":
            return cls(torch.device("cpu"), args.precision or "fp32", args.workers or 0, **fields)
        if not torch.cuda.is_available():
            raise UsageError("--device cuda: no GPU is available to PyTorch")
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
        precision = args.precision or ("bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32")
        cores_per_rank = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(device, precision, min(8, cores_per_rank) if args.workers is None else args.workers, **fields)

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.world_size > 1 else None

    @property
    def rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else 0

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, AUTOCAST_DTYPES[self.precision], enabled=self.precision != "fp32")

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.process_group is not None:
            dist.broadcast_object_list(values, src=0)
        return values[0]

    def gather_object[T](self, value: T) -> list[T]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        values = [value] * self.world_size if self.rank == 0 else []
        if self.process_group is not None:
            dist.gather_object(value, values or None, dst=0)
        return values


@contextmanager
def init_distributed(device: torch.device) -> Iterator[None]:
    """Initialize the default process group if torchrun started several processes."""
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_distributed:
        timeout = datetime.timedelta(hours=2)  # The other ranks wait while rank 0 runs verification.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    yield
    if is_distributed:
        dist.barrier()
        dist.destroy_process_group()
