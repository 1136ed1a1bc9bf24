"""Taking rows of columns that are mapped from files, so that a file which is cut is an exception.

Only the kernel touches the mappings (`storage/guarded_copy.py`). That holds for any way of mapping
them, such as `np.memmap`, `torch.load(mmap=True)` or `pyarrow.memory_map`.
"""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.column import (
    Column,
    Columns,
    Compound,
    Nested,
    Nullable,
    arrays_in,
    offsets_of,
    with_nulls,
)
from raydata_feed.errors import DataError
from raydata_feed.primitives.batch_memory import address_of, new_array
from raydata_feed.storage import guarded_copy

_REGION = re.compile(rb"^(\w+)-(\w+) (\S+) (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)
_NAMELESS = ("/dev/zero", "/dev/shm/torch_", "/memfd:", "/SYSV", "/anon_hugepage")
"""These are kinds of shared memory, and no files that a program would write again."""
_MOST_WASTE = 8
"""A strided row is copied with its gaps, if that makes it at most this many times as large."""


class FileRange(NamedTuple):
    """A file, and the offset at which an array in it ends."""

    path: str
    inode: int
    end: int

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process gets a copy of the array, or else a memmap that is checked as such.
        return FileRange, (self.path, self.inode, 0)

    def require_uncut(self) -> None:
        try:
            status = os.stat(self.path)
        except OSError:  # A mapping outlives its file's name.
            return
        if status.st_ino == self.inode and status.st_size < self.end and os.path.isfile(self.path):
            raise DataError(
                f"{self.path} has only {status.st_size:,} bytes, but an array that is mapped from "
                f"it ends at byte {self.end:,}; open it again once it is complete, and build the "
                "feed again"
            )


def file_ranges(columns: Columns) -> dict[str, list[FileRange]]:
    """Return where the columns lie that are mapped from files, if their copies can be guarded."""
    bounds = [
        (name, *byte_bounds(array))
        for name, column in columns.items()
        for array in arrays_in(column)
        if array.size and not _owns_memory(array)
    ]
    regions = []
    if bounds and guarded_copy.IS_AVAILABLE:
        with suppress(OSError):
            regions = _REGION.findall(Path("/proc/self/maps").read_bytes())
    # A small constant may lie in the file of the interpreter or of a library.
    programs = {path for _, _, rights, _, _, path in regions if b"x" in rights}
    regions = [region for region in regions if region[-1] not in programs]
    starts, stops = (np.array([int(r[n], 16) for r in regions], np.uint64) for n in (0, 1))
    found: dict[str, list[FileRange]] = {}
    for name, low, high in bounds:
        for number in np.flatnonzero((starts <= low) & (low < stops)):
            start, _, _, offset, inode, path = regions[number]
            if not (path := os.fsdecode(path)).startswith(_NAMELESS):
                end = int(offset, 16) + high - int(start, 16)
                found.setdefault(name, []).append(FileRange(path, int(inode), end))
    return found


def take_guarded(column: Column, rows: Array, files: Sequence[FileRange]) -> Column:
    """Return a copy of those rows, with contiguous arrays in this machine's byte order."""
    try:
        return _take(column, rows)
    except OSError as error:
        paths = " or ".join(dict.fromkeys(file.path for file in files))
        raise DataError(f"{paths} was cut, or cannot be read: {error}") from None
    finally:  # The page in which a file was cut gives zeros, and no error.
        for file in files:
            file.require_uncut()


def _owns_memory(array: Any) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is None


def _take(column: Column, rows: Array) -> Column:
    if isinstance(column, Compound):
        return column.each(lambda part: _take(part, rows))
    if not isinstance(column, Nested | Nullable):
        return _rows(column, rows)
    starts, stops = _rows(column.offsets, np.concatenate([rows, rows + 1])).reshape(2, -1)
    if isinstance(column, Nullable):
        return with_nulls(stops > starts, _take(column.present, starts[stops > starts]))
    items, counts = column.items, stops - starts
    if ((starts < 0) | (counts < 0) | (stops > len(items))).any():
        raise OSError("its offsets have changed")
    offsets = offsets_of(counts)
    if isinstance(items, np.ndarray) and items.flags.c_contiguous and items.dtype.isnative:
        width = items.itemsize * math.prod(items.shape[1:])
        data = _copied(address_of(items) + starts * width, counts * width)
        taken = data.view(items.dtype).reshape(offsets[-1], *items.shape[1:])
        return Nested(column.kind, offsets, taken)
    inner = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
    return Nested(column.kind, offsets, _take(items, inner))


def _rows(array: Array, rows: Array) -> Array:
    """Return those rows of an array with any strides."""
    shape, native = (len(rows), *array.shape[1:]), array.dtype.newbyteorder("=")
    if not math.prod(shape):
        return np.zeros(shape, native)
    if not 0 <= rows.min() <= rows.max() < len(array):
        raise IndexError(f"a row is outside an array of {len(array)} rows")
    addresses = address_of(array) + rows.astype(np.int64) * array.strides[0]
    # A piece is what one range holds. Axes with large gaps are taken apart into pieces.
    piece = array[0, ...]
    while (span := byte_bounds(piece))[1] - span[0] > _MOST_WASTE * piece.nbytes:
        addresses = (addresses[:, None] + np.arange(len(piece)) * piece.strides[0]).reshape(-1)
        piece = piece[0, ...]
    size, lead = span[1] - span[0], address_of(piece) - span[0]
    data = _copied(addresses - lead, np.full(len(addresses), size))
    layout = (len(addresses), *piece.shape), array.dtype, data, lead, (size, *piece.strides)
    return np.ascontiguousarray(np.ndarray(*layout), native).reshape(shape)


def _copied(addresses: Array, sizes: Array) -> Array:
    out = new_array((int(sizes.sum()),), np.dtype(np.uint8))
    if len(out):
        guarded_copy.copy_ranges(addresses[sizes > 0], sizes[sizes > 0], out.dtype, out)
    return out
