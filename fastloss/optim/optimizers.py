"""The base class of the fused optimizers, and SGD and AdamW, whose options and state dicts are `torch.optim`'s."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fastloss.checks import check_choice, check_float
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.nn.optimizer_state import find_optimizers
from fastloss.nn.sphereface2 import SphereFace2Loss
from fastloss.ops.margin_softmax import lazy_gradient
from fastloss.ops.margin_softmax.backends import device_guard, get_backend, select_backend
from fastloss.ops.margin_softmax.lazy_gradient import GradientState, LazyGradient
from fastloss.ops.margin_softmax.update import HALF_FORMATS, STEP_STRIDE, OptimizerStep
from fastloss.ops.margin_softmax.weight_gradient import apply_records
from fastloss.torch_internals import disable_compile

MAX_DENSE_CHUNK_ELEMENTS = 2**24  # of a dense gradient, that a step copies at once
TORCH_OPTIM_DEFAULTS = {"maximize": False, "foreach": None, "differentiable": False, "fused": None}


@functools.cache
def _get_scalar_one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def _release_head(head_ref: "weakref.ref[MarginSoftmaxLoss]", deferred_grad_id: int, handle: RemovableHandle) -> None:
    """Makes the head's gradient dense again, after its optimizer is deleted."""
    lazy_gradient.disable_deferred_gradient(deferred_grad_id, handle)
    if (head := head_ref()) is not None and head.deferred_grad_id == deferred_grad_id:
        head.deferred_grad_id = None


def get_lr(group: dict[str, Any], like: Tensor) -> float | Tensor:
    """A tensor on the device of `like` stays a tensor, so that a captured CUDA graph follows its value."""
    lr = group["lr"]
    return lr.reshape(()) if isinstance(lr, Tensor) and lr.device == like.device else float(lr)


def compute_bias_corrections(step_count: Tensor, *betas: float) -> Tensor:
    """1 - beta^step_count for each of `betas`."""
    return torch.stack([step_count * (math.log(beta) if beta else -math.inf) for beta in betas]).expm1_().neg_()


class FusedOptimizer(torch.optim.Optimizer):
    UNSUPPORTED_OPTIONS: tuple[str, ...] = ()  # of the `torch.optim` optimizer; a loaded state dict may set them

    def __init__(
        self, head: MarginSoftmaxLoss, defaults: dict[str, Any], lazy: bool, state_dtype: torch.dtype | None
    ) -> None:
        if not isinstance(head, MarginSoftmaxLoss):
            raise TypeError(f"head must be a MarginSoftmaxLoss or one of its subclasses, got {type(head).__name__}")
        if hasattr(head.weight, "device_mesh"):
            raise TypeError("fastloss.optim cannot step a head inside FSDP; use torch.optim, or shard the head instead")
        if not isinstance(defaults["lr"], Tensor):
            check_float("lr", defaults["lr"], 0)
        check_choice("state_dtype", state_dtype, (None, torch.float32, torch.bfloat16))
        super().__init__([head.weight], defaults | TORCH_OPTIM_DEFAULTS)
        self.head, self.lazy, self.state_dtype = head, lazy, state_dtype
        self._has_unchecked_bias = isinstance(head, SphereFace2Loss)
        self._get_weight()
        head.self_test_optimizer, head.fused_optimizer = self._get_self_test_factory(), weakref.ref(self)
        head.deferred_grad_id, handle = lazy_gradient.enable_deferred_gradient(head.weight)
        weakref.finalize(self, _release_head, weakref.ref(head), head.deferred_grad_id, handle).atexit = False

    def _get_weight(self) -> Tensor:
        (weight,) = self.param_groups[0]["params"]
        if weight is not self.head.weight or not weight.is_contiguous():
            raise RuntimeError("fastloss.optim needs the contiguous head.weight that it was built for")
        return weight

    def _check_bias_is_trained(self) -> None:
        if (bias := self.head.get_parameter("bias")).grad is None:  # frozen, or cleared by another optimizer
            return
        if not find_optimizers(bias):
            raise RuntimeError(
                "fastloss.optim steps only head.weight, and no optimizer holds head.bias; add it to the backbone's "
                "optimizer, or freeze it with head.bias.requires_grad_(False)"
            )
        self._has_unchecked_bias = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("fastloss.optim updates the head's weight alone; give other parameters to torch.optim")
        super().add_param_group(param_group)

    def _get_self_test_factory(self) -> Callable[[MarginSoftmaxLoss], "FusedOptimizer"]:
        """Builds an optimizer with the same kernels, whose first step is large and linear in the gradient."""
        raise NotImplementedError

    def _prepare_step(self, group: dict[str, Any], state: dict[str, Any], grad_scale: Tensor) -> OptimizerStep:
        raise NotImplementedError

    def _get_state_shape(self, weight: Tensor) -> tuple[int, ...]:
        return weight.shape

    def _get_moment(self, state: dict[str, Any], name: str) -> Tensor:
        """Returns `state[name]`, which it creates or converts as needed."""
        weight = self.param_groups[0]["params"][0]
        dtype = self.state_dtype or torch.promote_types(weight.dtype, torch.float32)
        shape = self._get_state_shape(weight)
        if state.get(name) is None:
            state[name] = weight.new_zeros(shape, dtype=dtype)
        elif state[name].shape != shape:
            raise ValueError(f"the optimizer's {name} must have shape {list(shape)}, got {list(state[name].shape)}")
        if state[name].dtype != dtype or state[name].device != weight.device or not state[name].is_contiguous():
            state[name] = state[name].to(weight.device, dtype).contiguous()
        return state[name]

    def _increment_step(self, state: dict[str, Any], like: Tensor) -> Tensor:
        state["step"] = state["step"].to(like.device) if "step" in state else like.new_zeros(())
        return state["step"].add_(1)

    @disable_compile
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. `closure`, if given, computes the loss and its gradient first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        weight, (group,) = self._get_weight(), self.param_groups
        if (gradient := weight.grad) is None:
            return loss
        if unsupported := [name for name in self.UNSUPPORTED_OPTIONS if group.get(name)]:
            raise ValueError(f"fastloss.optim.{type(self).__name__} does not support {', '.join(unsupported)}")
        if self._has_unchecked_bias:
            self._check_bias_is_trained()
        if not isinstance(gradient, LazyGradient):
            gradient = LazyGradient.from_dense(weight, gradient)
        gradient_state, state = gradient.state, self.state[weight]
        gradient_state.prepare_read()
        with torch.no_grad(), device_guard(weight.device):
            is_unscaled = isinstance(gradient_state.factor, float) and gradient_state.factor == 1
            grad_scale = _get_scalar_one(weight.device) if is_unscaled else gradient_state.get_factor_tensor().float()
            step = self._prepare_step(group, state, grad_scale)
            if self.state_dtype in HALF_FORMATS or weight.dtype in HALF_FORMATS:
                # SGD counts its steps only for this. With the offset, shards round as a single process would.
                step_count = self._increment_step(state, grad_scale) if step.bias_corrections is None else state["step"]
                element_offset = self.head.get_sharded_layout()["weight"][0] * weight.shape[1]
                step = step._replace(rounding_key=step_count.long() * STEP_STRIDE + element_offset)
            try:
                if gradient_state.records:
                    apply_records(gradient_state.records, weight, step, self.lazy)
                else:
                    self._apply_dense_gradient(step, weight.detach(), gradient_state)
            finally:  # a checksum mismatch raises after other rows were updated, so that step must not be repeated
                torch.autograd.graph.increment_version(weight)
                gradient_state.clear_records()  # they are stale now, and hold the workspace
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:  # without PyTorch's profiler annotation, which costs a small step several percent
            self.param_groups[0]["params"][0].grad = None
        else:
            super().zero_grad(set_to_none)

    def _apply_dense_gradient(self, step: OptimizerStep, weight: Tensor, gradient_state: GradientState) -> None:
        """The step for a gradient that is materialized or zero."""
        backend = get_backend(gradient_state.backend or select_backend("auto", weight, weight.dtype, weight.dtype))
        skips_zero_rows = self.lazy and self.head.sample_rate < 1
        if gradient_state.dense is None:
            if not skips_zero_rows:
                backend.apply_update(step, weight, 0, len(weight), None, None)
            return
        chunk_size = max(1, MAX_DENSE_CHUNK_ELEMENTS // weight.shape[1])
        for start in range(0, len(weight), chunk_size):
            chunk = gradient_state.dense[start : start + chunk_size]
            chunk = chunk.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            backend.apply_update(
                step, weight, start, start + len(chunk), chunk, chunk.any(1) if skips_zero_rows else None
            )

    def state_dict(self) -> dict[str, Any]:
        state_dict = super().state_dict()
        for key, state in state_dict["state"].items():  # `torch.optim` keeps the step count on the CPU
            state_dict["state"][key] = state | {"step": state["step"].cpu()} if "step" in state else state
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The moments bypass PyTorch, which would round them to the weight's dtype."""
        weight, key = self._get_weight(), state_dict["param_groups"][0]["params"][0]
        saved, shape = state_dict["state"].get(key, {}), self._get_state_shape(weight)
        moments = {name: value for name, value in saved.items() if isinstance(value, Tensor) and value.shape == shape}
        others = {key: {name: value for name, value in saved.items() if name not in moments}} if saved else {}
        super().load_state_dict(state_dict | {"state": state_dict["state"] | others})
        for name, value in moments.items():
            self.state[weight][name] = value
            self._get_moment(self.state[weight], name)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a fastloss.optim optimizer cannot be pickled or copied; save its state_dict()")


class SGD(FusedOptimizer):
    """`torch.optim.SGD` for a head's weight. It never materializes that weight's gradient.

    Args:
        head: the head itself, not its parameters.
        lr, momentum, weight_decay, nesterov: as for `torch.optim.SGD`.
        lazy: with `sample_rate` below 1, leaves the weight and state of unsampled classes unchanged.
        state_dtype: `torch.bfloat16` halves the state's memory and traffic. By default the state is float32 even for a
            16-bit weight, and float64 for a float64 weight.
    """

    UNSUPPORTED_OPTIONS = ("dampening", "maximize", "differentiable")

    def __init__(
        self,
        head: MarginSoftmaxLoss,
        lr: float | Tensor,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        lazy: bool = False,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        check_float("momentum", momentum, 0, exclude_low=nesterov)
        check_float("weight_decay", weight_decay, 0)
        defaults = {"lr": lr, "momentum": momentum, "dampening": 0, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(head, defaults, lazy, state_dtype)

    def _get_self_test_factory(self) -> Callable[[MarginSoftmaxLoss], FusedOptimizer]:
        options = {"lazy": self.lazy, "state_dtype": self.state_dtype, "nesterov": self.defaults["nesterov"]}
        return functools.partial(SGD, lr=0.1, momentum=0.9 if self.defaults["momentum"] else 0.0, **options)

    def _prepare_step(self, group: dict[str, Any], state: dict[str, Any], grad_scale: Tensor) -> OptimizerStep:
        return OptimizerStep(
            exp_avg=self._get_moment(state, "momentum_buffer") if group["momentum"] else None,
            exp_avg_sq=None,
            grad_scale=grad_scale,
            lr=get_lr(group, grad_scale),
            weight_decay=float(group["weight_decay"]),
            beta1=float(group["momentum"]),
            nesterov=bool(group["nesterov"]),
        )


class AdamW(FusedOptimizer):
    """`torch.optim.AdamW` for a head's weight. It never materializes that weight's gradient.

    Args:
        head: the head itself, not its parameters.
        lr, betas, eps, weight_decay: as for `torch.optim.AdamW`.
        lazy: with `sample_rate` below 1, leaves the weight and state of unsampled classes unchanged.
        state_dtype: `torch.bfloat16` halves the state's memory and traffic. By default the state is float32 even for a
            16-bit weight, and float64 for a float64 weight.
    """

    UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "differentiable")

    def __init__(
        self,
        head: MarginSoftmaxLoss,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        lazy: bool = False,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        if len(betas) != 2 or not all(check_float("betas", beta, 0) < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas}")
        check_float("eps", eps, 0)
        check_float("weight_decay", weight_decay, 0)
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": False, "capturable": False, "decoupled_weight_decay": True}
        super().__init__(head, defaults, lazy, state_dtype)

    def _get_self_test_factory(self) -> Callable[[MarginSoftmaxLoss], FusedOptimizer]:
        return functools.partial(AdamW, lr=1.0, eps=10.0, lazy=self.lazy, state_dtype=self.state_dtype)

    def _prepare_step(self, group: dict[str, Any], state: dict[str, Any], grad_scale: Tensor) -> OptimizerStep:
        if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
            raise ValueError("fastloss.optim.AdamW does not support the state of Adam with weight_decay")
        exp_avg, exp_avg_sq = self._get_moment(state, "exp_avg"), self._get_moment(state, "exp_avg_sq")
        step_count = self._increment_step(state, grad_scale)
        beta1, beta2 = map(float, group["betas"])
        return OptimizerStep(
            exp_avg=exp_avg,
            exp_avg_sq=exp_avg_sq,
            grad_scale=grad_scale,
            lr=get_lr(group, grad_scale),
            weight_decay=float(group["weight_decay"]),
            beta1=beta1,
            beta2=beta2,
            eps=float(group["eps"]),
            bias_corrections=compute_bias_corrections(step_count, beta1, beta2),
        )
