"""`head.weight.grad` as a tensor that is computed on demand, and that may be one shard of a larger gradient.

Under a fused optimizer it holds the records of the backward passes, and a factor that multiplies them. Addition,
scaling, zeroing and norms work on those. Any other operation materializes the gradient, which is dense from then on.
The norm of a sharded head's gradient, lazy or dense, is that of all shards.

An eager backward pass returns a `LazyGradient` directly. A compiled one can only return plain tensors, so it enqueues
the gradient and returns an expanded zero, which a hook on the weight replaces.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fastloss import torch_internals
from fastloss.ops.margin_softmax.args import GradientRecord
from fastloss.ops.margin_softmax.backends import device_guard
from fastloss.ops.margin_softmax.weight_gradient import compute_dense_gradient, compute_gradient_norm

aten = torch.ops.aten
STALE_MESSAGE = (
    "head.weight has changed in place since this gradient's backward pass, and fastloss.optim computes the gradient "
    "from the weight. Use the gradient before step(), call zero_grad() after each step, change the weight before the "
    "forward pass, and give it to no other optimizer"
)


@dataclass
class GradientState:
    """The state behind a gradient and its aliases. Its value is `dense`, or else `factor` times the records' sum."""

    weight: Tensor
    weight_version: int | None  # at the last accumulation; None after zeroing
    backend: str | None = None
    records: list[GradientRecord] = field(default_factory=list)
    streams: frozenset[int] = frozenset()  # the CUDA streams on which the records were allocated
    factor: Tensor | float = 1.0
    dense: Tensor | None = None
    process_group: Any = None  # of the ranks that hold the other shards

    def is_stale(self) -> bool:
        """An edit through `weight.data` does not change the version. The records' checksums detect it."""
        return self.weight_version not in (None, torch_internals.get_version(self.weight))

    def prepare_read(self) -> None:
        """Raises if the gradient is stale. On a side stream, it keeps the allocator from reusing the records early."""
        if self.is_stale():
            raise RuntimeError(STALE_MESSAGE)
        if self.streams and self.streams != {torch_internals.get_raw_cuda_stream(self.weight.device.index)}:
            stream = torch.cuda.current_stream(self.weight.device)
            for value in torch_internals.tree_leaves((self.records, self.factor)):
                if isinstance(value, Tensor) and value.is_cuda:
                    value.record_stream(stream)

    def get_scaled_records(self) -> list[GradientRecord]:
        self.prepare_read()
        if isinstance(self.factor, float) and self.factor == 1:
            return self.records
        return [record.multiply_by(self.factor) for record in self.records]

    def get_factor_tensor(self) -> Tensor:
        if isinstance(self.factor, Tensor):
            return self.factor.to(self.weight.device)
        return torch.full((), self.factor, dtype=torch.float32, device=self.weight.device)

    def materialize(self) -> Tensor:
        if self.dense is None:
            records = self.get_scaled_records()
            with torch.inference_mode(False), torch.no_grad(), device_guard(self.weight.device):
                self.dense = compute_dense_gradient(records) if records else self.weight.new_zeros(self.weight.shape)
            self.clear_records()
        return self.dense

    def clear_records(self) -> None:
        self.records, self.streams, self.factor = [], frozenset(), 1.0

    def compute_norm(self, order: float) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        if self.dense is not None:
            norm = torch.linalg.vector_norm(self.dense, order, dtype=dtype)
        else:
            self.prepare_read()
            norm = self.weight.new_zeros((), dtype=dtype)
            if self.records:
                with device_guard(self.weight.device):
                    norm = (compute_gradient_norm(self.records, order) * self.factor).abs()
        if self.process_group is not None:
            norms = norm.new_empty(dist.get_world_size(self.process_group))
            dist.all_gather(list(norms.split(1)), norm.reshape(1), group=self.process_group)
            norm = torch.linalg.vector_norm(norms, order)
        return norm


class LazyGradient(Tensor):
    state: GradientState
    __torch_function__ = torch_internals.DISABLED_TORCH_FUNCTION

    @staticmethod
    def from_state(state: GradientState) -> "LazyGradient":
        weight = state.weight
        gradient: Any = torch_internals.make_wrapper_subclass(
            LazyGradient, weight.shape, dtype=weight.dtype, device=weight.device, storage_size=0
        )
        gradient.state = state
        return gradient

    @staticmethod
    def from_records(records: list[GradientRecord]) -> "LazyGradient":
        weight, backend = records[0].args.weight, records[0].args.backend
        streams = frozenset([torch_internals.get_raw_cuda_stream(weight.device.index)] if weight.is_cuda else ())
        version = torch_internals.get_version(weight)
        return LazyGradient.from_state(GradientState(weight, version, backend, records, streams))

    @staticmethod
    def from_dense(weight: Tensor, dense: Tensor) -> "LazyGradient":
        version = torch_internals.get_version(weight)
        return LazyGradient.from_state(GradientState(weight.detach(), version, dense=dense.contiguous()))

    @classmethod
    @torch_internals.disable_compile
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        handler = HANDLERS.get(func.overloadpacket)
        if handler and "out" not in kwargs and (result := handler(*args, **kwargs)) is not NotImplemented:
            return result
        wrappers = {}

        def unwrap_gradient(gradient: LazyGradient) -> Tensor:
            wrappers[id(dense := gradient.state.materialize())] = gradient
            return dense

        args, kwargs = torch_internals.tree_map_only(LazyGradient, unwrap_gradient, (args, kwargs))
        result = func(*args, **kwargs)
        return wrappers.get(id(result), result)

    # The members below bypass the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        old_state = self.state
        if isinstance(value, LazyGradient):
            self.state = value.state
        else:
            self.state = replace(old_state, dense=value.detach().contiguous())
            self.state.clear_records()
        if (value.dtype, value.device) != (self.dtype, self.device):
            weight = old_state.weight.detach()
            weight.data = value.detach()  # keeps the weight's version counter, and releases its old storage
            self.state = replace(self.state, weight=weight, backend=None)
            torch_internals.set_data(self, LazyGradient.from_state(self.state))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if self.state.dense is not None:
            return f"LazyGradient({self.state.dense!r})"
        return f"LazyGradient(size={tuple(self.shape)}, pending_records={len(self.state.records)})"

    def numpy(self, *, force: bool = False) -> Any:
        return self.state.materialize().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.state.materialize().tolist()

    def data_ptr(self) -> int:
        return self.state.materialize().data_ptr()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.state.materialize().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.state.materialize().__reduce_ex__(protocol)


torch_internals.allow_foreach(LazyGradient)


# Handlers of the operations that need not materialize the gradient. They return NotImplemented if they cannot avoid it.


def _is_pending(value: Any) -> bool:
    return isinstance(value, LazyGradient) and value.state.dense is None


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, LazyGradient) and (not isinstance(value, Tensor) or value.shape in ((), (1,)))


def _alias_gradient(gradient: LazyGradient) -> LazyGradient:
    return LazyGradient.from_state(gradient.state)


def _copy_gradient(gradient: LazyGradient) -> LazyGradient:
    dense = gradient.state.dense
    return LazyGradient.from_state(replace(gradient.state, dense=None if dense is None else dense.clone()))


def _zero_gradient_(gradient: LazyGradient) -> LazyGradient:
    state = gradient.state
    if state.dense is not None:
        state.dense.zero_()
    state.clear_records()
    state.weight_version = None
    return gradient


def _scale_gradient_(gradient: Any, scalar: Any, rounding_mode: str | None = None, *, divide: bool = False) -> Any:
    if rounding_mode or not _is_scalar(scalar):
        return NotImplemented
    if not _is_pending(gradient):
        dense = gradient.state.materialize() if isinstance(gradient, LazyGradient) else gradient
        (dense.div_ if divide else dense.mul_)(scalar)
        return gradient
    state = gradient.state
    state.prepare_read()
    if isinstance(scalar, Tensor):
        scalar = scalar.reshape(()).to(torch.promote_types(state.weight.dtype, torch.float32))
    elif divide and scalar == 0:
        return NotImplemented
    state.factor = state.factor / scalar if divide else state.factor * scalar
    return gradient


_divide_gradient_ = functools.partial(_scale_gradient_, divide=True)


def _multiply_gradient(a: Any, b: Any) -> Any:
    gradient, scalar = (a, b) if isinstance(a, LazyGradient) else (b, a)
    return _scale_gradient_(_copy_gradient(gradient), scalar) if _is_scalar(scalar) else NotImplemented


def _divide_gradient(gradient: Any, scalar: Any, rounding_mode: str | None = None) -> Any:
    return _divide_gradient_(_copy_gradient(gradient), scalar, rounding_mode) if _is_scalar(scalar) else NotImplemented


def _add_gradients_(gradient: Any, other: Any, alpha: float = 1, *, keep_caches: bool = False) -> Any:
    if not isinstance(gradient, LazyGradient):
        return NotImplemented
    state = gradient.state
    if state.weight_version is None and state.dense is None and _is_pending(other):  # a zero fits any weight
        state.weight, state.backend = other.state.weight, other.state.backend
        state.weight_version = other.state.weight_version
    if not (_is_pending(gradient) and _is_pending(other) and alpha == 1 and state.backend == other.state.backend):
        state.materialize().add_(other.state.materialize() if isinstance(other, LazyGradient) else other, alpha=alpha)
        state.weight_version = torch_internals.get_version(state.weight)
        return gradient
    earlier, later = state.get_scaled_records(), other.state.get_scaled_records()
    if not keep_caches and any(record.exp_cache.numel() for record in earlier):  # one workspace for all passes
        later = [record.drop_cache() for record in later]
    state.records, state.streams, state.factor = earlier + later, state.streams | other.state.streams, 1.0
    return gradient


def _add_gradients(a: Any, b: Any, alpha: float = 1) -> Any:
    """Autograd adds the gradients of two calls within one backward pass, whose caches both exist already."""
    if not (_is_pending(a) and _is_pending(b)):
        return NotImplemented
    return _add_gradients_(_copy_gradient(a), b, alpha, keep_caches=True)


def _compute_norm(gradient: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not isinstance(gradient, LazyGradient):
        return torch.linalg.vector_norm(gradient, ord, dim, keepdim, dtype=dtype)
    if not ord > 0 or (dim and len(dim) < 2):
        return NotImplemented
    norm = gradient.state.compute_norm(ord).to(dtype or gradient.dtype)
    return norm.reshape(1, 1) if keepdim else norm


def _partition_tensors(tensors: list[Tensor]) -> tuple[list[LazyGradient], list[Tensor]]:
    return [t for t in tensors if isinstance(t, LazyGradient)], [t for t in tensors if not isinstance(t, LazyGradient)]


def _compute_foreach_norm(tensors: list[Tensor], ord: float = 2, dtype: Any = None) -> Any:
    if not ord > 0:
        return NotImplemented
    plain_tensors = _partition_tensors(tensors)[1]
    norms = iter(torch_internals.FOREACH_NORM(plain_tensors, ord, dtype) if plain_tensors else ())
    return [_compute_norm(t, ord, dtype=dtype) if isinstance(t, LazyGradient) else next(norms) for t in tensors]


def _apply_foreach_(operation: Any, handler: Callable[..., Any], tensors: list[Tensor], *scalar: Any) -> Any:
    """Runs an in-place foreach `operation` that takes one scalar or none, with `handler` for the lazy gradients."""
    if any(isinstance(value, list) or (not isinstance(value, Tensor) and value == 0) for value in scalar):
        return NotImplemented
    gradients, plain_tensors = _partition_tensors(tensors)
    for gradient in gradients:
        handler(gradient, *scalar)
    return operation(plain_tensors, *scalar) if plain_tensors else None


def _unscale_gradients_(tensors: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler` inspects and unscales the factor, which becomes NaN if the gradient would not be finite."""
    gradients, plain_tensors = _partition_tensors(tensors)
    for state in (gradient.state for gradient in gradients):
        if state.dense is None:
            state.prepare_read()
            zero_or_nan = sum(record.stat_grads.sum(dtype=torch.float32) for record in state.records) * 0
            state.factor = state.get_factor_tensor() + zero_or_nan
        torch_internals.UNSCALE([state.factor if state.dense is None else state.dense], found_inf, inverse_scale)
    if plain_tensors:
        torch_internals.UNSCALE(plain_tensors, found_inf, inverse_scale)


HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach: _alias_gradient,
    aten.alias: _alias_gradient,
    aten.zero_: _zero_gradient_,
    aten.add: _add_gradients,
    aten.add_: _add_gradients_,
    aten.mul: _multiply_gradient,
    aten.mul_: _scale_gradient_,
    aten.div: _divide_gradient,
    aten.div_: _divide_gradient_,
    aten.linalg_vector_norm: _compute_norm,
    torch_internals.FOREACH_NORM: _compute_foreach_norm,
    torch_internals.UNSCALE: _unscale_gradients_,
}
HANDLERS |= {
    operation: functools.partial(_apply_foreach_, operation, handler)
    for operation, handler in (
        (torch_internals.FOREACH_MULTIPLY, _scale_gradient_),
        (torch_internals.FOREACH_DIVIDE, _divide_gradient_),
        (torch_internals.FOREACH_ZERO, _zero_gradient_),
    )
}


# Hooks on the weight.

_id_counter = itertools.count()
_active_ids: set[int] = set()
_queued_gradients: dict[tuple[int, int], Tensor] = {}  # by `deferred_grad_id` and graph task, since those can nest


def enable_deferred_gradient(weight: Tensor) -> tuple[int, RemovableHandle]:
    """Returns a new `deferred_grad_id`, and the hook that hands gradients with that id to `weight`."""
    _active_ids.add(deferred_grad_id := next(_id_counter))
    requires_grad = weight.requires_grad  # PyTorch rejects a hook on a frozen tensor, which may be unfrozen later
    hook = functools.partial(_dequeue_gradient, deferred_grad_id)
    handle = torch_internals.register_first_hook(weight.requires_grad_(), hook)
    weight.requires_grad_(requires_grad)
    return deferred_grad_id, handle


def disable_deferred_gradient(deferred_grad_id: int, handle: RemovableHandle) -> None:
    _active_ids.discard(deferred_grad_id)
    handle.remove()


def enqueue_gradient(deferred_grad_id: int, gradient: LazyGradient) -> None:
    if deferred_grad_id not in _active_ids:
        raise RuntimeError("the head's fastloss.optim optimizer was deleted between the forward and backward passes")
    key = deferred_grad_id, torch_internals.get_graph_task_id()
    if key[1] != -1:
        _queued_gradients[key] = _queued_gradients[key] + gradient if key in _queued_gradients else gradient
        # The hook does not run if the backward pass does not need the weight's gradient.
        torch_internals.queue_backward_callback(lambda: _queued_gradients.pop(key, None))


def _dequeue_gradient(deferred_grad_id: int, gradient: Tensor) -> Tensor | None:
    if (queued := _queued_gradients.pop((deferred_grad_id, torch_internals.get_graph_task_id()), None)) is None:
        return None
    return queued if gradient.stride() == (0, 0) else gradient + queued


def holds_exp_cache(weight: Tensor) -> bool:
    """Whether the pending gradient of an earlier backward pass occupies the workspace."""
    gradient = weight.grad if weight.is_leaf else None
    return isinstance(gradient, LazyGradient) and any(record.exp_cache.numel() for record in gradient.state.records)


def register_shard_hook(weight: Tensor, process_group: Any) -> RemovableHandle:
    """Makes the norm of `weight.grad` that of all shards in `process_group`, so that PyTorch's clipping is correct."""

    def wrap_gradient(weight: Tensor) -> None:
        if weight.grad is None:
            return
        if not isinstance(gradient := weight.grad, LazyGradient):
            weight.grad = gradient = LazyGradient.from_dense(weight, gradient)
        gradient.state.process_group = process_group

    return weight.register_post_accumulate_grad_hook(wrap_gradient)
