"""Ways to wait that survive Ctrl-C and a suspended job.

A signal handler can raise between any two calls on the trainer's thread. `threading.Condition` is
written in Python, and so are `Event`, `Future` and `Thread.start`, which use it: an exception
inside them leaves a lock held for good, or turns into a `RuntimeError`. Code that runs on a
consumer's thread therefore uses only plain locks, `queue.SimpleQueue` and what is here.
"""

import _thread
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

TICK_SECONDS = 0.5
"""A waiting thread wakes this often, to check whether it should go on waiting."""
_LONGEST_GAP_SECONDS = 3.0


class Promise:
    """A result or an error that one thread sets once, and that others wait for."""

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._value: Any = None
        self._callbacks: deque[Callable[[Promise], None]] = deque()
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self, value: Any = None, error: BaseException | None = None) -> None:
        self._value, self.error, self.done = value, error, True
        self._gate.release()
        self._call_back()

    def set_by(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call the function, and set what it returns or raises."""
        try:
            value = function(*arguments)
        except BaseException as error:
            self.set(error=error)
        else:
            self.set(value)

    def wait(self, seconds: float = TICK_SECONDS) -> bool:
        """Wait for at most that long, and return whether it has been set."""
        if not self.done and self._gate.acquire(timeout=seconds):
            self._gate.release()
        return self.done

    def result(self) -> Any:
        """Wait until it has been set, and return its value or raise its error."""
        while not self.wait():
            pass
        if self.error is not None:
            raise self.error
        return self._value

    def when_done(self, callback: Callable[["Promise"], None]) -> None:
        """Call `callback` with this promise once it has been set, or now if it already has."""
        self._callbacks.append(callback)
        if self.done:
            self._call_back()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                return
            callback(self)


class Stopwatch:
    """A clock that counts the time in which this process runs. Read it about once a second.

    A longer gap between two readings means that the process was suspended, probably together with
    whatever it waits for, and so counts for little.
    """

    def __init__(self) -> None:
        self._seconds, self._read = 0.0, time.monotonic()

    def seconds(self) -> float:
        before, self._read = self._read, time.monotonic()
        self._seconds += min(self._read - before, _LONGEST_GAP_SECONDS)
        return self._seconds


def start_thread(name: str, target: Callable[..., Any], *arguments: Any) -> threading.Thread:
    """Start a daemon thread. Another thread calls its `start`, where no signal can interrupt."""
    thread = threading.Thread(None, target, f"raydata_feed {name}", arguments, daemon=True)
    started = Promise()
    _thread.start_new_thread(started.set_by, (thread.start,))
    started.result()
    return thread


def in_thread(function: Callable[..., Any], *arguments: Any) -> Promise:
    """Call the function on a thread of its own, which does not keep the program from exiting."""
    promise = Promise()
    _thread.start_new_thread(lambda: promise.set_by(function, *arguments), ())
    return promise
