"""The statistics that a head reports about its last call."""

from typing import Any

import torch
from torch import Tensor

from fastloss.ops.margin_softmax.per_sample import TARGET
from fastloss.ops.repface.args import INITIAL_MARGIN_STRENGTH
from fastloss.ops.repface.rule import estimate_noise_rate


class Stats:
    """Device tensors, computed when they are read. Per-sample ones cover this rank's samples, and are 0 if ignored."""

    def __init__(self, tensors: dict[str, Tensor], local_range: tuple[int, int] | None) -> None:
        """`tensors` covers the samples of all shards, and is empty before the first call."""
        self._tensors, self._local_range = tensors, local_range

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tensors, self._local_range)

    def _get_tensor(self, name: str) -> Tensor:
        if not self._tensors:
            raise RuntimeError("head.stats describes the last call, and the head has not been called yet")
        return self._tensors[name]

    def _select_local(self, values: Tensor, ignored_value: float = 0) -> Tensor:
        values = values.masked_fill(self._get_tensor("labels") < 0, ignored_value)
        return values if self._local_range is None else values[slice(*self._local_range)]

    @property
    def accuracy(self) -> Tensor:
        """The fraction of valid samples, on all ranks of a sharded head, whose label is their nearest class."""
        is_valid = self._get_tensor("labels") >= 0
        is_correct = (self._get_tensor("row_stats")[TARGET] >= self._get_tensor("nearest_cosine")) & is_valid
        return is_correct.sum(dtype=torch.float32) / is_valid.sum().clamp_min(1)

    @property
    def target_cosine(self) -> Tensor:
        """Each sample's cosine with its label's center."""
        return self._select_local(self._get_tensor("row_stats")[TARGET])

    @property
    def nearest_cosine(self) -> Tensor:
        """Each sample's cosine with `nearest_class`."""
        return self._select_local(self._get_tensor("nearest_cosine"))

    @property
    def nearest_class(self) -> Tensor:
        """The nearest class other than the label; -1 for an ignored sample."""
        return self._select_local(self._get_tensor("nearest_class"), -1)

    def as_dict(self) -> dict[str, Tensor]:
        """The scalar statistics, for a logger."""
        return {"accuracy": self.accuracy}


class RepFaceStats(Stats):
    """`Stats`, and RepFace's decisions in the last call."""

    @property
    def correcting(self) -> Tensor:
        """Whether the call corrected labels. Before that stage, RepFace only drops samples."""
        return self._get_tensor("correcting")

    @property
    def threshold(self) -> Tensor:
        """The cosine with its label that a sample must exceed while cleaning; NaN in eval()."""
        return self._get_tensor("threshold")

    @property
    def noise_rate(self) -> Tensor:
        """The estimated fraction of wrong labels in the latest calls. Samples that are not learned yet count too."""
        return estimate_noise_rate(self._get_tensor("averages"))

    @property
    def progress(self) -> Tensor:
        """How far the margin and the scale have warmed up, from 0 to 1. It is 1 in eval() or if not adaptive."""
        if (strength := self._tensors.get("margin_strength")) is None:
            return self._get_tensor("averages").new_ones(())
        return (1 - (1 - strength) / (1 - INITIAL_MARGIN_STRENGTH)).clamp_min(0)

    @property
    def kept(self) -> Tensor:
        """Whether each sample contributed to the loss."""
        return self._select_local(self._get_tensor("sample_weights") != 0)

    @property
    def category(self) -> Tensor:
        """0 for a clean or dropped sample, 1 for an ambiguous one, and 2 for a noisy one, which is relabeled."""
        return self._select_local(self._get_tensor("category").long())

    def as_dict(self) -> dict[str, Tensor]:
        names = "correcting", "threshold", "noise_rate", "progress"
        return super().as_dict() | {name: getattr(self, name).float() for name in names}
