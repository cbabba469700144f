"""Margins. Each defines T(c), the value that the label's logit uses in place of the cosine c = cos(theta)."""

import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fastloss.nn.stateful import PER_CLASS_SUFFIX, PerClassSetting, Setting, Stateful
from fastloss.ops.margin_softmax.context import (
    ADAFACE,
    ADDITIVE,
    ELASTICFACE,
    MAGFACE,
    SPHEREFACE,
    KernelMargin,
    MarginRows,
)
from fastloss.ops.margin_softmax.per_sample import compute_sine
from fastloss.ops.rng import ELASTIC_MARGIN, RngState

# csrc/per_sample/margins.h has the same constants.
RUNNING_AVERAGE_MOMENTUM = 0.01
ADAFACE_EPSILON, ADAFACE_MAX_NORM = 0.001, 100.0
MAGFACE_MIN_NORM, MAGFACE_MAX_NORM = 10.0, 110.0


class BatchStatistics(NamedTuple):
    """The inputs of a running average: the samples of all ranks."""

    norms: Tensor  # [B]
    target_cosines: Tensor  # [B]
    mask: Tensor  # [B], the samples that count; none if the call must not change any state
    rng: RngState | None  # None in eval()

    def compute_mean(self, values: Tensor) -> Tensor:
        return torch.where(self.mask, values, 0).sum() / self.mask.sum().clamp_min(1)

    def update_average(self, average: Tensor, value: Tensor, min_samples: int = 1) -> Tensor:
        """Moves `average` towards `value` if at least `min_samples` count, and returns a copy."""
        old = average.to(value.device)
        if self.rng is None:  # a torch.func transform forbids even a write of the same value
            return old.clone()
        new = torch.where(self.mask.sum() >= min_samples, old + RUNNING_AVERAGE_MOMENTUM * (value - old), old)
        average.copy_(new := new.to(average.dtype))
        return new


def move_scalar(scalar: Tensor, like: Tensor) -> Tensor:
    """`scalar` on the device of `like`. A CPU scalar is passed as a kernel argument, which needs no host sync."""
    if scalar.device == like.device:
        return scalar
    if scalar.is_cpu and not torch.compiler.is_compiling():
        return torch.full((), scalar.item(), dtype=scalar.dtype, device=like.device)
    return scalar.to(like.device)


def add_angle(cosine: Tensor, m: Tensor) -> Tensor:
    """cos(theta + m), continued as c - m sin(m) beyond theta = pi - m."""
    cos_m, sin_m = m.cos(), m.sin()
    rotated = torch.addcmul(cosine * cos_m, compute_sine(cosine), sin_m, value=-1)
    return torch.where((cosine < -cos_m) & (m > 0), cosine - m * sin_m, rotated)


class Margin(Stateful):
    """The base class of all margins. It defines T(c), which the label's logit uses in place of the cosine c.

    A custom margin defines `forward(cosine)`, elementwise, in differentiable PyTorch. One that depends on the class or
    on the embedding's norm defines `target(cosine, rows)` instead.
    """

    transforms_negatives: ClassVar[bool] = False  # whether it also defines H, which excludes mining

    def forward(self, cosine: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(cosine)")

    def target(self, cosine: Tensor, rows: MarginRows) -> Tensor:
        """T(c), elementwise. `cosine` and `rows.classes` are [B], or [n, B] for n classes of each sample."""
        return self(cosine)

    def observe_batch(self, batch: BatchStatistics) -> Tensor | None:
        """Runs once in each call, without gradient. Updates any running state, and returns `rows.batch_values`."""
        return None

    def compute_penalty(self, norms: Tensor) -> Tensor | None:
        """A term to add to each sample's loss."""
        return None

    def get_kernel_margin(self, like: Tensor) -> KernelMargin | None:
        """The margin's parameters on the device of `like`, if the kernels implement exactly this class."""
        return None


class _AdditiveMargin(Margin):
    """T = ArcFace(angle) - cosine."""

    setting_names: tuple[str | None, str | None]  # of the angle and the cosine; None for 0

    def _get_parameters(self, like: Tensor) -> list[Tensor | None]:
        """The angle and the cosine on the device of `like`, each a scalar, [C] or None."""
        parameters: list[Tensor | None] = []
        for name in self.setting_names:
            if name is None:
                parameters.append(None)
            elif name + PER_CLASS_SUFFIX in self.state_specs:
                parameters.append(getattr(self, name + PER_CLASS_SUFFIX).to(like.device))
            else:
                parameters.append(move_scalar(getattr(self, f"_{name}"), like))
        return parameters

    def forward(self, cosine: Tensor, classes: Tensor | None = None) -> Tensor:
        parameters = self._get_parameters(cosine)
        if classes is not None:
            parameters = [p[classes].to(cosine.dtype) if p is not None and p.ndim else p for p in parameters]
        elif self.state_specs and self.get_per_class_names():
            raise TypeError("a margin with a value for each class needs the classes: only a head can apply it")
        angle, offset = parameters
        cosine = cosine if angle is None else add_angle(cosine, angle)
        return cosine if offset is None else cosine - offset

    def target(self, cosine: Tensor, rows: MarginRows) -> Tensor:
        if self.state_specs and self.get_per_class_names():  # a subclass's `forward` may not take the classes
            return _AdditiveMargin.forward(self, cosine, rows.classes)
        return self(cosine)

    def get_kernel_margin(self, like: Tensor) -> KernelMargin | None:
        if type(self) not in (ArcFace, CosFace, CombinedMargin):
            return None
        return KernelMargin(ADDITIVE, *self._get_parameters(like))


class ArcFace(_AdditiveMargin):
    """T(c) = cos(theta + m), where c = cos(theta) (Deng et al. 2019).

    Args:
        m: the angle to add, in radians; or a tensor [C] with one for each class.
    """

    setting_names = "m", None
    m = PerClassSetting(0, math.pi)

    def __init__(self, m: float | Tensor = 0.5) -> None:
        super().__init__()
        self.m = m


class CosFace(_AdditiveMargin):
    """T(c) = c - m (Wang et al. 2018).

    Args:
        m: the value to subtract from the cosine; or a tensor [C] with one for each class.
    """

    setting_names = None, "m"
    m = PerClassSetting(0, 2)

    def __init__(self, m: float | Tensor = 0.35) -> None:
        super().__init__()
        self.m = m


class CombinedMargin(_AdditiveMargin):
    """ArcFace's margin followed by CosFace's (Deng et al. 2019). Either may be a tensor [C].

    Args:
        angle: the angle to add, in radians.
        cosine: the value to subtract from the resulting cosine.
    """

    setting_names = "angle", "cosine"
    angle = PerClassSetting(0, math.pi)
    cosine = PerClassSetting(0, 2)

    def __init__(self, angle: float | Tensor, cosine: float | Tensor) -> None:
        super().__init__()
        self.angle, self.cosine = angle, cosine


class SphereFace(Margin):
    """T(c) = (-1)^k cos(m theta) - 2k with k = floor(m theta / pi) (Liu et al. 2017), on normalized embeddings.

    Args:
        m: the factor that multiplies the angle.
    """

    m = Setting(1)
    _m: Tensor

    def __init__(self, m: float = 4) -> None:
        super().__init__()
        self.m = m

    def forward(self, cosine: Tensor) -> Tensor:
        angle = move_scalar(self._m, cosine) * torch.atan2(compute_sine(cosine), cosine)
        k = (angle.detach() / math.pi).floor()
        return (angle - k * math.pi).cos() - 2 * k

    def get_kernel_margin(self, like: Tensor) -> KernelMargin | None:
        return KernelMargin(SPHEREFACE, move_scalar(self._m, like)) if type(self) is SphereFace else None


class AdaFace(Margin):
    """A margin that follows each embedding's norm, as a proxy for image quality (Kim et al. 2022).

    Args:
        m: the size of the margin.
        h: multiplies the standardized norm before that is clipped to [-1, 1].
    """

    m = Setting(0, math.pi)
    h = Setting(0)
    _m: Tensor
    _h: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, m: float = 0.4, h: float = 0.333) -> None:
        super().__init__()
        self.m, self.h = m, h
        self.register_state("mean", 20.0)
        self.register_state("std", 100.0)

    def observe_batch(self, batch: BatchStatistics) -> Tensor:
        norms = batch.norms.clamp(ADAFACE_EPSILON, ADAFACE_MAX_NORM)
        mean, count = batch.compute_mean(norms), batch.mask.sum()
        std = (batch.compute_mean((norms - mean) ** 2) * count / (count - 1).clamp_min(1)).sqrt()
        mean, std = batch.update_average(self.mean, mean), batch.update_average(self.std, std, min_samples=2)
        return (move_scalar(self._h, norms) * (norms - mean) / (std + ADAFACE_EPSILON)).clamp(-1, 1)

    def target(self, cosine: Tensor, rows: MarginRows) -> Tensor:
        assert rows.batch_values is not None
        m, quality = move_scalar(self._m, cosine), rows.batch_values
        angle = torch.atan2(compute_sine(cosine), cosine) - m * quality
        return angle.clamp(ADAFACE_EPSILON, math.pi - ADAFACE_EPSILON).cos() - m * (1 + quality)

    def get_kernel_margin(self, like: Tensor) -> KernelMargin | None:
        return KernelMargin(ADAFACE, move_scalar(self._m, like)) if type(self) is AdaFace else None


class MagFace(Margin):
    """An ArcFace margin that grows with the embedding's norm, and a penalty on small norms (Meng et al. 2021)."""

    def target(self, cosine: Tensor, rows: MarginRows) -> Tensor:
        norms = rows.norms.clamp(MAGFACE_MIN_NORM, MAGFACE_MAX_NORM)
        m = 0.45 + 0.35 * (norms - MAGFACE_MIN_NORM) / (MAGFACE_MAX_NORM - MAGFACE_MIN_NORM)
        return torch.where(cosine > 0, add_angle(cosine, m), cosine)

    def compute_penalty(self, norms: Tensor) -> Tensor:
        norms = norms.clamp(MAGFACE_MIN_NORM, MAGFACE_MAX_NORM)
        return 35 * (1 / norms + norms / MAGFACE_MAX_NORM**2)

    def get_kernel_margin(self, like: Tensor) -> KernelMargin | None:
        return KernelMargin(MAGFACE) if type(self) is MagFace else None


class ElasticFace(Margin):
    """ArcFace with a margin that is drawn for each sample from N(m, std^2) in training (Boutros et al. 2022).

    Args:
        m: the mean margin, in radians, and the margin in `eval()`.
        std: the standard deviation of the margins.
    """

    m = Setting(0, math.pi)
    std = Setting(0)
    _m: Tensor
    _std: Tensor

    def __init__(self, m: float = 0.5, std: float = 0.05) -> None:
        super().__init__()
        self.m, self.std = m, std

    def observe_batch(self, batch: BatchStatistics) -> Tensor:
        noise = torch.zeros_like(batch.norms)
        if batch.rng is not None:
            noise = noise + batch.rng.draw_normal(ELASTIC_MARGIN, batch.norms.shape[0])
        return move_scalar(self._m, noise) + move_scalar(self._std, noise) * noise

    def target(self, cosine: Tensor, rows: MarginRows) -> Tensor:
        assert rows.batch_values is not None
        return add_angle(cosine, rows.batch_values)

    def get_kernel_margin(self, like: Tensor) -> KernelMargin | None:
        return KernelMargin(ELASTICFACE) if type(self) is ElasticFace else None


class Circle(Margin):
    """T(c) = relu(1 + m - c) (c - 1 + m), and H(c) = relu(c + m) (c - m) for the negatives (Sun et al. 2020).

    The relu factors carry no gradient.

    Args:
        m: the relaxation margin, from 0 to 1.
    """

    transforms_negatives = True
    m = Setting(0, 1)
    _m: Tensor

    def __init__(self, m: float = 0.25) -> None:
        super().__init__()
        self.m = m

    def forward(self, cosine: Tensor) -> Tensor:
        m = move_scalar(self._m, cosine)
        return (1 + m - cosine.detach()).relu() * (cosine - (1 - m))
