"""Turns the records of one or more backward passes into the dense weight gradient, its norm, or an optimizer step."""

import functools
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastloss.ops.margin_softmax import cpu
from fastloss.ops.margin_softmax.args import GradientRecord, find_sampled_indices
from fastloss.ops.margin_softmax.backends import get_backend
from fastloss.ops.margin_softmax.update import OptimizerStep
from fastloss.ops.margin_softmax.workspace import allocate_buffer


def _compute_packed_gradient(record: GradientRecord, start: int, stop: int) -> Tensor:
    """The gradient of the visited classes from `start` to `stop`, as [classes, sub_centers * D]."""
    out = record.lse.new_empty((stop - start) * record.args.sub_centers, record.args.weight.shape[1])
    get_backend(record.args.backend).compute_weight_gradient(record, start, stop, out, is_packed=True)
    return out.view(stop - start, -1)


def _split_classes(records: Sequence[GradientRecord], num_classes: int) -> Iterator[tuple[int, int]]:
    """Yields ranges of classes that consist of whole chunks of every record."""
    backend = get_backend(records[0].args.backend)
    size = max(backend.plan_chunks(record.args, record.exp_cache.shape[0]).chunk_size for record in records)
    return ((start, min(start + size, num_classes)) for start in range(0, num_classes, size))


def _sum_records(records: Sequence[GradientRecord]) -> Iterator[tuple[int, int, Tensor]]:
    """Yields (start, stop, the sum of the records' gradients) for consecutive ranges of weight rows."""
    weight, sub_centers = records[0].args.weight, records[0].args.sub_centers
    sampled_gradients = [
        None if (classes := record.args.sampled_classes) is None else _compute_packed_gradient(record, 0, len(classes))
        for record in records
    ]
    for start, stop in _split_classes(records, weight.shape[0] // sub_centers):
        total = None
        for record, sampled_gradient in zip(records, sampled_gradients, strict=True):
            if sampled_gradient is None:
                gradient = _compute_packed_gradient(record, start, stop)
            else:
                indices = find_sampled_indices(record.args, torch.arange(start, stop, device=weight.device))
                gradient = sampled_gradient[indices].masked_fill_(indices[:, None] < 0, 0)
            total = gradient if total is None else total.add_(gradient)
            del gradient
        assert total is not None
        yield start * sub_centers, stop * sub_centers, total.view(-1, weight.shape[1])


def compute_dense_gradient(records: Sequence[GradientRecord]) -> Tensor:
    args = records[0].args
    out = allocate_buffer(args.weight, "gradient", args.weight.shape, args.weight.dtype)
    if len(records) == 1:
        if args.sampled_classes is not None:
            out.zero_()
        get_backend(args.backend).compute_weight_gradient(records[0], 0, args.num_sampled_classes, out)
    else:
        for start, stop, gradient in _sum_records(records):
            out[start:stop] = gradient
            del gradient
    return out


def compute_gradient_norm(records: Sequence[GradientRecord], order: float) -> Tensor:
    chunks: Iterator[Tensor]
    if len(records) > 1:
        chunks = map(operator.itemgetter(2), _sum_records(records))
    elif records[0].args.backend == "native" and order == 2:
        return cpu.compute_gradient_norm(records[0])
    else:
        ranges = _split_classes(records, records[0].args.num_sampled_classes)
        chunks = (_compute_packed_gradient(records[0], start, stop) for start, stop in ranges)
    # Unlike a loop variable, `map` frees each chunk before it computes the next.
    row_norms = map(functools.partial(torch.linalg.vector_norm, ord=order, dim=1), chunks)
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(norms, order) for norms in row_norms]), order)


def _get_sampled_row_mask(records: Sequence[GradientRecord]) -> Tensor | None:
    """The weight rows that some record sampled; None if a record visited all."""
    weight, sub_centers = records[0].args.weight, records[0].args.sub_centers
    samples = [record.args.sampled_classes for record in records if record.args.sampled_classes is not None]
    if len(samples) < len(records):
        return None
    mask = torch.zeros(weight.shape[0] // sub_centers, sub_centers, dtype=torch.bool, device=weight.device)
    return mask.index_fill_(0, torch.cat(samples), True).flatten()


def apply_records(records: Sequence[GradientRecord], weight: Tensor, step: OptimizerStep, lazy: bool) -> None:
    """Updates `weight` with the records' gradient. If `lazy`, rows that no record sampled do not change."""
    args = records[0].args
    backend = get_backend(args.backend)
    if len(records) == 1 and weight.data_ptr() == args.weight.data_ptr():  # the user may have replaced `weight.data`
        backend.compute_weight_gradient(records[0], 0, args.num_sampled_classes, step)
        if not lazy and (mask := _get_sampled_row_mask(records)) is not None:
            if step.mean_square is None:
                backend.apply_update(step, weight, 0, weight.shape[0], None, ~mask)
            else:  # without momentum or weight decay, a zero gradient leaves the weight unchanged
                step.mean_square.copy_(step.mean_square.where(mask[:, None], step.mean_square * step.beta2))
        return
    mask = _get_sampled_row_mask(records) if lazy else None
    for start, stop, gradient in _sum_records(records):
        backend.apply_update(step, weight, start, stop, gradient, None if mask is None else mask[start:stop])
        del gradient
