"""The merging of several teachers' knowledge into one set of fields."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from raydata_feed.columns.column import Column, Columns, Nested
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.fit import NameRow
from raydata_feed.errors import SchemaError
from raydata_feed.primitives.arguments import require_fields
from raydata_feed.teachers.spec import Spec

RULES = ("mean", "sum")


def require_rules(emitted: Iterable[tuple[Spec, Iterable[str]]], rules: Mapping[str, str]) -> None:
    """Raise if two teachers emit a field that has no rule, or would merge chosen classes."""
    first: dict[str, Spec] = {}
    for spec, names in emitted:
        small = {name: w.form for w in spec.wanted if w.details() for name in w.fields()}
        for name in names:
            if name in small and (name in first or name in rules):
                raise SchemaError(
                    f"{name!r} of {spec} is in the form {small[name]}, which cannot be merged"
                    + (f" with that of {first[name]}" if name in first else "")
                    + '; keep the teachers apart, as in distill({"a": one, "b": other})'
                )
            if name in first and name not in rules:
                raise SchemaError(
                    f"{first[name]} and {spec} both emit {name!r}; combine them with "
                    f'merge={{"{name}": "mean"}}, or keep them apart, as in '
                    'distill({"a": one, "b": other})'
                )
            first.setdefault(name, spec)


def merged(
    emitted: Sequence[tuple[Spec, Columns]], rules: Mapping[str, str], row: NameRow
) -> Columns:
    """Return all teachers' columns, with those of one name combined by that name's rule."""
    require_rules(emitted, rules)
    shares: dict[str, list[tuple[Spec, Column]]] = {}
    for spec, columns in emitted:
        for name, column in columns.items():
            shares.setdefault(name, []).append((spec, column))
    require_fields(rules, shares, "merge=", "the teachers' knowledge")
    for name in rules:
        (spec, column), *others = shares[name]
        for other in others or shares[name]:
            _require_alike(name, (spec, column), other, row)
    return {
        name: _combined([column for _, column in each], rules[name])
        if name in rules
        else each[0][1]
        for name, each in shares.items()
    }


def _require_alike(
    name: str, one: tuple[Spec, Column], other: tuple[Spec, Column], row: NameRow
) -> None:
    a, b, bounds = one[1], other[1], np.arange(len(one[1]) + 1)
    while isinstance(a, Nested) and isinstance(b, Nested) and a.kind == b.kind == "sequence":
        lengths = np.diff(a.offsets), np.diff(b.offsets)
        if (unequal := np.flatnonzero(lengths[0] != lengths[1])).size:
            at = int(unequal[0])
            raise SchemaError(
                f"{name!r} cannot be merged: in {row(int(bounds.searchsorted(at, 'right')) - 1)} "
                f"it has {lengths[0][at]} items from {one[0]}, but {lengths[1][at]} from "
                f"{other[0]}; do they cut text into the same tokens?"
            )
        bounds = a.offsets[bounds]
        a, b = a.items, b.items
    is_numbers = all(isinstance(c, np.ndarray) and c.dtype.kind in "biufc" for c in (a, b))
    if not is_numbers or np.shape(a) != np.shape(b):  # type: ignore[arg-type]
        raise SchemaError(
            f"{name!r} cannot be merged, which takes numbers of one shape: it is "
            f"{type_of(one[1])!r} from {one[0]}, and {type_of(other[1])!r} from {other[0]}"
        )


def _combined(columns: list[Any], rule: str) -> Column:
    """Return the columns' sum or mean.

    Floats are added in 64 bits, and come out in 32 or more. A mean of integers is a float.
    """
    if isinstance(first := columns[0], Nested):
        return Nested(first.kind, first.offsets, _combined([c.items for c in columns], rule))
    given = np.result_type(*columns)
    is_whole = given.kind in "biu"
    total = first.astype(
        np.result_type(given, np.int64 if is_whole and rule == "sum" else np.float64)
    )
    for column in columns[1:]:
        total += column
    if rule == "mean":
        total /= len(columns)
    return total if is_whole else total.astype(np.result_type(given, np.float32))  # type: ignore[no-any-return]
