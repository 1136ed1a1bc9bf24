"""The chunks of an Arrow IPC file: several small batches, one batch, or a piece of a large one."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed.errors import DataError, FeedError
from raydata_feed.formats.ipc import Index, schema_in
from raydata_feed.sources.arrow_layout import Layout, has_layout
from raydata_feed.sources.arrow_memory import FileRanges, OutOfBounds
from raydata_feed.storage.file import File

_LEAST_BYTES, _LEAST_COMPRESSED_BYTES = 2**20, 2**16
_PIECE_BYTES = 4 * 2**20
"""A batch of over twice this size is read in pieces, unless it is compressed."""


class ArrowChunk(NamedTuple):
    start: int
    stop: int
    """Its batches lie between these offsets."""
    rows: int
    stored_bytes: int
    is_compressed: bool
    dictionaries: tuple[tuple[int, int], ...]
    """This has the size and offset of each message that its dictionaries need."""
    piece: tuple[int, int] | None = None
    """For a piece, this has the size of its batch's metadata, and its first row in the batch."""


def chunks_of(index: Index) -> Iterator[ArrowChunk]:
    """Yield the chunks of a file. They decide which rows a saved position means."""
    is_divisible = all(has_layout(column.type) for column in schema_in(index.schema))
    small: ArrowChunk | None = None
    for batch, messages in zip(index.batches, index.dictionaries, strict=True):
        dictionaries = tuple((each.stop - each.offset, each.offset) for each in messages)
        nbytes, is_compressed = batch.body_bytes, batch.is_compressed
        chunk = ArrowChunk(
            batch.offset, batch.stop, batch.rows, nbytes, is_compressed, dictionaries
        )
        least = _LEAST_COMPRESSED_BYTES if is_compressed else _LEAST_BYTES
        if small and (small.stop, small[4:]) == (chunk.start, chunk[4:]) and nbytes < least:
            rows, stored = small.rows + chunk.rows, small.stored_bytes + nbytes
            chunk = small._replace(stop=chunk.stop, rows=rows, stored_bytes=stored)
        elif small:
            yield small
        small = chunk if chunk.stop - chunk.start < least else None
        if is_divisible and not is_compressed and nbytes > 2 * _PIECE_BYTES:
            most = max(batch.rows * _PIECE_BYTES // nbytes, 1)
            for first in range(0, batch.rows, most):
                rows, piece = min(most, batch.rows - first), (batch.head_bytes, first)
                yield chunk._replace(
                    rows=rows, stored_bytes=nbytes * rows // batch.rows, piece=piece
                )
        elif not small:
            yield chunk
    if small:
        yield small


def read_chunk(
    file: File, schema: bytes, chunk: ArrowChunk, columns: Collection[str] | None
) -> Any:
    """Return a chunk as a table that has been validated, with at least those of the `columns`."""
    names = schema_in(schema).names
    numbers = [at for at, name in enumerate(names) if columns is None or name in columns]
    options = pa.ipc.IpcReadOptions(included_fields=numbers or [0], use_threads=False)
    with file.open() as handle:
        before = b"".join([schema, *(handle.read_at(*each) for each in chunk.dictionaries)])
        try:
            if chunk.piece:
                table = _piece(handle, before, chunk, options)
            else:
                data = before + handle.read_at(chunk.stop - chunk.start, chunk.start)
                table = pa.ipc.open_stream(data, options=options).read_all()
            table.validate(full=True)
            if table.num_rows != chunk.rows:
                raise OutOfBounds
        except (OSError, pa.ArrowException, OutOfBounds) as error:
            if getattr(error, "errno", None) or isinstance(error, FeedError):
                raise
            raise DataError(
                f"{file.path} is damaged between the offsets {chunk.start} and {chunk.stop}: "
                + (str(error) or "an offset points outside its buffer")
            ) from error
    return table


def _piece(handle: Any, before: bytes, chunk: ArrowChunk, options: Any) -> Any:
    """Fetch only the bytes of some rows of a batch.

    pyarrow decodes the batch with a body of zeros, which takes no memory since it is not touched.
    That shows where its buffers lie.
    """
    assert chunk.piece is not None
    head_bytes, first = chunk.piece
    head = before + handle.read_at(head_bytes, chunk.start)
    image = np.zeros(len(before) + chunk.stop - chunk.start, np.uint8)
    image[: len(head)] = np.frombuffer(head, np.uint8)
    whole = pa.py_buffer(image)
    batch = pa.ipc.open_stream(whole, options=options).read_next_batch()
    batch.validate()
    shift = chunk.start - len(before) - whole.address
    body = FileRanges(handle, chunk.start + head_bytes, chunk.stop)
    arrays = [
        Layout([column], column.type, lambda buffer: buffer.address + shift).take(
            np.arange(first, first + chunk.rows), body
        )
        for column in batch.columns
    ]
    fields = [own.with_type(array.type) for own, array in zip(batch.schema, arrays, strict=True)]
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))
