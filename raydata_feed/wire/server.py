"""A Propeller server, which replies to every request, even a malformed one."""

import logging
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import zmq

from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError, ResourceError
from raydata_feed.formats.slots import LARGEST_MESSAGE, decode_slots, encode_slots
from raydata_feed.wire.replies import FAILED

Handler = Callable[[list[Array]], Sequence[Array]]

_AT_ONCE = 32
"""The server handles this many requests at once. Further ones wait in their connections."""
_log = logging.getLogger("raydata_feed")


class Server:
    """It binds its port when made. One thread owns the socket, and others run the handler."""

    def __init__(self, host: str, port: int, handler: Handler, most_bytes: int) -> None:
        self._handler, self._most_bytes = handler, most_bytes
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.rcvhwm, self._socket.ipv6 = 2, ":" in host
        # ZeroMQ hangs up on a larger message without reading it, which leaves no way to reply.
        self._socket.maxmsgsize = LARGEST_MESSAGE
        try:
            name = f"[{host}]" if ":" in host else socket.gethostbyname(host)
            self._socket.bind(f"tcp://{name}:{port or '*'}")
        except (zmq.ZMQError, OSError) as error:
            self._context.destroy(0)
            raise ResourceError(f"cannot listen on port {port} of {host}: {error}") from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._requests: queue.SimpleQueue[list[zmq.Frame] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[list[zmq.Frame | bytes] | None] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="raydata_feed server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._reply(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _reply(self, frames: list[zmq.Frame | bytes] | None) -> None:
        self._replies.put(frames)
        with suppress(OSError):  # The server has closed.
            self._wake_writer.send(b"\0")

    def _run(self) -> None:
        poller, busy, handlers = zmq.Poller(), 0, 0
        poller.register(self._wake_reader.fileno(), zmq.POLLIN)
        try:
            while True:
                poller.register(self._socket, zmq.POLLIN if busy < _AT_ONCE else 0)
                ready = dict(poller.poll())
                if self._socket in ready:
                    self._requests.put(self._socket.recv_multipart(copy=False))
                    if (busy := busy + 1) > handlers:
                        handlers += 1
                        threading.Thread(target=self._handle, daemon=True).start()
                for _ in (
                    self._wake_reader.recv(4096) if self._wake_reader.fileno() in ready else b""
                ):
                    if (frames := self._replies.get()) is None:
                        return
                    self._socket.send_multipart(frames, copy=False)
                    busy -= 1
        finally:
            for _ in range(handlers):
                self._requests.put(None)
            self._context.destroy(0)
            self._wake_reader.close()
            self._wake_writer.close()

    def _handle(self) -> None:
        while (frames := self._requests.get()) is not None:
            # The envelope ends with an empty frame. A DEALER may send none.
            body = next((at + 1 for at, frame in enumerate(frames[:-1]) if not len(frame)), 1)
            try:
                reply = encode_slots(self._handler(self._arrays(frames[body:])))
            except BaseException as error:
                # The error's notes are left out, since they hold tracebacks, which not everyone who
                # can reach the port should see.
                text = f"{type(error).__name__}: {error}"[:2000]
                _log.warning("A request to %s failed with %r", self.address, text)
                reply = FAILED + text.encode(errors="replace")
            self._reply([*frames[:body], reply])
            del frames, reply

    def _arrays(self, body: list[zmq.Frame]) -> list[Array]:
        if len(body) != 1:
            raise DataError(f"a request is one frame, not {len(body)}")
        if len(body[0]) > self._most_bytes:
            raise DataError(
                f"the request has {len(body[0]):,} bytes, over this server's limit of "
                f"{self._most_bytes:,}; send fewer rows at once"
            )
        return decode_slots(body[0].buffer)
