"""The SphereFace2 head: a binary classifier for each class, on the stages of a margin softmax call."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastloss.checks import check_float
from fastloss.nn import step
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.nn.margins import Margin, move_scalar
from fastloss.nn.stateful import Setting
from fastloss.nn.validation import Options
from fastloss.ops.margin_softmax.args import MIN_POWER_BASE, SPHEREFACE2
from fastloss.ops.margin_softmax.context import BinaryLoss, ForwardContext
from fastloss.torch_internals import HF_INITIALIZED_FLAG

SOFTMAX_OPTIONS = ("mining", "label_smoothing", "interclass_threshold")


class SphereFace2Margin(Margin):
    """T(c) = g(c) - m, where g(c) = 2 ((c + 1) / 2)^t - 1."""

    transforms_negatives = True
    m = Setting(0, 2)
    t = Setting(1, 64)
    _m: Tensor
    _t: Tensor

    def __init__(self, m: float = 0.2, t: float = 3) -> None:
        super().__init__()
        self.m, self.t = m, t

    def forward(self, cosine: Tensor) -> Tensor:
        power = (((cosine + 1) / 2).clamp_min(MIN_POWER_BASE).log() * move_scalar(self._t, cosine)).exp()
        return 2 * power - (1 + move_scalar(self._m, cosine))


class SphereFace2Loss(MarginSoftmaxLoss):
    """SphereFace2 in its additive form (Wen et al. 2022). It learns a scalar `bias`, from 0, beside the centers.

    With g(c) = 2 ((c + 1) / 2)^t - 1, w = `positive_weight`, s = `scale` and m = `margin`, a sample's loss is

        w softplus(-s (g(c_y) - m) - bias) + (1 - w) (the sum over j != y of softplus(s (g(c_j) + m) + bias))

    Args:
        num_classes: the number of classes.
        embedding_size: the length of an embedding.
        margin: m. `head.margin.m` and `head.margin.t` may be set between steps.
        scale: s.
        t: the exponent that spreads the cosines, at least 1.
        positive_weight: w, from 0 to 1.
        **options: the other options of `MarginSoftmaxLoss`, except `mining`, `label_smoothing` and
            `interclass_threshold`.
    """

    margin_class = SphereFace2Margin
    margin: SphereFace2Margin
    positive_weight = Setting(0, 1)
    _positive_weight: Tensor

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        *,
        margin: float = 0.2,
        scale: float = 32.0,
        t: float = 3,
        positive_weight: float = 0.7,
        **options: Any,
    ) -> None:
        check_float("positive_weight", positive_weight, 0, 1)  # before the weight is allocated
        margin_module = SphereFace2Margin(check_float("margin", margin, 0, 2), t)
        super().__init__(num_classes, embedding_size, margin=margin_module, scale=scale, **options)
        self.positive_weight = positive_weight
        self._move_state_to(self.weight.device)
        self._create_bias()

    def _create_bias(self) -> None:
        """It has at least 32 bits, because 16 would lose its updates."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        self.bias = nn.Parameter(torch.zeros((), dtype=dtype, device=self.weight.device))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "bias"):
            nn.init.zeros_(self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = self.bias.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            self.bias.data.zero_()
        return self

    def _initialize_missing_tensors(self) -> None:
        super()._initialize_missing_tensors()
        if not hasattr(self.bias, HF_INITIALIZED_FLAG):
            self.bias.data.zero_()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SOFTMAX_OPTIONS and value:
            raise ValueError(f"SphereFace2Loss has no softmax, so it takes no {name}, got {value!r}")
        if name == "scale" and isinstance(value, Tensor):
            raise ValueError("SphereFace2Loss cannot learn its scale, so scale must be a number, got a tensor")
        if name == "margin" and not isinstance(value, SphereFace2Margin):
            self.margin.m = value
            return
        super().__setattr__(name, value)
        if name == "weight" and hasattr(self, "bias") and self.bias.is_meta and not value.is_meta:
            self._create_bias()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if (bias := state.get(prefix + "bias")) is not None and bias.shape == (1, 1):  # as WeSpeaker saves it
            state[prefix + "bias"] = bias.reshape(())
        super()._load_from_state_dict(state, prefix, *args)

    def _run_call(
        self, context: ForwardContext, options: Options, indices: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        scale = context.args.scale
        settings = self._positive_weight, self.margin._m, self.margin._t
        positive_weight, m, t = torch.stack(settings).to(scale.dtype).unbind()
        context.binary_loss = BinaryLoss(scale, self.bias.to(scale.dtype), positive_weight, m, t)
        offset = scale * (m - 1) + context.binary_loss.bias.detach()
        step.set_transform(context, SPHEREFACE2, torch.stack([2 * scale, offset, t]))
        context.args = context.args._replace(scale=torch.ones_like(scale), sum_logits=True)
        return super()._run_call(context, options, indices)

    def _get_self_test_factory(self) -> Callable[..., MarginSoftmaxLoss]:
        return SphereFace2Loss

    def _describe_setup(self) -> dict[str, str]:
        return super()._describe_setup() | {"positive_weight": str(self.positive_weight)}


# Pickles record this path. A public one keeps them loadable when the internal modules change.
SphereFace2Margin.__module__, SphereFace2Margin.__qualname__ = "fastloss", "SphereFace2Loss.margin_class"
