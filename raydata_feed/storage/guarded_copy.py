"""Copying out of mapped files in such a way that a file which was cut cannot kill the process.

A process that touches a mapped page past the end of its file gets SIGBUS. If the kernel touches
that page for a system call, the call only fails. So the ranges are written, up to 1,024 in one
`pwritev`, to a small file in memory, and taken from there while they are in the processor's cache.
That is as fast as a NumPy index on the mapping, and over twice as fast as a read for each range.
"""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

IS_AVAILABLE = sys.platform == "linux" and sys.maxsize > 2**32 and hasattr(os, "memfd_create")
_SCRATCH_BYTES, _MOST_RANGES = 2**20, 1024


class _Scratch:
    """A file in memory, which one thread uses at a time."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("raydata_feed")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, _SCRATCH_BYTES)
        self.memory = mmap.mmap(self.descriptor, _SCRATCH_BYTES)


_idle: list[_Scratch] = []
if IS_AVAILABLE:  # A forked child would share these files with its parent.
    os.register_at_fork(after_in_child=_idle.clear)


def copy_ranges(
    addresses: NDArray[np.int64], sizes: NDArray[np.int64], stored: np.dtype[Any], out: NDArray[Any]
) -> None:
    """Fill `out` with the numbers of type `stored` in these ranges of memory, or raise `OSError`.

    `sizes` counts bytes. Each is a positive multiple of the size of a number.
    """
    ranges = _in_pieces(addresses, sizes)
    ends, first_range, write = np.cumsum(ranges[:, 1]), ranges.ctypes.data, _pwritev()
    try:
        scratch = _idle.pop()
    except IndexError:
        scratch = _Scratch()
    try:
        numbers, width = np.frombuffer(scratch.memory, stored), stored.itemsize
        start = done = 0
        while start < len(ranges):
            stop = min(int(ends.searchsorted(done + _SCRATCH_BYTES, "right")), start + _MOST_RANGES)
            size = int(ends[stop - 1]) - done
            if write(scratch.descriptor, first_range + 16 * start, stop - start, 0) != size:
                raise OSError("a mapped page cannot be read")
            out[done // width : (done + size) // width] = numbers[: size // width]
            start, done = stop, done + size
    finally:
        _idle.append(scratch)


def _in_pieces(addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the ranges as an array of `struct iovec`, of which each fits the scratch file."""
    if sizes.max() > _SCRATCH_BYTES:
        pieces = -(-sizes // _SCRATCH_BYTES)
        within = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        addresses = addresses.repeat(pieces) + within * _SCRATCH_BYTES
        sizes = np.minimum(sizes.repeat(pieces) - within * _SCRATCH_BYTES, _SCRATCH_BYTES)
    ranges = np.empty((len(sizes), 2), np.int64)
    ranges[:, 0], ranges[:, 1] = addresses, sizes
    return ranges


@functools.cache
def _pwritev() -> Any:
    """Return the C function. Python's own needs an object for each range, which costs more."""
    arguments = ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    return ctypes.CFUNCTYPE(ctypes.c_ssize_t, *arguments)(("pwritev", ctypes.CDLL(None)))
