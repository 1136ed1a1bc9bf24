"""Encoding each row as bytes of its own, to look rows up by content and store them one by one.

For each column in turn, a row holds the int64 lengths of its items at each level, outermost first,
and then its values. So the bytes and the schema together tell where the row ends.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns import types
from raydata_feed.columns.buffers import as_buffer, stretches_of
from raydata_feed.columns.column import Column, Columns, Nested, offsets_of
from raydata_feed.columns.flat import flat_types, flatten, unflatten
from raydata_feed.columns.types import Array, Dense, FieldType, Schema
from raydata_feed.formats.damage import Damage

_LENGTH, _BYTE = types.dense("int64"), types.dense("uint8")


def encode_rows(columns: Columns) -> list[bytes]:
    import pyarrow.compute as pc

    parts = [
        part for column in columns.values() for plain in flatten(column) for part in _parts(plain)
    ]
    if len(parts) > 1:
        parts = [pc.binary_join_element_wise(*parts, pa.scalar(b"", pa.large_binary()))]
    return as_list(parts[0])


def as_list(binary: Any) -> list[bytes]:
    return binary.to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]


def stretches(data: Array, starts: Array, stops: Array) -> Any:
    """Return a copy of the given ranges of `data`, which must lie inside it, as an Arrow array."""
    starts, stops = starts.astype(np.int64), stops.astype(np.int64)
    return _binary(stretches_of([data], 0, starts, stops), offsets_of(stops - starts))


def _parts(column: Any) -> Iterator[Any]:
    bounds = np.arange(len(column) + 1)
    while isinstance(column, Nested):
        yield _binary(np.diff(column.offsets), bounds)
        bounds, column = column.offsets[bounds], column.items
    yield _binary(column, bounds)


def _binary(items: Array, bounds: Array) -> Any:
    offsets = bounds * (items.itemsize * math.prod(items.shape[1:]))
    buffers = [None, as_buffer(offsets), as_buffer(items)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def decode_rows(rows: Sequence[bytes], schema: Schema) -> Columns:
    reader, bounds = _Reader(rows), np.arange(len(rows) + 1)
    return {
        name: unflatten(kind, (reader.column(plain, bounds) for plain in flat_types(kind)))
        for name, kind in schema.items()
    }


class _Reader:
    def __init__(self, rows: Sequence[bytes]) -> None:
        self._data = np.frombuffer(b"".join(rows), np.uint8)
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        self._at, self._ends = offsets[:-1], offsets[1:]

    def column(self, kind: FieldType, bounds: Array) -> Column:
        """Read the next column. `bounds` says which of its entries belong to each stored row."""
        if isinstance(kind, Dense):
            return self._next(kind, bounds)
        offsets = offsets_of(self._next(_LENGTH, bounds))
        if isinstance(kind, types.Sequence):
            return Nested("sequence", offsets, self.column(kind.item, offsets[bounds]))
        items = self._next(_BYTE, offsets[bounds])
        return replace(kind.empty(), offsets=offsets, items=items)  # type: ignore[type-var]

    def _next(self, kind: Dense, bounds: Array) -> Array:
        starts = self._at
        self._at = starts + np.diff(bounds) * (kind.dtype.itemsize * math.prod(kind.shape))
        if ((self._at < starts) | (self._at > self._ends)).any():
            raise Damage("a stored row is not of the types that are stored beside it")
        data: Any = self._data
        if (self._at - starts).sum() < len(data):
            data = stretches_of([data], 0, starts, self._at)
        return data.view(kind.dtype).reshape(int(bounds[-1]), *kind.shape)  # type: ignore[no-any-return]
