"""Lossless casts of a column to a field type."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import DENSE_KINDS, Array
from raydata_feed.columns.buffers import as_buffer
from raydata_feed.columns.column import Column, Compound, Nested, Nullable, with_nulls
from raydata_feed.columns.field_type import FieldType, type_of
from raydata_feed.columns.mismatch import NOT_TEXT, Mismatch
from raydata_feed.columns.nulls import without_nulls


def cast(column: Column, target: FieldType) -> Column:
    """Return the column as `target`, or raise `Mismatch` for the first row that does not fit."""
    if type_of(column) == target and not target.needs_check:
        return column
    if isinstance(column, Nullable):
        try:
            return with_nulls(column.valid, cast(column.present, target))
        except Mismatch as mismatch:
            raise mismatch.among(column.valid) from None
    if not len(column):
        return target.empty()
    if isinstance(column, Compound):
        column = column.kind.as_plain(column, target)
    return target.cast(column if target.holds_null_items else without_nulls(column))


def wrong_type(column: Column) -> Mismatch:
    """Return the exception for a column whose type cannot be cast to the wanted one at all."""
    return Mismatch(0, f"a value of type {type_of(column)!r}")


def checked_text(column: Nested) -> Nested:
    """Return the column, or raise `Mismatch` for the first row that is not UTF-8."""
    items: Any = column.items
    buffers = [None, as_buffer(column.offsets), as_buffer(items)]
    try:
        pa.Array.from_buffers(pa.large_string(), len(column), buffers).validate(full=True)
    except pa.ArrowInvalid:
        for row in range(len(column)):
            try:
                items[column.offsets[row] : column.offsets[row + 1]].tobytes().decode()
            except UnicodeDecodeError:
                raise Mismatch(row, NOT_TEXT) from None
    return column


def cast_numbers(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return the array as `dtype`, or raise `Mismatch` for the first row that would change.

    Floats may round to a narrower float. Every other value must stay exactly what it is.
    """
    if array.dtype == dtype:
        return array
    if not array.size:
        return np.zeros(array.shape, dtype)
    have, want = array.dtype.kind, dtype.kind
    kinds = {have, want}
    clash = kinds & set("mM") and len(kinds) > 1 and not kinds & set("iu")
    if have not in DENSE_KINDS or clash:
        raise Mismatch(0, f"the value {_shown(array.flat[0])}")
    with np.errstate(all="ignore"):
        try:
            result = _convert(array, dtype)
        except OverflowError:  # NumPy finds no factor between units of time that lie far apart.
            raise Mismatch(0, f"a value of type {array.dtype}") from None
        if kinds <= set("fc"):
            lost = np.isfinite(array) & ~np.isfinite(result)
            if have == "c" and want == "f":
                lost |= array.imag != 0
        elif kinds & set("mM"):
            lost = _convert(result, array.dtype).astype(np.int64) != array.astype(np.int64)
            if "u" in kinds:  # An overflow would be undone by the cast back, and so go unnoticed.
                lost |= array.astype(np.int64) < 0
        else:
            lost = (_convert(result, array.dtype) != array) | (
                (result.real < 0) != (array.real < 0)
            )
            if want in "fc":
                lost |= ~np.isfinite(result)
            if kinds & set("fc") and kinds & set("iu"):
                # Some processors clip a float that is too large, and the cast back hides that.
                floats, whole = (result, array) if want in "fc" else (array, result)
                lost |= floats.real >= np.float64(np.iinfo(whole.dtype).max + 1)
    if lost.any():
        at = int(lost.argmax())
        raise Mismatch(at // math.prod(array.shape[1:]), f"the value {_shown(array.flat[at])}")
    return result


def _convert(array: Array, dtype: np.dtype[Any]) -> Array:
    return (array.real if array.dtype.kind == "c" and dtype.kind != "c" else array).astype(dtype)


def _shown(value: Any) -> str:
    return repr(value.item() if isinstance(value, np.generic) else value)[:60]
