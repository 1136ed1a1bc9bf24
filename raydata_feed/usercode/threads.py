"""The other threads of this process, which share its global random generators with user code."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER_DRAW = ("raydata_feed", "ray_")
"""The names of the library's own threads, and of Ray's, start with these."""
_LONGEST_WAIT_SECONDS = 5.0

_turn = threading.RLock()
_not_waiting: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_of_user_code: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class OtherThreads:
    """The threads that could draw random numbers, whose CPU clocks show whether they have run."""

    def __init__(self) -> None:
        self._threads = _others()
        self._ticks = self._read()

    def __bool__(self) -> bool:
        return bool(self._threads)

    def have_run(self) -> bool:
        """Tell whether any has run since the last call."""
        before, self._ticks = self._ticks, self._read()
        return self._ticks != before

    def _read(self) -> list[int]:
        return [_cpu_nanoseconds(thread) for thread in self._threads]


@contextmanager
def own_turn() -> Iterator[None]:
    """Hold a lock that keeps loaders on other threads from running user code meanwhile.

    The code that holds the lock may be waiting for this very thread. So a thread that has once
    timed out on the lock never waits for it again.
    """
    current = threading.current_thread()
    has_turn = _turn.acquire(timeout=0 if current in _not_waiting else _LONGEST_WAIT_SECONDS)
    try:
        if not has_turn:
            _not_waiting.add(current)
        earlier, others = set(threading.enumerate()), OtherThreads()
        yield
        if (new := set(threading.enumerate()) - earlier) and not others.have_run():
            _of_user_code.update(new)  # No other thread has run, so the user code started these.
    finally:
        if has_turn:
            _turn.release()


def _others() -> list[threading.Thread]:
    current = threading.current_thread()
    return [
        thread
        for thread in threading.enumerate()
        if thread is not current
        and thread not in _of_user_code
        and not thread.name.startswith(_NEVER_DRAW)
    ]


def _cpu_nanoseconds(thread: threading.Thread) -> int:
    if sys.platform != "linux" or thread.native_id is None:
        return time.monotonic_ns()  # With no clock of its own, it counts as always running.
    try:
        # `pthread_getcpuclockid` gives this id too, but may crash for a thread that has ended.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError:
        return 0


def _free_turn() -> None:
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_free_turn)
