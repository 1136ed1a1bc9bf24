"""A student's end of the connection to an online teacher."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np

import raydata_feed as rf
from raydata_feed.compat.pantheon import _post
from raydata_feed.compat.pantheon._knowledge import Header, Rows, Stream, decode
from raydata_feed.compat.pantheon._messages import pack, unpack
from raydata_feed.errors import FeedTimeoutError
from raydata_feed.wire.client import Client, tcp_address

_AWAITED = {
    "send": "took no message",
    "recv": "sent no message",
    "names": "started no knowledge service",
    "header": "had no first batch to describe",
    "begin": "began no pass",
    "leave": "ended no pass",
    "take": "gave no knowledge",
}


class Line:
    """Each kind of call has a socket of its own, so that none waits behind another."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address, self._timeout = tcp_address(address), timeout
        self.name = f"the teacher at {self._address.removeprefix('tcp://')}"
        self._student, self._numbers = secrets.token_hex(16), count()
        self._sockets = {name: (threading.Lock(), self._client(timeout)) for name in _AWAITED}
        self._gone: str | None = "has not been met"
        self._header: Header | None = None

    def open(self) -> None:
        """Waits for the teacher, which may start later."""
        began, busy_since, client = time.monotonic(), None, self._client(0)
        while True:
            with suppress(FeedTimeoutError):
                if (status := self._exchange(client, "hello")[0]) == _post.DONE:
                    break
                if status == _post.BUSY:
                    busy_since = busy_since or time.monotonic()
                    time.sleep(0.2)
            now = time.monotonic()
            is_late = now > began + self._timeout
            if busy_since and (is_late or now > busy_since + _post.TAKEOVER_SECONDS + 1):
                raise rf.TeacherError(
                    f"{self.name} has another student; to share a model, use rf.Teacher.serve"
                )
            if is_late:
                raise FeedTimeoutError(
                    f"{self.name} was not reached in timeout={self._timeout:g} s"
                )
        self._gone = None
        threading.Thread(target=self._beat, name="raydata_feed beats", daemon=True).start()

    def close(self) -> None:
        if self._gone is None:
            self._gone = "is no longer connected, since this student was closed"
            self._say_bye()

    def call(self, name: str, argument: Any = None, left: threading.Event | None = None) -> Any:
        """Once `left` is set, it waits no more."""
        (turn, client), deadline = self._sockets[name], time.monotonic() + self._timeout
        while left is None or not left.is_set():
            with turn:
                if self._gone:
                    raise rf.TeacherError(f"{self.name} {self._gone}")
                try:
                    status, value = self._exchange(client, name, argument)
                except (FeedTimeoutError, rf.TeacherError) as error:
                    status, value = _post.ENDED, f"has died, or does not answer: {error}"
                    self._gone = self._gone or value
            if status == _post.DONE:
                return value
            if status != _post.AGAIN:
                raise rf.TeacherError(f"{self.name} {value}")
            if time.monotonic() > deadline:
                raise FeedTimeoutError(
                    f"{self.name} {_AWAITED[name]} within timeout={self._timeout:g} s"
                )
        raise rf.TeacherError("the pass was left")

    def names(self) -> list[str]:
        return list(self.call("names"))

    def header(self, number: int = 0, left: threading.Event | None = None) -> Header:
        """Of that pass, since a teacher may run one service after another; or else the latest."""
        if number or self._header is None or not self._gone:
            told = self.call("header", number, left)
            self._header = Header.parse(told["description"], told["inputs"], self.name)
        return self._header

    def begin(self, left: threading.Event) -> Stream:
        number = self.call("begin")
        header = cache(partial(self.header, number, left))
        return Stream(header, self._rows(number, header, left), partial(self._leave, number))

    def _leave(self, number: int) -> None:
        with suppress(rf.FeedError):
            self.call("leave", number)

    def _rows(
        self, number: int, header: Callable[[], Header], left: threading.Event
    ) -> Iterator[Rows]:
        while True:
            for record in self.call("take", number, left):
                if record is None:
                    return
                yield decode(record, header(), f"a batch from {self.name}")

    def _client(self, seconds: float) -> Client:
        return Client(self._address, seconds + 2 * _post.POLL_SECONDS)

    def _exchange(self, client: Client, name: str, argument: Any = None) -> list[Any]:
        request = pack([self._student, name, next(self._numbers), argument])
        return list(unpack(client([np.frombuffer(request, np.uint8)])[0].data))

    def _beat(self) -> None:
        """The teacher holds each beat for a moment, and answers at once when it ends."""
        client = self._client(self._timeout)
        while self._gone is None:
            try:
                status, why = self._exchange(client, "beat")
            except (FeedTimeoutError, rf.TeacherError) as error:
                self._gone = self._gone or f"has died, or does not answer: {error}"
                return
            if status == _post.ENDED and self._gone is None:
                self._gone = why
                for turn, _ in self._sockets.values():  # Replies on their way must arrive first.
                    with turn:
                        pass
                self._say_bye()

    def _say_bye(self) -> None:
        with suppress(rf.FeedError):
            self._exchange(Client(self._address, _post.POLL_SECONDS), "bye")
