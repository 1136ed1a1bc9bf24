"""The schema of a source whose files or chunks each have types of their own."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.fit import Declared, schema_of_columns
from raydata_feed.columns.infer import NoFieldType, infer, resolve, unify, wider_numbers
from raydata_feed.columns.types import FieldType, Schema
from raydata_feed.errors import SchemaError


def common_schema(
    parts: Iterable[tuple[str, Mapping[str, Any]]], names: list[str], declared: Declared
) -> Schema:
    """Return the types of these fields. Each part is a name for errors, and some columns.

    A part may lack a field, and one that has only nulls or empty lists tells nothing of its type.
    """
    typed: dict[str, tuple[FieldType, str]] = {}
    guessed: Schema = {}
    for holder, columns in parts:
        own = {name: columns[name] for name in names if name in columns}
        for name, kind in schema_of_columns(own, declared, holder).items():
            if name not in declared.types and _is_untyped(own[name]):
                guessed.setdefault(name, kind)
                continue
            first, origin = typed.setdefault(name, (kind, holder))
            if first != kind and (wider := wider_numbers(first, kind)):
                typed[name] = wider, origin
            elif first != kind:
                raise SchemaError(
                    f"field {name!r} is {first!r} in {origin} but {kind!r} in {holder}; "
                    + _advice(name, first, kind)
                )
    known = guessed | {name: kind for name, (kind, _) in typed.items()} | declared.types
    return {name: known.get(name) or infer([], declared.fills.get(name)) for name in names}


def _is_untyped(values: Any) -> bool:
    if isinstance(values, list):
        return all(value is None or (isinstance(value, list) and not value) for value in values)
    kind = getattr(values, "type", None)
    while hasattr(kind, "value_type"):
        kind = kind.value_type  # type: ignore[union-attr]
    return isinstance(kind, pa.DataType) and pa.types.is_null(kind)


def _advice(name: str, one: FieldType, other: FieldType) -> str:
    try:
        both = resolve(unify(one.as_candidate(), other.as_candidate()))
    except NoFieldType:
        return "no type holds both, so leave it out"
    return f"declare a type that holds both, with {declaration(name, both)}"
