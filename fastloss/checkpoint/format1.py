"""Reads the sharded tensors of format 1, which torch.distributed.checkpoint wrote.

Its .metadata file is a pickle that locates each chunk of rows, and each chunk is in the format of `torch.save`. The
pickle is parsed as data: no class or function that it names is imported or called.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from fastloss.checkpoint.ranks import CheckpointError
from fastloss.checkpoint.reading import SaveReader


class _ObjectStub:
    """Replaces any pickled object, and keeps its constructor arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] not in ("torch", "pathlib"):
            raise CheckpointError(f"its .metadata refers to {module}.{name}; expected only torch and pathlib")
        return type("Stub", (_ObjectStub,), {})  # a new class, so that the file cannot modify `_ObjectStub`


def _get_first_dimension(size: _ObjectStub) -> int:
    """`size[0]` of a pickled `torch.Size`."""
    return size.arguments[0][0]


def read_chunks(reader: SaveReader, key: str, start: int, stop: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields (first row, values) for each chunk of the tensor `key` that overlaps the rows [start, stop)."""
    metadata = _StubUnpickler(reader.open_file(".metadata")).load().fields
    chunks = (chunk.fields for chunk in metadata["state_dict_metadata"][key].fields["chunks"])
    row_counts = {_get_first_dimension(chunk["offsets"]): _get_first_dimension(chunk["sizes"]) for chunk in chunks}
    for index, location in metadata["storage_data"].items():
        row_start = _get_first_dimension(index.fields["offset"])
        if index.fields["fqn"] == key and row_start < stop and start < row_start + row_counts[row_start]:
            stream = reader.open_file(location.fields["relative_path"], location.fields["offset"])
            data = stream.read(location.fields["length"])
            yield row_start, torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
