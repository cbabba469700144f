"""Writes and reads tensors whose rows are sharded over the ranks.

Each rank writes the raw bytes of its shards, one tensor after another, to rows-<rank>.bin. rows.json records where each
shard is stored. A reader loads only the rows that it needs, whatever the number of ranks that wrote them.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fastloss.checkpoint import format1
from fastloss.checkpoint.ranks import CheckpointError, RankGroup
from fastloss.checkpoint.reading import SaveReader
from fastloss.checkpoint.writing import SaveWriter

INDEX_FILE = "rows.json"
CHUNK_BYTES = 1 << 24  # the most bytes of a tensor that a save or a load copies at once


class TensorShard(NamedTuple):
    """This rank's rows of a tensor with `total_rows` rows. Row indices refer to the full tensor."""

    tensor: torch.Tensor
    row_start: int
    total_rows: int
    saved_dtype: torch.dtype | None = None  # in the files, if it may differ from the tensor's

    @property
    def full_shape(self) -> torch.Size:
        return torch.Size([self.total_rows, *self.tensor.shape[1:]])

    @property
    def row_bytes(self) -> int:
        """In the files."""
        return math.prod(self.tensor.shape[1:]) * (self.saved_dtype or self.tensor.dtype).itemsize

    @property
    def rows_per_chunk(self) -> int:
        return max(1, CHUNK_BYTES // max(1, self.row_bytes))

    def intersect_rows(self, row_start: int, row_count: int) -> range:
        return range(max(row_start, self.row_start), min(row_start + row_count, self.row_start + len(self.tensor)))

    def select_rows(self, rows: range) -> torch.Tensor:
        return self.tensor[rows.start - self.row_start : rows.stop - self.row_start]


class ShardLocation(NamedTuple):
    """An entry of rows.json. The field names are its keys."""

    file: str
    offset: int  # in bytes
    first: int  # the index of the first row
    rows: int  # the number of rows


def _view_as_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def write_shards(shards: dict[str, TensorShard], writer: SaveWriter, ranks: RankGroup, error_prefix: str) -> None:
    """If several ranks hold the same rows, the lowest rank writes them."""
    index: dict[str, list[ShardLocation]] = defaultdict(list)
    layout = {key: (shard.row_start, len(shard.tensor), shard.row_bytes) for key, shard in shards.items()}
    for rank, rank_layout in enumerate(ranks.all_gather(layout)):
        offset = 0
        for key, (row_start, row_count, row_bytes) in rank_layout.items():
            if row_count and not any(location.first == row_start for location in index[key]):
                index[key].append(ShardLocation(f"rows-{rank}.bin", offset, row_start, row_count))
                offset += row_count * row_bytes
    file_name = f"rows-{ranks.rank}.bin"
    assigned_shards = [
        shard for key, shard in shards.items() if any(location.file == file_name for location in index[key])
    ]

    def iterate_blocks() -> Iterator[memoryview]:
        for shard in assigned_shards:
            for chunk in shard.tensor.split(shard.rows_per_chunk):
                yield _view_as_bytes(chunk.cpu().contiguous())

    def write_files() -> None:
        if assigned_shards:
            writer.write_file(file_name, iterate_blocks())
        if ranks.rank == 0:
            entries = {key: [location._asdict() for location in locations] for key, locations in index.items()}
            writer.write_file(INDEX_FILE, [json.dumps(entries).encode()])

    ranks.run_on_all(write_files, error_prefix)


def _locate_rows(key: str, shard: TensorShard, reader: SaveReader) -> Iterator[tuple[range, str, int]]:
    """Yields each stored range of the rows of `shard`, with its file and its offset in bytes."""
    for location in (ShardLocation(**fields) for fields in json.load(reader.open_file(INDEX_FILE))[key]):
        if rows := shard.intersect_rows(location.first, location.rows):
            yield rows, location.file, location.offset + (rows.start - location.first) * shard.row_bytes


def check_shards(shards: dict[str, TensorShard], reader: SaveReader) -> None:
    """Raises unless the files of a save in format 2 hold all rows of `shards`. It reads none of them."""
    for key, shard in shards.items():
        row_count = 0
        for rows, file_name, offset in _locate_rows(key, shard, reader) if shard.tensor.numel() else ():
            reader.open_file(file_name)
            if offset + len(rows) * shard.row_bytes <= reader.manifest.files[file_name]["bytes"]:
                row_count += len(rows)
        if shard.tensor.numel() and row_count != len(shard.tensor):
            raise CheckpointError(f"some rows of {key!r} are missing")


def _read_chunks(key: str, shard: TensorShard, reader: SaveReader) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields (the first row, a CPU tensor) for chunks that cover the stored rows of `shard`."""
    if reader.manifest.version == 1:
        yield from format1.read_chunks(reader, key, shard.row_start, shard.row_start + len(shard.tensor))
        return
    buffer_shape = min(shard.rows_per_chunk, len(shard.tensor)), *shard.tensor.shape[1:]
    buffer = torch.empty(buffer_shape, dtype=shard.saved_dtype or shard.tensor.dtype, device="cpu")
    for rows, file_name, offset in _locate_rows(key, shard, reader):
        stream = reader.open_file(file_name, offset)
        for start in rows[:: len(buffer)]:
            chunk = buffer[: rows.stop - start]
            if stream.readinto(_view_as_bytes(chunk)) == chunk.nbytes:
                yield start, chunk


def read_shards(shards: dict[str, TensorShard], reader: SaveReader) -> None:
    """Fills the tensors of `shards`, on any device, one chunk at a time."""
    for key, shard in shards.items():
        row_count = 0
        for start, chunk in _read_chunks(key, shard, reader) if shard.tensor.numel() else ():
            rows = shard.intersect_rows(start, len(chunk))
            shard.select_rows(rows).copy_(chunk[rows.start - start : rows.stop - start])
            row_count += len(rows)
        if shard.tensor.numel() and row_count != len(shard.tensor):
            raise CheckpointError(f"some rows of {key!r} are missing")
