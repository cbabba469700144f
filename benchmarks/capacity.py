"""Builds, steps, saves and loads a very large bf16 RepFace head, and reports the time and peak memory of each stage.

    python -m benchmarks.capacity --classes 14000000 --samples 70000000

Those sizes need 19 GB of memory and 18 GB of disk space. On the CPU, this requires Linux.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import fastloss
from benchmarks.timing import describe_platform, format_table
from benchmarks.workload import Case, measure_peak_bytes
from fastloss.ops.repface.bank import BANK_KEYS

NOISE_RATE = 0.1


def measure_stages(arguments: argparse.Namespace, checkpoint_directory: Path) -> list[list[str]]:
    device, heads = torch.device(arguments.device), []

    def build_head() -> None:
        options: dict[str, Any] = {
            "num_samples": arguments.samples,
            "sample_rate": arguments.sample_rate,
            "correction_start": 0,
        }
        heads.append(fastloss.RepFaceLoss(arguments.classes, 512, device=device, dtype=torch.bfloat16, **options))

    def measure_stage(case: Case) -> tuple[float, int]:
        start = time.perf_counter()
        peak_bytes = measure_peak_bytes(case, device)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start, peak_bytes

    build_seconds, build_bytes = measure_stage(build_head)
    (head,) = heads
    optimizer = fastloss.optim.RiemannianRMSprop(head)

    def run_step() -> None:
        true_classes, random_classes = torch.randint(arguments.classes, (2, arguments.batch), device=device)
        centers = F.normalize(head.weight.detach()[true_classes].float())
        embeddings = (centers + F.normalize(torch.randn_like(centers))).bfloat16().requires_grad_()
        labels = random_classes.where(torch.rand(arguments.batch, device=device) < NOISE_RATE, true_classes)
        head(embeddings, labels, indices=torch.randint_like(labels, arguments.samples)).backward()
        optimizer.step()
        optimizer.zero_grad()

    stages: dict[str, Case] = {
        "first step": run_step,
        "second step": run_step,
        "suspects": head.suspects,
        "save": lambda: fastloss.checkpoint.save(checkpoint_directory, head, optimizer),
        "load": lambda: fastloss.checkpoint.load(checkpoint_directory, head, optimizer),
    }
    state_bytes = sum(head.state_dict()[key].nbytes for key in ("weight", *BANK_KEYS))
    rows = [["build", f"{build_seconds:.1f}", f"{build_bytes / state_bytes:.3f}"]]
    for name, case in stages.items():
        tensors = [*head.state_dict().values(), *optimizer.state.get(head.weight, {}).values()]
        resident_bytes = sum(tensor.nbytes for tensor in tensors)
        seconds, peak_bytes = measure_stage(case)
        rows.append([name, f"{seconds:.1f}", f"{(resident_bytes + peak_bytes) / state_bytes:.3f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=5_000_000)
    parser.add_argument("--sample-rate", type=float, default=0.02)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = measure_stages(arguments, Path(directory))
    print(describe_platform(arguments.device))
    print(format_table(["stage", "seconds", "peak / (weight + bank)"], rows))


if __name__ == "__main__":
    main()
