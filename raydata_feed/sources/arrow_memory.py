"""The bytes behind Arrow arrays, numbered so that any process can copy ranges out of them.

An address here is no pointer. It counts bytes through a list of regions, each of which is a mapped
file or an array, and so it means the same in every reader.
"""

import os
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from raydata_feed.columns.block import by_part
from raydata_feed.columns.buffers import Picks, stretches_of
from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError
from raydata_feed.primitives.batch_memory import address_of, new_array
from raydata_feed.storage import guarded_copy
from raydata_feed.storage.file import File
from raydata_feed.storage.listing import naming_failures

_SMALL_BYTES, _SLAB_BYTES = 2**16, 2**26
"""Small buffers are copied together into slabs, since each region costs every gather a call."""
_GAP_BYTES = 2**18
"""Ranges of a file that are closer than this are fetched with one request."""


class OutOfBounds(Exception):
    """An offset or a length in the data points outside the data."""


class Bytes(Protocol):
    """Something that has a byte at each of some addresses."""

    def values(self, starts: Array, dtype: Any) -> Array:
        """Return the value of that dtype which begins at each address."""

    def ranges(self, starts: Array, sizes: Array) -> Array:
        """Return the bytes of these ranges, joined."""


class MappedFile:
    """A local file, which each process maps when it first needs it."""

    def __init__(self, file: File, mapping: Any) -> None:
        self.file, self._mapping = file, mapping
        self._stamp: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFile, (self.file, None)

    def array(self) -> Array:
        """Return its bytes, or raise if it has changed: reading past a new end kills a process."""
        try:
            status = os.stat(self.file.path)
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            stamp = None
        # A mapping outlives its file's name.
        if self._mapping is None or stamp not in (None, self._stamp):
            with self.file.open() as handle:
                if self._mapping is None:
                    with naming_failures(self.file.path, "mapped"):
                        self._mapping = pa.memory_map(self.file.path).read_buffer()
                handle.read_at(1, 0)
            self._stamp = stamp
        return np.frombuffer(self._mapping, np.uint8)


class Memory:
    """Regions, each of which starts at its address in `bases`. That ends with the last address."""

    def __init__(self, regions: Sequence[Array | MappedFile], bases: Array) -> None:
        self.regions, self._bases = regions, bases
        has_files = any(isinstance(region, MappedFile) for region in regions)
        self._is_guarded = has_files and guarded_copy.IS_AVAILABLE

    def values(self, starts: Array, dtype: Any) -> Array:
        found = np.empty(len(starts), dtype)
        if not len(starts):
            return found
        if self._is_guarded:
            return self._copied(starts, np.full(len(starts), found.itemsize)).view(found.dtype)
        arrays, picks = self._located(starts)
        done, width = 0, found.itemsize
        for data, (_, own) in zip(arrays, picks.parts, strict=True):
            if own.max() + width > len(data):
                raise OutOfBounds
            at_each_byte = np.ndarray(len(data) - width + 1, dtype, data, strides=1)
            found[picks.targets[done : done + len(own)]] = at_each_byte[own]
            done += len(own)
        return found

    def ranges(self, starts: Array, sizes: Array) -> Array:
        if not sizes.all():
            starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        if not len(starts):
            return np.zeros(0, np.uint8)
        if self._is_guarded:
            return self._copied(starts, sizes)
        arrays, picks = self._located(starts)
        owners = np.repeat(np.arange(len(arrays)), [len(own) for _, own in picks.parts])
        firsts = np.concatenate([own for _, own in picks.parts])
        stops = firsts + sizes[picks.targets]
        if ((stops < firsts) | (stops > np.array(list(map(len, arrays)))[owners])).any():
            raise OutOfBounds
        return stretches_of(arrays, owners, firsts, stops, picks.targets)

    def _copied(self, starts: Array, sizes: Array) -> Array:
        """Return these ranges joined, or raise if a file has changed, even during the copy."""
        if starts.min() < self._bases[0] or starts.max() >= self._bases[-1]:
            raise OutOfBounds
        numbers = self._bases.searchsorted(starts, "right") - 1
        used = {n: self.regions[n] for n in np.flatnonzero(np.bincount(numbers)).tolist()}
        pointers, lengths = np.zeros((2, len(self.regions)), np.int64)
        for number, region in used.items():
            data = region.array() if isinstance(region, MappedFile) else region
            pointers[number], lengths[number] = address_of(data), len(data)
        firsts = starts - self._bases[numbers]
        if ((sizes < 0) | (sizes > lengths[numbers] - firsts)).any():
            raise OutOfBounds
        out = new_array((int(sizes.sum()),), np.dtype(np.uint8))
        files = [region for region in used.values() if isinstance(region, MappedFile)]
        try:
            guarded_copy.copy_ranges(pointers[numbers] + firsts, sizes, out.dtype, out)
        except OSError as error:
            paths = ", ".join(each.file.path for each in files[:3])
            raise DataError(f"{paths} was cut, or cannot be read: {error}") from None
        finally:  # This names a file that has changed, whose last page may have given zeros.
            for each in files:
                each.array()
        return out

    def _located(self, starts: Array) -> tuple[list[Array], Picks]:
        """Return the regions that hold these addresses, and the offsets in each."""
        if starts.min() < self._bases[0] or starts.max() >= self._bases[-1]:
            raise OutOfBounds
        picks = by_part(self._bases, starts)
        regions = (self.regions[number] for number, _ in picks.parts)
        return [each.array() if isinstance(each, MappedFile) else each for each in regions], picks


class MemoryBuilder:
    """It gives each Arrow buffer an address: in the file that it is mapped from, or in an array."""

    def __init__(self, mappings: Sequence[tuple[File, Any]]) -> None:
        """Each mapping is a file, and the buffer in which this process has all of it."""
        self._regions: list[Array | MappedFile | bytearray] = []
        self._bases = [0]
        self._mapped = sorted(
            (whole.address, whole.size, self._add(MappedFile(file, whole), whole.size))
            for file, whole in mappings
        )
        self._pointers = [pointer for pointer, _, _ in self._mapped]
        self._slab, self._slab_base = bytearray(), -1
        self._known: dict[tuple[int, int], int] = {}

    def address_of(self, buffer: Any) -> int:
        pointer, size = buffer.address, buffer.size
        if at := bisect_right(self._pointers, pointer):
            first, mapped_bytes, base = self._mapped[at - 1]
            if pointer + size <= first + mapped_bytes:
                return int(base + pointer - first)
        if (pointer, size) not in self._known:
            self._known[pointer, size] = self._held(buffer)
        return self._known[pointer, size]

    def finish(self) -> Memory:
        regions = [
            np.frombuffer(each, np.uint8) if isinstance(each, bytearray) else each
            for each in self._regions
        ]
        return Memory(regions, np.array(self._bases, np.int64))

    def _held(self, buffer: Any) -> int:
        if buffer.size >= _SMALL_BYTES:
            return self._add(np.frombuffer(buffer, np.uint8), buffer.size)
        if self._slab_base < 0 or len(self._slab) + buffer.size > _SLAB_BYTES:
            self._slab = bytearray()
            self._slab_base = self._add(self._slab, _SLAB_BYTES)
        address = self._slab_base + len(self._slab)
        self._slab += memoryview(buffer)
        return address

    def _add(self, region: Array | MappedFile | bytearray, size: int) -> int:
        self._regions.append(region)
        self._bases.append(self._bases[-1] + size)
        return self._bases[-2]


class FileRanges:
    """An open file whose bytes are fetched as they are asked for. An address is an offset in it."""

    def __init__(self, handle: Any, first: int, stop: int) -> None:
        """Only the bytes from `first` to `stop` may be asked for."""
        self._handle, self._first, self._stop = handle, first, stop

    def values(self, starts: Array, dtype: Any) -> Array:
        return self._fetched(starts, starts + np.dtype(dtype).itemsize).values(starts, dtype)

    def ranges(self, starts: Array, sizes: Array) -> Array:
        return self._fetched(starts[sizes > 0], (starts + sizes)[sizes > 0]).ranges(starts, sizes)

    def _fetched(self, starts: Array, stops: Array) -> Memory:
        if not len(starts):
            return Memory([], np.zeros(1, np.int64))
        if starts.min() < self._first or stops.max() > self._stop or (stops < starts).any():
            raise OutOfBounds
        order = np.argsort(starts, kind="stable")
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        is_apart = starts[1:] > stops[:-1] + _GAP_BYTES
        firsts, lasts = starts[np.append(True, is_apart)], stops[np.append(is_apart, True)]
        spans = zip(firsts.tolist(), lasts.tolist(), strict=True)
        data = [self._handle.read_at(last - first, first) for first, last in spans]
        return Memory(
            [np.frombuffer(each, np.uint8) for each in data], np.append(firsts, lasts[-1])
        )
