"""Copies from several arrays in one pass, each byte straight to its place.

NumPy and Arrow copy from one buffer only, so they get one that reaches from the first array to
the last. They read only what they take, and never the memory between the arrays.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.types import Array


def as_buffer(array: Array) -> Any:
    return pa.py_buffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def rows_of(arrays: Sequence[Array], owners: Array, rows: Array) -> Array:
    """`arrays[owners[i]][rows[i]]` for each i."""
    dtype, shape = arrays[0].dtype, arrays[0].shape[1:]
    if not len(rows) or not (width := dtype.itemsize * math.prod(shape)):
        return np.zeros((len(rows), *shape), dtype)
    buffer, shifts = _around(arrays)
    row = np.dtype((np.void, width))
    if (shifts % width).any():  # Then a row may start at any byte, which `take` cannot follow.
        overlapping: Array = np.ndarray(buffer.size - width + 1, row, buffer, strides=(1,))
        taken = overlapping[shifts[owners] + rows * width]
    else:
        taken = np.frombuffer(buffer, row).take((shifts // width)[owners] + rows)
    return np.reshape(taken.view(dtype), (len(rows), *shape))


def stretches_of(arrays: Sequence[Array], owners: Any, starts: Array, stops: Array) -> Array:
    """`arrays[owners[i]][starts[i]:stops[i]]` for each i, joined."""
    dtype, shape, count = arrays[0].dtype, arrays[0].shape[1:], int((stops - starts).sum())
    if not count or not (width := dtype.itemsize * math.prod(shape)):
        return np.zeros((count, *shape), dtype)
    buffer, shifts = _around(arrays)
    # Every other value is a gap between two stretches, and may even run backwards.
    edges, shifts = np.zeros(2 * len(starts) + 2, np.int64), shifts[owners]
    edges[1:-1:2], edges[2::2] = shifts + starts * width, shifts + stops * width
    # Arrow reserves room by the mean size of a value, which it learns from the last edge.
    edges[-1] = min(buffer.size, (count * width // len(starts) + 1) * len(edges))
    buffers = [None, as_buffer(edges), buffer]
    values = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    taken = values.take(np.arange(1, len(edges) - 1, 2)).buffers()[2]
    return np.frombuffer(taken, dtype).reshape(count, *shape)


def _around(arrays: Sequence[Array]) -> tuple[Any, Array]:
    """The buffer, and where each array starts in it."""
    arrays = list(map(np.ascontiguousarray, arrays))
    starts = np.array([array.ctypes.data for array in arrays], np.int64)
    base, end = int(starts.min()), int((starts + [array.nbytes for array in arrays]).max())
    return pa.foreign_buffer(base, end - base, arrays), starts - base
