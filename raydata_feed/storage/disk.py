"""What the caches on a node's disk share: a lock, a limit, and care not to fill the disk."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterator

DEFAULT_CACHE_BYTES = 50 * 2**30

_DISK_BLOCK = 4096
_LEFT_FREE = 2**30
_LOCK_SECONDS = 5.0


@contextlib.contextmanager
def locked(path: str) -> Iterator[int]:
    """Yield a descriptor of the file, which no other thread or process holds meanwhile.

    A process that dies lets go of it. One that is frozen makes this raise `TimeoutError`.
    """
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(errno.ETIMEDOUT, "Another process holds it", path) from None
                time.sleep(0.0005)
        try:
            yield descriptor
        finally:
            # Closing would not do, if the process has forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def taken_by(size: int) -> int:
    """Return the bytes of a disk that a file of this size takes."""
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def spare_bytes(folder: str) -> int:
    """Return how much a cache may add to the disk, which checkpoints and Ray need too."""
    usage = shutil.disk_usage(folder)
    return usage.free - min(usage.total // 20, _LEFT_FREE)


def touch(file: str | int) -> None:
    """Note that a file was used now. The disk's own clock is coarse, or another machine's."""
    now = time.time_ns()
    with contextlib.suppress(OSError):
        os.utime(file, ns=(now, now))
