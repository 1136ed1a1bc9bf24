"""Copying rows out of several arrays at once, without joining the arrays first.

NumPy copies from one array at a time. Arrow's binary views may point into any number of buffers,
and their cast to plain binary values copies each value straight to its position in the result.
"""

import math
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import Array
from raydata_feed.primitives.batch_memory import adopted, new_array

_NARROW = 1024
"""Copying a row of up to this many bytes twice costs less than making a view of it."""
_CACHED_BYTES = 2**17
"""The first copy of narrow rows is kept this small, so that it stays in the processor's cache."""
_WIDE = 2**15
"""For rows of this many bytes or more, a Python slice for each costs little beside its copy."""
_PAGE_BITS = 30
"""A view's offset and length have 31 bits, so a large array is split into overlapping pages."""
_VIEW = np.dtype((np.void, 16))
"""A view is four int32: the length, the first four bytes, the buffer's number and the offset."""
_INLINE = 12
"""A value of up to this many bytes is stored in the view, after the length, padded with zeros."""
_INLINE_MASKS = np.array(
    [
        [size, *np.frombuffer((b"\xff" * size).ljust(_INLINE, b"\0"), np.int32)]
        for size in range(13)
    ],
    np.int32,
)


class Picks(NamedTuple):
    """A selection of rows from several arrays, grouped by the array that they come from."""

    targets: Array
    """This has the index in the result of each selected row, in the order of `parts`."""
    parts: list[tuple[int, Array]]
    """Each part is the number of an array, and the rows that are selected from it."""

    @property
    def owners(self) -> Array:
        """The number of the array that each selected row comes from, in the order of `parts`."""
        return np.repeat([n for n, _ in self.parts], [len(rows) for _, rows in self.parts])

    def in_target_order(self, listed: Array) -> Array:
        """Return values that are given in the order of `parts` in the order of the result."""
        in_target_order = np.empty_like(listed)
        in_target_order[self.targets] = listed
        return in_target_order


def as_buffer(array: Array) -> Any:
    """Return the array's bytes as an Arrow buffer, which is a copy only if they have gaps."""
    return pa.py_buffer(_bytes_of(array))


def take_rows(array: Array, rows: Array) -> Array:
    """Return a copy of those rows of the array."""
    if len(rows) and not 0 <= rows.min() <= rows.max() < len(array):
        return array.take(rows, axis=0)
    # In the mode that checks indices, NumPy would gather into an array of its own first.
    return array.take(rows, 0, new_array((len(rows), *array.shape[1:]), array.dtype), "clip")


def rows_of(arrays: Sequence[Array], picks: Picks) -> Array:
    """Return a copy of the selected rows, each at its target index."""
    dtype, shape = arrays[0].dtype, arrays[0].shape[1:]
    if not (width := dtype.itemsize * math.prod(shape)):
        return np.zeros((len(picks.targets), *shape), dtype)
    if width > _NARROW:
        rows = np.concatenate([rows for _, rows in picks.parts])
        return stretches_of(arrays, picks.owners, rows, rows + 1, picks.targets)
    row = np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")
    taken, done, step = new_array((len(picks.targets),), row), 0, _CACHED_BYTES // width
    for number, rows in picks.parts:
        # NumPy copies the whole of an unaligned array before a `take`, unless it is of raw bytes.
        source = _bytes_of(arrays[number]).view(f"V{width}")
        for at in range(0, len(rows), step):
            values = source.take(rows[at : at + step]).view(row)
            taken[picks.targets[done : done + len(values)]] = values
            done += len(values)
    return taken.view(dtype).reshape(len(taken), *shape)


def stretches_of(
    arrays: Sequence[Array], owners: Any, starts: Array, stops: Array, targets: Array | None = None
) -> Array:
    """Return the ranges `arrays[owners[i]][starts[i]:stops[i]]`, joined into one array.

    Range i is number `targets[i]` in the result, or number i without `targets`. `owners` may be one
    number. The copy is fastest if the ranges of each array are listed together.
    """
    dtype, shape = arrays[0].dtype, arrays[0].shape[1:]
    width = dtype.itemsize * math.prod(shape)
    sizes, owners = (stops - starts) * width, np.broadcast_to(owners, len(starts))
    if not (total := int(sizes.sum())):
        return np.zeros((int((stops - starts).sum()), *shape), dtype)
    if total >= _WIDE * len(sizes) or sizes.max() >> _PAGE_BITS:
        order = slice(None) if targets is None else np.argsort(targets)
        each = np.stack([owners, starts, stops], axis=1)[order].tolist()
        parts = [arrays[owner][start:stop] for owner, start, stop in each]
        return np.concatenate(parts, out=new_array((total // width, *shape), dtype))
    views, pages = _views(arrays, owners, starts * width, sizes, math.gcd(width, 4))
    if targets is not None:
        listed, views = views, np.empty_like(views)
        views[targets] = listed
    array = pa.Array.from_buffers(pa.binary_view(), len(views), [None, as_buffer(views), *pages])
    joined = np.frombuffer(array.cast(pa.large_binary()).buffers()[2], np.uint8, total)
    return adopted(joined).view(dtype).reshape(total // width, *shape)


def _views(
    arrays: Sequence[Array], owners: Array, starts: Array, sizes: Array, unit: int
) -> tuple[Array, list[Any]]:
    """Return binary views and the buffers they point into. `starts` and `sizes` count bytes."""
    bounds = np.concatenate([[0], np.flatnonzero(owners[1:] != owners[:-1]) + 1, [len(starts)]])
    sources = [_bytes_of(arrays[owner]) for owner in owners[bounds[:-1]].tolist()]
    words, page = np.empty((len(starts), 4), np.int32), 1 << _PAGE_BITS
    pages = [
        [pa.py_buffer(data[at : at + 2 * page - 1]) for at in range(0, len(data), page)]
        for data in sources
    ]
    words[:, 0], words[:, 1:2] = sizes, _first_bytes(sources, bounds, starts, 4, unit)
    numbers = np.cumsum([0, *map(len, pages[:-1])]).repeat(np.diff(bounds))
    if max(map(len, pages)) > 1:
        words[:, 2], words[:, 3] = numbers + (starts >> _PAGE_BITS), starts & (page - 1)
    else:
        words[:, 2], words[:, 3] = numbers, starts
    views = words.view(_VIEW).reshape(-1)
    if (short := np.flatnonzero(sizes <= _INLINE)).size:
        inline, bounds = _INLINE_MASKS.take(sizes[short], axis=0), short.searchsorted(bounds)
        inline[:, 1:] &= _first_bytes(sources, bounds, starts[short], _INLINE, unit)
        views[short] = inline.view(_VIEW).reshape(-1)
    return views, list(chain.from_iterable(pages))


def _first_bytes(sources: list[Array], bounds: Array, starts: Array, size: int, unit: int) -> Array:
    """Return `size` bytes from each start, as int32. Bytes past a source's end are arbitrary.

    `bounds` divides the starts among the sources. Each start is a multiple of `unit`, which is 1, 2
    or 4.
    """
    index = np.empty((len(starts), size // unit), np.int64)
    np.right_shift(starts, unit // 2, out=index[:, 0])
    for step in range(1, size // unit):
        np.add(index[:, 0], step, out=index[:, step])
    found = np.empty(index.shape, f"V{unit}")
    for data, (first, stop) in zip(sources, pairwise(bounds.tolist()), strict=True):
        if stop > first and len(data):
            data.view(found.dtype).take(index[first:stop], out=found[first:stop], mode="clip")
    return found.view(np.int32)


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
