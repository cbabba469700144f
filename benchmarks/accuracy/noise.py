"""Synthetic noise. A specification is `clean`, or noise kinds with a percentage each, such as flip20+out10+twins10."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.accuracy.tasks import Task, compute_class_means

NOISES = ("clean", "flip20", "flip40", "flip60", "near20", "out30", "twins30", "flip20+out10+twins10")


class NoisyDataset(NamedTuple):
    inputs: Tensor
    labels: Tensor
    is_flipped: Tensor  # [N]
    is_outlier: Tensor  # [N]
    true_classes: Tensor  # [num_classes]: the original class of each label, which is equal for duplicate classes

    @property
    def is_corrupted(self) -> Tensor:
        return self.is_flipped | self.is_outlier


def parse_noise(noise: str) -> list[tuple[str, float]]:
    """Return the (kind, fraction) of each term of the specification `noise`."""
    terms = [] if noise == "clean" else noise.split("+")
    matches = [re.fullmatch(r"(flip|near|out|twins)(\d\d?)", term) for term in terms]
    if not all(matches):
        raise ValueError(f"expected clean, or flip, near, out or twins with a percentage, joined by +; got {noise}")
    return [(match[1], int(match[2]) / 100) for match in matches if match]


def get_oracle_noise(noise: str) -> str:
    """Return the canonical specification among those that corrupt the same rows, and thus have the same oracle."""
    return "+".join(f"flip{100 * fraction:.0f}" for kind, fraction in parse_noise(noise) if kind != "twins") or "clean"


def apply_noise(task: Task, noise: str, seed: int) -> NoisyDataset:
    """Return a corrupted copy of the training set. It is sampled on the CPU, so it is identical for every device.

    `flip` assigns rows a random other class, and `near` the most similar class. `out` replaces their inputs with
    `task.outlier_inputs`. `twins` duplicates that fraction of the classes, and moves half of their rows to the
    duplicate.
    """
    inputs, labels = task.inputs.clone(), task.labels
    row_generator, value_generator = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1000)
    is_flipped = is_outlier = torch.zeros(len(labels), dtype=torch.bool)
    true_classes = torch.arange(int(labels.max()) + 1)
    for kind, fraction in parse_noise(noise):
        num_classes = len(true_classes)
        if kind == "twins":
            duplicated = torch.randperm(num_classes, generator=value_generator)[: int(fraction * num_classes)]
            new_labels = torch.arange(num_classes).index_put((duplicated,), num_classes + torch.arange(len(duplicated)))
            labels = torch.where(torch.rand(len(labels), generator=value_generator) < 0.5, new_labels[labels], labels)
            true_classes = torch.cat([true_classes, true_classes[duplicated]])
            continue
        is_selected = (torch.rand(len(labels), generator=row_generator) < fraction) & ~is_flipped & ~is_outlier
        if kind == "out":
            order = torch.randperm(len(task.outlier_inputs), generator=value_generator)
            inputs[is_selected] = task.outlier_inputs[order[torch.arange(int(is_selected.sum())) % len(order)]]
            is_outlier = is_outlier | is_selected
            continue
        if kind == "flip":
            new_labels = (labels + torch.randint(1, num_classes, labels.shape, generator=value_generator)) % num_classes
        else:
            means = compute_class_means(inputs, labels)
            new_labels = (means @ means.T).fill_diagonal_(-2).argmax(1)[labels]
        labels, is_flipped = torch.where(is_selected, new_labels, labels), is_flipped | is_selected
    return NoisyDataset(inputs, labels, is_flipped, is_outlier, true_classes)
