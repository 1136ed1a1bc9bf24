"""Fluid's tensor record: some LoDTensors, each an array with offsets that group its rows."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from raydata_feed.columns.types import Array
from raydata_feed.formats.damage import Bytes, Damage
from raydata_feed.formats.tensor_desc_pb2 import TensorDesc

DTYPES = {
    code: np.dtype(dtype)
    for code, dtype in {
        **dict(enumerate(["?", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8"])),
        19: "<u8",
        20: "u1",
        21: "i1",
    }.items()
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
MOST_DIMS = MOST_LEVELS = 32

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_LONGEST_DESC = 1024


class Tensor(NamedTuple):
    array: Array
    lod: Sequence[Array]
    """This has the int64 offsets of each level, outermost first."""


def record_parts(tensors: Sequence[Tensor]) -> list[Bytes]:
    """Return the bytes of a record, in pieces that are views of the arrays."""
    parts: list[Bytes] = [_U32.pack(len(tensors))]
    for array, lod in tensors:
        parts.append(_U32.pack(0) + _U64.pack(len(lod)))
        for level in lod:
            parts += [_U64.pack(8 * len(level)), _bytes_of(level)]
        desc = TensorDesc(data_type=CODES[array.dtype], dims=array.shape).SerializeToString()
        parts += [_U32.pack(0) + _U32.pack(len(desc)) + desc, _bytes_of(array)]
    return parts


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def parse_record(record: memoryview) -> list[Tensor]:
    """Return the record's tensors, whose arrays are views of `record` and may be unaligned."""
    reader = _Reader(record)
    tensors = [reader.tensor() for _ in range(reader.number(_U32))]
    if reader.offset != len(record):
        raise Damage("a tensor record has bytes left after its last tensor")
    return tensors


def are_impossible(dims: Sequence[int], least: int = 0) -> bool:
    # A size of 0 makes an array empty, so the data's length does not bound the other sizes.
    is_vast = abs(math.prod(filter(None, dims))) > 2**40
    return len(dims) > MOST_DIMS or is_vast or min(dims, default=0) < least


def lod_fault(array: Array, lod: Sequence[Array]) -> str | None:
    items = len(array) if array.ndim else None
    for depth, level in reversed(list(enumerate(lod))):
        if not level.size or level[0] or level[-1] != items or (level[1:] < level[:-1]).any():
            return f"LoD level {depth} must hold offsets that rise from 0 to its {items} items"
        items = len(level) - 1
    return None


class _Reader:
    def __init__(self, record: memoryview) -> None:
        self._record, self.offset = record, 0

    def bytes(self, size: int) -> memoryview:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self._record):
            raise Damage(
                f"a tensor record of {len(self._record):,} bytes claims at least {self.offset:,}"
            )
        return self._record[start : self.offset]

    def number(self, form: struct.Struct, most: int = 2**64, what: str = "") -> int:
        number: int = form.unpack(self.bytes(form.size))[0]
        if number > most:
            raise Damage(f"a tensor's {what} is {number:,}, and the most allowed is {most}")
        return number

    def tensor(self) -> Tensor:
        self.number(_U32, 0, "LoD version")
        lod = [self._level() for _ in range(self.number(_U64, MOST_LEVELS, "number of LoD levels"))]
        self.number(_U32, 0, "version")
        length = self.number(_U32, _LONGEST_DESC, "description's length")
        dtype, shape = _description(bytes(self.bytes(length)))
        array = np.frombuffer(self.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        if fault := lod_fault(array, lod):
            raise Damage(f"a tensor's {fault}")
        return Tensor(array, lod)

    def _level(self) -> Array:
        size = self.number(_U64)
        if size % 8:
            raise Damage(f"a tensor's LoD level has {size:,} bytes, which is no multiple of 8")
        return np.frombuffer(self.bytes(size), "<i8").copy()


@lru_cache(maxsize=1024)
def _description(data: bytes) -> tuple[np.dtype, tuple[int, ...]]:
    """Return a tensor's dtype and shape. Most chunks of a data set repeat a few descriptions."""
    try:
        desc = TensorDesc.FromString(data)
    except DecodeError:
        raise Damage("a tensor's description cannot be parsed") from None
    if not desc.HasField("data_type") or desc.data_type not in DTYPES:
        raise Damage(f"a tensor has no type, or one with the unknown code {desc.data_type}")
    shape = tuple(desc.dims)
    if are_impossible(shape):
        raise Damage(f"a tensor has the impossible dims {list(shape[:MOST_DIMS])}")
    return DTYPES[desc.data_type], shape
