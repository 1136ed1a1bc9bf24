"""Lossless casts of a column to a field type."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.column import Column, Nested, as_buffer, type_of
from raydata_feed.columns.types import DENSE_KINDS, Array, Binary, Dense, FieldType, Sequence, Text


class Misfit(Exception):
    """Row `row` of a column does not fit. Whoever knows the field's name turns it into an error."""

    def __init__(self, row: int, found: str) -> None:
        super().__init__(row, found)
        self.row, self.found = row, found

    def within(self, offsets: Array) -> "Misfit":
        """The same fault, counted in the sequences that hold the items."""
        return type(self)(int(np.searchsorted(offsets, self.row, "right")) - 1, self.found)


class Null(Misfit):
    """The misfit is a missing value."""


def cast(column: Column, target: FieldType) -> Column:
    if type_of(column) == target:
        return column
    if not len(column):
        return empty(target)
    if isinstance(target, Dense):
        return _to_dense(column, target)
    if isinstance(target, Sequence):
        if isinstance(column, np.ndarray) and column.ndim > 1:
            rows, length, *rest = column.shape
            offsets = np.arange(rows + 1) * length
            column = Nested("sequence", offsets, column.reshape(rows * length, *rest))
        if isinstance(column, Nested) and column.kind == "sequence":
            try:
                return Nested("sequence", column.offsets, cast(column.items, target.item))
            except Misfit as misfit:
                raise misfit.within(column.offsets) from None
    elif isinstance(column, Nested) and column.kind != "sequence":
        if isinstance(target, Binary):
            return Nested("binary", column.offsets, column.items)
        return checked_text(Nested("text", column.offsets, column.items))
    raise Misfit(0, f"a value of type {type_of(column)!r}")


def empty(target: FieldType) -> Column:
    if isinstance(target, Dense):
        return np.zeros((0, *target.shape), target.dtype)
    offsets = np.zeros(1, np.int64)
    if isinstance(target, Sequence):
        return Nested("sequence", offsets, empty(target.item))
    return Nested("text" if isinstance(target, Text) else "binary", offsets, np.zeros(0, np.uint8))


def checked_text(column: Nested) -> Nested:
    """`column`, once each of its rows is known to be UTF-8."""
    items: Any = column.items
    buffers = [None, as_buffer(column.offsets), as_buffer(items)]
    try:
        pa.Array.from_buffers(pa.large_string(), len(column), buffers).validate(full=True)
    except pa.ArrowInvalid:
        for row in range(len(column)):
            try:
                items[column.offsets[row] : column.offsets[row + 1]].tobytes().decode()
            except UnicodeDecodeError:
                raise Misfit(row, "bytes that are not UTF-8") from None
    return column


def _to_dense(column: Column, target: Dense) -> Array:
    if isinstance(column, np.ndarray):
        if column.shape[1:] != target.shape:
            raise Misfit(0, f"shape {column.shape[1:]}")
        return cast_numbers(column, target.dtype)
    if column.kind != "sequence" or not target.shape:
        raise Misfit(0, f"a value of type {type_of(column)!r}")
    lengths = np.diff(column.offsets)
    if (wrong := np.flatnonzero(lengths != target.shape[0])).size:
        raise Misfit(int(wrong[0]), f"length {lengths[wrong[0]]}")
    try:
        items: Any = cast(column.items, Dense(target.dtype, target.shape[1:]))
    except Misfit as misfit:
        raise misfit.within(column.offsets) from None
    return np.reshape(items, (len(column), *target.shape))


def cast_numbers(array: Array, dtype: np.dtype[Any]) -> Array:
    """Floats may round to a narrower float. Every other value must stay exactly what it is."""
    if array.dtype == dtype:
        return array
    if not array.size:
        return np.zeros(array.shape, dtype)
    have, want = array.dtype.kind, dtype.kind
    kinds = {have, want}
    clash = kinds & set("mM") and len(kinds) > 1 and not kinds & set("iu")
    if have not in DENSE_KINDS or clash:
        raise Misfit(0, f"the value {_shown(array.flat[0])}")
    with np.errstate(all="ignore"):
        result = _convert(array, dtype)
        if kinds <= set("fc"):
            lost = np.isfinite(array) & ~np.isfinite(result)
            if have == "c" and want == "f":
                lost |= array.imag != 0
        elif kinds & set("mM"):
            lost = _convert(result, array.dtype).astype(np.int64) != array.astype(np.int64)
        else:
            lost = (_convert(result, array.dtype) != array) | (
                (result.real < 0) != (array.real < 0)
            )
            if want in "fc":
                lost |= ~np.isfinite(result)
    if lost.any():
        at = int(lost.argmax())
        raise Misfit(at // math.prod(array.shape[1:]), f"the value {_shown(array.flat[at])}")
    return result


def _convert(array: Array, dtype: np.dtype[Any]) -> Array:
    return (array.real if array.dtype.kind == "c" and dtype.kind != "c" else array).astype(dtype)


def _shown(value: Any) -> str:
    return repr(value.item() if isinstance(value, np.generic) else value)[:60]
