"""JSON numbers that pyarrow parses as floats, although they must keep every digit."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.decimals import EXACT_FLOATS, whole_number
from raydata_feed.columns.types import Dense, FieldType, Schema, Sequence
from raydata_feed.sources.far_dates import is_far_date, is_nanos

_FINE_FLOATS = 2**32
"""Below this, a fraction is lost in a float only if it starts with five zeros or five nines."""
_LONG_WHOLE = re.compile(r"(-?\d{16,400})\.0+")


class Inexact(Exception):
    """A number or a date that its field's type does not hold."""

    def problem(self, schema: Schema) -> str:
        name, number = self.args
        found = f"has {str(number)[:60]} in field {name!r}, whose type is {schema[name]!r}"
        if isinstance(number, str):
            return f"{found}, which ends in the years 1677 and 2262; declare a coarser unit"
        floats = declaration(name, _as_floats(schema[name]))
        if _as_floats(schema[name]) != schema[name]:
            return f"{found}; mend the line, or read the field as floats with {floats}"
        return (
            f"{found}, which would round it; if all its numbers are whole, declare an integer "
            f"type with schema=, or else accept that with {floats}"
        )


def _as_floats(kind: FieldType) -> FieldType:
    floats = np.dtype(np.float64)
    if isinstance(kind, Sequence):
        return Sequence(_as_floats(kind.item))
    return Dense(floats, kind.shape) if isinstance(kind, Dense) else Sequence(Dense(floats, (2,)))


def retyped(name: str, kind: Any, dtypes: Mapping[str, Any], arrow: Callable[[Any], Any]) -> Any:
    """Return the Arrow type with `arrow(dtype)` for the numbers of each field in `dtypes`."""
    if pa.types.is_struct(kind):
        return pa.struct(
            [(m.name, retyped(f"{name}.{m.name}", m.type, dtypes, arrow)) for m in kind]
        )
    if pa.types.is_list(kind):
        return pa.list_(retyped(name, kind.value_type, dtypes, arrow))
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return arrow(dtypes[name]) if is_number and name in dtypes else kind


def may_be_rounded(array: Any, piece: bytes, as_integers: bool) -> bool:
    """Tell cheaply whether parsing as floats may have rounded one of the piece's whole numbers.

    With `as_integers`, a fraction that was rounded away counts too.
    """
    import pyarrow.compute as pc

    while pa.types.is_nested(array.type):
        array = pc.list_flatten(array)
    if array.type != pa.float64():
        return False
    least, most = (end or 0 for end in pc.min_max(array).as_py().values())
    if not as_integers:
        return bool(max(-least, most) >= EXACT_FLOATS)
    return max(-least, most) >= _FINE_FLOATS or b".00000" in piece or b".99999" in piece


def holds_numbers(kind: Any) -> bool:
    """Tell whether an Arrow type is that of numbers, or of lists of them."""
    if pa.types.is_list(kind):
        return holds_numbers(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def with_small_integers(value: Any) -> Any:
    """Return a parsed value with zero for each whole number, so that only its form counts."""
    if isinstance(value, dict):
        return {key: with_small_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_small_integers, value))
    return 0 if type(value) is int else value


def exact_fraction(text: str) -> Decimal | int:
    """Parse a number with a point or an exponent. A long one that ends in `.0` is a whole one."""
    whole = _LONG_WHOLE.fullmatch(text)
    return int(whole[1]) if whole else Decimal(text)


def vast_number(value: Any) -> int | None:
    """Return the first whole number in a parsed value that does not fit in 64 bits."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(vast_number, items)), None)
    return value if type(value) is int and not -(2**63) <= value < 2**64 else None


def exact(name: str, value: Any, kind: Any, refuses_rounding: Callable[[str], bool]) -> Any:
    """Convert a value, parsed with `Decimal` fractions, to an Arrow type, or raise `Inexact`."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {
            m.name: exact(f"{name}.{m.name}", value.get(m.name), m.type, refuses_rounding)
            for m in kind
        }
    if pa.types.is_list(kind):
        return [exact(name, item, kind.value_type, refuses_rounding) for item in value]
    if pa.types.is_integer(kind):
        if (number := whole_number(str(value), np.dtype(str(kind)))) is None:
            raise Inexact(name, value)
        return number
    if pa.types.is_floating(kind):
        nearest = float(Decimal(value))
        if isinstance(value, int) and nearest != value and refuses_rounding(name):
            raise Inexact(name, value)
        return nearest
    if is_nanos(kind) and is_far_date(value):
        raise Inexact(name, value)
    return pa.scalar(value).cast(kind).value if pa.types.is_temporal(kind) else value
