"""How a parser reports bytes that make no sense, and the limit on what it will allocate."""

import contextlib
from collections.abc import Iterator

from raydata_feed.errors import DataError

Bytes = bytes | bytearray | memoryview

LARGEST_CHUNK = 2**31
"""No chunk, stored or decompressed, may have more bytes than this, and so no record or row."""


class Damage(DataError):
    """A parser found bytes that make no sense. Its caller adds the file's name and the offset."""

    def __init__(self, problem: str, offset: int = 0) -> None:
        super().__init__(problem)
        self.offset = offset


@contextlib.contextmanager
def located(path: str, offset: int) -> Iterator[None]:
    try:
        yield
    except Damage as damage:
        raise DataError(f"{path} is damaged at offset {offset + damage.offset}: {damage}") from None


def check_size(what: str, size: int) -> None:
    if size > LARGEST_CHUNK:
        raise Damage(f"{what} claims {size:,} bytes, and the limit is {LARGEST_CHUNK:,}")
