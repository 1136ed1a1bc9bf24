"""The fields that JSON records of some shape are divided into, and the types of those."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.arrow import to_arrow
from raydata_feed.columns.fit import Declared, wanted_fields
from raydata_feed.columns.infer import infer
from raydata_feed.columns.types import (
    Binary,
    Dense,
    FieldType,
    Json,
    Schema,
    Sequence,
    SparseType,
    Text,
    dense,
)
from raydata_feed.errors import SchemaError
from raydata_feed.sources.json_shapes import Shape

OTHER_KEYS = "other_keys"
"""This JSON field takes the top-level keys that are no fields, where those are data."""
_JSON: FieldType = Json()
_ATOMS: dict[frozenset[type], FieldType] = {
    frozenset({str}): Text(),
    frozenset({bool}): dense("bool"),
    frozenset({int}): dense("int64"),
    frozenset({float}): dense("float64"),
    frozenset({int, float}): dense("float64"),
}


def parents_of(name: str) -> Iterator[str]:
    """Yield `a` and `a.b` for `a.b.c`."""
    return (name[:at] for at, letter in enumerate(name) if letter == ".")


def in_lists(kind: FieldType, levels: int) -> FieldType:
    """Return the type of that many levels of lists around values of `kind`."""
    for _ in range(0 if isinstance(kind, Json) else levels):
        kind = Sequence(kind)
    return kind


def type_of_shape(shape: Shape) -> FieldType:
    """Return the type of a field that holds such values undivided."""
    inner, levels = shape.innermost()
    kind = _ATOMS.get(frozenset(inner.classes), _JSON)
    if inner.classes == {int} and not -(2**63) <= inner.least <= inner.most < 2**63:
        kind = dense("uint64") if 0 <= inner.least <= inner.most < 2**64 else _JSON
    return in_lists(kind, levels)


class Fields:
    """All fields of the records, among which `columns=` picks.

    With `as_version_1`, they are those that saved state of version 1 means: each list of objects is
    divided, and values that tell no type are whole numbers.
    """

    def __init__(
        self,
        records: Shape,
        columns: tuple[str, ...] | None,
        declared: Declared,
        as_version_1: bool = False,
    ) -> None:
        self._declared, self._as_version_1 = declared, as_version_1
        self._parents = {
            parent
            for name in (*declared.types, *declared.fills, *(columns or ()))
            for parent in parents_of(name)
        }
        self._columns, self._doubled = columns, set[str]()
        self.types: Schema = {}
        self.undivided: set[str] = set()
        """These hold whole values that may have any members, of which some may be fields too."""
        self.objects: set[str] = set()
        """These are the names whose members are fields. A key may have a dot too."""
        self.inferred: Schema = {}
        """It has the type that each field would have if it were not declared."""
        self.arrow: dict[str, Any] = {
            key: self._add(member, 0) for key, member in records.members.items()
        }
        """It has the type as which pyarrow parses each key, or None if it cannot."""
        is_asked = OTHER_KEYS not in self.types and declared.types.get(OTHER_KEYS) == Json()
        self.has_other_keys = records.has_data_keys or is_asked
        if self.has_other_keys:
            self.types[OTHER_KEYS] = Json()
        divided = {*self.objects}
        members = (n for n in columns or () if self.undivided.intersection(parents_of(n)))
        for name in (*declared.types, *declared.fills, *members):
            if name not in self.types and name not in divided:
                self.objects.update(parents_of(name))
                kind = self._add_field(Shape(name, ()), 0)
                if "." not in name:  # Otherwise it is not known whether it is a key or a member.
                    self.arrow[name] = kind

    def picked(self, holder: str = "") -> Schema:
        """Return the fields that `columns=` asks for. `holder` names the files in errors."""
        names = wanted_fields(self._columns, self.types, holder)
        for name in self._doubled.intersection(names):
            raise SchemaError(
                f"{holder} has both a key and a nested key {name!r}; to keep them apart, pass "
                + declaration(next(parents_of(name)), _JSON)
            )
        return {name: self.types[name] for name in names}

    def _add(self, shape: Shape, lists: int) -> Any:
        """Add the fields of values inside that many lists, and return their type for pyarrow."""
        name, (inner, levels) = str(shape.name), shape.innermost()
        is_named = name in self._parents or self._as_version_1
        if name in self._declared.types or inner.classes - {dict}:
            return self._add_field(shape, lists)
        if inner.is_blank:
            is_divided = name in self._parents or (self._as_version_1 and bool(inner.classes))
        else:
            is_divided = is_named or not levels or bool(lists) or inner.has_only_numbers
        if not is_divided:
            return self._add_field(shape, lists)
        self.objects.add(name)
        if inner.has_data_keys:
            self._add_field(shape, lists)
        members = {key: self._add(m, lists + levels) for key, m in inner.members.items()}
        if inner.has_data_keys or any(kind is None for kind in members.values()):
            return None
        return _in_arrow_lists(pa.struct(members), levels)

    def _add_field(self, shape: Shape, lists: int) -> Any:
        name, (inner, levels) = str(shape.name), shape.innermost()
        if name in self.types:
            self._doubled.add(name)
        kind, fill = type_of_shape(shape), self._declared.fills.get(name)
        if not inner.classes and (fill is not None or self._as_version_1):
            if not isinstance(fill, list | None):
                kind = in_lists(infer([], fill), levels)
            elif self._as_version_1:
                kind = in_lists(dense("int64"), levels)
        self.inferred[name] = in_lists(kind, lists)
        self.types[name] = kind = self._declared.types.get(name, self.inferred[name])
        if isinstance(kind, Json) and not shape.is_blank:
            self.undivided.add(name)
            return None
        if isinstance(kind, Json):
            return _in_arrow_lists(pa.struct([]) if inner.classes else pa.null(), levels)
        parsed = _parsed_as(kind, inner)
        for _ in range(lists):
            parsed = getattr(parsed, "value_type", None)
        return parsed


def _in_arrow_lists(kind: Any, levels: int) -> Any:
    return _in_arrow_lists(pa.list_(kind), levels - 1) if levels and kind is not None else kind


def _parsed_as(kind: FieldType, seen: Shape) -> Any:
    """Return the type to parse a field as, so that a later cast can name a bad row."""
    if isinstance(kind, SparseType):
        kind = Sequence(dense("float64", 2)) if kind.value else kind.parts["indices"]
    if isinstance(kind, Sequence):
        return _in_arrow_lists(_parsed_as(kind.item, seen), 1)
    if not isinstance(kind, Dense):
        return pa.binary() if isinstance(kind, Binary) else pa.string() if kind == Text() else None
    if kind.dtype.kind in "fc" or float in seen.classes:
        item = pa.float64()
    elif kind.dtype == "uint64":
        item = pa.uint64()
    elif seen.classes == {bool}:
        item = pa.bool_()
    elif int in seen.classes or kind.dtype.kind in "iu":
        item = pa.int64()
    else:
        item = to_arrow(Dense(kind.dtype, ()).empty()).type
    return _in_arrow_lists(item, len(kind.shape))
