"""A teacher's end of the connection: queues that one student at a time calls for.

A call is `[student, name, number, argument]`, and its reply `[status, value]`. One that cannot be
served within `POLL_SECONDS` is told to come again, so that neither side ever waits unseen.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import raydata_feed as rf
from raydata_feed.compat.pantheon._knowledge import Header
from raydata_feed.compat.pantheon._messages import LARGEST_MESSAGE, pack, unpack
from raydata_feed.errors import FeedTimeoutError
from raydata_feed.wire.server import Server

POLL_SECONDS = 1.0
TAKEOVER_SECONDS = 5.0
"""A student that has been silent so long gives way to another."""
DONE, AGAIN, BUSY, REFUSED, ENDED = "done", "again", "busy", "refused", "ended"

_DEAD_SECONDS = 30.0
_GRACE_SECONDS = 3.0
"""For the student to learn that the teacher ends."""
_IDLE_SECONDS = 30.0
"""For the teacher to start another service, once a student asks for a pass too many."""
_MOST_MESSAGES = 100
_MOST_REPLY_BYTES = 16 * 2**20
_Reply = tuple[str, Any]
_log = logging.getLogger("raydata_feed")


class Post:
    def __init__(self, host: str, port: int, timeout: float) -> None:
        self._timeout, self._changed = timeout, threading.Condition()
        self._student: str | None = None
        self._heard, self._has_met, self._has_died = 0.0, False, False
        self._replies: dict[str, tuple[int, _Reply]] = {}
        """The latest for each name, since a client repeats a call when its connection breaks."""
        self._inbox: deque[bytes] = deque()
        self._outbox: deque[bytes] = deque()
        self._records: deque[bytes | None] = deque()
        """Of the open pass. None is its end."""
        self._asked = self._served = 0
        self._open_pass: int | None = None
        self._names: list[str] | None = None
        self._header: Header | None = None
        self._idle_since, self._failure, self._is_closed = math.inf, "", False
        self._server = Server(host, port, self._answer, LARGEST_MESSAGE + 1024)
        self.address = self._server.address.removeprefix("tcp://")

    def meet(self) -> None:
        with self._changed:
            self._wait(lambda: self._has_met, "came")

    def send(self, message: bytes) -> None:
        with self._changed:
            self._wait(lambda: len(self._outbox) < _MOST_MESSAGES, "took a message")
            self._require_student()
            self._outbox.append(message)
            self._changed.notify_all()

    def recv(self) -> bytes:
        with self._changed:
            self._wait(lambda: self._inbox or not self._student, "sent a message")
            if not self._inbox:
                self._require_student()
            self._changed.notify_all()
            return self._inbox.popleft()

    def offer(self, names: list[str], header: Header | None = None) -> None:
        """The names are known at once, and the header after the first batch."""
        with self._changed:
            self._names, self._header = names, header
            self._idle_since, self._failure = math.inf, ""
            self._changed.notify_all()

    def serve(self, records: Iterable[bytes], most: int, is_last: bool) -> None:
        """The next pass that a student asks for, until its end or until the student leaves it."""
        with self._changed:
            self._wait(lambda: self._asked > self._served, "asked for a pass", is_patient=True)
            self._served += 1
        records, is_open = iter(records), True
        while is_open and self._has_room(most):
            record = next(records, None)
            with self._changed:
                if self._open_pass == self._served:
                    self._records.append(record)
                    self._changed.notify_all()
            is_open = record is not None
        if not self._has_room(1) and self._has_died:
            if is_last:
                self._require_student()
            _log.warning("The student of %s died, which ends its pass.", self.address)

    def rest(self, error: BaseException | None = None) -> None:
        failure = "" if error is None else f"failed with {type(error).__name__}: {error}"[:2000]
        with self._changed:
            self._idle_since, self._failure = time.monotonic(), failure
            self._changed.notify_all()

    def close(self, error: BaseException | None) -> None:
        """The student first gets the messages that wait, or the error; and then word of the end."""
        if error is not None:
            self.rest(error)
        try:
            with self._changed:
                self._wait(lambda: not self._outbox or self._failure, "took the last messages")
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._student, _GRACE_SECONDS)
            self._server.close()

    def _has_room(self, most: int) -> bool:
        """False if the student has left the pass."""
        with self._changed:
            self._wait(
                lambda: self._open_pass != self._served or len(self._records) < most,
                "took its knowledge",
                is_patient=True,
            )
            return self._open_pass == self._served

    def _wait(self, is_ready: Callable[[], Any], what: str, is_patient: bool = False) -> None:
        """`is_patient` is for a student that trains, which may take as long as it lives."""
        since = time.monotonic()
        while not is_ready():
            now = time.monotonic()
            if self._is_closed:
                raise rf.TeacherError(f"the teacher at {self.address} was closed")
            if (
                self._student
                and now > self._heard + min(self._timeout, _DEAD_SECONDS) + POLL_SECONDS
            ):
                self._drop(has_died=True)
            elif is_patient and self._student:
                since = now
            elif now > since + self._timeout:
                raise FeedTimeoutError(
                    f"no student of {self.address} {what} within timeout={self._timeout:g} s"
                )
            self._changed.wait(0.1)

    def _require_student(self) -> None:
        if not self._student:
            fate = "has died, or no longer answers" if self._has_died else "has left"
            raise rf.TeacherError(f"the student of {self.address} {fate}")

    def _drop(self, has_died: bool) -> None:
        self._student, self._open_pass, self._has_died = None, None, has_died
        self._outbox.clear()
        self._replies.clear()

    def _answer(self, slots: list[Any]) -> list[Any]:
        student, name, number, argument = unpack(slots[0].data)
        deadline = time.monotonic() + POLL_SECONDS
        with self._changed:
            while (reply := self._reply(student, name, number, argument))[0] == AGAIN:
                if (seconds := deadline - time.monotonic()) <= 0:
                    break
                self._changed.wait(seconds)
            self._changed.notify_all()
        return [np.frombuffer(pack(list(reply)), np.uint8)]

    def _reply(self, student: str, name: str, number: int, argument: Any) -> _Reply:
        if name == "hello" and student != self._student:
            if self._is_closed:
                return AGAIN, None
            if self._student and time.monotonic() < self._heard + TAKEOVER_SECONDS:
                return BUSY, None
            self._drop(has_died=False)
            self._student, self._has_met = student, True
        if student != self._student:
            return ENDED, "has taken this student for dead, or was started anew"
        self._heard = time.monotonic()
        if (earlier := self._replies.get(name)) and earlier[0] == number:
            return earlier[1]
        if self._is_closed and name != "bye":
            return ENDED, self._failure or "has ended"
        if (reply := self._serve_call(name, argument))[0] == DONE:
            self._replies[name] = number, reply
        return reply

    def _serve_call(self, name: str, argument: Any) -> _Reply:
        match name:
            case "hello":
                return DONE, None
            case "bye":
                self._drop(has_died=False)
                return DONE, None
            case "send" if len(self._inbox) < _MOST_MESSAGES:
                self._inbox.append(argument)
                return DONE, None
            case "recv" if self._outbox:
                return DONE, self._outbox.popleft()
            case "names" if self._names is not None:
                return DONE, self._names
            case "header" if self._header is not None and self._served >= argument:
                return DONE, vars(self._header)
            case "begin":
                self._open_pass = self._asked = self._asked + 1
                self._records.clear()
                return DONE, self._asked
            case "leave":
                self._open_pass = None if argument == self._open_pass else self._open_pass
                return DONE, None
            case "take" if argument != self._open_pass:
                return REFUSED, "has gone on to another pass"
            case "take" if self._records:
                return DONE, self._taken()
            case "names" | "header" | "take" if self._failure:
                return REFUSED, self._failure
            case "header" if time.monotonic() > self._idle_since + _IDLE_SECONDS:
                return REFUSED, "has served all its passes; raise its times="
        return AGAIN, None

    def _taken(self) -> list[bytes | None]:
        taken: list[bytes | None] = []
        size = 0
        while self._records and (
            not taken or size + len(self._records[0] or b"") < _MOST_REPLY_BYTES
        ):
            taken.append(self._records.popleft())
            size += len(taken[-1] or b"")
        return taken
