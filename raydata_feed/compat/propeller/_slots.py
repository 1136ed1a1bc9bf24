"""Arrays and Paddle's tensors as slots, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import raydata_feed as rf
from raydata_feed.errors import ArgumentTypeError, SlotTypeError
from raydata_feed.formats.slots import array_of, decode_slots, encode_slots, slot_fields
from raydata_feed.formats.slots_pb2 import Slot

_PADDLE_DTYPES = ("float32", "int32", "int64")


def numpy_to_slot(arr: Any) -> Slot:
    return Slot(**slot_fields(only_arrays([arr])[0], 0))


def slot_to_numpy(slot: Slot) -> Any:
    return array_of(slot, 0).copy()


def nparray_list_serialize(arr_list: Iterable[Any]) -> bytes:
    return encode_slots(only_arrays(arr_list))


def nparray_list_deserialize(string: bytes) -> list[Any]:
    return [array.copy() for array in decode_slots(string)]


def slot_to_paddlearray(slot: Slot) -> Any:
    """A `PaddleTensor`, as Paddle's predictors take it."""
    try:
        from paddle.base.core import PaddleTensor
    except ImportError:
        raise rf.ResourceError("slot_to_paddlearray needs pip install paddlepaddle") from None
    array = slot_to_numpy(slot)
    # Freeing a PaddleTensor with no element aborts the process.
    if array.dtype.name not in _PADDLE_DTYPES or not array.size:
        raise SlotTypeError(
            f"a PaddleTensor holds one or more values of {', '.join(_PADDLE_DTYPES)}, not "
            f"{array.dtype} of shape {array.shape}"
        )
    return PaddleTensor(data=array)


def paddlearray_to_slot(arr: Any) -> Slot:
    """Of a `PaddleTensor` or a `paddle.Tensor`."""
    return numpy_to_slot(arr.as_ndarray() if hasattr(arr, "as_ndarray") else np.asarray(arr))


def only_arrays(given: Iterable[Any]) -> list[Any]:
    arrays = list(given)
    for number, array in enumerate(arrays):
        if not isinstance(array, np.ndarray | np.generic):
            raise ArgumentTypeError(
                f"slot {number} must be a NumPy array, not a {type(array).__name__}"
            )
    return list(map(np.asarray, arrays))
