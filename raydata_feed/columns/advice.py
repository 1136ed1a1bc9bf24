"""Turning a `Mismatch` or a null into an error that names the field, the row and the fix."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raydata_feed.columns.column import Column, Columns, Nullable
from raydata_feed.columns.field_type import FIELD_TYPES, FieldType, Schema, innermost, type_of
from raydata_feed.columns.infer import NoFieldType, infer_value, widen
from raydata_feed.columns.mismatch import NOT_TEXT, InvalidValue, Mismatch, NullValue
from raydata_feed.columns.nulls import first_null
from raydata_feed.errors import SchemaError

_OTHER_FIX = "turn it into numbers, arrays, lists or strings in a map, or declare another schema="


def null_error(name: str, column: Column, row: int, where: str, taker: str) -> SchemaError:
    """Return the error for a null in that row of the column. `where` names the row for the user.

    `taker` is what cannot take the null, such as "a batch".
    """
    kind, fixes = type_of(column), []
    if example := _fill_example(kind):
        fixes.append(
            f"pass fill_null={{{_quoted(name)}: {example}}} to the source, or to the map that "
            "makes the field"
        )
    if isinstance(column, Nullable) and not column.valid[row]:
        fixes.append(f"drop such rows with .filter(lambda row: row[{_quoted(name)}] is not None)")
    fix = "; or ".join(fixes) or "replace it in a map"
    return SchemaError(f"field {name!r} has a null in {where}, which {taker} cannot take; {fix}")


def require_no_nulls(
    columns: Columns, name_row: Callable[[int], str], taker: str, *, for_batch: bool = False
) -> None:
    """Raise `null_error` for the first field that has a null. `for_batch` is as in `first_null`."""
    for name, column in columns.items():
        if (row := first_null(column, for_batch=for_batch)) is not None:
            raise null_error(name, column, row, name_row(row), taker)


def _fill_example(kind: FieldType) -> str | None:
    """Return a `fill_null=` value that covers the nulls of all levels, where there is one."""
    item = innermost(kind)
    return item.fill_example or (None if item is kind else kind.fill_example)


def schema_error(
    mismatch: Mismatch, name: str, kind: FieldType, row: str, value: Any
) -> SchemaError:
    """Return the error for `value`, which is in `row` of field `name` and does not fit `kind`."""
    if isinstance(mismatch, NullValue):
        fix = "leave its type undeclared, and remove the null in a map"
        if innermost(kind).tag == "dense":
            fix = f"pass fill_null={{{_quoted(name)}: 0}} to put a number there"
        return SchemaError(
            f"field {name!r} has a null in {row}, inside a value of type {kind!r}; {fix}"
        )
    if isinstance(mismatch, InvalidValue):
        return SchemaError(f"field {name!r} in {row} has {mismatch.found}")
    try:
        infer_value(value)
    except NoFieldType as found:
        return SchemaError(
            f"field {name!r} in {row} has {found}; turn it into numbers, arrays, "
            "lists or strings in a map, and give each array in a dict a field of its own"
        )
    is_bytes = mismatch.found == NOT_TEXT and kind.tag == "text"
    wider = FIELD_TYPES["binary"]() if is_bytes else widen(kind, value)
    fix = f"declare it with {declaration(name, wider)}" if wider else _OTHER_FIX
    return SchemaError(
        f"field {name!r} has {mismatch.found} in {row}, but its type is {kind!r}; {fix}"
    )


def declaration(name: str, kind: FieldType) -> str:
    """Return the `schema=` argument that declares the field, as source text for an error."""
    return declarations({name: kind})


def declarations(schema: Schema) -> str:
    """Return the `schema=` argument that declares all these fields."""
    entries = ", ".join(f"{_quoted(name)}: {kind!r}" for name, kind in schema.items())
    return f"schema={{{entries}}}"


def late_field_error(name: str, value: Any, row: str, known: list[str]) -> SchemaError:
    """Return the error for a field that the rows from which the types were inferred lack."""
    fix = f"fill_null={{{_quoted(name)}: None}}"
    with suppress(NoFieldType):
        if (kind := infer_value(value)) is not None:
            fix = f"{declaration(name, kind.resolve())}, {fix}"
    return SchemaError(
        f"field {name!r} is in {row}, but the first rows have only {known}; to make it None in "
        f"the rows that lack it, pass {fix}"
    )


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
