"""Gathering rows from an Arrow column of very many chunks, with no loop over rows or chunks.

Arrow's own `take` joins the chunks first, which copies the whole column. A `Layout` holds only the
address of each buffer of each chunk, so it is small, and a reader needs to parse nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import as_buffer
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array
from raydata_feed.sources.arrow_memory import Bytes, OutOfBounds

AddressOf = Callable[[Any], int]

_is = pa.types
_TEXT = pa.string(), pa.large_string(), pa.string_view()
_BINARY = pa.binary(), pa.large_binary(), pa.binary_view()
_VIEW = np.dtype([("size", "i4"), ("prefix", "i4"), ("buffer", "i4"), ("offset", "i4")])
_INLINE_BYTES = 12
_ABSENT = -(2**62)


class _Ranges(NamedTuple):
    """Runs of consecutive values. Each has its chunk, its first value there, and its length."""

    chunks: Array
    starts: Array
    counts: Array | None = None
    """It is None if each run is one value."""

    @property
    def total(self) -> int:
        return len(self.starts) if self.counts is None else int(self.counts.sum())

    def one_by_one(self) -> "_Ranges":
        if self.counts is None:
            return self
        shifts = np.repeat(self.starts - offsets_of(self.counts)[:-1], self.counts)
        return _Ranges(self.chunks.repeat(self.counts), shifts + np.arange(len(shifts)))


class Layout:
    """Where the values of a chunked column lie. Lists and strings come back with 64-bit offsets."""

    def __init__(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        """The type must be one that `has_layout`. With dictionaries there must be one chunk."""
        self._bounds = offsets_of([len(chunk) for chunk in chunks])
        self._root = _node(chunks, kind, address_of)

    def take(self, rows: Array, memory: Bytes) -> Any:
        """Return these rows as one Arrow array, or raise `OutOfBounds` if the data is damaged."""
        return self._root.gather(self._located(rows), memory)

    @property
    def has_lengths(self) -> bool:
        """Whether it holds strings, or lists of numbers, with no null at either level."""
        return self._root.has_lengths

    def lengths(self, rows: Array, memory: Bytes) -> Array:
        """Return the bytes or items that each row has, if it `has_lengths`. It reads no value."""
        assert isinstance(self._root, _WithOffsets)
        return np.diff(self._root.items(self._located(rows), memory)[1])

    def pieces(self, rows: Array, memory: Bytes, starts: Array, lengths: Array) -> Any:
        """Return each row's items from `starts` on, up to `lengths`, if it holds such lists."""
        assert isinstance(self._root, _Lists)
        runs, offsets = self._root.items(self._located(rows), memory)
        counts = np.clip(np.diff(offsets) - starts, 0, lengths)
        items = self._root._item.gather(_Ranges(runs.chunks, runs.starts + starts, counts), memory)
        return _array(pa.large_list(items.type), len(rows), None, offsets_of(counts), inner=[items])

    def _located(self, rows: Array) -> _Ranges:
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._bounds[-1]:
            raise OutOfBounds
        chunks = self._bounds[1:].searchsorted(rows, "right")
        return _Ranges(chunks, rows - self._bounds[chunks])


def has_layout(kind: Any) -> bool:
    """Tell whether a `Layout` can be made for the type. Unions and a few rare others have none."""
    if isinstance(kind, pa.BaseExtensionType):
        return has_layout(kind.storage_type)
    members = (kind.field(number).type for number in range(kind.num_fields))
    return _class_of(kind) is not None and all(map(has_layout, members))


class _Node:
    """One level of a type, with what each chunk has at that level."""

    has_lengths = False

    def __init__(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        self.lengths = np.array([len(chunk) for chunk in chunks], np.int64)
        self._shifts = np.array([chunk.offset for chunk in chunks], np.int64)
        self._validity = None
        if not _is.is_null(kind) and any(chunk.null_count for chunk in chunks):
            bitmaps = [chunk.buffers()[0] if chunk.null_count else None for chunk in chunks]
            self._validity = _addresses(bitmaps, address_of)
        self._describe(chunks, kind, address_of)

    def gather(self, wanted: _Ranges, memory: Bytes) -> Any:
        if self._validity is None:
            return self._values(wanted, None, memory)
        wanted = wanted.one_by_one()
        bitmaps, valid = self._validity[wanted.chunks], np.ones(wanted.total, bool)
        known = bitmaps != _ABSENT
        valid[known] = _bits(bitmaps[known], self._indices(wanted)[known], memory)
        return self._values(wanted, valid, memory)

    def _indices(self, wanted: _Ranges) -> Array:
        """Return where each run starts in its chunk's buffers, of which a slice shows a part."""
        indices: Array = self._shifts[wanted.chunks] + wanted.starts
        return indices

    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        raise NotImplementedError

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        raise NotImplementedError


class _Nulls(_Node):
    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        pass

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        return pa.nulls(wanted.total)


class _FixedWidth(_Node):
    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        self._kind, self._data = kind, _addresses([c.buffers()[1] for c in chunks], address_of)

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        if _is.is_boolean(self._kind):
            wanted = wanted.one_by_one()
            bits = _bits(self._data[wanted.chunks], self._indices(wanted), memory)
            return _array(self._kind, len(bits), valid, np.packbits(bits, bitorder="little"))
        width = self._kind.bit_width // 8
        starts = self._data[wanted.chunks] + self._indices(wanted) * width
        if wanted.counts is None and width in (1, 2, 4, 8):
            data = memory.values(starts, f"u{width}")
        else:
            counts = np.ones_like(starts) if wanted.counts is None else wanted.counts
            data = memory.ranges(starts, counts * width)
        return _array(self._kind, wanted.total, valid, data)


class _WithOffsets(_Node):
    _limits: Array
    """This has the number of items in each chunk."""

    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        is_large = _is.is_large_list(kind) or kind in (pa.large_string(), pa.large_binary())
        self._offset_type = np.dtype(np.int64 if is_large else np.int32)
        self._offsets = _addresses([chunk.buffers()[1] for chunk in chunks], address_of)

    def items(self, wanted: _Ranges, memory: Bytes) -> tuple[_Ranges, Array]:
        """Return the run of items of each value, and the values' new offsets."""
        wanted, kind = wanted.one_by_one(), self._offset_type
        addresses = self._offsets[wanted.chunks] + self._indices(wanted) * kind.itemsize
        pairs = memory.values(addresses, f"V{2 * kind.itemsize}").view(kind)
        starts, stops = pairs[::2].astype(np.int64), pairs[1::2].astype(np.int64)
        if ((starts < 0) | (stops < starts) | (stops > self._limits[wanted.chunks])).any():
            raise OutOfBounds
        return _Ranges(wanted.chunks, starts, stops - starts), offsets_of(stops - starts)


class _Strings(_WithOffsets):
    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        super()._describe(chunks, kind, address_of)
        buffers = [chunk.buffers()[2] for chunk in chunks]
        self._kind = pa.large_string() if kind in _TEXT else pa.large_binary()
        self._data, self._limits = _addresses(buffers, address_of), _sizes(buffers)
        self.has_lengths = self._validity is None

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        items, offsets = self.items(wanted, memory)
        data = memory.ranges(self._data[items.chunks] + items.starts, np.diff(offsets))
        return _array(self._kind, len(offsets) - 1, valid, offsets, data)


class _Lists(_WithOffsets):
    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        super()._describe(chunks, kind, address_of)
        self._item = _node([chunk.values for chunk in chunks], kind.field(0).type, address_of)
        self._is_map, self._limits = _is.is_map(kind), self._item.lengths
        is_flat = type(self._item) is _FixedWidth and self._item._validity is None
        self.has_lengths = is_flat and self._validity is None

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        runs, offsets = self.items(wanted, memory)
        items = self._item.gather(runs, memory)
        if self._is_map:
            nulls = None if valid is None else pa.array(~valid)
            return pa.MapArray.from_arrays(offsets, items.field(0), items.field(1), mask=nulls)
        return _array(pa.large_list(items.type), len(offsets) - 1, valid, offsets, inner=[items])


class _StringViews(_Node):
    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        own = [chunk.buffers()[1:] for chunk in chunks]
        buffers = [buffer for each in own for buffer in each]
        self._kind = pa.large_string() if kind in _TEXT else pa.large_binary()
        self._firsts = offsets_of(list(map(len, own)))
        """This has the number of each chunk's buffer of views, which its other buffers follow."""
        self._buffers, self._sizes = _addresses(buffers, address_of), _sizes(buffers)

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        wanted = wanted.one_by_one()
        firsts = self._firsts[wanted.chunks]
        addresses = self._buffers[firsts] + self._indices(wanted) * _VIEW.itemsize
        views = memory.values(addresses, f"V{_VIEW.itemsize}").view(_VIEW)
        sizes = views["size"].astype(np.int64) * (True if valid is None else valid)
        starts, apart = addresses + 4, np.flatnonzero(sizes > _INLINE_BYTES)
        numbers, offsets = firsts[apart] + 1 + views["buffer"][apart], views["offset"][apart]
        is_own = (numbers > firsts[apart]) & (numbers < self._firsts[wanted.chunks[apart] + 1])
        if not is_own.all() or (sizes < 0).any():
            raise OutOfBounds
        if ((offsets < 0) | (offsets + sizes[apart] > self._sizes[numbers])).any():
            raise OutOfBounds
        starts[apart] = self._buffers[numbers] + offsets
        return _array(
            self._kind, len(sizes), valid, offsets_of(sizes), memory.ranges(starts, sizes)
        )


class _FixedLists(_Node):
    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        self._item = _node([chunk.values for chunk in chunks], kind.value_type, address_of)
        self._size = kind.list_size

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        counts = np.ones_like(wanted.starts) if wanted.counts is None else wanted.counts
        runs = _Ranges(wanted.chunks, self._indices(wanted) * self._size, counts * self._size)
        items = self._item.gather(runs, memory)
        return _array(pa.list_(items.type, self._size), wanted.total, valid, inner=[items])


class _Structs(_Node):
    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        self._members = [
            (member.name, _node([chunk.field(at) for chunk in chunks], member.type, address_of))
            for at, member in enumerate(kind)
        ]

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        members = [(name, node.gather(wanted, memory)) for name, node in self._members]
        kind = pa.struct([(name, values.type) for name, values in members])
        return _array(kind, wanted.total, valid, inner=[values for _, values in members])


class _Dictionary(_FixedWidth):
    def _describe(self, chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> None:
        super()._describe(chunks, kind.index_type, address_of)
        (self._dictionary,) = (chunk.dictionary for chunk in chunks)

    def _values(self, wanted: _Ranges, valid: Array | None, memory: Bytes) -> Any:
        indices = super()._values(wanted, valid, memory)
        return pa.DictionaryArray.from_arrays(indices, self._dictionary)


class _Extension(_Node):
    """One of Arrow's own extension types, which every reader knows."""

    def __init__(self, storage: _Node, kind: Any) -> None:
        self._storage, self._kind, self.lengths = storage, kind, storage.lengths

    def gather(self, wanted: _Ranges, memory: Bytes) -> Any:
        storage = self._storage.gather(wanted, memory)
        kind = pa.json_(storage.type) if isinstance(self._kind, pa.JsonType) else self._kind
        return pa.ExtensionArray.from_storage(kind, storage.cast(kind.storage_type))


def _node(chunks: Sequence[Any], kind: Any, address_of: AddressOf) -> _Node:
    if isinstance(kind, pa.BaseExtensionType):
        storage = _node([chunk.storage for chunk in chunks], kind.storage_type, address_of)
        # A type that is defined in Python would make the readers import its library.
        return storage if isinstance(kind, pa.ExtensionType) else _Extension(storage, kind)
    cls = _class_of(kind)
    assert cls is not None
    return cls(chunks, kind, address_of)


def _class_of(kind: Any) -> type[_Node] | None:
    if kind in _TEXT or kind in _BINARY:
        return _StringViews if kind in (pa.string_view(), pa.binary_view()) else _Strings
    if _is.is_list(kind) or _is.is_large_list(kind) or _is.is_map(kind):
        return _Lists
    if _is.is_null(kind):
        return _Nulls
    if _is.is_primitive(kind) or _is.is_decimal(kind) or _is.is_fixed_size_binary(kind):
        return _FixedWidth
    nested = {pa.FixedSizeListType: _FixedLists, pa.StructType: _Structs}
    return _Dictionary if _is.is_dictionary(kind) else nested.get(type(kind))


def _addresses(buffers: Sequence[Any], address_of: AddressOf) -> Array:
    return np.array([address_of(each) if each else _ABSENT for each in buffers], np.int64)


def _sizes(buffers: Sequence[Any]) -> Array:
    return np.array([each.size if each else 0 for each in buffers], np.int64)


def _bits(bitmaps: Array, indices: Array, memory: Bytes) -> Array:
    bits: Array = memory.values(bitmaps + (indices >> 3), np.uint8) >> (indices & 7) & 1 == 1
    return bits


def _array(kind: Any, rows: int, valid: Array | None, *data: Array, inner: Any = None) -> Any:
    bitmap = None if valid is None else as_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(kind, rows, [bitmap, *map(as_buffer, data)], children=inner)
