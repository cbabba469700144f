"""Reads embeddings of any size in blocks, and computes their pairwise cosines one block at a time."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastloss.arrays import convert_to_tensor
from fastloss.checks import FLOATS, get_accumulation_dtype

MAX_PANEL_BYTES = 2**27  # of the normalized rows that are held during one pass over the columns
CPU_BLOCK_SIZE, GPU_BLOCK_SIZE = 1024, 4096
MIN_NORM, MAX_NORM = 1e-15, 1e15  # outside this range, a sum of float32 squares may underflow or overflow


class EmbeddingMatrix:
    """A user's [rows, embedding_size] input, which is converted only as its rows are read."""

    def __init__(self, name: str, values: Any) -> None:
        self.name = name
        self.values: Any = values.detach() if isinstance(values, Tensor) else np.asanyarray(values)
        shape = self.values.shape
        if len(shape) == 1 and self.values.dtype == object:  # a pandas column with one vector in each cell
            row_shapes = {np.shape(row) for row in self.values}
            if len(row_shapes) > 1:
                raise ValueError(f"{name} must have rows of one shape, got the shapes {sorted(row_shapes)[:5]}")
            shape += next(iter(row_shapes), ())
        if len(shape) != 2 or shape[1] == 0:
            raise ValueError(f"{name} must have the shape [rows, embedding_size], got {list(shape)}")
        self.row_count: int = shape[0]
        self.embedding_size: int = shape[1]
        first_row = self.read_rows(slice(1))
        if first_row.is_complex():
            raise TypeError(f"{name} must hold real numbers, got the dtype {first_row.dtype}")
        self.dtype, self.device = first_row.dtype, first_row.device

    def __len__(self) -> int:
        return self.row_count

    def view_as_tensor(self) -> Tensor | None:
        """Returns a read-only floating-point tensor that shares the input's memory, or None if there is none."""
        values = self.values
        if isinstance(values, Tensor):
            return values if values.dtype in FLOATS else None
        if values.dtype not in (np.float16, np.float32, np.float64) or np.ma.is_masked(values):
            return None
        if not values.flags.aligned or any(stride < 0 or stride % values.itemsize for stride in values.strides):
            return None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(values)

    def read_rows(self, rows: slice | np.ndarray) -> Tensor:
        return convert_to_tensor(self.name, self.values[rows])

    def read_normalized(self, indices: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Returns the L2-normalized rows at the CPU tensor `indices`. A zero row stays zero."""
        rows = self.read_rows(indices.numpy())
        rows = rows.to(device, get_accumulation_dtype(rows.dtype, dtype))
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        if not ((norms > MIN_NORM) & (norms < MAX_NORM)).all():
            max_abs = rows.abs().amax(1, keepdim=True)
            if not (is_finite := max_abs[:, 0].isfinite().cpu()).all():
                raise ValueError(f"{self.name}[{indices[~is_finite][0]}] contains NaN or infinity")
            rows /= max_abs.masked_fill_(max_abs == 0, 1)
            norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min_(1)
        return rows.div_(norms).to(dtype)


def check_gallery(queries: EmbeddingMatrix, gallery: EmbeddingMatrix) -> None:
    if len(gallery) == 0:
        raise ValueError(f"{gallery.name} is empty")
    if queries.embedding_size != gallery.embedding_size:
        raise ValueError(
            f"queries and gallery must have the same embedding_size, got {queries.embedding_size} and "
            f"{gallery.embedding_size}"
        )


def select_device(*matrices: EmbeddingMatrix) -> torch.device:
    """Returns the device of the first input that is not on the CPU, or else the CPU."""
    return next((matrix.device for matrix in matrices if matrix.device.type != "cpu"), torch.device("cpu"))


class CosineBlock(NamedTuple):
    rows: slice  # of `row_indices`
    columns: slice  # of `column_indices`
    cosines: Tensor  # the caller may overwrite it, and the next block does


def iterate_cosine_blocks(
    row_matrix: EmbeddingMatrix,
    row_indices: Tensor,
    column_matrix: EmbeddingMatrix,
    column_indices: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    is_symmetric: bool = False,
) -> Iterator[CosineBlock]:
    """Yields the cosines between the selected rows of two matrices. If `is_symmetric`, it skips the lower blocks."""
    block_size = CPU_BLOCK_SIZE if device.type == "cpu" else GPU_BLOCK_SIZE
    panel_size = max(1, MAX_PANEL_BYTES // (block_size * row_matrix.embedding_size * dtype.itemsize)) * block_size
    row_count, column_count = len(row_indices), len(column_indices)
    buffer = torch.empty(min(block_size, row_count) * min(block_size, column_count), dtype=dtype, device=device)

    def split_range(start: int, stop: int) -> list[slice]:
        return [slice(index, min(index + block_size, stop)) for index in range(start, stop, block_size)]

    for panel_start in range(0, row_count, panel_size):
        row_slices = split_range(panel_start, min(panel_start + panel_size, row_count))
        panel = [row_matrix.read_normalized(row_indices[rows], device, dtype) for rows in row_slices]
        for columns in split_range(panel_start if is_symmetric else 0, column_count):
            y = column_matrix.read_normalized(column_indices[columns], device, dtype)
            for rows, x in zip(row_slices, panel, strict=True):
                if not is_symmetric or rows.start <= columns.start:
                    out = buffer[: len(x) * len(y)].view(len(x), len(y))
                    yield CosineBlock(rows, columns, torch.mm(x, y.T, out=out))  # with `out`, autocast does not apply
        panel.clear()
