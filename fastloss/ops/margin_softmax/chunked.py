"""The chunked backend: PyTorch operations on one chunk of classes at a time, on any device.

Its cache holds the output of each chunk's matmul, so the weight gradient sees the same cosines as the forward pass.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastloss.ops.margin_softmax.args import (
    ForwardArgs,
    ForwardResult,
    GradientRecord,
    RequestedOutputs,
    compute_probabilities,
    find_sampled_indices,
    get_center_classes,
    search_masked_samples,
    store_result,
    transform_negative_logits,
)
from fastloss.ops.margin_softmax.checksums import compute_checksums, verify_checksums
from fastloss.ops.margin_softmax.per_sample import (
    EPSILON,
    LSE,
    NEAREST,
    TARGET,
    PreparedBatch,
    compute_inverse_norm,
    normalize_vectors,
)
from fastloss.ops.margin_softmax.update import OptimizerStep, update_rows_
from fastloss.ops.margin_softmax.workspace import ChunkPlan, allocate_buffer, fit_chunks, get_cache_bytes

TILE_SIZE = 64
MASKED_COSINE = -1e4  # below any cosine, and still finite after scaling


class _Chunk(NamedTuple):
    start: int  # an index into the visited classes
    num_classes: int
    weight_rows: slice | Tensor
    centers: Tensor  # [num_classes * sub_centers, D], not normalized
    norms: Tensor  # [num_classes * sub_centers, 1]
    inverse_norms: Tensor
    cached_cosines: Tensor | None  # [B, num_classes * sub_centers], a view of the cache


class _PartialResult(NamedTuple):
    """The forward pass's result over some of the classes."""

    nearest_cosine: Tensor  # MASKED_COSINE for a sample with no negative
    nearest_center: Tensor
    lse: Tensor
    grad_x: Tensor | None = None  # without the factor `scale`
    nearest_vector: Tensor | None = None  # [B, D], the normalized `nearest_center`


def plan_chunks(args: ForwardArgs, cache_bytes: int) -> ChunkPlan:
    x, (batch_size, embedding_size) = args.x_normalized, args.x_normalized.shape
    max_chunk_size = 2**16
    if x.is_cpu:  # a chunk stays in the processor's cache
        max_chunk_size = 1 << max(2**20 // (max(batch_size, embedding_size) * args.sub_centers), 1024).bit_length() - 1
    bytes_per_class = x.element_size() * args.sub_centers * (6 * batch_size + 8 * embedding_size)
    return fit_chunks(args, cache_bytes, TILE_SIZE, max_chunk_size, bytes_per_class, 12 * x.element_size() * x.numel())


def _load_chunk(args: ForwardArgs, plan: ChunkPlan, exp_cache: Tensor, start: int, stop: int) -> _Chunk:
    """Reads the chunk of visited classes that begins at `start`, and ends at `stop` at the latest."""
    stop, sub_centers, x = min(start + plan.chunk_size, stop), args.sub_centers, args.x_compute
    rows: slice | Tensor = slice(start * sub_centers, stop * sub_centers)
    if args.sampled_classes is not None:
        first_rows = args.sampled_classes[start:stop, None] * sub_centers
        rows = (first_rows + torch.arange(sub_centers, device=x.device)).flatten()
    centers = args.weight[rows].to(args.x_normalized.dtype)
    norms = torch.linalg.vector_norm(centers, dim=1, keepdim=True)
    if (slot := plan.get_cache_slot(exp_cache, start)) is not None:
        slot = slot[: len(x) * len(centers) * x.element_size()].view(x.dtype).view(len(x), len(centers))
    return _Chunk(start, stop - start, rows, centers, norms, compute_inverse_norm(norms), slot)


def _multiply_centers(args: ForwardArgs, chunk: _Chunk) -> Tensor:
    return args.x_compute @ (chunk.centers * chunk.inverse_norms).to(args.x_compute.dtype).T


def _reduce_sub_centers(args: ForwardArgs, center_cosines: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns each class's cosine as a new tensor, and its best sub-center if it has several."""
    if args.sub_centers == 1:
        return center_cosines.to(args.x_normalized.dtype, copy=True), None
    cosines, best_sub_center = center_cosines.unflatten(1, (-1, args.sub_centers)).max(2)
    return cosines.to(args.x_normalized.dtype), best_sub_center


def _scatter_to_sub_centers(args: ForwardArgs, values: Tensor, best_sub_center: Tensor) -> Tensor:
    """Gives each class's value to its best sub-center, and 0 to the others."""
    out = values.new_zeros(*values.shape, args.sub_centers)
    return out.scatter_(2, best_sub_center[..., None], values[..., None]).flatten(1)


def _fill_class_(chunk: _Chunk, values: Tensor, class_indices: Tensor, fill_value: float) -> Tensor:
    """Sets each sample's entry of `values` for its visited class in `class_indices`, if that class is in `chunk`."""
    offsets = class_indices[:, None] - chunk.start
    clamped = offsets.clamp(0, chunk.num_classes - 1)
    return values.scatter_(1, clamped, values.gather(1, clamped).masked_fill_(clamped == offsets, fill_value))


def _forward_chunk(
    args: ForwardArgs,
    chunk: _Chunk,
    normalized_centers: Tensor,
    label_indices: Tensor,
    needs_grad_x: bool,
    bias_grad: Tensor | None,
) -> _PartialResult:
    """Also adds the chunk's terms to any `bias_grad`."""
    w_compute = normalized_centers.to(args.x_compute.dtype)
    cosines, best_sub_center = _reduce_sub_centers(
        args, torch.mm(args.x_compute, w_compute.T, out=chunk.cached_cosines)
    )
    nearest_cosine, nearest = _fill_class_(chunk, cosines, label_indices, MASKED_COSINE).max(1, keepdim=True)
    center = nearest if best_sub_center is None else nearest * args.sub_centers + best_sub_center.gather(1, nearest)
    center, rows = center[:, 0], chunk.weight_rows
    nearest_center = center + rows.start if isinstance(rows, slice) else rows[center]

    values, slopes, bias_slopes = transform_negative_logits(args, cosines)
    if bias_grad is not None and bias_slopes is not None:
        bias_grad += _fill_class_(chunk, bias_slopes, label_indices, 0).sum(1)
    excluded = 0 if args.sum_logits else -math.inf  # the logit of the label and of the nearest negative
    logits = _fill_class_(chunk, values.mul_(args.scale), label_indices, excluded).scatter_(1, nearest, excluded)
    if args.sum_logits:
        lse, total = logits.sum(1), logits.new_ones(())
        coefficients = _fill_class_(chunk, logits.fill_(1), label_indices, 0).scatter_(1, nearest, 0)
    else:
        offset = logits.amax(1, keepdim=True).nan_to_num_(math.nan, neginf=0)
        coefficients = logits.sub_(offset).exp_()
        total = coefficients.sum(1, keepdim=True)
        lse = (total.log() + offset)[:, 0]
    if not needs_grad_x:
        return _PartialResult(nearest_cosine[:, 0], nearest_center, lse)
    if slopes is not None:
        coefficients.mul_(slopes)
    if best_sub_center is not None:
        coefficients = _scatter_to_sub_centers(args, coefficients, best_sub_center)
    grad_x = (coefficients.to(w_compute.dtype) @ w_compute).to(lse.dtype).div_(total.clamp_min(1))
    return _PartialResult(nearest_cosine[:, 0], nearest_center, lse, grad_x, normalized_centers[center])


def _merge_results(args: ForwardArgs, a: _PartialResult, b: _PartialResult) -> _PartialResult:
    """The farther of the two nearest negatives joins the sum. It overwrites the [B, D] tensors of `a`."""
    is_b_nearer = b.nearest_cosine > a.nearest_cosine
    farther_cosine = torch.minimum(a.nearest_cosine, b.nearest_cosine)[:, None]
    value, slope, _ = transform_negative_logits(args, farther_cosine)
    is_missing = farther_cosine == MASKED_COSINE
    logit = (value * args.scale).masked_fill_(is_missing, 0 if args.sum_logits else -math.inf)
    parts = torch.stack([a.lse, b.lse, logit[:, 0]])
    lse = parts.sum(0) if args.sum_logits else torch.logaddexp(a.lse, b.lse).logaddexp(parts[2])
    if a.grad_x is not None and a.nearest_vector is not None and b.grad_x is not None and b.nearest_vector is not None:
        factors = torch.ones_like(parts) if args.sum_logits else compute_probabilities(parts, lse)
        a_factor, b_factor, farther_factor = factors[..., None]
        farther_factor = (farther_factor if slope is None else farther_factor * slope).masked_fill_(is_missing, 0)
        swap = is_b_nearer[:, None].to(lse.dtype)
        a.grad_x.mul_(a_factor).addcmul_(b.grad_x, b_factor).addcmul_(a.nearest_vector, farther_factor * swap)
        a.grad_x.addcmul_(b.nearest_vector, farther_factor * (1 - swap))
        a.nearest_vector.lerp_(b.nearest_vector, swap)
    nearest_cosine = torch.maximum(a.nearest_cosine, b.nearest_cosine)
    nearest_center = torch.where(is_b_nearer, b.nearest_center, a.nearest_center)
    return _PartialResult(nearest_cosine, nearest_center, lse, a.grad_x, a.nearest_vector)


def compute_forward(args: ForwardArgs, requested: RequestedOutputs, out: PreparedBatch | None = None) -> ForwardResult:
    x, num_classes, sub_centers = args.x_normalized, args.num_sampled_classes, args.sub_centers
    cache_bytes = get_cache_bytes(args) if requested.exp_cache else 0
    exp_cache = allocate_buffer(args.weight, "exp_cache", (cache_bytes,), torch.uint8)
    plan, label_indices = plan_chunks(args, cache_bytes), find_sampled_indices(args, args.labels, args.class_start)
    center_sum = x.new_zeros(x.shape[1] if requested.center_sum else 0)
    bias_grad = x.new_zeros(len(x)) if requested.bias_grad else None
    checksums, merged = x.new_empty(num_classes * sub_centers if requested.checksums else 0), None
    for start in range(0, num_classes, plan.chunk_size):
        chunk = _load_chunk(args, plan, exp_cache, start, num_classes)
        if requested.checksums:
            checksums.narrow(0, start * sub_centers, len(chunk.centers)).copy_(compute_checksums(chunk.centers))
        normalized_centers = chunk.centers * chunk.inverse_norms
        partial = _forward_chunk(args, chunk, normalized_centers, label_indices, requested.grad_x, bias_grad)
        merged = partial if merged is None else _merge_results(args, merged, partial)
        if requested.center_sum:
            center_sum += normalized_centers.sum(0)
    assert merged is not None
    nearest_vector, is_missing = merged.nearest_vector, merged.nearest_cosine == MASKED_COSINE
    if nearest_vector is None:
        nearest_vector = normalize_vectors(args.weight[merged.nearest_center].to(x.dtype))
    # Recomputed in full precision. Adding 0 times the matmul's value propagates a NaN in any class.
    nearest_cosine = torch.linalg.vecdot(x, nearest_vector).add_(merged.nearest_cosine, alpha=0)
    result = ForwardResult(
        lse=merged.lse,
        nearest_cosine=nearest_cosine.masked_fill_(is_missing, -math.inf),
        nearest_center=merged.nearest_center.masked_fill_(is_missing, -1),
        grad_x=x.new_empty(0) if merged.grad_x is None else merged.grad_x.mul_(args.scale),
        center_sum=center_sum,
        exp_cache=exp_cache,
        checksums=checksums,
        bias_grad=bias_grad,
    )
    if out is not None:
        store_result(result, out)
    return result


def _compute_cosine_gradients(record: GradientRecord, chunk: _Chunk) -> Tensor:
    """The gradient of the loss by the chunk's cosines, [B, num_classes * sub_centers]."""
    args, sub_centers = record.args, record.args.sub_centers
    center_cosines = _multiply_centers(args, chunk) if chunk.cached_cosines is None else chunk.cached_cosines
    cosines, best_sub_center = _reduce_sub_centers(args, center_cosines)
    values, slopes, _ = transform_negative_logits(args, cosines)
    if args.sum_logits:
        gradients = torch.ones_like(values)
    else:
        gradients = compute_probabilities(values.mul_(args.scale), record.lse[:, None])
    if slopes is not None:
        gradients.mul_(slopes)
    class_indices = find_sampled_indices(args, record.center_indices // sub_centers)
    _fill_class_(chunk, gradients, find_sampled_indices(args, args.labels, args.class_start), 0)
    _fill_class_(chunk, gradients, class_indices[NEAREST - TARGET], 0)
    gradients.mul_(record.stat_grads[LSE, :, None] * args.scale)
    if best_sub_center is not None:
        gradients = _scatter_to_sub_centers(args, gradients, best_sub_center)
    mask = (class_indices >= chunk.start) & (class_indices < chunk.start + chunk.num_classes)
    offsets = ((class_indices - chunk.start) * sub_centers + record.center_indices % sub_centers) * mask
    for offset, gradient in zip(offsets, record.stat_grads[TARGET:] * mask, strict=True):  # in a deterministic order
        gradients.scatter_add_(1, offset[:, None], gradient[:, None])
    return gradients


def _compute_chunk_gradient(record: GradientRecord, chunk: _Chunk) -> Tensor:
    """The gradient of the chunk's weight rows."""
    x, cosine_gradients, fp16_scale = record.args.x_compute, _compute_cosine_gradients(record, chunk), None
    if x.dtype == torch.float16:  # the largest scale at which the sum over the batch cannot overflow
        fp16_scale = 2.0**14 / torch.linalg.vector_norm(cosine_gradients, 1, dim=0)[:, None].clamp_min_(1e-30)
        cosine_gradients.mul_(fp16_scale.T)
    gradient = (cosine_gradients.to(x.dtype).T @ x).to(cosine_gradients.dtype)
    if fp16_scale is not None:
        gradient.div_(fp16_scale)
    if record.center_sum_grad is not None:
        gradient.add_(record.center_sum_grad)
    radial = torch.linalg.vecdot(gradient, chunk.centers)[:, None].mul_(chunk.inverse_norms).mul_(chunk.inverse_norms)
    gradient.addcmul_(chunk.centers, radial.masked_fill_(chunk.norms < EPSILON, 0), value=-1)
    return gradient.mul_(chunk.inverse_norms)


def compute_weight_gradient(
    record: GradientRecord, start: int, stop: int, out: Tensor | OptimizerStep, is_packed: bool = False
) -> None:
    args, sub_centers = record.args, record.args.sub_centers
    plan = plan_chunks(args, len(record.exp_cache))
    for chunk_start in range(start, stop, plan.chunk_size):
        chunk = _load_chunk(args, plan, record.exp_cache, chunk_start, stop)
        if record.checksums.numel():
            expected = record.checksums.narrow(0, chunk_start * sub_centers, len(chunk.centers))
            verify_checksums(chunk.centers, chunk.norms[:, 0], expected)
        gradient = _compute_chunk_gradient(record, chunk)
        if isinstance(out, OptimizerStep):
            update_rows_(out, args.weight, chunk.weight_rows, gradient)
        elif is_packed:
            out.narrow(0, (chunk_start - start) * sub_centers, len(gradient)).copy_(gradient)
        else:
            out[chunk.weight_rows] = gradient.to(out.dtype)


def apply_update(
    step: OptimizerStep, weight: Tensor, start: int, stop: int, gradient: Tensor | None, mask: Tensor | None
) -> None:
    block_size = max(1, (2**19 if weight.is_cpu else 2**24) // weight.shape[1])
    dtype = torch.promote_types(weight.dtype, torch.float32)
    for block_start in range(start, stop, block_size):
        rows = slice(block_start, min(block_start + block_size, stop))
        block = slice(rows.start - start, rows.stop - start)
        values = torch.zeros_like(weight[rows], dtype=dtype) if gradient is None else gradient[block]
        update_rows_(step, weight, rows, values, None if mask is None else mask[block])


def find_top_classes(args: ForwardArgs, k: int) -> tuple[Tensor, Tensor]:
    cosines, classes, no_cache = args.x_normalized[:, :0], args.labels[:, None][:, :0], args.labels[:0]
    plan, num_classes = plan_chunks(args, 0), args.num_sampled_classes
    for start in range(0, num_classes, plan.chunk_size):
        chunk = _load_chunk(args, plan, no_cache, start, num_classes)
        values, offsets = _reduce_sub_centers(args, _multiply_centers(args, chunk))[0].topk(min(k, chunk.num_classes))
        cosines, order = torch.cat([cosines, values], 1).topk(min(k, start + chunk.num_classes))
        classes = torch.cat([classes, offsets + start], 1).gather(1, order)
    return cosines, (classes if args.sampled_classes is None else args.sampled_classes[classes]) + args.class_start


def _search_all_samples(args: ForwardArgs) -> tuple[Tensor, Tensor]:
    result = compute_forward(args, RequestedOutputs())
    return result.nearest_cosine, get_center_classes(args, result.nearest_center)


def find_nearest_negatives(args: ForwardArgs, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return search_masked_samples(_search_all_samples, args, mask)
