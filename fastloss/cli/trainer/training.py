"""Builds, trains, saves and restores one backbone with one head."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastloss
from fastloss import Suspects
from fastloss.cli.errors import InputError
from fastloss.cli.progress import track_progress
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.images import Shape
from fastloss.cli.trainer.backbones import build_backbone
from fastloss.cli.trainer.batches import BatchLoader
from fastloss.cli.trainer.config import TrainingConfig
from fastloss.cli.trainer.encoder import Encoder
from fastloss.cli.trainer.runtime import Runtime
from fastloss.cli.trainer.schedule import compute_one_cycle_lr


def _build_head(
    head_name: str, dataset: IdentityDataset, config: TrainingConfig, runtime: Runtime
) -> fastloss.MarginSoftmaxLoss:
    sizes = len(dataset.class_names), config.embedding_size
    options: dict[str, Any] = {
        "sample_rate": config.sample_rate,
        "process_group": runtime.process_group,
        "device": runtime.device,
        "dtype": None if config.riemannian_lr is None else torch.bfloat16,
    }
    if head_name == "RepFace":
        return fastloss.RepFaceLoss(*sizes, num_samples=len(dataset), **options)
    if config.scale is not None:
        options["scale"] = config.scale
    margin_type = getattr(fastloss, head_name)
    try:
        margin = margin_type() if config.margin is None else margin_type(config.margin)
    except ValueError as error:
        raise InputError(f"--margin {config.margin:g}: {error}") from error
    return fastloss.MarginSoftmaxLoss(*sizes, margin=margin, **options)


def _build_optimizers(
    backbone: nn.Module, head: fastloss.MarginSoftmaxLoss, config: TrainingConfig, runtime: Runtime
) -> list[torch.optim.Optimizer]:
    """Return the backbone's optimizer and the head's optimizer, in that order."""
    class_name, extra_options = ("SGD", {"momentum": 0.9}) if config.optimizer == "sgd" else ("AdamW", {})
    options = {"lr": config.lr, "weight_decay": config.weight_decay, **extra_options}
    optimizer_class: Callable[..., torch.optim.Optimizer] = getattr(torch.optim, class_name)
    backbone_optimizer = optimizer_class(backbone.parameters(), **options)
    if config.riemannian_lr is not None:
        return [backbone_optimizer, fastloss.optim.RiemannianRMSprop(head, config.riemannian_lr)]
    if runtime.fused_optimizer:
        return [backbone_optimizer, getattr(fastloss.optim, class_name)(head, **options)]
    return [backbone_optimizer, optimizer_class(head.parameters(), **options)]


class TrainingRun:
    """Trains the head `head_name`, which is a value of `HEAD_NAMES`.

    Given the same `config`, all heads get the same initial backbone and the same batches.
    """

    def __init__(
        self, head_name: str, dataset: IdentityDataset, shape: Shape, config: TrainingConfig, runtime: Runtime
    ) -> None:
        self.head_name, self.config, self.runtime = head_name, config, runtime
        self.loader = BatchLoader(dataset, shape, config, runtime)
        torch.manual_seed(config.seed)
        self.backbone = build_backbone(config.backbone, shape, config.embedding_size, config.pretrained)
        self.backbone.to(runtime.device)
        self.encoder = Encoder(self.backbone, shape, config.mirror, runtime)
        # DDP wraps only the backbone, because the head is sharded by class across the ranks.
        self.model = self.backbone if runtime.process_group is None else DistributedDataParallel(self.backbone)
        self.head = _build_head(head_name, dataset, config, runtime)
        self.optimizers = _build_optimizers(self.backbone, self.head, config, runtime)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.history: list[dict[str, float]] = []  # the metrics of each completed epoch

    def train_epoch(self) -> dict[str, float]:
        """Train for one epoch. Append its mean metrics to `history`, and return them."""
        config, runtime = self.config, self.runtime
        epoch, num_steps = len(self.history), len(self.loader)
        torch.manual_seed(np.random.SeedSequence([config.seed, epoch, runtime.rank]).generate_state(1)[0])
        self.model.train()
        totals = torch.zeros((), device=runtime.device)
        description = f"{self.head_name} {epoch + 1}/{config.epochs}"
        progress_bar = track_progress(self.loader.iterate_epoch(epoch), description, num_steps, runtime.rank == 0)
        for step, (images, labels, indices) in enumerate(progress_bar, epoch * num_steps):
            for optimizer, peak_lr in zip(self.optimizers, (config.lr, config.riemannian_lr or config.lr), strict=True):
                optimizer.param_groups[0]["lr"] = compute_one_cycle_lr(peak_lr, step / (num_steps * config.epochs))
            metrics = self._train_step(images, labels, indices)
            totals = totals + torch.stack([value.float().mean() for value in metrics.values()]).nan_to_num(0, 0, 0)
        if runtime.process_group is not None:
            dist.all_reduce(totals)
        if not all(tensor.isfinite().all() for tensor in self.backbone.state_dict().values()):
            raise InputError(f"{self.head_name} diverged in epoch {epoch + 1}; try a lower --lr, or --clip")
        self.history.append(dict(zip(metrics, (totals / (num_steps * runtime.world_size)).tolist(), strict=True)))
        return self.history[-1]

    def _train_step(self, images: torch.Tensor, labels: torch.Tensor, indices: torch.Tensor) -> dict[str, torch.Tensor]:
        is_repface = isinstance(self.head, fastloss.RepFaceLoss)
        with self.runtime.autocast():
            loss = self.head(self.model(images), labels, indices=indices if is_repface else None)
        self.scaler.scale(loss).backward()
        if self.config.clip is not None:
            self.scaler.unscale_(self.optimizers[0])
            nn.utils.clip_grad_norm_(self.backbone.parameters(), self.config.clip)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

        stats: Any = self.head.stats
        metrics = {"loss": loss.detach(), "accuracy": stats.accuracy}
        if is_repface:
            metrics |= {"correcting": stats.correcting, "dropped": ~stats.kept & (labels >= 0)}
            metrics |= {"ambiguous": stats.category == 1, "noisy": stats.category == 2}
        return metrics

    def get_suspects(self) -> Suspects | None:
        """Return the suspects if the head is RepFace and has started correcting labels, else None. Collective."""
        if isinstance(self.head, fastloss.RepFaceLoss) and self.history[-1]["correcting"]:
            return self.head.suspects()
        return None

    def save_checkpoint(self, path: Path) -> None:
        extra = {"backbone": self.backbone.state_dict(), "scaler": self.scaler.state_dict(), "history": self.history}
        fastloss.checkpoint.save(path, self.head, self.optimizers, extra=extra)

    def load_checkpoint(self, path: Path) -> None:
        extra = fastloss.checkpoint.load(path, self.head, self.optimizers)
        self.backbone.load_state_dict(extra["backbone"])
        if extra["scaler"]:  # empty unless the checkpoint was saved with fp16
            self.scaler.load_state_dict(extra["scaler"])
        self.history = extra["history"]

    def load_remapped_checkpoint(self, path: Path, class_mapping: np.ndarray, sample_mapping: np.ndarray) -> int:
        """Load a checkpoint that was trained on a different version of the dataset. Return the number of new classes.

        The mappings give the new index of each old class and sample, or -1. The center of each new class is
        initialized from the mean embedding of its images.
        """
        has_memory_bank = isinstance(self.head, fastloss.RepFaceLoss)
        extra = fastloss.checkpoint.load(
            path,
            self.head,
            self.optimizers,
            class_mapping=class_mapping,
            sample_mapping=sample_mapping if has_memory_bank else None,
        )
        self.backbone.load_state_dict(extra["backbone"])
        for optimizer in self.optimizers:
            if "weight_decay" in optimizer.defaults:
                optimizer.param_groups[0]["weight_decay"] = self.config.weight_decay
        new_classes = np.setdiff1d(np.arange(self.head.num_classes), class_mapping)
        if len(new_classes):
            batches = [
                (self.encoder.embed_pixels(images), labels, indices)
                for images, labels, indices in self.loader.iterate_sequentially(new_classes)
            ]
            embeddings, labels, indices = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
            # Remove the repeated samples that pad the last batch.
            unique_rows = torch.from_numpy(np.unique(indices.numpy(), return_index=True)[1])
            self.head.imprint(embeddings[unique_rows].to(self.runtime.device), labels[unique_rows])
        return len(new_classes)
