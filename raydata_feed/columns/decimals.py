"""Converting decimal numbers, as text or in Arrow's decimal types, without needless rounding."""

import math
import re
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.mismatch import Mismatch

EXACT_FLOATS = 2**53
"""A float64 holds every whole number up to this one."""
_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,9})?\s*")
_EXACT_POWERS = 22


def whole_number(text: str, dtype: np.dtype[Any]) -> int | None:
    """Return the integer that `12`, `12.0` or `1.2e1` stands for, if `dtype` holds it."""
    if not _NUMBER.fullmatch(text):
        return None
    number, limits = Decimal(text), np.iinfo(dtype)
    is_whole = limits.min <= number <= limits.max and number == number.to_integral_value()
    return int(number) if is_whole else None


def as_number(value: Decimal, dtype: np.dtype[Any]) -> Any:
    """Return the nearest float or the equal integer, as `dtype` asks, or else the decimal."""
    if dtype.kind in "fc" and not value.is_snan():
        return value if value.is_finite() and math.isinf(value) else float(value)
    number = whole_number(str(value), dtype) if dtype.kind in "iu" else None
    return value if number is None else number


def widest_integer(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint64 if dtype == np.uint64 else np.int64)


def whole_numbers(texts: Any, dtype: np.dtype[Any]) -> Any:
    """Return an Arrow array of strings as integers, without going through floats. Nulls stay."""
    import pyarrow.compute as pc

    kind = pa.from_numpy_dtype(wide := widest_integer(dtype))
    if pc.all(pc.match_substring_regex(texts, r"^-?[0-9]+(\.0*)?$")).as_py():
        try:
            return pc.replace_substring_regex(texts, r"\.0*$", "").cast(kind)
        except pa.ArrowInvalid:
            pass
    numbers = []
    for row, text in enumerate(texts.to_pylist()):
        numbers.append(number := None if text is None else whole_number(text, wide))
        if number is None and text is not None:
            raise Mismatch(row, f"the value {text[:60]}")
    return pa.array(numbers, kind)


def from_decimals(array: Any, dtype: np.dtype[Any]) -> Any:
    """Return Arrow decimals as the nearest floats, or as integers if `dtype` is no float type."""
    if dtype.kind in "fc":
        return _nearest_floats(array)
    try:
        return array.cast(pa.from_numpy_dtype(widest_integer(dtype)))
    except pa.ArrowException:
        return whole_numbers(array.cast(pa.string()), dtype)


def _nearest_floats(array: Any) -> Any:
    """Return the nearest float64 to each decimal.

    Arrow's own cast rounds twice, and so misses the nearest float for a third of all prices.
    """
    import pyarrow.compute as pc

    kind = array.type
    if pa.types.is_decimal128(kind) and 0 <= kind.scale <= _EXACT_POWERS:
        try:
            # These casts refuse what a float would round, and a division rounds only once.
            digits = array.view(pa.decimal128(kind.precision, 0)).cast(pa.int64())
            return pc.divide(digits.cast(pa.float64()), float(10**kind.scale))
        except pa.ArrowInvalid:
            pass
    return array.cast(pa.string()).cast(pa.float64())
