"""How a program reads its node's object store without being a client of it.

The gateway finds the file behind the store's memory and hands it over. From then on it tells only
where a value's buffers lie in that file, and keeps the value pinned while the program uses them.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from raydata_feed.runtime.ray_internals import STORE_FILE_MARK


@dataclass(frozen=True)
class Store:
    """Where the object store lies in the gateway's memory, and the file behind it."""

    start: int
    size: int
    file: int
    connection: int
    """This is the gateway's socket to the store. While the program has a copy open, the store does
    not take the gateway for dead, and so does not reuse memory that the program may still read."""

    def offset_of(self, buffer: memoryview) -> int | None:
        offset: int = np.frombuffer(buffer, np.uint8).ctypes.data - self.start
        return offset if 0 <= offset <= self.size - buffer.nbytes else None


def find_store(socket_name: str) -> Store | None:
    """Return the store, or None if /proc does not show it. Values are then copied instead."""
    with suppress(OSError, StopIteration, ValueError):
        connection, raylet = next(_connections_to(socket_name))
        size, start, inode, path = max(_mappings())
        for entry in os.scandir(f"/proc/{raylet}/fd"):
            with suppress(FileNotFoundError):
                if os.readlink(entry) == path and os.stat(entry).st_ino == inode:
                    file = os.open(entry, os.O_RDONLY)
                    return Store(start, min(size, os.fstat(file).st_size), file, connection)
    return None


def _mappings() -> Iterator[tuple[int, int, int, str]]:
    """Yield the size, address, inode and path of each of the store's files that is mapped here."""
    with open("/proc/self/maps") as lines:
        for span, access, _, _, inode, *path in map(str.split, lines):
            if access == "rw-s" and STORE_FILE_MARK in (name := " ".join(path)):
                start, stop = (int(end, 16) for end in span.split("-"))
                yield stop - start, start, int(inode), name


def _connections_to(socket_name: str) -> Iterator[tuple[int, int]]:
    """Yield each connection to that socket: its descriptor, and the id of the other process."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            connection = socket.socket(fileno=number)
            try:
                if connection.getpeername() == socket_name:
                    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    yield number, struct.unpack("3i", peer)[0]
            finally:
                connection.detach()
