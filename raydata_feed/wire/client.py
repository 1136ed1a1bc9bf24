"""A client of a Propeller server."""

import math
import re
import time
import weakref
from collections.abc import Sequence
from typing import Any

import zmq

from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentError, DataError, FeedTimeoutError, TeacherError
from raydata_feed.formats.slots import LARGEST_MESSAGE, decode_slots, encode_slots
from raydata_feed.wire.replies import FAILED

_CONNECT_SECONDS = 30.0
_MOST_HANG_UPS = 3


def tcp_address(address: Any) -> str:
    """Return "host:port" as "tcp://host:port", or raise if it is not such an address."""
    found = re.fullmatch(
        r"(?:tcp://)?([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", str(address), re.ASCII
    )
    if not found or not 0 < int(found[2]) < 2**16:
        raise ArgumentError(f'address must be like "tcp://host:port", not {address!r}')
    return f"tcp://{found[1]}:{found[2]}"


class Client:
    """A connection to a server, for one thread at a time. It stays usable after any failure."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address, self._timeout = tcp_address(address), timeout
        self._sockets: list[zmq.Socket[bytes]] = []
        """They are the request socket, and the monitor that reports when the server hangs up."""
        # The sockets are not closed at exit, when a thread may still be using them.
        weakref.finalize(self, _close, self._sockets).atexit = False

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        request, deadline = encode_slots(arrays), time.monotonic() + self._timeout
        try:
            reply = self._exchange(request, deadline)
        except BaseException:
            self.close()  # A REQ socket that got no reply cannot send again.
            raise
        try:
            return decode_slots(reply)
        except DataError as error:
            text = bytes(reply[:2000]).removeprefix(FAILED).decode(errors="replace")
            is_text = reply[: len(FAILED)] == FAILED or text.isprintable()
            raise TeacherError(
                f"the server at {self._address} replied: {text if is_text else error}"
            ) from None

    def close(self) -> None:
        _close(self._sockets)

    def _exchange(self, request: bytes, deadline: float) -> memoryview:
        """Send the request, and return the reply.

        The server keeps no state, so the request is sent again if the server hangs up and restarts.
        """
        for _ in range(_MOST_HANG_UPS):
            requests, hang_ups = self._sockets or self._connect()
            if not requests.poll(
                _until(min(deadline, time.monotonic() + _CONNECT_SECONDS)), zmq.POLLOUT
            ):
                seconds = min(self._timeout, _CONNECT_SECONDS)
                raise FeedTimeoutError(f"no server at {self._address} was reached in {seconds:g} s")
            requests.send(request, copy=False)
            poller = zmq.Poller()
            for socket in (requests, hang_ups):
                poller.register(socket, zmq.POLLIN)
            if not (ready := dict(poller.poll(_until(deadline)))):
                raise FeedTimeoutError(
                    f"{self._address} gave no reply within timeout={self._timeout:g} s"
                )
            if requests in ready:
                return requests.recv_multipart(copy=False)[-1].buffer
            self.close()
        raise TeacherError(f"the server at {self._address} hung up {_MOST_HANG_UPS} times in a row")

    def _connect(self) -> list[zmq.Socket[bytes]]:
        requests: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
        requests.immediate, requests.maxmsgsize = True, LARGEST_MESSAGE
        requests.ipv6 = "[" in self._address
        self._sockets += [requests, requests.get_monitor_socket(zmq.EVENT_DISCONNECTED)]
        requests.connect(self._address)
        return self._sockets


def _until(deadline: float) -> int | None:
    """Return the milliseconds until the deadline, or None if it is infinite."""
    return None if math.isinf(deadline) else max(int((deadline - time.monotonic()) * 1000), 0)


def _close(sockets: list[zmq.Socket[bytes]]) -> None:
    if sockets:
        sockets[0].disable_monitor()
    while sockets:
        sockets.pop().close(0)
