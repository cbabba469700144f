"""Measure `fastloss.audit` on corrupted datasets, compare it with cleanlab, and measure its time and memory.

python -m benchmarks.accuracy.audit DATA
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from torch import nn

import fastloss
from benchmarks.accuracy.devices import add_device_option, read_clock, require_device
from benchmarks.accuracy.noise import NoisyDataset, apply_noise
from benchmarks.accuracy.tasks import TASKS, Task, compute_rank_in_class, exit_on_data_error
from benchmarks.accuracy.training import Variant, _train_model
from benchmarks.timing import describe_platform, format_table

# A noise is a specification for `apply_noise`, after an optional change to the classes: "tail:" or "split:".
NOISES = {
    "minilm": ("flip20+out10+twins10", "flip60", "near20", "out10", "tail:flip20", "clean"),
    "voices": ("clean", "flip15", "near20"),
    "lfw": ("split:clean", "split:flip15"),
}
CLEANLAB_NOISES = ("flip20+out10+twins10", "near20", "tail:flip20")  # of "minilm"; cleanlab is slow
SPLIT_CLASS_COUNT, MIN_SPLIT_SIZE = 30, 6


def build_dataset(task: Task, noise: str, seed: int) -> NoisyDataset:
    """Corrupt `task`. "tail:" keeps 100 / sqrt(rank) rows of each class, and "split:" gives classes a second label."""
    change, _, noise = noise.rpartition(":")
    class_sizes, ranks = task.labels.bincount(), compute_rank_in_class(task.labels)
    order = torch.randperm(len(class_sizes), generator=torch.Generator().manual_seed(seed))
    if change == "tail":
        rows = ranks < 100 / (1 + order[task.labels]).sqrt()
        task = replace(task, inputs=task.inputs[rows], labels=task.labels[rows])
    if change != "split":
        return apply_noise(task, noise, seed)
    classes, split_classes = order.sort().values, order[class_sizes[order] >= MIN_SPLIT_SIZE][:SPLIT_CLASS_COUNT]
    second_labels = classes.index_put((split_classes,), len(classes) + torch.arange(len(split_classes)))
    task = replace(task, labels=torch.where(ranks % 2 == 1, second_labels[task.labels], task.labels))
    return apply_noise(task, noise, seed)._replace(true_classes=torch.cat([classes, split_classes]))


def train_embeddings(task: Task, dataset: NoisyDataset, seed: int, device: torch.device) -> NoisyDataset:
    """Replace the inputs of `dataset` with their embeddings by a backbone that RepFace trains on its labels."""
    torch.manual_seed(seed)
    backbone = nn.Sequential(*task.build_layers(), nn.BatchNorm1d(task.embedding_size))
    backbone.to(memory_format=torch.channels_last).to(device)
    _train_model(task, Variant(), "repface", dataset, backbone, device)
    with torch.no_grad():
        return dataset._replace(inputs=torch.cat([backbone.eval()(x.to(device)) for x in dataset.inputs.split(500)]))


def _evaluate_cleanlab(dataset: NoisyDataset) -> float:
    """Return cleanlab's best average precision over its three scores and two cross-validated logistic regressions."""
    from cleanlab.rank import get_label_quality_scores  # slow to import

    features, labels, results = dataset.inputs.numpy(), dataset.labels.numpy(), []
    for inverse_penalty in 1, 10:
        classifier = LogisticRegression(C=inverse_penalty, max_iter=400)
        probabilities = cross_val_predict(classifier, features, labels, method="predict_proba")
        for method in "self_confidence", "normalized_margin", "confidence_weighted_entropy":
            quality_scores = get_label_quality_scores(labels, probabilities, method=method)
            results.append(average_precision_score(dataset.is_corrupted, -quality_scores))
    return max(results)


def evaluate_audit(dataset: NoisyDataset, device: torch.device, with_cleanlab: bool) -> dict[str, float]:
    """Return the audit's detection metrics. A metric that is undefined for `dataset` is NaN."""
    report = fastloss.audit(dataset.inputs, dataset.labels, device=device)
    suspect_rows, is_dropped = report.suspects.indices, report.suspects.suggested < 0
    pair_classes = dataset.true_classes[report.duplicates.pairs]
    is_corrupted, is_outlier = dataset.is_corrupted, dataset.is_outlier
    assert report.noise_probabilities is not None
    has_noise, is_in_bin = bool(is_corrupted.any()), (report.noise_probabilities - 0.85).abs() < 0.05
    return {
        "average precision": average_precision_score(is_corrupted, report.scores) if has_noise else np.nan,
        "cleanlab's": _evaluate_cleanlab(dataset) if has_noise and with_cleanlab else np.nan,
        "wrong": is_corrupted.float().mean().item(),
        "noise_rate": report.noise_rate,
        "listed": len(suspect_rows) / len(dataset.labels),
        "precision": is_corrupted[suspect_rows].float().mean().item(),
        "recall": (is_corrupted[suspect_rows].sum() / is_corrupted.sum()).item(),
        "rows at 0.8-0.9": int(is_in_bin.sum()),
        "wrong at 0.8-0.9": is_corrupted[is_in_bin].float().mean().item(),
        "outliers to drop": (is_outlier[suspect_rows[is_dropped]].sum() / is_outlier.sum()).item(),
        "duplicates found": int((pair_classes[:, 0] == pair_classes[:, 1]).sum()),
        "other pairs": int((pair_classes[:, 0] != pair_classes[:, 1]).sum()),
    }


def build_quality_table(task_name: str, task: Task, seed_count: int, device: torch.device, with_cleanlab: bool) -> str:
    """Return the metrics' means over the seeds. The inputs of "minilm" are embeddings; the others need training."""
    rows = []
    for noise in NOISES[task_name]:
        runs = []
        for seed in range(seed_count):
            dataset = build_dataset(task, noise, seed)
            if task_name != "minilm":
                dataset = train_embeddings(task, dataset, seed, device)
            runs.append(
                evaluate_audit(dataset, device, with_cleanlab and task_name == "minilm" and noise in CLEANLAB_NOISES)
            )
        means = np.mean([list(metrics.values()) for metrics in runs], 0)
        rows.append([noise, *("" if np.isnan(mean) else f"{mean:.4g}" for mean in means)])
    return format_table([task_name, *runs[0]], rows)


def _measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Return the peak of PyTorch's allocations on `device` during `function`."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        initial_bytes = torch.accelerator.memory_allocated(device)
        function()
        return torch.accelerator.max_memory_allocated(device) - initial_bytes
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return int(np.cumsum([event.self_cpu_memory_usage for event in events]).max())


def build_scaling_table(
    row_counts: list[int], device: torch.device, num_classes: int = 2000, embedding_size: int = 128
) -> str:
    """Return the audit's time and peak memory on memory-mapped embeddings with 10% flipped labels.

    The time is compared with one top-k pass over the same embeddings. The memory is measured in a second run.
    """
    head, rows = fastloss.MarginSoftmaxLoss(num_classes, embedding_size, device=device), []
    centers = F.normalize(head.weight.detach().cpu())

    def search_classes(embeddings: np.ndarray) -> None:
        for start in range(0, len(embeddings), 4096):
            head.predict(torch.tensor(embeddings[start : start + 4096], device=device))

    search_classes(centers.numpy()[:1])  # builds the kernels
    with tempfile.TemporaryDirectory() as directory:
        for row_count in row_counts:
            labels, path = torch.randint(num_classes, (row_count,)), Path(directory, f"{row_count}.npy")
            np.save(path, (centers[labels] + torch.randn(row_count, embedding_size) / embedding_size**0.5).numpy())
            labels = labels.where(torch.rand(row_count) > 0.1, torch.randint_like(labels, num_classes))
            embeddings, seconds = np.load(path, mmap_mode="r"), []
            run_audit = functools.partial(fastloss.audit, embeddings, labels, device=device)
            for function in run_audit, functools.partial(search_classes, embeddings):
                start_time = read_clock(device)
                function()
                seconds.append(read_clock(device) - start_time)
            byte_counts = _measure_peak_bytes(run_audit, device), path.stat().st_size
            times = f"{seconds[0]:.2f}", f"{seconds[0] / seconds[1]:.1f}"
            rows.append([f"{row_count:,}", *times, *(f"{count / 1e6:.0f}" for count in byte_counts)])
    unit = "CPU seconds" if device.type == "cpu" else "seconds"
    return format_table(["rows", unit, "top-k passes", "peak MB", "MB of embeddings"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory with the tasks' data files")
    parser.add_argument("--tasks", nargs="*", choices=NOISES, default=["minilm"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-cleanlab", action="store_true")
    parser.add_argument("--rows", type=int, nargs="*", default=[20_000, 200_000], help="for the time and the memory")
    parser.add_argument("--classes", type=int, default=2000, help="for the time and the memory")
    parser.add_argument("--output", type=Path, default=Path("runs", "accuracy"), help="the feature cache's directory")
    add_device_option(parser)
    options = parser.parse_args()
    require_device(options.device)
    options.output.mkdir(parents=True, exist_ok=True)
    for name in options.tasks:
        with exit_on_data_error():
            task = TASKS[name](options.data, options.output)
        print(
            build_quality_table(name, task, options.seeds, options.device, not options.no_cleanlab),
            end="\n\n",
            flush=True,
        )
    if options.rows:
        print(build_scaling_table(options.rows, options.device, options.classes), end="\n\n")
    print(describe_platform(options.device))


if __name__ == "__main__":
    main()
