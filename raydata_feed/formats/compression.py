"""The compressed bodies of chunks: Fluid's snappy blocks, and the Go dialect's snappy and gzip."""

import struct
from typing import Any

import google_crc32c
import numpy as np
from cramjam import DecompressionError, snappy
from zlib_ng import zlib_ng

from raydata_feed.formats.damage import Damage, check_size

_MARKER = b"snappy\0"
_BLOCK = 32768
_BLOCK_HEADER = struct.Struct(">BHI")
_FRAME = 65536

_snappy: Any = snappy
_crc32c: Any = google_crc32c.value


def compress_blocks(plain: memoryview) -> memoryview:
    """Return the bytes compressed in Fluid's framing, which is that of snappystream 0.2.8."""
    starts = range(0, len(plain), _BLOCK)
    # Snappy wants room for its worst case, though a block that grows is then stored as it is.
    body = _buffer(len(_MARKER) + len(plain) + len(starts) * _BLOCK_HEADER.size + 2 * _BLOCK)
    body[: len(_MARKER)], end = _MARKER, len(_MARKER)
    for start in starts:
        block, payload = plain[start : start + _BLOCK], end + _BLOCK_HEADER.size
        size = _snappy.compress_raw_into(block, body[payload:])
        if not (is_compressed := size < len(block) - len(block) // 8):
            size = len(block)
            body[payload : payload + size] = block
        _BLOCK_HEADER.pack_into(body, end, is_compressed, size, _masked_crc(block))
        end = payload + size
    return body[:end]


def decompress_blocks(body: memoryview) -> memoryview:
    try:
        blocks, size = _blocks(body)
        plain = _buffer(size)
        for number, (is_compressed, payload, checksum) in enumerate(blocks):
            block = plain[number * _BLOCK : (number + 1) * _BLOCK]
            if is_compressed:
                _snappy.decompress_raw_into(payload, block)
            else:
                block[:] = payload
            if _masked_crc(block) != checksum:
                raise Damage(f"the checksum of snappy block {number} of the chunk is wrong")
    except DecompressionError as error:
        raise _undecodable(error) from None
    return plain


def _blocks(body: memoryview) -> tuple[list[tuple[int, memoryview, int]], int]:
    """Return each block's flag, payload and checksum, and their total decompressed size."""
    if body[: len(_MARKER)] != _MARKER:
        raise Damage("the chunk lacks the snappy marker")
    blocks: list[tuple[int, memoryview, int]] = []
    end, total = len(_MARKER), 0
    while end < len(body):
        if end + _BLOCK_HEADER.size > len(body):
            raise Damage("the chunk ends inside the header of a snappy block")
        is_compressed, stored, checksum = _BLOCK_HEADER.unpack_from(body, end)
        end += _BLOCK_HEADER.size + stored
        payload = body[end - stored : end]
        size = _snappy.decompress_raw_len(payload) if is_compressed else stored
        if is_compressed > 1 or end > len(body) or not 0 < size <= _BLOCK or total % _BLOCK:
            raise Damage(f"snappy block {len(blocks)} of the chunk has an impossible header")
        blocks.append((is_compressed, payload, checksum))
        total += size
    check_size("the decompressed chunk", total)
    return blocks, total


def decompress_frames(body: memoryview) -> memoryview:
    """Decompress snappy's standard framing. The library verifies checksums, but sets no limit."""
    end = total = 0
    try:
        while end < len(body):
            kind, start = body[end], end + 4
            end = start + int.from_bytes(body[end + 1 : start], "little")
            data = body[start + 4 : end]
            if kind <= 1:
                total += len(data) if kind else min(_snappy.decompress_raw_len(data), _FRAME)
        check_size("the decompressed chunk", total)
        return memoryview(_snappy.decompress(body))
    except DecompressionError as error:
        raise _undecodable(error) from None


def decompress_gzip(body: memoryview) -> memoryview:
    size = int.from_bytes(body[-4:], "little")
    check_size("the decompressed chunk", size)
    stream = zlib_ng.decompressobj(wbits=31)
    try:
        plain = stream.decompress(body, size + 1)
    except zlib_ng.error as error:  # type: ignore[misc]
        raise _undecodable(error) from None
    if not stream.eof or stream.unused_data:
        raise Damage("the chunk's gzip stream has another length than it says")
    return memoryview(plain)


def _undecodable(error: Exception) -> Damage:
    return Damage(f"the chunk does not decompress ({error})")


def _masked_crc(data: memoryview) -> int:
    crc: int = _crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _buffer(size: int) -> memoryview:
    """Return a buffer that, unlike a bytearray, is not filled with zeros first."""
    return np.empty(size, np.uint8).data
