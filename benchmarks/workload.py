"""The inputs of a benchmark, the training steps that are timed on them, and the operations that bound their time."""

import collections
import ctypes
import functools
import re
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import fastloss
from fastloss.ops.margin_softmax.workspace import buffer_pool
from fastloss.torch_internals import multiply_with_onednn

SGD_OPTIONS: dict[str, Any] = {"lr": 1e-6, "momentum": 0.9, "weight_decay": 5e-4}
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NUM_SAMPLES = 5_000_000  # in RepFace's memory bank

type Case = Callable[[], object]


def parse_size(size: str) -> tuple[int, int, int]:
    """Parses "CxB" or "CxBxD" into the number of classes, the batch size and the embedding size (512 by default)."""
    num_classes, batch_size, embedding_size = (*map(int, size.split("x")), 512)[:3]
    return num_classes, batch_size, embedding_size


class Workload:
    """A batch, a float32 weight and a momentum buffer. All cases use the same ones, so that many fit in memory.

    "bf16" is autocast with bf16 embeddings. "fp16" has float32 embeddings, with `compute_dtype` for fastloss and
    autocast for the peers.
    """

    def __init__(
        self,
        num_classes: int,
        batch_size: int,
        embedding_size: int,
        precision: str,
        device: torch.device | str,
        noise_rate: float = 0.1,
    ) -> None:
        self.num_classes, self.precision, self.device = num_classes, precision, torch.device(device)
        self.dtype = PRECISIONS[precision]
        self.compute_dtype = torch.float16 if precision == "fp16" else None
        self.weight = torch.nn.Parameter(torch.empty(num_classes, embedding_size, device=device).normal_(std=0.01))
        self.momentum = torch.zeros_like(self.weight)
        self.labels = torch.randint(num_classes, (batch_size,), device=device)
        self.indices = torch.randint(NUM_SAMPLES, (batch_size,), device=device)
        # As in training with label noise: embeddings lie near their class's center, and some labels are wrong.
        true_classes = torch.where(torch.rand(batch_size, device=device) < noise_rate, self.labels.roll(1), self.labels)
        noise = torch.randn(batch_size, embedding_size, device=device)
        embeddings = noise + 100 * self.weight.detach()[true_classes] * torch.rand(batch_size, 1, device=device)
        self.embeddings = embeddings.to(torch.bfloat16 if precision == "bf16" else torch.float32).requires_grad_()

    def autocast(self, is_peer: bool = False) -> torch.autocast:
        enabled = self.precision == "bf16" or (self.precision == "fp16" and is_peer)
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled=enabled)

    def build_head(self, head_type: Any = fastloss.MarginSoftmaxLoss, **options: Any) -> Any:
        if head_type is fastloss.RepFaceLoss:
            options = {"num_samples": NUM_SAMPLES, "correction_start": 0, "protect_classes": False} | options
        head = head_type(*self.weight.shape, compute_dtype=self.compute_dtype, device="meta", **options)
        if head.sub_centers > 1:
            head.to_empty(device=self.device).reset_parameters()
            return head
        head.weight = self.weight
        return head

    def build_torch_sgd(self, weight: Tensor) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD([weight], fused=True, **SGD_OPTIONS)
        if weight.numel() == self.momentum.numel():
            optimizer.state[weight]["momentum_buffer"] = self.momentum.view(weight.shape)
        return optimizer

    def build_fused_sgd(self, head: Any, lazy: bool = False) -> torch.optim.Optimizer:
        optimizer = fastloss.optim.SGD(head, lazy=lazy, **SGD_OPTIONS)
        if head.weight is self.weight:
            optimizer.state[head.weight]["momentum_buffer"] = self.momentum
        return optimizer

    def build_case(
        self,
        compute_loss: Callable[[Tensor, Tensor], Tensor],
        optimizer: Any,
        *,
        step: bool = True,
        is_peer: bool = False,
    ) -> Case:
        """A function that runs the forward and backward passes, and then `optimizer.step()` if `step` is true."""

        def run_case() -> None:
            with self.autocast(is_peer):
                loss = compute_loss(self.embeddings, self.labels)
            loss.backward()
            if step:
                optimizer.step()
            optimizer.zero_grad()
            self.embeddings.grad = None

        return run_case

    def build_peer_case(self, compute_loss: Callable[[Tensor, Tensor, Tensor], Tensor], step: bool = True) -> Case:
        """`build_case` for a function of (embeddings, weight, labels), with `torch.optim.SGD`."""
        optimizer = self.build_torch_sgd(self.weight)
        return self.build_case(lambda x, y: compute_loss(x, self.weight, y), optimizer, step=step, is_peer=True)

    def build_head_case(self, optimizer_name: Literal["torch", "fused", "lazy"] | None, **options: Any) -> Case:
        """`build_case` for a new head with `options`. There is no optimizer step if `optimizer_name` is None."""
        head = self.build_head(**options)
        if optimizer_name in ("fused", "lazy"):
            optimizer = self.build_fused_sgd(head, lazy=optimizer_name == "lazy")
        else:
            optimizer = self.build_torch_sgd(head.weight)
        return self.build_case(
            lambda x, y: head(x, y, indices=self.indices), optimizer, step=optimizer_name is not None
        )

    def build_bound_cases(self) -> dict[str, Case]:
        """One copy of the weight, named "copy", and a step's three matmuls, each named "matmul: implementation".

        On a CPU, the matmuls run in chunks that fit in the cache, and half precision is also tried in float32.
        """
        is_cpu, destination = self.device.type == "cpu", torch.empty_like(self.momentum)
        chunk_count = -(-self.num_classes // 2048) if is_cpu else 1
        chunk_size = self.num_classes // chunk_count if is_cpu else self.num_classes // 64 * 64
        matmuls: dict[str, dict[str, Case]] = collections.defaultdict(dict)
        for dtype in {self.dtype, torch.float32} if is_cpu else {self.dtype}:
            x, w = self.embeddings.detach().to(dtype), self.weight.detach()[:chunk_size].to(dtype)
            logits = x @ w.T
            for name, (a, b) in {"logits": (x, w), "grad_x": (logits, w.T), "grad_weight": (logits.T, x.T)}.items():
                matmuls[name][f"F.linear, {dtype}"] = functools.partial(F.linear, a, b)
                if is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
                    matmuls[name]["oneDNN"] = functools.partial(multiply_with_onednn, a.contiguous(), b.contiguous())
        cases: dict[str, Case] = {"copy": lambda: destination.copy_(self.weight.detach())}
        for name, implementations in matmuls.items():
            for implementation, case in (_drop_slow_cases(implementations) if is_cpu else implementations).items():
                cases[f"{name}: {implementation}"] = functools.partial(_repeat_case, case, chunk_count)
        return cases


def _drop_slow_cases(cases: dict[str, Case]) -> dict[str, Case]:
    """Keeps the cases within 4x of the fastest. On a CPU without bf16 instructions, bf16 can be 100x slower."""
    seconds = {name: min(timeit.repeat(case, number=1, repeat=3)) for name, case in cases.items()}
    return {name: case for name, case in cases.items() if seconds[name] < 4 * min(seconds.values())}


def _repeat_case(case: Case, count: int) -> None:
    for _ in range(count):
        case()


def measure_peak_bytes(case: Case, device: torch.device) -> int:
    """The peak memory during a call of `case`, minus the memory in use before it. On the CPU, this requires Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        case()
        return torch.cuda.max_memory_allocated(device) - initial_bytes

    def read_status_bytes(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    buffer_pool.clear()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak resident set size
    initial_bytes = read_status_bytes("VmRSS")
    case()
    return read_status_bytes("VmHWM") - initial_bytes
