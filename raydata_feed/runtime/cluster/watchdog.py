"""Notices processes that have stopped answering, and tells them from those that are only busy.

Each of Ray's processes has a gRPC server, whose native threads greet a new connection. They do so
while user code runs, also if that holds the GIL, but not while the process is frozen. Silence is
counted in rounds of the watchdog and not by the clock, so none passes while a job is suspended.
"""

import errno
import queue
import socket
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

ROUND_SECONDS = 2.0
SILENT_ROUNDS = 10
"""A process is given up when a check has had no answer for this many rounds."""
_QUIET_ROUNDS = 3
"""A process is checked only when it has given no sign of life for this many rounds."""
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

Address = tuple[str, int]


class HealthCheck(Protocol):
    def is_answered(self) -> bool:
        """Return at once whether an answer has come. An `OSError` means that none will."""


class PortCheck:
    """A check that opens a new connection to a gRPC server, and waits for its greeting."""

    def __init__(self, address: Address) -> None:
        family, kind, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        self._socket, self._has_spoken = socket.socket(family, kind), False
        weakref.finalize(self, self._socket.close)
        self._socket.setblocking(False)
        with suppress(BlockingIOError):
            self._socket.connect(target)

    def is_answered(self) -> bool:
        try:
            self._socket.recv(1)
        except ConnectionResetError:
            return True
        except BlockingIOError:
            if not self._has_spoken:  # A server with TLS waits for this, and then hangs up.
                with suppress(BlockingIOError):
                    self._has_spoken = bool(self._socket.send(HTTP2_PREFACE))
            return False
        return True


def answers(address: Address) -> bool:
    """Wait for a gRPC server's greeting, for as long as a watchdog would."""
    with suppress(OSError):
        health_check = PortCheck(address)
        for _ in range(100 * SILENT_ROUNDS):
            time.sleep(ROUND_SECONDS / 100)
            if health_check.is_answered():
                return True
    return False


class Watch:
    """It tracks whether one process answers, for as long as somebody keeps this object."""

    def __init__(
        self,
        health_check: Callable[[], HealthCheck | None],
        on_loss: Callable[[str], None],
        *,
        may_return: bool = True,
        seconds: float | None = None,
    ) -> None:
        """`health_check` gives None while there is no process yet. `on_loss` gets the cause.

        Unless the process `may_return`, a closed port is its end. `seconds` replaces the usual
        limit of its silence.
        """
        self._new_check, self._on_loss = health_check, on_loss
        self._may_return, self._seconds = may_return, seconds
        self._health_check: HealthCheck | None = None
        self._quiet = 0
        self.is_finished = False

    def note_alive(self) -> None:
        """Take note of a sign of life, which saves a check."""
        self._quiet = 0

    def check(self) -> None:
        """Count one round, and check the process if it has been quiet."""
        self._quiet += 1
        try:
            if self._health_check and self._health_check.is_answered():
                self.note_alive()
            if self._quiet < _QUIET_ROUNDS:
                self._health_check = None
            elif self._health_check is None:
                self._health_check = self._new_check()
                self._quiet = self._quiet if self._health_check else _QUIET_ROUNDS
        except OSError as error:
            self._health_check = None
            if error.errno in (errno.EMFILE, errno.ENFILE):  # The fault is this process's own.
                self.note_alive()
            elif error.errno == errno.ECONNREFUSED and not self._may_return:
                return self._end("has died")
        silence = (self._quiet - _QUIET_ROUNDS) * ROUND_SECONDS
        if silence >= (self._seconds or SILENT_ROUNDS * ROUND_SECONDS):
            self._end(f"has not answered for {silence:.0f} s")

    def _end(self, event: str) -> None:
        self.is_finished, self._health_check = True, None
        self._on_loss(event)


class Watchdog:
    """It checks all of a session's watches once in each round, on the thread that calls `run`."""

    def __init__(self) -> None:
        self._new: queue.SimpleQueue[weakref.ref[Watch]] = queue.SimpleQueue()

    def add(self, watch: Watch) -> Watch:
        self._new.put(weakref.ref(watch))
        return watch

    def run(self, goes_on: Callable[[], bool]) -> None:
        watches: list[weakref.ref[Watch]] = []
        while goes_on():
            while not self._new.empty():
                watches.append(self._new.get())
            watches = [watch for watch in watches if _check(watch())]
            time.sleep(ROUND_SECONDS)


def _check(watch: Watch | None) -> bool:
    """Check the watch, and return whether it goes on."""
    if watch is None or watch.is_finished:
        return False
    watch.check()
    return True
