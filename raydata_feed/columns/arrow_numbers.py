"""Converting flat arrays of numbers and times between NumPy and Arrow."""

from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.buffers import as_buffer
from raydata_feed.columns.mismatch import Mismatch

_is = pa.types
_UNITS = ("s", "ms", "us", "ns")
_ARROW_TYPES: dict[np.dtype[Any], Any] = {
    **{
        np.dtype(code): pa.from_numpy_dtype(np.dtype(code))
        for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
    },
    **{np.dtype(f"M8[{unit}]"): pa.timestamp(unit) for unit in _UNITS},
    **{np.dtype(f"m8[{unit}]"): pa.duration(unit) for unit in _UNITS},
    np.dtype("M8[D]"): pa.date32(),
}
_DTYPES = {
    **{arrow: dtype for dtype, arrow in _ARROW_TYPES.items()},
    **{pa.time32(unit): np.dtype(f"m8[{unit}]") for unit in _UNITS[:2]},
    **{pa.time64(unit): np.dtype(f"m8[{unit}]") for unit in _UNITS[2:]},
    pa.date64(): np.dtype("M8[ms]"),
}


def dtype_of(kind: Any) -> np.dtype[Any] | None:
    """Return the dtype for an Arrow type of single numbers or times, and None for any other."""
    if isinstance(kind, pa.OpaqueType) and kind.vendor_name == "numpy":
        try:
            dtype = np.dtype(kind.type_name)
        except TypeError:
            return None
        fits = dtype.kind in "fcmM" and kind.storage_type == pa.binary(dtype.itemsize)
        return dtype if fits else None
    if isinstance(kind, pa.BaseExtensionType) or _is.is_nested(kind):
        return None
    return _DTYPES.get(pa.timestamp(kind.unit) if _is.is_timestamp(kind) else kind)


def numbers_to_arrow(values: Array, raw: bool) -> Any:
    """Return a flat array as Arrow. `raw` has the meaning that it has in `arrow.to_arrow`."""
    kind = _ARROW_TYPES.get(values.dtype)
    # Arrow has no complex numbers, long doubles or other units of time, and its dates are narrower.
    if kind is None or (raw and _is.is_date32(kind)):
        stored = pa.binary(values.itemsize)
        storage = pa.Array.from_buffers(stored, len(values), [None, as_buffer(values)])
        return pa.ExtensionArray.from_storage(
            pa.opaque(stored, str(values.dtype), "numpy"), storage
        )
    data, valid = values, None
    if _is.is_boolean(kind):
        data = np.packbits(values, bitorder="little")
    elif values.dtype.kind in "mM" and not raw:
        if not (is_time := ~np.isnat(values)).all():
            valid = as_buffer(np.packbits(is_time, bitorder="little"))
        if _is.is_date32(kind):
            data = values.view(np.int64).astype(np.int32)
            if (lost := is_time & (data != values.view(np.int64))).any():
                raise Mismatch(0, f"the date {values[lost.argmax()]}")
    return pa.Array.from_buffers(kind, len(values), [valid, as_buffer(data)])


def numbers_from_arrow(array: Any, dtype: np.dtype[Any]) -> Array:
    """Return the values of a flat Arrow array, as a view where possible. Nulls are ignored."""
    data, start, stop = array.buffers()[1], array.offset, array.offset + len(array)
    if dtype.kind == "b":
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")
        return bits[start:].view(bool)
    if _is.is_date32(array.type) or _is.is_time32(array.type):
        return np.frombuffer(data, np.int32, stop)[start:].astype(dtype)
    return np.frombuffer(data, dtype, stop)[start:]


def offsets_from_arrow(array: Any, dtype: type) -> Array:
    """Return as int64 the offsets of an Arrow list or string array that stores them as `dtype`."""
    offsets: Array = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array) + 1)
    return offsets[array.offset :].astype(np.int64, copy=False)
