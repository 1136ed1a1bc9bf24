"""Splitting any column into plain ones, for formats that know only arrays with offsets."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from raydata_feed.columns.column import Column, Compound, Nested
from raydata_feed.columns.mismatch import InvalidValue
from raydata_feed.columns.types import CompoundType, FieldType, Sequence, innermost


def flat_types(kind: FieldType) -> list[FieldType]:
    """Return the types of the plain columns that `flatten` gives for a column of this type."""
    if isinstance(kind, Sequence):
        return list(map(Sequence, flat_types(kind.item)))
    return list(kind.parts.values()) if isinstance(kind, CompoundType) else [kind]


def flatten(column: Column) -> list[Column]:
    """Return the plain columns. In a sequence of compound items, each gets the same offsets."""
    if isinstance(column, Nested):
        return [Nested(column.kind, column.offsets, part) for part in flatten(column.items)]
    return list(column.parts.values()) if isinstance(column, Compound) else [column]


def unflatten(kind: FieldType, plain: Iterator[Column]) -> Column:
    """Return the column that `flatten` split, taking as many plain columns as the type has.

    It checks only that they have the same rows.
    """
    if not isinstance(innermost(kind), CompoundType):
        return next(plain)
    parts: list[Any] = [next(plain) for _ in flat_types(kind)]
    if isinstance(kind, CompoundType):
        if len(set(map(len, parts))) > 1:
            raise InvalidValue(0, "parts that differ in their number of rows")
        return Compound(kind, dict(zip(kind.parts, parts, strict=True)))
    assert isinstance(kind, Sequence)
    if not all(np.array_equal(part.offsets, parts[0].offsets) for part in parts):
        raise InvalidValue(0, "parts that differ in their offsets")
    return Nested("sequence", parts[0].offsets, unflatten(kind.item, (p.items for p in parts)))
