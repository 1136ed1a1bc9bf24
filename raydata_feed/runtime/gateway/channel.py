"""The messages between a program and its gateway.

They are pickles, and so travel through two pipes that the gateway inherits, as those of a
DataLoader's workers do. A socket pair beside them carries open files, and no data.
"""

import io
import os
import pickle
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from raydata_feed.runtime.gateway.serialized import enclose

_HEADER = struct.Struct("QQ")
"""It gives the size of the pickle that follows, and the number of files that come with it."""
_READ_BYTES, _PIPE_BYTES = 2**16, 2**18


class Handle:
    """The program's stand-in for a reference or an actor's handle that the gateway keeps."""

    def __init__(self, session: Any, number: int) -> None:
        self.session, self.number = session, number
        self.prefetched: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return enclose(self)


class Ends(NamedTuple):
    """The file descriptors that one side of a channel holds."""

    incoming: int
    outgoing: int
    for_files: int

    def close(self) -> None:
        for descriptor in self:
            os.close(descriptor)


def open_ends() -> tuple[Ends, Ends]:
    """Open a new channel, and return the descriptors of both its sides."""
    (from_first, to_second), (from_second, to_first) = os.pipe(), os.pipe()
    if sys.platform == "linux":
        import fcntl

        for pipe in (to_first, to_second):
            with suppress(PermissionError):  # The user's quota is spent, which costs only speed.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    first, second = (end.detach() for end in socket.socketpair())
    return Ends(from_second, to_second, first), Ends(from_first, to_first, second)


class Channel:
    """One thread at a time may send, and one may receive.

    Both make as few system calls as they can, since a thread must win the GIL back after each.
    """

    def __init__(self, ends: Ends) -> None:
        self._incoming = open(ends.incoming, "rb", buffering=0)  # noqa: SIM115
        self._outgoing = open(ends.outgoing, "wb", buffering=0)  # noqa: SIM115
        self._for_files = socket.socket(fileno=ends.for_files)
        self._for_files.setblocking(True)  # The program may have set a default timeout.
        self.files: deque[int] = deque()
        """These open files have come with messages, in this order."""
        self._received = bytearray()

    def send(self, messages: list[tuple[Any, ...]], files: Sequence[int] = ()) -> None:
        """Send tuples of plain values, and copies of open files."""
        data = pickle.dumps(messages, 5)
        if files:
            socket.send_fds(self._for_files, [b"\0"], files)
        rest = memoryview(_HEADER.pack(len(data), len(files)) + data)
        while rest:
            rest = rest[self._outgoing.write(rest) :]

    def receive(self) -> list[tuple[Any, ...]]:
        """Return the next messages. Raise `EOFError` when the other side has gone."""
        self._fill(_HEADER.size)
        size, file_count = _HEADER.unpack_from(self._received)
        self._fill(end := _HEADER.size + size)
        for file in socket.recv_fds(self._for_files, 1, file_count)[1] if file_count else ():
            os.set_inheritable(file, False)
            self.files.append(file)
        with memoryview(self._received) as data:
            messages: list[tuple[Any, ...]] = pickle.loads(data[_HEADER.size : end])
        del self._received[:end]
        return messages

    def close(self) -> None:
        for end in (self._incoming, self._outgoing, self._for_files):
            end.close()

    def _fill(self, size: int) -> None:
        while len(self._received) < size:
            if not (data := self._incoming.read(max(size - len(self._received), _READ_BYTES))):
                raise EOFError
            self._received += data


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
