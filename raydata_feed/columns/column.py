"""The four layouts in which columns are held, and the vectorised operations on them.

A column is a NumPy array, a `Nested`, a `Compound` or a `Nullable`. The operations here depend only
on that layout, so they serve every field type. A column is never written to, because it may be a
user's own array or lie in Ray's object store.
"""

import math
from collections.abc import Callable, Iterator
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.buffers import Picks, as_buffer, rows_of, stretches_of, take_rows
from raydata_feed.primitives.batch_memory import adopted

_TINY = 16
"""Rows that average fewer bytes than this are gathered fastest by three plain copies."""


@dataclass(frozen=True, eq=False)
class Nested:
    """Rows of varying length, of which row i is `items[offsets[i]:offsets[i + 1]]`.

    `offsets` runs from 0 to `len(items)`. The items of any other kind than a sequence are uint8.
    """

    kind: Literal["sequence", "text", "binary", "json"]
    offsets: Array
    items: "Column"

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.items.nbytes

    @cached_property
    def byte_offsets(self) -> Array:
        """The offsets counted in bytes. They exist only if the items are an array."""
        width = self.items.nbytes // max(len(self.items), 1)
        return self.offsets if width == 1 else self.offsets * width


@dataclass(frozen=True, eq=False)
class Compound:
    """Rows that are held in several plain columns, which `kind.parts` names."""

    kind: Any
    """This is the `CompoundType`, which is defined on top of this module."""
    parts: "Columns"

    def __len__(self) -> int:
        return len(next(iter(self.parts.values())))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def each(self, change: Callable[["Column"], "Column"]) -> "Compound":
        """Return the column with `change` applied to each part."""
        return Compound(self.kind, {name: change(part) for name, part in self.parts.items()})


@dataclass(frozen=True, eq=False)
class Nullable:
    """Rows of which at least one is null. The others are the rows of `present`, in order.

    It is no type of its own: a field's column has this layout only in the blocks that hold a null.
    It may be the items of a sequence, but not a part of a `Compound`. `with_nulls` makes one.
    """

    offsets: Array
    """This has the number of present rows before each row, and then their total."""
    present: "Column"

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        """Only the nulls' offsets count, so that a sum does not depend on where blocks end."""
        return self.offsets.itemsize * (len(self) - len(self.present)) + self.present.nbytes

    @property
    def valid(self) -> Array:
        """A bool for each row, which is False for a null."""
        is_valid: Array = self.offsets[1:] > self.offsets[:-1]
        return is_valid


Column = Array | Nested | Compound | Nullable
Columns = dict[str, Column]


def offsets_of(lengths: Any) -> Array:
    """Return the running totals of the lengths, starting with 0."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def with_nulls(valid: Array, present: Column) -> Column:
    """Return a column with the rows of `present` where `valid` is True, and nulls elsewhere."""
    if len(present) == len(valid):
        return present
    if isinstance(present, Nullable):
        return Nullable(present.offsets[offsets_of(valid)], present.present)
    return Nullable(offsets_of(valid), present)


def cut(column: Column, start: int, stop: int) -> Column:
    """Return rows `start` to `stop` as a view."""
    if isinstance(column, Nullable):
        offsets = column.offsets[start : stop + 1]
        present = cut(column.present, int(offsets[0]), int(offsets[-1]))
        return with_nulls(offsets[1:] > offsets[:-1], present)
    if isinstance(column, Compound):
        return column.each(lambda part: cut(part, start, stop))
    if not isinstance(column, Nested):
        return column[start:stop]
    offsets = column.offsets[start : stop + 1]
    first = int(offsets[0])
    return Nested(column.kind, offsets - first, cut(column.items, first, int(offsets[-1])))


def take(column: Column, rows: Array) -> Column:
    """Return a copy of the given rows."""
    if isinstance(column, Nullable):
        valid = column.offsets[rows + 1] > (starts := column.offsets[rows])
        return with_nulls(valid, take(column.present, starts[valid]))
    if isinstance(column, Compound):
        return column.each(lambda part: take(part, rows))
    if not isinstance(column, Nested):
        return take_rows(column, rows)
    starts = column.offsets[rows]
    offsets = offsets_of(column.offsets[rows + 1] - starts)
    items = column.items
    if not isinstance(items, np.ndarray) or not items.size or not offsets[-1]:
        return Nested(column.kind, offsets, take(items, _items_of(starts, offsets)))
    # Arrow copies each binary value whole, which is four times as fast as its take on lists.
    buffers = [None, as_buffer(column.byte_offsets), as_buffer(items)]
    strings = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
    index = pa.Array.from_buffers(pa.int64(), len(rows), [None, as_buffer(rows.astype(np.int64))])
    taken = adopted(np.frombuffer(strings.take(index).buffers()[2], items.dtype))
    return Nested(column.kind, offsets, taken.reshape(-1, *items.shape[1:]))


def is_stretch(rows: Array) -> bool:
    """Return whether the rows are consecutive, so that `cut` can be used in place of `take`."""
    if not len(rows) or rows[-1] - rows[0] != len(rows) - 1:
        return False
    return bool((np.diff(rows) == 1).all())


def concat(columns: SequenceOf[Any]) -> Column:
    """Return columns of one type joined into one."""
    first = columns[0]
    if len(columns) == 1:
        return first  # type: ignore[no-any-return]
    if Nullable in map(type, columns):
        valid = [c.valid if type(c) is Nullable else np.ones(len(c), bool) for c in columns]
        present = concat([c.present if type(c) is Nullable else c for c in columns])
        return with_nulls(np.concatenate(valid), present)
    if isinstance(first, Compound):
        parts = {name: concat([column.parts[name] for column in columns]) for name in first.parts}
        return Compound(first.kind, parts)
    if not isinstance(first, Nested):
        return np.concatenate(columns)
    offsets = offsets_of(np.concatenate([np.diff(column.offsets) for column in columns]))
    return Nested(first.kind, offsets, concat([column.items for column in columns]))


def take_from_each(columns: SequenceOf[Any], picks: Picks) -> Column:
    """Return the selected rows of several columns of one type, copied only once."""
    first = columns[0]
    if Nullable in map(type, columns):
        return _take_by_copies(columns, picks)
    if isinstance(first, Compound):
        each = {name: [column.parts[name] for column in columns] for name in first.parts}
        return Compound(first.kind, {name: take_from_each(of, picks) for name, of in each.items()})
    if not isinstance(first, Nested):
        return rows_of(columns, picks)
    if sum(column.items.nbytes for column in columns) < _TINY * sum(map(len, columns)):
        return _take_by_copies(columns, picks)
    ends = [_ends_of(columns[number].offsets, rows) for number, rows in picks.parts]
    starts, stops = np.concatenate(ends).T
    lengths, items = stops - starts, [column.items for column in columns]
    offsets = offsets_of(picks.in_target_order(lengths))
    if isinstance(first.items, np.ndarray) and Nullable not in map(type, items):
        joined = stretches_of(items, picks.owners, starts, stops, picks.targets)
        return Nested(first.kind, offsets, joined)
    listed = offsets_of(lengths)
    bounds = listed[offsets_of([len(rows) for _, rows in picks.parts])]
    inner = np.split(_items_of(starts, listed), bounds[1:-1])
    parts = [(number, rows) for (number, _), rows in zip(picks.parts, inner, strict=True)]
    targets = _items_of(offsets[picks.targets], listed)
    return Nested(first.kind, offsets, take_from_each(items, Picks(targets, parts)))


def _take_by_copies(columns: SequenceOf[Any], picks: Picks) -> Column:
    listed_rows = concat([take(columns[number], rows) for number, rows in picks.parts])
    return take(listed_rows, picks.in_target_order(np.arange(len(picks.targets))))


def _ends_of(offsets: Array, rows: Array) -> Array:
    """Return each row's start and stop, read together so that they cost one cache miss."""
    index = rows.repeat(2)
    index[1::2] += 1
    return (offsets.take(index) if offsets.flags.aligned else offsets[index]).reshape(-1, 2)


def _items_of(starts: Array, offsets: Array) -> Array:
    """Return the index of each item of the rows that begin at `starts` and get these offsets."""
    shifts: Array = np.repeat(starts - offsets[:-1], np.diff(offsets))
    return shifts + np.arange(len(shifts))


def byte_bounds(column: Column, rows: Array) -> Array:
    """Return the bytes before each of these rows. Unlike `nbytes`, this adds up over slices."""
    if isinstance(column, Nullable):
        return byte_bounds(column.present, column.offsets[rows])
    if isinstance(column, Compound):
        return sum((byte_bounds(part, rows) for part in column.parts.values()), 0 * rows)
    if isinstance(column, Nested):
        inner: Array = byte_bounds(column.items, column.offsets[rows]) + 8 * rows
        return inner
    width: int = column.itemsize * math.prod(column.shape[1:])
    return rows * width


def arrays_in(column: Column) -> Iterator[Array]:
    """Yield every array that holds the column, offsets included."""
    if isinstance(column, Compound):
        for part in column.parts.values():
            yield from arrays_in(part)
    elif isinstance(column, Nested):
        yield column.offsets
        yield from arrays_in(column.items)
    elif isinstance(column, Nullable):
        yield column.offsets
        yield from arrays_in(column.present)
    else:
        yield column


def checksums(column: Column) -> list[int]:
    """Return the CRC32 of each array of the column."""
    from zlib_ng import zlib_ng

    return [zlib_ng.crc32(as_buffer(array)) for array in arrays_in(column)]
