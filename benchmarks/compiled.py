"""Compiles, without a GPU, the kernels that the heads launch, and reports the resources of each.

    python -m benchmarks.compiled 90 [--case NAME ...] [--json]

The heads run on meta tensors, under a Triton driver that reports the architecture and launches nothing.
"""

import argparse
import collections
import json
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastloss
from benchmarks.timing import format_table
from fastloss.ops.margin_softmax.triton import config

NUM_CLASSES = 85_742
MOMENTUM_SGD = partial(fastloss.optim.SGD, momentum=0.9)
CASES: dict[str, dict[str, Any]] = {
    "bf16": {"compute_dtype": torch.bfloat16},
    "fp16": {"compute_dtype": torch.float16, "batch_size": 256, "optimizer_type": MOMENTUM_SGD},
    "reid": {
        "compute_dtype": torch.float16,
        "num_classes": 751,
        "batch_size": 64,
        "embedding_size": 2048,
        "optimizer_type": MOMENTUM_SGD,
    },
    "128 rows": {
        "compute_dtype": torch.bfloat16,
        "batch_size": 128,
        "optimizer_type": partial(MOMENTUM_SGD, state_dtype=torch.bfloat16),
    },
    "fp32": {},
    "tf32": {"tf32": True},
    "repface": {"compute_dtype": torch.bfloat16, "num_samples": 10**6, "optimizer_type": fastloss.optim.AdamW},
    "sampled repface": {"compute_dtype": torch.bfloat16, "num_samples": 10**6, "sample_rate": 0.1},
    "small": {
        "compute_dtype": torch.bfloat16,
        "batch_size": 32,
        "embedding_size": 192,
        "sample_rate": 0.1,
        "margin": fastloss.AdaFace(),
        "optimizer_type": MOMENTUM_SGD,
    },
    "riemannian": {
        "dtype": torch.bfloat16,
        "compute_dtype": torch.bfloat16,
        "batch_size": 128,
        "margin": fastloss.Circle(),
        "optimizer_type": fastloss.optim.RiemannianRMSprop,
    },
    "sphereface2": {"compute_dtype": torch.bfloat16, "head_type": fastloss.SphereFace2Loss},
    "filter": {"compute_dtype": torch.bfloat16, "interclass_threshold": 0.4, "label_smoothing": 0.1},
    "sub_centers": {"compute_dtype": torch.bfloat16, "sub_centers": 3},
    "wide": {
        "compute_dtype": torch.bfloat16,
        "embedding_size": 1024,
        "sub_centers": 3,
        "mining": fastloss.CurricularFace(),
    },
}


class KernelResources(NamedTuple):
    case: str
    kernel: str
    launches: int
    programs: int  # in the first launch
    registers: int
    spills: int  # bytes per thread
    shared: int
    tensor_cores: str
    scalar_16bit_loads: int  # from global memory
    atomics: int
    barriers: int


class _CompileOnlyDriver:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # which keys the cache of compiled kernels

    def get_current_stream(self, device: int) -> int:
        return 0


@contextmanager
def _compile_without_launching(capability: int) -> Iterator[list[Any]]:
    """Collect the compiled kernel and the number of programs of every launch."""
    launched, run = [], JITFunction.run

    def compile_only(self: JITFunction, *args: Any, **keywords: Any) -> None:
        launched.append((run(self, *args, **keywords | {"warmup": True}), math.prod(keywords["grid"])))

    triton.runtime.driver.set_active(_CompileOnlyDriver(capability))
    properties = config.DeviceProperties(capability, 132)
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(config, "get_device_properties", lambda device: properties),
    ):
        yield launched


def _run_step(
    batch_size: int = 1024,
    embedding_size: int = 512,
    num_classes: int = NUM_CLASSES,
    optimizer_type: Any = None,
    tf32: bool = False,
    head_type: Any = fastloss.MarginSoftmaxLoss,
    **options: Any,
) -> None:
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    head_type = fastloss.RepFaceLoss if "num_samples" in options else head_type
    head = head_type(num_classes, embedding_size, backend="triton", device="meta", **options)
    optimizer = optimizer_type and optimizer_type(head, lr=0.1)
    labels = torch.zeros(batch_size, dtype=torch.int64, device="meta")
    head(torch.empty(batch_size, embedding_size, device="meta", requires_grad=True), labels, indices=labels).backward()
    if optimizer:
        optimizer.step()


def _read_resources(case: str, kernel: Any, launches: int, programs: int) -> KernelResources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = dict(
            re.findall(r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        )
    ptx = kernel.asm["ptx"]
    stack = (
        int(report["STACK"]) // 8 * 8
        - 4 * ("__local_depot" in ptx)
        - sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))
    )  # local arrays, which sin and cos use, are not spills
    mma_instructions = ", ".join(
        sorted(set(re.findall(r"(wgmma|tcgen05|mma)\.(?:mma_async|mma\.|sync\.aligned\.m)", ptx)))
    )
    scalar_loads = len(re.findall(r"ld\.global\S*(?<!\.v[248])\.b16", ptx))
    memory = int(report["REG"]), max(stack, 0), kernel.metadata.shared
    atomics, barriers = (len(re.findall(pattern, ptx)) for pattern in (r"\s(?:atom|red)\.", r"\sbar\.sync"))
    return KernelResources(
        case, kernel.name, launches, programs, *memory, mma_instructions, scalar_loads, atomics, barriers
    )


def measure_resources(capability: int, case: str) -> list[KernelResources]:
    with _compile_without_launching(capability) as launched:
        _run_step(**CASES[case])
        counts, programs = collections.Counter(kernel for kernel, _ in launched), dict(reversed(launched))
        _run_step(**CASES[case] | {"batch_size": CASES[case].get("batch_size", 1024) - 3})
    if recompiled := {kernel.name for kernel, _ in launched if kernel not in counts}:
        raise RuntimeError(f"{case}: a different batch size recompiled {', '.join(recompiled)}")
    return [_read_resources(case, kernel, launches, programs[kernel]) for kernel, launches in counts.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capability", type=int, help="such as 80, 89 or 90")
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    rows = [row for case in arguments.case for row in measure_resources(arguments.capability, case)]
    print(
        json.dumps([row._asdict() for row in rows]) if arguments.json else format_table(KernelResources._fields, rows)
    )


if __name__ == "__main__":
    main()
