"""Columns as the engine holds them, and the vectorised operations on them.

A column is never written to: it may be a user's own array, or lie in the object store.
"""

import math
from collections.abc import Callable
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import Picks, as_buffer, rows_of, stretches_of
from raydata_feed.columns.types import Array, Binary, CompoundType, Dense, FieldType, Sequence, Text

_TINY = 16
"""Rows of fewer bytes than this, on average, are gathered fastest by copying them thrice."""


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
    offsets = offsets_of(column.offsets[rows + 1] - starts)
    items = column.items
    if not isinstance(items, np.ndarray) or not items.size or not offsets[-1]:
        return Nested(column.kind, offsets, take(items, _items_of(starts, offsets)))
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


def take_from_each(columns: SequenceOf[Any], picks: Picks) -> Column:
    """One copy of the picked rows of columns of one type."""
    first = columns[0]
    if isinstance(first, Compound):
        each = {name: [column.parts[name] for column in columns] for name in first.parts}
        return Compound(first.kind, {name: take_from_each(of, picks) for name, of in each.items()})
    if not isinstance(first, Nested):
        return rows_of(columns, picks)
    if sum(column.items.nbytes for column in columns) < _TINY * sum(map(len, columns)):
        listed_rows = concat([take(columns[number], rows) for number, rows in picks.parts])
        return take(listed_rows, picks.placed(np.arange(len(picks.places))))
    ends = [_ends_of(columns[number].offsets, rows) for number, rows in picks.parts]
    starts, stops = np.concatenate(ends).T
    lengths, items = stops - starts, [column.items for column in columns]
    offsets = offsets_of(picks.placed(lengths))
    if isinstance(first.items, np.ndarray):
        joined = stretches_of(items, picks.owners, starts, stops, picks.places)
        return Nested(first.kind, offsets, joined)
    listed = offsets_of(lengths)
    bounds = listed[offsets_of([len(rows) for _, rows in picks.parts])]
    inner = np.split(_items_of(starts, listed), bounds[1:-1])
    parts = [(number, rows) for (number, _), rows in zip(picks.parts, inner, strict=True)]
    places = _items_of(offsets[picks.places], listed)
    return Nested(first.kind, offsets, take_from_each(items, Picks(places, parts)))


def _ends_of(offsets: Array, rows: Array) -> Array:
    """Each row's start and stop, read together so that they cost one miss of the cache."""
    index = rows.repeat(2)
    index[1::2] += 1
    return (offsets.take(index) if offsets.flags.aligned else offsets[index]).reshape(-1, 2)


def _items_of(starts: Array, offsets: Array) -> Array:
    """Where each item lies, of rows that begin at `starts` and are to have these offsets."""
    shifts: Array = np.repeat(starts - offsets[:-1], np.diff(offsets))
    return shifts + np.arange(len(shifts))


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
