"""Train and evaluate one combination of task, recipe variant, noise, method and seed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastloss
from benchmarks.accuracy.methods import build_head
from benchmarks.accuracy.noise import NoisyDataset, apply_noise
from benchmarks.accuracy.tasks import Task, compute_rank_in_class
from fastloss.metrics import evaluate_verification

type Metrics = dict[str, Any]

SGD_LR, ADAMW_LR = 0.1, 3e-3


@dataclass(frozen=True)
class Variant:
    """Overrides of a task's recipe."""

    margin_class: Callable[..., fastloss.Margin] = fastloss.ArcFace
    margin: float | None = None  # None is the default of `margin_class`
    scale: float = 64.0
    batch_size: int | None = None
    group_size: int = 1  # the number of consecutive rows of one class in a batch
    epochs: int | None = None
    sample_rate: float = 1.0
    long_tail: bool = False  # truncate half of the classes to 2 to 4 rows
    fine_tune: bool = False  # start from the clean run's backbone, with a newly initialized head
    imprint: bool = False  # initialize the head with the class means of the initial backbone's embeddings
    backbone_lr_factor: float = 1.0  # these multiply the task's learning rate
    head_lr_factor: float = 1.0
    riemannian: bool = False  # train a bf16 head with `RiemannianRMSprop` at its default rate


PRETRAIN = Variant(margin=0.2, scale=30.0)
FINE_TUNE = Variant(epochs=5, fine_tune=True, backbone_lr_factor=0.1, head_lr_factor=0.1)
LOW_LR = Variant(epochs=3, backbone_lr_factor=2e-5 / ADAMW_LR, head_lr_factor=2e-5 / ADAMW_LR)  # 2e-5 with AdamW
VARIANTS = {
    "default": Variant(),
    "cosface": Variant(margin_class=fastloss.CosFace),
    "adaface": Variant(margin_class=fastloss.AdaFace),
    "batch-16": Variant(batch_size=16, epochs=4),
    "4-a-class": Variant(group_size=4),
    "2-epochs": Variant(epochs=2),
    "20-epochs": Variant(epochs=20),
    "30-epochs": Variant(epochs=30),
    "sampled": Variant(sample_rate=0.1),
    "riemannian": Variant(riemannian=True),
    "riemannian-sampled": Variant(riemannian=True, sample_rate=0.1),
    "long-tail": Variant(long_tail=True),
    "fine-tune": FINE_TUNE,
    "fine-tune-fast-head": replace(FINE_TUNE, head_lr_factor=1.0),
    "fine-tune-imprint": replace(FINE_TUNE, imprint=True),
    "low-lr": LOW_LR,
    "low-lr-fast-head": replace(LOW_LR, head_lr_factor=1.0),
    "low-lr-imprint": replace(LOW_LR, imprint=True),
}


def _truncate_classes(task: Task) -> Task:
    num_classes = int(task.labels.max()) + 1
    is_truncated = torch.randperm(num_classes) < num_classes // 2
    max_sizes = torch.where(is_truncated, torch.randint(2, 5, (num_classes,)), len(task.labels))
    order = task.labels.argsort(stable=True)
    rows = order[(compute_rank_in_class(task.labels) < max_sizes[task.labels])[order]]
    return replace(task, inputs=task.inputs[rows], labels=task.labels[rows])


def _shuffle_rows(labels: Tensor, group_size: int) -> Tensor:
    order = torch.randperm(len(labels))
    if group_size == 1:
        return order
    groups = order[labels[order].argsort(stable=True)][: len(order) // group_size * group_size].view(-1, group_size)
    return groups[torch.randperm(len(groups))].flatten()


def sample_batches(labels: Tensor, step_count: int, batch_size: int, group_size: int) -> Tensor:
    """Return row indices [step_count, batch_size] from consecutive shuffled epochs."""
    epoch_count = step_count * batch_size // (len(labels) - group_size) + 1
    rows = torch.cat([_shuffle_rows(labels, group_size) for _ in range(epoch_count)])
    return rows[: step_count * batch_size].view(step_count, batch_size)


def _build_optimizers(
    task: Task, variant: Variant, backbone: nn.Module, head: fastloss.MarginSoftmaxLoss
) -> list[torch.optim.Optimizer]:
    batch_ratio = (variant.batch_size or task.batch_size) / task.batch_size
    lr = SGD_LR * batch_ratio if task.use_sgd else ADAMW_LR * batch_ratio**0.5
    groups = [
        {"params": backbone.parameters(), "lr": lr * variant.backbone_lr_factor},
        {"params": head.parameters(), "lr": lr * variant.head_lr_factor},
    ]
    head_optimizers = []
    if variant.riemannian:
        groups, head_optimizers = groups[:1], [fastloss.optim.RiemannianRMSprop(head.bfloat16())]
    if task.use_sgd:
        return [torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4, fused=True), *head_optimizers]
    return [torch.optim.AdamW(groups, fused=True), *head_optimizers]


@torch.no_grad()
def _compute_embeddings(backbone: nn.Module, inputs: Tensor, device: torch.device) -> Tensor:
    """Return the L2-normalized embeddings, computed in eval mode."""
    backbone.eval()
    embeddings = F.normalize(torch.cat([backbone(batch.to(device)) for batch in inputs.split(500)]))
    backbone.train()
    return embeddings


def _get_backend_name(head: fastloss.MarginSoftmaxLoss, batch_size: int) -> str:
    """Return the backend that "auto" resolves to, including the fallback after a failed kernel self-test."""
    dtype = head.weight.dtype
    return head._resolve_backend(batch_size, dtype, dtype)


def _train_model(
    task: Task, variant: Variant, method: str, dataset: NoisyDataset, backbone: nn.Module, device: torch.device
) -> tuple[fastloss.MarginSoftmaxLoss, Metrics]:
    """Train `backbone` in place with a new head. Return the head, with its backend and its mean loss over all steps."""
    batch_size = variant.batch_size or task.batch_size
    step_count = (variant.epochs or task.epochs) * max(len(task.labels) // batch_size, 1)
    batches = sample_batches(dataset.labels, step_count, batch_size, variant.group_size).to(device)
    sizes = len(dataset.true_classes), task.embedding_size, len(dataset.labels), step_count
    margin = variant.margin_class() if variant.margin is None else variant.margin_class(variant.margin)
    head = build_head(method, *sizes, margin=margin, scale=variant.scale, sample_rate=variant.sample_rate).to(device)
    if variant.imprint:
        head.imprint(_compute_embeddings(backbone, dataset.inputs, device), dataset.labels.to(device))
    optimizers = _build_optimizers(task, variant, backbone, head)
    warmup_fraction = 0.2 if step_count == 10 else 0.1  # OneCycleLR divides by zero if the warmup is exactly one step
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(
            optimizer,
            [group["lr"] for group in optimizer.param_groups],
            step_count,
            pct_start=warmup_fraction,
            cycle_momentum=False,
        )
        for optimizer in optimizers
    ]
    inputs, labels, loss_sum = dataset.inputs.to(device), dataset.labels.to(device), torch.zeros((), device=device)
    for rows in batches:
        loss = head(backbone(task.augment(inputs[rows])), labels[rows], indices=rows)
        loss.backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        loss_sum += loss.detach()
    return head, {"backend": _get_backend_name(head, batch_size), "mean_loss": loss_sum.item() / step_count}


def compute_tar(embeddings: Tensor, labels: Tensor, far: float) -> float:
    """Return the true accept rate at false accept rate `far`, over all pairs of the L2-normalized `embeddings`."""
    return evaluate_verification(embeddings, labels, far=[far]).tar[0]


@torch.no_grad()
def _evaluate_model(
    task: Task, backbone: nn.Module, head: fastloss.MarginSoftmaxLoss, true_classes: Tensor, device: torch.device
) -> Metrics:
    """Return the test score, which is NaN if an embedding is not finite, and for classification the class recalls."""
    embeddings = _compute_embeddings(backbone, task.test_inputs, device)
    if not embeddings.isfinite().all():
        return {"score": math.nan}
    labels = task.test_labels
    if task.far is not None:
        return {"score": 100 * compute_tar(embeddings, labels.to(device), task.far)}
    is_correct = (true_classes[head.predict(embeddings)[1][:, 0].cpu()] == labels).double()
    recalls = 100 * labels.bincount(is_correct) / labels.bincount()
    return {"score": 100 * is_correct.mean().item(), "recalls": recalls.round(decimals=1).tolist()}


def _evaluate_detection(head: fastloss.RepFaceLoss, is_corrupted: Tensor) -> Metrics:
    """Compare the head's noise estimate and suspects with the ground truth `is_corrupted`."""
    stats = head.stats
    metrics = {"wrong": is_corrupted.double().mean(), "noise_rate": stats.noise_rate, "progress": stats.progress}
    if stats.correcting:
        suspects = head.suspects()
        is_true_positive, metrics["coverage"] = is_corrupted[suspects.indices.cpu()], suspects.coverage
        metrics["listed"] = len(is_true_positive) / len(is_corrupted)
        if is_corrupted.any() and len(is_true_positive):
            metrics["precision"] = is_true_positive.double().mean()
            metrics["recall"] = is_true_positive.sum() / is_corrupted.sum()
    return {name: 100 * float(value) for name, value in metrics.items()}


def run_experiment(task: Task, variant: Variant, noise: str, method: str, seed: int, device: torch.device) -> Metrics:
    """Train and evaluate on `device`. Return the metrics, with scores and rates in percent.

    The noise, the initial weights and the batch order are sampled on the CPU. For one `seed` they are therefore equal
    across devices and methods, except that the oracle takes its steps on the uncorrupted rows only.
    """
    torch.manual_seed(seed)
    task = _truncate_classes(task) if variant.long_tail else task
    dataset, clean_dataset = apply_noise(task, noise, seed), apply_noise(task, "clean", seed)
    if method == "oracle":
        row_fields = (field[~dataset.is_corrupted] for field in clean_dataset[:4])
        dataset = NoisyDataset._make([*row_fields, clean_dataset.true_classes])
    backbone = nn.Sequential(*task.build_layers(), nn.BatchNorm1d(task.embedding_size))
    backbone.to(memory_format=torch.channels_last).to(device)
    if variant.fine_tune:
        _train_model(task, PRETRAIN, "plain", clean_dataset, backbone, device)
    head, metrics = _train_model(task, variant, method, dataset, backbone, device)
    if isinstance(head, fastloss.RepFaceLoss):
        metrics |= _evaluate_detection(head, dataset.is_corrupted)
    return _evaluate_model(task, backbone, head, dataset.true_classes, device) | metrics
