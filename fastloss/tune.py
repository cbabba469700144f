"""Times candidate tile shapes of the Triton backend for one problem size on this GPU, and saves the fastest.

    python -m fastloss.tune --classes 1000000 --batch 1024 --size 512 --dtype bfloat16

Each candidate must first match the results of the chunked backend. The heads use the saved tiles when the number of
classes and the batch size round up to the same powers of two, on the same GPU model and library versions. With sampling
or sharding, pass the number of classes that one rank processes in a step.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from fastloss import optim, self_check
from fastloss.files import write_atomic
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.ops.margin_softmax.triton import config
from fastloss.ops.margin_softmax.triton.config import Config, MatmulConfig
from fastloss.torch_internals import get_cuda_matmul_precision

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
MAX_TIME_RATIO = 0.98  # a candidate must take less than this fraction of the best time, so that noise selects none


def generate_candidates(field: str, best: Config) -> Iterator[Any]:
    """Yield other values for one field of `best`. Each changes one tile dimension or the kernel's schedule."""
    if field == "use_cublas":
        yield not best.use_cublas
        return
    if field == "grad_weight" and best.use_cublas:
        return
    matmul: MatmulConfig = getattr(best, field)
    dimensions = ("block_m", "block_k") if field == "logits" else ("block_m", "block_n", "block_k")
    for dimension, factor in itertools.product(dimensions, (0.5, 2)):
        size = int(getattr(matmul, dimension) * factor)
        if 16 <= size <= (best.d_alignment if (field, dimension) == ("logits", "block_k") else 256):
            yield matmul._replace(**{dimension: size})
    yield matmul._replace(num_warps=12 - matmul.num_warps, blocks_per_sm=3 - matmul.blocks_per_sm)  # 4 x 2 or 8 x 1
    yield from (matmul._replace(num_stages=count) for count in (2, 3, 4, 5) if count != matmul.num_stages)


class StepBenchmark:
    def __init__(
        self, num_classes: int, batch_size: int, embedding_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.device = device
        self.head = MarginSoftmaxLoss(
            num_classes, embedding_size, scale=8.0, compute_dtype=dtype, backend="chunked", device=device
        )
        # With lr=0 the weight is constant, and the momentum buffer after one step is the gradient.
        self.optimizer = optim.SGD(self.head, 0.0, momentum=0.9)
        self.embeddings = torch.randn(batch_size, embedding_size, device=device, requires_grad=True)
        self.labels = torch.randint(num_classes, (batch_size,), device=device)
        self.tolerance = 1e-3 if dtype == torch.float32 and get_cuda_matmul_precision() != "tf32" else 0.02
        self.expected = self.compute_results()
        self.head.backend = "triton"

    def run_step(self) -> torch.Tensor:
        self.optimizer.zero_grad()
        self.embeddings.grad = None
        (loss := self.head(self.embeddings, self.labels)).backward()
        self.optimizer.step()
        return loss.detach()

    def compute_results(self) -> dict[str, Any]:
        self.optimizer.state.clear()
        loss, state = self.run_step(), self.optimizer.state[self.head.weight]
        return {"loss": loss, "embeddings": self.embeddings.grad, "weight": state["momentum_buffer"]}

    def measure_seconds(self, repeats: int) -> float | str:
        """Return the median time of a step with the current config, or a message if it fails or is incorrect."""
        try:
            if (
                message := self_check.describe_mismatch(self.compute_results(), self.expected, self.tolerance)
            ) is not None:
                return message
        except Exception as error:  # for example, a tile that needs more shared memory than the GPU has
            return f"{type(error).__name__}: {str(error)[:80]}"
        times, synchronize = [], torch.get_device_module(self.device).synchronize
        for _ in range(repeats):
            synchronize()
            start = time.perf_counter()
            self.run_step()
            synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def tune_config(
    num_classes: int, batch_size: int, embedding_size: int, dtype: torch.dtype, device: torch.device, repeats: int
) -> None:
    benchmark = StepBenchmark(num_classes, batch_size, embedding_size, dtype, device)
    size_bucket = config.get_size_bucket(dtype, batch_size, embedding_size, num_classes)
    best_overrides: dict[str, Any] = {}

    def measure_overrides(overrides: dict[str, Any], title: str) -> float | str:
        config.set_tuned_config(device, size_bucket, overrides)
        result = benchmark.measure_seconds(repeats)
        print(f"{title}: {result if isinstance(result, str) else f'{result * 1e3:.3f} ms'}", flush=True)
        config.set_tuned_config(device, size_bucket, best_overrides)
        return result

    if isinstance(default_seconds := measure_overrides({}, "defaults"), str):
        raise SystemExit("the default tiles fail on this GPU; please report this as a bug")
    best_seconds = default_seconds
    for field, key in config.TUNING_KEYS.items():
        best_config = config.select_config(device, dtype, batch_size, embedding_size, num_classes)
        for value in generate_candidates(field, best_config):
            result = measure_overrides(best_overrides | {key: value}, f"{field} = {value}")
            if isinstance(result, float) and result < MAX_TIME_RATIO * best_seconds:
                best_overrides, best_seconds = best_overrides | {key: value}, result
                config.set_tuned_config(device, size_bucket, best_overrides)
    path = config.get_tuning_path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    saved = json.loads(path.read_text()) if path.exists() else {}
    write_atomic(path, json.dumps(saved | {size_bucket: best_overrides}, indent=2).encode())
    print(f"{default_seconds / best_seconds:.2f} times as fast as the defaults: {best_overrides}\nsaved to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fastloss.tune", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--classes", type=int, required=True, help="the number of classes")
    parser.add_argument("--batch", type=int, required=True, help="the batch size, summed over all ranks")
    parser.add_argument("--size", type=int, default=512, help="the embedding size")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="the dtype of the matmuls")
    parser.add_argument("--repeats", type=int, default=15, help="the number of timed steps for each candidate")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("no CUDA device is available")
    device = torch.device("cuda", torch.cuda.current_device())
    tune_config(arguments.classes, arguments.batch, arguments.size, DTYPES[arguments.dtype], device, arguments.repeats)


if __name__ == "__main__":
    main()
