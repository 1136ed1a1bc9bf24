"""The cutting of rows into a file's chunks, at boundaries that depend on the rows alone."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, join, width_factor
from raydata_feed.columns.column import Columns
from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError
from raydata_feed.formats import fluid
from raydata_feed.formats.columns import encode_columns
from raydata_feed.formats.damage import located
from raydata_feed.formats.files import Extent, paddle_records
from raydata_feed.storage.file import File

CHUNK_BYTES = 2**20
"""A chunk is small enough for a shuffle's window to hold hundreds, and to fit the CPU's cache."""
LARGEST_ROW = 2**30


def cut_chunks(
    blocks: Iterable[Block], name_row: Callable[[int], str], nbytes: int
) -> Iterator[Block]:
    """Yield the blocks' rows as chunks, each of which ends with the row that reaches `nbytes`.

    The chunks of a table with hundreds of columns are larger.
    """
    held: list[Block] = []
    room = None
    for block in blocks:
        if room is None:
            room = nbytes = max(nbytes, min(nbytes, CHUNK_BYTES) * width_factor(len(block.columns)))
        bounds, start = block.byte_bounds(), 0
        if bounds[-1] > LARGEST_ROW and (sizes := np.diff(bounds)).max() > LARGEST_ROW + 2**16:
            row = name_row(int(block.ids[sizes.argmax()]))
            raise DataError(f"{row} has {sizes.max():,} bytes; the limit is {LARGEST_ROW:,}")
        while (stop := int(np.searchsorted(bounds, bounds[start] + room))) <= len(block):
            yield join([*held, block.cut(start, stop)])
            held, room, start = [], nbytes, stop
        if start < len(block):
            held.append(block.cut(start, len(block)))
            room -= int(bounds[-1] - bounds[start])
    if held:
        yield join(held)


def write_chunk(stream: Any, columns: Columns, compressor: str) -> tuple[int, int, int, int]:
    """Write the columns as a chunk with one record.

    Return its entry in the index: its stored size, its checksum, its rows and its decoded size.
    """
    record = encode_columns(columns)
    header, body = fluid.encode_chunk([record], compressor)
    stream.write(header)
    stream.write(body)
    size = len(header) + len(body)
    rows = len(next(iter(columns.values())))
    return size, fluid.parse_header(header, size).crc, rows, sum(map(len, record))


def read_back(file: File, chunks: Array, offset: int) -> Iterator[memoryview]:
    """Yield the records of some adjacent chunks, given their index entries, from a single read."""
    sizes_and_crcs = [(size, crc) for size, crc, _, _ in chunks.tolist() if size]
    with file.open() as handle:
        data = memoryview(handle.read_at(sum(size for size, _ in sizes_and_crcs), offset))
    for size, crc in sizes_and_crcs:
        with located(file.path, offset):
            yield from paddle_records(data[:size], Extent(offset, size, crc))
        data, offset = data[size:], offset + size
