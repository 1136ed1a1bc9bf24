"""JSON values that must not change on their way into a column: long numbers, bools and dates."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.arrow import to_arrow
from raydata_feed.columns.decimals import EXACT_FLOATS, whole_number, widest_integer
from raydata_feed.columns.types import (
    Binary,
    Dense,
    FieldType,
    Json,
    Sequence,
    SparseType,
    innermost,
)
from raydata_feed.sources.far_dates import is_far_date, is_nanos, may_hold_far_date

_FINE_FLOATS = 2**32
"""Below this, a fraction is lost in a float only if it starts with five zeros or five nines."""
_LONG_WHOLE = re.compile(r"(-?\d{16,400})\.0+")


class Misfit(Exception):
    """A value in row `row` that its field's type does not hold."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.value, self.row = value, 0

    def problem(self, name: str, kind: FieldType) -> str:
        value, family = self.value, _family(kind)
        shown = str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
        found = f"has {shown[:60]} in field {name!r}, whose type is {kind!r}"
        if family == "M" and is_far_date(value):
            return f"{found}, which ends in the years 1677 and 2262; declare a coarser unit"
        floats = declaration(name, _as_floats(kind))
        if family == "f" and type(value) is int and abs(value) < 2**1023:
            return (
                f"{found}, which would round it; keep every digit with "
                f"{declaration(name, Json())}, or accept that with {floats}"
            )
        if family == "i" and isinstance(value, Decimal | float):
            return f"{found}; mend the line, or read the field as floats with {floats}"
        return f"{found}; mend the line, or declare it with {declaration(name, Json())}"


def _family(kind: FieldType) -> str:
    """Return "i" for a field of integers, "f" for floats, "b" for bools, "M" for times, or ""."""
    if isinstance(item := innermost(kind), SparseType):
        return "f" if item.value else ""
    letter = item.dtype.kind if isinstance(item, Dense) else ""
    return {"u": "i", "c": "f", "m": ""}.get(letter, letter)


def _accepts_rounding(kind: FieldType, is_declared: bool) -> bool:
    return is_declared and _family(kind) == "f" and isinstance(innermost(kind), Dense)


def _as_floats(kind: FieldType) -> FieldType:
    floats = np.dtype(np.float64)
    if isinstance(kind, Sequence):
        return Sequence(_as_floats(kind.item))
    return Dense(floats, kind.shape) if isinstance(kind, Dense) else Sequence(Dense(floats, (2,)))


def may_be_changed(array: Any, kind: FieldType, is_declared: bool, piece: bytes) -> bool:
    """Tell cheaply whether pyarrow may have changed one of the values that it parsed."""
    item = array.type
    while pa.types.is_nested(item) and item.num_fields:
        item = item.field(0).type
    if is_nanos(item):
        return may_hold_far_date(piece)
    if not pa.types.is_floating(item) or _accepts_rounding(kind, is_declared):
        return False
    import pyarrow.compute as pc

    while pa.types.is_nested(array.type):
        array = pc.list_flatten(array)
    least, most = (end or 0 for end in pc.min_max(array).as_py().values())
    if _family(kind) != "i":
        return bool(max(-least, most) >= EXACT_FLOATS)
    return max(-least, most) >= _FINE_FLOATS or b".00000" in piece or b".99999" in piece


def exact_fraction(text: str) -> Decimal | float | int:
    """Parse a number with a point or an exponent. A long one that ends in `.0` is a whole one."""
    if whole := _LONG_WHOLE.fullmatch(text):
        return int(whole[1])
    with suppress(ArithmeticError):
        return Decimal(text)
    return float(text)


def _innermost_values(values: list[Any]) -> tuple[list[Any], set[type]]:
    """Return the values inside all lists, and their classes."""
    while list in (classes := set(map(type, values))):
        values = list(chain.from_iterable(v if type(v) is list else (v,) for v in values))
    return values, classes


def needs_digits(values: list[Any], kind: FieldType) -> bool:
    """Tell whether Python's floats may have lost digits that the field must keep or refuse."""
    if (family := _family(kind)) not in ("i", "f"):
        return False
    items, classes = _innermost_values(values)
    if family == "i" or not classes <= {int, float, type(None)}:
        return float in classes
    try:
        sizes = np.abs(np.array(items, np.float64))
    except OverflowError:
        return True
    return bool(((sizes >= EXACT_FLOATS) & (sizes < np.inf)).any())


def fitted(values: list[Any], kind: FieldType, is_declared: bool, has_digits: bool) -> list[Any]:
    """Return a field's values as its type takes them, or raise `Misfit`.

    With `has_digits`, they were parsed with `exact_fraction`. The faults that building a column
    finds are left to that.
    """
    family, item = _family(kind), innermost(kind)
    if family and family != "M" and not is_declared:
        wrong = {int, float} if family == "b" else {bool}
        if wrong & _innermost_values(values)[1]:
            _converted(values, lambda value: _refuse(value) if type(value) in wrong else value)
    if isinstance(item, Binary):
        return _converted(values, lambda value: value.encode() if type(value) is str else value)
    if family == "M" and isinstance(item, Dense):
        arrow_type = to_arrow(Dense(item.dtype, ()).empty()).type
        return _converted(values, lambda value: _time(value, arrow_type))
    if has_digits and family == "i" and isinstance(item, Dense):
        return _converted(values, lambda value: _integer(value, widest_integer(item.dtype)))
    if has_digits:
        may_round = _accepts_rounding(kind, is_declared)
        return _converted(values, lambda value: _float(value, may_round))
    return values


def _converted(values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    result: list[Any] = []
    try:
        for value in values:
            result.append(_converted(value, convert) if type(value) is list else convert(value))
    except Misfit as misfit:
        misfit.row = len(result)  # The outermost list sets this last.
        raise
    return result


def _refuse(value: Any) -> NoReturn:
    raise Misfit(value)


def _integer(value: Any, dtype: np.dtype[Any]) -> Any:
    if not isinstance(value, Decimal | float):
        return value
    number = whole_number(str(value), dtype)
    return _refuse(value) if number is None else number


def _float(value: Any, may_round: bool) -> Any:
    if type(value) not in (int, Decimal):
        return value
    nearest = float(Decimal(value))
    return _refuse(value) if type(value) is int and nearest != value and not may_round else nearest


def _time(value: Any, arrow_type: Any) -> Any:
    if type(value) is not str:
        return value
    if not (is_nanos(arrow_type) and is_far_date(value)):
        with suppress(pa.ArrowException):
            return pa.array([value]).cast(arrow_type).to_numpy(zero_copy_only=False)[0]
    raise Misfit(value)
