"""The JSON type. Its column is `Nested`, and holds each value as JSON text in UTF-8."""

import json as stdlib_json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import Array, as_array
from raydata_feed.columns.arrow import is_irregular, is_list, is_list_of_objects
from raydata_feed.columns.build import build
from raydata_feed.columns.column import Column, Nested, cut, offsets_of
from raydata_feed.columns.field_type import CandidateType, FieldType, Slicer, innermost
from raydata_feed.columns.infer import NoFieldType
from raydata_feed.columns.mismatch import MOST_DEPTH, TOO_DEEP, InvalidValue, Mismatch
from raydata_feed.columns.types.dense_type import Dense
from raydata_feed.columns.types.string_types import Text
from raydata_feed.columns.values import values_of
from raydata_feed.errors import DataError

_ATOMS = {str, int, float, bool, type(None)}
_ARROW_TYPE = pa.json_(pa.large_string())
_encode = stdlib_json.JSONEncoder(
    ensure_ascii=False,
    check_circular=False,
    separators=(",", ":"),
    default=lambda value: as_array(value).tolist(),
).encode
_decode = stdlib_json.JSONDecoder().decode


@dataclass(frozen=True, repr=False)
class Json(FieldType):
    """The type of a field whose rows are any JSON values."""

    tag = "json"
    fill_example = "{}"
    blank = ""
    batches_nulls = True
    holds_null_items = True
    is_shown_by_values = False

    def __repr__(self) -> str:
        return "rf.json()"

    @classmethod
    def infer(cls, value: Any) -> "Json | None":
        """It takes a dict, and a whole number that no dtype holds."""
        if not isinstance(value, dict | int):
            return None
        try:
            require_json(value, takes_arrays=False)
        except InvalidValue:
            pass  # Building the column raises this again, with the row.
        except Mismatch as mismatch:
            raise NoFieldType(f"a dict with {mismatch.found}, which is no JSON") from None
        return cls()

    @classmethod
    def unify(cls, one: CandidateType, other: CandidateType) -> "Json | None":
        return cls() if _is_json(one.resolve()) and _is_json(other.resolve()) else None

    def empty(self) -> Nested:
        return Nested("json", np.zeros(1, np.int64), np.zeros(0, np.uint8))

    def build(self, values: list[Any], classes: set[type]) -> Nested:
        for value in () if classes <= _ATOMS else values:
            require_json(value)
        try:
            # Half of a surrogate pair has no UTF-8, and is stored as the escape that JSON has.
            encoded = [_encode(value).encode("utf-8", "backslashreplace") for value in values]
        except ValueError:
            raise InvalidValue(0, "a whole number with more digits than Python writes") from None
        offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        return Nested("json", offsets, np.frombuffer(b"".join(encoded), np.uint8))

    def cast(self, column: Column) -> Column:
        return build(list(values_of(column)), self)

    def fill_value(self, fill: Any) -> Any:
        return fill

    def to_values(self, column: Nested) -> list[Any]:
        try:
            return list(map(_decode, _texts(column)))
        except (ValueError, RecursionError) as error:
            raise DataError(f"a stored value of a JSON field is not JSON: {error}") from None

    def weights(self, column: Nested, rows: Array) -> Array:
        """A value weighs the bytes of its JSON text."""
        return Text().weights(column, rows)

    def slicer(self, name: str, column: Nested, framework: str) -> Slicer:
        return lambda start, stop: self.to_values(cut(column, start, stop))  # type: ignore[arg-type]

    @classmethod
    def of_arrow(cls, arrow_type: Any) -> "Json | None":
        """It takes JSON text, lists of objects, unions, and the type of a column of only nulls."""
        is_json = isinstance(arrow_type, pa.JsonType) or pa.types.is_null(arrow_type)
        return (
            cls() if is_json or is_list_of_objects(arrow_type) or is_irregular(arrow_type) else None
        )

    def to_arrow(self, column: Nested, raw: bool) -> Any:
        return pa.ExtensionArray.from_storage(_ARROW_TYPE, Text().to_arrow(column, raw))

    def from_arrow(self, array: Any, fill: Any, trusted: bool) -> Column:
        if not isinstance(array.type, pa.JsonType):
            return build(json_values(array), self)
        texts = Text().from_arrow(array.storage, None, trusted)
        if trusted:
            return Nested("json", texts.offsets, texts.items)
        return build([parsed(text, row) for row, text in enumerate(_texts(texts))], self, fill)


def json() -> Json:
    """Return the field type of any JSON value, such as the messages of a chat.

    In a sample, such a value is plain Python: a dict, a list, a `str`, a number, a bool or None. In
    a batch, the field is a list of those values. A value may be nested up to 100 levels deep.

    Returns:
        A field type, for `schema=`.

    Example:
        >>> feed = rf.from_arrays({"chat": [[{"role": "user", "content": "hi"}], None]})
        >>> feed.schema, feed.batch(2).batch_at(0)["chat"]
        ({'chat': rf.json()}, [[{'role': 'user', 'content': 'hi'}], None])
    """
    return Json()


def parsed(text: str, row: int = 0) -> Any:
    """Return the value of a JSON text, or raise `InvalidValue` for that row."""
    try:
        return _decode(text)
    except RecursionError:
        raise InvalidValue(row, TOO_DEEP) from None
    except ValueError as error:
        raise InvalidValue(row, f"text that is not JSON ({error})") from None


def json_values(array: Any) -> list[Any]:
    """Return an Arrow array's values, with its maps as dicts and its JSON texts parsed."""
    values: list[Any] = array.to_pylist()
    if convert := _converter(array.type):
        for row, value in enumerate(values):
            try:
                values[row] = None if value is None else convert(value)
            except InvalidValue as invalid:
                raise InvalidValue(row, invalid.found) from None
    return values


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """Return what turns pyarrow's value of that type into JSON's, or None if they are alike."""

    def applied(convert: Callable[[Any], Any] | None, value: Any) -> Any:
        return value if convert is None or value is None else convert(value)

    if isinstance(kind, pa.JsonType):
        return parsed
    if pa.types.is_map(kind):
        item = _converter(kind.item_type)
        return lambda pairs: _as_object([(key, applied(item, value)) for key, value in pairs])
    if is_list(kind) and (item := _converter(kind.value_type)):
        return lambda items: [applied(item, value) for value in items]
    if pa.types.is_struct(kind):
        members = {member.name: _converter(member.type) for member in kind}
        if any(members.values()):
            return lambda each: {key: applied(members[key], value) for key, value in each.items()}
    return None


def _as_object(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise InvalidValue(0, "a map with a repeated key; name a member in columns= to read it")
    return result


def require_json(value: Any, depth: int = 0, takes_arrays: bool = True) -> None:
    """Raise `Mismatch` unless JSON holds the value as it is, and `InvalidValue` if it is too deep.

    Python's encoder would turn a key such as 1 into "1" in silence.
    """
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise Mismatch(0, f"the key {key!r:.60}")
        value = value.values()
    elif not isinstance(value, list | tuple):
        if isinstance(value, str | int | float | None):
            return
        array = as_array(value) if takes_arrays or isinstance(value, np.generic) else None
        if not isinstance(array, np.ndarray) or array.dtype.char not in "?bBhHiIlLqQefdU":
            raise Mismatch.of_value(value)
        return
    if depth >= MOST_DEPTH:
        raise InvalidValue(0, TOO_DEEP)
    for item in value:
        if type(item) not in _ATOMS:
            require_json(item, depth + 1, takes_arrays)


def _is_json(kind: FieldType) -> bool:
    """Return whether the type's values are JSON. Arrays are not, though a JSON field takes them."""
    if isinstance(kind := innermost(kind), Dense):
        return not kind.shape and kind.dtype.kind in "biuf"
    return isinstance(kind, Text | Json)


def _texts(column: Any) -> Iterator[str]:
    data = memoryview(column.items)
    return (str(data[start:stop], "utf-8") for start, stop in pairwise(column.offsets.tolist()))
