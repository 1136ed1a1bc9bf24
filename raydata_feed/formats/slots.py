"""Propeller's `Slots`: a list of arrays as one protobuf message."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError, SchemaError, SlotTypeError
from raydata_feed.formats.slots_pb2 import Slot, Slots
from raydata_feed.formats.tensors import CODES, DTYPES, MOST_DIMS, are_impossible

LARGEST_MESSAGE = 2**31 - 1
MOST_SLOTS = 1024
_SLOT_TAG = 0x0A


def encode_slots(arrays: Sequence[Array]) -> bytes:
    if (size := sum(array.nbytes + 512 for array in arrays)) > LARGEST_MESSAGE:
        raise SchemaError(f"the arrays have about {size:,} bytes, and a message holds under 2 GiB")
    message = Slots()
    for number, array in enumerate(arrays):
        message.slots.add(**slot_fields(array, number))
    return message.SerializeToString()


def slot_fields(array: Array, number: int) -> dict[str, Any]:
    dtype = array.dtype.newbyteorder("<")
    if dtype not in CODES:
        raise SlotTypeError(
            f"slot {number} would be {array.dtype}, but a slot holds only "
            + ", ".join(map(str, CODES))
        )
    data = array.astype(dtype, copy=False).tobytes()
    return {"type": CODES[dtype], "dims": array.shape, "data": data}


def decode_slots(data: bytes | memoryview) -> list[Array]:
    """Return the arrays of a message, as read-only arrays."""
    _refuse_swarms(data)
    try:
        message = Slots.FromString(data)  # type: ignore[arg-type]
    except DecodeError:
        raise DataError(f"the {len(data):,} bytes are not a Slots message") from None
    return [array_of(slot, number) for number, slot in enumerate(message.slots)]


def _refuse_swarms(data: bytes | memoryview) -> None:
    """Refuse a message with too many slots before protobuf parses it.

    Protobuf makes an object for each slot, so two bytes of input could cost fifty of memory.
    """
    at = 0
    for _ in range(MOST_SLOTS + 1):
        if at >= len(data):
            return
        if data[at] != _SLOT_TAG:
            raise DataError(f"the {len(data):,} bytes are not a Slots message")
        size = 0
        for place, byte in enumerate(data[at + 1 : at + 6]):
            size, at = size | (byte & 0x7F) << 7 * place, at + 1
            if byte < 0x80:
                break
        at += 1 + size
    raise DataError(f"the message has over {MOST_SLOTS:,} slots")


def array_of(slot: Slot, number: int) -> Array:
    if slot.type not in DTYPES:
        raise DataError(f"slot {number} has the unknown type {slot.type}")
    dtype, dims, data = DTYPES[slot.type], slot.dims[: MOST_DIMS + 1], slot.data
    if are_impossible(dims, least=-1):
        raise DataError(f"slot {number} has the impossible dims {dims}")
    try:
        array = np.frombuffer(data, dtype).reshape(dims)
    except ValueError:
        raise DataError(
            f"slot {number} has {len(data):,} bytes, which are not {dtype} of dims {dims}"
        ) from None
    return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array
