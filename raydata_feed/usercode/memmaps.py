"""Pickling an array that lies in a `np.memmap` as its place in the file, and not as its values.

That is right only while the file has what the mapping shows. Linux tells whether it has, so an
array is pickled by value on other systems, as it is if its file is deleted or replaced, or if a
copy-on-write mapping has been written to.
"""

import gc
import mmap
import os
import re
from bisect import bisect_right
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from raydata_feed.storage.mapped_file import MappedFile, Mode, cut_error

LEAST_MAPPED_BYTES = 2**20
"""A smaller memmap is sent by value, which costs little and works on any node."""
_LEAST_VIEW_BYTES = 256
"""The memmap behind a smaller tensor is not worth the search."""
_REGION = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ \d+ +(/.*)$", re.MULTILINE)
_COPIED_PAGES = re.compile(rb"^(?:Anonymous|Swap): +[1-9]", re.MULTILINE)


class _Region(NamedTuple):
    """Addresses at which this process has mapped a file, whose path is the one that it has now."""

    start: int
    stop: int
    path: str


class Memmaps:
    """It finds the memmaps behind arrays. It remembers what it finds, so it serves one pickle."""

    def __init__(self, shares_writes: bool = False) -> None:
        """With `shares_writes`, a memmap that writes to its file does so in the receiver too."""
        self._shares_writes = shares_writes
        self._files: dict[int, tuple[Any, MappedFile | None]] = {}

    def behind(self, array: NDArray[Any]) -> Any:
        """Return the memmap that has opened the file in which the array lies, or None."""
        if is_in_memmap(owner := _owner(array)):
            return owner
        # A tensor does not tell which array it was made from, so that is sought by its address.
        if hasattr(owner.base, "data_ptr") and array.size:
            low, high = byte_bounds(array)
            if self._region_at(low):
                return next(
                    (m for start, stop, m in self._all if start <= low < high <= stop), None
                )
        return None

    def reduce(self, array: NDArray[Any]) -> Any:
        """Return the `__reduce__` value that maps the array again, or `NotImplemented`."""
        if array.dtype.hasobject or (array.nbytes < _LEAST_VIEW_BYTES and not is_in_memmap(array)):
            return NotImplemented
        if not array.size or (whole := self.behind(array)) is None:
            return NotImplemented
        if whole.nbytes < LEAST_MAPPED_BYTES and not self._writes_to(whole):
            return NotImplemented
        if id(whole) not in self._files:
            self._files[id(whole)] = whole, self._file_of(whole)
        if (file := self._files[id(whole)][1]) is None:
            return NotImplemented
        place = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
        return _view, (file, type(array), *place, array.flags.writeable)

    def _file_of(self, whole: Any) -> MappedFile | None:
        if (region := self._region_at(whole.ctypes.data)) is None:
            return None
        if region.path.endswith(" (deleted)") or (whole.mode == "c" and self._is_written(whole)):
            return None
        path = region.path
        with suppress(OSError, TypeError):  # Other nodes are likelier to have the given path.
            path = os.fspath(whole.filename) if os.path.samefile(whole.filename, path) else path
        require_uncut(whole)
        # What a reader writes into a writable array stays its own, as it would in a copy.
        mode: Mode = "r" if whole.mode == "r" else "r+" if self._writes_to(whole) else "c"
        try:
            return MappedFile.of(whole, path, mode)
        except OSError:
            return None

    def _writes_to(self, whole: Any) -> bool:
        return self._shares_writes and whole.mode in ("r+", "w+")

    def _region_at(self, address: int) -> _Region | None:
        at = bisect_right(self._regions, address, key=lambda region: region.start) - 1
        return self._regions[at] if at >= 0 and address < self._regions[at].stop else None

    def _is_written(self, whole: Any) -> bool:
        low, high = byte_bounds(whole)
        return any(start < high and low < stop for start, stop in self._written)

    @cached_property
    def _regions(self) -> list[_Region]:
        try:
            found = _REGION.findall(Path("/proc/self/maps").read_bytes())
        except OSError:
            return []
        return [_Region(int(a, 16), int(b, 16), os.fsdecode(path)) for a, b, path in found]

    @cached_property
    def _written(self) -> list[tuple[int, int]]:
        """The ranges of addresses in which the process has its own copy of some page."""
        try:
            text = Path("/proc/self/smaps").read_bytes()
        except OSError:
            return [(0, 2**64)]
        parts = re.split(rb"^([0-9a-f]+)-([0-9a-f]+) ", text, flags=re.MULTILINE)[1:]
        regions = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        return [(int(a, 16), int(b, 16)) for a, b, facts in regions if _COPIED_PAGES.search(facts)]

    @cached_property
    def _all(self) -> list[tuple[int, int, Any]]:
        """Each memmap of the process that has opened a file, with its range of addresses."""
        found = [each for each in gc.get_objects() if type(each) is np.memmap]
        return [(*byte_bounds(each), each) for each in found if isinstance(each.base, mmap.mmap)]


def is_in_memmap(array: NDArray[Any]) -> bool:
    """Tell whether the array is a memmap of a file, or a view of one that no tensor has made."""
    owner = _owner(array)
    return isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap)


def require_uncut(array: NDArray[Any]) -> None:
    """Raise if the array lies in a memmap whose file is now too short, which a read would crash."""
    if not is_in_memmap(whole := _owner(array)):
        return
    if (size := whole.base.size()) < (end := whole.offset + whole.nbytes):
        raise cut_error(whole.filename, size, end)


def _owner(array: NDArray[Any]) -> Any:
    """Return the array of which this one is a view, at any remove."""
    while True:
        base: Any = array.base
        if isinstance(base, memoryview):
            base = base.obj
        elif type(base).__name__ == "DummyArray":  # NumPy's stride tricks put this in between.
            base = base.base
        if not isinstance(base, np.ndarray):
            return array
        array = base


def _view(
    whole: Any,
    kind: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    is_writable: bool,
) -> Any:
    view = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:
        view.__array_finalize__(whole)
    view.flags.writeable &= is_writable
    return view
