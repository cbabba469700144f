"""An optimizer with one number of state for each class."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastloss.checks import check_float
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.ops.margin_softmax.lazy_gradient import LazyGradient
from fastloss.ops.margin_softmax.update import OptimizerStep
from fastloss.optim.optimizers import FusedOptimizer, compute_bias_corrections, get_lr


class RiemannianRMSprop(FusedOptimizer):
    """Rotates each center at a constant norm, with one number of state for each. For a row w with the gradient g:

        v = beta2 v + (1 - beta2) mean(g^2)
        w' = w - lr (|w| / sqrt(D)) g / (sqrt(v / (1 - beta2^t)) + eps), rescaled to the norm |w|

    Args:
        head: the head itself, not its parameters.
        lr: the root mean square of a center's angle of rotation in one step, in radians.
        beta2: the decay rate of v.
        eps: a positive term in the denominator.
        lazy: with `sample_rate` below 1, leaves v of unsampled classes unchanged. The others' v decays by
            d = beta2^(1/p), for the sampled fraction p, and its bias correction is (1 - beta2^t) (1 - d) / (1 - beta2).
    """

    UNSUPPORTED_OPTIONS = ("weight_decay", "maximize", "differentiable")

    def __init__(
        self,
        head: MarginSoftmaxLoss,
        lr: float | Tensor = 0.1,
        beta2: float = 0.999,
        eps: float = 1e-8,
        lazy: bool = False,
    ) -> None:
        if not check_float("beta2", beta2, 0) < 1:
            raise ValueError(f"beta2 must be in [0, 1), got {beta2}")
        check_float("eps", eps, 0, exclude_low=True)
        super().__init__(head, {"lr": lr, "beta2": beta2, "eps": eps}, lazy, None)

    def _get_self_test_factory(self) -> Callable[[MarginSoftmaxLoss], FusedOptimizer]:
        return functools.partial(RiemannianRMSprop, lr=10.0, eps=10.0, lazy=self.lazy)

    def _get_state_shape(self, weight: Tensor) -> tuple[int, ...]:
        return weight.shape[0], 1

    def _get_sampled_fraction(self) -> float:
        """The probability that this step's backward passes have sampled a given class."""
        gradient, shard = self.head.weight.grad, self.head.shard
        if not (isinstance(gradient, LazyGradient) and (records := gradient.state.records)):
            return self.head.sample_rate
        return 1 - math.prod(1 - record.args.num_sampled_classes / (shard.stop - shard.start) for record in records)

    def _prepare_step(self, group: dict[str, Any], state: dict[str, Any], grad_scale: Tensor) -> OptimizerStep:
        mean_square, beta2 = self._get_moment(state, "mean_square"), float(group["beta2"])
        step_count = self._increment_step(state, grad_scale)
        corrections, decay = compute_bias_corrections(step_count, 0.0, beta2), beta2
        if self.lazy:  # v averages only the steps that sample its class; scale it to the mean over all steps
            decay = beta2 ** (1 / self._get_sampled_fraction())
            corrections *= (1 - decay) / (1 - beta2)
        return OptimizerStep(
            exp_avg=None,
            exp_avg_sq=None,
            mean_square=mean_square,
            grad_scale=grad_scale,
            lr=get_lr(group, grad_scale),
            weight_decay=0.0,
            beta1=0.0,
            beta2=decay,
            eps=float(group["eps"]),
            bias_corrections=corrections,
        )
