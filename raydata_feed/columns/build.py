"""Columns of a given type from a list of Python values, one for each row."""

from itertools import chain
from typing import Any

import numpy as np

from raydata_feed.columns.cast import Misfit, Null, cast, cast_numbers, empty
from raydata_feed.columns.column import Column, Nested, concat, offsets_of
from raydata_feed.columns.infer import as_array
from raydata_feed.columns.types import Array, Dense, FieldType, Sequence, Text

_PLAIN = {bool, int, float, complex, list, tuple, range, np.ndarray}


def build(values: list[Any], target: FieldType, fill: Any = None) -> Column:
    """Raises `Misfit` for the first row that does not fit. `fill` stands in for each None."""
    if not values:
        return empty(target)
    if fill is not None:
        values = [_filled(value, target, fill) for value in values]
    try:
        return _build(values, target)
    except Misfit:
        pass
    # Row by row finds the row at fault, and admits values that only clash with each other.
    columns = []
    for row, value in enumerate(values):
        try:
            columns.append(_build([value], target))
        except Misfit as misfit:
            raise type(misfit)(row, misfit.found) from None
    return concat(columns)


def filler(target: FieldType, fill: Any) -> Any:
    """What stands in for a missing value of type `target`, if `fill` is meant for that level."""
    is_list = isinstance(fill, list | tuple | np.ndarray)
    if isinstance(target, Sequence):
        return fill if is_list else None
    if isinstance(target, Dense) and target.shape and not is_list:
        return np.full(target.shape, fill)
    return None if is_list and not (isinstance(target, Dense) and target.shape) else fill


def _filled(value: Any, target: FieldType, fill: Any) -> Any:
    if value is None:
        return filler(target, fill)
    if isinstance(value, list | tuple):
        if isinstance(target, Sequence):
            return [_filled(item, target.item, fill) for item in value]
        if isinstance(target, Dense) and target.shape:
            return [_filled(item, Dense(target.dtype, target.shape[1:]), fill) for item in value]
    return value


def _build(values: list[Any], target: FieldType) -> Column:
    if not values:
        return empty(target)
    kinds = set(map(type, values))
    if type(None) in kinds:
        raise Null(0, "a null")
    if not isinstance(target, Dense | Sequence):
        return _strings(values, kinds, isinstance(target, Text))
    if not all(kind in _PLAIN or issubclass(kind, np.generic) for kind in kinds):
        values = list(map(as_array, values))
        kinds = set(map(type, values))
    if isinstance(target, Dense):
        return _dense(values, kinds, target)
    return _sequence(values, kinds, target)


def _strings(values: list[Any], kinds: set[type], text: bool) -> Nested:
    allowed = str if text else (bytes, bytearray, memoryview)
    if not all(issubclass(kind, allowed) for kind in kinds):
        raise _wrong_kind(values[0])
    try:
        encoded = list(map(str.encode if text else bytes, values))
    except UnicodeEncodeError:
        raise Misfit(0, "text that UTF-8 cannot hold") from None
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    return Nested("text" if text else "binary", offsets, np.frombuffer(b"".join(encoded), np.uint8))


def _dense(values: list[Any], kinds: set[type], target: Dense) -> Array:
    try:
        array = np.array(values)
    except ValueError:
        raise Misfit(0, "items of unequal length") from None
    if array.dtype == object:
        if any(item is None for item in array.flat):
            raise Null(0, "a null")
        raise _wrong_kind(values[0])
    if array.shape[1:] != target.shape:
        raise Misfit(
            0, f"shape {array.shape[1:]}" if array.ndim > 1 else _wrong_kind(values[0]).found
        )
    if len(values) > 1 and (target.dtype.kind in "iu" or int in kinds):
        _refuse_rounded(array, target.dtype)
    return cast_numbers(array, target.dtype)


def _refuse_rounded(joined: Array, dtype: np.dtype[Any]) -> None:
    """Joining integers with floats, or int64 with uint64, hides that the large ones round."""
    exact = 2.0 ** min(np.finfo(dtype).nmant + 1 if dtype.kind in "fc" else 53, 53)
    if joined.dtype.kind == "f" and (np.abs(joined) >= np.float64(exact)).any():
        raise Misfit(0, "large integers among floats")


def _sequence(values: list[Any], kinds: set[type], target: Sequence) -> Nested:
    if not kinds <= {list, tuple, range, np.ndarray}:
        raise _wrong_kind(values[0])
    try:
        offsets = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
    except TypeError:
        raise _wrong_kind(values[0]) from None
    if kinds == {np.ndarray} and len({(row.dtype, row.shape[1:]) for row in values}) == 1:
        joined = np.concatenate(values)
        if joined.dtype.kind not in "OUST":
            return Nested("sequence", offsets, cast(joined, target.item))
    items = list(chain.from_iterable(values))
    # One sequence alone may be taken apart item by item, as `build` does with rows.
    return Nested("sequence", offsets, (build if len(values) == 1 else _build)(items, target.item))


def _wrong_kind(value: Any) -> Misfit:
    return Misfit(0, f"the {type(value).__name__} value {repr(value)[:60]}")
