"""An optimizer's update of selected weight rows, in PyTorch.

A 16-bit weight or state is rounded stochastically. Otherwise updates below its precision, such as weight decay, would
be lost. The random bits are a hash of the step count and the element's offset, so a run is reproducible.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

HASH_MULTIPLIERS = 0x7FEB352D, 0x846CA68B  # of Chris Wellons's lowbias32
STEP_STRIDE = 0x9E3779B1  # between the rounding keys of consecutive steps
TENSOR_STRIDE = 0x68E31DA5  # between the rounding keys of the weight and each state tensor
# For each 16-bit dtype: its mantissa bits, and the exponent below which its spacing is treated as constant.
HALF_FORMATS = {torch.float16: (10, -14), torch.bfloat16: (7, -100)}


class OptimizerStep(NamedTuple):
    """One step of AdamW if there is an `exp_avg_sq`, of Riemannian RMSprop if a `mean_square`, and otherwise of SGD."""

    exp_avg: Tensor | None  # or SGD's momentum buffer
    exp_avg_sq: Tensor | None
    grad_scale: Tensor  # multiplies the gradient, for loss scaling and clipping
    lr: float | Tensor
    weight_decay: float
    beta1: float  # or SGD's momentum
    beta2: float = 0.0
    eps: float = 0.0
    bias_corrections: Tensor | None = None  # 1 - beta1^step, 1 - beta2^step
    nesterov: bool = False
    rounding_key: Tensor | None = None  # int64, different in each step; None if no tensor has 16 bits
    mean_square: Tensor | None = None  # [rows, 1], the running average of each row's mean squared gradient


def round_stochastically(values: Tensor, dtype: torch.dtype, keys: Tensor) -> Tensor:
    """Rounds float32 `values` down or up to `dtype` without bias. The random bits are a hash of the int32 `keys`."""
    mantissa_bits, min_exponent = HALF_FORMATS[dtype]
    bits = (keys ^ (keys >> 16 & 0xFFFF)).mul_(HASH_MULTIPLIERS[0])
    bits = bits.bitwise_xor_(bits >> 15 & 0x1FFFF).mul_(HASH_MULTIPLIERS[1] - 2**32)
    dropped_bits = 23 - mantissa_bits
    uniform = (bits >> 32 - dropped_bits & 2**dropped_bits - 1) * 2.0**-dropped_bits
    spacing = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = spacing.clamp_min_(2.0**min_exponent).mul_(2.0**-mantissa_bits)
    return uniform.addcdiv_(values, spacing).floor_().mul_(spacing).to(dtype)


def _compute_element_keys(key: Tensor, weight: Tensor, rows: slice | Tensor) -> Tensor:
    """`key` plus each element's offset in `weight`, modulo 2^32."""
    row_indices = torch.arange(rows.start, rows.stop, device=key.device) if isinstance(rows, slice) else rows
    column_indices = torch.arange(weight.shape[1], dtype=torch.int32, device=key.device)
    return (row_indices * weight.shape[1] + key).int()[:, None] + column_indices


def update_rows_(
    step: OptimizerStep, weight: Tensor, rows: slice | Tensor, gradient: Tensor, mask: Tensor | None = None
) -> None:
    """Updates `weight[rows]` and its state where `mask` is true. It overwrites `gradient`."""
    tensors = [tensor for tensor in (weight, step.exp_avg, step.exp_avg_sq, step.mean_square) if tensor is not None]
    old_rows = [tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows) for tensor in tensors]
    # Masked rows are updated too, and then restored. On the CPU, `nonzero` finds them without a host sync.
    masked_indices = None if mask is None or not mask.is_cpu else (~mask).nonzero()[:, 0]
    backups = [] if masked_indices is None else [values.index_select(0, masked_indices) for values in old_rows]
    new_rows = [values.to(gradient.dtype, copy=mask is not None and masked_indices is None) for values in old_rows]
    apply_step_: Callable[..., None] = _apply_sgd_ if step.exp_avg_sq is None else _apply_adamw_
    if step.mean_square is not None:
        apply_step_ = _apply_riemannian_rmsprop_
    apply_step_(step, gradient.mul_(step.grad_scale), *new_rows)
    for index, (tensor, old, new) in enumerate(zip(tensors, old_rows, new_rows, strict=True)):
        if step.rounding_key is not None and tensor.dtype in HALF_FORMATS:
            keys = _compute_element_keys(step.rounding_key + index * TENSOR_STRIDE, weight, rows)
            new = round_stochastically(new.float(), tensor.dtype, keys)
        new = new.to(tensor.dtype)
        if masked_indices is not None:
            new.index_copy_(0, masked_indices, backups[index])
        elif mask is not None:
            new = torch.where(mask[:, None], new, old)
        if not isinstance(rows, slice):
            tensor.index_copy_(0, rows, new)
        elif new is not old:
            old.copy_(new)


def _subtract_scaled_(weight: Tensor, direction: Tensor, lr: float | Tensor) -> None:
    if isinstance(lr, Tensor):
        weight.addcmul_(direction, lr.to(weight.dtype), value=-1)
    else:
        weight.add_(direction, alpha=-lr)


def _apply_sgd_(step: OptimizerStep, gradient: Tensor, weight: Tensor, momentum_buffer: Tensor | None = None) -> None:
    if step.weight_decay:
        gradient.add_(weight, alpha=step.weight_decay)
    if momentum_buffer is not None:
        torch.add(gradient, momentum_buffer, alpha=step.beta1, out=momentum_buffer)
        gradient = gradient.add_(momentum_buffer, alpha=step.beta1) if step.nesterov else momentum_buffer
    _subtract_scaled_(weight, gradient, step.lr)


def _apply_adamw_(step: OptimizerStep, gradient: Tensor, weight: Tensor, *moments: Tensor) -> None:
    assert step.bias_corrections is not None
    exp_avg, exp_avg_sq = moments
    exp_avg.lerp_(gradient, 1 - step.beta1)
    exp_avg_sq.mul_(step.beta2).addcmul_(gradient, gradient, value=1 - step.beta2)
    denominator = torch.div(exp_avg_sq, step.bias_corrections[1], out=gradient).sqrt_().add_(step.eps)
    weight.mul_(1 - step.lr * step.weight_decay)
    _subtract_scaled_(weight, torch.div(exp_avg, denominator, out=denominator), step.lr / step.bias_corrections[0])


def _apply_riemannian_rmsprop_(step: OptimizerStep, gradient: Tensor, weight: Tensor, mean_square: Tensor) -> None:
    assert step.bias_corrections is not None
    norms, embedding_size = torch.linalg.vector_norm(weight, dim=1, keepdim=True), weight.shape[1]
    gradient_norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
    mean_square.mul_(step.beta2).addcmul_(gradient_norms, gradient_norms, value=(1 - step.beta2) / embedding_size)
    denominator = (mean_square / step.bias_corrections[1]).sqrt_().add_(step.eps)
    _subtract_scaled_(weight, gradient.mul_(norms * embedding_size**-0.5 / denominator), step.lr)
    new_norms = torch.linalg.vector_norm(weight, dim=1, keepdim=True)
    weight.mul_(torch.where(new_norms == 0, 1, norms / new_norms))
