"""The messages between a program and its gateway.

They travel over a socket pair, which has no address: only those two processes can write to it.
"""

import io
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from raydata_feed.runtime.parcels import enclose

_SIZE = struct.Struct("Q")
_MOST_FILES, _READ_BYTES = 2, 2**16


class Handle:
    """The program's stand-in for a reference or an actor's handle that the gateway keeps."""

    def __init__(self, session: Any, number: int) -> None:
        self.session, self.number = session, number
        self.prefetched: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return enclose(self)


class Channel:
    """One thread at a time may send, and one may receive.

    Both make as few system calls as they can, since a thread must win the GIL back after each.
    """

    def __init__(self, line: socket.socket) -> None:
        line.setblocking(True)  # The program may have set a default timeout.
        self.socket = line
        self.files: deque[int] = deque()
        """The open files that have come with messages, in their order."""
        self._received = bytearray()

    def send(self, messages: list[tuple[Any, ...]], files: Sequence[int] = ()) -> None:
        """Send tuples of plain values, and copies of open files."""
        data = pickle.dumps(messages, 5)
        data = _SIZE.pack(len(data)) + data
        sent = socket.send_fds(self.socket, [data], files) if files else 0
        if sent < len(data):
            self.socket.sendall(memoryview(data)[sent:])

    def receive(self) -> list[tuple[Any, ...]]:
        """Return the next messages. Raise `EOFError` when the other side has gone."""
        self._fill(_SIZE.size)
        self._fill(end := _SIZE.size + _SIZE.unpack_from(self._received)[0])
        with memoryview(self._received) as data:
            messages: list[tuple[Any, ...]] = pickle.loads(data[_SIZE.size : end])
        del self._received[:end]
        return messages

    def _fill(self, size: int) -> None:
        while len(self._received) < size:
            try:
                data, files, _, _ = socket.recv_fds(self.socket, _READ_BYTES, _MOST_FILES)
            except OSError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            self._received += data
            for file in files:
                os.set_inheritable(file, False)
                self.files.append(file)


class _Pickler(pickle.Pickler):
    number_of: Callable[[Any], int | None]

    def persistent_id(self, value: Any) -> int | None:
        return self.number_of(value)


class _Unpickler(pickle.Unpickler):
    with_number: Callable[[int], Any]

    def persistent_load(self, number: int) -> Any:
        return self.with_number(number)


def dumps(
    value: Any,
    number_of: Callable[[Any], int | None],
    stays_in_band: Callable[[pickle.PickleBuffer], bool] | None = None,
) -> bytes:
    """Pickle a value in which each reference and handle is replaced by its number."""
    pickler = _Pickler(file := io.BytesIO(), 5, buffer_callback=stays_in_band)
    pickler.number_of = number_of
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes, with_number: Callable[[int], Any], buffers: Sequence[Any] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.with_number = with_number
    return unpickler.load()
