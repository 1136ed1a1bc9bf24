"""`RangeReader`, which gathers many small ranges of numbers from files, where those lie."""

import contextlib
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydata_feed.errors import DataError
from raydata_feed.primitives.batch_memory import new_array
from raydata_feed.primitives.timing import STORAGE, meter
from raydata_feed.storage import guarded_copy
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.retries import retrying

Ints = NDArray[np.int64]

MOST_MAPPED_FILES = 16_384
"""This is a quarter of the mappings that Linux allows a process by default."""
MOST_KEPT_BYTES = 128 * 2**20
_LOCAL_GAP, _REMOTE_GAP = 2**10, 2**14
"""Ranges that lie this close together are read as one."""
_REQUEST_BYTES = 8 * 2**20
_REMOTE_TASKS = 16
_SECOND = 10**9


class _Mapping(NamedTuple):
    buffer: Any
    address: int
    stamp: tuple[int, ...]
    """While the path has this stamp, it is the mapped file, and that is unchanged."""


class _Request(NamedTuple):
    """One read of a file, and the ranges in it as (offset in the read, size, offset in result)."""

    number: int
    offset: int
    size: int
    ranges: list[list[int]]


class RangeReader:
    """It reads ranges of some files, and raises if a file that it has read from has changed.

    Local files are mapped if the memory can hold them, together with all others that the process
    has mapped in this way. Otherwise each range is one read, so that the disk reads nothing else
    and the page tables stay small. No descriptor stays open either way.

    With `keeps_remote`, remote files are fetched whole and kept, if they are small.
    """

    def __init__(self, files: Sequence[File], keeps_remote: bool = False) -> None:
        self._files, self._keeps_remote = files, keeps_remote
        self._is_remote = any(file.is_remote for file in files)
        self._mappings: dict[int, _Mapping] = {}
        self._kept: dict[int, bytes] = {}
        self._holds_files: bool | None = None
        """Whether it maps its files, or keeps them if they are remote. The first read decides."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeReader, (self._files, self._keeps_remote)

    def read(
        self,
        numbers: Ints,
        offsets: Ints,
        counts: Ints,
        stored: np.dtype[Any],
        dtype: np.dtype[Any],
    ) -> NDArray[Any]:
        """Return `counts[i]` items from byte `offsets[i]` of file `numbers[i]`, for each i, joined.

        The items are of type `stored`, and are converted to `dtype`. No range may leave its file.
        """
        if not (total := int(counts.sum())):
            return np.zeros(0, dtype)
        ranges = _joined(numbers, offsets, counts * stored.itemsize)
        if self._holds_files is None:
            self._holds_files = False  # Or another thread could claim the room a second time.
            self._holds_files = self._claim_room()
        if self._holds_files and not self._is_remote:
            with meter().timed(STORAGE):
                if self._copy_mapped(*ranges, stored, out := new_array((total,), dtype)):
                    return out
        data = np.empty(total * stored.itemsize, np.uint8)
        requests = _requests(*ranges, _REMOTE_GAP if self._is_remote else _LOCAL_GAP)
        (self._read_remote if self._is_remote else self._read_local)(requests, data.data)
        return data.view(stored).astype(dtype, copy=False)

    def _claim_room(self) -> bool:
        nbytes = sum(file.size for file in self._files)
        if self._is_remote:
            wanted = Counter(kept=nbytes)
            fits = self._keeps_remote and _held["kept"] + nbytes <= MOST_KEPT_BYTES
        else:
            wanted = Counter(mapped=nbytes, files=len(self._files))
            fits = _held["files"] + len(self._files) <= MOST_MAPPED_FILES
            fits = fits and _held["mapped"] + nbytes <= _most_mapped_bytes()
        if fits:
            _held.update(wanted)
            weakref.finalize(self, _held.subtract, wanted)
        return fits

    def _copy_mapped(
        self, numbers: Ints, offsets: Ints, sizes: Ints, stored: np.dtype[Any], out: NDArray[Any]
    ) -> bool:
        """Fill `out`, or return False. Plain reads then find out what is wrong, if anything is."""
        used, owners = np.unique(numbers, return_inverse=True)
        mappings = {}
        for number in used.tolist():
            if (mapping := self._mappings.get(number) or self._map(number)) is None:
                return False
            mappings[number] = mapping
        addresses = np.array([mapping.address for mapping in mappings.values()])
        try:
            guarded_copy.copy_ranges(addresses[owners] + offsets, sizes, stored, out)
        except OSError:
            self._stop_mapping()
            return False
        changed = [n for n, each in mappings.items() if _stamp(self._files[n].path) != each.stamp]
        for number in changed:
            self._mappings.pop(number, None)
        return not changed

    def _map(self, number: int) -> _Mapping | None:
        with (file := self._files[number]).opened_plainly() as handle:
            if not _is_settled(stamp := _stamp(handle.fileno())):
                return None
            _check(file, handle)
        try:
            # Unlike Python's own, this mapping holds no file descriptor.
            with pa.memory_map(file.path) as mapped:
                buffer = mapped.read_buffer()
        except (OSError, MemoryError):
            buffer = None
        if buffer is None or buffer.size != file.size:
            self._stop_mapping()
            return None
        mapping = self._mappings[number] = _Mapping(buffer, buffer.address, stamp)
        return mapping

    def _stop_mapping(self) -> None:
        self._holds_files, self._mappings = False, {}

    def _read_local(self, requests: list[_Request], out: memoryview) -> None:
        by_file = self._by_file(requests)
        with meter().timed(STORAGE):
            for file, own in by_file if len(requests) > 1 else ():
                _announce(file, own)
            for file, own in by_file:
                with file.opened_plainly() as handle:
                    retrying(partial(_fill, file, partial(_read_at, handle), own, out))
                    _check(file, handle)

    def _read_remote(self, requests: list[_Request], out: memoryview) -> None:
        def fetch(task: tuple[File, list[_Request]]) -> None:
            file, own = task
            if not self._holds_files:
                with file.open() as handle:
                    return _fill(file, handle.read_at, own, out)
            if (data := self._kept.get(own[0].number)) is None:
                with file.open() as handle:
                    data = handle.read_at(file.size, 0)
                self._kept[own[0].number] = data
            return _fill(file, lambda size, offset: data[offset : offset + size], own, out)

        # Each task ends with a request that checks its file, so there are no more than run at once.
        step = len(requests) if self._holds_files else -(-len(requests) // _REMOTE_TASKS)
        tasks = [
            (file, own[start : start + step])
            for file, own in self._by_file(requests)
            for start in range(0, len(own), step)
        ]
        list(each_of(fetch, tasks, any(own[0].number not in self._kept for _, own in tasks)))

    def _by_file(self, requests: list[_Request]) -> list[tuple[File, list[_Request]]]:
        groups = groupby(requests, attrgetter("number"))
        return [(self._files[number], list(own)) for number, own in groups]


_held: Counter[str] = Counter()
"""It counts what the process's readers may map and keep, since they share the limits."""


def _most_mapped_bytes() -> int:
    if not guarded_copy.IS_AVAILABLE:
        return 0
    import resource

    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return 0  # Mappings would use up the addresses that the program needs for its memory.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _stamp(file: str | int) -> tuple[int, ...]:
    try:
        status = os.stat(file)
    except OSError:
        return (0,)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_settled(stamp: tuple[int, ...]) -> bool:
    """Tell whether any later write must change the stamp. One in the same clock tick does not."""
    tick = _SECOND // 50 if stamp[-1] % _SECOND else 2 * _SECOND
    return abs(time.time_ns() - stamp[-1]) > tick


def _check(file: File, handle: Any) -> None:
    if file.originals:
        file.originals.check(file, handle)


def _joined(numbers: Ints, offsets: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the ranges without the empty ones, and with each joined to one that it continues."""
    if not sizes.all():
        numbers, offsets, sizes = (each[sizes > 0] for each in (numbers, offsets, sizes))
    is_new = (offsets[1:] != offsets[:-1] + sizes[:-1]) | (numbers[1:] != numbers[:-1])
    if is_new.all():
        return numbers, offsets, sizes
    firsts = np.flatnonzero(np.append(True, is_new))
    return numbers[firsts], offsets[firsts], np.add.reduceat(sizes, firsts)


def _requests(numbers: Ints, offsets: Ints, sizes: Ints, gap: int) -> list[_Request]:
    """Return the reads that cover the ranges, in the order of files and offsets."""
    order = np.lexsort((offsets, numbers))
    targets = (np.cumsum(sizes) - sizes)[order]
    numbers, offsets, sizes = numbers[order], offsets[order], sizes[order]
    ends = offsets + sizes
    is_new = (numbers[1:] != numbers[:-1]) | (offsets[1:] > ends[:-1] + gap)
    is_new |= np.diff(offsets // _REQUEST_BYTES) != 0
    bounds = np.flatnonzero(np.concatenate([[True], is_new, [True]]))
    starts, stops = offsets[bounds[:-1]], np.maximum.reduceat(ends, bounds[:-1])
    ranges = np.stack([offsets - starts.repeat(np.diff(bounds)), sizes, targets], axis=1).tolist()
    own: Iterator[list[list[int]]] = (ranges[a:b] for a, b in pairwise(bounds.tolist()))
    columns = numbers[bounds[:-1]].tolist(), starts.tolist(), (stops - starts).tolist()
    return list(map(_Request, *columns, own))


def _announce(file: File, requests: list[_Request]) -> None:
    """Have the disk work on all the requests at once. Failures are left to the reads."""
    if not hasattr(os, "posix_fadvise"):
        return
    with contextlib.suppress(OSError):
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            for request in requests:
                os.posix_fadvise(descriptor, request.offset, request.size, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(descriptor)


def _read_at(handle: Any, size: int, offset: int) -> bytes:
    """Read with one system call, where that is enough."""
    data = os.pread(handle.fileno(), size, offset)
    return data if len(data) == size else handle.read_at(size, offset)


def _fill(
    file: File, read_at: Callable[[int, int], bytes], requests: list[_Request], out: memoryview
) -> None:
    for _, offset, size, ranges in requests:
        if len(data := read_at(size, offset)) < size:
            raise DataError(
                f"{file.path} ends before byte {offset + size}, but had {file.size} bytes when the "
                "feed was built; put the original back, or build the feed again"
            )
        for start, length, target in ranges:
            out[target : target + length] = data[start : start + length]
