"""Detection of a file that has changed since its feed was built, even if its size has not.

A file's stamp (its inode and times, or its ETag) costs next to nothing to check. A file that was
written or replaced has a new time of modification, inode or ETag, which is an error unless its
whole content was recorded and is the same. A new time of change alone comes from `chmod`, `chown`
or a link, and is an error only if a sample of the content differs.

Another node may have its own copies of the files, with stamps of their own. A process there
compares the samples, and then holds each file to the stamp that it first saw.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from raydata_feed.errors import DataError
from raydata_feed.storage import mounts
from raydata_feed.storage.file import File, each_of, written
from raydata_feed.storage.filesystems import version_of
from raydata_feed.storage.retries import retrying
from raydata_feed.storage.sampling import spread

MOST_LOCAL_FILES, MOST_REMOTE_FILES = 4096, 64
"""At most this many of a source's files are sampled."""

_LOCAL_BYTES = 32 * 2**20
"""Local files are sampled whole, if they fit an equal share of this."""
_REMOTE_BYTES = 64 * 2**10
"""Remote files are sampled whole up to this size, which takes no longer than any other request."""
_RANGE_BYTES = 4096
_SECOND = 10**9
_CLOCK_TICK = _SECOND // 50
_SLOW_SAMPLE = _SECOND // 1000
_STAMPED_AT_ONCE = 256
_INT64 = 2**63 - 1


class _Stamp(NamedTuple):
    """What storage tells of a file's version without reading it. What it does not tell is zero."""

    inode: int
    modified: int
    changed: int
    """This is when the file was last written, moved or given other attributes, in nanoseconds."""
    etag: bytes = b""
    mount: str = ""


class _Sample(NamedTuple):
    file: File
    etag: bytes
    digest: int


def watch(files: Sequence[File]) -> None:
    """Record these files, so that reading one later is an error if it has changed."""
    originals = Originals(files)
    for number, file in enumerate(files):
        file.originals, file.number = originals, number


class Originals:
    """What the files of a source were like when it was built. Each process has its own copy.

    A file that is checked must have its index among these files as its `number`.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self._node, self._built = mounts.this_node(), time.time_ns()
        chosen = spread(len(files), MOST_REMOTE_FILES)
        is_remote = any(files[number].is_remote for number in chosen)
        if not is_remote:
            chosen = spread(len(files), MOST_LOCAL_FILES)
        self._whole = _REMOTE_BYTES if is_remote else _LOCAL_BYTES // max(len(chosen), 1)
        self._sound: dict[int, _Stamp] = {}
        """It holds the stamp under which each sampled file was last found unchanged."""

        def sample(number: int) -> tuple[_Stamp, _Sample]:
            with (file := files[number]).opened_plainly() as handle:
                if _is_settled(stamp := _stamp(file, handle)):
                    self._sound[number] = stamp
                with file.open() if file.is_cached else contextlib.nullcontext(handle) as source:
                    return stamp, _Sample(file, stamp.etag, self._digest(file, source))

        found = list(map(sample, chosen[:8] if not is_remote else ()))
        # Threads only pay where each read waits, as on a network file system or a cold disk.
        is_slow = time.time_ns() - self._built > len(found) * _SLOW_SAMPLE
        found += each_of(sample, chosen[len(found) :], is_remote or is_slow)
        self._samples = {number: each for number, (_, each) in zip(chosen, found, strict=True)}
        self._mounts = {stamp.mount for stamp, _ in found}
        self._stamps = np.zeros((len(files), 3), np.int64)
        """It has the inode and the two times of each file."""
        if len(chosen) < len(files):
            self._stamps[:] = _listed_stamps(files, is_slow and not is_remote)
        for number, (stamp, _) in zip(chosen, found, strict=True):
            self._stamps[number] = stamp[:3]
        self._first_seen: dict[tuple[str, ...], NDArray[np.int64]] = {}
        """For another node, it has the stamps there, with zeros for the files not yet seen."""

    def check(self, file: File, handle: Any) -> None:
        """Raise if the file that `handle` has opened differs from the original."""
        stamp, sample = _stamp(file, handle), self._samples.get(file.number)
        original = self._original(file, stamp)
        if sample is None:
            if stamp[:3] != original[:3] and _was_written(original, stamp):
                raise written(file)
        elif stamp != self._sound.get(file.number):
            is_settled = _is_settled(stamp)
            if self._digest(file, handle) != sample.digest:
                raise DataError(
                    f"{file.path} has changed since the feed was built, or this node has another "
                    "file there; put the original back, or build the feed again to read the new one"
                )
            if file.size > self._whole and _was_written(original._replace(etag=sample.etag), stamp):
                raise written(file)
            if is_settled:
                self._sound[file.number] = stamp

    def _original(self, file: File, stamp: _Stamp) -> _Stamp:
        """Return the stamp that the file has on this node if it is unchanged."""
        built = _Stamp(*self._stamps[file.number].tolist())
        if (node := mounts.this_node()) == self._node or not _is_mounted(file.filesystem):
            return built
        if node not in self._first_seen:
            self._first_seen[node] = self._sampled_stamps()
        seen = self._first_seen[node][file.number]
        if not seen.any():
            seen[:] = stamp[:3]
        first = _Stamp(*seen.tolist())
        # Storage that the building node saw too has the same times of modification here, although
        # its inodes may differ. So has a disk of that node which this one mounts.
        is_common = stamp.mount in self._mounts or first.changed > self._built
        if is_common and mounts.is_shared(stamp.mount):
            return first._replace(modified=built.modified)
        return first

    def _sampled_stamps(self) -> NDArray[np.int64]:
        """Return the stamps that the sampled files have now, and zeros for the other files."""
        stamps = np.zeros(self._stamps.shape, np.int64)
        for number, sample in self._samples.items():
            if not sample.file.is_remote:
                stamps[number] = _listed_stamp(sample.file)
        return stamps

    def _digest(self, file: File, handle: Any) -> int:
        ranges = [(file.size, 0)] if file.size else []
        if file.size > self._whole:
            last = file.size - _RANGE_BYTES
            ranges = [(_RANGE_BYTES, offset) for offset in (0, last // 2, last)]
        data = b"".join(retrying(partial(handle.read_at, *each)) for each in ranges)
        return xxhash.xxh3_64_intdigest(data)


def _was_written(old: _Stamp, new: _Stamp) -> bool:
    """Tell whether the stamps show that a file was written, touched or replaced between them."""
    if old.etag and new.etag:
        return old.etag != new.etag
    # An object store gives milliseconds in a listing, and whole seconds in a header.
    unit = 1 if old.modified % _SECOND and new.modified % _SECOND else _SECOND
    if old.modified and new.modified and old.modified // unit != new.modified // unit:
        return True
    # A replacement has a new time of change too. Without one, the same file has a new number.
    return old.inode != new.inode and old.changed != new.changed and mounts.keeps_inodes(new.mount)


def _stamp(file: File, handle: Any) -> _Stamp:
    if not file.is_remote:
        status = os.fstat(handle.fileno())
        return _Stamp(*_numbers(status), b"", mounts.mount_kind(status.st_dev))
    etag, modified = version_of(file.filesystem, file.path, handle)
    return _Stamp(0, modified, modified, etag)


def _numbers(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino & _INT64, status.st_mtime_ns & _INT64, status.st_ctime_ns & _INT64


def _listed_stamp(file: File) -> tuple[int, int, int]:
    """Return a file's inode and times without opening it. A failure is left to its reading."""
    if file.is_remote:
        return 0, file.modified or 0, file.modified or 0
    with contextlib.suppress(OSError):
        return _numbers(os.stat(file.path))
    return 0, 0, 0


def _listed_stamps(files: Sequence[File], in_threads: bool) -> NDArray[np.int64]:
    def some(start: int) -> list[tuple[int, int, int]]:
        return list(map(_listed_stamp, files[start : start + _STAMPED_AT_ONCE]))

    groups = each_of(some, range(0, len(files), _STAMPED_AT_ONCE), in_threads)
    return np.fromiter(chain.from_iterable(groups), np.dtype((np.int64, 3)), len(files))


def _is_mounted(filesystem: Any) -> bool:
    """Tell whether a file system is the node's own tree of folders, perhaps inside a wrapper."""
    if filesystem.type_name == "subtree":
        return _is_mounted(filesystem.base_fs)
    return "local" in filesystem.type_name


def _is_settled(stamp: _Stamp) -> bool:
    """Tell whether any later write must change the stamp. One in the same clock tick does not."""
    if stamp.etag or not stamp.changed:
        return bool(stamp.etag)
    tick = _CLOCK_TICK if stamp.changed % _SECOND else 2 * _SECOND
    return abs(time.time_ns() - stamp.changed) > tick
