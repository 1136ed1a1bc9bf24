"""Turning a `Mismatch` into an error that names the field, the row and the fix."""

import json
from typing import Any

from raydata_feed.columns.field_type import FieldType
from raydata_feed.columns.infer import NoFieldType, infer_value, widen
from raydata_feed.columns.mismatch import InvalidValue, Mismatch, NullValue
from raydata_feed.errors import SchemaError

_OTHER_FIX = "turn it into numbers, arrays, lists or strings in a map, or declare another schema="


def schema_error(
    mismatch: Mismatch, name: str, kind: FieldType, row: str, value: Any, fill: Any = None
) -> SchemaError:
    """Return the error for `value`, which is in `row` of field `name` and does not fit `kind`."""
    if isinstance(mismatch, NullValue):
        example = kind.fill_example if fill is None else "..."
        return SchemaError(
            f"field {name!r} has a null in {row}; give the source a value to put there, "
            f"such as fill_null={{{_quoted(name)}: {example}}}"
        )
    if isinstance(mismatch, InvalidValue):
        return SchemaError(f"field {name!r} in {row} has {mismatch.found}")
    try:
        infer_value(value)
    except NoFieldType as found:
        return SchemaError(
            f"field {name!r} in {row} has {found}; turn it into numbers, arrays, "
            "lists or strings in a map, and give each member of a dict a field of its own"
        )
    wider = widen(kind, value)
    fix = f"declare it with {declaration(name, wider)}" if wider else _OTHER_FIX
    return SchemaError(
        f"field {name!r} has {mismatch.found} in {row}, but its type is {kind!r}; {fix}"
    )


def declaration(name: str, kind: FieldType) -> str:
    """Return the `schema=` argument that declares the field, as source text for an error."""
    return f"schema={{{_quoted(name)}: {kind!r}}}"


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
