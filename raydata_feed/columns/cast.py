"""Lossless casts of a column to a field type."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import as_buffer
from raydata_feed.columns.column import Column, Compound, Nested, type_of
from raydata_feed.columns.compound import check
from raydata_feed.columns.misfit import Misfit
from raydata_feed.columns.types import (
    DENSE_KINDS,
    Array,
    Binary,
    CompoundType,
    Dense,
    FieldType,
    Sequence,
    SparseType,
    Text,
    innermost,
)


def cast(column: Column, target: FieldType) -> Column:
    """Sparse rows and graphs are checked too, whatever type they claim."""
    if type_of(column) == target and not isinstance(innermost(target), CompoundType):
        return column
    if not len(column):
        return empty(target)
    if isinstance(target, CompoundType):
        return _to_compound(column, target)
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
    if isinstance(target, CompoundType):
        return Compound(target, {name: empty(kind) for name, kind in target.parts.items()})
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


def _to_compound(column: Column, target: CompoundType) -> Compound:
    if isinstance(target, SparseType) and not isinstance(column, Compound):
        column = _as_sparse(column, target)
    is_alike = isinstance(column, Compound) and column.parts.keys() == target.parts.keys()
    if not isinstance(column, Compound) or not is_alike:
        raise Misfit(0, f"a value of type {type_of(column)!r}")
    check(Compound(target, column.parts))
    return Compound(target, {n: cast(column.parts[n], kind) for n, kind in target.parts.items()})


def _as_sparse(column: Column, target: SparseType) -> Compound:
    """Of sequences of ids, or of pairs."""
    if target.value is None:
        return Compound(target, {"indices": cast(column, target.parts["indices"])})
    number = innermost(type_of(column))
    dtype = number.dtype if isinstance(number, Dense) else target.value.dtype
    pairs: Any = cast(column, Sequence(Dense(dtype, (2,))))
    ids, values = (Nested("sequence", pairs.offsets, part.copy()) for part in pairs.items.T)
    return Compound(target, {"indices": cast(ids, target.parts["indices"]), "values": values})


def _to_dense(column: Column, target: Dense) -> Array:
    if isinstance(column, np.ndarray):
        if column.shape[1:] != target.shape:
            raise Misfit(0, f"shape {column.shape[1:]}")
        return cast_numbers(column, target.dtype)
    if not isinstance(column, Nested) or column.kind != "sequence" or not target.shape:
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
        try:
            result = _convert(array, dtype)
        except OverflowError:  # NumPy finds no factor between units of time that lie far apart.
            raise Misfit(0, f"a value of type {array.dtype}") from None
        if kinds <= set("fc"):
            lost = np.isfinite(array) & ~np.isfinite(result)
            if have == "c" and want == "f":
                lost |= array.imag != 0
        elif kinds & set("mM"):
            lost = _convert(result, array.dtype).astype(np.int64) != array.astype(np.int64)
            if "u" in kinds:  # Such a cast wraps round both ways.
                lost |= array.astype(np.int64) < 0
        else:
            lost = (_convert(result, array.dtype) != array) | (
                (result.real < 0) != (array.real < 0)
            )
            if want in "fc":
                lost |= ~np.isfinite(result)
            if kinds & set("fc") and kinds & set("iu"):
                # Some processors clip a float beyond the integers, which the way back hides.
                floats, whole = (result, array) if want in "fc" else (array, result)
                lost |= floats.real >= np.float64(np.iinfo(whole.dtype).max + 1)
    if lost.any():
        at = int(lost.argmax())
        raise Misfit(at // math.prod(array.shape[1:]), f"the value {_shown(array.flat[at])}")
    return result


def _convert(array: Array, dtype: np.dtype[Any]) -> Array:
    return (array.real if array.dtype.kind == "c" and dtype.kind != "c" else array).astype(dtype)


def _shown(value: Any) -> str:
    return repr(value.item() if isinstance(value, np.generic) else value)[:60]
