"""Columns as the engine holds them, and the vectorised operations on them.

A column is never written to: it may be a user's own array, or lie in the object store.
"""

import math
from collections.abc import Callable, Iterable
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from raydata_feed.columns.types import Array, Binary, CompoundType, Dense, FieldType, Sequence, Text


@dataclass(frozen=True, eq=False)
class Nested:
    """Rows of varying length. `offsets` runs from 0 to `len(items)`. Strings' items are uint8."""

    kind: Literal["sequence", "text", "binary"]
    offsets: Array
    items: "Column"

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.items.nbytes

    @cached_property
    def byte_offsets(self) -> Array:
        """The offsets in bytes, where the items are dense."""
        width = self.items.nbytes // max(len(self.items), 1)
        return self.offsets if width == 1 else self.offsets * width


@dataclass(frozen=True, eq=False)
class Compound:
    """Sparse rows or graphs, as the plain columns that `kind.parts` names."""

    kind: CompoundType
    parts: "Columns"

    def __len__(self) -> int:
        return len(next(iter(self.parts.values())))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def each(self, change: Callable[["Column"], "Column"]) -> "Compound":
        return Compound(self.kind, {name: change(part) for name, part in self.parts.items()})


Column = Array | Nested | Compound
Columns = dict[str, Column]


def offsets_of(lengths: Any) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def type_of(column: Column) -> FieldType:
    if isinstance(column, Compound):
        return column.kind
    if not isinstance(column, Nested):
        return Dense(column.dtype, column.shape[1:])
    if column.kind == "sequence":
        return Sequence(type_of(column.items))
    return Text() if column.kind == "text" else Binary()


def cut(column: Column, start: int, stop: int) -> Column:
    """Rows `start` to `stop`, as a view."""
    if isinstance(column, Compound):
        return column.each(lambda part: cut(part, start, stop))
    if not isinstance(column, Nested):
        return column[start:stop]
    offsets = column.offsets[start : stop + 1]
    first = int(offsets[0])
    return Nested(column.kind, offsets - first, cut(column.items, first, int(offsets[-1])))


def take(column: Column, rows: Array) -> Column:
    """A copy of the given rows."""
    if isinstance(column, Compound):
        return column.each(lambda part: take(part, rows))
    if not isinstance(column, Nested):
        return column.take(rows, axis=0)
    starts = column.offsets[rows]
    lengths = column.offsets[rows + 1] - starts
    offsets = offsets_of(lengths)
    items = column.items
    if not isinstance(items, np.ndarray) or not items.size or not offsets[-1]:
        inner = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Nested(column.kind, offsets, take(items, inner))
    # As binary values Arrow copies each row whole, four times as fast as its take on lists.
    buffers = [None, as_buffer(column.byte_offsets), as_buffer(items)]
    strings = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
    index = pa.Array.from_buffers(pa.int64(), len(rows), [None, as_buffer(rows.astype(np.int64))])
    taken = np.frombuffer(strings.take(index).buffers()[2], items.dtype)
    return Nested(column.kind, offsets, taken.reshape(-1, *items.shape[1:]))


def is_stretch(rows: Array) -> bool:
    """Whether the rows follow one another, so that `cut` can stand in for `take`."""
    if not len(rows) or rows[-1] - rows[0] != len(rows) - 1:
        return False
    return bool((np.diff(rows) == 1).all())


def concat(columns: SequenceOf[Any]) -> Column:
    """Columns of one type, joined."""
    first = columns[0]
    if len(columns) == 1:
        return first  # type: ignore[no-any-return]
    if isinstance(first, Compound):
        parts = {name: concat([column.parts[name] for column in columns]) for name in first.parts}
        return Compound(first.kind, parts)
    if not isinstance(first, Nested):
        return np.concatenate(columns)
    offsets = offsets_of(np.concatenate([np.diff(column.offsets) for column in columns]))
    return Nested(first.kind, offsets, concat([column.items for column in columns]))


def interleave(parts: Iterable[Column], places: Array) -> Column:
    """Columns of one type, joined, with row i of the join put at `places[i]`."""
    parts = iter(parts)
    first = next(parts)
    if not isinstance(first, np.ndarray) or not first.size:
        back = np.empty_like(places)
        back[places] = np.arange(len(places))
        return take(concat([first, *parts]), back)
    joined = np.empty((len(places), *first.shape[1:]), first.dtype)
    # As single values rows are copied whole, and each part while it is still in the CPU's cache.
    row = np.dtype((np.void, first.nbytes // len(first)))
    rows, start = joined.reshape(-1).view(row), 0
    part: Any
    for part in chain([first], parts):
        rows[places[start : start + len(part)]] = part.reshape(-1).view(row)
        start += len(part)
    return joined


def take_from_each(columns: SequenceOf[Any], rows: SequenceOf[Array], places: Array) -> Column:
    """Some rows of each column, with row i of their join put at `places[i]`."""
    first = columns[0]
    if isinstance(first, Compound):
        each = {name: [column.parts[name] for column in columns] for name in first.parts}
        return Compound(first.kind, {n: take_from_each(of, rows, places) for n, of in each.items()})
    if not isinstance(first, Nested) or not isinstance(first.items, np.ndarray):
        return interleave(map(take, columns, rows), places)
    bounds = np.empty((2, len(places)), np.int64)
    bounds[:, places] = np.hstack(
        [c.offsets[[r, r + 1]] for c, r in zip(columns, rows, strict=True)]
    )
    owners = np.empty_like(places)
    owners[places] = np.arange(len(rows)).repeat(list(map(len, rows)))
    items = stretches_of([column.items for column in columns], owners, *bounds)
    return Nested(first.kind, offsets_of(bounds[1] - bounds[0]), items)


def stretches_of(arrays: SequenceOf[Array], owners: Any, starts: Array, stops: Array) -> Array:
    """One copy of `arrays[owners[i]][starts[i]:stops[i]]` for each i, joined.

    Arrow copies from one buffer only, so it gets one that reaches from the first array to the last.
    It reads only the values that it takes: the offsets between them may even run backwards.
    """
    arrays = list(map(np.ascontiguousarray, arrays))
    dtype, shape, count = arrays[0].dtype, arrays[0].shape[1:], int((stops - starts).sum())
    if not count or not (width := dtype.itemsize * math.prod(shape)):
        return np.zeros((count, *shape), dtype)
    addresses = np.array([array.ctypes.data for array in arrays], np.int64)
    base = int(addresses.min())
    size = max(int(at) + array.nbytes for at, array in zip(addresses, arrays, strict=True)) - base
    edges, shifts = np.zeros(2 * len(starts) + 2, np.int64), (addresses - base)[owners]
    edges[1:-1:2], edges[2::2], edges[-1] = shifts + starts * width, shifts + stops * width, size
    buffers = [None, as_buffer(edges), pa.foreign_buffer(base, size, arrays)]
    values = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    taken = values.take(np.arange(1, len(edges) - 1, 2)).buffers()[2]
    return np.frombuffer(taken, dtype).reshape(count, *shape)


def byte_bounds(column: Column, rows: Array) -> Array:
    """The bytes of all rows before each of these. Unlike `nbytes`, it adds up over any cuts."""
    if isinstance(column, Compound):
        return sum((byte_bounds(part, rows) for part in column.parts.values()), 0 * rows)
    if isinstance(column, Nested):
        inner: Array = byte_bounds(column.items, column.offsets[rows]) + 8 * rows
        return inner
    width: int = column.itemsize * math.prod(column.shape[1:])
    return rows * width


def checksums(column: Column) -> list[int]:
    from zlib_ng import zlib_ng

    if isinstance(column, Compound):
        return [checksum for part in column.parts.values() for checksum in checksums(part)]
    if isinstance(column, Nested):
        return checksums(column.offsets) + checksums(column.items)
    return [zlib_ng.crc32(as_buffer(column))]


def as_buffer(array: Array) -> Any:
    return pa.py_buffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
