"""The chunks of Paddle's RecordIO, in the Fluid dialect and in the Go one."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zlib_ng import zlib_ng

from raydata_feed.formats import compression
from raydata_feed.formats.damage import LARGEST_CHUNK, Bytes, Damage, check_size

MAGIC = b"\x04\x03\x02\x01"
COMPRESSORS = ("none", "snappy")
"""These are the compressors that Fluid writes, in the order of their codes."""
HEADER_SIZE = 20
LARGEST_BODY = LARGEST_CHUNK - 2**20
"""A body of up to this size may be written, which leaves room for snappy's block headers."""
MOST_RECORDS = 2**23
"""A chunk may have this many records, since each costs memory however short it is."""

_HEADER = struct.Struct("<4sIIII")
_LENGTH = struct.Struct("<I")
_DECOMPRESSORS: dict[tuple[bool, int], Callable[[memoryview], memoryview]] = {
    (False, 0): memoryview,
    (False, 1): compression.decompress_blocks,
    (True, 0): memoryview,
    (True, 1): compression.decompress_frames,
    (True, 2): compression.decompress_gzip,
}


class Header(NamedTuple):
    is_go: bool
    records: int
    crc: int
    compressor: int
    size: int
    """This is the size of the chunk, including the header."""


def parse_header(data: Bytes, room: int) -> Header:
    """Parse a chunk's header. `room` counts the bytes from the chunk's start to the file's end."""
    if len(data) < HEADER_SIZE:
        raise Damage("the file ends inside a chunk's header")
    magic, *words = _HEADER.unpack_from(data)
    if magic != MAGIC:
        raise Damage("no chunk starts here")
    # Fluid has its compressor in this word. Go has its body's size, which is at least 4.
    if is_go := words[2] > 3:
        crc, compressor, size, records = words
    else:
        records, crc, compressor, size = words
    if (is_go, compressor) not in _DECOMPRESSORS:
        raise Damage("the chunk's header names no known compressor")
    if size > room - HEADER_SIZE:
        raise Damage(
            f"the chunk claims {size:,} bytes, but only {room - HEADER_SIZE:,} follow; the file "
            "may be cut"
        )
    check_size("the chunk", size)
    if records > MOST_RECORDS:
        raise Damage(f"the chunk claims {records:,} records, and the limit is {MOST_RECORDS:,}")
    return Header(is_go, records, crc, compressor, HEADER_SIZE + size)


def decode_chunk(header: Header, chunk: memoryview) -> list[memoryview]:
    """Return the chunk's records, after verifying every checksum."""
    body = chunk[HEADER_SIZE : header.size]
    if zlib_ng.crc32(body) != header.crc:
        raise Damage("the chunk's checksum is wrong")
    plain = _DECOMPRESSORS[header.is_go, header.compressor](body)
    records, end, size = [], 0, len(plain)
    for _ in range(header.records if 4 * header.records <= size else 0):
        if (start := end + 4) > size:
            break
        end = start + _LENGTH.unpack_from(plain, end)[0]
        records.append(plain[start:end])
    # No checksum covers the count.
    if len(records) != header.records or end != size:
        raise Damage(f"the chunk does not hold the {header.records:,} records that its header says")
    return records


def encode_chunk(records: Sequence[Sequence[Bytes]], compressor: str) -> tuple[bytes, memoryview]:
    """Return a Fluid chunk's header and body. Records come in pieces, to be copied only once."""
    parts = (part for record in records for part in (_LENGTH.pack(sum(map(len, record))), *record))
    body = memoryview(b"".join(parts))
    if compressor == "snappy":
        body = compression.compress_blocks(body)
    code = COMPRESSORS.index(compressor)
    return _HEADER.pack(MAGIC, len(records), zlib_ng.crc32(body), code, len(body)), body
