"""Detection of a file that has changed since its feed was built, even if its size has not.

A file's stamp (its inode and times, or its ETag) costs next to nothing to check, and changes with
every write. It also changes when the file is touched, and differs between the copies on two nodes.
So the files are sampled when the feed is built, and a new stamp has the sample compared.

Sampling a million files would take as long as an epoch. Of a large set only some are sampled, and
they speak for the others when the whole set was touched or copied.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import xxhash

from raydata_feed.errors import DataError, StorageError
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.listing import info_of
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
_TOUCHED_TOGETHER = 60 * _SECOND
_SLOW_SAMPLE = _SECOND // 1000


class _Stamp(NamedTuple):
    """What storage tells of a file's version without reading it. Times are in nanoseconds."""

    tag: int | bytes | None
    """This is the inode, or the ETag."""
    modified: int | None
    changed: int | None
    """This is when the file was last written, moved or touched. No program can set it back."""


class _Sample(NamedTuple):
    file: File
    stamp: _Stamp
    digest: int


def watch(files: Sequence[File]) -> None:
    """Sample these files, so that reading one later is an error if it has changed."""
    originals = Originals(files)
    for file in files:
        file.originals = originals


class Originals:
    """What the files of a source were like when it was built. Each process has its own copy."""

    def __init__(self, files: Sequence[File]) -> None:
        self._count, self._built = len(files), time.time_ns()
        chosen = [files[index] for index in spread(len(files), MOST_REMOTE_FILES)]
        is_remote = any(file.is_remote for file in chosen)
        if not is_remote:
            chosen = [files[index] for index in spread(len(files), MOST_LOCAL_FILES)]
        self._whole = _REMOTE_BYTES if is_remote else _LOCAL_BYTES // max(len(chosen), 1)
        self._sound: dict[tuple[str, int | None], _Stamp] = {}
        """It holds the stamp under which each file was last found unchanged."""
        self._touched_until = 0
        """A new stamp up to this time comes from touching or copying the whole set."""
        samples = list(map(self._sample, chosen[:8] if not is_remote else ()))
        # Threads only pay where each read waits, as on a network file system or a cold disk.
        is_slow = time.time_ns() - self._built > len(samples) * _SLOW_SAMPLE
        samples += each_of(self._sample, chosen[len(samples) :], is_remote or is_slow)
        self._samples = {_key(sample.file): sample for sample in samples}
        newest = max((sample.stamp.changed or 0 for sample in samples), default=0)
        if newest > self._built:  # The storage's clock is ahead of ours.
            self._built = newest + _TOUCHED_TOGETHER

    def check(self, file: File, handle: Any) -> None:
        """Raise if the file that `handle` has opened differs from the original."""
        if (sample := self._samples.get(_key(file))) is None:
            if file.modified is not None:
                self._check_times(file, _stamp(file, handle), file.modified)
        elif (stamp := _stamp(file, handle)) != self._sound.get(_key(file)):
            self._check_content(sample, stamp, handle)

    def _sample(self, file: File) -> _Sample:
        with file.opened_plainly() as handle:
            stamp = _stamp(file, handle)
            if _is_settled(stamp):
                self._sound[_key(file)] = stamp
            return _Sample(file, stamp, self._digest(file, handle))

    def _digest(self, file: File, handle: Any) -> int:
        ranges = [(file.size, 0)] if file.size else []
        if file.size > self._whole:
            last = file.size - _RANGE_BYTES
            ranges = [(_RANGE_BYTES, offset) for offset in (0, last // 2, last)]
        data = retrying(lambda: b"".join(handle.read_at(*each) for each in ranges))
        return xxhash.xxh3_64_intdigest(data)

    def _check_content(self, sample: _Sample, stamp: _Stamp, handle: Any) -> None:
        file, is_settled = sample.file, _is_settled(stamp)
        is_partial = file.size > self._whole
        if (is_partial and _etags_differ(sample.stamp, stamp)) or (
            self._digest(file, handle) != sample.digest
        ):
            raise DataError(
                f"{file.path} has changed since the feed was built, or this node has another "
                "file there; put the original back, or build the feed again to read the new one"
            )
        if is_settled:
            self._sound[_key(file)] = stamp

    def _check_times(self, file: File, stamp: _Stamp, listed: int) -> None:
        if stamp.modified is None or stamp.changed is None:
            return
        # An object store gives milliseconds in a listing, and whole seconds in a header.
        unit = _SECOND if isinstance(stamp.tag, bytes) else 1
        if stamp.modified // unit == listed // unit and stamp.changed <= self._built:
            return
        if stamp.changed > self._touched_until:
            self._look_for_touches(file.is_remote)
        if stamp.changed > self._touched_until:
            raise DataError(
                f"{file.path} was replaced, rewritten or touched after the feed was built. Only "
                f"{len(self._samples):,} of the {self._count:,} files were sampled then, so "
                "nothing tells whether its bytes are the same; build the feed again"
            )

    def _look_for_touches(self, is_remote: bool) -> None:
        """Find out whether the whole set was touched or copied, and until when.

        Several sampled files with new stamps but their old bytes show that it was.
        """

        def touched_at(sample: _Sample) -> int | None:
            with contextlib.suppress(StorageError), sample.file.opened_plainly() as handle:
                if (stamp := _stamp(sample.file, handle)) != sample.stamp:
                    self.check(sample.file, handle)
                    return stamp.changed
            return None

        times = sorted(filter(None, each_of(touched_at, list(self._samples.values()), is_remote)))
        if len(times) > 1:
            self._touched_until = times[-2] + _TOUCHED_TOGETHER


def _key(file: File) -> tuple[str, int | None]:
    """Return a file's key. It has the listed time, since two file systems may share a path."""
    return file.path, file.modified


def _stamp(file: File, handle: Any) -> _Stamp:
    if not file.is_remote:
        status = os.fstat(handle.fileno())
        return _Stamp(status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    # Opening an object has fetched its headers already.
    headers = handle.metadata() if file.is_on_s3 else {}
    if "ETag" in headers and "Last-Modified" in headers:
        seconds = int(datetime.fromisoformat(headers["Last-Modified"].decode()).timestamp())
        return _Stamp(headers["ETag"], seconds * _SECOND, seconds * _SECOND)
    modified = info_of(file.filesystem, file.path).mtime_ns
    return _Stamp(None, modified, modified)


def _is_settled(stamp: _Stamp) -> bool:
    """Tell whether any later write must change the stamp. One in the same clock tick does not."""
    if isinstance(stamp.tag, bytes) or stamp.changed is None:
        return stamp.changed is not None
    tick = _CLOCK_TICK if stamp.changed % _SECOND else 2 * _SECOND
    return abs(time.time_ns() - stamp.changed) > tick


def _etags_differ(old: _Stamp, new: _Stamp) -> bool:
    """Tell whether two ETags prove that the bytes differ.

    An ETag is a checksum of all bytes, but it also depends on the number of uploaded parts.
    """
    if not isinstance(old.tag, bytes) or not isinstance(new.tag, bytes):
        return False
    return old.tag != new.tag and old.tag.partition(b"-")[2] == new.tag.partition(b"-")[2]
