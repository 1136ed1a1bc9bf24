"""How many readers a pool has by default, and how many bytes they may make ahead."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from raydata_feed.runtime.cluster import placement
from raydata_feed.runtime.cluster.calls import Cluster, Node
from raydata_feed.runtime.cluster.resources import Resources
from raydata_feed.scheduler.budgets import RANK_BUDGET
from raydata_feed.worker.worker import Summary

FIRST_READERS = 8
"""A pool of the default size starts with at most this many readers."""
_MOST_READERS = 128
_BUSY_SHARE, _BUSY_SECONDS = 0.8, 1.0
_WORKING_BYTES = 2**28
"""A reader is taken to need this much beyond the memory that it has reported."""
_MEMORY_SHARE, _STORE_SHARE = 1 / 2, 1 / 4
_READER_BUDGET = 128 * 2**20


class Growth:
    """It doubles a pool for as long as the readers are busy, so a cheap feed starts few of them."""

    def __init__(
        self, most: int, memory: int | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """The pool gets at most `most` readers, which may use half of `memory` bytes."""
        self._most, self._clock = most, clock
        self._memory = math.inf if memory is None else memory * _MEMORY_SHARE
        self._reader_bytes = 0
        self.restart()

    def restart(self) -> None:
        """Measure from now on, as is due when another reader has become ready."""
        self._since, self._busy_seconds, self._tasks = self._clock(), 0.0, 0

    def size_after(self, summary: Summary, size: int) -> int:
        """Return the size that a pool of `size` ready readers should have after this task."""
        self._reader_bytes = max(self._reader_bytes, summary.reader_bytes)
        self._busy_seconds += summary.seconds
        self._tasks += 1
        # A task counts only when it ends, so slow ones need a longer measurement.
        if (seconds := self._clock() - self._since) < _BUSY_SECONDS or self._tasks < size:
            return size
        is_busy = self._busy_seconds >= _BUSY_SHARE * size * seconds
        self.restart()
        fitting = self._memory / (self._reader_bytes + _WORKING_BYTES)
        return max(size, int(min(2 * size, self._most, fitting))) if is_busy else size


def most_readers(cluster: Cluster, nodes: list[Node], resources: Resources, pools: int) -> int:
    """Return one reader for each core or, if readers hold resources, half as many as fit.

    That number is divided among `pools` ranks of this machine, which each have readers.
    """
    count = sum(node.total.get("CPU", 0) for node in nodes)
    if resources.held:
        count = sum(placement.room(resources, node.free) for node in nodes) / 2
    if cluster.is_embedded and hasattr(os, "sched_getaffinity"):
        # Ray heeds a container's quota, but not the cores to which a job scheduler binds a job.
        count = min(count, len(os.sched_getaffinity(0)))
    return max(1, min(int(count / pools), _MOST_READERS))


def default_budget(readers: int, ranks: int, store_bytes: int) -> int:
    """Return the bytes that keep those readers and ranks busy, within a quarter of the store.

    `store_bytes` is 0 if it is not known.
    """
    wanted = RANK_BUDGET * ranks + _READER_BUDGET * max(readers - 2, 0)
    return min(wanted, int(store_bytes * _STORE_SHARE) or wanted)


def store_bytes(cluster: Cluster, nodes: list[Node], readers: int) -> int:
    """Return the size of the object stores that hold the readers' blocks, or 0 if it is unknown."""
    sizes = sorted(filter(None, (node.total.get("object_store_memory", 0) for node in nodes)))
    # A driver's blocks all come to its own node. A service, which is no driver, has no size here.
    return int(min(filter(None, (sum(sizes[:readers]), cluster.store_bytes)), default=0))


def private_bytes() -> int:
    """Return this process's resident memory without shared pages, or 0 if that is unknown."""
    with suppress(OSError):
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0
