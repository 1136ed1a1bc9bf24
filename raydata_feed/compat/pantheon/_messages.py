"""What `send` carries: plain data and arrays, as MessagePack."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

import raydata_feed as rf
from raydata_feed.errors import ArgumentTypeError

LARGEST_MESSAGE = 2**30
_COLLECTIONS = (tuple, set, frozenset)
_ARRAY, _SCALAR, _LONG, _COMPLEX = range(len(_COLLECTIONS), len(_COLLECTIONS) + 4)
_ARRAY_KINDS = "biufcmMSU"
_MOST_DEPTH = 32


def pack(data: Any) -> bytes:
    try:
        packed = _pack(data, 0)
    except ValueError as error:
        if isinstance(error, rf.FeedError):
            raise
        raise rf.ArgumentError(f"the message cannot be sent: {error}") from None
    if len(packed) > LARGEST_MESSAGE:
        raise rf.ArgumentError(f"the message has {len(packed):,} bytes, over the limit of 1 GiB")
    return packed


def unpack(packed: bytes | memoryview) -> Any:
    try:
        return _unpack(packed, 0)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise rf.DataError(f"the bytes are not a message: {error}") from None


def _pack(data: Any, depth: int) -> bytes:
    def extended(value: Any) -> Any:
        code, content = _extension(value)
        return content if code is None else msgpack.ExtType(code, _pack(content, depth + 1))

    _require_shallow(depth)
    return bytes(msgpack.packb(data, default=extended, strict_types=True))


def _extension(value: Any) -> tuple[int | None, Any]:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _ARRAY_KINDS:
        array = np.asarray(value)
        content = [array.dtype.str, list(array.shape), array.tobytes()]
        return _ARRAY if isinstance(value, np.ndarray) else _SCALAR, content
    for code, kind in enumerate(_COLLECTIONS):
        if isinstance(value, kind):
            return code, list(value)
    if isinstance(value, Mapping):
        return None, dict(value)
    if isinstance(value, list):
        return None, list(value)
    if type(value) is int:
        return _LONG, hex(value)
    if type(value) is complex:
        return _COMPLEX, [value.real, value.imag]
    raise ArgumentTypeError(
        "send takes None, numbers, strings, bytes, arrays of these, and lists, tuples, sets and "
        f"dicts of them all, but not a {type(value).__name__}"
    )


def _unpack(packed: bytes | memoryview, depth: int) -> Any:
    def extended(code: int, data: bytes) -> Any:
        content = _unpack(data, depth + 1)
        if code in range(len(_COLLECTIONS)):
            return _COLLECTIONS[code](content)
        if code == _LONG:
            return int(content, 16)
        if code == _COMPLEX:
            return complex(*content)
        name, shape, values = content
        if code not in (_ARRAY, _SCALAR) or (dtype := np.dtype(str(name))).kind not in _ARRAY_KINDS:
            raise ValueError("it has a value of an unknown kind")
        array = np.frombuffer(values, dtype).reshape(shape).copy()
        return array if code == _ARRAY else array[()]

    _require_shallow(depth)
    return msgpack.unpackb(packed, ext_hook=extended, strict_map_key=False)


def _require_shallow(depth: int) -> None:
    if depth > _MOST_DEPTH:
        raise ValueError(f"it nests over {_MOST_DEPTH} tuples and sets")
