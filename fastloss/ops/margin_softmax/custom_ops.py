"""The backends' functions as custom ops, for `torch.compile`. The compiler traces and fuses the per-sample work.

Eager calls bypass these ops, each of which costs 60 us. An op's positional arguments are the fields of `ForwardArgs`,
followed by those of `RequestedOutputs` or `GradientRecord`.
"""

import typing
from typing import Any

import torch
from torch import Tensor

from fastloss.ops.margin_softmax.args import (
    ForwardArgs,
    ForwardResult,
    GradientRecord,
    RequestedOutputs,
    allocate_result,
)
from fastloss.ops.margin_softmax.backends import device_guard, get_backend
from fastloss.ops.margin_softmax.lazy_gradient import LazyGradient, enqueue_gradient
from fastloss.ops.margin_softmax.weight_gradient import compute_dense_gradient
from fastloss.ops.margin_softmax.workspace import get_cache_bytes
from fastloss.torch_internals import tree_map_only

SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    bool: "bool",
    float | None: "float?",
    str: "str",
}
NUM_ARGS = len(ForwardArgs._fields)
OUTSIDE_CUDA_GRAPHS = (torch.Tag.cudagraph_unsafe,)


def _format_schema(*tuple_types: type) -> str:
    """Lists the named tuples' fields as the arguments of a schema, without a nested `ForwardArgs`."""
    fields = [field for tuple_type in tuple_types for field in typing.get_type_hints(tuple_type).items()]
    return ", ".join(f"{SCHEMA_TYPES[kind]} {name}" for name, kind in fields if kind is not ForwardArgs)


def _parse_record(values: tuple[Any, ...]) -> GradientRecord:
    return GradientRecord(
        ForwardArgs(*values[:NUM_ARGS]), *values[NUM_ARGS : NUM_ARGS + len(GradientRecord._fields) - 1]
    )


def _run_forward(*values: Any) -> list[Tensor]:
    args, requested = ForwardArgs(*values[:NUM_ARGS]), RequestedOutputs(*values[NUM_ARGS:])
    with device_guard(args.weight.device):
        return [field for field in get_backend(args.backend).compute_forward(args, requested) if field is not None]


def _fake_forward(*values: Any) -> list[Tensor]:
    args, requested = ForwardArgs(*values[:NUM_ARGS]), RequestedOutputs(*values[NUM_ARGS:])
    exp_cache = args.weight.new_empty(get_cache_bytes(args) if requested.exp_cache else 0, dtype=torch.uint8)
    return [field for field in allocate_result(args, requested, exp_cache) if field is not None]


FORWARD_SCHEMA = f"({_format_schema(ForwardArgs, RequestedOutputs)}) -> Tensor[]"
forward_op = torch.library.custom_op("fastloss::forward", _run_forward, mutates_args=(), schema=FORWARD_SCHEMA)
# CUDA graphs reuse their memory when a backward pass ends, so the inputs of a deferred gradient are made outside them.
deferred_forward_op = torch.library.custom_op(
    "fastloss::deferred_forward", _run_forward, mutates_args=(), schema=FORWARD_SCHEMA, tags=OUTSIDE_CUDA_GRAPHS
)
forward_op.register_fake(_fake_forward)
deferred_forward_op.register_fake(_fake_forward)


@torch.library.custom_op(
    "fastloss::top_classes", mutates_args=(), schema=f"({_format_schema(ForwardArgs)}, *, int k) -> (Tensor, Tensor)"
)
def top_classes_op(*values: Any, k: int) -> tuple[Tensor, Tensor]:
    args = ForwardArgs(*values)
    with device_guard(args.weight.device):
        return get_backend(args.backend).find_top_classes(args, k)


@torch.library.custom_op(
    "fastloss::nearest_negatives",
    mutates_args=(),
    schema=f"({_format_schema(ForwardArgs)}, Tensor? mask) -> (Tensor, Tensor)",
)
def nearest_negatives_op(*values: Any) -> tuple[Tensor, Tensor]:
    args, mask = ForwardArgs(*values[:NUM_ARGS]), values[NUM_ARGS]
    with device_guard(args.weight.device):
        return get_backend(args.backend).find_nearest_negatives(args, mask)


def _fake_search(*values: Any, k: int | None = None) -> tuple[Tensor, Tensor]:
    x = ForwardArgs(*values[:NUM_ARGS]).x_normalized
    shape = x.shape[:1] if k is None else (x.shape[0], k)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


top_classes_op.register_fake(_fake_search)
nearest_negatives_op.register_fake(_fake_search)


@torch.library.custom_op(
    "fastloss::weight_gradient", mutates_args=(), schema=f"({_format_schema(ForwardArgs, GradientRecord)}) -> Tensor"
)
def weight_gradient_op(*values: Any) -> Tensor:
    record = _parse_record(values)
    with device_guard(record.lse.device):
        return compute_dense_gradient([record])


@weight_gradient_op.register_fake
def _fake_weight_gradient(*values: Any) -> Tensor:
    weight = _parse_record(values).args.weight
    return weight.new_empty(weight.shape)


@torch.library.custom_op(
    "fastloss::defer_gradient",
    mutates_args=(),
    schema=f"({_format_schema(ForwardArgs, GradientRecord)}, Tensor? previous, *, int deferred_grad_id) -> Tensor",
    tags=OUTSIDE_CUDA_GRAPHS,
)
def defer_gradient_op(*values: Any, deferred_grad_id: int) -> Tensor:
    """Enqueues the record, and returns an expanded zero. `previous` keeps an earlier call of this op in the graph."""
    record = _parse_record(values)
    weight = record.args.weight
    # The compiler reuses the memory of its intermediates, so the record gets copies of all but the two large tensors.
    record = tree_map_only(Tensor, lambda t: t if t is weight or t is record.exp_cache else t.clone(), record)
    enqueue_gradient(deferred_grad_id, LazyGradient.from_records([record]))
    return weight.new_zeros(()).expand(weight.shape)


@defer_gradient_op.register_fake
def _fake_defer_gradient(*values: Any, deferred_grad_id: int) -> Tensor:
    weight = _parse_record(values).args.weight
    return weight.new_empty_strided(weight.shape, (0, 0))


def compute_forward(args: ForwardArgs, requested: RequestedOutputs) -> ForwardResult:
    outputs = list((deferred_forward_op if requested.checksums else forward_op)(*args, *requested))
    bias_grad = outputs.pop() if requested.bias_grad else None
    return ForwardResult(*outputs)._replace(bias_grad=bias_grad)


def compute_weight_gradient(records: list[GradientRecord], deferred_grad_id: int | None) -> Tensor:
    if deferred_grad_id is None:
        gradients = [weight_gradient_op(*record.args, *record[1:]) for record in records]
        return sum(gradients[1:], gradients[0])
    zero: Any = None
    for record in records:
        zero = defer_gradient_op(*record.args, *record[1:], zero, deferred_grad_id=deferred_grad_id)
    return zero
