"""The decimal type. Its one part holds each number's digits as Arrow does, in 64-bit words."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.arrow import from_arrow
from raydata_feed.columns.buffers import as_buffer
from raydata_feed.columns.build import build
from raydata_feed.columns.column import Column, Compound
from raydata_feed.columns.decimals import from_decimals
from raydata_feed.columns.field_type import CandidateType, FieldType, Schema, type_of
from raydata_feed.columns.mismatch import InvalidValue, Mismatch
from raydata_feed.columns.types.compound_type import CompoundType
from raydata_feed.columns.types.dense_type import Dense
from raydata_feed.columns.types.string_types import Text
from raydata_feed.columns.values import values_of
from raydata_feed.errors import ArgumentError
from raydata_feed.primitives.arguments import whole_number

_NARROW_DIGITS, _MOST_DIGITS = 38, 76
"""Arrow's decimals of 128 and of 256 bits hold this many digits."""
_SPARE_DIGITS = 10
"""An inferred type has room for at least this many digits before the point, if it can."""


@dataclass(frozen=True, repr=False)
class DecimalType(CompoundType):
    """The type of a field whose rows are exact decimal numbers."""

    precision: int
    scale: int

    tag = "decimal"
    fill_example = "0"
    blank = 0
    is_shown_by_values = False

    def __repr__(self) -> str:
        return f"rf.decimal({self.precision}, {self.scale})"

    @property
    def parts(self) -> Schema:
        return {"words": Dense(np.dtype(np.int64), (self.arrow_type.byte_width // 8,))}

    @property
    def arrow_type(self) -> Any:
        wide = pa.decimal128 if self.precision <= _NARROW_DIGITS else pa.decimal256
        return wide(self.precision, self.scale)

    @classmethod
    def infer(cls, value: Any) -> CandidateType | None:
        if not isinstance(value, Decimal):
            return None
        if not value.is_finite():  # Building the column raises, with the row.
            return _Digits(0, 0)
        return _Digits(max(value.adjusted() + 1, 0), max(-int(value.as_tuple().exponent), 0))

    @classmethod
    def unify(cls, one: CandidateType, other: CandidateType) -> CandidateType | None:
        """Whole numbers may stand among decimals."""
        first, second = _digits_of(one), _digits_of(other)
        if not (first and second) or (isinstance(one, Dense) and isinstance(other, Dense)):
            return None
        return _Digits(max(first.before, second.before), max(first.after, second.after))

    def build(self, values: list[Any], classes: set[type]) -> Compound:
        exact = Context(self.precision, traps=[Inexact, InvalidOperation])
        last_place, width, words = Decimal(f"1e{-self.scale}"), self.arrow_type.byte_width, []
        for value in values:
            try:
                digits = exact.scaleb(exact.quantize(_as_decimal(value), last_place), self.scale)
            except DecimalException:
                raise Mismatch(0, f"the value {value!s:.90}") from None
            words.append(int(digits).to_bytes(width, "little", signed=True))
        return self._of_words(b"".join(words), 0, len(values))

    def cast(self, column: Column) -> Compound:
        if (kind := type_of(column)) == self:
            return column  # type: ignore[return-value]
        values = list(values_of(column))
        if isinstance(kind, Text):
            values = list(map(_parsed, values))
        return build(values, self)  # type: ignore[return-value]

    def as_plain(self, column: Compound, target: FieldType) -> Column:
        """Decimals can be declared as numbers or as text."""
        array = self.to_arrow(column, False)
        if isinstance(target, Text):
            return from_arrow(array.cast(pa.large_string()))
        is_number = isinstance(target, Dense) and not target.shape
        return from_arrow(from_decimals(array, target.dtype)) if is_number else column  # type: ignore[attr-defined]

    def to_values(self, column: Compound) -> list[Decimal]:
        values: list[Decimal] = self.to_arrow(column, False).to_pylist()
        return values

    def weights(self, column: Compound, rows: Array) -> Array:
        """A decimal weighs its value, as other numbers do."""
        floats: Any = self.as_plain(column, Dense(np.dtype(np.float64)))
        return floats[rows]  # type: ignore[no-any-return]

    @classmethod
    def of_arrow(cls, arrow_type: Any) -> Self | None:
        is_decimal = pa.types.is_decimal(arrow_type)
        return cls(arrow_type.precision, arrow_type.scale) if is_decimal else None

    def to_arrow(self, column: Compound, raw: bool) -> Any:
        words: Any = column.parts["words"]
        return pa.Array.from_buffers(self.arrow_type, len(column), [None, as_buffer(words)])

    def from_arrow(self, array: Any, fill: Any, trusted: bool) -> Compound:
        array = array if array.type == self.arrow_type else array.cast(self.arrow_type)
        return self._of_words(array.buffers()[1], array.offset, len(array))

    def _of_words(self, data: Any, first: int, rows: int) -> Compound:
        each = self.arrow_type.byte_width // 8
        words = np.frombuffer(data, np.int64, rows * each, first * each * 8)
        return Compound(self, {"words": words.reshape(rows, each)})

    def to_json(self) -> dict[str, Any]:
        return {"type": self.tag, "precision": self.precision, "scale": self.scale}

    @classmethod
    def from_json(cls, entry: Any, parse: Callable[[Any], FieldType]) -> "DecimalType | None":
        match entry:
            case {"precision": int(precision), "scale": int(scale)}:
                return decimal(precision, scale)
        return None


@dataclass(frozen=True)
class _Digits(CandidateType):
    """The most digits that the values so far have had before the point, and after it."""

    before: int
    after: int

    def resolve(self) -> DecimalType:
        is_narrow = max(self.before, _SPARE_DIGITS) + self.after <= _NARROW_DIGITS
        precision = _NARROW_DIGITS if is_narrow else _MOST_DIGITS
        return DecimalType(precision, min(self.after, _MOST_DIGITS))


def decimal(precision: int, scale: int = 0) -> DecimalType:
    """Return the field type of an exact decimal number, such as a price.

    In a sample, such a value is a `decimal.Decimal`. In a batch, the field is a list of those. To
    get an array instead, declare the field as a float or an integer type.

    Args:
        precision: The most digits that a number may have, from 1 to 76.
        scale: How many of those digits follow the point.

    Returns:
        A field type, for `schema=`.

    Raises:
        ArgumentError: If `precision` or `scale` is no whole number, or is out of range.

    Example:
        >>> feed = rf.from_arrays({"price": ["19.99", "5"]}, schema={"price": rf.decimal(6, 2)})
        >>> feed.batch(2).batch_at(0)["price"]
        [Decimal('19.99'), Decimal('5.00')]
    """
    precision = whole_number("precision", precision, 1)
    scale = whole_number("scale", scale, -_MOST_DIGITS)
    if max(precision, scale) > _MOST_DIGITS:
        raise ArgumentError(
            f"precision and scale must be at most {_MOST_DIGITS}, not {precision} and {scale}"
        )
    return DecimalType(precision, scale)


def _digits_of(kind: CandidateType) -> _Digits | None:
    if isinstance(kind, DecimalType):
        return _Digits(kind.precision - kind.scale, kind.scale)
    if isinstance(kind, Dense) and kind.dtype.kind in "iu" and not kind.shape:
        return _Digits(len(str(np.iinfo(kind.dtype).max)), 0)
    return kind if isinstance(kind, _Digits) else None


def _parsed(text: str) -> Decimal | str:
    try:
        return Decimal(text)
    except DecimalException:
        return text


def _as_decimal(value: Any) -> Decimal:
    """Return a number as a decimal. A float stands for its shortest digits, as it is printed."""
    number = value
    if isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64):
        number = Decimal(int(value))
    elif isinstance(value, str | float | np.floating):
        number = _parsed(str(value))
    if not isinstance(number, Decimal):
        raise Mismatch.of_value(value)
    if not number.is_finite():
        raise InvalidValue(0, f"the value {value}, which no decimal type holds; make it None")
    return number
