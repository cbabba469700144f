"""The native backend: each function allocates its results and calls one C++ kernel of csrc/softmax."""

import ctypes
import functools
import math
import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.native.calls import DTYPE_CODES
from fastloss.native.softmax_library import load_softmax_library
from fastloss.ops.margin_softmax import checksums
from fastloss.ops.margin_softmax.args import (
    ForwardArgs,
    ForwardResult,
    GradientRecord,
    RequestedOutputs,
    allocate_result,
    search_masked_samples,
)
from fastloss.ops.margin_softmax.per_sample import LSE, TARGET, PreparedBatch
from fastloss.ops.margin_softmax.update import OptimizerStep
from fastloss.ops.margin_softmax.workspace import ChunkPlan, allocate_buffer, fit_chunks, get_cache_bytes

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TILE_SIZE = 64
MAX_CHUNK_ELEMENTS = 2**20  # of a chunk of the weight gradient that is materialized for a sum or a norm
UNLIMITED_BYTES = 2**62
OUT_OF_MEMORY, MODIFIED_WEIGHT = -1, -2  # the kernels' error statuses

# The fields of a struct in csrc/softmax/interface.h. An int is an int64_t, and a float is a double. A tensor is a
# pointer to its data, which is null if the tensor is empty or None.
Fields = tuple[int | float | Tensor | None, ...]


@functools.cache
def _get_struct_layout(field_types: tuple[type, ...]) -> tuple[struct.Struct, list[int]]:
    """Returns the struct with these fields, and the indices of its pointers."""
    pointer_indices = [index for index, kind in enumerate(field_types) if not issubclass(kind, int | float)]
    return struct.Struct("".join("d" if kind is float else "q" for kind in field_types)), pointer_indices


def _pack_struct(fields: Fields) -> bytes:
    layout, pointer_indices = _get_struct_layout(tuple(map(type, fields)))
    values: list[Any] = list(fields)
    for index in pointer_indices:
        values[index] = 0 if values[index] is None else values[index].data_ptr()
    return layout.pack(*values)


def call_kernel(name: str, *structs: Fields) -> int:
    """Runs a kernel, and returns the bytes of scratch memory that it allocated."""
    function = getattr(load_softmax_library(), f"fastloss_{name}")
    function.restype = ctypes.c_int64
    status = function(*map(_pack_struct, structs))
    if status == OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory for the native backend's scratch buffers")
    if status == MODIFIED_WEIGHT:
        raise RuntimeError(checksums.MODIFIED_WEIGHT_MESSAGE)
    return status


def _make_contiguous(dtype: torch.dtype, *tensors: Tensor | None) -> Fields:
    return tuple([t if t is None else (t if t.dtype == dtype else t.to(dtype)).contiguous() for t in tensors])


def _get_matrix_fields(matrix: Tensor | None) -> Fields:
    """Describes a matrix of any of `DTYPES`, with any strides."""
    return (None, 0, 0, 0, 0) if matrix is None else (matrix, DTYPE_CODES[matrix.dtype], *matrix.stride(), 0)


def _get_args_fields(args: ForwardArgs) -> Fields:
    return (
        *args.x_normalized.shape,
        args.num_sampled_classes,
        args.sub_centers,
        args.class_start,
        DTYPE_CODES[args.x_compute.dtype],
        torch.get_num_threads(),
        args.max_workspace // 4 if args.is_workspace_strict else UNLIMITED_BYTES,
        args.transform,
        float(args.scale),
        math.inf if args.interclass_threshold is None else float(args.interclass_threshold),
        *_make_contiguous(torch.float32, args.x_normalized, args.mining_threshold, args.transform_parameters),
        *_make_contiguous(torch.int64, args.labels, args.sampled_classes),
        *_get_matrix_fields(args.weight),
    )


def _get_checksum_fields(values: Tensor, weight: Tensor) -> Fields:
    return values, checksums.get_coefficients(weight.shape[1], weight.device), checksums.TOLERANCE


def _get_step_fields(step: OptimizerStep | None, weight: Tensor) -> Fields:
    if step is None:
        return (*[0.0] * 8, 0, 0, 0, *_get_matrix_fields(None) * 3, None)
    for state in (step.exp_avg, step.exp_avg_sq):
        if state is not None and (state.shape != weight.shape or state.dtype not in DTYPES or not state.is_cpu):
            raise ValueError(
                f"the optimizer's state must be on the CPU, of the weight's shape {tuple(weight.shape)}, and float32, "
                f"bfloat16 or float16; got {state.device}, {tuple(state.shape)} and {state.dtype}"
            )
    bias_corrections = (1, 1) if step.bias_corrections is None else step.bias_corrections.tolist()
    return (
        *map(float, (step.grad_scale, step.lr, step.weight_decay, step.beta1, step.beta2, step.eps, *bias_corrections)),
        step.nesterov,
        step.rounding_key is not None,
        0 if step.rounding_key is None else int(step.rounding_key),
        *_get_matrix_fields(weight),
        *_get_matrix_fields(step.exp_avg),
        *_get_matrix_fields(step.exp_avg_sq),
        step.mean_square,
    )


def plan_chunks(args: ForwardArgs, cache_bytes: int) -> ChunkPlan:
    """The kernels take any range of classes, so the plan only sets the minimum workspace and `MAX_CHUNK_ELEMENTS`."""
    batch_size, embedding_size = args.x_normalized.shape
    class_elements = embedding_size * args.sub_centers
    max_chunk_size = 1 << max(TILE_SIZE, MAX_CHUNK_ELEMENTS // class_elements).bit_length() - 1
    fixed_bytes = 4 * batch_size * (8 * embedding_size + 256)
    return fit_chunks(args, cache_bytes, TILE_SIZE, max_chunk_size, 32 * class_elements, fixed_bytes)


def compute_forward(args: ForwardArgs, requested: RequestedOutputs, out: PreparedBatch | None = None) -> ForwardResult:
    cache_bytes = get_cache_bytes(args) if requested.exp_cache else 0
    result = allocate_result(
        args, requested, allocate_buffer(args.weight, "exp_cache", (cache_bytes,), torch.uint8), out
    )
    if args.sum_logits:
        sum_fields: Fields = None, result.lse, None, result.grad_x
    else:
        sum_fields = result.lse, result.logit_sum, result.grad_x, result.logit_sum_grad_x
    result_fields = (
        *sum_fields,
        *(result.nearest_cosine, result.center_sum, result.bias_grad, result.nearest_center),
        *(result.exp_cache, cache_bytes),
        *_get_checksum_fields(result.checksums, args.weight),
    )
    call_kernel("compute_forward", _get_args_fields(args), result_fields)
    return result


def _call_gradient_kernel(record: GradientRecord, output_fields: Fields, step: OptimizerStep | None = None) -> None:
    weight, grads = record.args.weight, record.stat_grads
    sum_grads = (None, grads[LSE]) if record.args.sum_logits else (grads[LSE], record.logit_sum_grad)
    record_fields = (
        *_make_contiguous(torch.float32, record.lse, *sum_grads),
        *_make_contiguous(torch.float32, grads[TARGET:], record.center_sum_grad),
        *_make_contiguous(torch.int64, record.center_indices),
        *(record.center_indices.shape[0], record.exp_cache, record.exp_cache.shape[0]),
        *_get_checksum_fields(record.checksums, weight),
    )
    output_fields += _get_step_fields(step, weight)
    call_kernel("compute_weight_gradient", _get_args_fields(record.args), record_fields, output_fields)


def compute_weight_gradient(
    record: GradientRecord, start: int, stop: int, out: Tensor | OptimizerStep, is_packed: bool = False
) -> None:
    matrix, step = (out, None) if isinstance(out, Tensor) else (None, out)
    _call_gradient_kernel(record, (start, stop, start if is_packed else -1, None, *_get_matrix_fields(matrix)), step)


def compute_gradient_norm(record: GradientRecord) -> Tensor:
    """The 2-norm of the weight gradient, without materializing any of it."""
    sum_of_squares = record.lse.new_zeros((), dtype=torch.float64)
    _call_gradient_kernel(record, (0, record.args.num_sampled_classes, -1, sum_of_squares, *_get_matrix_fields(None)))
    return sum_of_squares.sqrt().float()


def apply_update(
    step: OptimizerStep, weight: Tensor, start: int, stop: int, gradient: Tensor | None, mask: Tensor | None
) -> None:
    row_fields = (start, stop, weight.shape[1], torch.get_num_threads(), *_make_contiguous(torch.bool, mask))
    call_kernel("apply_update", _get_step_fields(step, weight), row_fields + _get_matrix_fields(gradient))


def find_top_classes(args: ForwardArgs, k: int) -> tuple[Tensor, Tensor]:
    shape = len(args.x_normalized), min(k, args.num_sampled_classes)
    cosines, classes = args.x_normalized.new_empty(shape), args.x_normalized.new_empty(shape, dtype=torch.int64)
    call_kernel("find_top_classes", _get_args_fields(args), (shape[1], cosines, classes))
    return cosines, classes


def _search_all_samples(args: ForwardArgs) -> tuple[Tensor, Tensor]:
    """The first of each sample's two nearest classes that is not its label. That needs no exponentials."""
    cosines, classes = find_top_classes(args, 2)
    if classes.shape[1] == 1:
        cosines, classes = F.pad(cosines, (0, 1), value=-math.inf), F.pad(classes, (0, 1), value=-1)
    rank = (classes[:, :1] == args.labels[:, None]).long()
    return cosines.gather(1, rank)[:, 0], classes.gather(1, rank)[:, 0]


def find_nearest_negatives(args: ForwardArgs, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return search_masked_samples(_search_all_samples, args, mask)
